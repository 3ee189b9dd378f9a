"""Each signature fits what it is for, and leaves ordinary errors alone."""

import errno
import io
import os
import re
import sysconfig
from difflib import SequenceMatcher
from pathlib import Path

import pytest
from support.raised_messages import claimed, messages_in

from harness.diagnosis import diagnose_exception, diagnose_log, with_fitting_advice
from harness.diagnosis.signatures import by_name, known_texts, match
from harness.results import outcomes

# An example goes when its signature goes, so the names are kept here too. A test that fails with
# one that is marked "!" is not retried.
NAMES = {
    "abi": ("horovod-part-missing! linking! built-for-another-version! loading op-missing"),
    "build": (
        "failed-build no-pytest! disk-full no-buildx registry-unreachable index-unreachable "
        "no-such-pin! no-solution! no-such-apt-version! build-tool compiler"
    ),
    "crash": (
        "peer-lost kernel-fault native-check native-assertion illegal-instruction abort "
        "signal signal-status mpi-call open-mpi-exit open-mpi-signal failed-exit ray-worker-died"
    ),
    "cuda-driver": (
        "nccl-on-cuda cuda-not-loaded container-gpu! cuda-version! cuda-library! gpu-unusable "
        "cuda-failed cuda-call"
    ),
    "cudnn": (
        "cudnn-version! cudnn-not-loaded! cudnn-handle cudnn-library! cudnn-failed cudnn-call"
    ),
    "keras-api": (
        "optimizer-family! legacy-optimizer-method! optimizer-not-built! keras-3! "
        "gradients-not-averaged! "
        "keras-backend! keras-name-missing! keras-argument keras-attribute keras-caller"
    ),
    "launcher": (
        "node-lost not-scheduled pod-pending rendezvous daemon-lost interrupted stopped "
        "not-under-torchrun! port-in-use slots! root! host-unreachable peer-unreachable "
        "open-mpi-start open-mpi-tcp launcher-start launcher-missing! two-mpis! fabric "
        "mpi-init mpi-runtime scheduler-error raised-by-launcher"
    ),
    "nccl": (
        "nccl-peer-lost nccl-shared-memory nccl-shared-gpu! nccl-library! nccl-link "
        "nccl-warning nccl-failed nccl-tests-wrong nccl-tests-wrong-row nccl-tests-slow"
    ),
    "none": ("noise tests-passed built"),
    "out-of-memory": (
        "oom-kill shared-memory op-out-of-memory allocation nccl-allocation gpu-allocation "
        "cuda-allocation killed-by-hydra killed"
    ),
    "stall": (
        "time-limit horovod-stall collective-timeout test-timeout horovod-shut-down "
        "mismatched-collective duplicate-tensor-name timeout-banner"
    ),
    "user-code": (
        "debugger-quit gpu-mapped-twice! disk-full-in-python command-line command-missing "
        "tests-failed complaint ray-run-failed"
    ),
}
each_signature = pytest.mark.parametrize("signature", by_name().values(), ids=by_name())


def signature_of(example):
    frame, _, line = example.rpartition("\n")
    return match(line, frame)


def test_the_signatures_and_their_categories():
    listed = set()
    for category, names in NAMES.items():
        for name in names.split():
            listed.add((name.removesuffix("!"), name.endswith("!"), category))
    assert {(s.name, s.deterministic, s.category) for _, s in known_texts()} == listed


@each_signature
def test_the_example_fits_and_the_near_miss_does_not(signature):
    assert signature_of(signature.example) is signature
    assert signature_of(signature.near_miss) is not signature
    shared = SequenceMatcher(None, signature.example, signature.near_miss).find_longest_match()
    assert shared.size >= 5


@each_signature
def test_the_example_is_noticed_deep_in_a_log(signature):
    log = "step 7 loss 0.25\n" * 2100 + signature.example
    is_no_failure = signature.role in ("hint", "harmless", "success")
    category = diagnose_log(io.BytesIO(log.encode())).category
    assert category == ("none" if is_no_failure else signature.category)


def test_no_text_is_hidden_by_an_earlier_signature():
    plain = [(text, s) for text, s in known_texts() if not (s.pattern or s.unless or s.context)]
    assert [text for text, signature in plain if match(text) is not signature] == []


def test_only_a_narrow_signature_stops_a_retry():
    """It has a pattern, or each text names its library, or is a code or a long phrase."""
    names_its_source = re.compile(
        r"(?i)cuda|cudnn|nccl|gpu|nvidia|ptx|libdevice|keras|horovod|numpy|tensorflow|pytest|xdist"
        r"|^E: |^ERROR: |[a-z]_[a-z]|\.h5|.{22}"
    )
    texts = [text for text, s in known_texts() if s.deterministic and not s.pattern]
    assert [text for text in texts if not names_its_source.search(text)] == []


def test_the_standard_library_s_errors_are_the_program_s_own():
    messages = messages_in(Path(sysconfig.get_path("stdlib")))
    errors = [OSError(number, os.strerror(number)) for number in errno.errorcode]
    messages |= {f"{type(error).__name__}: {error}" for error in errors}
    assert len(messages) > 2000
    wrong = claimed(messages)
    assert {cause.category for cause in wrong.values()} == {"out-of-memory"}
    assert [text for text in wrong if not re.match("MemoryError|.*allocate memory", text)] == []


@pytest.mark.parametrize(
    "message",
    [
        "RuntimeError: The index has not been built",
        "RuntimeError: The model has not been compiled yet",
        "TimeoutError: Timed out waiting for the queue to drain",
        "BrokenPipeError: [Errno 32] Broken pipe",
        "RuntimeError: Failed to build the graph",
        "AssertionError: assert 'CUDA out of memory' in ''",
        "AssertionError: assert 'a' == 'b'\n  \n  - lib.so: undefined symbol: f\n  + ok",
        "AssertionError: 'CUDNN_STATUS_BAD_PARAM' not found in 'ok'",
    ],
)
def test_an_error_that_only_resembles_a_known_one(message):
    assert claimed([message]) == {}


def test_a_script_that_is_named_after_horovod_is_not_horovod():
    frame = '  File "/demo/movielens-keras-with-horovod/movielens-keras-with-horovod.py", line 9'
    cause = diagnose_exception("AttributeError: 'Model' object has no attribute 'x'", frame, "")
    assert cause.category == "user-code"


@pytest.mark.parametrize(
    ("packages", "present", "absent"),
    [
        ({"keras": "2.15.0"}, "Keras 2", "tf-keras"),
        ({"keras": "3.3.3"}, "Install tf-keras", "Keras 2"),
        ({"keras": "3.3.3", "tf-keras": "2.16.0rc1"}, "has tf-keras", "Install"),
        ({"keras": "unknown"}, "If it is Keras 3", "This cell"),
    ],
)
def test_advice_fits_the_cell_s_versions(packages, present, absent):
    cause = diagnose_exception("ModuleNotFoundError: No module named 'keras.engine'", "", "")
    test = outcomes.Test(
        "t", "failed", cause=cause, runs=(outcomes.Run(1, 0, "failed", cause=cause),)
    )
    fitted = with_fitting_advice(test, packages)
    assert (present in fitted.cause.advice, absent in fitted.cause.advice) == (True, False)
    assert fitted.runs[0].cause == fitted.cause
