"""`bisect --commits` with real processes."""

import signal

from support.history import commit, snapshot
from support.project import wait_until

PACKAGING = """
    [project]
    name = "lib"
    version = "1"
"""


def bisect(project, good, *arguments):
    before = snapshot(project.root)
    found = project.harness("bisect", "--commits", f"{good}..", "--json", *arguments, save=False)
    assert snapshot(project.root) == before
    return found.json


def test_a_subfolder_with_a_submodule_and_files_that_git_lacks(on_host):
    top = on_host.root
    on_host.runtime = "auto"
    on_host.write(".gitignore", ".env\nharness-results")
    on_host.write("app/.env", "1")
    on_host.write("app/pytest.ini", "")
    on_host.write("app/src/lib/__init__.py", "from vendor.values import ONE")
    commits = []
    for number, value in enumerate("1122"):
        values = on_host.write("app/src/vendor/values.py", f"ONE = {value}  # {number}")
        commit(values.parent, value)
        on_host.write("app/src/lib/other.py", f"NUMBER = {number}")
        commits.append(commit(top, f"Take vendor {number}"))
    on_host.write(
        "app/tests/test_a.py",
        "import lib\ndef test_a(): assert lib.ONE == int(open('.env').read())",
    )
    # As with an editable install, the Python finds the user's checkout.
    on_host.environment["PYTHONPATH"] = str(top / "app/src")
    on_host.root = top / "app"
    assert bisect(on_host, commits[1])["culprits"] == [commits[2]]


def test_a_metric_of_a_package(project):
    project.write("../lib/pyproject.toml", PACKAGING)
    commits = []
    for number, speed in enumerate([100, 100, 60, 60]):
        file = project.write("../lib/lib.py", f"SPEED = {speed}  # {number}")
        commits.append(commit(file.parent, str(speed)))
    project.script("import lib; print('speed', lib.SPEED)", measure={"speed": r"speed (\d+)"})
    project.save()
    found = bisect(project, commits[0], "--package", "lib=../lib", "--metric", "speed")
    assert found["culprits"] == [commits[2]]
    assert found["evidence"] == "speed is 100 without it and 60 with it"


def test_ctrl_c_leaves_nothing_behind(project, tmp_path):
    started = tmp_path / "started"
    project.script(f"open({str(started)!r}, 'w'); time.sleep(600)")
    project.save()
    good = commit(project.root, "one")
    commit(project.root, "two")
    before = snapshot(project.root)
    running = project.start("bisect", "--commits", f"{good}..", save=False)
    wait_until(started.exists, "the first trial")
    running.send_signal(signal.SIGINT)
    assert project.finish(running).status == 130
    assert (project.leftovers(), snapshot(project.root)) == ([], before)
