"""A stand-in for ssh, so that launchers reach other nodes with no sshd, key or open port.

    launcher -> this program -> node agent -> hub -> the other node's agent -> sh -c COMMAND

The command's output stays on its own node, as that node's launcher output. Its status comes back.
"""

from __future__ import annotations

import json
import os
import shlex
import socket
import sys

from ..encoding import to_dict
from ..layout import SOCKET_VARIABLE, bare_agent_command, remote_shell
from ..protocol import RemoteCall

# ssh's own status for a failure.
UNREACHABLE = 255
_OPTIONS_WITH_A_VALUE = ("-o", "-p", "-i", "-l", "-F")


def install_remote_shell() -> None:
    os.makedirs(os.path.dirname(remote_shell()), exist_ok=True)
    command = shlex.join(bare_agent_command("node.remote_shell"))
    with open(remote_shell(), "w", encoding="utf-8") as file:
        file.write(f'#!/bin/sh\nexec {command} "$@"\n')
    os.chmod(remote_shell(), 0o755)


def main(arguments: list[str]) -> int:
    # As with ssh, options may stand on both sides of the host.
    host, *rest = _past_options(arguments)
    call = RemoteCall(os.urandom(8).hex(), host, " ".join(_past_options(rest)))
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect("\0" + os.environ[SOCKET_VARIABLE])
        agent.sendall(f"{json.dumps(to_dict(call))}\n".encode())
        reply = agent.makefile("rb").readline()
    # The text of a reply follows its first byte.
    status = int(json.loads(reply[1:])) if reply else UNREACHABLE
    if status == UNREACHABLE:
        print(f"harness: cannot run a command on {host}", file=sys.stderr)
    return status


def _past_options(words: list[str]) -> list[str]:
    while words and words[0].startswith("-"):
        length = 2 if words[0] in _OPTIONS_WITH_A_VALUE else 1
        words = words[length:]
    return words
