"""summary.md, which is also the Buildkite annotation and GitHub's step summary."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote

from harness.history.comparison import TITLES, Baseline
from harness.reports.figures import HEADER, figure_rows, sweep_figures
from harness.reports.grid import grid_of
from harness.reports.remarks import (
    DEATHS_TITLE,
    RATES_TITLE,
    WARNINGS_TITLE,
    deaths_of,
    rates_of,
    warnings_of,
)
from harness.reports.rerun import rerun_command
from harness.reports.wording import (
    Failure,
    Group,
    compatibility_remarks,
    describe_artifacts,
    describe_coverage,
    describe_row,
    duration,
    failures_with,
    group_failures,
    headline,
    notices,
    other_wordings,
    regression_sections,
    summaries_of,
)
from harness.results.counts import Counts
from harness.results.model import Results
from harness.results.remarks import describe_rate, remarks_on
from harness.sweep.compatibility import Compatibility, compatibility_of
from harness.sweep.figures import comparisons_of
from harness.util.text import abridged, count_of, first_line, printable

# Buildkite refuses an annotation of over 1 MiB. Each section has its share of that.
_SECTION_BYTES = 110_000
_FAILURES_BYTES = 200_000
_OUTPUTS_BYTES = 100_000
_NOTICES_BYTES = 20_000
_METRICS_BYTES = 100_000
_MAX_MEMBERS = 20
_MAX_CHANGES = 100
_ID_CHARACTERS = 500
_DETAILS_CHARACTERS = 3000
# An underscore inside a word is not markup, and is left alone so that test names stay readable.
_MARKUP = re.compile(r"[\\`*\[\]<|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.")
_SAFE_IN_BACKTICKS = re.compile(r"[^`|<&\n]+")


def to_markdown(results: Results, counts: Counts, baseline: Baseline | None = None) -> str:
    sections = [
        [f"## {_text(headline(results))}"],
        _within(_NOTICES_BYTES, [f"{_text(notice)}\n" for notice in notices(results)]),
        _within(_SECTION_BYTES, _regressions(results)),
        _within(_SECTION_BYTES, _compatibility(results)),
        _totals(counts, baseline),
        _within(_SECTION_BYTES, _grid(results)),
        _within(_FAILURES_BYTES, _failures(results)),
        _within(_NOTICES_BYTES, _rates(results)),
        _within(_NOTICES_BYTES, _deaths(results)),
        _within(_METRICS_BYTES, _metrics(results)),
        _within(_SECTION_BYTES, _changes(baseline)),
        _within(_SECTION_BYTES, _flaky_and_known(results)),
        _within(_OUTPUTS_BYTES, _outputs(results)),
        _within(_NOTICES_BYTES, _warnings(results)),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _within(limit: int, lines: Iterable[str]) -> list[str]:
    """Keep the lines that fit into `limit` bytes."""
    kept: list[str] = []
    for line in lines:
        limit -= len(line.encode()) + 1
        if limit < 0:
            return [*kept, "", "This list is cut short. report.html has all of it."]
        kept.append(line)
    return kept


def _regressions(results: Results) -> Iterator[str]:
    for title, entries in regression_sections(results):
        yield from ("", f"### {title}", "")
        for entry in entries:
            yield f"- {_code(entry.name)} {_text(entry.remark)}".rstrip()


def _compatibility(results: Results) -> Iterator[str]:
    if table := compatibility_of(results):
        yield from compatibility_lines(table)


def _totals(counts: Counts, baseline: Baseline | None) -> list[str]:
    shown = {key: f"{count:,}" for key, count in counts.as_dict().items()}
    time = duration(counts.seconds)
    if baseline:
        before = baseline.counts.as_dict()
        for key, count in counts.as_dict().items():
            change = count - before[key]
            shown[key] += f" ({change:+,})" if change else " (±0)"
        seconds = counts.seconds - baseline.counts.seconds
        sign = "-" if seconds < 0 else "+"
        time += f" ({sign}{duration(abs(seconds))})"
    states = ("passed", "skipped", "failed", "errored")
    rows = []
    for kind in ("tests", "runs"):
        by_state = [shown[f"{kind}_{state}"] for state in states]
        rows.append([kind, shown[kind], *by_state])
    return [
        f"Files: {shown['files']}. Suites: {shown['suites']}. Time: {time}.",
        "",
        *_table(["", "total", *states], rows),
    ]


def _grid(results: Results) -> Iterator[str]:
    grid = grid_of(results)
    rows = []
    for cell, jobs in grid.rows.items():
        row = [_text(cell)]
        for job in jobs:
            label = grid.label(job)
            if job and job.status == "failed":
                label = f"**{label}**"
            row.append(label)
        rows.append(row)
    if rows:
        yield from _table(_texts(["cell", *grid.suites]), rows)
    for number, note in enumerate(grid.notes, 1):
        yield from ("", f"&#91;{number}] {_text(note)}")
    for idle in grid.idle:
        yield from ("", f"**{idle.title}:** {_text(idle.reason)} ({_text(idle.names)})")
    if grid.inapplicable:
        yield from ("", _text(grid.inapplicable))


def _metrics(results: Results) -> Iterator[str]:
    comparisons = comparisons_of(results)
    if not comparisons:
        return
    rows = []
    for comparison in comparisons:
        for row in figure_rows(comparison):
            rows.append(_texts([comparison.title, *row]))
    yield from ("### Metrics", "")
    yield from _table(["metric", *HEADER], rows)


def _failures(results: Results) -> Iterator[str]:
    groups = group_failures(results)
    if groups:
        yield f"### Failures, by {count_of(len(groups), 'cause')}"
    for group in groups:
        yield from _group(group)


def _group(group: Group) -> Iterator[str]:
    cause = group.cause
    first = group.members[0]
    yield from ("", f"#### {cause.category}: {_code(first_line(cause.error or ''))}", "")
    yield from (_text(cause.advice), "")
    for failure in group.members[:_MAX_MEMBERS]:
        yield _list_item(failure)
    if rest := group.members[_MAX_MEMBERS:]:
        yield f"- and {count_of(len(rest), 'more test')}"
    if first.what_changed:
        yield from ("", _text(first.what_changed))
    yield from _ranks(first)
    if command := rerun_command(first.job, first.test):
        yield from ("", f"Rerun it: {_code(command[:2000])}")


def _list_item(failure: Failure) -> str:
    test = _code(failure.test.id[:_ID_CHARACTERS])
    item = f"- {_text(failure.job.name)} {test}: {_text(first_line(failure.message))}"
    return "\n  - ".join([item, *_texts(remarks_on(failure.test))])


def _ranks(failure: Failure) -> Iterator[str]:
    groups, more_ranks = failure.rank_groups()
    has_ranks = any(group.title for group in groups)
    if has_ranks:
        yield from ("", "The first one, by rank:")
    for group in groups:
        run = group.lead
        # A stack starts at its fault, and a traceback ends there.
        if run.is_stack:
            details = run.details[:_DETAILS_CHARACTERS]
        else:
            details = run.details[-_DETAILS_CHARACTERS:]
        parts = [details, *other_wordings(group)]
        text = "\n".join(part for part in parts if part)
        if text:
            title = group.summary if has_ranks else "The first one's traceback"
            yield from ("", _block(title, text))
        elif has_ranks:
            yield from ("", _text(group.summary))
    if more_ranks:
        yield from ("", more_ranks)


def _rates(results: Results) -> Iterator[str]:
    failing, others = rates_of(results)
    if failing or others:
        yield f"### {RATES_TITLE}"
    rows = []
    for job, test, red, runs in failing:
        rows.append([describe_rate(red, runs), _text(job.name), _code(test.id[:_ID_CHARACTERS])])
    if rows:
        yield from ("", *_table(["failed in", "job", "test"], rows))
    if others:
        yield from ("", others)


def _deaths(results: Results) -> Iterator[str]:
    if deaths := deaths_of(results):
        yield f"### {DEATHS_TITLE}"
    for group in deaths:
        yield from ("", f"{_code(group.message)} in {_text(group.where)}")
        if group.details:
            yield from ("", _block("Its traceback", abridged(group.details, _DETAILS_CHARACTERS)))


def _warnings(results: Results) -> Iterator[str]:
    if warnings := warnings_of(results):
        yield from (f"### {WARNINGS_TITLE}", "")
    for group in warnings[:_MAX_MEMBERS]:
        yield f"- {_code(group.message)} in {_text(group.where)}"
    if rest := warnings[_MAX_MEMBERS:]:
        yield f"- and {len(rest)} more"


def _changes(baseline: Baseline | None) -> Iterator[str]:
    if baseline is None:
        return
    yield "### Against the baseline"
    if not baseline.changes:
        yield from ("", "No test changed.")
    for cell, tests_by_kind in baseline.changes.items():
        yield from ("", f"#### {_text(cell)}")
        for kind in TITLES.values():
            if kind not in tests_by_kind:
                continue
            tests = tests_by_kind[kind]
            yield from ("", f"{kind} ({len(tests)}):", "")
            for test in tests[:_MAX_CHANGES]:
                yield f"- {_code(test[:_ID_CHARACTERS])}"
            if rest := tests[_MAX_CHANGES:]:
                yield f"- and {len(rest)} more"


def _flaky_and_known(results: Results) -> Iterator[str]:
    if flaky := list(failures_with(results, "flaky")):
        yield from ("### Flaky", "")
        for failure in flaky:
            yield _list_item(failure)
    known: dict[str, list[str]] = {}
    for failure in failures_with(results, "known"):
        known.setdefault(failure.test.known_because or "", []).append(failure.job.cell)
    if known:
        yield from ("", "### Known failures", "")
    for reason, cells in known.items():
        where = ", ".join(dict.fromkeys(cells))
        yield f"- {_text(reason)}: {count_of(len(cells), 'test')} in {_text(where)}"


def _outputs(results: Results) -> Iterator[str]:
    yield from _coverage(results)
    yield from _artifacts(results)
    yield from _plugin_summaries(results)


def _coverage(results: Results) -> Iterator[str]:
    total = describe_coverage(results)
    if not (results.coverage and total):
        return
    yield from ("", "### Coverage", "", _link(total, results.coverage.file), "")
    for job in results.jobs:
        if job.coverage:
            link = _link(f"{job.coverage.shown}%", job.coverage.file)
            yield f"- {_text(job.name)}: {link}"


def _artifacts(results: Results) -> Iterator[str]:
    jobs = [job for job in results.jobs if job.artifacts]
    if jobs:
        yield from ("", "### Artifacts", "")
    for job in jobs:
        shown = job.artifacts[:_MAX_MEMBERS]
        links = [_link(file.name, f"{job.artifacts_folder}/{file.name}") for file in shown]
        if len(job.artifacts) > _MAX_MEMBERS:
            links.append("...")
        yield f"- {_text(job.name)} ({describe_artifacts(job)}): {', '.join(links)}"


def _plugin_summaries(results: Results) -> Iterator[str]:
    if any(map(summaries_of, results.jobs)):
        yield from ("", "### From pytest's plugins")
    for job in results.jobs:
        for summary in summaries_of(job):
            yield from ("", _block(f"{job.name}: {summary.title}", summary.text))


def _link(text: str, path: str | None) -> str:
    if not path:
        return _text(text)
    return f"[{_text(text)}](./{quote(printable(path))})"


def _text(raw: str) -> str:
    """Escape text with character references, which work in tables, HTML and Markdown alike."""
    one_line = " ".join(printable(raw).split())
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", one_line)


def _texts(raw: Iterable[str]) -> list[str]:
    return [_text(text) for text in raw]


def _code(raw: str) -> str:
    shown = printable(raw)
    if _SAFE_IN_BACKTICKS.fullmatch(shown):
        return f"`{shown}`"
    return f"<code>{_text(shown)}</code>"


def _block(title: str, raw: str) -> str:
    # On one line, because a blank line would end the HTML and start Markdown again.
    body = html.escape(printable(raw).strip("\n")).replace("\n", "&#10;")
    return f"<details><summary>{_text(title)}</summary><pre>{body}</pre></details>"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out a table of cells that are Markdown already."""
    rule = ["---"] * len(header)
    return [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]


def compatibility_lines(table: Compatibility) -> Iterator[str]:
    yield from (f"### What works together in {_text(table.sweep)}", "")
    header = _texts([*table.axes, "result", *table.metrics, "why"])
    rows = [
        _texts([*row.labels.values(), row.outcome, *sweep_figures(table, row), describe_row(row)])
        for row in table.rows
    ]
    yield from _table(header, rows)
    for remark in compatibility_remarks(table):
        yield from ("", _text(remark))
