"""Entry point of every agent process: `python __main__.py ROLE [ARGUMENT...]`."""

import importlib
import os
import sys

if __name__ == "__main__":
    home, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    # Python puts this folder first, where our modules would shadow those of the tests.
    sys.path[:] = [home, *(path for path in sys.path if path != os.path.join(home, package))]
    sys.exit(importlib.import_module(f"{package}.{sys.argv[1]}").main(sys.argv[2:]))
