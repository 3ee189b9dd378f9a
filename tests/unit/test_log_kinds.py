"""Logs of a run that Ctrl-C stopped, of nccl-tests, and of errors inside another's message."""

import io
import textwrap

import pytest

from harness.diagnosis import diagnose_exception, diagnose_log

SYMBOL = "ImportError: /opt/ops.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"
STEPS = "step 1 loss 2.9\nstep 2 loss 2.8\n"


def diagnose(text):
    return diagnose_log(io.BytesIO(text.encode()))


def raised(error, prefix=""):
    text = f'Traceback (most recent call last):\n  File "fit.py", line 9, in f\n    g()\n{error}\n'
    return textwrap.indent(text, prefix)


INTERRUPTED = raised("KeyboardInterrupt")
SIGNAL_2 = "mpirun noticed that process rank 1 with PID 0 exited on signal 2 (Interrupt)."
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("^C" + INTERRUPTED, "KeyboardInterrupt"),
        (
            "W0312 09:14:07.120000 41 api.py:725] Received 2 death signal, shutting down workers\n"
            + raised("KeyboardInterrupt", "[rank1]: ")
            + raised("SignalException: Process 41 got signal: 2"),
            "Received 2 death signal",
        ),
        (
            raised("KeyboardInterrupt", "[1,1]<stderr>:") + SIGNAL_2,
            "KeyboardInterrupt",
        ),
        (
            SIGNAL_2,
            "signal 2",
        ),
        ("^C[mpiexec@a] Sending Ctrl-C to processes as requested\n", "Ctrl-C"),
        (
            "^C^Cmpirun: abort is already in progress...hit ctrl-c again to forcibly terminate\n",
            "ctrl-c",
        ),
        (
            "^Csrun: interrupt (one more within 1 sec to abort)\n"
            "^Csrun: sending Ctrl-C to StepId=7.0\n"
            "srun: error: wk01: tasks 0-3: Killed\n",
            "Ctrl-C",
        ),
        ("srun: error: wk01: task 2: Interrupt\n", "Interrupt"),
        ("Process 1 exit with status code 143.\nProcess name: 1\nExit code: 143\n", "143"),
        ("forrtl: error (69): process interrupted (SIGINT)\n", "SIGINT"),
        ("Detected KeyboardInterrupt, attempting graceful shutdown ...\n", "KeyboardInterrupt"),
        (
            "!!!!!!!! KeyboardInterrupt !!!!!!!!\n== 3 passed in 2.0s ==",
            "KeyboardInterrupt",
        ),
        (INTERRUPTED + HANDLING + raised("NameError: name 'exit' is not defined"), "Keyboard"),
        (
            INTERRUPTED + raised("RuntimeError: DataLoader worker (pid 7) exited unexpectedly"),
            "Keyboard",
        ),
        (
            INTERRUPTED + "terminate called without an active exception\nAborted (core dumped)",
            "Keyboard",
        ),
    ],
)
def test_ctrl_c_is_no_fault_of_a_rank(log, words):
    cause = diagnose(STEPS + log)
    assert (cause.category, cause.rank) == ("launcher", None)
    assert words in cause.error
    assert "Ctrl-C" in cause.advice


def test_what_made_someone_press_ctrl_c_is_the_cause():
    assert diagnose(raised("ValueError: bad") + INTERRUPTED).error == "ValueError: bad"
    later = raised("KeyboardInterrupt", "[rank0]: ") + raised("ValueError: bad", "[rank1]: ")
    assert (diagnose(later).error, diagnose(later).rank) == ("ValueError: bad", 1)
    asked_for_status = "srun: interrupt (one more within 1 sec to abort)\n" + STEPS
    assert diagnose(asked_for_status).category == "none"


def test_a_keyboard_interrupt_within_a_test_is_its_own():
    assert diagnose_exception("KeyboardInterrupt", "", "").category == "user-code"


ROW = "  4096  1024  float     sum  -1  262.1  16.00  28.00 {:>6}  258.9  16.20  28.35 {:>6}\n"
EXITS = "mpirun detected that one or more processes exited\n  Process name: [[7,1],3]\n"


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (ROW.format(384, 0) + "# Out of bounds values : 1 FAILED\n" + EXITS, "Out of bounds"),
        (
            "0: # Out of bounds values : 8 FAILED\nsrun: error: a: task 0: Exited with exit code 1",
            "8 FAILED",
        ),
        ("[1,0]<stdout>: Out of bounds values : 248 FAILED\n", "248 FAILED"),
        (
            "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 3.1 FAILED\n" + EXITS,
            "bandwidth",
        ),
        (ROW.format(384, 0) + EXITS, "384"),
        (ROW.format(0, "1.04858e+06"), "e+06"),
        (ROW.format(12, "N/A").replace(" sum", "none"), "12"),
    ],
)
def test_nccl_tests_found_wrong_results(log, words):
    cause = diagnose(log)
    assert (cause.category, cause.rank) == ("nccl", None)
    assert words in cause.error


