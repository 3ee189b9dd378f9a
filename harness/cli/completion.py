"""Shell completion of the names that a project defines."""

import os
from collections.abc import Callable
from pathlib import Path

import click

from harness.errors import HarnessError

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def names_of(kind: str) -> Completer:
    def complete(context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
        config = context.params.get("config") or context.find_root().params.get("config")
        try:
            return [name for name in _names(config).get(kind, ()) if name.startswith(start)]
        except HarnessError:
            return []

    return complete


def _names(config: str | Path | None) -> dict[str, list[str]]:
    from harness.config.project import DEFAULT_CONFIG, load_project

    project = load_project(Path(config or DEFAULT_CONFIG), os.environ)
    suites = project.settings.suites
    profiles = [*(c.profiles for c in project.cells), *(s.profiles for s in suites.values())]
    return {
        "cells": [cell.name for cell in project.cells],
        "suites": list(suites),
        "profiles": sorted({name for names in profiles for name in names}),
        "sweeps": list(project.settings.sweeps),
    }
