"""Pins, worlds and GPUs start as open, and only evidence meets them."""

from pathlib import Path

import pytest

from harness.agent import protocol
from harness.agent.probes.native import MISSING, NOT_LOADED
from harness.config.cell import Cell, Location
from harness.pins.loaded import gpu_library_files, wanted_libraries
from harness.results import model, outcomes
from harness.verdicts.job.environment import Environment

PASSED = outcomes.Test("test_a", "passed")
NCCL = {"NCCL_VERSION_OVERRIDE": "2.20.3-1+cuda12.3"}
PYTHON = {"python": "3.11.7"}


def cell_of(args=None, **keys):
    return Cell("cell", Location(Path(), 0), args or {}, **keys)


def report(facts=None, packages=None, modules=None, local=None, final=True):
    return protocol.Probed(0, final, facts or {}, modules or {}, packages or {}, local or {})


def looked_for(name, version):
    return {name: version, f"{name}.from": f"/lib {NOT_LOADED}"}


def ended(args, *reports, **keys):
    environment = Environment(cell_of(args), **keys)
    for event in reports:
        environment.feed(event)
    environment.close([""])
    return environment


def error_of(environment):
    """Return the message of the `(environment)` error, which has to agree with the checks."""
    _, *errors = environment.judge([PASSED])
    assert bool(errors) == any(met is not True for _, _, met in environment.checks())
    return errors[0].message if errors else ""


# Each is a build arg, its value, a report that meets it, and one that does not.
PINS = [
    ("PYTHON_VERSION", "3.11", report(PYTHON), report({"python": "3.1.1"})),
    ("PYTHON_VERSION", "3", report(PYTHON), report({"python": "2.7.18"})),
    ("CUDA_DOCKER_VERSION", "12.3.2-devel", report({"cuda": "12.3"}), report({"cuda": "12.2"})),
    ("CUDNN_VERSION", "8.9.6.50-1", report({"cudnn": "8.9.6"}), report({"cudnn": "8.9.7"})),
    ("NCCL_VERSION_OVERRIDE", "2.20.3-1", report({"nccl": "2.20.3"}), report({"nccl": MISSING})),
    ("MPI_KIND", "OpenMPI", report({"mpi": "Open MPI v4.1"}), report({"mpi": "MPICH 4.1"})),
    ("MPI_KIND", "MPICH", report(looked_for("mpi", "MPICH 4.1")), report({"mpi": MISSING})),
    ("A_PACKAGE", "a==1.0", report({}, {"A": "1.0+cpu"}), report({}, {"a": "1.1"})),
    ("A_PACKAGE", "a==1.0", report({}, {"a": "1"}), report({}, {"b": "1.0"})),
    ("A_PACKAGE", "a==1.0", report({}, {"a": "1.0"}), report({}, {"a": "None"})),
    ("A_PACKAGE", "a==1", report({}, {"a": "1"}, {"a": "1.0.0a0"}), report({}, {}, {"a": "2"})),
    ("A_PACKAGE", "a>=2", report({}, {"a": "2"}, {"a": "2.0a0"}), report({}, {}, {"a": "1"})),
    ("EXTRA_REQUIREMENTS", "a==1 b<2", report({}, {"a": "1", "b": "1"}), report({}, {"a": "1"})),
]


@pytest.mark.parametrize("is_built", [True, False])
@pytest.mark.parametrize(("arg", "value", "right", "wrong"), PINS)
def test_a_pin_is_open_until_it_is_met_or_broken(arg, value, right, wrong, is_built):
    for reports, met in [([], None), ([report()], None), ([right], True), ([wrong], False)]:
        environment = ended({arg: value}, *reports, is_built=is_built)
        assert environment.checks() == [("pin", arg, met)]
        assert ("no process reported" in error_of(environment)) == (met is None)


def test_one_wrong_process_breaks_a_pin_for_good():
    wrong = report({"nccl": "2.19.3", "nccl.from": "linked into Horovod"})
    environment = ended(NCCL, wrong, report({"nccl": "2.20.3"}))
    message = "NCCL 2.20.3 is pinned, but the tests had 2.19.3 from linked into Horovod"
    assert error_of(environment) == message
    assert environment.differences == {message: "NCCL_VERSION_OVERRIDE"}
    assert environment.judge([])[0].cause.deterministic


