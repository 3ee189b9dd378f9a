"""Bring an older results.json to the current form, as it is loaded.

No other module knows what an earlier release wrote. Where one kept a fact only in a message, this
module alone reads it back from there.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness.plan.request import args_affecting_results
from harness.results.model import SCHEMA, JobResult, Results
from harness.results.names import MISSING, is_synthetic
from harness.results.outcomes import without_incidentals
from harness.results.setup import Setup
from harness.util.text import name_ranks

_Record = dict[str, Any]

# The words of earlier releases. They stay as they are when today's messages change.
_DOUBTS = {"it has no bound": "no-rule", "the first run at a new level": "new-level"}
_LOST_METRIC = "it was red in the last run, and no rank gave it now"
_UNMATCHED_GLOB = "no new file matches it"
_AFTER_BARE_RANKS = re.compile(":| (?!on )")


def upgraded_content(content: _Record) -> _Record:
    """Upgrade the parsed JSON in place, before it is validated."""
    if content["schema"] != SCHEMA:
        _upgrade_schema_1(content)
    for job in content.get("jobs", []) + content.get("earlier_jobs", []):
        # This field came together with the others that `_add_facts` fills in.
        if "unmatched_globs" not in job:
            _add_facts(job)
            _drop_program_path(job)
    return content


def add_versions(results: Results) -> Results:
    """Add what the first release did not store: each job's `versions`, and each cell's `stack`."""
    if not _is_of_first_release(results):
        return results
    # These are slow to import, and no later results need them.
    from harness.config.cell import Cell, Location
    from harness.pins.pinned import describe_stack
    from harness.results.pin_evidence import PinEvidence, cleaned

    stored = {cell.name: cell for cell in results.cells}
    cells = {name: Cell(name, Location(Path(), 0), cell.args) for name, cell in stored.items()}
    jobs = []
    for job in results.jobs:
        if job.cell in cells and not job.versions:
            evidence = PinEvidence(cells[job.cell], stored[job.cell].packages, is_built=True)
            report = cleaned(job.loaded)
            loaded = replace(report, facts=evidence.add("", report))
            job = replace(job, versions=tuple(evidence.versions(loaded)))
        jobs.append(job)
    described = [
        replace(cell, stack=describe_stack(cells[name], cell.packages))
        for name, cell in stored.items()
    ]
    return replace(results, jobs=tuple(jobs), cells=tuple(described))


def _drop_program_path(job: _Record) -> None:
    """Earlier releases began the command to rerun a job with the program's path."""
    argv = job.get("rerun", [])
    if "run" in argv:
        job["rerun"] = ["harness", *argv[argv.index("run") :]]


def _is_of_first_release(results: Results) -> bool:
    if any(cell.stack for cell in results.cells):
        return False
    return any(map(_lacks_a_selection, results.jobs))


def _lacks_a_selection(job: JobResult) -> bool:
    return any(part.selected is None for part in job.parts)


# ---- Schema 1


def _upgrade_schema_1(content: _Record) -> None:
    content["schema"] = SCHEMA
    jobs = content.get("jobs", [])
    if not content.get("request"):
        content["request"] = _request_in_commands(jobs)
    for job in jobs:
        _upgrade_job(job, content)
    failures = content.get("earlier_failures", {})
    content["earlier_jobs"] = [_earlier_job(name, failures[name], content) for name in failures]
    request = content["request"] or {}
    # Schema 1 never failed a run for these.
    content["terms"] = {"is_partial_rerun": True, "is_a_shard": bool(request.get("shard"))}


def _request_in_commands(jobs: list[_Record]) -> _Record | None:
    """The first release stored a run's options only in its commands to rerun a job."""
    commands = [job["rerun"] for job in jobs if job.get("rerun")]
    if not commands:
        return None
    argv = commands[0]
    given = dict(pairwise(argv))

    def named(flag: str) -> list[list[str]]:
        return [value.split("=", 1) for word, value in pairwise(argv) if word == flag]

    return {
        "selection": {
            "ranks": given.get("--ranks"),
            "sweep": given.get("--sweep"),
            "refresh": given.get("--refresh", ""),
        },
        "runtime": given.get("--runtime", "auto"),
        "sources": named("--source"),
        "packages": named("--package"),
        "no_check": "--no-check" in argv,
        "without_gpus": "--without-gpus" in argv,
    }


def _upgrade_job(job: _Record, content: _Record) -> None:
    if not job.get("parts") and job["status"] != "not-applicable":
        job["parts"] = [_only_part(job, content)]
    parts = job.get("parts", [])
    job["parts"] = [part for part in parts if not _says_missing(part, job)]
    if job["parts"] != parts:
        job["planned"] = {}
    for part in job["parts"]:
        _upgrade_part(part, content["request"] or {})
    if job["status"] == "not-run":
        not_run = (part for part in job["parts"] if part["ending"] == "not-run")
        job["obstacle"] = next(not_run)["obstacle"]
    for measurement in job.get("metrics", []):
        _add_doubt(measurement)


