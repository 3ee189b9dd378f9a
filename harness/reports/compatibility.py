"""A sweep's compatibility table, as text."""

from collections.abc import Iterator

from harness.reports import markup
from harness.reports.console import Console
from harness.reports.wording import short_paths
from harness.results.compatibility import Compatibility, Row
from harness.text import first_line

_STYLES = {"works": "green", "fails": "red", "ruled out": "dim", "not run": "yellow"}


def compatibility_lines(table: Compatibility) -> Iterator[str]:
    yield from (f"### What works together in {markup.text(table.sweep)}", "")
    rows = [
        [*map(markup.text, row.labels.values()), row.outcome, markup.text(_detail(row))]
        for row in table.rows
    ]
    yield from markup.table([*map(markup.text, table.axes), "result", "why"], rows)
    for remark in remarks(table):
        yield from ("", markup.text(remark))


def print_compatibility(console: Console, table: Compatibility) -> None:
    console.line()
    console.line((f"What works together in {table.sweep}", "bold"))
    width = max((len(row.cell) for row in table.rows), default=0)
    for row in table.rows:
        outcome = (f"{row.outcome:9}", _STYLES[row.outcome])
        console.line(f"{row.cell:{width}}  ", outcome, f"  {_detail(row)}", indent=2)
    for remark in remarks(table):
        console.line(remark, indent=2)


def remarks(table: Compatibility) -> list[str]:
    axes = table.separating_axes
    together = "alone separates" if len(axes) == 1 else "together separate"
    separating = [f"{' and '.join(axes)} {together} red from green."] if axes else []
    return [*separating, *(f"Rule and result disagree: {one}" for one in table.disagreements)]


def _detail(row: Row) -> str:
    return (f"{row.category}: " if row.category else "") + first_line(short_paths(row.detail), 400)
