"""`extends`, and lists of ranks and launchers."""

import pytest
from support import fake_agent
from support.fake_backend import FakeMachine

from harness.agent import process_events, protocol
from harness.config.settings import Settings
from harness.config.toml_file import read_table
from harness.util.errors import ConfigError


@pytest.fixture
def suites(tmp_path):
    def read(text):
        file = tmp_path / "harness.toml"
        file.write_text(text)
        return read_table(file, Settings).suites

    return read


def test_a_suite_takes_each_key_from_its_nearest_ancestor(suites):
    found = suites("""
        [suites.child]
        extends = "parent"
        retries = 0
        env.B = "2"
        [suites.parent]
        extends = "root"
        timeout = 5
        [suites.root]
        paths = "t"
        timeout = 9
        retries = 2
        memory = "1KB"
        env.A = "1"
    """)
    assert list(found) == ["child", "parent", "root"]
    child = found["child"]
    assert (child.paths, child.timeout, child.retries) == (["t"], 5, 0)
    assert (child.memory, child.env) == (found["root"].memory, {"B": "2"})


@pytest.mark.parametrize(
    ("parent", "child", "expected"),
    [
        ("paths = 't'\nworkers = 2\npytest_args = '-x'", "command = 'c'", {"command"}),
        ("paths = 't'\nranks = 2\nisolation = 'job'", "command = 'c'", {"command", "ranks"}),
        ("command = 'c'\nvariants.v = ''\njunit = 'x'", "paths = 't'", {"paths"}),
        ("paths = 't'\nworkers = 2", "ranks = 2", {"paths", "ranks"}),
        ("paths = 't'\nranks = [2]\nlauncher = 'gloo'", "workers = 2", {"paths", "workers"}),
    ],
)
def test_a_suite_inherits_no_key_that_its_own_rule_out(suites, parent, child, expected):
    found = suites(f"[suites.a]\n{parent}\n[suites.b]\nextends = 'a'\n{child}")
    assert found["b"].model_fields_set == expected


@pytest.mark.parametrize(("name", "keys"), [("a", "launcher = 'gloo'"), ("a-base", "paths = 'u'")])
def test_a_template_has_no_jobs(suites, name, keys):
    found = suites(f"[suites.{name}]\n{keys}\n[suites.b]\nextends = '{name}'\npaths='t'\nranks=2")
    assert list(found) == ["b"]


def test_a_suite_that_nothing_extends_is_no_template(suites):
    assert list(suites("[suites.a-base]\npaths = 't'")) == ["a-base"]


def test_a_long_chain_is_read(suites):
    links = "".join(f"[suites.s{n}]\nextends = 's{n + 1}'\n" for n in range(2000))
    assert suites(f"{links}[suites.s2000]\npaths = 't'")["s0"].paths == ["t"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[suites.a]\nranks = 2", r":1: suites.a: give either `paths`"),
        ("[suites.a]\nextends = 'a'", r":2: suites.a.extends: this is a cycle: a extends a\."),
        (
            "[suites.c]\nextends = 'a'\n[suites.a]\nextends = 'b'\n[suites.b]\nextends = 'a'",
            r":6: suites.b.extends: this is a cycle: a extends b extends a\.",
        ),
        (
            "[suites.unit]\npaths = 't'\n[suites.b]\nextends = 'unti'",
            r":4: suites.b.extends: no suite 'unti'. Did you mean 'unit'\?",
        ),
        (
            "[suites.a]\nlauncher = 'gloo'\n[suites.b]\nextends = 'a'\npaths = 't'",
            r":3: suites.b: `launcher` needs `ranks`. It inherits `launcher` from a\.",
        ),
        ("[suites.a]\ntimeot = 1\n[suites.b]\nextends = 'a'", r":2: .* mean 'timeout'\?$"),
        ("[suites.a]\npaths = 't'\nranks = [2, 2]", r":3: suites.a.ranks: a value is in this list"),
        ("[suites.a]\npaths = 't'\nranks = [2, 0]", r":3: suites.a.ranks: [^,]* equal to 1\.$"),
        ("[suites.a]\npaths = 't'\nranks = 0", r":3: suites.a.ranks: [^,]* equal to 1\.$"),
        ("[suites.a]\npaths = 't'\nranks = [1, 2]\nnodes = 2", r":1: .* at least `nodes`"),
    ],
)
def test_a_mistake_is_refused_with_its_line(suites, text, message):
    with pytest.raises(ConfigError, match=message):
        suites(text)


def test_a_mistake_in_an_inherited_condition_has_the_template_s_line(project):
    project.add("suites", "common", needs="gpus")
    project.suite("", extends="common")
    assert "suites.common.needs: 'gpus' is no condition" in project.harness("list").stderr


def listed(project, *options):
    jobs = project.harness("list", "--json", *options).json["jobs"]
    return {f"{job['cell']}/{job['suite']}": job["ranks"] for job in jobs}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"mpi@np1": 1, "mpi@np3": 3, "gloo@np1": 1, "gloo@np3": 3}),
        (["--suite=script"], {"mpi@np1": 1, "mpi@np3": 3, "gloo@np1": 1, "gloo@np3": 3}),
        (["--suite=script@gloo"], {"gloo@np1": 1, "gloo@np3": 3}),
        (["--suite=*@np3"], {"mpi@np3": 3, "gloo@np3": 3}),
    ],
)
def test_lists_give_a_job_for_each_value(project, options, expected):
    project.script("", ranks=[1, 3], launcher=["mpi", "gloo"])
    assert listed(project, *options) == {f"cell/script@{name}": n for name, n in expected.items()}