def _only_part(job: _Record, content: _Record) -> _Record:
    """Before results had parts, nothing recorded what a run had selected."""
    tests = [test["id"] for test in job.get("tests", []) if _looks_like_a_test(test["id"])]
    cells = {cell["name"]: cell for cell in content.get("cells", [])}
    cell = cells.get(job["cell"], {})
    has_run = job["status"] in ("passed", "known", "failed")
    return {
        "started": job.get("started") or content["started"],
        "ending": "finished" if has_run else job["status"],
        "reason": job.get("reason"),
        "selected": None,
        "collected": tests,
        "finished": tests,
        "halted": any(attempt.get("halted_by") for attempt in job.get("attempts", [])),
        "ranks": job.get("ranks"),
        "runtime": content.get("runtime"),
        "packages": sorted(cell.get("packages", {})),
        "from_checkout": "--source" in job.get("rerun", []),
    }


def _looks_like_a_test(name: str) -> bool:
    """Tell a real test from a synthetic one, and from a file that failed as a whole."""
    return not is_synthetic(name) and ("::" in name or not name.endswith(".py"))


def _says_missing(part: _Record, job: _Record) -> bool:
    tests = job.get("tests", []) if part.get("tests") is None else part["tests"]
    return [test["id"] for test in tests] == [MISSING]


def _upgrade_part(part: _Record, request: _Record) -> None:
    part["setup"] = _setup_of(part, request) if part.get("runtime") else {}
    if part.get("pytest_options"):
        # Schema 1 did not record what these left out.
        part["is_listed"] = False
    if part["ending"] == "not-run":
        # Schema 1 did not record why, and waived every such job alike.
        part["obstacle"] = "stop" if part.get("was_stopped") else "hardware"
    if shard := part.get("shard"):
        unprinted = shard.get("unprinted", [])
        part["checks"] = [{"kind": "output", "name": pattern} for pattern in unprinted]
        if shard.get("code"):
            part["setup"]["code"] = {"files and settings": shard["code"]}
    for measurement in part.get("metrics", []):
        _add_doubt(measurement)


def _setup_of(part: _Record, request: _Record) -> Setup:
    words = part.get("pytest_options", [])
    arguments = words[2:] if words[:1] == ["-m"] else words
    backend = part.get("backend")
    nodes = part.get("nodes", 1)
    options = {
        "runtime": part["runtime"],
        "backend": None if backend == "local" else backend,
        "ranks": part.get("ranks"),
        "nodes": nodes if nodes > 1 else None,
        "env": part.get("env"),
        "sources": part.get("from_checkout"),
        "packages": " ".join(part.get("packages", [])),
        "pytest_args": " ".join(args_affecting_results(arguments)),
        "no_check": request.get("no_check"),
        "without_gpus": request.get("without_gpus"),
        "cold": request.get("cold"),
    }
    return {"options": {name: str(value) for name, value in options.items() if value}}


def _add_doubt(measurement: _Record) -> None:
    if measurement.get("verdict") != "unjudged":
        return
    measurement["doubt"] = "short-history"
    for start, doubt in _DOUBTS.items():
        if measurement.get("remark", "").startswith(start):
            measurement["doubt"] = doubt


def _earlier_job(name: str, selectors: list[str], content: _Record) -> _Record:
    """Make a job for what `--failed` set out to run. Schema 1 kept only the names."""
    cell, _, suite = name.partition("/")
    parts = []
    for job in content["jobs"]:
        if job["cell"] == cell and job["suite"] == suite:
            parts += job["parts"]
    earlier: _Record = {"cell": cell, "suite": suite, "status": "unfinished", "parts": []}
    if parts and name not in content.get("not_repeated", []):
        return earlier
    unfinished = {
        "started": 0,
        "ending": "unfinished",
        "selected": selectors,
        "tests": [],
        "setup": parts[0]["setup"] if parts else {},
    }
    earlier["parts"].append(unfinished)
    return earlier


# ---- Facts that were stored only in messages


def _add_facts(job: _Record) -> None:
    left_behind = job.get("left_behind", {})
    job["unmatched_globs"] = [name for name, why in left_behind.items() if why == _UNMATCHED_GLOB]
    for measurement in _in_job_and_parts(job, "metrics"):
        measurement["is_lost"] = measurement.get("remark") == _LOST_METRIC
    for test in _in_job_and_parts(job, "tests"):
        if test.get("cause"):
            _add_named_ranks(test)
        for run in test.get("runs", []):
            if run.get("names_its_rank") and run["rank"] is not None:
                _add_predicate(run)


def _in_job_and_parts(job: _Record, field: str) -> Iterator[_Record]:
    yield from job.get(field, [])
    for part in job.get("parts", []):
        yield from part.get(field) or []


def _add_predicate(run: _Record) -> None:
    rest = run["message"].removeprefix(f"Rank {run['rank']} ")
    rest = rest.removeprefix(f"on {run.get('node')} ")
    run["predicate"] = {"text": rest.removeprefix("was "), "is_passive": rest.startswith("was ")}


def _add_named_ranks(test: _Record) -> None:
    runs = test.get("runs", [])
    failed = [run["attempt"] for run in runs if run["outcome"] not in ("passed", "skipped")]
    last = max(failed, default=None)
    key = _cause_key(test["cause"])
    ranks = []
    for run in runs:
        if run["attempt"] != last or run["rank"] is None or not run.get("cause"):
            continue
        if _cause_key(run["cause"]) == key:
            ranks.append(run["rank"])
    title = name_ranks(ranks)
    message = test.get("message", "")
    if message.startswith(title) and _AFTER_BARE_RANKS.match(message, len(title)):
        test["named_ranks"] = sorted(ranks)


def _cause_key(cause: _Record) -> tuple[str, str]:
    return cause["category"], without_incidentals(cause["error"] or "")
