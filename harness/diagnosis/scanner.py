"""Collects the findings of a whole log, in bounded memory."""

import re
from collections import Counter
from dataclasses import replace

from harness.diagnosis.findings import LEAD, Finding, choose_root, is_failed_build, read_statement
from harness.diagnosis.prefixes import RankSorter
from harness.diagnosis.reader import RankReader
from harness.results.model import Cause, cause_key
from harness.util.text import printable

# Texts without which a line names no rank for the launcher.
VERDICT_LEADS = ("Process name:", "process rank", "invoked on rank", LEAD)

_LAUNCHER_VERDICT = re.compile(
    r"(?:Process name: (?:\[\S+,)?|process rank |MPI_ABORT was invoked on rank )(\d{1,6})"
    r"|^Process (\d{1,6}) exit with status code (?!0)"
)
_MAX_PER_ROLE = 4000
_MAX_RANKS = 4096
_MAX_LINES_BETWEEN_RANK_LINES = 4000


class Scanner:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.has_read_text = False
        self._sorter = RankSorter()
        self._readers: dict[int | None, RankReader] = {}
        self._counts: Counter[str] = Counter()
        self._sealed = 0
        self._launcher_blames: int | None = None
        self._attention = 0
        self._stated: Cause | None = None

    @property
    def is_listening(self) -> bool:
        """Say whether the next lines may belong to an error, whatever they look like."""
        return self._attention > 0

    def feed(self, line: str) -> None:
        self._attention -= 1
        self.has_read_text |= bool(line)
        self._stated = self._stated or read_statement(line)
        for rank, text in self._sorter.sort(line):
            self._read(rank, text)

    def conclude(self) -> Cause | None:
        if self._stated:
            return replace(self._stated, error=printable(self._stated.error or ""))
        for rank, text in self._sorter.unfinished():
            self._read(rank, text)
        root = choose_root(self.findings)
        if root is None:
            return None
        in_build = root.signature.category == "user-code" and is_failed_build(self.findings)
        return root.as_cause(self._rank_of(root), "build" if in_build else None)

    def _read(self, rank: int | None, text: str) -> None:
        if self._launcher_blames is None and (verdict := _LAUNCHER_VERDICT.search(text)):
            self._launcher_blames = int(verdict[1] or verdict[2])
        if rank not in self._readers:
            if len(self._readers) > _MAX_RANKS:
                return
            self._readers[rank] = RankReader(rank, self._add)
        reader = self._readers[rank]
        reader.read(text)
        if reader.is_mid_error:
            self._attention = _MAX_LINES_BETWEEN_RANK_LINES

    def _add(self, finding: Finding) -> None:
        if finding.role == "success":
            for earlier in self.findings[self._sealed :]:
                earlier.excused |= earlier.rank == finding.rank
            return
        self._counts[finding.role] += 1
        if self._counts[finding.role] <= _MAX_PER_ROLE:
            self.findings.append(finding)
        if finding.role in ("symptom", "follow-on"):
            # It failed for sure, whatever succeeds later.
            self._sealed = len(self.findings)

    def _rank_of(self, root: Finding) -> int | None:
        """Return the rank at fault, or None if it is unknown or all ranks have the same error."""
        if root.blames is not None:
            return root.blames
        key = cause_key(root.as_cause(None))
        alike = [one for one in self.findings if cause_key(one.as_cause(None)) == key]
        if root.role == "follow-on" or root.rank is None:
            is_single = len(alike) == 1 or root.role == "follow-on" or _names_one_rank(root)
            is_of_a_rank = root.signature.category not in ("launcher", "build")
            return self._launcher_blames if is_single and is_of_a_rank else None
        ranks = {finding.rank for finding in alike}
        return None if len(ranks) > 1 and ranks >= self._sorter.ranks else root.rank


def _names_one_rank(finding: Finding) -> bool:
    return _LAUNCHER_VERDICT.search(finding.text) is not None
