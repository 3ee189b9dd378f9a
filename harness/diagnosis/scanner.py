"""Collect the findings of a whole log, in bounded memory.

A large log is the same few lines over and over with other numbers. A line without its numbers is
its shape. Each shape is searched for keywords once, and a block whose shapes have none costs no
Python work per line.
"""

import re
import signal
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from io import BufferedIOBase
from typing import IO, NamedTuple

from harness.diagnosis.blame import (
    choose_root,
    is_failed_build,
    is_on_several_ranks,
    rank_at_fault,
    with_named_signal,
)
from harness.diagnosis.exits import KEYWORDS as EXIT_KEYWORDS
from harness.diagnosis.exits import Exits
from harness.diagnosis.findings import KEYWORDS as LINE_KEYWORDS
from harness.diagnosis.findings import (
    STATEMENT_KEYWORD,
    Finding,
    rank_named_in,
    read_statement,
)
from harness.diagnosis.log_file import MAX_LINE_BYTES, read_blocks
from harness.diagnosis.prefixes import CTEST_KEYWORD, LineSorter, Source
from harness.diagnosis.reader import RankReader
from harness.diagnosis.signatures import known_texts
from harness.results.outcomes import Cause
from harness.util.text import printable

_MAX_PER_ROLE = 4000
_MAX_SOURCES = 4096
_MAX_LINES_BETWEEN_RANK_LINES = 4000
# One more step may have been under way when the error came. After a few, there is no doubt.
_STEPS_TO_OUTLIVE = 2
_STEPS_TO_CLEAR = 5
# How far to look for those steps after one finding, and after all findings together.
_MAX_LINES_TO_A_STEP = 5000
_MAX_LINES_TO_ALL_STEPS = 20_000
# Labels that are all above this are more likely process ids or line numbers than ranks.
_MAX_LOWEST_LABEL = 512
_RANK_IS_UNKNOWN = "The log does not show which rank is at fault."
_LOCAL_RANK_FAILED = "torchrun saw local rank {} fail, which on a single node is that rank. "

_STEP = re.compile(
    r"(?i)(?<![a-z])(?:step|iter(?:ation)?|epoch|batch)\b[ :=#\[(]{0,4}\d+(?:\.\d+)?|\b\d+/\d+\b"
)
# Settings name steps and epochs too, but give no result beside them.
_WORK_DONE = re.compile(
    r"(?i)(?:loss|acc(?:uracy)?|ppl|auc)\w*['\"]?[ :=(]{1,4}-?\d|/s(?:ec)?\b.*\b(?:step|epoch)"
    r"|\b(?:step|epoch|iter).*/s(?:ec)?\b|^\s*(?:step|iter(?:ation)?|epoch) #?\d"
)
_MAX_REMEMBERED_STEPS = 10_000

_HEX_DIGITS = b"0123456789abcdef"
# Enough for every rank to print a line several times.
_MAX_LINES_OF_A_SHAPE = 2000
_MAX_SHAPES = 200_000
# How many lines are read whatever their shape: at the start, and after errors.
_FIRST_LINES = 2000
_MAX_FOLLOWING_LINES = 100_000


class _Sighting(NamedTuple):
    """Where and when in the log a finding was made."""

    finding: Finding
    source: Source
    # How many steps all ranks had made by then, and how many its own rank had.
    steps: int
    rank_steps: int


