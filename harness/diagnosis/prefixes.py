"""Take off what launchers, CI systems and builders put before a line, and tell who printed it."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from harness.util.text import without_escapes

# Buildkite's timestamps and other marks. A copied log may have lost their escape character.
_BUILDKITE_MARKS = re.compile(r"\x1b_[^\x07]*\x07|_bk;t=\d+\x07?")
# So may its colour codes. They count only in a line that resets the colour, outside a literal.
_COPIED_COLOUR = re.compile(r"(?:\^\[|#033|[\ufffd\u241b])?\[\d{1,2}(?:;\d{1,3})*m")
_COPIED_RESET = re.compile(r"(?<!\\x1b)(?<!\\033)\[(?:00?|39)m(?!s?\]| ?\d+s\b)")
_WRAPPERS = re.compile(
    r"""(?:
        \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?\ (?![IWEF]\ )
      | \[?\d\d:\d\d:\d\d(?:\.\d+)?\]?\                    # a time
      | \w{3}\ \w{3}\ +\d+\ \d\d:\d\d:\d\d\ \d{4}:?        # --timestamp-output
      | \#\d+\ (?:\d+\.\d+\ ?)?                            # BuildKit
      | [\w.-]+[-_]\d+\ +\|\ ?                             # Compose
      | std(?:out|err)\ [FP]\                              # a Kubernetes node's own log files
      | >\ (?=\S|\ \ File\ )                               # quoted in a mail or a report
    )*""",
    re.VERBOSE,
)
_PLACE = re.compile(
    r"""(?:
        \[pod/[^\]\ ]+\]                                   # kubectl logs --prefix
      | \[(?!rank)[a-z_]+\d+\]:                            # torchrun --tee, with a local rank
      | \(\w[\w.\ ]*\ pid=\d+[^)]*\)                       # Ray
      | (?!python|pip|cc1|\S*\.(?:so|py))(?:[a-z][\w.-]*\d|\d+(?:\.\d+){3}):(?=\ |$)  # pdsh
    )""",
    re.VERBOSE,
)
# These tags can stand anywhere, since ranks interrupt each other mid-line.
_STREAM_TAG = re.compile(r"\[(?:[\w.@-]{1,80},)?(\d{1,6})\]<(stdout|stderr)>:")
_TORCH_TAG = re.compile(r"\[rank(\d{1,6})\]: ?")
# srun's and MPICH's labels. Horovod lists missing ranks alike, and zsh its jobs.
_LABEL = re.compile(
    r"\[(?:\d+,|rank )?(\d{1,6})\](?::| (?! +\d+ ))|\s{0,4}(\d{1,5}):(?: |$)(?!\[\D[^\]]*\]?$)"
)
# `ctest -V` labels each line with its test's number, and starts a test with these words.
CTEST_KEYWORD = "Test command: "
# A traceback has a fixed form, so what stands before it is a prefix, whoever wrote that.
_BEFORE_TRACEBACK = re.compile(
    r"(?P<prefix>.{0,200}?(?:[:|\])>-]|\d) ?)"
    r'(?:Traceback \(most recent call last\):\s*$|  File "[^"]+", line \d+)'
)
_NO_PREFIX = re.compile(r'Traceback|File "|Error:|Exception:|^\s|^E  |%\|')
_TIME = re.compile(r"\d+:\d\d:\d\d[.,\d]*")
_MAX_FRAGMENT = 4096
_MAX_LEARNED = 32


class Source(NamedTuple):
    """Who printed a line, as far as its prefixes tell."""

    rank: int | None = None
    # A host, a pod or any other prefix that keeps its lines apart from others'.
    place: str = ""
    # The number is a task's, which is a rank only if that task starts no ranks of its own.
    is_task: bool = False
    # It is a bare number, which may also be a line number or a process id.
    is_label: bool = False


class LineSorter:
    """Tells who printed what. The scanner calls `sort` for each line, and `unfinished` at the end.

    It keeps the start of a line that another rank cut, and learns prefixes from tracebacks.
    """

    def __init__(self) -> None:
        self._fragments: dict[tuple[int, str], str] = {}
        self._learned: deque[re.Pattern[str]] = deque(maxlen=_MAX_LEARNED)
        self._ctest_labels: set[str] = set()

    def sort(self, line: str) -> Iterator[tuple[Source, str]]:
        line = _BUILDKITE_MARKS.sub("", without_escapes(line))
        if _COPIED_RESET.search(line):
            line = _COPIED_COLOUR.sub("", line)
        _, *tagged = _STREAM_TAG.split(line)
        if not tagged:
            yield from self._without_stream_tags(line)
        for start in range(0, len(tagged), 3):
            rank = int(tagged[start])
            stream = tagged[start + 1]
            text = tagged[start + 2]
            text = self._fragments.pop((rank, stream), "") + text
            was_cut = start + 3 < len(tagged)
            if was_cut and len(text) < _MAX_FRAGMENT:
                self._fragments[rank, stream] = text
            elif _TORCH_TAG.search(text):
                yield from _split_at_torch_tags(Source(rank, is_task=True), text)
            else:
                yield Source(rank, is_task=True), text

    def unfinished(self) -> Iterator[tuple[Source, str]]:
        for (rank, _), text in self._fragments.items():
            yield Source(rank, is_task=True), text

    def _without_stream_tags(self, line: str) -> Iterator[tuple[Source, str]]:
        source = Source()
        line = _unwrapped(line)
        label = _LABEL.match(line)
        if label and label[2] and line.startswith(CTEST_KEYWORD, label.end()):
            self._ctest_labels.add(label[2])
        if label and label[2] in self._ctest_labels:
            source = Source(place=label[2])
            line = line[label.end() :]
            label = _LABEL.match(line)
        if label:
            line = line[label.end() :]
            # Slurm's own daemon borrows the label of its node's first task.
            if "slurmstepd" not in line:
                source = Source(
                    int(label[1] or label[2]), source.place, is_task=True, is_label=True
                )
        while place := _PLACE.match(line):
            source = source._replace(place=source.place + place[0])
            line = _unwrapped(line[place.end() :].removeprefix(" "))
        if _TORCH_TAG.search(line):
            yield from _split_at_torch_tags(source, line)
        elif prefix := self._other_prefix(line):
            source = source._replace(place=source.place + _TIME.sub("", prefix))
            yield source, line[len(prefix) :]
        else:
            yield source, line

    def _other_prefix(self, line: str) -> str:
        """Learn the prefix of a traceback's line, or find one that was learned before."""
        if "Traceback" in line or 'File "' in line:
            found = _BEFORE_TRACEBACK.match(line)
            if found and not _NO_PREFIX.search(found["prefix"]):
                self._learn(found["prefix"])
                return found["prefix"]
        for shape in self._learned:
            if known := shape.match(line):
                return known[0]
        return ""

    def _learn(self, prefix: str) -> None:
        with_any_numbers = re.compile(re.sub(r"\d+", r"\\d+", re.escape(prefix)))
        if with_any_numbers not in self._learned:
            self._learned.appendleft(with_any_numbers)


def _unwrapped(line: str) -> str:
    return _WRAPPERS.sub("", line, count=1)


def _split_at_torch_tags(outer: Source, line: str) -> Iterator[tuple[Source, str]]:
    before, *tagged = _TORCH_TAG.split(line)
    if before.strip():
        yield outer, before
    for rank, text in zip(tagged[::2], tagged[1::2], strict=True):
        yield Source(int(rank)), text
