"""What a command was asked to do, as data. Results store it, and `argv` turns it into options."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from harness.config.suite_names import matches_suite
from harness.util.patterns import matches

# These change only what pytest prints. Any other option counts.
_DISPLAY_PYTEST_ARG = re.compile(
    r"-[vql]+|-r[a-zA-Z]+|--(verbose|quiet|showlocals|full-trace|no-header|no-summary)"
    r"|--(tb|color|durations|durations-min|show-capture)=.*"
)
# With these, pytest leaves tests out and does not report them as deselected.
_HIDING_PYTEST_ARG = re.compile(r"--(ignore|ignore-glob|lf|last-failed)(=.*)?")
# With these, pytest only lists the tests.
LISTING_PYTEST_ARGS = ("--collect-only", "--collectonly", "--co")

DEFAULT_CONFIG = Path("harness.toml")
DEFAULT_OUT = Path("harness-results")

# The fields of a request that do not change how a test runs. Every other field does: it is in a
# job's setup and in its rerun command, and `--failed` repeats it.
SELECTING = ("cells", "suites", "profiles", "keyword", "tests", "after", "markers", "no_prune")
JUDGING = ("strict", "history", "fail_on", "measurements", "max_jobs", "reuse_store")
PER_RUN = ("out", "exit_first", "show_output", "pdb", "shard", "split", "reuse")
# A rerun needs these to find the job. The setup leaves them out, and holds what they lead to.
LOCATING = ("config", "sweep", "refresh", "registry")
# Random for each run, so the setup leaves it out. A job's result keeps it for reruns.
RANDOM_PER_RUN = ("hash_seed",)

# What `--failed` does not take from the last run.
_NOT_REPEATED = (
    *PER_RUN,
    "cells",
    "suites",
    "profiles",
    "keyword",
    "tests",
    "after",
    # A failure that is run again is never new, and so would pass.
    "fail_on",
    # No report will follow to judge them.
    "measurements",
)


def hide_tests(arguments: Sequence[str]) -> bool:
    return any(_HIDING_PYTEST_ARG.fullmatch(word) for word in arguments)


def only_list_tests(arguments: Sequence[str]) -> bool:
    return any(word in LISTING_PYTEST_ARGS for word in arguments)


def args_affecting_results(arguments: Sequence[str]) -> list[str]:
    return [word for word in arguments if not _DISPLAY_PYTEST_ARG.fullmatch(word)]


@dataclass(frozen=True)
class Selection:
    """Which cells, suites and tests a command is about."""

    cells: tuple[str, ...] = ()
    suites: tuple[str, ...] = ()
    profiles: tuple[str, ...] = ()
    keyword: str | None = None
    tests: tuple[str, ...] = ()
    ranks: int | None = None
    sweep: str | None = None
    # Floating pins are built afresh for each new value of this.
    refresh: str = ""
    # -m, and what follows `--`. Any of pytest's options may leave tests out.
    markers: str | None = None
    pytest_args: tuple[str, ...] = ()
    # Each --env, as NAME=VALUE, or as NAME for the value that the harness itself has.
    env: tuple[str, ...] = ()
    nodes: int | None = None
    # Added to each suite's `verify`.
    verify: tuple[str, ...] = ()
    # Each --after: what is to run before `tests`, in their process.
    after: tuple[str, ...] = ()

    @property
    def is_narrowed(self) -> bool:
        asks_for_some = self.cells or self.suites or self.keyword or self.tests or self.markers
        return bool(asks_for_some or args_affecting_results(self.pytest_args))

    def names(self, cell: str, suite: str) -> bool:
        """Say whether --cell and --suite let a job through."""
        has_cell = any(matches(cell, glob) for glob in self.cells or ["*"])
        has_suite = any(matches_suite(suite, glob) for glob in self.suites or ["*"])
        return has_cell and has_suite

    def unserved(self, jobs: Sequence[tuple[str, str]]) -> tuple[str, ...]:
        """Name each --cell and --suite that matches none of these cells and suites."""
        unmatched = []
        for glob in self.cells:
            if not any(matches(cell, glob) for cell, _ in jobs):
                unmatched.append(f"--cell {glob}")
        for glob in self.suites:
            if not any(matches_suite(suite, glob) for _, suite in jobs):
                unmatched.append(f"--suite {glob}")
        return tuple(unmatched)


@dataclass(frozen=True)
class RunRequest:
    """There is one field for each option. A command that lacks an option leaves the default."""

    selection: Selection = Selection()
    config: Path = DEFAULT_CONFIG
    runtime: str = "auto"
    # Each --source and --package, as a name and a path.
    sources: tuple[tuple[str, Path], ...] = ()
    packages: tuple[tuple[str, Path], ...] = ()
    registry: str | None = None
    no_check: bool = False
    no_prune: bool = False
    without_gpus: bool = False
    strict: bool = False
    max_jobs: int | None = None
    history: Path | None = None
    fail_on: str = "any"
    out: Path = DEFAULT_OUT
    exit_first: bool = False
    show_output: bool = False
    pdb: bool = False
    # None is this machine, unless `--failed` takes the last run's.
    backend: str | None = None
    # --shard as its index and count, and the split that `pipeline` froze for it.
    shard: tuple[int, int] | None = None
    split: str | None = None
    reuse: bool = False
    reuse_store: Path | None = None
    # How often to measure a metric that has a tolerance, even if the first value is good.
    measurements: int | None = None
    cold: bool = False
    hash_seed: int | None = None
    repeat: int | None = None
    # Set only if there is no harness.toml: what to run, relative to the folder where it would be.
    test_paths: tuple[str, ...] = ()

    @property
    def cluster(self) -> str | None:
        return None if self.backend == "local" else self.backend

    @property
    def replaced(self) -> list[str]:
        """Name the libraries that a --package replaces."""
        return [name for name, _ in self.packages]

    def selecting(self, **changes: object) -> "RunRequest":
        return replace(self, selection=replace(self.selection, **changes))  # type: ignore[arg-type]

    def argv(self) -> list[str]:
        """Return the options that make this request. Those at their default are left out."""
        selection = self.selection
        shard = None
        if self.shard:
            index, count = self.shard
            shard = f"{index}/{count}"
        # An option is given once for each of its values that is set. True stands for a flag.
        options: dict[str, Sequence[object]] = {
            "--config": [] if self.test_paths else _unless_default(self.config, DEFAULT_CONFIG),
            "--strict": [self.strict],
            "--runtime": _unless_default(self.runtime, "auto"),
            "--backend": [self.backend],
            "--sweep": [selection.sweep],
            "--refresh": [selection.refresh],
            "--ranks": [selection.ranks],
            "--nodes": [selection.nodes],
            "--verify": selection.verify,
            "--source": [f"{name}={path}" for name, path in self.sources],
            "--package": [f"{name}={path}" for name, path in self.packages],
            "--registry": [self.registry],
            "--no-check": [self.no_check],
            "--no-prune": [self.no_prune],
            "--without-gpus": [self.without_gpus],
            "--cold": [self.cold],
            "--repeat": [self.repeat],
            "--profile": selection.profiles,
            "--cell": selection.cells,
            "--suite": selection.suites,
            # This differs between jobs, whose rerun commands share all that comes before --cell.
            "--hash-seed": [self.hash_seed],
            "-k": [selection.keyword],
            "-m": [selection.markers],
            "--after": selection.after,
            "--test": selection.tests,
            "--shard": [shard],
            "--split": [self.split],
            "--env": selection.env,
            "-x": [self.exit_first],
            "-s": [self.show_output],
            "--pdb": [self.pdb],
            "--reuse": [self.reuse],
            "--reuse-store": [self.reuse_store],
            "--jobs": [self.max_jobs],
            "--measurements": [self.measurements],
            "--history": [self.history],
            "--fail-on": _unless_default(self.fail_on, "any"),
            "--out": _unless_default(self.out, DEFAULT_OUT),
        }
        argv = [_as_argument(self.config.parent / path) for path in self.test_paths]
        for option, values in options.items():
            for value in values:
                if value is True:
                    argv.append(option)
                elif value:
                    argv += [option, str(value)]
        if selection.pytest_args:
            argv += ["--", *selection.pytest_args]
        return argv

    def given(self) -> dict[str, Any]:
        """Map each field that is not at its default to its value, those of the selection too."""
        given = {}
        for record in (self.selection, self):
            for field in fields(record):
                value = getattr(record, field.name)
                if value != field.default and field.name != "selection":
                    given[field.name] = value
        return given

    def setup(self) -> "RunRequest":
        """Keep what decides how a test runs, and drop which tests run and how they are reported."""
        # A job's own options name its -m and its options for pytest, which have to come last.
        dropped = SELECTING + JUDGING + PER_RUN + RANDOM_PER_RUN + ("pytest_args",)
        return _request_of(_without(self.given(), dropped))

    def repeating(self, earlier: "RunRequest") -> "RunRequest":
        """Take from an earlier request each option that this one does not give."""
        values = _without(earlier.given(), _NOT_REPEATED) | self.given()
        env_by_name = {}
        for assignment in earlier.selection.env + self.selection.env:
            name = assignment.partition("=")[0]
            env_by_name[name] = assignment
        values["env"] = tuple(env_by_name.values())
        pytest_args = earlier.selection.pytest_args
        if self.selection.pytest_args != pytest_args:
            # For most of pytest's options, the last one counts.
            pytest_args += self.selection.pytest_args
        values["pytest_args"] = pytest_args
        return _request_of(values)


def _as_argument(path: Path) -> str:
    name = os.path.relpath(path) if os.pardir in path.parts else str(path)
    return f"./{name}" if name.startswith("-") else name


def _unless_default(value: object, default: object) -> list[object]:
    return [] if value == default else [value]


def _without(values: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _request_of(values: dict[str, Any]) -> RunRequest:
    selecting = [field.name for field in fields(Selection)]
    selection = Selection(**{name: values[name] for name in selecting if name in values})
    return RunRequest(selection, **_without(values, selecting))
