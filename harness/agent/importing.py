"""Act when a module is imported. Children load this, so it imports nothing that is slow."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Callable


def after_import(name: str, on_import: "Callable[[Any], None]") -> None:
    """Call a function with a module, now or as soon as it has been imported."""
    if name in sys.modules:
        _tell(on_import, sys.modules[name])
    else:
        finder: Any = _AfterImport(name, on_import)
        sys.meta_path.insert(0, finder)


def _tell(on_import: "Callable[[Any], None]", module: "Any") -> None:
    try:
        on_import(module)
    except Exception:
        # A mocked library is the tests' business, and must not fail them here.
        return


def find_spec(name: str, *arguments: "Any") -> "ModuleSpec | None":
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
            spec = find_spec(name, *arguments)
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
            if module.__name__ == self._name:
                _tell(self._on_import, module)

        loader.exec_module = exec_module
