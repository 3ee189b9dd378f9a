"""The commands that rerun one job or one test."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from harness.results.model import JobResult
from harness.results.names import selector_of
from harness.results.outcomes import Test


@dataclass(frozen=True)
class Rerun:
    """A job's stored command, in its three parts. No other code looks inside that command.

    The results' request cannot stand in for it. A merge keeps one request for all its runs, while
    each job keeps the command of the run in which it failed.
    """

    # `harness run`, and the options that all the jobs of a run share.
    setup: tuple[str, ...]
    # The job's own options, which start with --cell.
    selection: tuple[str, ...]
    # `--` and pytest's options, if it has any.
    for_pytest: tuple[str, ...]

    @classmethod
    def of(cls, job: JobResult) -> "Rerun | None":
        if "run" not in job.rerun:
            return None
        # Old results start with the program's path on their machine.
        argv = ("harness", *job.rerun[job.rerun.index("run") :])
        ours, for_pytest = _split_before("--", argv)
        setup, selection = _split_before("--cell", ours)
        return cls(setup, selection, for_pytest)

    @property
    def argv(self) -> tuple[str, ...]:
        return self.setup + self.selection + self.for_pytest

    def has_option(self, flag: str) -> bool:
        return flag in self.setup or flag in self.selection


def rerun_of(job: JobResult) -> Rerun | None:
    """Return the command to offer for a job, if there is one."""
    if job.status == "not-applicable":
        return None
    return Rerun.of(job)


def rerun_command(
    job: JobResult, test: Test | None = None, local: Sequence[str] = ()
) -> str | None:
    """Return the command for a shell. `local` is the setup for the machine that ran the job."""
    command = rerun_of(job)
    if command is None:
        return None
    if local and command.selection:
        command = replace(command, setup=tuple(local))
    selector = rerun_selector(job, test) if test else None
    if test and test.after and not selector:
        # An --after is at fault, and the whole job would pass without it.
        return None
    if test and selector:
        after = chain.from_iterable(("--after", name) for name in test.after)
        command = replace(command, selection=(*command.selection, *after, "--test", selector))
    return shlex.join(command.argv)


def rerun_selector(job: JobResult, test: Test) -> str | None:
    """Return the --test that repeats a test's result, or None if that takes the whole job."""
    return None if why_not_alone(job, test) else selector_of(test.id)


def why_not_alone(job: JobResult, test: Test) -> str | None:
    """Say why a run of only this test would be red, though the test is not."""
    if test.is_red:
        return None
    if test.verdict == "skipped":
        return "A run in which every test is skipped is red."
    kinds = {check.kind for check in job.checks}
    if "floor" in kinds:
        return "One test alone may miss the coverage floor."
    if "output" in kinds and not job.rules.is_script:
        return "One test alone may miss the suite's `must_print`."
    return None


def _split_before(word: str, argv: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    position = argv.index(word) if word in argv else len(argv)
    return argv[:position], argv[position:]