def test_a_plain_name_selects_from_another_profile_and_fits_a_label(project):
    project.cell("cell", labels={"harness.suites": "script"})
    project.script("", ranks=[1, 3], profiles="nightly")
    assert len(listed(project, "--suite=script")) == 2


def test_a_listed_launcher_runs_only_in_the_cells_that_have_it(project):
    project.cell("cell", {"HOROVOD_BUILD_FLAGS": "HOROVOD_WITHOUT_GLOO=1"})
    project.cell("gloo", {"HOROVOD_BUILD_FLAGS": "", "MPI_KIND": "None"})
    project.cell("torch", {"PYTORCH_PACKAGE": "torch==2.1.0"})
    project.script("", ranks=2, launcher=["mpi", "gloo", "torchrun"])
    expected = {"cell/script@mpi", "gloo/script@gloo", "torch/script@mpi", "torch/script@torchrun"}
    assert listed(project).keys() == expected


def test_a_listed_launcher_that_no_cell_has_is_refused(project):
    project.cell("cell", {"MPI_KIND": "None"})
    project.script("", ranks=2, launcher=["mpi", "gloo"])
    outcome = project.harness("list")
    assert outcome.status == 2
    assert "script@mpi fits no cell" in outcome.stderr
    assert "take that out of `launcher`" in outcome.stderr


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ({"env.A": ["x"]}, ["s-x/script@np1", "s-x/script@np3"]),
        ({"ranks": [2, 4]}, ["s-2/script", "s-4/script"]),
    ],
)
def test_a_sweep_takes_the_whole_list_unless_ranks_are_an_axis(project, axis, expected):
    project.script("", ranks=[1, 3])
    project.add("sweeps", "s", base="cell", suites=["script"], axes=axis)
    assert list(listed(project, "--sweep=s")) == expected


def fail_on_three_ranks(call):
    if call.program != "supervisor":
        return fake_agent.play(call)
    ranks = range(call.spec.ranks)
    events = list(map(protocol.Launched, ranks))
    if len(ranks) == 3:
        states = [process_events.ProcessState(rank, "testing", []) for rank in ranks]
        events += [protocol.Exited(2, 7, False), process_events.Halted("crash", states, 0, "")]
    else:
        events += [protocol.Exited(rank, 0, False, clean=True) for rank in ranks]
    return [*events, protocol.Ended()]


@pytest.fixture
def with_a_list(project, monkeypatch):
    FakeMachine(fail_on_three_ranks).install(monkeypatch)
    project.script("", ranks=[1, 3])
    return project


def test_each_job_of_a_list_has_its_own_result_and_rerun(with_a_list):
    outcome = with_a_list.run("--suite=script")
    assert outcome.statuses == {"cell/script@np1": "passed", "cell/script@np3": "failed"}
    assert [suite.get("name") for suite in outcome.junit] == list(outcome.jobs)
    assert len({job["log"] for job in outcome.jobs.values()}) == 2
    rerun = outcome.jobs["cell/script@np3"]["rerun"]
    assert with_a_list.run("--failed").statuses == {"cell/script@np3": "failed"}
    assert with_a_list.run(*rerun[2:]).statuses == {"cell/script@np3": "failed"}


def test_ranks_on_the_command_line_replace_the_list(with_a_list):
    assert with_a_list.run("--ranks=3").statuses == {"cell/script@np3": "failed"}
    job = with_a_list.run("--ranks=2").job
    assert (job["suite"], job["ranks"]) == ("script@np2", 2)
    assert with_a_list.run(*job["rerun"][2:]).statuses == {"cell/script@np2": "passed"}


@pytest.mark.parametrize(("suite", "status"), [("script@np3", 0), ("script", 1)])
def test_a_known_failure_covers_the_jobs_that_it_names(with_a_list, suite, status):
    with_a_list.expect(suite=suite, message="code 7")
    outcome = with_a_list.run()
    assert (outcome.status, outcome.statuses["cell/script@np3"]) == (status, "known")
    assert "matches no suite" not in outcome.stderr


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("keys", [{}, {"suites": "script"}])
def test_each_job_of_a_list_owes_the_suite_s_metric(with_a_list, ranks, keys):
    with_a_list.add("metrics", "speed", min=1, **keys)
    assert with_a_list.run(f"--ranks={ranks}").verdicts["(metric speed)"] == "error"


@pytest.mark.parametrize("entry", ["Probe.fit()", "tests/test_a.py::fit()"])
def test_a_local_function_that_could_never_match_is_refused(suites, entry):
    with pytest.raises(ConfigError, match=r"without its class or file, as in 'fit\(\)'"):
        suites(f"[suites.a]\npaths = 't'\nlocal_weights = ['{entry}']")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("reference_cell = ''", "reference_cell: this should not be empty"),
        ("local_weights = ['']", r"local_weights\[1\]: this should not be empty"),
        ("ranks = []", "ranks: this should not be empty"),
        (f"ranks = {list(range(1, 200))}", r"ranks: this should have at most \d+ entries"),
    ],
)
def test_a_value_of_the_wrong_length_is_refused_in_our_words(suites, line, words):
    with pytest.raises(ConfigError, match=words):
        suites(f"[suites.a]\npaths = 't'\n{line}")
