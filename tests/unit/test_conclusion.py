"""A job's verdict from its parts: no split, interruption or order of merging makes red green."""

import json
from dataclasses import dataclass, replace
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.project import DATA

from harness.plan.request import RunRequest
from harness.results import model, outcomes
from harness.results.obligations import exit_status
from harness.results.store import load_results, to_json
from harness.verdicts.job.conclusion import conclude
from harness.verdicts.job.merging import merge
from harness.verdicts.job.reruns import as_rerun, failed_jobs, failures_in, kept_result, resumed
from harness.verdicts.job.rules import apply_to_test

FILES = ["t/a.py", "t/b.py", "u/c.py"]
TESTS = ["t/a.py::one", "t/a.py::two", "t/b.py::one", "t/b.py::three", "u/c.py::two"]
GREEN = ("passed", "known")


def file_of(test):
    return test.partition("::")[0]


@dataclass(frozen=True)
class Suite:
    """A model of a suite, and of what running some of it gives."""

    failing: frozenset = frozenset()
    skipping: frozenset = frozenset()
    # Running any of these makes the process abort at exit.
    aborting: frozenset = frozenset()
    broken_files: frozenset = frozenset()
    rules: model.Rules = model.Rules()  # noqa: RUF009

    def run(self, started, keyword=None, selected=(), stop_after=None, options=None, **more):
        files = [file for file in FILES if not selected or file in map(file_of, selected)]
        found = [test for test in TESTS if file_of(test) in set(files) - self.broken_files]
        named = [test for test in found if not selected or {test, file_of(test)} & set(selected)]
        collected = [test for test in named if not keyword or keyword in test]
        left_out = [file for file in FILES if file not in files]
        left_out += [test for test in found if test not in collected]
        finished = collected[:stop_after]
        tests = [outcomes.Test(file, "error") for file in files if file in self.broken_files]
        tests += map(self._result, finished)
        if stop_after is None and self.aborting & set(finished):
            tests.append(outcomes.Test("(exit)", "failed"))
        ending = "finished" if tests else "deselected"
        if stop_after is not None:
            ending = "unfinished"
        part = model.Part(
            started,
            ending,
            keyword=keyword,
            selected=tuple(selected),
            collected=tuple(collected),
            finished=tuple(finished),
            left_out=tuple(left_out),
            is_listed=stop_after is None,
            tests=tuple(apply_to_test(self.rules, test) for test in tests),
            setup={"options": {"runtime": "venv", **(options or {})}},
            **more,
        )
        job = model.JobResult("cell", "suite", "unfinished", started=started, rules=self.rules)
        return model.Results(started, jobs=(conclude(job, [part]),))

    def _result(self, test):
        if test in self.failing:
            run = outcomes.Run(1, None, "failed", message="planted")
        elif test in self.skipping:
            run = outcomes.Run(1, None, "skipped", message="planted")
        else:
            run = outcomes.Run(1, None, "passed")
        return outcomes.Test(test, run.outcome, message=run.message, runs=(run,))


def some(items):
    return st.frozensets(st.sampled_from(list(items)), max_size=2)


SUITES = st.builds(
    Suite,
    some(TESTS),
    some(TESTS),
    some(TESTS),
    some(FILES),
    st.builds(
        model.Rules,
        st.sampled_from([None, (model.SkipRule("*", 1),)]),
        st.sampled_from([(), (model.Expected("known", ("planted",)),)]),
    ),
)
SELECTIONS = st.fixed_dictionaries(
    {
        "keyword": st.sampled_from([None, None, "one", "two", "three"]),
        "selected": some([*TESTS, *FILES]).map(sorted),
    }
)
STOPS = st.none() | st.integers(0, len(TESTS))
SPLITS = [
    [{}],
    [{"selected": [file]} for file in FILES],
    [{"selected": [test]} for test in TESTS],
    [{"keyword": word} for word in ("one", "two", "three")],
    [{"keyword": "one"}, {"selected": ["t/a.py::two", "u/c.py"]}, {"selected": ["t/b.py"]}],
]


def status(*runs):
    return merge(runs).jobs[0].status


def verdicts(results):
    return results.jobs[0].status, {test.id: test.verdict for test in results.jobs[0].tests}


