"""What `run --failed` has to run."""

from harness.results.model import Results
from harness.results.names import selector_of


def failures_in(results: Results) -> dict[str, tuple[str, ...]]:
    """Map each job to its failed tests, or to none when the whole job has to run again."""
    failures = dict(results.earlier_failures)
    for job in results.jobs:
        own = [selector_of(test.id) for test in job.tests if test.is_red]
        if job.status in ("infrastructure", "unfinished") or None in own:
            failures[job.name] = ()
        elif job.ran:
            seen = {part for test in job.tests for part in (test.id, test.id.partition("::")[0])}
            left_out = [test for test in failures.pop(job.name, ()) if test not in seen]
            if tests := tuple(dict.fromkeys([*filter(None, own), *left_out])):
                failures[job.name] = tests
    return failures