class Scanner:
    """Reads one log. `scan` makes it, calls `feed` with each line that may matter, then `finish`.

    After that, `findings` and `cause` give the result. Each source's lines go to its `RankReader`.
    """

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.has_read_text = False
        self._sorter = LineSorter()
        self._exits = Exits()
        self._progress = _Progress()
        self._readers: dict[Source, RankReader] = {}
        self._sightings: list[_Sighting] = []
        self._counts: Counter[str] = Counter()
        # A later success excuses only the findings from this index on.
        self._first_excusable = 0
        # How many more lines to read for the rest of an error.
        self._error_lines_left = 0
        # How many more to read for training steps: after the last finding, and in all.
        self._step_lines_left = 0
        self._all_step_lines_left = _MAX_LINES_TO_ALL_STEPS
        self._stated: Cause | None = None

    @property
    def is_listening(self) -> bool:
        """Say whether the next lines may matter, whatever they look like."""
        if self._error_lines_left > 0:
            return True
        return self._step_lines_left > 0 and self._all_step_lines_left > 0

    def feed(self, line: str) -> None:
        self._error_lines_left -= 1
        if self._step_lines_left > 0:
            self._step_lines_left -= 1
            self._all_step_lines_left -= 1
            if self._progress.steps - self._sightings[-1].steps >= _STEPS_TO_CLEAR:
                self._step_lines_left = 0
        self.has_read_text |= bool(line)
        if self._stated is None:
            self._stated = read_statement(line)
        for source, text in self._sorter.sort(line):
            self._read(source, text)

    def finish(self) -> None:
        """Judge each finding by what came after it."""
        for source, text in self._sorter.unfinished():
            self._read(source, text)
        for reader in self._readers.values():
            reader.finish()
        has_own_failure = any(ended.status != -signal.SIGKILL for ended in self._exits.failed)
        ranked = self._sources_that_are_ranks()
        for sighting in self._sightings:
            finding = sighting.finding
            source = sighting.source
            self._excuse_if_outlived(sighting)
            # Hydra kills the other ranks when one fails.
            if has_own_failure and finding.signature.name == "killed-by-hydra":
                finding.excused = True
            named = rank_named_in(finding.text)
            if source not in ranked or (source.is_label and named is not None):
                finding.rank = named

    def cause(self) -> Cause | None:
        if self._stated:
            return replace(self._stated, error=printable(self._stated.error or ""))
        root = choose_root(self.findings)
        if root is None:
            return None
        if root.signature.category == "user-code" and is_failed_build(self.findings):
            return root.as_cause(root.rank, "build")
        rank = rank_at_fault(root, self.findings, self._exits.failed, self._ranks())
        cause = with_named_signal(root, self.findings).as_cause(rank)
        if rank is None and self._is_fault_of_one_rank(root):
            advice = f"{_RANK_IS_UNKNOWN} {self._local_rank_hint(root)}{cause.advice}"
            return replace(cause, advice=advice)
        return cause

    def _is_fault_of_one_rank(self, root: Finding) -> bool:
        if root.signature.category in ("launcher", "build"):
            return False
        exits = self._exits
        launcher_has_ranks = exits.failed or exits.local_ranks or exits.is_nested
        has_ranks = bool(self._ranks() or launcher_has_ranks or root.signature.bystander)
        return has_ranks and not is_on_several_ranks(root, self.findings)

    def _local_rank_hint(self, root: Finding) -> str:
        # The first to exit may be a bystander, or the one that noticed a mismatch.
        may_be_innocent = root.signature.bystander or root.signature.category == "stall"
        if may_be_innocent or len(self._exits.local_ranks) != 1:
            return ""
        return _LOCAL_RANK_FAILED.format(*self._exits.local_ranks)

    def _read(self, source: Source, text: str) -> None:
        if not self._exits.read(source, text):
            return
        if self.findings:
            self._progress.read(source.rank, text)
        if source not in self._readers and len(self._readers) > _MAX_SOURCES:
            # Some numbered lines pass for labels, and must not crowd out the ranks.
            has_room = not source.is_label and len(self._readers) < 2 * _MAX_SOURCES
            source = Source(source.rank if has_room else None)
        if source not in self._readers:
            self._readers[source] = RankReader(source.rank, partial(self._add, source))
        reader = self._readers[source]
        reader.read(text)
        if reader.is_mid_error:
            self._error_lines_left = _MAX_LINES_BETWEEN_RANK_LINES

    def _add(self, source: Source, finding: Finding) -> None:
        if finding.role == "success":
            for earlier in self.findings[self._first_excusable :]:
                if earlier.rank == finding.rank:
                    earlier.excused = True
                    earlier.suspect = True
            return
        self._counts[finding.role] += 1
        if self._counts[finding.role] <= _MAX_PER_ROLE:
            progress = self._progress
            self.findings.append(finding)
            self._sightings.append(
                _Sighting(finding, source, progress.steps, progress.steps_of[source.rank])
            )
            self._step_lines_left = _MAX_LINES_TO_A_STEP
        may_be_caught = finding.is_interruption and finding.raised
        if finding.role in ("symptom", "timeout", "follow-on") and not may_be_caught:
            # It failed for sure, whatever succeeds later.
            self._first_excusable = len(self.findings)

    def _excuse_if_outlived(self, sighting: _Sighting) -> None:
        finding = sighting.finding
        rank = sighting.source.rank
        # Other ranks may go on for a while after one has died of an exception.
        if finding.raised:
            steps = self._progress.steps_of[rank] - sighting.rank_steps
        else:
            steps = self._progress.steps - sighting.steps
        # After Ctrl-C, that many steps are those of a new run in the same terminal.
        is_restarted = finding.is_interruption and steps >= _STEPS_TO_CLEAR
        if is_restarted or (steps >= _STEPS_TO_OUTLIVE and not finding.signature.fatal):
            finding.excused = True
            finding.suspect = finding.raised and rank is None and steps < _STEPS_TO_CLEAR

    def _sources_that_are_ranks(self) -> set[Source]:
        sources = {source for source in self._readers if source.rank is not None}
        if self._exits.is_nested:
            return {source for source in sources if not source.is_task}
        has_low_number = any((source.rank or 0) < _MAX_LOWEST_LABEL for source in sources)
        if self._exits.failed or has_low_number:
            return sources
        return {source for source in sources if not source.is_label}

    def _ranks(self) -> set[int]:
        ranks = [source.rank for source in self._sources_that_are_ranks()]
        ranks += [finding.rank for finding in self.findings]
        return {rank for rank in ranks if rank is not None}


