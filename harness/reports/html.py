"""report.html: one offline file, with the results as data and a script that shows them."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.config.cell import Cell, Location
from harness.pins.pinned import SYSTEM_ARGS, arg_value, describe_stack, pins_of, usual_arg
from harness.reports.wording import (
    STATUS_WORDS,
    compatibility_remarks,
    duration,
    grid_of,
    group_failures,
    headline,
    news_sections,
    rerun_command,
)
from harness.results.exit_status import conclude
from harness.results.model import CellResult, JobResult, Results, Test
from harness.sweep.compatibility import Compatibility, compatibility_of
from harness.util.text import printable
from harness.verdicts.environment import LoadedRecord

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("dom.js", "overview.js", "tests.js", "main.js")


def to_html(results: Results) -> str:
    # Inside a script element, only "<" can end the data.
    data = json.dumps(_page_data(results), default=_without_empty, separators=(",", ":"))
    script = "\n".join((_PAGE / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    parts = {
        "title": html.escape(printable(headline(results))),
        "style": (_PAGE / "style.css").read_text(encoding="utf-8"),
        "data": data.replace("<", "\\u003c"),
        "script": script,
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    template = (_PAGE / "report.html").read_text(encoding="utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], template)


def compatibility_html(table: Compatibility) -> str:
    def row(tag: str, *cells: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(printable(c))}</{tag}>' for c in cells)}</tr>"

    title = html.escape(f"What works together in {table.sweep}")
    rows = [row("td", *one.labels.values(), one.outcome, one.detail) for one in table.rows]
    return "\n".join(
        [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
            f"<style>{(_PAGE / 'style.css').read_text(encoding='utf-8')}</style><h1>{title}</h1>",
            f"<table>{row('th', *table.axes, 'result', 'why')}",
            *rows,
            "</table>",
            *(
                f"<p>{html.escape(printable(remark))}</p>"
                for remark in compatibility_remarks(table)
            ),
            "</html>\n",
        ]
    )


def _page_data(results: Results) -> dict[str, object]:
    grid, cells = grid_of(results), {cell.name: _as_cell(cell) for cell in results.cells}
    places = {id(t): (j, n) for j, job in enumerate(results.jobs) for n, t in enumerate(job.tests)}
    compatibility = compatibility_of(results)
    return {
        "word": conclude(results).word,
        "headline": headline(results),
        "started": results.started,
        "duration": duration(results.seconds) if results.seconds else None,
        "runtime": results.runtime,
        "words": STATUS_WORDS,
        "suites": grid.suites,
        "cells": [{"name": name, "pins": _short_pins(cells.get(name))} for name in grid.rows],
        "notes": grid.notes,
        "jobs": [_job(job, grid.label(job), cells.get(job.cell)) for job in results.jobs],
        "groups": [
            {"cause": group.cause, "members": [places[id(test)] for _, test in group.members]}
            for group in group_failures(results)
        ],
        "news": news_sections(results),
        "compatibility": compatibility
        and {**vars(compatibility), "remarks": compatibility_remarks(compatibility)},
    }


def _job(job: JobResult, label: str, cell: Cell | None) -> dict[str, object]:
    shown = {
        key: value
        for key, value in vars(job).items()
        if key not in ("loaded", "rerun", "parts", "rules")
    }
    return {
        **shown,
        "label": label,
        "rerun": rerun_command(job),
        "versions": list(_versions(job, cell)) if cell and job.loaded.facts else [],
        "tests": [_test(job, test) for test in job.tests],
    }


def _test(job: JobResult, test: Test) -> dict[str, object]:
    is_plain = test.verdict in ("passed", "skipped")
    return {**_without_empty(test), **({} if is_plain else {"rerun": rerun_command(job, test)})}


def _versions(job: JobResult, cell: Cell) -> Iterator[tuple[str, str, str, bool]]:
    """Yield a name, what is pinned, what was loaded, and whether the two disagree."""
    facts, packages = job.loaded.facts, job.loaded.packages
    record = LoadedRecord(cell)
    record.add({**vars(job.loaded), "final": True})
    differing = set(record.differences.values())
    for pin in pins_of(cell):
        module = job.loaded.modules.get((pin.distribution or "").replace("-", "_"))
        had = module or packages.get(pin.distribution or "", "not installed")
        yield pin.name, cell.args[pin.arg], had, pin.arg in differing
    for name, value in facts.items():
        arg = SYSTEM_ARGS.get(name, "")
        if not name.endswith(".from"):
            yield name, arg_value(cell, arg) or "", value, arg in differing


def _as_cell(cell: CellResult) -> Cell:
    replaced = set(map(usual_arg, cell.packages))
    args = {arg: value for arg, value in cell.args.items() if arg not in replaced}
    return Cell(cell.name, Location(Path(), 0), args)


def _short_pins(cell: Cell | None) -> str:
    return describe_stack(cell) if cell else ""


def _without_empty(record: Any) -> dict[str, object]:
    return {k: v for k, v in vars(record).items() if v or (k == "rank" and v is not None)}
