"""Every private or undocumented part of another library that the agent relies on.

Look here first when a new release of one of them breaks the agent. Each library has a section, with
the versions that are known to work. A use that can stand alone is a function here. The others are
listed, each with the module that has it.

tests/unit/test_private_apis.py fails if the agent uses a foreign name with a leading underscore
that this file does not mention. tests/integration/test_agent_versions.py runs the oldest and the
newest Python, pytest, xdist and pytest-cov.
"""

from __future__ import annotations

import importlib
import opcode
import sys
import traceback
from types import FrameType
from typing import Any, Callable

# CPython 3.8 to 3.15
#
# - `_socket` and `_thread`: tests do not patch them, and they are quick to import (several modules)
# - `_signal`, which Python has loaded at start-up, unlike `signal` (child/start)
# - `_frozen_importlib_external`, for the same reason (child/site)
# - `threading._make_invoke_excepthook`, and a multiprocessing worker's `_bootstrap`, `_target`,
#   `_args` and `_kwargs` (child/hooks)
# - `sys._getframe` (several modules) and `sys._current_frames` (rank/blocked_check)
# - a frame's `f_lasti`, as an offset into instructions of two bytes (rank/collectives), and as
#   the place of a call (verify/collectives)
# - the format of faulthandler's output (stacks)
# - the methods of `os.environ`'s class, and `logging.Logger.manager.loggerDict` (warm starts)
# - a subtest's `test_case`, the ids that unittest gives to fixtures, and the module of the tests
#   that its loader makes up (rank/unittest_run)


def has_let_exception_through(frame: FrameType, instruction: int) -> bool:
    """Say whether a finished frame passed on the exception that this instruction raised.

    A frame that caught the exception went on to end elsewhere. One that only cleaned up ended by
    raising it again.
    """
    if frame.f_lasti == instruction:
        return True
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    name = opcode.opname[operation]
    is_bare_raise = name == "RAISE_VARARGS" and argument == 0
    return is_bare_raise or name in ("RERAISE", "END_FINALLY")


def drop_own_frame(error: BaseException) -> None:
    """Call it before a bare `raise`, to leave the caller's frame out of the traceback."""
    rest = error.__traceback__ and error.__traceback__.tb_next
    error.__traceback__ = rest
    if sys.version_info < (3, 11):
        import ctypes

        # The thread has the traceback too, and `raise` takes that one. This steals references.
        parts = [ctypes.py_object(part) for part in (type(error), error, rest)]
        for part in parts:
            ctypes.pythonapi.Py_IncRef(part)
        ctypes.pythonapi.PyErr_SetExcInfo(*parts)


def is_expected_failure(case_or_method: object) -> bool:
    """Say whether it has `@unittest.expectedFailure`."""
    return bool(getattr(case_or_method, "__unittest_expecting_failure__", False))


def is_of_unittest(frame: FrameType) -> bool:
    return "__unittest" in frame.f_globals


def watch_held_errors(on_error: Callable[[Any, Any], None]) -> None:
    """Before Python 3.11, unittest holds a test's errors back until after its `tearDown`.

    `on_error` gets each at once, as the test and its `exc_info`, or None for a subtest that passed.
    """
    if sys.version_info < (3, 11):
        outcome = importlib.import_module("unittest.case")._Outcome
        plain_init = outcome.__init__

        class Errors(list):
            def append(self, entry: tuple[Any, Any]) -> None:
                super().append(entry)
                on_error(*entry)

        def init(self: Any, *arguments: object, **keywords: object) -> None:
            plain_init(self, *arguments, **keywords)
            self.errors = Errors()

        outcome.__init__ = init


def watch_fixtures(
    suite: Any, before_fixtures: Callable[[Any, Any], None], before_set_up: Callable[[Any], None]
) -> None:
    """Follow `unittest.TestSuite` from one test to the next.

    `before_fixtures` gets the next test and the result. `before_set_up` gets the result, once or
    twice, when all that belongs to the previous test has been torn down.
    """
    tear_down_class = suite._tearDownPreviousClass
    tear_down_module = suite._handleModuleTearDown
    set_up_class = suite._handleClassSetUp

    def tearing_down_class(self: Any, test: Any, result: Any) -> None:
        before_fixtures(test, result)
        tear_down_class(self, test, result)

    def tearing_down_module(self: Any, result: Any) -> None:
        tear_down_module(self, result)
        before_set_up(result)

    def setting_up_class(self: Any, test: Any, result: Any) -> None:
        before_set_up(result)
        set_up_class(self, test, result)

    suite._tearDownPreviousClass = tearing_down_class
    suite._handleModuleTearDown = tearing_down_module
    suite._handleClassSetUp = setting_up_class


