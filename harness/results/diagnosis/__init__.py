"""Find the cause of a failure among the noise of many ranks."""

from harness.results.diagnosis.diagnose import (
    diagnose_exception,
    diagnose_exit,
    diagnose_log,
    diagnose_signal,
    cause_of,
)
from harness.results.diagnosis.findings import cause_key

__all__ = [
    "cause_key",
    "diagnose_exception",
    "diagnose_exit",
    "diagnose_log",
    "diagnose_signal",
    "cause_of",
]
