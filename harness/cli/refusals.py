"""When a run is refused, the results in its --out folder must not pass for its own."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from harness.cli.options import DEFAULT_OUT
from harness.reports.files import write_reports
from harness.results.folder import earlier_name, locked_folder
from harness.results.model import JUNIT_FILE, RESULTS_FILE
from harness.results.store import load_results
from harness.util.errors import HarnessError
from harness.util.masking import mask

_RUNS_NOTHING = ("dry_run", "compose")


class RunningCommand(click.Command):
    """A command that writes a run into --out."""

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        try:
            return super().make_context(info_name, list(args), parent, **extra)
        except click.UsageError as error:
            lenient = {"resilient_parsing": True, "ignore_unknown_options": True}
            params = super().make_context(info_name, args, parent, **{**extra, **lenient}).params
            with _recording_refusal(params):
                raise error

    def invoke(self, ctx: click.Context) -> Any:
        with _recording_refusal(ctx.params):
            return super().invoke(ctx)


@contextlib.contextmanager
def _recording_refusal(params: Mapping[str, Any]) -> Iterator[None]:
    out = Path(params.get("out") or DEFAULT_OUT)
    before = _identity(out / RESULTS_FILE)
    try:
        yield
    except (click.UsageError, HarnessError, OSError) as error:
        is_untouched = before is not None and before == _identity(out / RESULTS_FILE)
        if is_untouched and not any(params.get(flag) for flag in _RUNS_NOTHING):
            why = error.format_message() if isinstance(error, click.UsageError) else str(error)
            # The folder may be another run's, or not ours. The refusal itself is what matters.
            with contextlib.suppress(HarnessError, OSError):
                _record_refusal(out, why)
        raise


def _record_refusal(out: Path, why: str) -> None:
    """Keep the earlier results, for --failed and --resume, but make every report say this."""
    with locked_folder(out):
        junit = out / JUNIT_FILE
        if junit.exists() and not earlier_name(junit).exists():
            junit.rename(earlier_name(junit))
        write_reports(replace(load_results(out), refused=mask(why)), out)


def _identity(file: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return file.stat().st_size, file.stat().st_mtime_ns
    return None
