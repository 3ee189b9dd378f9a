"""Combine the coverage of a job's attempts, with the cell's coverage.py and the project's rules."""

from __future__ import annotations

import hashlib
import importlib
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from .encoding import print_event
from .file_sender import FileSender
from .layout import COVERAGE_FOLDER, LINES_FILE, TESTS_FOLDER, in_root
from .protocol import CoverageStarted, CoverageTotal
from .spec import CombineSpec, working_folder

# For each kind of report: its method, and its name in the job's folder.
_REPORTS = {
    "xml": ("xml_report", "coverage.xml"),
    "json": ("json_report", "coverage.json"),
    "lcov": ("lcov_report", "coverage.lcov"),
    "html": ("html_report", "htmlcov"),
}
# Each attempt had the copied files in a folder of its own.
_ANY_ATTEMPT = f"*/harness-*/{TESTS_FOLDER}"


def main(_arguments: list[str]) -> int:
    spec = CombineSpec.load()
    out = Path(in_root("coverage-reports"))
    folder = working_folder(spec.cwd)
    os.chdir(folder)
    # For the project's own plugins.
    sys.path.insert(1, folder)
    sender = FileSender(spec, print_event)
    asked = spec.settings.get("reports", {})
    out.mkdir()
    combined = _configured(spec, out / ".coverage")
    settings = spec.settings
    if not settings:
        # A script's floor is first known here, and it counts even if there is nothing to combine.
        measuring = CoverageStarted(0, "", "", combined.get_option("report:fail_under"), None, {})
        settings = measuring._asdict()
        print_event(measuring)
    combined.combine([str(file) for file in sorted(Path(in_root(COVERAGE_FOLDER)).glob("*"))])
    combined.save()
    print_event(_judged(combined, settings))
    for kind, (method, name) in _REPORTS.items():
        if kind in ("xml", "json", *asked):
            parameter = "directory" if kind == "html" else "outfile"
            getattr(combined, method)(**{parameter: str(out / name)})
        if kind in asked:
            option = "html:directory" if kind == "html" else f"{kind}:output"
            _copy(out / name, Path(asked[kind] or combined.get_option(option)))
    (out / LINES_FILE).write_text(json.dumps(_lines(combined, out / "coverage.json")))
    for file in sorted(file for file in out.rglob("*") if file.is_file()):
        sender.send("coverage-report", str(file.relative_to(out)), file)
    sender.send_artifacts("", {})
    return 0


def _configured(spec: CombineSpec, data_file: Path) -> Any:
    coverage = importlib.import_module("coverage")
    config_file = spec.settings.get("config_file", True)
    combined = coverage.Coverage(data_file=str(data_file), config_file=config_file)
    # Relative names serve in the project itself, but before version 7 they cannot be combined.
    name_of: Any = os.path.relpath if coverage.version_info >= (7,) else os.path.abspath
    if name_of is os.path.relpath:
        combined.set_option("run:relative_files", True)
    # A module that a test generated is gone by now.
    combined.set_option("report:ignore_errors", True)
    precision = spec.settings.get("precision")
    if precision is not None:
        combined.set_option("report:precision", precision)
    aliases = {
        "harness-cwd": [name_of("."), os.path.normpath(f"{_ANY_ATTEMPT}/{spec.cwd}")],
        "harness-top": [name_of(in_root(TESTS_FOLDER)), _ANY_ATTEMPT],
    }
    combined.set_option("paths", {**aliases, **combined.get_option("paths")})
    return combined


def _judged(combined: Any, settings: dict[str, Any]) -> CoverageTotal:
    reports = settings.get("reports", {})
    table = io.StringIO()
    percent = combined.report(
        file=table,
        show_missing="term-missing" in reports or None,
        skip_covered="skip-covered" in reports.values() or None,
    )
    floor = settings["floor"]
    precision = combined.get_option("report:precision")
    results = importlib.import_module("coverage.results")
    is_under = floor and results.should_fail_under(percent, floor, precision)
    # Only full coverage is shown as 100.
    shown = min(percent, 100 - 10**-precision) if percent < 100 else percent
    return CoverageTotal(
        percent, f"{shown:.{precision}f}", floor if is_under else None, table.getvalue()
    )


def _lines(combined: Any, report: Path) -> dict[str, object]:
    lines: dict[str, object] = {}
    for name, measured in json.loads(report.read_text(encoding="utf-8"))["files"].items():
        path, statements, _, missed, _ = combined.analysis2(name)
        lines[_shared_name(os.path.abspath(path))] = {
            "digest": hashlib.sha256(Path(path).read_bytes()).hexdigest(),
            "lines": statements,
            "missed_lines": missed,
            "taken_branches": measured.get("executed_branches", []),
            "missed_branches": measured.get("missing_branches", []),
        }
    return lines


def _shared_name(path: str) -> str:
    """Name a file as every cell would: by its place in the project, even if it is installed."""
    top = in_root(TESTS_FOLDER, "")
    if path.startswith(top):
        return path[len(top) :]
    name = re.sub(r".*/(site|dist)-packages/", "", path)
    return f"src/{name}" if os.path.exists(f"{top}src/{name}") else name


def _copy(report: Path, destination: Path) -> None:
    """Put a report where it was asked for, so that a glob of `artifacts` finds it."""
    if report.is_dir():
        shutil.copytree(report, destination, dirs_exist_ok=True)
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(report, destination)
