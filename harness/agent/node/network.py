"""Find the address and the interface by which the other nodes reach this one."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import struct
from typing import Callable

from ..clock import monotonic
from ..protocol import NodeReady

_SIOCGIFADDR = 0x8915
# Docker knows a container's name only once it has started.
_NAME_TIMEOUT_SECONDS = 30


class NoRoute(Exception):
    """This node cannot reach the others, which is no fault of the tests."""


def find_own_address(peer: str, pause: Callable[[], None]) -> NodeReady:
    """Return our end of the route to another node. Our own name may resolve to loopback."""
    deadline = monotonic() + _NAME_TIMEOUT_SECONDS
    with socket.socket(type=socket.SOCK_DGRAM) as probe, socket.socket() as listener:
        while True:
            try:
                # This sends nothing.
                probe.connect((peer, 9))
                break
            except OSError as error:
                if monotonic() > deadline:
                    raise NoRoute(f"it has no IPv4 route to {peer} ({error})") from error
                pause()
        address = probe.getsockname()[0]
        listener.bind((address, 0))
        return NodeReady(address, _interface_with(address), listener.getsockname()[1])


def address_of(interface: str) -> str | None:
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        return socket.inet_ntoa(answer[20:24])
    return None


def _interface_with(address: str) -> str:
    for _, name in socket.if_nameindex():
        if address_of(name) == address:
            return name
    raise NoRoute(f"none of its interfaces has {address} as its first address")
