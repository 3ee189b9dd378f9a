"""Warnings, which go to stderr, and JSON, which has stdout to itself."""

import json
import sys
from collections.abc import Iterable, Mapping

import click

from harness.reports.console import Console
from harness.util.masking import masked


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        Console(sys.stderr).line(("warning: ", "yellow"), warning)


def print_json(content: object) -> None:
    click.echo(json.dumps(masked(content), indent=2, default=vars))


def print_counts(counts: Mapping[str, int], problems: Mapping[str, str], **more: object) -> None:
    warn(f"{file} {problem}" for file, problem in problems.items())
    print_json({"counts": counts, "unreadable": problems, **more})
