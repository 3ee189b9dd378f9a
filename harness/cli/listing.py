"""harness list"""

from pathlib import Path

import click

from harness.cli import options
from harness.cli.output import print_json, warn
from harness.cli.project import open_project
from harness.config.pins import describe_stack
from harness.plan import Plan, make_plan
from harness.reports.console import Console
from harness.selection import Selection
from harness.text import count_of, hide_credentials


@click.command("list")
@options.config_option
@options.compose_option
@options.selection_options
@options.json_option
def command(config: Path | None, compose: Path | None, selection: Selection, as_json: bool) -> None:
    """List the cells, and the jobs that `run` would run.

    \b
    Example:
      harness list --profile nightly --cell 'cpu-*'
    """
    plan = make_plan(open_project(config, compose), selection)
    warn(plan.unhonoured())
    if as_json:
        print_json(_as_json(plan))
        return
    console = Console()
    rows = [[cell.name, "GPU" if cell.gpu else "CPU", describe_stack(cell)] for cell in plan.cells]
    suites: dict[str, list[str]] = {cell.name: [] for cell in plan.cells}
    for job in plan.jobs:
        suites[job.cell.name].append(job.suite_name)
    for name, kind, stack in rows:
        console.line((name, "bold"), f"  {kind}  {stack}")
        if suites[name]:
            console.line(", ".join(suites[name]), indent=4)
    console.line(f"{count_of(len(plan.cells), 'cell')}, {count_of(len(plan.jobs), 'job')}")


def _as_json(plan: Plan) -> dict[str, object]:
    return {
        "cells": [
            {
                "name": cell.name,
                "args": {name: hide_credentials(value) for name, value in cell.args.items()},
                "environment": {k: hide_credentials(v) for k, v in cell.environment.items()},
                "gpu": cell.gpu,
                "profiles": cell.profiles,
            }
            for cell in plan.cells
        ],
        "jobs": [
            {"cell": job.cell.name, "suite": job.suite_name, "ranks": job.suite.ranks}
            for job in plan.jobs
        ],
        "not_applicable": [
            {"cell": job.cell.name, "suite": job.suite_name, "reason": job.inapplicable}
            for job in plan.grid
            if job.inapplicable
        ],
    }
