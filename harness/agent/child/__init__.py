"""What runs in the Python processes that a test or a script starts, its children.

A child has no channel. It appends notes to a file of its own, which the node agent reads.

A test may start a thousand children, so each loads as little as it can, in three steps:

- start.py, as Python starts;
- hooks.py and record.py, when it fails, forks, or imports what threads and workers need;
- libraries.py, when it imports a framework.

Only the last may import a module that Python has not loaded or built in. That rules out `typing`,
`contextlib` and `__future__` in the others, whose annotations are therefore quoted.
"""
