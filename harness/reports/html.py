"""report.html: one offline file, with the results as data and a script that shows them."""

import base64
import hashlib
import html
import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import astuple
from graphlib import TopologicalSorter
from pathlib import Path

from harness.reports.figures import figure_rows, sweep_figures
from harness.reports.grid import Grid, grid_of
from harness.reports.plots import plots_of
from harness.reports.remarks import NoticeGroup, deaths_of, rates_of, warnings_of
from harness.reports.rerun import rerun_of, rerun_selector, why_not_alone
from harness.reports.wording import (
    STATUS_WORDS,
    Group,
    compatibility_remarks,
    describe_artifacts,
    describe_coverage,
    describe_row,
    duration,
    group_failures,
    headline,
    notices,
    other_problems,
    regression_sections,
    size,
    summaries_of,
)
from harness.results.model import JobResult, Results
from harness.results.names import is_synthetic
from harness.results.obligations import headline_of
from harness.results.outcomes import Test, count_verdicts
from harness.results.ranks import RankGroup, has_several_nodes, message_of, tries_of
from harness.results.remarks import (
    changes_before_failures,
    describe_rate,
    notices_in,
    rate_of,
    remarks_on,
)
from harness.sweep.compatibility import Compatibility, compatibility_of
from harness.sweep.figures import comparisons_of
from harness.util.text import printable

_PAGE = Path(__file__).with_name("page")
_IMPORT = re.compile(r'(?m)^import \{[^}]*\} from "\./(\w+\.js)";\n')
_JOB_FIELDS = (
    "cell",
    "suite",
    "status",
    "reason",
    "started",
    "seconds",
    "ranks",
    "workers",
    "gpus",
    "source",
    "log",
    "artifacts_folder",
    "coverage",
)


