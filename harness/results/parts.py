"""What the parts of a job covered, and whether later parts or shards ran the same again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from harness.agent.spec import enclosing_ids, is_selected
from harness.results.metrics import Measurement
from harness.results.model import Check, JobResult, Part, ShardRecord
from harness.results.names import MISSING
from harness.results.outcomes import Test
from harness.results.setup import CHANGED_BY_A_FIX, DIFFERS_BETWEEN_SHARDS, differences


def parts_of(job: JobResult) -> list[Part]:
    """Return a job's parts, each with its tests."""
    # `(missing)` belongs to no part. It is worked out afresh from all of them.
    tests = tuple(test for test in job.tests if test.id != MISSING)
    parts = []
    for part in job.parts:
        if part.tests is None:
            part = replace(part, tests=tests)
        parts.append(part)
    return parts


def collected_by(parts: Iterable[Part]) -> set[str]:
    collected: set[str] = set()
    for part in parts:
        collected.update(part.collected)
    return collected


def is_whole(part: Part) -> bool:
    return part.selected == () and not (part.keyword or part.pytest_options or part.shard)


def is_narrowed(part: Part) -> bool:
    return bool(part.keyword or part.selected or part.pytest_options)


def of_one_split(part: Part, other: Part) -> bool:
    """Say whether two parts are shards that were cut from the same tests in the same way."""
    if not (part.shard and other.shard):
        return False
    if differences(part.setup, other.setup, (*CHANGED_BY_A_FIX, *DIFFERS_BETWEEN_SHARDS)):
        return False
    return (
        part.shard.count == other.shard.count
        and part.shard.split == other.shard.split
        and part.keyword == other.keyword
        and part.selected == other.selected
        and part.pytest_options == other.pytest_options
    )


def are_siblings(part: Part, other: Part) -> bool:
    """Say whether two parts are different shards of one split. Neither repeats the other."""
    if not (part.shard and other.shard):
        return False
    return part.shard.index != other.shard.index and of_one_split(part, other)


def same_setup(part: Part, other: Part) -> bool:
    """Say whether two parts differ only in what a fix may change.

    A pass on two ranks says nothing about a failure on four.
    """
    return not differences(part.setup, other.setup, CHANGED_BY_A_FIX)


def by_setup(parts: Sequence[Part]) -> list[list[Part]]:
    """Group the parts that have the same setup."""
    return group_parts(parts, lambda group, part: same_setup(group[-1], part))


def group_parts(
    parts: Iterable[Part], fits: Callable[[list[Part], Part], bool]
) -> list[list[Part]]:
    """Put each part into the first group that it fits, or else into a new one."""
    groups: list[list[Part]] = []
    for part in parts:
        for group in groups:
            if fits(group, part):
                group.append(part)
                break
        else:
            groups.append([part])
    return groups


def encloses(scope: str | None, name: str) -> bool:
    """Say whether a folder, file, class or test holds a name. None is the whole job."""
    return scope is None or scope in enclosing_ids(name)


def repeats(later: Part, earlier: Part, scope: str | None = None) -> bool:
    """Say whether one part was asked for all that an earlier part was, within a scope."""
    if later.selected is None:
        return False
    if later.shard:
        return of_one_split(later, earlier) and not are_siblings(later, earlier)
    if later.keyword and (later.keyword != earlier.keyword or earlier.selected is None):
        return False
    if later.pytest_options and later.pytest_options != earlier.pytest_options:
        return False
    if not later.selected:
        return True
    for name in _selected_within(earlier, scope):
        if not (name and any(encloses(selector, name) for selector in later.selected)):
            return False
    return True


def _selected_within(part: Part, scope: str | None) -> list[str | None]:
    """Narrow a part's selection to a scope. With nothing selected there, it is the whole scope."""
    selected: list[str | None] = []
    for name in part.selected or ():
        if encloses(scope, name):
            selected.append(name)
        elif scope and encloses(name, scope):
            selected.append(scope)
    return selected or [scope]


def cover(later: Sequence[Part], earlier: Part, scope: str | None = None) -> bool:
    """Say whether some parts, between them, ran all that an earlier part was to run in a scope."""
    if any(repeats(part, earlier, scope) for part in later):
        return True
    listed = [part for part in later if _knows_what_it_left_out(part)]
    if not listed:
        return False
    was_left_out = _LeftOut(earlier)
    missed = (name for name in left_out_of_all(listed) if name not in was_left_out)
    return not any(encloses(scope, name) or encloses(name, scope or "") for name in missed)


def left_out_of_any(parts: Iterable[Part]) -> list[str]:
    """Name the folders, files and tests that at least one of the parts left out."""
    left_out: list[str] = []
    for part in parts:
        left_out += part.left_out
    return list(dict.fromkeys(left_out))


def left_out_of_all(parts: Sequence[Part]) -> list[str]:
    """Name the folders, files and tests that none of the parts took in."""
    remaining = left_out_of_any(parts)
    for part in parts:
        left_out = _LeftOut(part)
        remaining = [name for name in remaining if name in left_out]
    return remaining


def skips_all_of(part: Part, scope: str) -> bool:
    """Say whether a part has results within a file, and only skips."""
    return {test.verdict for test in part.tests or () if encloses(scope, test.id)} == {"skipped"}


