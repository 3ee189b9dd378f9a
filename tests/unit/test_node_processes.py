"""A node agent's processes, on a host whose ports and /tmp are shared."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest

from harness.agent import stacks
from harness.agent.node import processes


def test_another_server_on_the_port_does_not_pass_for_the_service(monkeypatch):
    monkeypatch.setattr(processes, "_SERVICE_TIMEOUT_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(
            processes.StartError, match=f"Port {port}, which a service needs, is in"
        ):
            processes.start_service(["false"], port, {}, 1, lambda: None)


def test_the_file_of_a_killed_mpich_proxy_is_removed(tmp_path):
    proxy = shutil.copy(shutil.which("sh"), tmp_path / "hydra_pmi_proxy")
    descriptor, file = tempfile.mkstemp(prefix="hydra_hwloc_xmlfile_", dir="/tmp")
    code = f"""
import subprocess
from {processes.__name__} import kill_descendants
subprocess.Popen([{str(proxy)!r}, "-c", "sleep 99; true"], pass_fds=[{descriptor}])
kill_descendants()
"""
    subprocess.run([sys.executable, "-c", code], pass_fds=[descriptor], check=True)
    os.close(descriptor)
    assert not os.path.exists(file)


def test_a_stack_is_not_read_while_its_process_is_paused_in_the_middle(tmp_path, monkeypatch):
    dump = tmp_path / "dump"
    header = "Current thread 0x1 (most recent call first):\n"
    states = [header] * 4 + [f'{header}  File "a.py", line 1 in <module>\n'] * 2
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: dump.write_text(states.pop(0)))
    monkeypatch.setattr(stacks, "time", clock)
    stacks.wait_until_written([str(dump)])
    assert states == []
