"""The steps of `harness report`, from the files that it found to its exit status."""

from dataclasses import replace
from pathlib import Path

from harness.app.gathering import gather
from harness.cli.output import print_counts
from harness.cli.project import open_project
from harness.history.comparison import compare
from harness.history.regressions import with_news
from harness.plan.jobs import make_plan
from harness.plan.request import Selection
from harness.reports.console import Console
from harness.reports.files import write_reports
from harness.reports.terminal import print_baseline, print_summary
from harness.results.counts import counts_of
from harness.results.discovery import Found
from harness.results.exit_status import exit_status
from harness.results.folder import mark_as_ours
from harness.sweep.preview import plan_sweep
from harness.util.errors import ExitStatus
from harness.verdicts.completeness import completed, excusing_experimental


class Report:
    def __init__(self, found: Found, out: Path | None) -> None:
        if out:
            mark_as_ours(out)
        gathered = gather(found, out)
        self._results, self._counts = gathered.results, gathered.counts
        self._problems, self._out = gathered.problems, out
        self._is_planned = False

    def hold_against_plan(self, config: Path | None, selection: Selection, prune: bool) -> None:
        plan = make_plan(open_project(config), selection)
        if selection.sweep:
            replaced = list({name for cell in self._results.cells for name in cell.packages})
            plan, sweep = plan_sweep(plan, replaced, prune)
            self._results = replace(self._results, sweep=sweep)
        self._results = completed(self._results, plan)
        self._counts = counts_of(self._results, self._counts.files)
        self._is_planned = True

    def record_in(self, history: Path) -> None:
        self._results = with_news(self._results, history)

    def show(self, baseline: Found | None, as_json: bool) -> None:
        before = gather(baseline, self._out) if baseline else None
        if self._out:
            write_reports(self._results, self._out, self._counts, before)
        if as_json and before:
            changes = compare(before.results, self._results)
            compared = {"counts": before.counts.as_dict(), "changes": changes}
            print_counts(self._counts.as_dict(), self._problems, baseline=compared)
        elif as_json:
            print_counts(self._counts.as_dict(), self._problems)
        else:
            if before:
                print_baseline(Console(), before.results, self._results)
            print_summary(Console(), self._results, self._out)

    def exit_status(self, only_new_failures: bool) -> ExitStatus:
        results = excusing_experimental(self._results) if self._is_planned else self._results
        return exit_status(results, only_new_failures)