@st.composite
def histories(draw):
    """Runs that between them were asked for every test, among others, with any cut short."""
    asked = [*draw(st.sampled_from(SPLITS)), *draw(st.lists(SELECTIONS, max_size=3))]
    return [{**keys, "stop_after": draw(STOPS)} for keys in draw(st.permutations(asked))]


@given(SUITES, histories())
def test_no_split_or_interruption_turns_a_red_job_green(suite, history):
    runs = [suite.run(number, **keys) for number, keys in enumerate(history, 1)]
    assert status(suite.run(1)) in GREEN or status(*runs) not in GREEN


@given(SUITES, histories(), st.randoms(use_true_random=False))
def test_the_order_and_nesting_of_merges_change_nothing(suite, history, random):
    runs = [suite.run(number, **keys) for number, keys in enumerate(history, 1)]
    shuffled = random.sample(runs * 2, 2 * len(runs))
    assert verdicts(reduce(lambda a, b: merge([a, b]), shuffled)) == verdicts(merge(runs * 2))


@given(SUITES, histories())
def test_a_whole_run_after_the_fix_clears_everything(suite, history):
    runs = [suite.run(number, **keys) for number, keys in enumerate(history, 1)]
    assert status(*runs, Suite().run(99)) == "passed"


@given(SUITES, st.lists(st.tuples(SELECTIONS, STOPS), max_size=3))
def test_no_narrower_rerun_makes_failed_forget_a_failure(suite, reruns):
    results = suite.run(1)
    failures = failures_in(results)
    if not failures:
        return
    for number, (selection, stop) in enumerate(reruns, 2):
        selected = failures["cell/suite"] or selection["selected"]
        rerun = suite.run(number, selection["keyword"], selected, stop)
        results = replace(rerun, earlier_jobs=tuple(failed_jobs(results)))
        failures = failures_in(results)
        assert failures


@given(SUITES, st.lists(st.tuples(SELECTIONS, STOPS), max_size=3))
def test_no_narrower_resume_turns_a_red_job_green(suite, resumes):
    job = first = suite.run(1).jobs[0]
    for number, (selection, stop) in enumerate(resumes, 2):
        job = resumed(job, suite.run(number, **selection, stop_after=stop).jobs[0])
    assert first.status in GREEN or job.status not in GREEN


@pytest.mark.parametrize("split", SPLITS)
def test_a_healthy_job_is_green_however_it_is_split(split):
    assert status(*(Suite().run(n, **keys) for n, keys in enumerate(split, 1))) == "passed"


FAILS = Suite(failing=frozenset(["t/a.py::one"]))
ABORTS = Suite(aborting=frozenset(["t/a.py::one"]))
BROKEN = Suite(broken_files=frozenset(["t/a.py"]))


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        (FAILS.run(1), Suite().run(2, selected=["t/a.py::one"]), "passed"),
        (FAILS.run(2), Suite().run(1), "failed"),
        (FAILS.run(1), Suite().run(1), "failed"),
        (FAILS.run(1), Suite(skipping=FAILS.failing).run(2), "failed"),
        (FAILS.run(1, options={"ranks": "4"}), Suite().run(2, options={"ranks": "2"}), "failed"),
        (FAILS.run(1, options={"packages": "horovod"}), Suite().run(2), "failed"),
        (FAILS.run(1, options={"runtime": "docker"}), Suite().run(2), "failed"),
        (FAILS.run(1), Suite().run(2, options={"one of tomorrow's": "True"}), "failed"),
        (ABORTS.run(1), Suite().run(2, selected=["t/a.py"]), "failed"),
        (ABORTS.run(1, selected=["t/a.py"]), Suite().run(2, selected=["t/a.py"]), "passed"),
        (ABORTS.run(1, "one"), Suite().run(2, "one"), "passed"),
        (BROKEN.run(1), Suite().run(2, selected=["t/a.py"]), "passed"),
        (BROKEN.run(1), Suite().run(2, "one"), "failed"),
        (Suite().run(1, stop_after=1), Suite().run(2, "one"), "unfinished"),
        (Suite().run(1, "one", stop_after=1), Suite().run(2, "one"), "passed"),
        (Suite().run(1), Suite().run(2, stop_after=1), "unfinished"),
    ],
)
def test_only_a_later_run_of_the_same_thing_clears_it(earlier, later, expected):
    assert (status(earlier, later), status(later, earlier)) == (expected, expected)


