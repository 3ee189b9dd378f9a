"""harness diagnose"""

import gzip
import sys
import zlib
from pathlib import Path

import click

from harness.cli import options
from harness.cli.output import print_json
from harness.errors import ConfigError
from harness.reports.console import Console
from harness.results.diagnosis import diagnose_log
from harness.results.model import Cause


@click.command("diagnose")
@click.argument("log", type=click.Path(path_type=Path, readable=False, allow_dash=True))
@click.option("--config", hidden=True, expose_value=False)
@options.json_option
def command(log: Path, as_json: bool) -> None:
    """Name the cause in the log of a failed mpirun, horovodrun or image build.

    LOG may be gzipped, or - for standard input.

    \b
    Example:
      harness diagnose train.log
    """
    cause = _diagnose(log)
    if as_json:
        print_json({key: vars(cause)[key] for key in ("category", "rank", "error", "advice")})
        return
    console = Console()
    if cause.error:
        rank = "" if cause.rank is None else f" rank {cause.rank}:"
        console.line((f"[{cause.category}]{rank} {cause.error}", "red"))
    console.line(cause.advice)


def _diagnose(log: Path) -> Cause:
    if str(log) == "-":
        return diagnose_log(sys.stdin.buffer)
    try:
        with log.open("rb") as file:
            if file.peek(2).startswith(b"\x1f\x8b"):
                return diagnose_log(gzip.GzipFile(fileobj=file))
            return diagnose_log(file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"{log}: a damaged gzip file. Unpack what is left with zcat.") from error
    except OSError as error:
        raise ConfigError(f"{log}: {error.strerror}. Give the path of a log file.") from error