# pytest 6.2 to 9.2
#
# - `_pytest.reports.CollectReport`, which is public from pytest 7 (rank/collection)
# - `_pytest.config.parse_warning_filter` (warm starts)
# - `known_args_namespace.file_or_dir`, which we extend (rank/plugin)
# - a session's `shouldfail`, `shouldstop` and `testsfailed` (rank/exit_status)
# - an item's `callspec` (rank/collection), and its `obj`, which we replace (rank/reporter)
# - a report's `wasxfail`, `context` and `longrepr.reprcrash` (rank/reporter, rank/failures)
# - a collection report's `call`, `CollectError` and `ConftestImportFailure` (rank/failures)
# - the texts "Quitting debugger" and "contains N failed subtests" (rank/reporter), "Skipped: " and
#   the lines marked "E" (rank/failures), and "Module already imported" (rank/runner)


def silence_failure_summaries(terminal_reporter: Any) -> None:
    terminal_reporter.summary_errors = _do_nothing
    terminal_reporter.summary_failures = _do_nothing
    terminal_reporter.short_test_summary = _do_nothing


def is_deselecting_by_keyword() -> bool:
    """In `pytest_deselected`, say whether the cause is -k."""
    callers = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "deselect_by_keyword" for frame, _ in callers)


# pytest-xdist 2.5 to 3.9, with execnet
#
# - the options `tx`, `dist`, `numprocesses` and `maxworkerrestart`, which we set (rank/plugin)
# - a worker's command, which ends with `-c CODE` (warm starts)


def set_worker_exit_timeout(seconds: float) -> None:
    """Set how long xdist waits for a worker to exit before it kills it."""
    importlib.import_module("xdist.workermanage").NodeManager.EXIT_TIMEOUT = seconds


def skip_waiting_for_pipes(gateway: Any) -> None:
    """At the end, have execnet wait only for a worker's process, and not for its pipes to close."""
    gateway.join = _do_nothing


def is_from_worker(report: object) -> bool:
    return hasattr(report, "node")


def is_lost_controller(error: BaseException) -> bool:
    """Say whether a worker got this error by reporting to a controller that is gone."""
    if not isinstance(error, OSError):
        return False
    callers = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "sendevent" for frame, _ in callers)


# pytest-cov 2.12 to 7.1, and coverage.py 6.5 and 7
#
# - the `options` and the `cov_controller` of pytest-cov's plugin (rank/coverage)
# - `coverage.results.should_fail_under` (combine)


def pytest_cov_plugin(config: Any) -> Any:
    """Return None unless the tests run with --cov."""
    return config.pluginmanager.get_plugin("_cov")


def is_measured(coverage: Any, file: str) -> bool:
    """Say whether a `coverage.Coverage` measures a file. If it will not tell, assume so."""
    try:
        return bool(coverage._should_trace(file, None).trace)
    except (AttributeError, TypeError):
        return True


def flush_coverage(coverage: Any) -> None:
    """Write out the lines that a `coverage.Coverage` has collected, and do nothing else."""
    coverage._collector.flush_data()


# mpi-pytest 2026.0
#
# - its plugin's module name, and the name `_nprocs` of its parameter (rank/collection)

# mpi4py 4.1
#
# - we wrap `MPI.Init` and `MPI.Init_thread` (probes, verify/collectives)
# - that `allreduce` and its like hold the GIL in their first call (node/questions)
# - `MPI._handleof`, since a communicator has no `handle` before 4.0 (verify/collectives)