def to_html(results: Results) -> str:
    data = json.dumps(_page_data(results), default=vars, separators=(",", ":"), ensure_ascii=False)
    script = bundled_script()
    parts = {
        "title": html.escape(printable(headline(results))),
        "style": (_PAGE / "style.css").read_text(encoding="utf-8"),
        # Only "<" can end a script element. A name that is not UTF-8 could not be in an address.
        "data": data.replace("<", "\\u003c").encode(errors="replace").decode(),
        "script": script,
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    template = (_PAGE / "report.html").read_text(encoding="utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], template)


def compatibility_html(report: str) -> str:
    """Return the same page, opening on its compatibility view. It works without the other."""
    return report.replace('<body data-home="overview">', '<body data-home="compatibility">', 1)


def bundled_script() -> str:
    """Join the page's JavaScript modules into one, each after those that it imports.

    The import statements are dropped, so no two modules may define the same top-level name.
    """
    sources = {path.name: path.read_text(encoding="utf-8") for path in sorted(_PAGE.glob("*.js"))}
    imports = {name: _IMPORT.findall(source) for name, source in sources.items()}
    order = TopologicalSorter(imports).static_order()
    return "\n".join(_IMPORT.sub("", sources[name]) for name in order)


def _page_data(results: Results) -> dict[str, object]:
    """Return what the script gets of the results. A test's empty fields are left out."""
    grid = grid_of(results)
    compatibility = compatibility_of(results)
    sentences = [*other_problems(results), *notices(results)]
    if results.refused:
        sentences.insert(0, "These results are those of an earlier run into the same folder.")
    coverage = None
    if results.coverage:
        coverage = [describe_coverage(results), results.coverage.file]
    return {
        "word": headline_of(results).word,
        "started": results.started,
        "duration": duration(results.seconds) if results.seconds else None,
        "runtime": results.runtime,
        "words": STATUS_WORDS,
        "grid": _grid(results, grid),
        "notices": sentences,
        "coverage": coverage,
        "jobs": [_job(results, job, grid.label(job)) for job in results.jobs],
        "news": regression_sections(results),
        "compatibility": _compatibility(compatibility) if compatibility else None,
        "plots": plots_of(results),
        **_groups_of_tests(results),
        **_metrics(results),
    }


def _grid(results: Results, grid: Grid) -> dict[str, object]:
    stacks = {cell.name: cell.stack for cell in results.cells}
    return {
        "suites": grid.suites,
        "cells": [{"name": name, "pins": stacks.get(name, "")} for name in grid.rows],
        "notes": grid.notes,
        "idle": [{**vars(idle), "title": idle.title} for idle in grid.idle],
        "inapplicable": grid.inapplicable,
    }


def _groups_of_tests(results: Results) -> dict[str, object]:
    """Give each member as the index of its job, and the index of its test in that job."""
    positions = {}
    for job_index, job in enumerate(results.jobs):
        for test_index, test in enumerate(job.tests):
            positions[id(test)] = (job_index, test_index)

    def of_cause(group: Group) -> dict[str, object]:
        members = [positions[id(failure.test)] for failure in group.members]
        return {"cause": group.cause, "members": members}

    def of_notice(group: NoticeGroup) -> dict[str, object]:
        members = [(*positions[id(one.test)], one.ranked.ranks) for one in group.members]
        place = group.members[0].ranked.place
        return {
            "message": group.message,
            "details": group.details,
            "place": place,
            "members": members,
        }

    failing, never_failed = rates_of(results)
    return {
        "groups": list(map(of_cause, group_failures(results))),
        "deaths": list(map(of_notice, deaths_of(results))),
        "warnings": list(map(of_notice, warnings_of(results))),
        "rates": [positions[id(rate.test)] for rate in failing],
        "never_failed": never_failed,
    }


def _metrics(results: Results) -> dict[str, object]:
    plots = results.news.trends if results.news else {}
    trends = {}
    for job, plot in plots.items():
        for trend in plot.trends:
            trends[job, trend.name, trend.test] = trend
    metrics = []
    for comparison in comparisons_of(results):
        rule = comparison.rule
        cells = [
            {
                **row._asdict(),
                "value": entry.measurement.value,
                "baseline": entry.measurement.level,
                "hardware": entry.measurement.hardware,
                "failure": entry.failure,
                "trend": trends.get(
                    (f"{entry.cell}/{comparison.suite}", rule.name, comparison.test)
                ),
            }
            for row, entry in zip(figure_rows(comparison), comparison.figures, strict=True)
        ]
        metrics.append(
            {
                "title": comparison.title,
                "suite": comparison.suite,
                "test": comparison.test,
                "unit": rule.unit,
                "better": rule.better,
                "cells": cells,
            }
        )
    pin_changes = {job: plot.pin_changes for job, plot in plots.items()}
    return {"metrics": metrics, "pin_changes": pin_changes}


def _compatibility(table: Compatibility) -> dict[str, object]:
    rows = [
        {
            **vars(row),
            "labels": list(row.labels.values()),
            "figures": sweep_figures(table, row),
            "detail": describe_row(row),
        }
        for row in table.rows
    ]
    remarks = compatibility_remarks(table)
    return {**vars(table), "rows": rows, "metrics": list(table.metrics), "remarks": remarks}


def _job(results: Results, job: JobResult, label: str) -> dict[str, object]:
    shows_nodes = has_several_nodes(job)
    judged = {test.id for test in job.tests}
    unreached = []
    for part in job.parts:
        unreached += [name for name in part.collected if name not in judged]
    return {
        **{name: getattr(job, name) for name in _JOB_FIELDS},
        "label": label,
        "summaries": summaries_of(job),
        "counts": count_verdicts(job.tests),
        "rerun": _rerun(job),
        "versions": [astuple(version) for version in job.versions],
        "artifacts": [(file.name, size(file.size), file.made_by) for file in job.artifacts],
        "artifact_count": describe_artifacts(job),
        "tests": [_test(job, test, shows_nodes) for test in job.tests],
        "unreached": unreached,
        "checks": [check for check in job.checks if check.kind == "verify"],
        "changes": list(changes_before_failures(results, job).items()),
    }


def _rerun(job: JobResult) -> dict[str, object] | None:
    """The script puts a --test between `start` and `for_pytest`."""
    command = rerun_of(job)
    if command is None:
        return None
    return {
        "start": shlex.join(command.setup + command.selection),
        "for_pytest": shlex.join(command.for_pytest),
        "needs_files": command.has_option("--source") or command.has_option("--package"),
    }


def _test(job: JobResult, test: Test, shows_nodes: bool) -> dict[str, object]:
    tries = []
    for groups in tries_of(test, shows_nodes):
        tries.append([_rank_group(group) for group in groups])
    rate = rate_of(test)
    optional = {
        "verdict": test.verdict,
        "seconds": test.seconds,
        "message": message_of(test, shows_nodes),
        "cause": test.cause,
        "known_because": test.known_because,
        "unmet_expectation": test.unmet_expectation,
        "why_not_alone": why_not_alone(job, test),
        "after": test.after,
        "remarks": remarks_on(test),
        "rate": describe_rate(*rate) if rate else None,
        "relaunched": test.relaunched,
        "synthetic": is_synthetic(test.id),
        "tries": tries,
    }
    shown: dict[str, object] = {"id": test.id}
    selector = rerun_selector(job, test) or ""
    if selector != test.id:
        shown["selector"] = selector
    return shown | _without_empty(optional)


def _rank_group(group: RankGroup) -> dict[str, object]:
    shown: dict[str, object] = {
        "title": group.title,
        "outcome": group.lead.outcome,
        "seconds": max(run.seconds for run in group.runs),
    }
    # Most runs passed, and have no more to show.
    if any(run.message or run.details or run.output or run.properties for run in group.runs):
        shown |= _texts(group)
    deaths = [ranked for ranked in notices_in(group.runs) if ranked.notice.kind != "warning"]
    shown["deaths"] = [(str(ranked), ranked.notice.details) for ranked in deaths]
    return _without_empty(shown)


def _texts(group: RankGroup) -> dict[str, object]:
    outputs = [(ranks.title, ranks.lead.output) for ranks in group.split(lambda run: run.output)]
    properties = []
    for ranks in group.split(lambda run: run.properties):
        for name, value in ranks.lead.properties:
            properties.append((name, value, ranks.title))
    return {
        "message": group.message,
        "details": group.lead.details,
        "differences": group.differences(),
        "outputs": outputs,
        "properties": properties,
    }


def _without_empty(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}
