"""Hold the jobs of examples/horovod-ci against the steps that Horovod's generator prints.

Both sides are split into pieces of work, each a test file or a command in one cell, since a job
with variants stands for several steps.
"""

import re
import shlex
import shutil
import subprocess
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
from support.horovod_ci import clone, generated_steps
from support.project import HARNESS, REPOSITORY

from harness.config.project import load_project
from harness.plan.pairing import make_plan
from harness.plan.request import Selection

GPUS_BY_QUEUE = {"cpu": 0, "2x": 2, "4x": 4}
# Both start 2 ranks. Upstream's Dockerfiles write /mpirun_command.
LAUNCHERS = {"$(cat /mpirun_command) ": "mpi", "horovodrun -np 2 -H localhost:2 --gloo ": "gloo"}
EACH_FILE = re.compile(r"\(ls -1 (\S+) \| xargs -n 1 (.*)/bin/bash /(pytest\w*)\.sh \w+\)")
START_SSHD = "/etc/init.d/ssh start && "
SPARK_ENV = "/spark_env.sh"
ONLY_IN_TENSORFLOW_1 = {
    "Gloo TensorFlow MNIST",
    "Gloo Keras MNIST",
    "Single Keras MNIST",
    "Spark Keras MNIST",
    "Spark Keras Rossmann Run",
    "Spark Keras Rossmann Estimator",
}


class Work(NamedTuple):
    cell: str
    gpus: int
    launcher: str | None
    ranks: int | None
    # For pytest: the folder that it starts in, --forked if it has that, and one file.
    words: tuple[str, ...]


class Setup(NamedTuple):
    """What a piece of work needs. A job may have more of it than its step."""

    variables: dict[str, str]
    spark: bool
    sshd: bool


def why_left_out(step):
    if "-oneccl-" in step.cell:
        return "oneCCL"
    if "-py3_7-" in step.cell and step.kind not in ONLY_IN_TENSORFLOW_1:
        return "Python 3.7"
    return None


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = clone(tmp_path_factory.mktemp("upstream") / "horovod")
    shutil.copy(REPOSITORY / "examples/horovod-ci/harness.toml", folder)
    return folder


@pytest.fixture(scope="module")
def plan(checkout):
    return make_plan(load_project(checkout / "harness.toml", {}), Selection(profiles=("*",)))


@pytest.fixture(scope="module")
def steps(checkout):
    return [step for step in generated_steps(checkout) if not why_left_out(step)]


def work_of_step(step, checkout):
    """Return the pieces of work of one step, and what they need."""
    text = step.command
    if text.startswith("bash -c "):
        text = shlex.split(text)[2].strip()
    text = text.removeprefix("HOROVOD_TEST_GPU=1 ")
    sshd = text.startswith(START_SSHD)
    text = text.removeprefix(START_SSHD)
    folder = ""
    if found := re.match(r"cd /horovod/(test\S*) && ", text):
        folder = found[1]
        text = text[found.end() :]
    if found := EACH_FILE.fullmatch(text):
        # The two scripts run pytest under /spark_env.sh.
        forked = "--forked" if found[3] == "pytest_standalone" else ""
        text = f"{found[2]}/spark_env.sh pytest {forked} {found[1]}"

    launcher = None
    for prefix, name in LAUNCHERS.items():
        if prefix in text:
            launcher = name
            text = text.replace(prefix, "")
    words = shlex.split(text)
    setup = Setup({}, spark=False, sshd=sshd)
    while "=" in words[0] or words[0] == SPARK_ENV:
        name, _, value = words.pop(0).partition("=")
        if name == SPARK_ENV:
            setup = setup._replace(spark=True)
        else:
            setup.variables[name] = value

    if words[0] == "pytest":
        globs = [f"{folder}/{word}" for word in words if word.endswith(".py")]
        commands = pytest_runs(checkout, folder, words, globs)
    else:
        commands = [tuple(words)]
    gpus = GPUS_BY_QUEUE[step.queue.partition("-")[0]]
    ranks = 2 if launcher else None
    return [Work(step.cell, gpus, launcher, ranks, command) for command in commands], setup


def work_of_job(job, checkout):
    suite = job.suite
    if suite.paths:
        commands = pytest_runs(checkout, suite.cwd, suite.pytest_args, suite.paths)
    elif suite.command[:2] == ["bash", "-c"]:
        commands = [tuple(shlex.split(suite.command[2]))]
    else:
        commands = [(*suite.command, *flags) for flags in suite.variants.values() or [[]]]
    launcher = job.launcher if suite.ranks else None
    return [Work(job.cell.name, job.gpus_needed, launcher, suite.ranks, one) for one in commands]


def pytest_runs(checkout, folder, options, globs):
    forked = ["--forked"] if "--forked" in options else []
    runs = []
    for glob in globs:
        files = [str(file.relative_to(checkout)) for file in checkout.glob(glob)]
        assert files, glob
        runs += [("pytest", folder, *forked, file) for file in files]
    return runs


@pytest.fixture(scope="module")
def jobs_by_work(plan, checkout):
    jobs = {}
    for job in plan.jobs:
        for work in work_of_job(job, checkout):
            assert work not in jobs, f"{job.name} repeats {jobs[work].name}"
            jobs[work] = job
    return jobs


def test_the_jobs_do_what_the_steps_do_and_no_more(steps, checkout, jobs_by_work):
    theirs = set()
    for step in steps:
        theirs.update(work_of_step(step, checkout)[0])
    assert set(jobs_by_work) == theirs


def test_each_job_has_its_steps_variables_spark_and_sshd(steps, checkout, jobs_by_work):
    for step in steps:
        pieces, setup = work_of_step(step, checkout)
        for work in pieces:
            suite = jobs_by_work[work].suite
            assert setup.variables.items() <= suite.env.items(), step
            assert SPARK_ENV in suite.wrapper or not setup.spark, step
            assert [service.port for service in suite.services] == [22] * setup.sshd, step


def test_every_kind_of_step_is_there_and_only_the_stated_cells_are_left_out(steps, checkout):
    every = generated_steps(checkout)
    assert {step.kind for step in steps} == {step.kind for step in every}
    counts = Counter(why_left_out(step) for step in every)
    assert counts == {None: 268, "oneCCL": 24, "Python 3.7": 42}


def test_only_the_steps_of_tensorflow_1_need_a_profile(steps, checkout, jobs_by_work):
    for step in steps:
        for work in work_of_step(step, checkout)[0]:
            assert bool(jobs_by_work[work].suite.profiles) == (step.kind in ONLY_IN_TENSORFLOW_1)


def test_each_job_waits_for_the_steps_before_its_wait(steps, checkout, plan, jobs_by_work):
    stages = defaultdict(set)
    for step in steps:
        for work in work_of_step(step, checkout)[0]:
            stages[step.stage].add(jobs_by_work[work].name)
    assert sorted(stages) == [0, 1, 2]
    for stage, names in stages.items():
        earlier = set().union(*(stages[number] for number in range(stage)))
        for name in names:
            assert set().union(*(one.gates for one in plan.holds.before(name))) == earlier, name


@pytest.mark.parametrize("command", ["list", "pipeline"])
def test_the_command_line_takes_it(checkout, command):
    done = subprocess.run([HARNESS, command], cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr
