"""Options that several commands share, so that they mean the same everywhere."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import click

from harness.agent.shard import MAX_SHARDS
from harness.agent.spec import CheckName
from harness.plan.request import DEFAULT_CONFIG, DEFAULT_OUT, RunRequest, Selection
from harness.util.errors import HarnessError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
Completer = Callable[[click.Context, click.Parameter, str], list[str]]

# pytest's options that the harness has to carry out itself, and their fields in the request.
_TAKEN_OVER = {"-x": "exit_first", "--exitfirst": "exit_first", "-s": "show_output", "--pdb": "pdb"}


class PytestCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Give pytest only what follows --. A word before that is a PATH."""
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        pytest_args = []
        for word in args[end + 1 :]:
            if word in _TAKEN_OVER:
                ctx.params[_TAKEN_OVER[word]] = True
            else:
                pytest_args.append(word)
        ctx.params["pytest_args"] = tuple(pytest_args)
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- PYTEST_ARGS...]"]


def as_request(command: Callable[..., Any]) -> Callable[..., Any]:
    """Hand a command one `request` in place of each option that `RunRequest` has a field for."""

    @functools.wraps(command)
    def call(**values: Any) -> Any:
        # Imported late: `diagnose` reads no configuration.
        from harness.app.locating import Exists, located, with_test_ids

        if values.get("compose_file") and values["config"]:
            raise click.UsageError("Give -f or --config, not both.")
        named = _named_config(click.get_current_context())
        values["config"] = named or DEFAULT_CONFIG
        selection = Selection(**_pop_fields(values, Selection))
        request = RunRequest(selection, **_pop_fields(values, RunRequest))
        # Only a command that takes PATH can do without a harness.toml.
        paths = values.pop("typed_paths", None)
        exists: Exists = os.path.exists
        if commits := values.get("commits"):
            # Imported late: only `bisect --commits` needs it.
            from harness.sweep.commits.git import exists_here_or_at_bad_end

            exists = functools.partial(exists_here_or_at_bad_end, commits)
        if named or values.get("compose_file"):
            request = with_test_ids(request, paths or (), exists)
        else:
            request = located(request, paths, values.get("failed", False), exists)
        return command(request, **values)

    return call


def _pop_fields(values: dict[str, Any], record: type[Any]) -> dict[str, Any]:
    names = [field.name for field in fields(record)]
    return {name: values.pop(name) for name in names if name in values}


def _named_config(context: click.Context) -> Path | None:
    """Return the --config that follows the command, or else the one before it."""
    given = context.params.get("config") or context.find_root().params.get("config")
    return Path(given) if given else None


class _NamedPath(click.ParamType[tuple[str, Path]]):
    name = "NAME=PATH"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, Path]:
        name, _, path = value.partition("=")
        if not (name and path):
            self.fail(f"{value!r} is not NAME=PATH, as in horovod=../horovod.", param, ctx)
        return name, Path(os.path.expanduser(path))


class _Shard(click.ParamType[tuple[int, int]]):
    name = "I/N"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, int]:
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", value)
        if not (found and 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS):
            limits = f"I counts from 1 to N, and N is at most {MAX_SHARDS}"
            self.fail(f"{value!r} is not I/N, as in 2/8. {limits}.", param, ctx)
        return int(found[1]), int(found[2])


