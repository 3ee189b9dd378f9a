"""What a sweep's axes set, and which names count as used."""

import pytest
import yaml

from harness.config.project import load_project
from harness.history.environment import as_recorded
from harness.plan.pairing import make_plan
from harness.plan.request import Selection
from harness.sweep.ends import between, differences, values_of
from harness.sweep.preview import compose_block
from harness.util.errors import ConfigError

COMPOSE = """
services:
  cell:
    build:
      context: image
      args: {HOROVOD_PACKAGE: horovod==0.28.1, NCCL_VERSION_OVERRIDE: "2.19"}
  other:
    image: other
    environment: {TF_NUM_INTEROP_THREADS: "1", LEVEL: "1"}
"""
CONFIG = """\
compose = "compose.yml"
venv = {{ install = "install.sh", inputs = ["pins", "*.toml"] }}
[sweeps.s]
base = "cell"
{axes}
[suites.ranked]
paths = ["tests"]
{ranked}
[suites.plain]
paths = ["plain"]
{plain}
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(axes, files=None, ranked="ranks = 2", plain="", **selection):
        config = CONFIG.format(axes=axes, ranked=ranked, plain=plain)
        texts = {"harness.toml": config, "compose.yml": COMPOSE, "image/Dockerfile": "FROM x"}
        for name, text in {**texts, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        project = load_project(tmp_path / "harness.toml", {})
        return make_plan(project, Selection(sweep="s", **selection))

    return make


@pytest.mark.parametrize(
    "axes",
    ["axes.ranks = [1, 4]", 'axes.ranks = ["1", "04"]', 'axes.n = [{ranks = 1}, {ranks = "4"}]'],
)
def test_ranks_reach_the_suites_that_have_ranks_and_not_the_build(plan, axes):
    made = plan(axes)
    ranks = {job.name: job.suite.ranks for job in made.jobs}
    assert ranks == {"s-1/ranked": 1, "s-1/plain": None, "s-4/ranked": 4, "s-4/plain": None}
    assert not any("ranks" in {**cell.args, **cell.environment} for cell in made.cells)
    assert made.unused_axes() == []


def test_ranks_with_a_kind_are_a_variable_or_a_build_arg(plan):
    made = plan('axes.env.ranks = ["5"]\naxes.n = [{arg.ranks = "6"}]')
    (cell,) = made.cells
    assert (cell.environment["ranks"], cell.args["ranks"]) == ("5", "6")
    assert made.jobs[0].suite.ranks == 2


@pytest.mark.parametrize("value", ["0", "-1", "1025", "1.5", "true", '"many"', '""', "[2]"])
@pytest.mark.parametrize("axes", ["axes.ranks = [1, X]", "axes.n = [{ranks = X}]"])
def test_bad_ranks_are_refused_with_their_line(plan, axes, value):
    with pytest.raises(ConfigError, match=r"harness.toml:6: .*ranks: .* from 1 to 1024"):
        plan('axes.LEVEL = ["1"]\n' + axes.replace("X", value))


def test_one_number_of_ranks_spelt_two_ways_is_refused(plan):
    with pytest.raises(ConfigError, match="twice"):
        plan('axes.ranks = [4, "4"]')


def test_the_ranks_option_is_refused_only_with_the_axis(plan):
    assert plan('axes.LEVEL = ["1"]', ranks=3).jobs[0].suite.ranks == 3
    with pytest.raises(ConfigError, match="Leave out --ranks"):
        plan("axes.ranks = [1, 4]", ranks=3)


def test_ranks_need_a_suite_with_ranks_in_the_sweep_and_not_in_the_selection(plan):
    assert plan("axes.ranks = [1, 4]", suites=("plain",)).unused_axes() == []
    (problem,) = plan('axes.ranks = [1, 4]\nsuites = ["plain"]').unused_axes()
    assert "none of the sweep's suites has `ranks`" in problem


def test_compose_gives_the_ranks_in_a_comment(plan):
    made = plan("axes.ranks = [4]")
    block = compose_block(made.cells[0], made.project.matrix.cells[0])
    assert yaml.safe_load(block) == {"s-4": {"extends": "cell"}}
    assert "--ranks 4" in block


def test_ranks_are_a_difference_apart_from_a_variable_of_that_name(plan):
    good, bad = plan('axes.n = [{ranks = 1, env.ranks = "a"}, {ranks = 4, env.ranks = "b"}]').cells
    names = differences(good, bad)
    assert [values_of(name, good, bad) for name in names] == [["a", "b"], ["1", "4"]]
    trials = [between(good, bad, [name], "trial") for name in names]
    assert [(cell.environment["ranks"], cell.ranks) for cell in trials] == [("b", 1), ("a", 4)]


@pytest.mark.parametrize(
    ("setting", "ranks"), [({}, 4), ({"ranks": "3"}, 3), ({"pin ranks": "4"}, None)]
)
def test_an_earlier_night_has_the_ranks_that_it_ran_on(plan, setting, ranks):
    assert as_recorded(plan("axes.ranks = [4]").cells[0], setting).ranks == ranks


@pytest.mark.parametrize(
    ("written", "is_arg", "is_variable"),
    [
        ("env.ANYTHING", False, True),
        ("env.workers", False, True),
        ("LEVEL", False, True),
        ("HOROVOD_PACKAGE", True, False),
        ("arg.HOROVOD_PACKAGE", True, False),
        ("arg.PYTHON_VERSION", True, False),
        ("arg.SIZE", True, False),
        ("MPI_KIND", True, True),
    ],
)
def test_a_known_name_or_one_with_a_kind_reaches_the_cells(plan, written, is_arg, is_variable):
    made = plan(f'axes.{written} = ["a", "b"]')
    assert made.unused_axes() == []
    name = written.rpartition(".")[2]
    args = [cell.args.get(name) for cell in made.cells]
    variables = [cell.environment.get(name) for cell in made.cells]
    assert args == (["a", "b"] if is_arg else [None, None])
    assert variables == (["a", "b"] if is_variable else [None, None])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SIZE", "write env.SIZE"),
        ("SIZE", "write arg.SIZE"),
        ("HOROVOD_FUSION_THRESHOLD", "write env.HOROVOD_FUSION_THRESHOLD"),
        ("HOROVOD_PACKGE", "mean 'HOROVOD_PACKAGE'?"),
        ("TF_NUM_INTEROP_THRAEDS", "mean 'TF_NUM_INTEROP_THREADS'?"),
        ("NCCL_VERSION", "mean 'NCCL_VERSION_OVERRIDE'?"),
        ("PYTHON", "mean 'PYTHON_VERSION'?"),
        ("RANKS", "mean 'ranks'?"),
        ("horovod", "mean 'HOROVOD_PACKAGE'?"),
        ("python", "mean 'PYTHON_VERSION'?"),
        ("workers", "a suite's key"),
        ("timeout", "a suite's key"),
        ("arg.LEVEL", "write env.LEVEL"),
        ("env.HOROVOD_PACKAGE", "Write arg.HOROVOD_PACKAGE"),
        ("arg.HOROVOD_PACKGE", "mean 'HOROVOD_PACKAGE'?"),
        ("arg.NCCL_VERSION", "add it to the `args` of cell"),
    ],
)
def test_an_unknown_name_is_refused_with_its_fix(plan, name, words):
    (problem,) = plan(f'axes."{name}" = ["1", "2"]').unused_axes()
    assert f"harness.toml:5: sweeps.s.axes.{name}: " in problem
    assert words in problem


def test_a_name_that_only_a_script_or_a_test_has_is_unknown(plan):
    files = {"install.sh": "echo $SIZE", "tests/test_a.py": "os.environ['SIZE']"}
    (problem,) = plan('axes.SIZE = ["1", "2"]', files).unused_axes()
    assert "write env.SIZE" in problem


def test_a_build_arg_that_resembles_another_is_taken_once_a_cell_has_it(plan):
    files = {"compose.yml": COMPOSE.replace("args: {", 'args: {NCCL_VERSION: "1", ')}
    assert plan('axes.arg.NCCL_VERSION = ["1", "2"]', files).unused_axes() == []


def test_a_new_build_arg_needs_something_that_is_built(plan):
    config = """
        compose = "compose.yml"
        suites.plain.paths = ["plain"]
        sweeps.s = { base = "other", axes.arg.SIZE = ["1", "2"] }
    """
    (problem,) = plan("", {"harness.toml": config}).unused_axes()
    assert "other has no `build`" in problem


@pytest.mark.parametrize("written", ["env.SIZE", "LEVEL"])
def test_a_variable_is_unused_when_every_suite_overrides_it(plan, written):
    axes = f'axes.{written} = ["1"]'
    env = f'env.{written.removeprefix("env.")} = "2"'
    assert plan(axes, ranked=env).unused_axes() == []
    (problem,) = plan(axes, ranked=env, plain=env).unused_axes()
    assert "its own `env`" in problem


@pytest.mark.parametrize("plain", ['needs = ["gpu"]', 'profiles = ["nightly"]'])
def test_a_suite_that_would_not_run_does_not_use_a_variable(plan, plain):
    (problem,) = plan('axes.LEVEL = ["1"]', ranked='env.LEVEL = "2"', plain=plain).unused_axes()
    assert "its own `env`" in problem


@pytest.mark.parametrize("setting", ["env.LEVEL", "arg.HOROVOD_PACKAGE"])
def test_two_axes_may_not_set_one_name_under_two_spellings(plan, setting):
    name = setting.partition(".")[2]
    made = plan(f'axes.{name} = ["1", "2"]\naxes.b = [{{name = "p", {setting} = "2"}}]')
    (problem,) = made.unused_axes()
    assert f"the axes {name} and b both set {setting}" in problem


def test_each_name_among_values_that_move_together_is_checked(plan):
    axes = 'axes.pair = [\n{LEVEL = "1"},\n{LEVEL = "2", LEVLE = "2"},\n]'
    (problem,) = plan(axes).unused_axes()
    assert "harness.toml:7: sweeps.s.axes.pair.LEVLE: " in problem


def test_an_axis_of_labels_alone_is_unused(plan):
    (problem,) = plan('axes.kind = [{name = "a"}, {name = "b"}]').unused_axes()
    assert "sets nothing" in problem