def test_a_run_that_a_failure_cut_short_does_not_clear_a_crash_at_exit():
    cut_short = Suite(failing=frozenset(["u/c.py::two"])).run(2, halted=True)
    assert status(ABORTS.run(1), cut_short, Suite().run(3, selected=["u/c.py"])) == "failed"


def not_run(started, **selection):
    job = model.JobResult("cell", "suite", "not-run")
    part = model.Part(started, "not-run", "this machine has no GPU", **selection, tests=())
    part = replace(part, obstacle="hardware")
    return model.Results(started, jobs=(conclude(job, [part]),))


def test_a_part_that_did_not_run_stays_so_until_another_has_run_it():
    assert status(Suite().run(1), not_run(2)) == "passed"
    assert status(not_run(1, keyword="two"), Suite().run(2, "one")) == "not-run"
    assert status(not_run(1, keyword="two"), FAILS.run(2, "one")) == "failed"


def test_a_result_is_kept_only_for_the_same_inputs_and_if_it_finished():
    job = Suite().run(1, inputs="same").jobs[0]
    assert (kept_result(job, "same"), kept_result(job, "other")) == (job, None)
    assert kept_result(Suite().run(1, stop_after=2, inputs="same").jobs[0], "same") is None


def as_released(results, folder):
    """Store results as the release without parts did, and read them back."""
    content = json.loads(to_json(results))
    content.update(schema=1, runtime="venv")
    for job in content["jobs"]:
        del job["parts"], job["rules"], job["inputs"]
    (folder / "results.json").write_text(json.dumps(content))
    return load_results(folder)


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        (FAILS.run(1), Suite().run(2, "one"), "passed"),
        (FAILS.run(1), Suite().run(2, "two"), "failed"),
        (ABORTS.run(1), Suite().run(2, "one"), "failed"),
        (ABORTS.run(1), Suite().run(2), "passed"),
        (BROKEN.run(1), Suite().run(2, selected=["t/b.py"]), "failed"),
        (Suite().run(1, stop_after=1), Suite().run(2, "one"), "unfinished"),
    ],
)
def test_released_results_are_no_greener_than_their_content(tmp_path, earlier, later, expected):
    old = as_released(earlier, tmp_path)
    assert status(old, as_released(later, tmp_path)) == expected
    assert status(old, Suite().run(3)) == "passed"


def test_a_file_of_the_released_version_merges_with_itself_unchanged():
    stored = load_results(DATA / "stored/schema-1")
    assert verdicts(merge([stored, stored])) == verdicts(stored)
    assert exit_status(merge([stored, stored])) == 1


@pytest.mark.parametrize(("skipped", "expected"), [(TESTS[:2], "failed"), (TESTS[:1], "passed")])
def test_skipping_a_whole_file_does_not_clear_its_import_error(skipped, expected):
    broken = Suite(broken_files={"t/a.py"}).run(1)
    later = Suite(skipping={*skipped}).run(2)
    assert status(broken, later) == expected
    assert as_rerun(later, failed_jobs(broken), RunRequest()).jobs[0].status == expected


def test_two_expectations_with_one_reason_are_both_owed():
    expected = (model.Expected("why", ("planted",)), model.Expected("why", ("another",)))
    suite = Suite(failing={TESTS[0]}, rules=model.Rules(expected=expected))
    assert verdicts(suite.run(1))[1]["(expected failure)"] == "error"


def test_a_rerun_whose_failed_test_is_gone_is_a_wrong_selection():
    earlier = failed_jobs(Suite(failing={TESTS[0]}).run(1))
    part = replace(earlier[0].parts[0], started=2, ending="deselected", selected=(TESTS[0],))
    part = replace(part, collected=(), finished=(), tests=(), left_out=(*TESTS[1:], TESTS[0] + "2"))
    now = model.Results(2, jobs=(conclude(earlier[0], [part]),))
    assert exit_status(as_rerun(now, earlier, RunRequest())) == 2
