"""What runs in the Python processes that a test or a script starts, its children.

A child has no channel. It appends notes to a file of its own, which the node agent reads.

A test may start a thousand children, so each has about a millisecond for this. Until a child fails
or imports a framework, it imports no module that Python has not loaded or built in. That rules out
`typing`, `contextlib` and `__future__`, and so the annotations here are quoted.
"""

import os

from . import hooks, record

# A keeper sets this for the process that it starts.
PROCESS_INDEX_VARIABLE = "HARNESS_AGENT_PROCESS_INDEX"
# The node agent leaves a file of this name in the scratch folder, if the attempt runs a script.
SCRIPT_MARKER = "script"

_has_started = False


def start(keepers_index: "int | None" = None) -> None:
    """Hook a Python as it starts. Our sitecustomize.py and our .pth file may both call this.

    The .pth file gives the process index of the keeper above it, in case the variables are gone.
    """
    global _has_started
    if _has_started:
        return
    _has_started = True
    hooks.watch_children()
    parents_index = os.environ.get(hooks.PARENT_INDEX_VARIABLE)
    if parents_index:
        _start_as_child(int(parents_index))
    elif PROCESS_INDEX_VARIABLE not in os.environ:
        _start_without_variables(keepers_index)
    elif _is_in_scratch(SCRIPT_MARKER):
        from ..rank.scripts import install_hooks

        install_hooks(int(os.environ[PROCESS_INDEX_VARIABLE]))


def _start_without_variables(keepers_index: "int | None") -> None:
    if keepers_index is not None:
        _start_as_child(keepers_index)
        return
    from .keepers import find_keeper

    keeper = find_keeper()
    # A launcher has no keeper. A test may itself run the harness, whose keepers are not ours.
    if keeper and __file__.startswith(keeper[0] + os.sep):
        _start_as_child(keeper[1])


def _start_as_child(process_index: int) -> None:
    # A suite's wrapper may start the script as its child.
    if _is_in_scratch(f"statuses-{process_index}") and _is_in_scratch(SCRIPT_MARKER):
        from ..rank.scripts import record_script

        record_script(process_index)
    hooks.watch_child(process_index)


def _is_in_scratch(name: str) -> bool:
    return os.access(f"{record.SCRATCH}/{name}", os.F_OK)