def test_a_job_that_has_not_ended_is_not_red_for_what_is_open():
    environment = Environment(cell_of(NCCL))
    assert environment.checks() == [("pin", "NCCL_VERSION_OVERRIDE", None)]
    assert environment.judge([PASSED]) == [PASSED]


def test_an_open_pin_is_an_error_beside_a_failure_that_may_be_excused():
    _, error = ended(NCCL).judge([outcomes.Test("test_a", "failed")])
    assert (error.id, error.cause.deterministic) == ("(environment)", False)


@pytest.mark.parametrize("other", [{"nccl": MISSING}, looked_for("nccl", "2.1.0")])
@pytest.mark.parametrize("step", [1, -1])
def test_a_library_that_a_test_loaded_outranks_one_that_was_looked_for(other, step):
    environment = ended(NCCL, *[report({"nccl": "2.20.3"}), report(other)][::step])
    assert error_of(environment) == ""
    assert environment.loaded.facts["nccl"] == "2.20.3"
    assert not environment.needs_probe("")


def test_a_missing_library_is_searched_for_once_more():
    environment = ended(NCCL, report({"nccl": MISSING}))
    assert environment.needs_probe("")
    environment.feed(report(looked_for("nccl", "2.20.3")))
    environment.feed(report({"nccl": MISSING}))
    assert error_of(environment) == ""


def test_a_node_is_probed_if_its_last_report_or_a_pin_is_lacking():
    assert ended({}, report(PYTHON, final=False)).needs_probe("")
    assert ended(NCCL, report(PYTHON)).needs_probe("")
    assert not ended({}, report(PYTHON)).needs_probe("")


def test_each_node_has_to_show_each_pin():
    environment = Environment(cell_of(NCCL))
    environment.feed(report({"nccl": "2.20.3"}), "n1")
    environment.close(["n1", "n2"])
    assert error_of(environment).endswith("no process reported what it had, on n2")
    environment.feed(report({"nccl": "2.19.3"}), "n2")
    assert error_of(environment).endswith("the tests had 2.19.3, on n2")


@pytest.mark.parametrize(
    "args",
    [{"A_PACKAGE": "git+file:///a@v1"}, {"A_PACKAGE": "a @ file:///a"}, {"CUDNN_VERSION": "new"}],
)
def test_only_a_build_vouches_for_a_pin_without_a_version(args):
    assert error_of(ended(args, report(PYTHON))) == ""
    assert "not one name and version" in error_of(ended(args, report(PYTHON), is_built=False))
    assert error_of(ended(args, is_built=False))


def test_a_pin_that_is_replaced_or_is_for_another_python_is_not_compared():
    had = report(PYTHON, {"a": "2"})
    assert ended({"EXTRA_REQUIREMENTS": "a==1"}, had, replaced=["A"]).checks() == []
    later = report(modules={"a": "2"})
    assert not error_of(ended({"A_PACKAGE": "a==1; python_version < '3.9'"}, had, later))
    assert error_of(ended({"A_PACKAGE": "a==1; python_version > '3.9'"}, had))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "did not install the pin"),
        ({"has_requirements": True}, "`requirements`"),
        ({"is_built": False}, "--runtime host"),
    ],
)
def test_the_advice_fits_where_the_pin_came_from(keys, words):
    (error,) = ended(NCCL, report({"nccl": MISSING}), **keys).judge([])
    assert words in error.cause.advice


def test_each_problem_needs_its_own_expect():
    (error,) = ended({**NCCL, "PYTHON_VERSION": "3.8"}, report(PYTHON)).judge([])
    assert [run.message.split()[0] for run in error.runs] == ["Python", "NCCL"]


def test_the_reports_call_loaded_only_what_was():
    args = {**NCCL, "CUDNN_VERSION": "8.9", "A_PACKAGE": "a==1", "EXTRA_REQUIREMENTS": "b==1 c==1"}
    had = report(looked_for("cudnn", "8.9.6"), {"a": "1", "b": "1"})
    assert ended(args).versions() == ()
    assert ended(args, had).versions() == (
        model.Version("a", "a==1", "1", False),
        model.Version("b", "b==1", "1", False),
        model.Version("c", "c==1", "not installed", True),
        model.Version("cudnn", "8.9", f"8.9.6 {NOT_LOADED}", False),
        model.Version("nccl", "2.20.3-1+cuda12.3", "unknown", False),
    )


