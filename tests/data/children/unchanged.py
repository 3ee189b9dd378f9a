"""Children that must behave as they do under plain pytest. Every test here passes."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

# Prints what a hook could change by mistake.
LOOK = """
import sys
print(sys.excepthook is sys.__excepthook__, [path for path in sys.path if "harness_agent" in path])
print([name for name in ("typing", "json", "re", "threading") if name in sys.modules])
import threading
threading.Thread(target=lambda: 1 / 0, name="thread").start()
for thread in threading.enumerate()[1:]:
    thread.join()
raise KeyError("last")
"""
FORKS = """
import multiprocessing, sys
worker = multiprocessing.get_context("fork").Process(target=lambda: 1 / 0)
worker.start()
worker.join()
sys.exit("gave up")
"""
HOOK_RAISES = """
import os, sys, traceback
print(sys.exit.__doc__)
try:
    sys.exit(3)
except SystemExit:
    traceback.print_exc()
os.waitpid(os.getpid(), 0)
"""
CLOSES = """
import os, sys
os.closerange(3, 2000)
files = [open(sys.argv[1], "w") for _ in range(900)]
os.kill(os.getpid(), 15)
"""


def outcome(*argv, **options):
    child = subprocess.run(argv, capture_output=True, text=True, **options)
    return child.returncode, child.stdout, child.stderr


@pytest.mark.parametrize("code", [LOOK, FORKS], ids=["look", "forks"])
@pytest.mark.parametrize("how", ["usual", "no variables", "isolated"])
def test_the_output_is_that_of_a_python_without_hooks(code, how):
    flags = ["-I"] if how == "isolated" else []
    options = {"env": {}} if how == "no variables" else {}
    plain = outcome(sys.executable, "-I", "-S", "-c", code)
    assert outcome(sys.executable, *flags, "-c", code, **options) == plain


@pytest.mark.parametrize("python", os.environ["OTHER_PYTHONS"].split(":"))
def test_another_python(python):
    assert outcome(python, "-c", FORKS) == outcome(python, "-I", "-S", "-c", FORKS)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="one of the hook's frames stays")
def test_a_traceback_has_no_frame_of_a_hook():
    plain = outcome(sys.executable, "-I", "-S", "-c", HOOK_RAISES)
    assert outcome(sys.executable, "-c", HOOK_RAISES) == plain


def test_closed_descriptors(tmp_path):
    file = tmp_path / "data"
    assert outcome(sys.executable, "-c", CLOSES, file) == (-15, "", "")
    assert file.read_text() == ""


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("name", ["sitecustomize.py", "sitecustomize/__init__.py"])
def test_the_projects_own_sitecustomize_runs(tmp_path, monkeypatch, name, is_zipped):
    entry = tmp_path / "site"
    (entry / name).parent.mkdir(parents=True)
    (entry / name).write_text("print('ours')")
    if is_zipped:
        entry = shutil.make_archive(str(entry), "zip", entry)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ.get('PYTHONPATH', '')}:{entry}")
    assert outcome(sys.executable, "-c", "pass") == (0, "ours\n", "")


def test_a_hooked_function_can_be_a_workers_target():
    worker = multiprocessing.get_context("spawn").Process(target=os._exit, args=[7])
    worker.start()
    worker.join()
    assert worker.exitcode == 7


def test_a_child_is_stopped_while_open_is_mocked():
    with subprocess.Popen(["sleep", "99"]) as child, mock.patch("builtins.open") as mocked:
        child.terminate()
    assert (child.returncode, mocked.called) == (-15, False)


def test_a_nested_pytest_gets_the_sessions_plugins(request, tmp_path):
    (tmp_path / "test_inner.py").write_text("def test_inner(): pass")
    plugins = [f"-p{name}" for name in request.config.option.plugins]
    assert request.config.option.verbose == 0
    status, output, _ = outcome(sys.executable, "-m", "pytest", *plugins, cwd=tmp_path)
    assert (status, "1 passed" in output) == (0, True)


def test_a_child_that_is_no_longer_python_survives_a_look_at_its_stack():
    code = "import os; os.execvp('sh', ['sh', '-c', 'echo ready; read line'])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        try:
            child.wait(0)
        except subprocess.TimeoutExpired:
            child.kill()
    assert child.returncode == -9
