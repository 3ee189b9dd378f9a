"""Name the process that an earlier test left running, or what held a port that a test wanted."""

import re
from collections.abc import Container, Sequence
from dataclasses import replace

from harness.agent.process_events import Neighbour
from harness.results.names import script_of
from harness.results.outcomes import Test
from harness.util.text import count_of, first_line, printable

_PORT_IN_USE = re.compile(r"(?i).*(address (already )?in use|EADDRINUSE|failed to listen).*")
# As in "port: 29500", "('127.0.0.1', 29500)" and "[::]:29500".
_PORT = re.compile(r"(?i)(?:\bport\b\W{1,3}|', |(?:\]|\d\.\d+|localhost|::):)(\d{2,5})\b")
# Open MPI takes free ports from 1024 on, and Linux gives out those from 32768 on.
_FIXED_PORTS = range(2048, 32768)
_UNNAMED_PORT = "The error names no port, so this is only the likely cause."
_MAX_NAMED = 3
_COMMAND_LENGTH = 120
_OWN_ADVICE = "This test binds the port twice, or an earlier one has left its socket open."
_ADVICE = {
    "leftover": "An earlier test left a process on the port. Have that test end it, and wait.",
    "running": "Tests that run side by side want one port. Have each ask for a free one.",
    "other job": (
        "Another job of this run held the port at the same time. Have the test ask the system for "
        "a free port, give each job a container with --runtime docker, or pass -j 1."
    ),
    "other run": "Another run on this machine held the port. Wait for it, or use a free port.",
}


def with_neighbours(test: Test, neighbours: Sequence[Neighbour]) -> Test:
    """Add to a test that has failed what was around it then, as far as that may explain it."""
    cause = test.cause
    if not cause:
        return test
    if complaints := _port_complaints(test):
        holders = _holders(test, neighbours, complaints)
        if holders:
            advice = _OWN_ADVICE if _is_own(holders[0], test) else _ADVICE[holders[0].kind]
            if not _PORT.search(complaints):
                advice += f" {_UNNAMED_PORT}"
            test = replace(test, cause=replace(cause, advice=advice))
        return _naming(test, holders)
    # A fixture's server may rightly outlast its first test, and seldom explains a wrong value.
    if (cause.error or "").startswith("AssertionError") and not test.passes_alone:
        return test
    leftovers = [neighbour for neighbour in neighbours if neighbour.kind == "leftover"]
    return _naming(test, [neighbour for neighbour in leftovers if not _is_own(neighbour, test)])


def needs_a_leftover(test: Test, neighbours: Sequence[Neighbour]) -> bool:
    """Say whether the test wanted a port that an earlier one may have left in use."""
    complaints = _port_complaints(test) if neighbours else ""
    holders = _holders(test, neighbours, complaints) if complaints else []
    return any(holder.kind == "leftover" or _is_own(holder, test) for holder in holders)


def _is_own(neighbour: Neighbour, test: Test) -> bool:
    return neighbour.name in (test.id, script_of(test.id))


def _port_complaints(test: Test) -> str:
    """Return the lines of a test's failures that say that a port is taken."""
    lines = []
    for run in test.runs:
        if run.is_failure:
            # The output of a failed assertion may hold an error that the test expected.
            said = f"{run.message}\n{run.cause.error if run.cause else ''}"
            is_an_assertion = run.message.startswith("AssertionError")
            text = said if is_an_assertion else f"{said}\n{run.output}"
            lines += [line for line in text.splitlines() if _PORT_IN_USE.match(line)]
    return "\n".join(lines)


def _holders(test: Test, neighbours: Sequence[Neighbour], complaints: str) -> list[Neighbour]:
    """Keep those with a port that the error names. If it names none, keep the likeliest."""
    own = [one for one in neighbours if _is_own(one, test)]
    others = [one for one in neighbours if one not in own]
    if named := set(map(int, _PORT.findall(complaints))):
        return _with_ports(others, named) or _with_ports(own, named)
    leftovers = [one for one in others if one.kind == "leftover" and one.ports]
    of_this_run = [one for one in others if one.kind != "other run"]
    return leftovers or _with_ports(own, _FIXED_PORTS) or _with_ports(of_this_run, _FIXED_PORTS)


def _with_ports(neighbours: Sequence[Neighbour], ports: Container[int]) -> list[Neighbour]:
    holders = []
    for neighbour in neighbours:
        if held := [port for port in neighbour.ports if port in ports]:
            holders.append(neighbour._replace(ports=held))
    return holders


def _naming(test: Test, neighbours: Sequence[Neighbour]) -> Test:
    sentences = list(dict.fromkeys(_describe(neighbour, test) for neighbour in neighbours))
    if rest := sentences[_MAX_NAMED:]:
        sentences[_MAX_NAMED:] = [f"And {count_of(len(rest), 'more process')} like these."]
    return replace(test, notes=(*test.notes, *sentences))


def _describe(neighbour: Neighbour, test: Test) -> str:
    name = printable(neighbour.name)
    noun = "ports" if len(neighbour.ports) > 1 else "port"
    ports = f"{noun} {', '.join(map(str, neighbour.ports[:_MAX_NAMED]))}"
    if _is_own(neighbour, test):
        return f"The test's own process {neighbour.pid} was listening on {ports}."
    if neighbour.kind == "other job":
        return f"The other job {name} of this run was listening on {ports}."
    if neighbour.kind == "other run":
        return f"The job {name} of another run on this machine was listening on {ports}."
    if neighbour.kind == "running":
        return f"{name}, which ran at the same time in another worker, was listening on {ports}."
    command = first_line(printable(neighbour.command), _COMMAND_LENGTH)
    holding = f", which holds {ports}" if neighbour.ports else ""
    return f"The earlier test {name} left running process {neighbour.pid}{holding}: {command}"
