"""Whether a shell stops at a command that fails, as read from its script."""

import random

import pytest

from harness.agent.shell_failures import stops_at_failure, tolerates_every_python
from harness.agent.shell_text import ignores_failure_in_makefile

TRAIN = ["/venv/bin/python", "train.py", "--fast"]
STOPS = [
    "RUN",
    "cd work && RUN > log 2>&1",
    "RUN && echo done",
    "RUN || exit 3",
    "RUN || { echo 'it failed; see the log'; exit 1; }",
    'die() { echo "$1"; exit 1; }\nRUN || die no\necho done',
    "set -e\nRUN\necho done",
    "set -euo pipefail\nRUN 2>&1 | tee log\necho done",
    "set -o errexit; A=1 B=2 C=3 $PYTHON $HERE/train.py; echo done",
    'set -e; "$@"; echo done',
    'set -e; out="$(RUN)"; echo done',
    "set -e; python train.py --probe || true; RUN; echo done",
    "set -e; echo 'python train.py --fast'; (cd work; RUN); echo done",
    "set -e\nfor n in 1 2; do\n  python train.py \\\n --fast # || true\n  echo $n\ndone\necho done",
    "set -e\nfunction main {\n  RUN\n  echo done\n}\nmain\necho done",
    "set -e\ncase $1 in\n a|b) RUN;;\n *) echo no;;\nesac\necho done",
    "set -e\ncat <<EOF\nset +e; it's\nEOF\nRUN\necho done",
    "set -e; source other.sh; echo done",
    "RUN; exit",
    "out=$(RUN) || exit 1; echo done",
    "eval 'RUN' && echo done",
    "RUN\nstatus=$?\nrm -f log\nexit $status",
    "RUN\nif [ $? -ne 0 ]; then echo no; exit 1; fi\necho done",
    "RUN | tee log; exit ${PIPESTATUS[0]}",
    "if ! RUN; then exit 1; fi; echo done",
    "if RUN; then echo yes; else exit 1; fi; echo done",
    "if [ -d work ]; then RUN; else echo no; fi",
    'RUN & pids+=($!); for p in "${pids[@]}"; do wait $p || failed=1; done; exit $failed',
    "f() { RUN || return 1; echo done; }; f",
]
GOES_ON = [
    "RUN || true; exit 1",
    "RUN; exit 1",
    "RUN; test -f model",
    "RUN || echo skipped; false",
    "RUN || exit 0",
    "RUN | grep accuracy",
    "RUN; echo $?; exit 1",
    "RUN; status=$?; [ $status -eq 1 ] && grep -q OOM log",
    "set -e; RUN || true; grep -q accuracy log",
    "set -e; RUN | tee log; false",
    "set -e; RUN && echo yes; false",
    "set -e; set +e; RUN; set -e; false",
    "# set -e\nRUN\nfalse",
    "set -e; RUN || true; python train.py --slow",
    "set -e; if RUN; then exit 1; fi; false",
    "set -e; if ! RUN; then echo no; fi; exit 1",
    "set -e; until RUN; do sleep 1; done; false",
    "set -e; RUN & wait; false",
    "set -e; (RUN; echo done) || true; false",
    "set -e; probe() { RUN; echo done; }; probe || true; false",
    "(RUN || exit 1); false",
    "f() { RUN || return 1; }; f; false",
    "source other.sh; false",
]


def stops(script, *options):
    text = script.replace("RUN", "python train.py --fast")
    return stops_at_failure(["bash", *options, "-c", text], "", TRAIN)


@pytest.mark.parametrize("script", STOPS + GOES_ON)
def test_a_script(script):
    assert stops(script) is (script in STOPS)


def test_the_options_on_a_shells_command_line():
    assert stops("RUN | cat; echo", "-eo", "pipefail")
    assert not stops("RUN | cat; echo", "-e")
    script = "python train.py --fast; echo"
    assert stops_at_failure(["sh", "-e", "a.sh"], script, TRAIN)
    assert not stops_at_failure(["sh", "a.sh", "-e"], script, TRAIN)


def test_no_text_raises_an_error():
    words = " ".join(STOPS + GOES_ON).split(" ")
    choices = random.Random(0).choices
    scripts = [" ".join(choices(words, k=30)) for _ in range(300)]
    for script in [*scripts, "( " * 5000 + "RUN", "f() { f; f; RUN; }; f"]:
        assert stops(script) in (True, False)


@pytest.mark.parametrize(
    ("text", "is_tolerant"),
    [
        ("#!/bin/bash\npython a.py\nexit 1", True),
        ("#!/bin/bash -e\npython a.py\nexit 1", False),
        ("#!/usr/bin/env sh\npython a.py || true\n$PYTHON b", False),
        ("#!/bin/sh\necho python\nexit 1", False),
        ("#!/usr/bin/python\nrun('a.py')\nexit(1)", False),
    ],
)
def test_a_script_that_goes_on_from_all_its_pythons(tmp_path, text, is_tolerant):
    (tmp_path / "run").write_text(text)
    assert tolerates_every_python([str(tmp_path / "run")]) is is_tolerant


@pytest.mark.parametrize(("prefix", "is_ignored"), [("-", True), ("@-", True), ("@", False)])
def test_a_failure_that_make_ignores(prefix, is_ignored):
    text = f"all:\n\t-python other.py\n\t{prefix}$(PYTHON) train.py --fast\n"
    assert ignores_failure_in_makefile(text, TRAIN) is is_ignored
