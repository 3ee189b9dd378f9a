"""Asks MPI and Horovod how many ranks they see, as soon as each has started."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable

_Report = Callable[[str, int], None]


def watch_worlds(send: Callable[..., None]) -> None:
    """Asking later would not do: a script may shut either library down before it ends."""
    told = set()

    def report(library: str, size: int) -> None:
        if library not in told:
            told.add(library)
            send("world", library=library, size=size)

    watchers = {"mpi4py.MPI": _watch_mpi, "horovod.common.basics": _watch_horovod}
    for name, watch in watchers.items():
        if name in sys.modules:
            watch(sys.modules[name], report)
        else:
            finder: Any = _AfterImport(name, functools.partial(watch, report=report))
            sys.meta_path.insert(0, finder)


def _watch_mpi(mpi: Any, report: _Report) -> None:
    def ask(*_: object, **__: object) -> None:
        if mpi.Is_initialized() and not mpi.Is_finalized():
            report("MPI", mpi.COMM_WORLD.Get_size())

    ask()
    if not mpi.Is_initialized():
        mpi.Init, mpi.Init_thread = _then(mpi.Init, ask), _then(mpi.Init_thread, ask)


def _watch_horovod(basics: Any, report: _Report) -> None:
    def ask(horovod: Any, comm: object = None, *_: object, **__: object) -> None:
        # Given a communicator, Horovod's world is meant to be a part of the whole.
        if comm is None:
            report("Horovod", horovod.size())

    basics.HorovodBasics.init = _then(basics.HorovodBasics.init, ask)


def _then(function: Callable[..., Any], follow: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        result = function(*arguments, **keywords)
        # A mocked library is the tests' business, and must not fail them here.
        with contextlib.suppress(Exception):
            follow(*arguments, **keywords)
        return result

    return call


class _AfterImport:
    """An import hook that lets the usual finders load one module, and then calls a function."""

    def __init__(self, name: str, on_import: Callable[[Any], None]) -> None:
        self._name, self._on_import, self._is_finding = name, on_import, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            loader: Any = spec.loader
            loader.exec_module = _then(loader.exec_module, self._after_loading)
        return spec

    def _after_loading(self, module: Any) -> None:
        # One loader may serve a whole archive.
        if module.__name__ == self._name:
            self._on_import(module)
