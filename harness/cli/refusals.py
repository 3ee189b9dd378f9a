"""When a run is refused, the results in its --out folder must not pass for its own."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from harness.app.run import record_refusal
from harness.plan.request import DEFAULT_OUT
from harness.results.model import RESULTS_FILE
from harness.util.errors import HarnessError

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
            record_refusal(out, why)
        raise


def _identity(file: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return file.stat().st_size, file.stat().st_mtime_ns
    return None