def test_each_pinned_library_has_a_file_to_look_for():
    args = {**NCCL, "CUDA_DOCKER_VERSION": "11.8.0", "CUDNN_VERSION": "8.6", "MPI_KIND": "MPICH"}
    files = {"cuda": "libcudart.so.11.0", "cudnn": "libcudnn.so.8", "nccl": "libnccl.so.2"}
    assert gpu_library_files(cell_of(args, gpu=True)) == files
    assert gpu_library_files(cell_of(args)) is None
    assert wanted_libraries(cell_of(args)) == {**files, "mpi": "mpirun"}


@pytest.mark.parametrize(
    ("facts", "verdicts"),
    [
        ({"gpus": "H100"}, ["passed"]),
        ({"gpus": "none"}, ["failed", "error"]),
        (PYTHON, ["passed", "error"]),
    ],
)
def test_a_gpu_cell_has_to_show_a_gpu(facts, verdicts):
    environment = Environment(cell_of(gpu=True))
    environment.feed(report(facts))
    environment.close([""])
    assert [test.verdict for test in environment.judge([PASSED])] == verdicts


@pytest.mark.parametrize(("local", "errors"), [({}, 1), ({"mine": "mine/__init__.py"}, 0)])
def test_a_stale_copy_is_red_unless_the_project_was_imported(local, errors):
    environment = ended({}, protocol.Stale({"mine": "mine/a.py"}), report(local=local))
    assert len(environment.judge([])) == errors


LAUNCHED = [protocol.Launched(0), protocol.Launched(1)]
FINISHED = protocol.Finished(0, "test_a", "passed", "", 0, [], False, [])


def worlds(library, size, processes=(0, 1)):
    return [protocol.World(process_index, library, size) for process_index in processes]


def after(launcher, *attempts):
    environment = Environment(cell_of(), ranks=2, launcher=launcher)
    for number, events in enumerate(attempts, 1):
        environment.begin_attempt(number, 2)
        for event in events:
            environment.feed(event)
    environment.close([""])
    return environment


@pytest.mark.parametrize(
    ("launcher", "attempts", "met"),
    [
        ("mpi", [worlds("MPI", 2)], [True]),
        ("mpi", [worlds("MPI", 1)], [False]),
        ("mpi", [worlds("MPI", 3)], [False]),
        ("mpi", [worlds("MPI", 2), worlds("MPI", 1)], [True, False]),
        ("mpi", [worlds("MPI", 1) + worlds("Horovod", 2)], [False]),
        ("gloo", [worlds("MPI", 1) + worlds("Horovod", 2)], [True]),
        ("gloo", [worlds("MPI", 2) + worlds("Horovod", 1)], [False]),
        ("gloo", [worlds("MPI", 1) + worlds("Horovod", 2, [0])], [False]),
        ("torchrun", [worlds("MPI", 1), worlds("torch.distributed", 2)], [False, True]),
        ("mpi", [[*LAUNCHED, FINISHED]], [True]),
        ("mpi", [LAUNCHED, [FINISHED]], [True, None]),
        ("mpi", [[protocol.Launched(0), protocol.Exited(0, 0, False, clean=True)]], [None]),
        # Nothing rests on an attempt that was lost before its first test.
        ("mpi", [LAUNCHED[:1], LAUNCHED], [True]),
    ],
)
def test_each_attempt_proves_its_own_world(launcher, attempts, met):
    environment = after(launcher, *attempts)
    assert [check[2] for check in environment.checks()] == met
    assert bool(error_of(environment)) == (set(met) != {True})
    assert environment.judge([PASSED])[0].verdict == ("failed" if False in met else "passed")


def test_a_wrong_world_names_the_library_that_was_loaded():
    environment = after("mpi", LAUNCHED, worlds("MPI", 1))
    assert environment.checks() == [("world", "attempt 1", True), ("world", "attempt 2", False)]
    environment.feed(report(looked_for("mpi", "Open MPI v4")))
    assert "but MPI put ranks 0, 1" in error_of(environment)
    environment.feed(report({"mpi": "MPICH 4.1", "mpi.from": "/lib"}))
    assert error_of(environment) == (
        "2 ranks were launched, but MPICH 4.1 put ranks 0, 1 in a world of 1"
    )


def test_an_attempt_that_starts_again_or_has_no_ranks_leaves_no_world():
    environment = after("mpi", worlds("MPI", 1))
    environment.begin_attempt(1, None)
    environment.feed(protocol.World(0, "MPI", 1))
    assert environment.checks() == []
