"""Act when a module is imported. Every child loads this, so it imports nothing that is slow."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Callable, Container


def after_import(name: str, on_import: "Callable[[Any], None]") -> None:
    """Call a function with a module, now or as soon as it has been imported."""
    if name in sys.modules:
        on_import(sys.modules[name])
    else:
        finder: Any = _AfterImport(name, on_import)
        sys.meta_path.insert(0, finder)


def before_import(names: "Container[str]", prepare: "Callable[[], None]") -> None:
    """Call a function once, just before Python looks for the first of these modules."""
    finder: Any = _BeforeImport(names, prepare)
    sys.meta_path.insert(0, finder)


def _find_spec(name: str, *arguments: "Any") -> "ModuleSpec | None":
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, *arguments)):
            return spec
    return None


class _AfterImport:
    """An import hook that lets the usual finders load one module, and then calls a function.

    `after_import` puts it first on `sys.meta_path`, where it stays until the process ends.
    """

    def __init__(self, name: str, on_import: "Callable[[Any], None]") -> None:
        self._name = name
        self._on_import = on_import
        self._is_finding = False

    def find_spec(self, name: str, *arguments: object) -> "ModuleSpec | None":
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = _find_spec(name, *arguments)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: "Any") -> None:
        plain_exec = loader.exec_module

        def exec_module(module: "Any") -> None:
            __tracebackhide__ = True
            plain_exec(module)
            # One loader may serve a whole archive.
            if module.__name__ != self._name:
                return
            try:
                self._on_import(module)
            except Exception:
                # A mocked library is the tests' business, and must not fail them here.
                return

        loader.exec_module = exec_module


class _BeforeImport:
    """An import hook that calls a function once. It stays on `sys.meta_path`, and does no more."""

    def __init__(self, names: "Container[str]", prepare: "Callable[[], None]") -> None:
        self._names = names
        self._prepare = prepare

    def find_spec(self, name: str, *arguments: object) -> "ModuleSpec | None":
        if name not in self._names:
            return None
        self._names = ()
        self._prepare()
        # The function may have added hooks for this very module, ahead of this one.
        return _find_spec(name, *arguments)
