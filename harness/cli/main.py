"""The `harness` command."""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, TextIO

import click

from harness.cli.refusals import call_marking_failure
from harness.reports.console import Console
from harness.util.errors import ExitStatus, HarnessError, describe_os_error, suggest
from harness.util.masking import learn_secrets, mask

# Each command's module and name. A module is imported only when its command is called, so that
# `list` does not pay for Docker or SQLite.
_COMMANDS = {
    "list": ("listing", "list_command"),
    "check": ("check", "check_command"),
    "doctor": ("cells", "doctor_command"),
    "build": ("cells", "build_command"),
    "run": ("run", "command"),
    "shell": ("cells", "shell_command"),
    "report": ("report", "command"),
    "diagnose": ("diagnose", "command"),
    "pipeline": ("pipeline", "pipeline_command"),
    "sweep": ("sweep", "sweep_command"),
    "bisect": ("bisect", "command"),
    "prune": ("cells", "prune_command"),
    "fetch-history": ("pipeline", "fetch_history_command"),
    "github": ("pipeline", "github_command"),
    "init": ("init", "command"),
}
_LINE_BUFFERED = 1


class _LazyGroup(click.Group):
    """Imports a command when it is called, and marks older results if it fails."""

    def main(self, args: Sequence[str] | None = None, *more: Any, **named: Any) -> Any:
        if args is None:
            args = sys.argv[1:]
        call = partial(super().main, args, *more, **named)
        return call_marking_failure(call, args, _COMMANDS)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command '{cmd_name}'. {suggest(cmd_name, _COMMANDS)}")
        module, name = _COMMANDS[cmd_name]
        command: click.Command = getattr(importlib.import_module(f"harness.cli.{module}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="harness", message="harness %(version)s")
@click.option("--config", metavar="FILE", help="The harness.toml to read.")
def cli(config: str | None) -> None:
    """Run multi-rank test suites across a matrix of pinned GPU and CPU stacks.

    \b
    Example:
      harness run --cell 'cpu-*' --suite horovod-keras

    \b
    Exit status: 0 all as expected, 1 red, 2 bad usage or configuration,
    3 the infrastructure failed, 130 or 143 interrupted.
    """


def main() -> NoReturn:
    sys.stdout = _line_buffered(sys.stdout)
    sys.stderr = _line_buffered(sys.stderr)
    learn_secrets(os.environ)
    try:
        status = cli.main(prog_name="harness", standalone_mode=False)
    except click.ClickException as error:
        usage = io.StringIO()
        error.show(usage)
        with contextlib.suppress(OSError):
            sys.stderr.write(mask(usage.getvalue()))
        status = ExitStatus.USAGE
    except (click.Abort, KeyboardInterrupt):
        status = ExitStatus.INTERRUPTED
    except HarnessError as error:
        _print_error(str(error))
        status = error.exit_status
    except OSError as error:
        _print_error(describe_os_error(error))
        status = ExitStatus.INFRASTRUCTURE
    _flush_and_exit(status or ExitStatus.OK)


def _line_buffered(stream: TextIO | None) -> TextIO:
    """Reopen a standard stream with line buffering.

    Under PYTHONUNBUFFERED, Python silently drops the rest of a partial write.
    """
    if stream is None:
        return open(os.devnull, "w", errors="ignore")
    return open(
        stream.fileno(),
        "w",
        buffering=_LINE_BUFFERED,
        encoding=stream.encoding,
        errors="backslashreplace",
        closefd=False,
    )


def _print_error(message: str) -> None:
    for line in message.splitlines():
        Console(sys.stderr).line(("error: ", "red"), line)


def _flush_and_exit(status: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        # sys.exit would flush again, fail, and replace our status with Python's own.
        os._exit(status)
    sys.exit(status)
