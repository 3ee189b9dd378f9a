"""What a script or a Makefile does after a failed run of unittest, as read from its text."""

import pytest

from harness.agent.shell_text import after_failure_in_makefile, after_failure_in_script

CHAIN = [["/venv/bin/python", "-m", "unittest", "two"]]
RUN = "python -m unittest two"
LOOP = "for m in one two; do python -m unittest $m"


@pytest.mark.parametrize(
    ("text", "after_failure"),
    [
        (f"cd test && {RUN}", "nothing"),
        (f"set -e\npip install -r $FILE # it's needed\nA='b c' {RUN}\necho done\n", "nothing"),
        (f"set -e; python -m unittest one; {RUN} 2>&1 | tee log", "nothing"),
        ('exec "$PYTHON" -m unittest \\\n "$@"', "nothing"),
        (f"if true; then {RUN} || exit 1; fi", "nothing"),
        (f"set -e; {RUN}; python -m unittest three", "unknown"),
        (f"{RUN} && ./lint", "unknown"),
        (f"{RUN} # first\n./lint", "unknown"),
        (f"set -e; A=1 {RUN}; A=2 {RUN}", "unknown"),
        (f"set -e; {LOOP}; done", "unknown"),
        ("run() { python -m unittest $1; }; run two; run three", "unknown"),
        (". ./other.sh", "unknown"),
        (f"rc=0; {LOOP} || rc=1; done; exit $rc", "goes on"),
        (f'set -eu; rc=0; {LOOP} || rc=$?; done; exit "${{rc}}"', "goes on"),
        (f"{RUN}; rc=$?; rm -r data; exit $rc", "goes on"),
        (f"set -e; {RUN}; rc=$?; rm -r data; exit $rc", "unknown"),
        (f"set -e; {RUN} || rc=1; ./lint; exit $rc", "unknown"),
        (f"{RUN} || rc=1; ./lint || rc=1; exit $rc", "unknown"),
        (f"./lint || rc=1; {RUN} || rc=1; exit $rc", "unknown"),
        (f"{RUN} && python three.py || rc=1; exit $rc", "unknown"),
        (f"{LOOP} || {{ rc=1; break; }}; done; exit $rc", "unknown"),
    ],
)
def test_a_script(text, after_failure):
    assert after_failure_in_script(text, ["sh"], CHAIN) == after_failure


@pytest.mark.parametrize(
    ("text", "arguments", "after_failure"),
    [
        (f"test:\n\t{RUN}\nclean:\n\trm -r data\n", ["-j", "2", "test"], "make"),
        ("PY := python\n.PHONY: a\na: b\nb: data\n\t@$(PY) -m unittest two\n", [], "make"),
        (f"test:\n\t{RUN}\n\t./lint\n", ["test"], "unknown"),
        (f"all: test lint\ntest:\n\t{RUN}\nlint:\n\t./lint\n", [], "unknown"),
        (f"all: test $(MORE)\ntest:\n\t{RUN}\n", [], "unknown"),
        (f"test:\n\t{RUN}\nlint:\n\t./lint\n", ["test", "lint"], "unknown"),
    ],
)
def test_a_makefile(text, arguments, after_failure):
    assert after_failure_in_makefile(text, arguments, CHAIN) == after_failure
