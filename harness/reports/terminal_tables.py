"""The summary's tables, laid out for the terminal's width: the grid, metrics, and a sweep's."""

from collections.abc import Sequence

from harness.reports.console import Console, columns
from harness.reports.figures import figure_rows
from harness.reports.grid import Grid, grid_of
from harness.reports.remarks import RATES_TITLE, rates_of
from harness.reports.wording import compatibility_remarks, describe_row
from harness.results.model import Results, Status
from harness.results.remarks import describe_rate
from harness.sweep.compatibility import Compatibility
from harness.sweep.figures import comparisons_of

STATUS_STYLES: dict[Status, str] = {
    "passed": "green",
    "known": "green",
    "failed": "red",
    "not-run": "yellow",
    "not-applicable": "dim",
    "deselected": "dim",
    "infrastructure": "red",
    "unfinished": "red",
}
_OUTCOME_STYLES = {
    "works": "green",
    "known": "yellow",
    "fails": "red",
    "differs": "red",
    "not compared": "yellow",
    "ruled out": "dim",
    "not run": "yellow",
}
_MAX_FIGURES = 100
_MAX_RATES = 30
_GAP = "  "

# A row or a column of the grid. Each entry is a text and its style, and the first is the heading.
_Entries = Sequence[tuple[str, str]]


def print_grid(console: Console, results: Results) -> None:
    grid = grid_of(results)
    if grid.rows:
        rows = _rows_of(grid)
        by_suite = _split_to_fit(list(zip(*rows, strict=True)), console.width)
        by_cell = _split_to_fit(rows, console.width)
        for table in min(by_suite, by_cell, key=len):
            console.line()
            _print_columns(console, table)
    elif grid.idle:
        console.line()
    for number, note in enumerate(grid.notes, 1):
        console.paragraph(note, "dim", lead=f"[{number}] ")
    for idle in grid.idle:
        console.paragraph(idle.reason, STATUS_STYLES[idle.status], lead=f"{idle.title}: ")
        console.wrapped(idle.names, "dim", indent=2)
    if grid.inapplicable:
        console.wrapped(grid.inapplicable, "dim", hanging=2)


def _rows_of(grid: Grid) -> list[_Entries]:
    rows: list[_Entries] = [[(suite, "bold") for suite in ["", *grid.suites]]]
    for cell, jobs in grid.rows.items():
        entries = [(grid.label(job), STATUS_STYLES[job.status] if job else "") for job in jobs]
        rows.append([(cell, "bold"), *entries])
    return rows


def _split_to_fit(all_columns: Sequence[_Entries], width: int) -> list[list[_Entries]]:
    """Divide columns between tables that fit the width. Each table repeats the first column."""
    headings, first, *others = all_columns
    tables = [[headings, first]]
    for column in others:
        wider = [*tables[-1], column]
        if sum(map(_width_of, wider)) + len(_GAP) * (len(wider) - 1) <= width:
            tables[-1] = wider
        else:
            tables.append([headings, column])
    return tables


def _width_of(column: _Entries) -> int:
    return max(len(text) for text, _ in column)


def _print_columns(console: Console, table: Sequence[_Entries]) -> None:
    widths = [_width_of(column) + len(_GAP) for column in table]
    # The padding of the last column could wrap.
    widths[-1] = 0
    for row in zip(*table, strict=True):
        entries = zip(row, widths, strict=True)
        console.line(*((text.ljust(width), style) for (text, style), width in entries))


def print_metrics(console: Console, results: Results) -> None:
    red_rows = []
    other_rows = []
    for comparison in comparisons_of(results):
        for row, entry in zip(figure_rows(comparison), comparison.figures, strict=True):
            texts = [comparison.title, *row]
            if entry.measurement.is_red:
                red_rows.append((texts, "red"))
            elif entry.measurement.verdict == "suspect":
                other_rows.append((texts, "yellow"))
            else:
                other_rows.append((texts, ""))
    rows = red_rows + other_rows
    if not rows:
        return
    shown = rows[:_MAX_FIGURES]
    padded = columns([texts for texts, _ in shown])
    console.line()
    console.line(("Metrics", "bold"))
    is_too_wide = console.wraps and len(_GAP.join(["", *padded[0][:-1]])) > console.width
    heading = None
    for (title, *texts, why), (_, style) in zip(padded, shown, strict=True):
        if is_too_wide and title != heading:
            heading = title
            console.line(title, indent=2)
        lead = _GAP if is_too_wide else title + _GAP
        start = lead + _GAP.join(text for text in texts if text)
        _print_row(console, (start, style), (why.rstrip(), style))
    if rest := rows[_MAX_FIGURES:]:
        console.line(f"report.html has {len(rest)} more.", indent=2)


def print_rates(console: Console, results: Results) -> None:
    failing, others = rates_of(results)
    if not (failing or others):
        return
    console.line()
    console.line((RATES_TITLE, "bold"))
    shown = failing[:_MAX_RATES]
    padded = columns([[describe_rate(rate.red, rate.runs), rate.job.name] for rate in shown])
    for rate, texts in zip(shown, padded, strict=True):
        _print_row(console, (_GAP.join(texts), "red"), (rate.test.id, ""))
    if rest := failing[_MAX_RATES:]:
        console.line(f"report.html has {len(rest)} more.", indent=2)
    if others:
        console.line(others, indent=2)


def print_compatibility(console: Console, table: Compatibility) -> None:
    console.line()
    console.line((f"What works together in {table.sweep}", "bold"))
    padded = columns([[row.cell, row.outcome] for row in table.rows])
    for row, texts in zip(table.rows, padded, strict=True):
        start = (_GAP.join(texts), _OUTCOME_STYLES[row.outcome])
        _print_row(console, start, (describe_row(row), ""))
    for remark in compatibility_remarks(table):
        console.paragraph(remark, indent=2)


def _print_row(console: Console, start: tuple[str, str], why: tuple[str, str]) -> None:
    """Put a row's last column on lines of its own, if a terminal would break the row."""
    length = len(f"  {start[0]}{_GAP}{why[0]}")
    if console.wraps and length > console.width:
        console.line((start[0].rstrip(), start[1]), indent=2)
        console.paragraph(*why, indent=6)
    else:
        console.line(start, _GAP, why, indent=2)
