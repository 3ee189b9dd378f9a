"""Results as JUnit XML: one testsuite per job, and one testcase per test."""

from collections.abc import Iterator
from datetime import datetime, timezone
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.junit import own
from harness.results.model import CellResult, JobResult, Results
from harness.results.obligations import complaints, of_job_not_run, unmatched_tests
from harness.results.outcomes import Test
from harness.results.parts import parts_of
from harness.results.ranks import RankGroup, has_several_nodes, message_of, tries_of
from harness.results.remarks import changes_before_failures, notices_in, remarks_on
from harness.results.verification import REFERENCE_CELL
from harness.results.verified import awaited_in
from harness.util.text import first_line, printable

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_TAG_OF_VERDICT = {"failed": "failure", "error": "error", "flaky": "flakyFailure"}
_MAX_MESSAGE = 1000
_MAX_DIFFERENCES = 8


def to_junit(results: Results) -> bytes:
    cells = {cell.name: cell for cell in results.cells}
    root = Element("testsuites", name="harness", time=f"{results.seconds:.3f}")
    if faults := list(_run_faults(results)):
        suite = _add(root, "testsuite", name=own.RUN_SUITE, time="0")
        for name, title, text in faults:
            case = _add(suite, "testcase", classname=own.RUN_SUITE, name=name, time="0")
            _add(case, "error", text, message=f"{title}: {first_line(text)}")
        _set_totals(suite)
    # Green jobs from before a refusal must not pass for those of the run that was refused.
    for job in results.jobs:
        if results.refused and job.status != "failed":
            continue
        if job.status not in ("not-applicable", "deselected"):
            root.append(_suite(job, cells.get(job.cell) or CellResult(job.cell), results))
    _set_totals(root)
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _run_faults(results: Results) -> Iterator[tuple[str, str, str]]:
    """Yield the name, title and text of each fault that no job shows."""
    if results.refused:
        yield own.REFUSED, "Refused", results.refused
        return
    if results.interrupted:
        yield own.INTERRUPTED, "Interrupted", results.interrupted
    unmatched = unmatched_tests(results)
    for obligation in complaints(results):
        if obligation.name in results.unserved:
            yield own.UNSERVED, "Ran nothing", obligation.name
        elif obligation.name in unmatched:
            yield own.UNMATCHED, "Matches no test", obligation.name
        else:
            yield obligation.name, "Not met", obligation.complaint


def _suite(job: JobResult, cell: CellResult, results: Results) -> Element:
    suite = Element("testsuite", name=printable(job.name), time=f"{job.seconds:.3f}")
    started = datetime.fromtimestamp(job.started or results.started, timezone.utc)
    suite.set("timestamp", started.strftime("%Y-%m-%dT%H:%M:%S"))
    _add_properties(suite, _job_properties(job, cell, results))
    shows_nodes = has_several_nodes(job)
    changes = changes_before_failures(results, job)
    for test in job.tests:
        _add_case(suite, job, test, shows_nodes, changes.get(test.id, ""))
    if not job.ran:
        _add_ending(suite, job, results.strict)
    _set_totals(suite)
    return suite


def _add_ending(suite: Element, job: JobResult, is_strict: bool) -> None:
    """Add a case for a job that did not run or finish, so that no reader takes it for green."""
    tag = "error"
    title = "Did not finish"
    if job.status == "not-run":
        title = "NOT RUN"
        if of_job_not_run(job.name, job.obstacle, is_strict).state == "waived":
            tag = "skipped"
    case = _add(suite, "testcase", classname=job.suite, name=f"({job.status})", time="0")
    _add(case, tag, message=f"{title}: {job.reason}", type=job.obstacle or job.status)


def _job_properties(
    job: JobResult, cell: CellResult, results: Results
) -> Iterator[tuple[str, object]]:
    yield "cell", job.cell
    yield "suite", job.suite
    yield "runtime", results.runtime
    yield "ranks", job.ranks
    yield "source", job.source
    yield "gpus", ",".join(job.gpus)
    yield "reused_from", job.reused_from
    yield own.AWAITS_REFERENCE, _awaited_reference(job)
    groups = {
        "pin": cell.args,
        "package": cell.packages,
        "loaded": job.loaded.facts,
        "installed": job.loaded.packages,
    }
    for prefix, values in groups.items():
        for name, value in values.items():
            yield f"{prefix}.{name}", value


def _awaited_reference(job: JobResult) -> str | None:
    if not any((check.name, check.state) == (REFERENCE_CELL, "waived") for check in job.checks):
        return None
    waiting = (part for part in parts_of(job) if awaited_in(part, REFERENCE_CELL))
    return next((part.reference_cell for part in waiting), None)