class _Progress:
    """Counts the steps that training makes, since an error that it outlives is no cause.

    The scanner has it `read` each line from the first finding on.
    """

    def __init__(self) -> None:
        self.steps = 0
        # None stands for the lines that name no rank.
        self.steps_of: Counter[int | None] = Counter()
        self._seen: set[tuple[str, ...]] = set()
        self._seen_of: set[tuple[int | None, tuple[str, ...]]] = set()

    def read(self, rank: int | None, line: str) -> None:
        """Count a step once, however many ranks print it."""
        step = tuple(_STEP.findall(line)[:3])
        if not step or not _WORK_DONE.search(line[:300]):
            return
        if len(self._seen_of) > _MAX_REMEMBERED_STEPS:
            self._seen.clear()
            self._seen_of.clear()
        if step not in self._seen:
            self.steps += 1
        if (rank, step) not in self._seen_of:
            self.steps_of[rank] += 1
        self._seen.add(step)
        self._seen_of.add((rank, step))


def scan(file: BufferedIOBase | IO[bytes]) -> Scanner:
    scanner = Scanner()
    _skim(read_blocks(file), scanner)
    scanner.finish()
    return scanner


def _skim(blocks: Iterable[bytes], scanner: Scanner) -> None:
    """Feed the scanner only the lines that may matter."""
    # How many more lines of each shape are to be read.
    quotas: dict[int, int] = {}
    first_lines = _FIRST_LINES
    following_lines = _MAX_FOLLOWING_LINES
    for block in blocks:
        lines = block.split(b"\n")
        shapes = list(map(hash, block.translate(None, _HEX_DIGITS).split(b"\n")))
        examples = dict(zip(shapes, lines, strict=True))
        if len(quotas) > _MAX_SHAPES:
            quotas.clear()
        new_examples = {shape: line for shape, line in examples.items() if shape not in quotas}
        quotas.update(_first_quotas(new_examples))
        wants_any_line = first_lines or (following_lines and scanner.is_listening)
        if not wants_any_line and not any(map(quotas.get, examples)):
            continue
        for shape, line in zip(shapes, lines, strict=True):
            if first_lines:
                first_lines -= 1
            elif quotas[shape]:
                quotas[shape] -= 1
            elif following_lines and scanner.is_listening:
                following_lines -= 1
            else:
                continue
            scanner.feed(_shortened(line).decode(errors="replace"))


def _first_quotas(examples: dict[int, bytes]) -> dict[int, int]:
    """Give a quota to each shape whose example holds a keyword."""
    together = b"\n".join(examples.values())
    present = [keyword for keyword in _keywords() if keyword in together]
    quotas = dict.fromkeys(examples, 0)
    for shape, line in examples.items():
        if any(map(line.__contains__, present)):
            quotas[shape] = _MAX_LINES_OF_A_SHAPE
    return quotas


@cache
def _keywords() -> list[bytes]:
    texts = {text for text, signature in known_texts() if signature.role != "harmless"}
    # Lines of one shape differ in their numbers, so those cannot be part of what we look for.
    texts = {text.rstrip("0123456789 ") for text in texts}
    texts |= {*LINE_KEYWORDS, *EXIT_KEYWORDS, STATEMENT_KEYWORD, CTEST_KEYWORD}
    keywords = []
    for text in texts:
        # A text that holds another would find no more lines.
        if not any(other in text for other in texts - {text}):
            keywords.append(text.encode())
    return keywords


def _shortened(line: bytes) -> bytes:
    """Keep both ends: a progress bar may run on into an error."""
    half = MAX_LINE_BYTES // 2
    return line if len(line) <= MAX_LINE_BYTES else line[:half] + b" ... " + line[-half:]
