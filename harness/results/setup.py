"""When two runs of a job are the same.

One record holds all that a result depends on. Each comparison takes it whole, and lists only what
does not count for it. So a value that is added to the record counts by default.
"""

from collections.abc import Collection, Mapping

# Groups of named values. `execution/inputs.py` makes it. A group that is absent was not recorded,
# as when the job did not get that far.
Setup = dict[str, dict[str, str]]

# Each of these lists holds groups, and single values as "GROUP NAME".

# A pass clears a failure only if their setups differ in nothing but these.
CHANGED_BY_A_FIX = (
    "suite",
    "cell",
    "rules",
    "commit",
    "code",
    "tracked code",
    "files",
    "build",
    "installed",
    "selection",
    "machine",
)
# A job that did not run or finish on one machine may be made up for on another.
CHANGED_BY_A_MOVE = (
    *CHANGED_BY_A_FIX,
    "options runtime",
    "options backend",
    "args from the shell",
    "variables from the shell",
)
# CI machines differ in their stray files, the ids of their images, and their own variables.
DIFFERS_BETWEEN_SHARDS = ("files", "build", "machine", "variables from the shell")
# The machine that merges results is told nothing of how and where they ran.
UNKNOWN_TO_A_PLAN = (
    *DIFFERS_BETWEEN_SHARDS,
    "selection",
    "args from the shell",
    "paths",
    "options runtime",
    "options backend",
    "options sources",
    "options packages",
    "options no_check",
    "options cold",
    "options repeat",
    "options without_gpus",
)


def differences(first: Setup, second: Setup, ignoring: Collection[str]) -> list[str]:
    """Name each value in which two setups differ, as "GROUP NAME"."""
    # Every run records its options, so JUnit files from other tools are like no run of ours.
    groups = {"options"} | (first.keys() & second.keys())
    found = []
    for group in sorted(groups.difference(ignoring)):
        names = _differing(first.get(group, {}), second.get(group, {}))
        found += [f"{group} {name}" for name in names]
    return [name for name in found if name not in ignoring]


def _differing(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    if first == second:
        return []
    return sorted(name for name in {*first, *second} if first.get(name) != second.get(name))