def lacks_earlier_tests(later: Part, part: Part, test: Test) -> bool:
    """Say whether a later part's selection left out any of what ran before a failed test."""
    orders = [order for order in part.orders if test.id in order.failures]
    if not (orders and is_narrowed(later)):
        return False
    needed = orders[0].before(test.id)
    if not needed and test.passes_alone:
        needed = orders[0].files
    left_out = _LeftOut(later)
    return any(name in left_out and not is_selected(name, later.after) for name in needed)


def make_a_whole(parts: Sequence[Part]) -> bool:
    """Say whether finished parts, between them, ran every test of the job."""
    return cover(parts, Part(0, "finished"))


def _knows_what_it_left_out(part: Part) -> bool:
    """Only a part in which pytest collected knows that. Options for pytest may hide any test."""
    return part.selected is not None and part.is_listed and not part.pytest_options


class _LeftOut:
    """The names that a part left out, themselves or with their class, file or folder."""

    def __init__(self, part: Part) -> None:
        self._names = set(part.left_out)

    def __contains__(self, name: str) -> bool:
        return not self._names.isdisjoint(enclosing_ids(name))


@dataclass(frozen=True)
class Split:
    """The last part of each shard of one split, oldest first."""

    parts: Sequence[Part]

    @property
    def records(self) -> list[ShardRecord]:
        return [part.shard for part in self.parts if part.shard]

    @property
    def absent(self) -> list[int]:
        done = {part.shard.index for part in self.parts if part.shard and part.is_done}
        return [index for index in range(1, self.records[0].count + 1) if index not in done]

    @property
    def differences(self) -> list[str]:
        """Name what its shards should agree in, and do not."""
        first, *others = self.parts
        found = []
        for part in others:
            found += differences(first.setup, part.setup, DIFFERS_BETWEEN_SHARDS)
        return found

    @property
    def is_complete(self) -> bool:
        return not (self.absent or self.differences)

    @property
    def checks(self) -> tuple[Check, ...]:
        """Return its shards' checks. A `must_print` stays open only if it is in every shard."""
        checks = []
        unprinted = []
        for part in self.parts:
            for check in part.checks:
                if part.ending == "deselected" and check.kind != "output":
                    # A shard that got no test has no pin and no world to prove.
                    continue
                if check.kind != "output" or check.state != "open":
                    checks.append(check)
                elif all(check in other.checks for other in self.parts):
                    unprinted.append(check)
        return tuple(dict.fromkeys(checks + unprinted))

    def dropped_tests(self) -> list[str]:
        """Name the tests that one shard left to another, which then did not find them."""
        if not all(part.is_listed for part in self.parts):
            return []
        accounted_for = collected_by(self.parts)
        # Shards that split different lists may all leave out a test. Only a selection excuses that.
        last = self.parts[-1]
        for name in left_out_of_all(self.parts):
            if last.keyword or last.pytest_options or not is_selected(name, last.selected or None):
                accounted_for.add(name)
        left_out = left_out_of_any(self.parts)
        return [name for name in left_out if "::" in name and name not in accounted_for]

    def describe_absent(self) -> str:
        absent = self.absent
        noun = "Shards" if len(absent) > 1 else "Shard"
        indexes = ", ".join(map(str, absent))
        return f"{noun} {indexes} of {self.records[0].count} left no results"

    def as_one_part(self) -> Part:
        """Describe what a complete split has covered, as if one run had done it."""
        tests: list[Test] = []
        metrics: list[Measurement] = []
        collected: list[str] = []
        for part in self.parts:
            tests += part.tests or ()
            metrics += part.metrics
            collected += part.collected
        return replace(
            self.parts[-1],
            ending="finished",
            shard=None,
            collected=tuple(collected),
            left_out=tuple(left_out_of_all(self.parts)),
            is_listed=all(part.is_listed for part in self.parts),
            tests=tuple(tests),
            metrics=tuple(metrics),
        )


def standing_splits(parts: Sequence[Part]) -> Iterator[Split]:
    """Yield each split, unless later whole runs or complete splits have run the same again."""
    shards = [part for part in parts if part.shard]
    shards.sort(key=lambda part: part.started)
    groups = group_parts(shards, lambda group, part: of_one_split(group[0], part))
    splits = [_last_of_each(group) for group in groups]
    for split in splits:
        last = split.parts[-1]
        later = [part for part in parts if not part.shard and part.started > last.started]
        for other in splits:
            if other.is_complete and other.parts[-1].started > last.started:
                later.append(other.as_one_part())
        asked = replace(last, shard=None, left_out=())
        reruns = [part for part in later if part.is_done and same_setup(part, last)]
        if not cover(reruns, asked):
            yield split


def with_splits_as_one(parts: Sequence[Part]) -> list[Part]:
    """Replace the shards of each complete split by one part, and drop the other shards."""
    joined = [split.as_one_part() for split in standing_splits(parts) if split.is_complete]
    unsharded = [part for part in parts if not part.shard]
    return unsharded + joined


def lacks_shards(job: JobResult) -> bool:
    return not all(split.is_complete for split in standing_splits(job.parts))


def _last_of_each(parts: Sequence[Part]) -> Split:
    last: dict[int, Part] = {}
    for part in parts:
        # A shard that was NOT RUN on one machine does not replace its result from another.
        if part.shard and not (part.ending == "not-run" and part.shard.index in last):
            last[part.shard.index] = part
    return Split(sorted(last.values(), key=lambda part: part.started))
