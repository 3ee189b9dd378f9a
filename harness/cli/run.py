"""harness run"""

import os

import click

from harness.app.forecast import print_submissions
from harness.app.planning import plan_for
from harness.app.run import run, run_failed
from harness.app.watch import run_watching
from harness.cli import options
from harness.plan.request import RunRequest, only_list_tests
from harness.reports.console import Console
from harness.util.errors import ExitStatus


@click.command("run", cls=options.PytestCommand)
@options.paths_argument
@options.config_option
@options.test_selection_options
@options.markers_option
@click.option(
    "--failed", is_flag=True, help="Rerun what failed in the last run in the --out folder."
)
@click.option(
    "--after",
    multiple=True,
    metavar="ID",
    help="Run this test, file or folder before each --test, in the same process. Repeatable.",
)
@options.repeat_option
@click.option("-x", "--exitfirst", "exit_first", is_flag=True, help="Stop at the first red test.")
@click.option("-s", "show_output", is_flag=True, help="Show each rank's output as it comes.")
@click.option("--pdb", is_flag=True, help="Open pdb on the rank that fails or calls breakpoint().")
@options.env_option
@options.shard_options
@click.option("--watch", is_flag=True, help="Run again on each save, failed tests first.")
@click.option("--cold", is_flag=True, help="Start every process afresh, and ignore `preload`.")
@click.option(
    "--hash-seed",
    type=click.IntRange(1, 4_000_000_000),
    metavar="N",
    help="Give rank R PYTHONHASHSEED=N+R, to repeat an earlier run's order of sets.",
)
@options.input_options
@options.backend_option
@options.control_options
@options.no_check_option
@options.reuse_options
@options.history_option
@options.fail_on_option
@click.option(
    "--measurements",
    type=click.IntRange(1, 5),
    metavar="N",
    help="Take N measurements of each metric that has a tolerance, for `report --history`.",
)
@click.option(
    "--without-gpus",
    is_flag=True,
    help="Build and launch GPU cells with no GPU, to rehearse them. They end red.",
)
@click.option(
    "--dry-run",
    is_flag=True,
    help="Print the resources that each job would ask for, and run nothing.",
)
@click.option("--allow-deselected", is_flag=True, hidden=True)
@click.option("--buildkite-step", is_flag=True, hidden=True)
@options.as_request
def command(
    request: RunRequest,
    failed: bool,
    watch: bool,
    dry_run: bool,
    allow_deselected: bool,
    buildkite_step: bool,
) -> ExitStatus:
    """Run suites in cells, in parallel, and write JUnit and other reports.

    With no harness.toml, run each PATH in the Python on your PATH, as pytest would. With one, PATH
    is the same as --test.

    \b
    Example:
      harness run --ranks 2 tests/
      harness run --cell cpu-tf2.15 --suite horovod-keras --source horovod=../horovod
    """
    options.check_fail_on(request)
    _check_selection(request, failed)
    if dry_run and failed:
        raise click.UsageError("Give --dry-run or --failed, not both.")
    modes = {"--failed": failed, "--dry-run": dry_run}
    if only_list_tests(request.selection.pytest_args):
        _refuse_beside("--collect-only", {**modes, "--watch": watch})
        # Imported late: a run has no use for it.
        from harness.app.collect import list_tests

        return list_tests(request, Console())
    if watch:
        _refuse_beside("--watch", {**modes, "--shard": bool(request.shard)})
        return run_watching(request, Console())
    if dry_run:
        return print_submissions(plan_for(request), request, Console())
    if failed:
        return run_failed(request, Console())
    status = run(request, Console(), allow_deselected)
    # A step's command may be copied to a laptop.
    if buildkite_step and os.environ.get("BUILDKITE_JOB_ID"):
        # Imported late: other runs have no use for it.
        from harness.app.buildkite_artifacts import hand_over

        hand_over(request.out)
    return status


def _check_selection(request: RunRequest, failed: bool) -> None:
    if request.split and not request.shard:
        raise click.UsageError("--split needs --shard I/N.")
    if request.shard and failed:
        raise click.UsageError("--failed runs the failures of the last shard. Leave out --shard.")
    if request.reuse and failed:
        raise click.UsageError("An earlier pass cannot clear a failure. Leave out --reuse.")
    if request.selection.after and (failed or not request.selection.tests):
        raise click.UsageError("--after needs --test ID, and no --failed.")


def _refuse_beside(option: str, others: dict[str, bool]) -> None:
    for other, is_given in others.items():
        if is_given:
            raise click.UsageError(f"Give {option} or {other}, not both.")
