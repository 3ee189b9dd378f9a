"""What a sweep's axes set, and which names count as used."""

import pytest
import yaml

from harness.config.project import load_project
from harness.plan.jobs import make_plan
from harness.plan.references import MAX_FILES
from harness.plan.request import Selection
from harness.sweep.ends import as_recorded, between, differences, values_of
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
    ("name", "files"),
    [
        ("env.ANYTHING", {}),
        ("env.workers", {}),
        ("HOROVOD_PACKAGE", {}),
        ("arg.HOROVOD_PACKAGE", {}),
        ("LEVEL", {}),
        ("arg.PYTHON_VERSION", {}),
        ("MPI_KIND", {}),
        ("HOROVOD_FUSION_THRESHOLD", {}),
        ("TF_NUM_INTRAOP_THREADS", {}),
        ("PYTHONHASHSEED", {}),
        ("arg.SIZE", {"install.sh": "echo ${SIZE:-1}"}),
        ("arg.SIZE", {"install.sh": 'for a in KIND SIZE; do echo "${!a}"; done'}),
        ("arg.SIZE", {"pins/deep/a.txt": "lib==${SIZE}"}),
        ("arg.SIZE", {"image/Dockerfile": "FROM x\nARG KIND \\\n  SIZE=1"}),
        ("arg.SIZE", {"image/build.sh": "echo $SIZE"}),
        ("size", {"install.sh": 'size="${size:-1}"'}),
        ("HOROVOD_PACKAGES", {"install.sh": "echo $HOROVOD_PACKAGES"}),
        ("SIZE", {"tests/deep/test_a.py": "os.environ['SIZE']"}),
        ("size", {"tests/test_a.py": 'os.getenv("size")'}),
        ("SIZE", {"conftest.py": 'os.getenv("SIZE")'}),
        ("SIZE", {"library/settings.py": 'os.getenv("SIZE")'}),
    ],
)
def test_a_name_that_is_used(plan, name, files):
    assert plan(f'axes."{name}" = ["1", "2"]', files).unused_axes() == []


@pytest.mark.parametrize(
    ("name", "files", "words"),
    [
        ("SIZE", {}, "write env.SIZE"),
        ("HOROVOD_PACKGE", {"tests/test_a.py": "'HOROVOD_PACKGE'"}, "mean 'HOROVOD_PACKAGE'?"),
        ("TF_NUM_INTEROP_THRAEDS", {}, "mean 'TF_NUM_INTEROP_THREADS'?"),
        ("NCCL_VERSION", {}, "mean 'NCCL_VERSION_OVERRIDE'?"),
        ("PYTHON", {}, "mean 'PYTHON_VERSION'?"),
        ("RANKS", {}, "mean 'ranks'?"),
        ("horovod", {"tests/test_a.py": "importorskip('horovod')"}, "mean 'HOROVOD_PACKAGE'?"),
        ("python", {"install.sh": "python=$(which python3); $python -V"}, "'PYTHON_VERSION'?"),
        ("workers", {"tests/test_a.py": "'workers'"}, "a suite's key"),
        ("timeout", {"install.sh": "echo $timeout"}, "a suite's key"),
        ("arg.LEVEL", {}, "write env.LEVEL"),
        ("arg.NCCL_DEBUG", {}, "write env.NCCL_DEBUG"),
        ("arg.SIZE", {"tests/test_a.py": "'SIZE'", "image/test_b.py": "'SIZE'"}, "build arg"),
        ("SIZE", {"install.sh": "# $SIZE\necho $SIZES $MY_SIZE"}, "nothing uses"),
        ("SIZE", {"tests/test_a.py": "SIZE = 1", "README.md": "$SIZE"}, "nothing uses"),
        ("SIZE", {"env/pyvenv.cfg": "", "env/lib/a.py": "'SIZE'"}, "nothing uses"),
    ],
)
def test_a_name_that_is_not(plan, name, files, words):
    (problem,) = plan(f'axes."{name}" = ["1", "2"]', files).unused_axes()
    assert f"harness.toml:5: sweeps.s.axes.{name}: " in problem
    assert words in problem


def test_a_wrapper_uses_a_name(plan):
    wrapper = """wrapper = ["sh", "-c", 'nice -n $SIZE "$@"', "sh"]"""
    assert plan('axes.SIZE = ["1"]', plain=wrapper).unused_axes() == []


def test_python_beside_a_dockerfile_at_the_top_is_the_builds_only_if_named(plan):
    files = {"compose.yml": COMPOSE.replace("context: image", "context: ."), "a.py": "'SIZE'"}
    axes = 'axes.arg.SIZE = ["1"]'
    assert plan(axes, {**files, "Dockerfile": "FROM x"}).unused_axes() != []
    assert plan(axes, {**files, "Dockerfile": "FROM x\nRUN python a.py"}).unused_axes() == []


def test_a_suite_outside_the_sweep_uses_nothing(plan):
    files = {"plain/test_a.py": "os.environ['SIZE']"}
    assert plan('axes.SIZE = ["1"]\nsuites = ["plain"]', files).unused_axes() == []
    assert plan('axes.SIZE = ["1"]\nsuites = ["ranked"]', files).unused_axes() != []


@pytest.mark.parametrize("written", ["env.SIZE", "LEVEL", "NCCL_DEBUG"])
def test_a_variable_is_unused_when_every_suite_overrides_it(plan, written):
    axes, env = f'axes.{written} = ["1"]', f'env.{written.removeprefix("env.")} = "2"'
    assert plan(axes, ranked=env).unused_axes() == []
    (problem,) = plan(axes, ranked=env, plain=env).unused_axes()
    assert "its own `env`" in problem


def test_each_name_among_values_that_move_together_is_checked(plan):
    axes = 'axes.pair = [\n{LEVEL = "1"},\n{LEVEL = "2", LEVLE = "2"},\n]'
    (problem,) = plan(axes).unused_axes()
    assert "harness.toml:7: sweeps.s.axes.pair.LEVLE: " in problem


def test_an_axis_of_labels_alone_is_unused(plan):
    (problem,) = plan('axes.kind = [{name = "a"}, {name = "b"}]').unused_axes()
    assert "sets nothing" in problem


def test_the_search_is_bounded_and_starts_with_the_tests(plan):
    files = {f"a/{number}.py": "" for number in range(MAX_FILES)}
    files |= {"tests/test_a.py": "'NEAR'", "z/last.py": "'FAR'"}
    (problem,) = plan('axes.NEAR = ["1"]\naxes.FAR = ["1"]', files).unused_axes()
    assert "write env.FAR" in problem
