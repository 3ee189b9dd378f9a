"""Find the cause of a failure among the noise of many ranks."""

from harness.results.diagnosis.diagnose import (
    cause_of,
    diagnose_exception,
    diagnose_exit,
    diagnose_log,
    diagnose_signal,
)
from harness.results.diagnosis.findings import cause_key
from harness.results.diagnosis.statement import stated

__all__ = [
    "cause_key",
    "cause_of",
    "diagnose_exception",
    "diagnose_exit",
    "diagnose_log",
    "diagnose_signal",
    "stated",
]
