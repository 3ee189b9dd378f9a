"""harness report"""

from dataclasses import replace
from pathlib import Path

import click

from harness.cli import options
from harness.errors import ConfigError, ExitStatus
from harness.plan import Selection, make_plan
from harness.reports.console import Console
from harness.reports.files import write_reports
from harness.reports.markdown import Baseline
from harness.reports.terminal import print_baseline, print_summary
from harness.results.completeness import completed, excusing_experimental
from harness.results.counts import counts_of
from harness.results.gathering import gather
from harness.results.news import with_news
from harness.results.outcome import exit_status
from harness.sweep.planning import plan_sweep

_PATH = click.Path(path_type=Path)


@click.command("report")
@click.argument("paths", nargs=-1, required=True, type=_PATH, metavar="PATH...")
@click.option("--out", type=_PATH, metavar="DIR", help="Write the merged reports here.")
@click.option("--baseline", type=_PATH, multiple=True, help="Compare with these. Repeatable.")
@click.option(
    "--against-plan",
    is_flag=True,
    help="A selected job that left no results is red. Experimental cells do not fail it.",
)
@options.config_option
@options.selection_options
@options.no_prune_option
@options.history_option
@options.fail_on_option
@options.json_option
def command(
    paths: tuple[Path, ...],
    out: Path | None,
    baseline: tuple[Path, ...],
    against_plan: bool,
    config: Path | None,
    selection: Selection,
    no_prune: bool,
    history: Path | None,
    fail_on: str,
    as_json: bool,
) -> ExitStatus:
    """Merge run folders, or any JUnit files, into one verdict and one set of reports.

    A folder is searched for both.

    \b
    Example:
      harness report artifacts/ --baseline main-artifacts/ --out report
    """
    if selection != Selection() and not against_plan:
        raise click.UsageError("A selection names the jobs to expect. Add --against-plan.")
    if fail_on == "new" and not history:
        raise click.UsageError("--fail-on new needs --history FILE.")
    only_counting = as_json and not (out or history or against_plan)
    found = gather(paths, out, with_tests=not only_counting)
    if not (found.counts.files or found.problems or against_plan):
        raise ConfigError(f"{paths[0]}: holds no results.json and no .xml file. Check the path.")
    results, counts = found.results, found.counts
    if against_plan:
        plan = make_plan(options.open_project(config), selection)
        if selection.sweep:
            plan, sweep = plan_sweep(plan, (), prune=not no_prune)
            results = replace(results, sweep=sweep)
        results = completed(results, plan)
        counts = counts_of(results, counts.files)
    results = with_news(results, history) if history else results
    before = gather(baseline, out) if baseline else None
    if out:
        out.mkdir(parents=True, exist_ok=True)
        write_reports(
            results, out, counts, Baseline(before.results, before.counts) if before else None
        )
    if as_json:
        options.warn(f"{file} {problem}" for file, problem in found.problems.items())
        options.print_json({"counts": counts.as_dict(), "unreadable": found.problems})
    else:
        if before:
            print_baseline(Console(), before.results, results)
        print_summary(Console(), results, out)
    if only_counting and (found.has_red_junit or not results.jobs):
        return ExitStatus.RED if found.has_red_junit else ExitStatus.OK
    return exit_status(
        excusing_experimental(results) if against_plan else results, fail_on == "new"
    )
