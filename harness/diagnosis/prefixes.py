"""Take off what launchers, CI systems and builders put before a line, and sort lines by rank."""

import re
from collections.abc import Iterator

from harness.util.text import without_escapes

# Buildkite's timestamps and other marks. A copied log may have lost their escape character.
_BUILDKITE_MARKS = re.compile(r"\x1b_[^\x07]*\x07|_bk;t=\d+\x07?")
_WRAPPERS = re.compile(
    r"""(?:
        \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?\ (?![IWEF]\ )
      | \[?\d\d:\d\d:\d\d(?:\.\d+)?\]?\                    # a time
      | \w{3}\ \w{3}\ +\d+\ \d\d:\d\d:\d\d\ \d{4}:?        # --timestamp-output
      | \#\d+\ (?:\d+\.\d+\ ?)?                            # BuildKit
      | [\w.-]+[-_]\d+\ +\|\ ?                             # Compose
    )*""",
    re.VERBOSE,
)
# A tag that names its stream can stand anywhere, since ranks interrupt each other mid-line.
_STREAM_TAG = re.compile(r"\[(?:[\w.@-]{1,80},)?(\d{1,6})\]<(stdout|stderr)>:")
_LEADING_TAG = re.compile(r"\[(?:\d+,|rank ?)?(\d{1,6})\](?::| )|\s{0,3}(\d{1,4}): (?!\[\D)")
_MAX_FRAGMENT = 4096


class RankSorter:
    def __init__(self) -> None:
        self.ranks: set[int] = set()
        self._fragments: dict[tuple[int, str], str] = {}

    def sort(self, line: str) -> Iterator[tuple[int | None, str]]:
        line = _BUILDKITE_MARKS.sub("", without_escapes(line))
        _, *tagged = _STREAM_TAG.split(line)
        if not tagged:
            yield self._untagged(line)
        for start in range(0, len(tagged), 3):
            rank, stream, text = int(tagged[start]), tagged[start + 1], tagged[start + 2]
            self.ranks.add(rank)
            text = self._fragments.pop((rank, stream), "") + text
            if start + 3 < len(tagged) and len(text) < _MAX_FRAGMENT:
                self._fragments[rank, stream] = text
            else:
                yield rank, text

    def unfinished(self) -> Iterator[tuple[int, str]]:
        return ((rank, text) for (rank, _), text in self._fragments.items())

    def _untagged(self, line: str) -> tuple[int | None, str]:
        if wrappers := _WRAPPERS.match(line):
            line = line[wrappers.end() :]
        if not (tag := _LEADING_TAG.match(line)):
            return None, line
        rank = int(tag[1] or tag[2])
        self.ranks.add(rank)
        return rank, line[tag.end() :]
