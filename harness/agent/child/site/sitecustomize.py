"""Python imports this at start-up, which gets our hooks into a script or a child without an edit.

A test may start any Python, so this file keeps to what Python 2 understands.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_package = "harness_agent.child"


def _load(name):  # type: ignore[no-untyped-def]
    """Load one of our modules by its path. To import it, and its packages, takes twice as long."""
    full_name = _package + "." + name
    if full_name not in sys.modules:
        path = os.path.dirname(_here) + "/" + name + ".py"
        # These are importlib.util's own functions, which are loaded already.
        spec = sys.modules["_frozen_importlib_external"].spec_from_file_location(full_name, path)
        sys.modules[full_name] = sys.modules["_frozen_importlib"].module_from_spec(spec)
        spec.loader.exec_module(sys.modules[full_name])
    return sys.modules[full_name]


sys.path[:] = [path for path in sys.path if path != _here]
if sys.version_info[:2] >= (3, 8) and sys.implementation.name == "cpython":
    _load("record")  # type: ignore[no-untyped-call]
    _load("start").start()  # type: ignore[no-untyped-call]

# This file hides the cell's own sitecustomize, so import that too, if there is one.
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