def _add_case(
    suite: Element, job: JobResult, test: Test, shows_nodes: bool, what_changed: str
) -> None:
    file, classname, name = _split_id(test.id, job.suite)
    case = _add(suite, "testcase", classname=classname, name=name, time=f"{test.seconds:.3f}")
    if file.endswith(".py"):
        case.set("file", printable(file))
    _add_properties(case, _test_properties(test))
    message = first_line(message_of(test, shows_nodes), _MAX_MESSAGE)
    if test.verdict == "skipped":
        _add(case, "skipped", message=message)
    elif test.verdict == "known":
        known = f"Known failure: {test.known_because}"
        _add(case, "skipped", _description(test, shows_nodes), type="known", message=known)
    elif test.verdict != "passed":
        tag = _TAG_OF_VERDICT[test.verdict]
        kind = test.cause.category if test.cause else "user-code"
        _add(case, tag, _description(test, shows_nodes, what_changed), type=kind, message=message)
        if output := "\n".join(_outputs(test, shows_nodes)):
            _add(case, "system-out", output)
    if notices := "\n".join(_notices(test)):
        _add(case, "system-err", notices)


def _split_id(test: str, suite: str) -> tuple[str, str, str]:
    """Return a test's file, class and name, as pytest's own JUnit has them."""
    path, bracket, parameters = test.partition("[")
    file, *scopes = path.split("::")
    module = file.removesuffix(".py").replace("/", ".")
    if scopes:
        name = scopes.pop() + bracket + parameters
        return file, ".".join([module, *scopes]), name
    classname = module if file.endswith(".py") else suite
    return file, classname, test


def _test_properties(test: Test) -> Iterator[tuple[str, object]]:
    if test.verdict in ("flaky", "known"):
        yield test.verdict, "true"
    if test.relaunched:
        yield "relaunched", "true"
    if test.rate:
        yield from zip(("failed_runs", "runs"), test.rate, strict=True)
    if test.cause:
        yield "category", test.cause.category
        yield "rank", test.cause.rank
    yield from _recorded(test)


def _recorded(test: Test) -> Iterator[tuple[str, str]]:
    """Yield the lowest rank's properties, and where the ranks differ, each one's."""
    last = [run for run in test.runs if run.attempt == test.runs[-1].attempt and run.properties]
    by_name: dict[str, dict[int | None, list[str]]] = {}
    for run in sorted(last, key=lambda run: run.rank or 0):
        for name, value in run.properties:
            by_name.setdefault(name, {}).setdefault(run.rank, []).append(value)
    for name, by_rank in by_name.items():
        first, *others = by_rank.values()
        for value in first:
            yield name, value
        if all(values == first for values in others):
            continue
        for rank, values in by_rank.items():
            for value in values:
                yield f"{name}.rank{rank}", value


def _description(test: Test, shows_nodes: bool, what_changed: str = "") -> str:
    parts = [message_of(test, shows_nodes), *remarks_on(test), what_changed]
    if test.cause:
        parts.append(test.cause.advice)
    for which, group in _groups(test, shows_nodes):
        parts.append("\n".join([_title(group, which), group.message, group.lead.details]).strip())
        differences = group.differences()
        parts += [f"On {title}: {text}" for title, text in differences[:_MAX_DIFFERENCES]]
        if rest := differences[_MAX_DIFFERENCES:]:
            parts.append(f"report.html has {len(rest)} more of these.")
    return "\n\n".join(part for part in parts if part)


def _outputs(test: Test, shows_nodes: bool) -> Iterator[str]:
    for which, group in _groups(test, shows_nodes):
        for alike in group.split(lambda run: run.output):
            yield f"{_title(alike, which)}\n{alike.lead.output}"


def _notices(test: Test) -> Iterator[str]:
    for ranked in notices_in(test.runs):
        yield str(ranked)
        if ranked.notice.details and ranked.notice.kind != "warning":
            yield ranked.notice.details


def _groups(test: Test, shows_nodes: bool) -> Iterator[tuple[str, RankGroup]]:
    tries = tries_of(test, shows_nodes)
    for number, groups in enumerate(tries, 1):
        which_try = f"try {number} of {len(tries)}" if len(tries) > 1 else ""
        for group in groups:
            yield which_try, group


def _title(group: RankGroup, which_try: str) -> str:
    whose = ", ".join(word for word in (group.title, which_try) if word)
    return f"== {whose}: {group.lead.outcome}" if whose else f"== {group.lead.outcome}"


def _add_properties(parent: Element, properties: Iterator[tuple[str, object]]) -> None:
    given = [(name, str(value)) for name, value in properties if value not in (None, "")]
    if given:
        holder = SubElement(parent, "properties")
        for name, value in given:
            _add(holder, "property", name=name, value=value)


def _add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    element = SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})
    element.text = printable(text) or None
    return element


def _set_totals(element: Element) -> None:
    element.set("tests", str(len(element.findall(".//testcase"))))
    for attribute, tag in _COUNTED.items():
        element.set(attribute, str(len(element.findall(f".//testcase/{tag}"))))
