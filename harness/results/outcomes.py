"""The records of one test in results.json: its runs, its verdict and its cause."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from harness.results.notices import Notice

# A stopped run was ended because of what happened on another rank.
Outcome = Literal["passed", "skipped", "failed", "error", "stopped"]
Verdict = Literal["passed", "flaky", "known", "skipped", "failed", "error"]
VERDICTS: tuple[Verdict, ...] = ("passed", "flaky", "known", "skipped", "failed", "error")
# What differs between two failures with one cause: addresses, folders, sizes, times, ranks.
_INCIDENTAL = re.compile(
    r"0x[0-9a-f]+|(?<![\w.])/\S*/|(?<![\w.])(?<!exited with code )\d+\b(?!\.\d+\.)|(?<=_)\d+\b"
)


@dataclass(frozen=True)
class Cause:
    """Why a test failed, and what to do about it."""

    category: str
    rank: int | None
    error: str | None
    advice: str
    # It only reports that something failed elsewhere.
    follow_on: bool = False
    # It comes from versions that do not fit, so a retry cannot help.
    deterministic: bool = False
    # It comes from the network or the disk, so a retry may help.
    transient: bool = False
    # Tells apart faults with one message: the line of code that raised it, or a last output.
    origin: str = ""


@dataclass(frozen=True)
class LaterFault:
    """A fault after a run's first, as in a later subtest or in teardown."""

    message: str
    cause: Cause
    # As in `Run`.
    errors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Predicate:
    """A message about a rank, without its subject, so that it can be said of several ranks."""

    # Such as "exited with code 1" or "killed by the kernel".
    text: str
    # It needs "was" or "were" in front.
    is_passive: bool = False

    def sentence(self, subject: str, is_plural: bool = False) -> str:
        if not self.is_passive:
            return f"{subject} {self.text}"
        verb = "were" if is_plural else "was"
        return f"{subject} {verb} {self.text}"


@dataclass(frozen=True)
class Run:
    """One test on one rank in one attempt."""

    attempt: int
    rank: int | None
    outcome: Outcome
    seconds: float = 0
    message: str = ""
    details: str = ""
    output: str = ""
    cause: Cause | None = None
    later_faults: tuple[LaterFault, ...] = ()
    # The reason of each skipped subtest.
    skipped_subtests: tuple[str, ...] = ()
    # It counts as skipped because it failed as its xfail mark says.
    xfailed: bool = False
    # The few lines of `details` that are nearest to its first fault, and whether they are a stack.
    excerpt: str = ""
    is_stack: bool = False
    # `message` starts with the title of its process, such as "Rank 1".
    names_its_rank: bool = False
    # The innermost line of the copied files that its first fault came through, if that is known.
    file: str | None = None
    line: int | None = None
    # What the test gave to `record_property`.
    properties: tuple[tuple[str, str], ...] = ()
    node: str | None = None
    # Each of its properties, or of the suite's `measure`, that is a number.
    metrics: dict[str, float] = field(default_factory=dict)
    # The errors of its first fault that an [[expect]] has to declare, unless that is `message`.
    errors: tuple[str, ...] = ()
    # For a rank with `names_its_rank`, the rest of `message`.
    predicate: Predicate | None = None
    notices: tuple[Notice, ...] = ()

    @property
    def is_failure(self) -> bool:
        return self.outcome not in ("passed", "skipped")


@dataclass(frozen=True)
class Test:
    """One test of a job, with its verdict over all ranks and attempts."""

    id: str
    verdict: Verdict
    seconds: float = 0
    # The leading error with its ranks, or the reason for a skip.
    message: str = ""
    cause: Cause | None = None
    known_because: str | None = None
    # It first ran in a new attempt, without the tests before it.
    relaunched: bool = False
    runs: tuple[Run, ...] = ()
    # For a failure that does not fit its [[expect]], the messages that were expected.
    expected_messages: tuple[str, ...] = ()
    # The ranks that `message` starts with, unless it names their nodes too.
    named_ranks: tuple[int, ...] = ()
    # It is red, but it passed without the tests that ran before it in its process.
    passes_alone: bool = False
    # Each --after that its rerun command needs.
    after: tuple[str, ...] = ()
    # Sentences on what outside the test may have made it fail, such as a leftover process.
    notes: tuple[str, ...] = ()
    # With --repeat: how often it was red, and how often it ran.
    rate: tuple[int, int] | None = None

    @property
    def is_red(self) -> bool:
        return self.verdict in ("failed", "error")

    @property
    def unmet_expectation(self) -> str:
        expected = " or ".join(map(repr, self.expected_messages))
        return f"It is expected to fail, but with {expected}." if expected else ""


def count_verdicts(tests: Iterable[Test]) -> dict[Verdict, int]:
    counts = Counter(test.verdict for test in tests)
    return {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]}


def cause_key(cause: Cause) -> tuple[str, str]:
    """Return a key that is equal for failures with one cause."""
    return cause.category, without_incidentals(cause.error or "")


def without_incidentals(text: str) -> str:
    return _INCIDENTAL.sub("#", text)
