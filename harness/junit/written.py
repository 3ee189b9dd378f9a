"""Read the JUnit files that one attempt of a command wrote, and find the rank of each."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

from harness.agent.layout import ARTIFACTS_VARIABLE, RANK_PLACEHOLDER
from harness.agent.spec import AttemptSpec
from harness.diagnosis import cause_of
from harness.junit.counting import JunitCounter
from harness.junit.reader import runs_in
from harness.results import names
from harness.results.outcomes import Run
from harness.util.masking import mask
from harness.util.text import first_line, printable
from harness.verdicts.attempt.scripts import Written, WrittenFile
from harness.verdicts.job.judging import leading_failure_first

_NUMBER = re.compile(r"\d{1,9}")
_LAST_LINES = 30
_ADVICE = "Check that the command writes it where the suite's `junit` says. Read the job's log."
_SHARED_ADVICE = (
    f"Give each rank its own file: put {RANK_PLACEHOLDER} in its name, in `junit` and in "
    f"`command`, or write it to ${ARTIFACTS_VARIABLE}."
)


def read_written(files: Sequence[WrittenFile], spec: AttemptSpec, attempt: int) -> Written:
    """Every glob has to match a good file of every rank."""
    reading = _Reading(spec, attempt)
    for glob in dict.fromkeys(spec.junit):
        reading.add(glob, [file for file in files if file.glob == glob])
    for runs in reading.written.runs.values():
        runs.sort(key=leading_failure_first)
    return reading.written


class _Reading:
    """Gathers `written`, with one call of `add` for each glob."""

    def __init__(self, spec: AttemptSpec, attempt: int) -> None:
        self.written = Written()
        self._spec = spec
        self._attempt = attempt
        self._processes = set(range(spec.test_processes))
        self._node_of: dict[int, str | None] = {}
        for node, indexes in zip(spec.nodes, spec.processes_by_node(), strict=True):
            self._node_of.update(dict.fromkeys(indexes, node or None))
        # Two globs may match one file, and two nodes may send it from one volume.
        self._seen: set[tuple[str, int | None, bytes]] = set()

    def add(self, glob: str, files: Sequence[WrittenFile]) -> None:
        series = _series_among([file.name for file in files if file.owner is None])
        lacking = set(self._processes)
        for file in files:
            owner = file.owner
            if owner is None:
                owner = self._rank_in(file.name, series)
            if owner is None:
                lacking.clear()
            else:
                lacking.discard(owner)
            if (file.name, owner, bytes(file.content)) not in self._seen:
                self._seen.add((file.name, owner, bytes(file.content)))
                self._add_file(file, owner)
        for index in sorted(lacking):
            self._add_problem(index, f"The command wrote no file that matches {glob}")

    def _rank_in(self, name: str, series: dict[tuple[str, str], set[int]]) -> int | None:
        """Find the one number in a file's name that runs through the ranks, as in out-*.xml."""
        fitting = {}
        for before, number, after in _numbers_in(name):
            if series[before, after] <= self._processes:
                fitting[before, after] = number
        complete = [place for place in fitting if series[place] == self._processes]
        places = complete or list(fitting)
        return fitting[places[0]] if len(places) == 1 else None

    def _add_file(self, file: WrittenFile, owner: int | None) -> None:
        if file.problem:
            self._add_problem(owner, f"{file.name} {file.problem}")
            return
        if owner is None:
            message = f"{file.name} is not one rank's own, so a rank may have overwritten another's"
            self._add_problem(None, message, _SHARED_ADVICE)
        counter = JunitCounter()
        root = counter.read(file.name, bytes(file.content))
        for problem in counter.problems.values():
            self._add_problem(owner, f"{file.name} {problem}")
        if root is not None:
            _mask(root)
            self._add_cases(root, owner)

    def _add_cases(self, root: Element, owner: int | None) -> None:
        node = None if owner is None else self._node_of[owner]
        for place, (case, runs) in enumerate(runs_in(root, self._rank_of(owner)), 1):
            name = _name_of(case) or f"unnamed case {place}"
            test = names.in_script(self._spec.script_name or "", name)
            its_runs = self.written.runs.setdefault(test, [])
            for run in runs:
                # The tries that the tool itself repeated come one attempt earlier.
                attempt = self._attempt + run.attempt - 1
                its_runs.append(_with_output_shown(replace(run, attempt=attempt, node=node)))

    def _add_problem(self, owner: int | None, problem: str, advice: str = _ADVICE) -> None:
        message = printable(mask(problem))
        rank = self._rank_of(owner)
        cause = replace(cause_of("harness", message, advice), rank=rank)
        node = None if owner is None else self._node_of[owner]
        run = Run(self._attempt, rank, "error", message=message, cause=cause, node=node)
        self.written.problems.append(run)

    def _rank_of(self, owner: int | None) -> int | None:
        return owner if self._spec.ranks else None


def _series_among(files: Sequence[str]) -> dict[tuple[str, str], set[int]]:
    """Map the text before and after each number in these names to the numbers that it has."""
    series = defaultdict(set)
    for name in files:
        for before, number, after in _numbers_in(name):
            series[before, after].add(number)
    return series


def _numbers_in(name: str) -> Iterator[tuple[str, int, str]]:
    for found in _NUMBER.finditer(name):
        yield name[: found.start()], int(found[0]), name[found.end() :]


def _name_of(case: Element) -> str:
    """CTest gives a test's name as its class too."""
    parts = dict.fromkeys([case.get("classname", ""), case.get("name", "")])
    return "::".join(" ".join(part.split()) for part in parts if part)


def _with_output_shown(run: Run) -> Run:
    """CTest says only that a test failed. Its output says why, and tells one fault from another."""
    lines = run.output.strip().splitlines()
    if run.details or not (run.cause and lines) or lines[-1] in run.message:
        return run
    diagnosed = run.cause.error
    quote = diagnosed if diagnosed and diagnosed not in run.message else first_line(lines[-1])
    return replace(run, message=f"{run.message} [{quote}]", details="\n".join(lines[-_LAST_LINES:]))


def _mask(root: Element) -> None:
    """Mask secrets before any text is cut, and after XML's escapes are gone."""
    for element in root.iter():
        element.text = element.text and mask(element.text)
        if "message" in element.attrib:
            element.set("message", mask(element.attrib["message"]))