def names_of(kind: str) -> Completer:
    """Return a shell completer for the project's cells, suites, profiles or sweeps."""

    def complete(context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
        try:
            names = _names_by_kind(_named_config(context)).get(kind, [])
        except HarnessError:
            return []
        return [name for name in names if name.startswith(start)]

    return complete


def _names_by_kind(named: Path | None) -> dict[str, list[str]]:
    # Imported late: `diagnose` reads no configuration.
    from harness.app.locating import nearest_config
    from harness.config.project import load_project

    config = named or nearest_config(Path.cwd()) or DEFAULT_CONFIG
    project = load_project(config, os.environ)
    profiles: set[str] = set()
    for cell in project.cells:
        profiles.update(cell.profiles)
    for suite in project.settings.suites.values():
        profiles.update(suite.profiles)
    return {
        "cells": [cell.name for cell in project.cells],
        "suites": list(project.settings.suites),
        "profiles": sorted(profiles),
        "sweeps": list(project.settings.sweeps),
    }


def _together(*options: Decorator) -> Decorator:
    def add_all(command: Callable[..., Any]) -> Callable[..., Any]:
        # Decorators apply from the bottom up.
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


def _repeatable(flag: str, name: str, metavar: str, text: str) -> Decorator:
    return click.option(
        flag,
        name,
        metavar=metavar,
        multiple=True,
        help=f"{text} Repeatable.",
        shell_complete=names_of(name),
    )


_SELECTION = (
    _repeatable("--cell", "cells", "GLOB", "Only these cells."),
    _repeatable("--suite", "suites", "GLOB", "Only these suites."),
    _repeatable("--profile", "profiles", "NAME", "Also the cells and suites in this profile."),
    click.option("-k", "keyword", metavar="EXPR", help="Only tests that match, as in pytest."),
)
_TESTS_AND_RANKS = (
    _repeatable("--test", "tests", "ID", "Only this test, class, file, folder or variant."),
    click.option(
        "--ranks",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Use N ranks in every suite that has ranks. With no harness.toml, launch N ranks.",
    ),
    click.option(
        "--nodes",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Spread the ranks of every suite that has ranks over N nodes.",
    ),
    click.option(
        "--verify",
        type=click.Choice(get_args(CheckName)),
        multiple=True,
        help="Add this check for silently wrong training to each suite's `verify`. Repeatable.",
    ),
)
runtime_option = click.option(
    "--runtime",
    type=click.Choice(["auto", "docker", "venv", "host"]),
    default="auto",
    help="What cells are built into. The default, auto, is docker if an engine answers, and "
    "venv if not. host builds nothing, and uses the Python on PATH. If no cell has an image or a "
    "Dockerfile, auto is venv, or without [venv] host.",
)
backend_option = click.option(
    "--backend",
    type=click.Choice(["local", "slurm", "kubernetes"]),
    help="Where jobs run. The default, local, is this machine. kubernetes needs the extra of "
    "that name.",
)
_SOURCE = click.option(
    "--source",
    "sources",
    type=_NamedPath(),
    multiple=True,
    help="Take a source's tests from a checkout. Repeatable.",
)
package_option = click.option(
    "--package",
    "packages",
    type=_NamedPath(),
    multiple=True,
    help="Install a library from a checkout or wheel, in place of its pin. Repeatable.",
)

registry_option = click.option(
    "--registry",
    metavar="REPOSITORY",
    help="Share built images through this repository, such as registry.example.com/team/cells.",
)
_SWEEP = (
    click.option(
        "--sweep",
        metavar="NAME",
        shell_complete=names_of("sweeps"),
        help="Use this sweep's cells in place of the matrix's.",
    ),
    click.option(
        "--refresh",
        default="",
        metavar="TOKEN",
        help="Look up floating pins once for this token, in place of on every run.",
    ),
)

paths_argument = click.argument("typed_paths", nargs=-1, type=click.Path(), metavar="[PATH...]")
selection_options = _together(*_SELECTION, *_SWEEP)
test_selection_options = _together(*_SELECTION, *_TESTS_AND_RANKS, *_SWEEP)
sweep_selection_options = _together(*_SELECTION, *_TESTS_AND_RANKS)
input_options = _together(runtime_option, _SOURCE, package_option, registry_option)
no_prune_option = click.option(
    "--no-prune", is_flag=True, help="Keep the cells of a sweep that `check` rules out."
)
fail_on_option = click.option(
    "--fail-on",
    type=click.Choice(["any", "new"]),
    default="any",
    help="With new, exit 1 only for a failure that is new to the history, or has a new cause.",
)
history_option = click.option(
    "--history",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The SQLite file of earlier runs.",
)
markers_option = click.option(
    "-m", "markers", metavar="EXPR", help="Only tests with these markers, as in pytest."
)
repeat_option = click.option(
    "--repeat",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Run the selection N times, and give each test's rate of failure. Any failure is red.",
)
env_option = click.option(
    "--env",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Set a variable in every job. NAME alone passes on your shell's value. Repeatable.",
)
shard_options = _together(
    click.option(
        "--shard", type=_Shard(), help="Run shard I of N of each job. `report` merges the shards."
    ),
    click.option(
        "--split",
        metavar="WORD",
        help="With --shard, the split of tests that `pipeline` chose.",
    ),
)
reuse_options = _together(
    click.option(
        "--reuse", is_flag=True, help="Do not rerun a job that passed with the same inputs."
    ),
    click.option(
        "--reuse-store",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="Keep the passed jobs of --reuse here, in place of the cache. CI agents may share it.",
    ),
)
config_option = click.option(
    "--config", type=click.Path(path_type=Path), metavar="FILE", help="The harness.toml to read."
)
compose_option = click.option(
    "-f",
    "--file",
    "compose_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Read a bare Compose file, and no harness.toml.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_JOBS = click.option(
    "--jobs",
    "-j",
    "max_jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Run at most N jobs at once, and at most N builds.",
)
strict_option = click.option(
    "--strict",
    is_flag=True,
    help="Let no job be NOT RUN. Exit 3 even for missing hardware or an optional source.",
)
no_check_option = click.option(
    "--no-check",
    is_flag=True,
    help="Go ahead with a cell even if a rule of `check` finds an error in its pins, "
    "or in its fit with the driver and GPUs.",
)
out_option = click.option(
    "--out",
    type=click.Path(path_type=Path),
    default=DEFAULT_OUT,
    show_default=True,
    metavar="DIR",
    help="The folder for reports and logs.",
)
control_options = _together(_JOBS, out_option, strict_option)


def check_fail_on(request: RunRequest) -> None:
    if request.fail_on == "new" and not request.history:
        raise click.UsageError("--fail-on new needs --history FILE.")
