"""Python imports this at start-up, which gets our hooks into a script or a child without an edit.

A test may start any Python, so this file keeps to what Python 2 understands.
"""

import sys
from os import F_OK, access

_here = __file__.rpartition("/")[0]
_name = "harness_agent.child.start"
_may_hide_another = True

while _here in sys.path:
    sys.path.remove(_here)
if sys.version_info[:2] >= (3, 8) and sys.implementation.name == "cpython":
    # It has what `importlib.machinery` offers, and is loaded already.
    _importlib = sys.modules["_frozen_importlib_external"]
    # An import that fails takes ten times as long as a look for the files. But only an import can
    # ask an archive, or a finder besides Python's own three.
    _suffixes = ["", ".py", ".pyc"] + _importlib.EXTENSION_SUFFIXES  # noqa: RUF005 (Python 2)
    _may_hide_another = len(sys.meta_path) != 3
    for _folder in sys.path:
        if access(_folder + "/", F_OK):
            for _suffix in _suffixes:
                _may_hide_another |= access(_folder + "/sitecustomize" + _suffix, F_OK)
        else:
            _may_hide_another |= access(_folder, F_OK)
    # Load it by its path. To import it, and its packages, takes twice as long.
    if _name not in sys.modules:
        _start = sys.modules[_name] = type(sys)(_name)
        _start.__file__ = _here.rpartition("/")[0] + "/start.py"
        exec(_importlib.SourceFileLoader(_name, _start.__file__).get_code(_name), vars(_start))
    sys.modules[_name].start()

# The cell may have a sitecustomize of its own.
if _may_hide_another:
    _ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as _error:
        if getattr(_error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", _ours)
