"""harness bisect"""

import sys
from pathlib import Path

import click

from harness.app.bisect import bisect
from harness.app.bisect_commits import bisect_commits
from harness.app.bisect_earlier import bisect_earlier, print_earlier_tests
from harness.cli import options
from harness.history.environment import differences_between
from harness.plan.request import RunRequest
from harness.reports.console import Console, print_json
from harness.results.remarks import describe_differences
from harness.sweep.bisection import Bisection
from harness.sweep.commits.judges import CommitBisection
from harness.sweep.ends import End, values_of
from harness.util.errors import ExitStatus
from harness.util.text import count_of

_MAX_LISTED = 20


class _BisectCommand(options.PytestCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Two words that name no test are cells. Any other word is a PATH."""
        rest = super().parse_args(ctx, args)
        words = ctx.params.pop("words", None) or ()
        are_cells = len(words) == 2 and not any(map(_names_tests, words))
        if are_cells and ctx.params.get("commits") is None:
            ctx.params["cells_compared"] = words
        else:
            ctx.params["typed_paths"] = words
        return rest


def _names_tests(word: str) -> bool:
    return "::" in word or "/" in word or word.endswith(".py")


@click.command("bisect", cls=_BisectCommand)
@click.argument(
    "words", nargs=-1, metavar="[GOOD BAD | PATH...]", shell_complete=options.names_of("cells")
)
@click.option("--commits", metavar="GOOD..BAD", help="Find the commit, in this range of git's.")
@click.option(
    "--checkout",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The checkout whose --commits are meant, if several have them.",
)
@click.option(
    "--metric", metavar="NAME", help="Bisect a change in this metric, in place of a failure."
)
@options.config_option
@options.sweep_selection_options
@options.markers_option
@options.repeat_option
@options.env_option
@options.input_options
@options.backend_option
@options.control_options
@options.history_option
@options.json_option
@options.as_request
def command(
    request: RunRequest,
    commits: str | None,
    checkout: Path | None,
    metric: str | None,
    as_json: bool,
    cells_compared: tuple[str, str] | None = None,
) -> ExitStatus:
    """Find the pins, the commit or the earlier test that broke a test or a metric.

    GOOD and BAD are each a cell, or CELL@DATE for the cell as it was on that date. The answer is
    the fewest pins or variables that make a test pass in GOOD and fail in BAD.

    With --commits, it is a commit of the project, or of a --source or --package checkout.

    With neither, it is the fewest earlier tests behind which a test fails that passes alone. That
    test is a PATH or a --test, or else a failure of the last run.

    The exit status is 1 if no culprit is found. With --strict it is 3 if a trial was inconclusive.

    \b
    Example:
      harness bisect cpu-tf2.16-keras2 cpu-tf2.16-keras3 --suite tfra-stack
      harness bisect cpu-tf2.15@2026-01-31 cpu-tf2.15 --metric keras_throughput
      harness bisect --commits v1.2..HEAD tests/test_model.py
      harness bisect tests/test_model.py::test_fit
    """
    if checkout and commits is None:
        raise click.UsageError("--checkout needs --commits GOOD..BAD.")
    console = Console(sys.stderr if as_json else None)
    found: Bisection
    if cells_compared:
        found, good, bad = bisect(request, *cells_compared, console, metric)
        _print_pins(console, found, good, bad)
    elif commits is not None:
        found = bisect_commits(request, commits, checkout, console, metric)
        _print_commits(console, found)
    else:
        if metric is not None:
            raise click.UsageError("--metric needs two cells, GOOD and BAD, or --commits.")
        found = bisect_earlier(request, console)
        print_earlier_tests(console, found)
    if as_json:
        print_json(found)
    if request.strict and (found.inconclusive or _count_inconclusive(found)):
        return ExitStatus.INFRASTRUCTURE
    return ExitStatus.OK if found.culprits and not found.inconclusive else ExitStatus.RED


def _count_inconclusive(found: Bisection) -> int:
    return sum(trial.outcome == "inconclusive" for trial in found.trials)


def _print_what_ran(console: Console, found: CommitBisection) -> None:
    if found.test and found.error:
        console.line(f"{found.cell}/{found.suite} {found.test}: {found.error}")
    if found.needs_earlier_tests:
        console.line("It passes alone, so every commit ran the tests before it too.")
    if found.edits:
        console.line(f"Every commit ran with your own {', '.join(found.edits)}.")


def _print_commits(console: Console, found: CommitBisection) -> None:
    console.line()
    _print_what_ran(console, found)
    if not found.culprits:
        console.line((f"No culprit. {found.problem}.", "red"))
        return
    trials = count_of(len(found.trials), "trial")
    if found.inconclusive:
        console.line((f"No single culprit. {found.problem}:", "red"))
    else:
        console.line((f"The commit that broke it, after {trials}:", "bold"))
    skipped = {
        trial.taken[0]: trial.detail for trial in found.trials if trial.outcome == "inconclusive"
    }
    for commit in found.commits[:_MAX_LISTED]:
        console.line((commit.hash, "yellow"), f" {commit.subject}", indent=2)
        console.line((f"{commit.author}, {commit.date}", "dim"), indent=4)
        if commit.hash in skipped:
            console.line(f"skipped: {skipped[commit.hash]}", indent=4)
    if len(found.commits) > _MAX_LISTED:
        console.line(f"and {len(found.commits) - _MAX_LISTED} more, which --json lists", indent=2)
    for sentence in filter(None, (found.evidence, found.still_the_cause)):
        console.line(f"{sentence}.")
    if others := found.other_tests:
        more = count_of(len(others), "more test")
        console.line(f"{more} broke in this range, such as {others[0]}. --test follows one.")


def _print_pins(console: Console, found: Bisection, good: End, bad: End) -> None:
    console.line()
    if found.test and (found.error or not found.metric):
        console.line(f"{found.suite} {found.test}: {found.error}")
    if found.problem:
        console.line((f"No culprit. {found.problem}.", "red"))
        if good.environment and bad.environment:
            changed = differences_between(good.environment, bad.environment)
            console.line(f"What differed between the nights: {describe_differences(changed)}")
        return
    trials = count_of(len(found.trials), "trial")
    differences = count_of(len(found.differing), "difference")
    console.line((f"Culprits, of {differences}, after {trials}:", "bold"))
    for name in found.culprits:
        old, new = values_of(name, good.cell, bad.cell)
        console.line(f"{name}: {old} -> {new}", indent=2)
    if count := _count_inconclusive(found):
        console.line(f"Inconclusive, and so not counted as guilty: {count_of(count, 'trial')}.")
