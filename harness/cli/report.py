"""harness report"""

from pathlib import Path

import click

from harness.cli import options
from harness.cli.output import print_counts
from harness.junit.counting import JunitCounter
from harness.plan.request import Selection
from harness.results.discovery import Found, find_results
from harness.util.errors import ConfigError, ExitStatus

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
@options.test_selection_options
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
    options.check_fail_on(fail_on, history)
    found = find_results(paths, [out, *baseline])
    if not (found.runs or found.junit or against_plan):
        raise ConfigError(f"{paths[0]}: holds no results.json and no .xml file. Check the path.")
    if as_json and not (found.runs or out or baseline or history or against_plan):
        return _only_count(found)

    # Imported late: loading it takes as long as counting thousands of files.
    from harness.app.report import Report

    report = Report(found, out)
    if against_plan:
        report.hold_against_plan(config, selection, prune=not no_prune)
    if history:
        report.record_in(history)
    report.show(find_results(baseline, [out]) if baseline else None, as_json)
    return report.exit_status(only_new_failures=fail_on == "new")


def _only_count(found: Found) -> ExitStatus:
    counter = JunitCounter()
    for file, cell in found.junit.items():
        counter.read(file, cell)
    print_counts(counter.counts().as_dict(), counter.problems)
    return ExitStatus.RED if counter.is_red else ExitStatus.OK
