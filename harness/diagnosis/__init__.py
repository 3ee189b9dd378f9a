"""Find the cause of a failure among the noise of many ranks."""

from harness.diagnosis.diagnose import (
    cause_of,
    diagnose_exception,
    diagnose_exit,
    diagnose_log,
    diagnose_signal,
    with_fitting_advice,
)
from harness.diagnosis.findings import stated
from harness.results.outcomes import cause_key

__all__ = [
    "cause_key",
    "cause_of",
    "diagnose_exception",
    "diagnose_exit",
    "diagnose_log",
    "diagnose_signal",
    "stated",
    "with_fitting_advice",
]
