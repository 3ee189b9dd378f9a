"""What is new since earlier runs, in words."""

from datetime import datetime, timezone

from harness.results.model import Change, Results

_TITLES = {"new": "Newly failing", "fixed": "Fixed", "still": "Still failing", "flaky": "Flaky"}


def news_sections(results: Results) -> list[tuple[str, list[tuple[str, str]]]]:
    """Return titles, each with its entries: a name and a remark."""
    if results.news is None:
        return []
    sections = []
    for kind, title in _TITLES.items():
        changes = [change for change in results.news.changes if change.kind == kind]
        sections.append((title, [(f"{c.cell}/{c.suite} {c.test}", _remark(c)) for c in changes]))
    differences = [
        (job, describe_differences(found)) for job, found in results.news.differences.items()
    ]
    sections.insert(1, ("What differs from the last green run", differences))
    return [section for section in sections if section[1]] or [("Nothing new", [])]


def describe_differences(found: dict[str, tuple[str | None, str | None]]) -> str:
    parts = (f"{name}: {old or 'none'} -> {new or 'none'}" for name, (old, new) in found.items())
    return "; ".join(parts) or "nothing that is recorded"


def _remark(change: Change) -> str:
    if change.kind == "flaky":
        rate = change.flaky_runs / max(change.runs, 1)
        return f"in {change.flaky_runs} of {change.runs} runs ({rate:.0%})"
    if change.since is None:
        return f"failed before too, but of {change.earlier_cause}" if change.earlier_cause else ""
    day = datetime.fromtimestamp(change.since, timezone.utc).strftime("%Y-%m-%d")
    return f"since {day}" if change.kind == "still" else f"after failing since {day}"
