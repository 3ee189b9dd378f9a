"""What the harness's own junit.xml says besides its tests: how a job and the whole run ended."""

from dataclasses import replace
from xml.etree.ElementTree import Element

from harness.results.model import Part, Results
from harness.util.errors import Obstacle

# The suite, and the class, of the cases that are about the whole run.
RUN_SUITE = "harness"
REFUSED = "(refused)"
INTERRUPTED = "(interrupted)"
UNMATCHED = "(unmatched)"
UNSERVED = "(unserved)"
# A property of a job's suite.
AWAITS_REFERENCE = "awaits_reference"

_OBSTACLES_BY_TYPE: dict[str | None, Obstacle] = {
    "configuration": "configuration",
    "stop": "stop",
    "hold": "hold",
}


def job_of(suite: Element) -> tuple[str, str] | None:
    """Return the cell and the suite, if the harness wrote this <testsuite> for a job."""
    properties = _properties_of(suite)
    if "cell" in properties and "suite" in properties:
        return properties["cell"], properties["suite"]
    return None


def awaited_reference(suite: Element) -> str | None:
    """Name the cell that a job has yet to be compared with."""
    return _properties_of(suite).get(AWAITS_REFERENCE)


def _properties_of(suite: Element) -> dict[str | None, str]:
    elements = suite.findall("properties/property")
    return {element.get("name"): element.get("value", "") for element in elements}


def has_jobs(root: Element) -> bool:
    """Say whether the harness wrote a file, and it has a job."""
    return any(map(job_of, root.findall("testsuite")))


def ending_of(case: Element) -> Part | None:
    """Read the case that stands for a job that did not run or did not finish."""
    error = case.find("error")
    result = case.find("skipped") if error is None else error
    if result is None:
        return None
    reason = result.get("message", "").partition(": ")[2]
    part = Part(0, "unfinished", reason, selected=None, tests=())
    match case.get("name"):
        case "(not-run)" if error is None:
            return replace(part, ending="not-run", obstacle="hardware")
        case "(not-run)":
            obstacle = _OBSTACLES_BY_TYPE.get(result.get("type"), "machine")
            return replace(part, ending="not-run", obstacle=obstacle)
        case "(infrastructure)":
            return replace(part, ending="infrastructure")
        case "(unfinished)":
            return part
    return None


def known_because(case: Element) -> str | None:
    skip = case.find("skipped")
    if skip is None or skip.get("type") != "known":
        return None
    return skip.get("message", "").partition(": ")[2]


def is_about_the_run(case: Element) -> bool:
    return (
        case.get("name") in (REFUSED, INTERRUPTED, UNMATCHED, UNSERVED)
        and case.get("classname") == RUN_SUITE
        and bool(case.findtext("error"))
    )


def with_run_fault(results: Results, case: Element) -> Results:
    """Add what a case for which `is_about_the_run` holds says."""
    text = case.findtext("error", "")
    if case.get("name") == REFUSED:
        return replace(results, refused=text)
    if case.get("name") == INTERRUPTED:
        return replace(results, interrupted=text)
    if case.get("name") == UNMATCHED:
        return replace(results, unmatched=(*results.unmatched, *text.splitlines()))
    return replace(results, unserved=(*results.unserved, *text.splitlines()))
