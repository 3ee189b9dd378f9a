"""Run one command after another for the harness, and end when it is gone.

from the harness   each public method of `NodeServer` by its name, and quit
to the harness     hello, output, exit, stopped, broken
"""

from __future__ import annotations

import base64
import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import IO, Callable

from ..layout import TESTS_FOLDER, TMPDIR_VARIABLE
from ..node import processes
from .link import PIECE_BYTES, Link

ATTACH_SCRIPT = "attach"
# The status with which a server ends if its stdin closes before the harness has said anything.
NO_STDIN = 114

# It has the same path on all nodes, as MPI launchers need.
_JOB_FOLDER = "harness-job"
_TEMPORARY_FOLDER = "tmp"
# A scheduler's signal may reach the command before us. Its death is then no result.
_SIGNAL_LAG_SECONDS = 0.5
# With these, MPI and the frameworks would act as if the scheduler had started the ranks.
_SCHEDULER_VARIABLES = (
    *("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "PMI_", "PMIX_"),
    # From Slurm 23.11, these have a test's own mpiexec call srun, which then submits a new job.
    *("HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP"),
    *("OMPI_MCA_plm_slurm_args", "PRTE_MCA_plm_slurm_args"),
)
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_RELAY = """
import os, socket, sys, threading
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
def copy(read, write):
    try:
        for chunk in iter(lambda: read(1 << 16), b""):
            write(chunk)
    finally:
        os._exit(0)
threading.Thread(target=copy, args=(sys.stdin.buffer.read1, server.sendall)).start()
copy(server.recv, lambda chunk: (sys.stdout.buffer.write(chunk), sys.stdout.buffer.flush()))
"""


class NodeServer:
    """Carries out the harness's messages, one at a time.

    A cold command on a cluster is `fill`, `run`, `stop` and `clear`. A warm job has one `fill`,
    runs the preloader and calls `spare`. Each later program is then `put`, `run` and `stop`.
    On the harness's own machine the backend makes and removes the job's folder, so `fill` and
    `clear` are not called.
    """

    def __init__(self, home: Path, job: Path, link: Link) -> None:
        """`home` is the server's own folder. Commands run in `job`."""
        self._home = home
        self._job = job
        self._link = link
        self._store = home / "store"
        self._snapshot = home / "snapshot"
        self._process: subprocess.Popen[bytes] | None = None
        self._pump: threading.Thread | None = None
        self._is_stopping = False
        self._fork_servers: list[int] = []
        # The fork servers die when this closes, even if we are killed.
        self._lifeline: IO[bytes] | None = None

    def piece(self, key: str, content: str) -> None:
        """Add to a file in the store, from which `fill` and `put` take their files."""
        self._store.mkdir(parents=True, exist_ok=True)
        with open(self._store / key, "ab") as file:
            file.write(base64.b64decode(content))

    def fill(
        self, files: dict[str, tuple[str, int]], links: dict[str, str], from_snapshot: bool
    ) -> None:
        """Make a new job folder. Each file comes as its key in the store and its mode."""
        (self._home / _TEMPORARY_FOLDER).mkdir()
        if from_snapshot:
            shutil.copytree(self._snapshot, self._job, symlinks=True, copy_function=copy_if_regular)
        self._job.mkdir(exist_ok=True)
        self._place(files, shutil.copyfile)
        for name, target in sorted(links.items()):
            link = self._job / name
            if not os.path.exists(target):
                raise OSError(f"the source of a volume, {target}, is not on this node")
            if not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)

    def put(self, files: dict[str, tuple[str, int]]) -> None:
        """Move files out of the store into the job's folder."""
        self._place(files, os.replace)

    def run(self, argv: list[str], variables: dict[str, str]) -> None:
        self._is_stopping = False
        self._process = subprocess.Popen(
            argv,
            cwd=self._job,
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
            preexec_fn=_joining(self._fork_servers[0]) if self._fork_servers else None,
        )
        self._pump = threading.Thread(target=self._pass_on, args=(self._process,), daemon=True)
        self._pump.start()

    def input(self, content: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            if self._process and self._process.stdin:
                self._process.stdin.write(base64.b64decode(content))

    def snapshot(self) -> None:
        """Keep the tests' folder as the last command left it, for later ones to start from."""
        self._snapshot.mkdir()
        (self._job / TESTS_FOLDER).rename(self._snapshot / TESTS_FOLDER)

    def spare(self, file: str) -> None:
        """Let the fork servers that the last command has listed in this file live until `clear`."""
        assert self._process
        self._lifeline = self._process.stdin
        self._fork_servers = json.loads((self._job / file).read_bytes())["pids"]
        processes.share_with(self._fork_servers)

    def stop(self) -> None:
        """End the command, and all that it has started."""
        self._is_stopping = True
        processes.kill_descendants()
        if self._pump:
            self._pump.join()
        self._link.send("stopped")

    def clear(self) -> None:
        """End the fork servers, and remove what `fill` has made."""
        if self._fork_servers:
            self._fork_servers = []
            _kill_all()
        _remove(self._home / _JOB_FOLDER)
        _remove(self._home / _TEMPORARY_FOLDER)

    def _place(
        self, files: dict[str, tuple[str, int]], transfer: Callable[[Path, Path], object]
    ) -> None:
        for name, (key, mode) in files.items():
            target = self._job / name
            target.parent.mkdir(parents=True, exist_ok=True)
            transfer(self._store / key, target)
            target.chmod(mode)

    def _pass_on(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        kills_before = processes.oom_kills()
        for chunk in iter(partial(process.stdout.read, PIECE_BYTES), b""):
            while not (self._link.has_room(0.1) or self._is_stopping):
                pass
            self._link.send("output", base64.b64encode(chunk).decode())
        status = process.wait()
        if status and not self._is_stopping:
            time.sleep(_SIGNAL_LAG_SECONDS)
        is_out_of_memory = status == -signal.SIGKILL and processes.oom_kills() > kills_before
        self._link.send("exit", status, is_out_of_memory)


def main(arguments: list[str]) -> int:
    """The first argument says where the server is, and how the harness reaches it.

    local                  in a job's folder on the harness's machine, by stdio
    stdio HOME SECONDS     on a cluster, by stdio
    socket HOME SECONDS    on a cluster, by running the attach script

    HOME is a folder to make. The server ends when the harness has been silent for SECONDS.
    """
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(f"Ended by {signal.Signals(number).name}"))
    processes.adopt_orphans()
    if arguments == ["local"]:
        job = Path.cwd()
        if TMPDIR_VARIABLE not in os.environ:
            # The container lasts for the job, so its /tmp is no longer new for each attempt.
            parent = "/tmp" if os.access("/tmp", os.W_OK) else job
            os.environ[TMPDIR_VARIABLE] = tempfile.mkdtemp(prefix="h", dir=parent)
        return _serve(job / "server", job, _carry_on_stdio, math.inf)
    connection, folder, timeout = arguments
    home = Path(folder)
    for name in list(os.environ):
        if name.startswith(_SCHEDULER_VARIABLES):
            del os.environ[name]
    os.environ[TMPDIR_VARIABLE] = str(home / _TEMPORARY_FOLDER)
    carry = _carry_on_stdio if connection == "stdio" else partial(_carry_on_socket, home)
    return _serve(home, home / _JOB_FOLDER, carry, float(timeout))


def _serve(home: Path, job: Path, carry: Callable[[Link], None], timeout: float) -> int:
    try:
        home.mkdir(0o700)
    except OSError as error:
        sys.exit(f"Cannot make {home}: {error.strerror}. Each node needs its own {home.parent}.")
    link = Link()
    began = time.monotonic()
    try:
        server = NodeServer(home, job, link)
        carrier = threading.Thread(target=carry, args=(link,), daemon=True)
        carrier.start()
        gpus = {name: os.environ[name] for name in _GPU_VARIABLES if name in os.environ}
        link.send("hello", socket.gethostname(), gpus)
        is_broken = False
        while carrier.is_alive() and time.monotonic() < (link.last_heard or began) + timeout:
            kind, *fields = link.take(0.2) or [None]
            if kind == "quit":
                return 0
            # No command may run in a folder that is only half made.
            if kind is None or (is_broken and kind != "stop"):
                continue
            try:
                getattr(server, kind)(*fields)
                is_broken = False
            except (OSError, subprocess.SubprocessError) as error:
                is_broken = True
                link.send("broken", str(error))
        print("The harness has gone.", file=sys.stderr)
        return 1 if link.last_heard else NO_STDIN
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # Disconnect before the kill, so that it is not reported as a test's crash.
        link.disconnect()
        _kill_all()
        _remove(home)


def _carry_on_stdio(link: Link) -> None:
    def write(data: bytes) -> None:
        # A buffered file's lock would keep Python from ending while we block.
        view = memoryview(data)
        while view:
            view = view[os.write(1, view) :]

    link.carry(partial(os.read, 0, 1 << 16), write)


def _carry_on_socket(home: Path, link: Link) -> None:
    """Let the harness attach by running a script, as often as its connection breaks."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(home / "socket"))
    listener.listen()
    relay = [sys.executable, "-I", "-S", "-c", _RELAY, str(home / "socket")]
    (home / "new").write_text(f"exec {shlex.join(relay)}\n")
    (home / "new").rename(home / ATTACH_SCRIPT)

    def carry(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            link.carry(partial(connection.recv, 1 << 16), connection.sendall)

    while True:
        connection, _ = listener.accept()
        threading.Thread(target=carry, args=(connection,), daemon=True).start()


def _joining(fork_server: int) -> Callable[[], None] | None:
    """Return what takes a new command into a fork server's namespaces, if those are not ours.

    On a cluster each command confines itself. A forked rank has to reach its launcher, though.
    """
    paths = []
    for kind in ("user", "net", "mnt"):
        path = f"/proc/{fork_server}/ns/{kind}"
        # If the fork server has died, the command finds that out, and runs no test.
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path) != os.readlink(f"/proc/self/ns/{kind}"):
                paths.append(path)
    if not paths:
        return None
    import ctypes

    setns = ctypes.CDLL(None, use_errno=True).setns

    def join() -> None:
        folder = os.getcwd()
        for descriptor in [os.open(path, os.O_RDONLY) for path in paths]:
            if setns(descriptor, 0):
                raise OSError(ctypes.get_errno(), "setns failed")
        os.chdir(folder)

    return join


def _kill_all() -> None:
    processes.share_with([])
    processes.kill_descendants()


def copy_if_regular(source: str, target: str) -> None:
    """Leave out sockets and pipes, which mean nothing once their process is gone."""
    if os.path.isfile(source):
        shutil.copy2(source, target)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        # A test may have left folders that are read-only.
        subprocess.call(["chmod", "-R", "u+rwX", folder], stderr=subprocess.DEVNULL)
        shutil.rmtree(folder, ignore_errors=True)
