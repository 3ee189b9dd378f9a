"""Python imports this at start-up, which gets our hooks into a script or a child without an edit.

A test may start any Python, so this file keeps to what Python 2 understands.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_home, _package = os.path.split(os.path.dirname(os.path.dirname(_here)))

sys.path[:] = [path for path in sys.path if path != _here]
if sys.version_info[:2] >= (3, 8) and sys.implementation.name == "cpython":
    sys.path.insert(0, _home)
    __import__(_package)
    sys.path.remove(_home)
    __import__(_package + ".child").child.start()

# This file hides the cell's own sitecustomize, so import that too, if there is one.
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
