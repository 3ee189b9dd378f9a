"""The summary at the end of a run: failures by cause, the grid, and the headline."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.history.comparison import Baseline
from harness.reports.console import Console
from harness.reports.remarks import (
    DEATHS_TITLE,
    WARNINGS_TITLE,
    NoticeGroup,
    deaths_of,
    warnings_of,
)
from harness.reports.rerun import rerun_command
from harness.reports.terminal_tables import (
    print_compatibility,
    print_grid,
    print_metrics,
    print_rates,
)
from harness.reports.wording import (
    Failure,
    Group,
    describe_artifacts,
    describe_coverage,
    duration,
    failures_with,
    group_failures,
    headline,
    notices,
    other_problems,
    other_wordings,
    regression_sections,
    short_paths,
    summaries_of,
)
from harness.results.model import Results
from harness.results.obligations import exit_status, headline_of, selection_problem, unmatched_tests
from harness.results.remarks import remarks_on
from harness.sweep.compatibility import compatibility_of
from harness.util.errors import ExitStatus
from harness.util.text import count_of, excerpt_of, first_line

_MAX_GROUPS = 30
_MAX_MEMBERS = 10
_MAX_DEATHS = 10
_MAX_WARNINGS = 5
_MAX_SUMMARY_LINES = 60
_MAX_LINES_OF_ALL_SUMMARIES = 200
_HEADLINE_STYLES = {"PASSED": "green", "PARTIAL": "yellow"}


def print_summary(
    console: Console, results: Results, out: Path | None, local: Sequence[str] = ()
) -> None:
    """`local` is the command that repeats the run on this machine, less its selection."""
    if results.news:
        console.group("What is new", expanded=True)
        _print_regressions(console, results)
    _print_plugin_summaries(console, results)
    if warnings := warnings_of(results):
        console.group(WARNINGS_TITLE)
        _print_notices(console, WARNINGS_TITLE, warnings, _MAX_WARNINGS)
    if console.has_groups:
        # A CI log is read on other machines.
        local = ()
    print_failures(console, results, out, local)
    console.group("Summary", expanded=True)
    if deaths := deaths_of(results):
        _print_notices(console, DEATHS_TITLE, deaths, _MAX_DEATHS)
    _print_flaky_and_known(console, results)
    print_rates(console, results)
    print_metrics(console, results)
    if table := compatibility_of(results):
        print_compatibility(console, table)
    else:
        print_grid(console, results)
    console.line()
    _print_files(console, results, out)
    for sentence in other_problems(results):
        console.paragraph(sentence, "red")
    for notice in notices(results):
        console.paragraph(notice, "yellow")
    _print_headline(console, results)
    if out:
        console.line(f"Reports and logs: {out}")


def _print_headline(console: Console, results: Results) -> None:
    style = _HEADLINE_STYLES.get(headline_of(results).word, "red")
    console.paragraph(f"{headline(results)}; {duration(results.seconds)}", style)
    if results.refused:
        console.line("The results above are those of an earlier run into the same folder.")
    else:
        problem = selection_problem(results)
        if problem and not unmatched_tests(results):
            console.line(problem)
    if not (results.news and _is_red_only_for_old_failures(results)):
        return
    if results.terms.excuses_old_failures:
        console.line("None of the failures is new, so they do not fail the run.")
    else:
        console.line(
            "None of the failures is new, so with --fail-on new they would not fail the run."
        )


def _is_red_only_for_old_failures(results: Results) -> bool:
    def is_red(excuses_old_failures: bool) -> bool:
        terms = replace(results.terms, excuses_old_failures=excuses_old_failures)
        return exit_status(replace(results, terms=terms)) == ExitStatus.RED

    return is_red(excuses_old_failures=False) and not is_red(excuses_old_failures=True)


def print_failures(
    console: Console, results: Results, out: Path | None, local: Sequence[str] = ()
) -> None:
    if groups := group_failures(results):
        console.group("Failures", expanded=True)
    for group in groups[:_MAX_GROUPS]:
        _print_group(console, group, out, local)
    if rest := groups[_MAX_GROUPS:]:
        console.line()
        console.line(f"The reports have {count_of(len(rest), 'more cause')}.")


def _print_plugin_summaries(console: Console, results: Results) -> None:
    """Show what pytest's plugins had to say, each text once."""
    titles: dict[str, list[str]] = {}
    for job in results.jobs:
        for summary in summaries_of(job):
            titles.setdefault(summary.text, []).append(f"{job.name}: {summary.title}")
    if titles:
        console.group("From pytest's plugins")
    budget = _MAX_LINES_OF_ALL_SUMMARIES
    for number, (text, (title, *others)) in enumerate(titles.items()):
        console.line()
        if budget <= 0:
            console.line(f"report.html has {len(titles) - number} more of these.")
            return
        if others:
            title += f", and {len(others)} more alike"
        console.line((title, "bold"))
        lines = text.splitlines()
        half = _MAX_SUMMARY_LINES // 2
        if len(lines) > _MAX_SUMMARY_LINES:
            lines[half:-half] = ["[report.html has the rest]"]
        console.line("| " + "\n".join(lines), indent=2)
        budget -= len(lines)