def test_nccl_tests_found_nothing_wrong():
    rows = ROW.format(0, 0) + ROW.format("N/A", "N/A") + ROW.format("2e-07", "1e+00")
    ending = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 25.8 OK\n"
    assert diagnose(rows + ending).category == "none"


WRAPPERS = {
    "ray import": "RuntimeError: The actor with name A failed to import. Check it:\n\n{0}",
    "ray task": "RayTaskError(ImportError): ray::f() (pid=7, ip=192.0.2.1)\n"
    '  File "a.py", line 1, in f\n    g()\n{1}',
    "ray actor": "ActorDiedError: The actor died because of an error raised in its creation task, "
    'ray::A.__init__() (pid=7, ip=192.0.2.1)\n  File "a.py", line 1, in f\n    g()\n{1}',
    "ray system": "RaySystemError: System error: cannot load\ntraceback: {0}",
    "spark": "PythonException: \n  An exception was thrown from the Python worker. "
    "Please see the stack trace below.\n{0}",
    "py4j": "Py4JJavaError: An error occurred while calling z:PythonRDD.collectAndServe.\n"
    ": org.apache.spark.SparkException: Job aborted: PythonException: {0}",
    "submitit": "FailedJobError: Job (task=0) failed with trace:\n----------\n{0}",
    "test case": "RuntimeError: Process 1 exited with error code 10 and exception:\n{0}",
    "data loader": "ImportError: Caught ImportError in DataLoader worker process 0.\nOriginal {0}",
    "compiler": "BackendCompilerFailed: backend='inductor' raised:\n{1}",
    "pool": 'RemoteTraceback: \n"""\n{0}"""',
    "rpc": "RuntimeError: On WorkerInfo(id=1, name=b):\nImportError('see below')\n{0}",
    "in one line": "RuntimeError: The worker failed with {0}",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("error", "category"), [(SYMBOL, "abi"), ("KeyError: 'lr'", "user-code")])
def test_the_error_within_a_wrapper(wrapper, error, category):
    message = WRAPPERS[wrapper].format(raised(error), error)
    under_pytest = "____ test_a ____\n" + textwrap.indent(message, "E   ", bool)
    causes = [
        diagnose(raised(message) + raised("AssertionError: no worker came up")),
        diagnose(under_pytest),
        diagnose_exception(message, "", ""),
    ]
    assert [(cause.category, cause.error) for cause in causes] == [(category, error)] * 3


@pytest.mark.parametrize(
    ("error", "category"),
    [("OutOfMemoryError: CUDA out of memory.", "out-of-memory"), ("KeyError: 'lr'", "user-code")],
)
def test_ray_train_only_passes_on_its_workers_error(error, category):
    kind = error.partition(":")[0]
    task = f"ray.exceptions.RayTaskError({kind}): ray::f() (pid=7, ip=192.0.2.1)\n"
    log = (
        raised(f'{task}  File "a.py", line 1, in f\n    g()\n{error}')
        + "\nThe above exception was the direct cause of the following exception:\n\n"
        + raised("TrainingFailedError: The Ray Train run failed. Please inspect the previous")
    )
    assert (diagnose(log).category, diagnose(log).error) == (category, error)


def test_a_dead_actor_is_no_fault_of_the_driver():
    died = raised("ActorDiedError: The actor died unexpectedly before finishing this task.")
    assert diagnose(died).category == "crash"
    assert diagnose(died + raised(SYMBOL, "(Worker pid=7) ")).error == SYMBOL


@pytest.mark.parametrize("escape", ["\x1b", "", "^[", "#033", "\ufffd"])
def test_colour_codes_in_a_copied_log(escape):
    prefix = f"{escape}[2m{escape}[36m(Worker pid=7){escape}[0m "
    assert diagnose(raised("KeyError: 'lr'", prefix)).error == "KeyError: 'lr'"


@pytest.mark.parametrize("text", [r"'\x1b[31mred\x1b[0m' is coloured", "took [5m] and [0m 3s]"])
def test_what_only_resembles_a_colour_code_stays(text):
    assert diagnose(raised(f"ValueError: {text}")).error == f"ValueError: {text}"


def test_a_later_error_is_not_within_a_finished_message():
    log = raised("ValueError: These keys are missing:\nlr, beta") + raised("KeyError: 'later'")
    assert diagnose(log).error == "ValueError: These keys are missing: lr, beta"


def test_pytest_timeout_ended_the_process():
    banner = "++++++++ Timeout ++++++++\n"
    assert diagnose(f"{banner}~~~ Stack of MainThread (7) ~~~\n{banner}{EXITS}").category == "stall"
    assert "60.0s" in diagnose(f"{banner}{banner}E   Failed: Timeout >60.0s").error


def test_a_stall_names_its_tensor():
    warning = "One or more tensors were submitted to be reduced by subset of ranks.\n"
    cause = diagnose(f"{warning}Missing ranks:\n1: [allreduce.dense]\n")
    assert (cause.rank, "allreduce.dense" in cause.error) == (1, True)
