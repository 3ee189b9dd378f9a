"""The files, variables and commands that the harness and the agent's processes agree on.

The harness copies one folder into a cell, the root. All these files are in it.
"""

from __future__ import annotations

import os
import sys
from typing import Mapping

AGENT_FOLDER = "agent/harness_agent"
SPEC_FILE = "spec.json"
TESTS_FOLDER = "work"
SCRATCH_FOLDER = "scratch"
# The data files of all attempts, for the program that combines them.
COVERAGE_FOLDER = "coverage"
# One of that program's reports. With it, the harness combines jobs without coverage.py.
LINES_FILE = "lines.json"
# Where the whole folder, and its tests, are in a container.
CONTAINER_ROOT = "/harness-job"
CONTAINER_TESTS = f"{CONTAINER_ROOT}/{TESTS_FOLDER}"

# These name the harness and the job that a process belongs to.
OWNER_VARIABLE = "HARNESS_OWNER"
JOB_VARIABLE = "HARNESS_JOB"
SOCKET_VARIABLE = "HARNESS_AGENT_SOCKET"
PROCESS_INDEX_VARIABLE = "HARNESS_AGENT_PROCESS_INDEX"
# A test's process sets this for its children. child/ has a copy of both, as it cannot import this.
PARENT_INDEX_VARIABLE = "HARNESS_AGENT_PARENT_INDEX"
# A short private folder for the tests' temporary files, where the machine's own is shared.
TMPDIR_VARIABLE = "HARNESS_AGENT_TMPDIR"
# Set if the cell or the suite has a TMPDIR of its own, which the tests then get.
OWN_TMPDIR_VARIABLE = "HARNESS_AGENT_OWN_TMPDIR"
# What a launcher's keepers are to run, as JSON. Launchers read `:` and `$` in their arguments.
COMMAND_VARIABLE = "HARNESS_AGENT_COMMAND"
# Names a folder for each process. All that it writes there is an artifact.
ARTIFACTS_VARIABLE = "HARNESS_ARTIFACTS"
# The job's seed, from which a keeper makes its process's PYTHONHASHSEED.
HASH_SEED_VARIABLE = "HARNESS_AGENT_HASH_SEED"
# If it is set, pytest's working folder comes last on sys.path, and not first.
CWD_LAST_VARIABLE = "HARNESS_AGENT_CWD_LAST"
# A keeper replaces this in its command with its process's index.
PROCESS_INDEX_PLACEHOLDER = "{harness-process-index}"
# What users write for it, in a suite's `junit` and its `command`.
RANK_PLACEHOLDER = "{rank}"

# This runs the cell's Python with the arguments that follow it.
CELL_PYTHON = (
    "sh",
    "-c",
    """\
python=$(command -v python || command -v python3) || {
    echo "python: command not found. A cell needs Python 3.8 or later." >&2
    exit 127
}
exec "$python" "$@"
""",
    "sh",
)

_HERE = os.path.dirname(os.path.abspath(__file__))

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


def in_root(*parts: str) -> str:
    return os.path.join(os.path.dirname(os.path.dirname(_HERE)), *parts)


def node_variables_file() -> str:
    """Name the file with the variables in which this node differs from the others."""
    return in_root(SCRATCH_FOLDER, "node-variables.json")


def fork_servers_file() -> str:
    """Name the file that has the fork servers' pids and addresses, if the attempt starts warm."""
    return in_root("fork-servers.json")


def hash_seed_in(environment: dict[str, str], rank: int) -> dict[str, str]:
    """Return the variable that gives a rank its hash seed, if the job has a seed."""
    seed = environment.get(HASH_SEED_VARIABLE)
    return {"PYTHONHASHSEED": str(int(seed) + rank)} if seed else {}


def sequence_file() -> str:
    """Name the file with rank 0's order of the tests, if another rank has collected another."""
    return in_root(SCRATCH_FOLDER, "sequence.json")


def remote_shell() -> str:
    """Name our stand-in for ssh. horovodrun looks for one by that name."""
    return in_root(SCRATCH_FOLDER, "remote-shell", "ssh")


def shim_folder() -> str:
    """Name a stand-in for the folder of the cell's Python. Only some attempts have one."""
    return in_root(SCRATCH_FOLDER, "prefix", "bin")


def output_pipe(process_index: int) -> str:
    return in_root(SCRATCH_FOLDER, f"output-{process_index}")


def question_pipe(process_index: int) -> str:
    """Name the pipe on which the node agent asks a rank whether it is blocked."""
    return in_root(SCRATCH_FOLDER, f"questions-{process_index}")


def asked_stack_file(process_index: int) -> str:
    """Name the file in which a rank that holds the GIL answers with its main thread's stack."""
    return in_root(SCRATCH_FOLDER, f"answer-{process_index}")


def calls_pipe() -> str:
    """Name the pipe into which all of a node's processes write their collectives."""
    return in_root(SCRATCH_FOLDER, "calls")


def artifacts_folder(process_index: int) -> str:
    return in_root(SCRATCH_FOLDER, f"artifacts-{process_index}")


def child_worlds_file(process_index: int) -> str:
    """Name the file in which a script's children, which have no channel, list their worlds."""
    return in_root(SCRATCH_FOLDER, f"child-worlds-{process_index}")


def steps_file(process_index: int) -> str:
    """Name the file in which a process and its descendants record their training steps."""
    return in_root(SCRATCH_FOLDER, f"steps-{process_index}")


def agent_command(role: str, *arguments: str) -> list[str]:
    """Return the argv that runs `main` in the agent's module `role`."""
    return [sys.executable, os.path.join(_HERE, "__main__.py"), role, *arguments]


def bare_agent_command(role: str, *arguments: str) -> list[str]:
    """Return the argv for a role that needs no site-packages, and starts faster without them."""
    python, *rest = agent_command(role, *arguments)
    return [python, "-I", "-S", *rest]


def keeper_command(process_index: int | str, argv: list[str]) -> list[str]:
    """Run a program under a keeper. `process_index` is a number, or the variable that will hold it.

    With no `argv`, the keeper takes it from `COMMAND_VARIABLE`.
    """
    return bare_agent_command("rank.keeper", str(process_index), *argv)


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    return [gpu for gpu in environment.get(VISIBLE_GPUS_VARIABLE, "").split(",") if gpu]


def is_mig_slice(uuid: str) -> bool:
    return uuid.startswith("MIG-")


def gpus_of_rank(rank: int, gpus: list[str]) -> list[str]:
    """A rank sees all the GPUs, but only one MIG slice: CUDA would show it just the first."""
    if any(map(is_mig_slice, gpus)):
        return [gpus[rank % len(gpus)]]
    return gpus


def gpus_of_worker(worker: int, gpus: list[str], workers: int) -> list[str]:
    """xdist workers divide the GPUs up. If there are too few, several share each one."""
    if 0 < len(gpus) <= worker:
        return [gpus[worker % len(gpus)]]
    return gpus[worker::workers]