def replace_method(kind: type, name: str, method: Callable[..., Any]) -> None:
    """Replace a method of an extension's type, which refuses `setattr`. It rests on CPython."""
    import ctypes
    import gc

    (dictionary,) = gc.get_referents(vars(kind))
    dictionary[name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


# NumPy, where the attribute exists. Without it, a warm process always draws a new seed.
#
# - `numpy.random.mtrand._rand._bit_generator._seed_seq`, which is None once seeded (warm starts)

# PyTorch, Horovod and TensorFlow, in the versions of the shipped matrix. If one of these parts
# changes, a fact or a world goes unreported, or a blocked rank waits out its grace.
#
# - the parameters `fn` and `i` of what `torch.multiprocessing.spawn` runs (child/hooks)
# - `_set_worker_signal_handlers`, which a DataLoader's worker calls (child/hooks)
# - `torch._C._cudnn.getRuntimeVersion` (probes)
# - `init_process_group` in `torch.distributed.distributed_c10d`, which we wrap (probes)
# - `HorovodBasics.init`, which we wrap, and the file `mpi_lib*` (probes)
# - the function names and local variables in PyTorch's `distributed_c10d.py`, in Horovod's
#   `mpi_ops.py` and in TensorFlow's `quick_execute` (rank/collectives)
# - the fields of the flight recorder's entries (flight_recorder)
# - the methods of `ProcessGroup`, with `_get_sequence_number_for_group`, and `_broadcast_coalesced`
#   (verify/collectives)
# - DDP's `Reducer.prepare_for_backward`, its callers' `self`, and `_register_comm_hook` and
#   `_register_builtin_comm_hook` (verify/collectives)
# - `torch._dynamo.trace_rules`, which was `skipfiles` (verify/collectives)


def flight_recorder_entries(with_stacks: bool) -> list[dict[str, Any]]:
    """NCCL has a recorder of its own. Older releases have only that, or none."""
    import pickle

    native = sys.modules["torch._C._distributed_c10d"]
    entries = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if dump := getattr(native, name, None):
            entries += pickle.loads(dump(includeStackTraces=with_stacks)).get("entries", [])
    return entries


def hide_from_dynamo(paths: list[str], rules: Any) -> None:
    """Have `torch.compile` run the code under these paths as it is, and never trace it."""
    rules.SKIP_DIRS += paths
    rules._recompile_re()


def process_groups(c10d: Any) -> dict[Any, tuple[str, list[int]]]:
    """Map each group that this process belongs to, to its name and its members' global ranks."""
    world = c10d._world
    names = dict(world.pg_names)
    ranks = dict(world.pg_group_ranks)
    return {group: (names[group], list(ranks[group])) for group in names if group in ranks}


def rendezvous_store(c10d: Any) -> object:
    store = c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


# petsc4py 3
#
# - `lib.ImportPETSc`, and the `_initialize` of the module that it loads (probes/frameworks)

# The record of training steps (verify/steps), with PyTorch 2.0 and 2.13, TensorFlow 2.15 and 2.16,
# Keras 2.15 to 3.8, and Horovod 0.28. If one of these parts changes, the check fails and says so.
#
# - PyTorch: `_disable_dynamo`, `_utils.is_compiling`, `_dynamo.eval_frame.OptimizedModule` with its
#   `_orig_mod`, `_C._functorch`, a tensor's `_version` and `_local_tensor`, DDP's `_comm_hooks`,
#   FSDP's `_fsdp_flattened`, `_ignored_params` and `_inter_node_pg`, and `_PipelineStageBase`
#   It also hides its operations with `utils._mode_utils.no_dispatch`, and follows DDP's
#   `_register_fused_optim`. Without an autograd node's `_raw_saved_target`, `_saved_target` and
#   `_saved_self`, the labels are unknown.
# - TensorFlow: a concrete function's `_call_flat` and `_captured_inputs`, a tensor's `_numpy`, a
#   distributed variable's `_primary`, and the modules of `tensorflow.python` that are imported
# - TensorFlow 1: a session's `_do_run`, `_make_callable_from_options` and `_FetchHandler`, a
#   variable's `_as_graph_element`, `auto_control_deps_utils`, and `tensorflow.python.keras`
# - Keras: a legacy optimizer's `_transform_gradients`, a variable's `_value` and `_variable`, and
#   `_flatten_layers`, `_trainable_weights` and `_trainable_variables`
# - Horovod: `_local_vars`, `_local_sources`, `_agg_helper` and `_compression`

# Open MPI 4 and 5, and MPICH and Intel MPI with their launcher Hydra
#
# - the ABI versions in their libraries' names, and their PMI and PMIx variables (node/worlds)
# - Hydra's `PMI_FD` (rank/keeper), and its proxy's file in /tmp (node/processes)


def _do_nothing(*_arguments: object, **_keywords: object) -> None:
    pass
