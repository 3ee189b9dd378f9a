"""The order in which one process ran its tests. Results store it, and a rerun repeats it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from harness.agent.spec import file_of


@dataclass(frozen=True)
class RunOrder:
    tests: tuple[str, ...]
    # The test files that the process imported. An import can leave state behind too.
    files: tuple[str, ...] = ()
    # The file or folder whose tests it ran from the first on, in pytest's order, if there is one.
    scope: str | None = None
    # The tests that have to pass in this order, each with its cause. A metric has an empty one.
    failures: dict[str, str] = field(default_factory=dict)

    def before(self, test: str) -> tuple[str, ...]:
        return self.tests[: self.tests.index(test)]

    def starts_with(self, other: "RunOrder") -> bool:
        return self.files == other.files and self.tests[: len(other.tests)] == other.tests


def files_of(tests: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(file_of, tests)))


def by_test(orders: Iterable[RunOrder]) -> dict[str, RunOrder]:
    found: dict[str, RunOrder] = {}
    for order in orders:
        found.update(dict.fromkeys(order.failures, order))
    return found


def joined(orders: Mapping[str, RunOrder], causes: Mapping[str, str]) -> tuple[RunOrder, ...]:
    """Return the fewest orders that have each test of `causes` behind the same tests as before."""
    positions = {test: orders[test].tests.index(test) for test in causes}
    found: list[RunOrder] = []
    for test in sorted(causes, key=positions.__getitem__, reverse=True):
        own = replace(orders[test], tests=orders[test].tests[: positions[test] + 1], failures={})
        longer = next((order for order in found if order.starts_with(own)), own)
        if longer is own:
            found.append(own)
        longer.failures[test] = causes[test]
    return tuple(found)
