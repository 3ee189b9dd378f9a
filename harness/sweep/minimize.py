"""Delta debugging: shrink a set of changes that fails to one from which none can go."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise


def minimize(changes: Sequence[str], fails: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """All the changes together are known to fail. A lone culprit takes two trials per halving."""
    try_once = cache(fails)
    suspects, parts = tuple(changes), 2
    while len(suspects) > 1:
        bounds = [len(suspects) * number // parts for number in range(parts + 1)]
        spans = list(pairwise(bounds))
        alone = [suspects[start:end] for start, end in spans]
        without = [suspects[:start] + suspects[end:] for start, end in spans]
        if smaller := next(filter(try_once, alone), None):
            suspects, parts = smaller, 2
        elif smaller := next(filter(try_once, without), None):
            suspects, parts = smaller, max(parts - 1, 2)
        elif parts < len(suspects):
            parts = min(2 * parts, len(suspects))
        else:
            break
    return suspects
