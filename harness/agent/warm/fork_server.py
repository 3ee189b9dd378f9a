"""The fork server of one rank or worker. A copy of it becomes the process that a keeper wants."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import json
import os
import signal
import socket
import struct
import sys
import threading
from array import array
from typing import NoReturn

from ..node import processes
from ..rank import runner
from ..rank.preloaded import Preloaded
from ..spec import PreloadSpec
from .preloading import HARMLESS_FILES, UnsafeError, mapped_files, open_files, preload

# The kernel passes no more in one message.
_MAX_DESCRIPTORS = 253


def main(_arguments: list[str]) -> int:
    """Import, report to the preloader on stdout, and serve. Only a test process returns."""
    lifelines = _die_with_node_server()
    with open(os.dup(1), "w", encoding="utf-8") as preloader, open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        processes.adopt_orphans()
        runner.add_working_folder()
        spec = PreloadSpec.load()
        try:
            preloaded = preload(spec.modules, spec.is_watched)
        except UnsafeError as reason:
            print(json.dumps({"cold": str(reason)}), file=preloader, flush=True)
            # The preloaded modules' exit handlers are for the test processes.
            os._exit(0)
        address = f"harness-{os.urandom(12).hex()}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("\0" + address)
        listener.listen(socket.SOMAXCONN)
        libraries = (file for file in mapped_files() if ".so" in os.path.basename(file))
        files = [*preloaded.modules.values(), *libraries, *preloaded.opened]
        print(json.dumps({"address": address, "files": files}), file=preloader)
    return _run(_serve(listener, lifelines, preloaded))


def _die_with_node_server() -> list[int]:
    """Have SIGIO kill us when our stdin closes, even in a hung import. Return the descriptors."""
    # An open file signals only one process, and the other fork servers share ours.
    reopened = os.open("/proc/self/fd/0", os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(reopened, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(reopened, fcntl.F_SETFL, os.O_ASYNC)
    # The shared one stays open too. Older kernels signal when any reader of a pipe goes.
    return [reopened, os.dup(0)]


def _serve(listener: socket.socket, lifelines: list[int], preloaded: Preloaded) -> list[str]:
    """Return only in a test process, with the command that it stands in for."""
    # The kernel then reaps our children, and the orphans that we adopt.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as keeper:
            credentials = keeper.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            _, user, _ = struct.unpack("3I", credentials)
            if user == os.geteuid() and os.fork() == 0:
                listener.close()
                for lifeline in lifelines:
                    os.close(lifeline)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                command = _become_test_process(keeper, preloaded)
                signal.signal(signal.SIGCHLD, on_child or signal.SIG_DFL)
                return command


def _run(command: list[str]) -> int:
    """Do what Python would do for the runner's command, or for that of an xdist worker."""
    importlib.invalidate_caches()
    if "-c" not in command:
        sys.argv = command[1:]
        return runner.run_pytest()
    sys.argv = ["-c"]
    main = sys.modules["__main__"] = type(sys)("__main__")
    exec(command[-1], vars(main))
    return 0


def _exit_code(status: int) -> int:
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _become_test_process(keeper: socket.socket, preloaded: Preloaded) -> list[str]:
    """Take the keeper's request, and fork again. The parent waits, and the child returns."""
    # The import may have left these open. Any others are of no use here.
    taken = {number for number, path in open_files().items() if path in HARMLESS_FILES} - {0, 1, 2}
    received = array("i")
    _, rights, _, _ = keeper.recvmsg(1, socket.CMSG_SPACE(_MAX_DESCRIPTORS * received.itemsize))
    received.frombytes(rights[0][2])
    with keeper.makefile("rb") as lines:
        command, environment, folder, numbers, cores = json.loads(lines.readline())
    refusal = preloaded.why_not_forkable(environment)
    if not refusal and taken.intersection(numbers):
        refusal = "the import holds a file descriptor that the launcher needs"
    if refusal:
        _tell(keeper, refusal)
        os._exit(0)
    os.setsid()
    # A TERM for the whole group is meant for the test process, and its waiter must outlive it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if child := os.fork():
        _wait_for(child, keeper)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    keeper.close()
    _renumber(dict(zip(numbers, received)))
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    preloaded.adopt(environment)
    return list(command)


def _renumber(descriptors: dict[int, int]) -> None:
    # First move all out of the way, since one may be where another belongs.
    above = max(*descriptors, *descriptors.values()) + 1
    moved = {}
    for number, received in descriptors.items():
        moved[number] = fcntl.fcntl(received, fcntl.F_DUPFD, above)
        os.close(received)
    for number, copy in moved.items():
        os.dup2(copy, number)
        os.close(copy)


def _wait_for(child: int, keeper: socket.socket) -> NoReturn:
    def end_with_keeper() -> None:
        with contextlib.suppress(OSError):
            keeper.recv(1)
        os.killpg(0, signal.SIGKILL)

    _tell(keeper, [child, os.getpid()])
    threading.Thread(target=end_with_keeper, daemon=True).start()
    _tell(keeper, _exit_code(os.waitpid(child, 0)[1]))
    os._exit(0)


def _tell(keeper: socket.socket, answer: object) -> None:
    with contextlib.suppress(OSError):
        keeper.sendall(json.dumps(answer).encode() + b"\n")
