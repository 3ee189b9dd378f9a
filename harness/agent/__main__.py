"""Entry point of every agent process: `python __main__.py ROLE [ARGUMENT...]`."""

import importlib
import os
import sys

if __name__ == "__main__":
    home, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    # Python puts this folder first, where our modules would shadow those of the tests.
    sys.path[:] = [home, *(path for path in sys.path if path != os.path.join(home, package))]
    # A test may run the harness itself. We are then its child, and have loaded another agent.
    loaded = sys.modules.get(f"{package}.child.start")
    if loaded and not str(loaded.__file__).startswith(home + os.sep):
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]
    sys.exit(importlib.import_module(f"{package}.{sys.argv[1]}").main(sys.argv[2:]))