def _print_notices(console: Console, title: str, groups: Sequence[NoticeGroup], most: int) -> None:
    console.line()
    console.line((title, "yellow"))
    for group in groups[:most]:
        console.paragraph(group.message, indent=2)
        console.paragraph(group.where, "dim", indent=4)
    if rest := groups[most:]:
        console.line(f"report.html has {len(rest)} more.", indent=2)


def _print_files(console: Console, results: Results, out: Path | None) -> None:
    with_artifacts = [job for job in results.jobs if job.artifacts]
    for job in with_artifacts[:_MAX_GROUPS]:
        folder = _path_in(out, job.artifacts_folder or "")
        console.line(f"Artifacts: {describe_artifacts(job)}, in {folder}")
    coverage = describe_coverage(results)
    if results.coverage and coverage:
        if results.coverage.file:
            coverage += f", in {_path_in(out, results.coverage.file)}"
        console.line(coverage)


def _path_in(out: Path | None, path: str) -> str:
    return os.path.normpath(os.path.join(out or "", path))


def _print_group(console: Console, group: Group, out: Path | None, local: Sequence[str]) -> None:
    cause = group.cause
    members = group.members
    console.line()
    console.paragraph(first_line(cause.error or ""), "red", lead=f"[{cause.category}] ")
    console.paragraph(cause.advice, indent=2)
    for failure in members[:_MAX_MEMBERS]:
        job = failure.job
        test = failure.test
        relaunched = " (in a fresh launch)" if test.relaunched else ""
        console.line((f"{job.name}  {test.id}", "bold"), relaunched, indent=2)
        console.paragraph(first_line(failure.message, 400), indent=4)
        if test.unmet_expectation:
            console.paragraph(test.unmet_expectation, indent=4)
        for remark in remarks_on(test):
            console.paragraph(remark, indent=4)
        if failure is members[0]:
            if failure.what_changed:
                console.paragraph(failure.what_changed, indent=4)
            _print_ranks(console, failure)
            if job.log:
                console.line((f"log: {_path_in(out, job.log)}", "dim"), indent=4)
        if command := rerun_command(job, test, local):
            console.line((f"rerun: {command}", "dim"), indent=4)
    if rest := members[_MAX_MEMBERS:]:
        jobs = count_of(len({failure.job.name for failure in rest}), "job")
        console.line(f"and {count_of(len(rest), 'more test')} in {jobs}", indent=2)


def _print_ranks(console: Console, failure: Failure) -> None:
    """Show where the leading ranks were, and what became of the others."""
    groups, more_ranks = failure.rank_groups()
    for group in groups:
        run = group.lead
        is_first = group is groups[0]
        # The failure's message, above, may already name the first group.
        is_named = failure.message.startswith((f"{group.title}:", f"{group.title} "))
        if group.title and run.cause and run.cause.category == "mismatch":
            # Its message is about all the ranks, and is above.
            if run.excerpt and (run.is_stack or is_first) and not is_named:
                console.line(f"{group.title}:", indent=4)
        elif not is_first or (group.title and not is_named):
            console.paragraph(group.summary, indent=4)
        if is_first or run.is_stack:
            excerpt = run.excerpt or excerpt_of(run.details)
            for line in excerpt.splitlines():
                console.line((f"| {short_paths(line)[:200]}", "dim"), indent=6)
        for line in other_wordings(group):
            console.line(line, indent=6)
    if more_ranks:
        console.line(more_ranks, indent=4)


def print_baseline(console: Console, baseline: Baseline) -> None:
    for cell, kinds in baseline.changes.items():
        for kind, tests in kinds.items():
            console.line((f"{kind} in {cell}: {len(tests)}", "bold"))
            for test in tests[:_MAX_MEMBERS]:
                console.line(test, indent=2)


def _print_regressions(console: Console, results: Results) -> None:
    for title, entries in regression_sections(results):
        console.line()
        console.line((title, "bold"))
        for entry in entries[:_MAX_GROUPS]:
            console.paragraph(entry.remark, indent=2, lead=f"{entry.name} ")
        if rest := entries[_MAX_GROUPS:]:
            console.line(f"and {len(rest)} more", indent=2)


def _print_flaky_and_known(console: Console, results: Results) -> None:
    if flaky := list(failures_with(results, "flaky")):
        console.line()
        console.line(("Flaky: these failed, then passed on a retry", "yellow"))
        for failure in flaky[:_MAX_GROUPS]:
            message = first_line(failure.message, 200)
            console.paragraph(message, indent=2, lead=f"{failure.job.name}  {failure.test.id}: ")
            for remark in remarks_on(failure.test):
                console.paragraph(remark, indent=4)
    known = Counter(failure.test.known_because or "" for failure in failures_with(results, "known"))
    if known:
        console.line()
        console.line("Known failures")
        for reason, count in known.most_common():
            console.paragraph(reason, indent=2, lead=f"{count:>3}  ")
