"""summary.md, which is also the Buildkite annotation."""

from collections.abc import Iterable, Iterator

from harness.reports import markup
from harness.reports.compatibility import compatibility_lines
from harness.reports.news import news_sections
from harness.reports.wording import duration, grid_of, rerun_command
from harness.results.baseline import KINDS, compare
from harness.results.compatibility import compatibility_of
from harness.results.counts import Counts
from harness.results.gathering import Gathered
from harness.results.model import Results
from harness.results.outcome import Group, group_failures, headline, tests_with
from harness.text import count_of, first_line

# Buildkite refuses an annotation of over 1 MiB. Each section has its share of that.
_SECTION_BYTES = 140_000
_FAILURES_BYTES = 300_000
_MAX_MEMBERS = 20
_DETAILS_CHARACTERS = 3000


def to_markdown(results: Results, counts: Counts, baseline: Gathered | None = None) -> str:
    compatibility = compatibility_of(results)
    sections = [
        [f"## {markup.text(headline(results))}"],
        _within(_SECTION_BYTES, _news(results)),
        _within(_SECTION_BYTES, compatibility_lines(compatibility) if compatibility else []),
        _totals(counts, baseline.counts if baseline else None),
        _within(_SECTION_BYTES, _grid(results)),
        _within(_FAILURES_BYTES, _failures(results)),
        _within(_SECTION_BYTES, _changes(baseline.results, results) if baseline else []),
        _within(_SECTION_BYTES, _asides(results)),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _within(limit: int, lines: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for line in lines:
        limit -= len(line.encode()) + 1
        if limit < 0:
            return [*kept, "", "This list is cut short. report.html has all of it."]
        kept.append(line)
    return kept


def _news(results: Results) -> Iterator[str]:
    for title, entries in news_sections(results):
        yield from ("", f"### {title}", "")
        for name, remark in entries:
            yield f"- {markup.code(name)} {markup.text(remark)}".rstrip()


def _totals(counts: Counts, before: Counts | None) -> list[str]:
    now, then = counts.as_dict(), before.as_dict() if before else None

    def figure(key: str) -> str:
        change = "" if then is None else f" ({now[key] - then[key]:+,})".replace("(+0)", "(±0)")
        return f"{now[key]:,}{change}"

    time = duration(counts.seconds)
    if before:
        change = counts.seconds - before.seconds
        time += f" ({'-' if change < 0 else '+'}{duration(abs(change))})"
    states = ("passed", "skipped", "failed", "errored")
    rows = [
        [k, figure(k), *(figure(f"{k}_{state}") for state in states)] for k in ("tests", "runs")
    ]
    return [
        f"Files: {figure('files')}. Suites: {figure('suites')}. Time: {time}.",
        "",
        *markup.table(["", "total", *states], rows),
    ]


def _grid(results: Results) -> Iterator[str]:
    grid = grid_of(results)
    rows = []
    for cell, jobs in grid.rows.items():
        labels = ((grid.label(job), job and job.status == "failed") for job in jobs)
        rows.append(
            [markup.text(cell), *(f"**{text}**" if bold else text for text, bold in labels)]
        )
    yield from markup.table(["cell", *map(markup.text, grid.suites)], rows) if rows else ()
    for number, note in enumerate(grid.notes, 1):
        yield from ("", f"&#91;{number}] {markup.text(note)}")


def _failures(results: Results) -> Iterator[str]:
    if groups := group_failures(results):
        yield f"### Failures, by {count_of(len(groups), 'cause')}"
    for group in groups:
        yield from _group(group)


def _group(group: Group) -> Iterator[str]:
    cause, (first_job, first_test) = group.cause, group.members[0]
    yield from ("", f"#### {cause.category}: {markup.code(first_line(cause.error or ''))}", "")
    yield from (markup.text(cause.advice), "")
    for job, test in group.members[:_MAX_MEMBERS]:
        message = markup.text(first_line(test.message))
        yield f"- {markup.text(job.name)} {markup.code(test.id[:500])}: {message}"
    if rest := group.members[_MAX_MEMBERS:]:
        yield f"- and {count_of(len(rest), 'more test')}"
    details = next((run.details for run in first_test.runs if run.details), "")
    if details:
        yield from ("", markup.block("The first one's traceback", details[-_DETAILS_CHARACTERS:]))
    if command := rerun_command(first_job, first_test):
        yield from ("", f"Rerun it: {markup.code(command[:2000])}")


def _changes(before: Results, now: Results) -> Iterator[str]:
    changes = compare(before, now)
    yield "### Against the baseline"
    if not changes:
        yield from ("", "No test changed.")
    for cell, kinds in changes.items():
        yield from ("", f"#### {markup.text(cell)}")
        for kind in (kind for kind in KINDS if kind in kinds):
            yield from ("", f"{kind} ({len(kinds[kind])}):", "")
            yield from (f"- {markup.code(test[:500])}" for test in kinds[kind][:100])
            yield from [f"- and {len(kinds[kind]) - 100} more"] if kinds[kind][100:] else []


def _asides(results: Results) -> Iterator[str]:
    if flaky := list(tests_with(results, "flaky")):
        yield from ("### Flaky", "")
        for job, test in flaky:
            message = markup.text(first_line(test.message))
            yield f"- {markup.text(job.name)} {markup.code(test.id)}: {message}"
    known: dict[str, list[str]] = {}
    for job, test in tests_with(results, "known"):
        known.setdefault(test.known_because or "", []).append(job.cell)
    if known:
        yield from ("", "### Known failures", "")
    for reason, cells in known.items():
        where = ", ".join(dict.fromkeys(cells))
        yield f"- {markup.text(reason)}: {count_of(len(cells), 'test')} in {markup.text(where)}"
