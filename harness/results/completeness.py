"""Hold gathered results against the plan, so that a job that left nothing is red."""

from dataclasses import replace

from harness.compat.check import Checker
from harness.plan import Job, Plan
from harness.results import names
from harness.results.model import CellResult, JobResult, Results
from harness.results.verdicts import error_test, wrong_pins

_ADVICE = "Its step was lost, timed out or never started. Look at that step."


def completed(results: Results, plan: Plan) -> Results:
    checker = Checker(plan.project)
    found = {job.name: job for job in results.jobs}
    planned = [
        found.pop(job.name) if job.name in found else _absent(job, checker) for job in plan.grid
    ]
    cells = {c.name: CellResult(c.name, c.gpu, c.experimental, dict(c.args)) for c in plan.cells}
    cells.update((cell.name, cell) for cell in results.cells)
    return replace(results, jobs=(*planned, *found.values()), cells=tuple(cells.values()))


def excusing_experimental(results: Results) -> Results:
    """Take their failures as known ones."""
    soft = {cell.name for cell in results.cells if cell.experimental}
    jobs = (replace(j, status="known") if j.cell in soft and j.ran else j for j in results.jobs)
    return replace(results, jobs=tuple(jobs))


def _absent(job: Job, checker: Checker) -> JobResult:
    if job.inapplicable:
        return JobResult(job.cell.name, job.suite_name, "not-applicable", job.inapplicable)
    errors = checker.errors(job.cell)
    missing = error_test(names.MISSING, "The job is in the plan, but left no results", _ADVICE)
    test = wrong_pins(errors) if errors else missing
    return JobResult(job.cell.name, job.suite_name, "failed", tests=(test,))
