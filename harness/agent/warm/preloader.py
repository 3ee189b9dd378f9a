"""Start a node's fork servers, wait for their imports, and leave them to the node server.

It reports `Alive` if they are ready, and `Cold` if the job has to start cold.
"""

from __future__ import annotations

import json
import os
import subprocess
from typing import Any

from .. import layout
from ..encoding import print_event
from ..node.imports import arrange_imports
from ..node.launch import NodeLaunch
from ..protocol import Alive, Cold
from ..spec import AttemptSpec, PreloadSpec
from . import folder
from .resume import WarmState


def main(_arguments: list[str]) -> int:
    spec = AttemptSpec.load()
    folder.keep_originals()
    servers = _start_fork_servers(spec)
    reports = {}
    for process_index, server in servers.items():
        report = _report_of(server)
        if "cold" in report:
            print_event(Cold(process_index, report["cold"]))
            return 0
        reports[process_index] = report
    addresses = {index: report["address"] for index, report in reports.items()}
    if spec.workers:
        # An xdist controller runs no test, so it can share a worker's import.
        addresses[spec.workers] = addresses[0]
    pids = [server.pid for server in servers.values()]
    with open(layout.fork_servers_file(), "w", encoding="utf-8") as file:
        json.dump({"addresses": addresses, "pids": pids}, file)
    imported: set[str] = set()
    for report in reports.values():
        imported.update(report["files"])
    scratch = [os.environ[layout.TMPDIR_VARIABLE], *PreloadSpec.load().scratch_volumes]
    WarmState.record(pids, imported, scratch)
    print_event(Alive())
    return 0


def _start_fork_servers(spec: AttemptSpec) -> dict[int, subprocess.Popen[bytes]]:
    """Start each as its rank would start. Python and the loader read their variables only then."""
    os.makedirs(spec.folder, exist_ok=True)
    os.chdir(layout.in_root(layout.TESTS_FOLDER))
    environment = NodeLaunch(spec, arrange_imports(), socket="").environment
    if spec.launcher == "torchrun" and len(spec.local_processes) > 1:
        # torchrun gives this to its ranks.
        environment.setdefault("OMP_NUM_THREADS", "1")
    servers = {}
    for process_index in spec.local_processes:
        if process_index == spec.workers:
            continue
        rank = process_index if spec.ranks else 0
        servers[process_index] = subprocess.Popen(
            layout.agent_command("warm.fork_server"),
            env={**environment, **layout.hash_seed_in(environment, rank)},
            cwd=spec.folder,
            stdout=subprocess.PIPE,
            # The node server waits for our output to end, so no fork server may hold it open.
            stderr=subprocess.DEVNULL,
        )
    return servers


def _report_of(server: subprocess.Popen[bytes]) -> dict[str, Any]:
    assert server.stdout
    line = server.stdout.readline()
    if not line:
        return {"cold": f"the import ended its process, with status {server.wait()}"}
    report: dict[str, Any] = json.loads(line)
    return report
