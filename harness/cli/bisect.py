"""harness bisect"""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from harness.app.run import execute
from harness.app.session import session_for
from harness.cli import options
from harness.cli.options import names_of
from harness.cli.output import print_json
from harness.cli.project import open_project
from harness.config.cell import Cell
from harness.history.database import DEFAULT_HISTORY
from harness.history.regressions import differences_between
from harness.plan.request import Selection
from harness.reports.console import Console
from harness.reports.wording import describe_differences
from harness.results.folder import claimed
from harness.results.model import TRIALS_MARKER, JobResult
from harness.sweep.bisection import Bisection, Bisector, Trial
from harness.sweep.ends import End, find_end, plan_in_cell, values_of
from harness.util.errors import ExitStatus, Interruption
from harness.util.text import count_of, hide_credentials


@click.command("bisect")
@click.argument("good", shell_complete=names_of("cells"))
@click.argument("bad", shell_complete=names_of("cells"))
@options.config_option
@options.sweep_selection_options
@options.input_options
@options.control_options
@options.history_option
@options.json_option
def command(
    good: str,
    bad: str,
    config: Path | None,
    selection: Selection,
    inputs: options.Inputs,
    controls: options.Controls,
    history: Path | None,
    as_json: bool,
) -> ExitStatus:
    """Find the fewest pins or variables by which a test that passes in GOOD fails in BAD.

    Each is a cell, or CELL@DATE for what that cell had on an earlier night. It exits 1 when it
    finds no culprit, and under --strict 3 when a trial was inconclusive.

    \b
    Example:
      harness bisect cpu-tf2.16-keras2 cpu-tf2.16-keras3 --suite tfra-stack
    """
    project, console = open_project(config), Console(sys.stderr if as_json else None)
    ends = [
        find_end(project, spec, history or project.root / DEFAULT_HISTORY) for spec in (good, bad)
    ]
    plan_for = partial(plan_in_cell, project, ends[1])
    # Plan both, so that an option that does not fit the good end is refused before any run.
    _, first = (plan_for(end.cell, selection) for end in ends)
    numbers, home = itertools.count(1), controls.out / "bisect"
    with session_for(first, inputs, console) as session, claimed(home):
        (home / TRIALS_MARKER).touch()

        def run_job(cell: Cell, suite: str, tests: Sequence[str]) -> JobResult:
            folder = home / "jobs" / f"{next(numbers)}-{cell.name}"
            run_options = replace(session.run_options(controls), out=folder, check=False)
            only = replace(selection, suites=(suite,), tests=tuple(tests) or selection.tests)
            results = execute(plan_for(cell, only), run_options, session, with_summary=False)
            if results.interrupted:
                raise Interruption(results.interrupted)
            return results.jobs[0]

        def on_trial(trial: Trial) -> None:
            said = f"with {', '.join(trial.taken)}: {trial.outcome}"
            console.line((said, "bold"), f" ({trial.detail})" if trial.detail else "")

        bisector = Bisector(ends[0].cell, ends[1].cell, run_job, on_trial)
        found = bisector.bisect([job.suite_name for job in first.jobs])
    _print(console, found, *ends)
    if as_json:
        print_json(found)
    if controls.strict and any(trial.outcome == "inconclusive" for trial in found.trials):
        return ExitStatus.INFRASTRUCTURE
    return ExitStatus.OK if found.culprits else ExitStatus.RED


def _print(console: Console, found: Bisection, good: End, bad: End) -> None:
    console.line()
    if found.test:
        console.line(f"{found.suite} {found.test}: {found.error}")
    if found.problem:
        console.line((f"No culprit. {found.problem}.", "red"))
        if good.setting and bad.setting:
            changed = differences_between(dict(good.setting), dict(bad.setting))
            console.line(f"What differed between the nights: {describe_differences(changed)}")
        return
    trials = count_of(len(found.trials), "trial")
    console.line(
        (f"Culprits, of {count_of(len(found.differing), 'difference')}, after {trials}:", "bold")
    )
    for name in found.culprits:
        old, new = values_of(name, good.cell, bad.cell)
        console.line(hide_credentials(f"{name}: {old} -> {new}"), indent=2)
    if unsure := sum(trial.outcome == "inconclusive" for trial in found.trials):
        console.line(f"Inconclusive, and so not counted as guilty: {count_of(unsure, 'trial')}.")
