"""Projects made from common pytest features get plain pytest's tests and exit status.

HARNESS_TESTS_PROJECTS=N tries N projects, in place of the few that hold each feature once.
"""

import json
import os
import random
import shutil
import subprocess
from collections import defaultdict

import pytest
from support.project import MPI, PLUGINS

# Each feature is some files. Those of one name are joined.
PASSING = {
    "parameters": {
        "t/test_p.py": "@pytest.mark.parametrize('v', ['a b', 'x::y', 'é', '[1]'])\n"
        "def test_p(v): pass"
    },
    "marks": {
        "t/test_m.py": "@pytest.mark.xfail\ndef test_x(): assert 0\n"
        "@pytest.mark.xfail\ndef test_xp(): pass\n@pytest.mark.skip\ndef test_s(): pass\n"
        "def test_m(): pass"
    },
    "unittest": {
        "t/test_u.py": "class U(unittest.TestCase):\n    def test_u(self):\n"
        "        with self.subTest(1): pass\n"
        "    @unittest.expectedFailure\n    def test_e(self): self.fail()"
    },
    "doctests": {
        "addopts": "--doctest-modules",
        "t/helper.py": "def f():\n    '>>> f()\\n1'\n    return 1",
        "t/test_doc.txt": ">>> 1\n1",
    },
    "python-files": {
        "addopts": "-o 'python_files=test_*.py check_*.py'",
        "t/check_c.py": "def test_c(): pass",
    },
    "package": {
        "t/pkg/__init__.py": "",
        "t/pkg/test_k.py": "from . import test_k\ndef test_it(): pass",
    },
    "ignored": {"t/conftest.py": "collect_ignore = ['test_no.py']", "t/test_no.py": "assert 0"},
    "deselected": {
        "addopts": "-m 'not slow' -o markers=slow",
        "t/test_d.py": "@pytest.mark.slow\ndef test_slow(): assert 0",
    },
    "warnings-as-errors": {"addopts": "-W error -o asyncio_default_fixture_loop_scope=function"},
    "capture": {
        "t/test_cap.py": "def test_fd(capfd):\n    os.write(1, b'x')\n"
        "    assert capfd.readouterr().out == 'x'\n"
        "def test_sys(capsys, caplog, tmp_path, monkeypatch): monkeypatch.chdir(tmp_path)"
    },
    "caught-exit": {
        "t/test_e.py": "def test_e():\n    with pytest.raises(SystemExit): sys.exit(2)"
    },
    "standard-name": {
        "profile/__init__.py": "X = 1",
        "t/test_n.py": "import profile\ndef test_n(): profile.X",
    },
    "coverage": {
        "addopts": "--cov=covered --cov-fail-under=100",
        "covered.py": "def a():\n    pass\ndef b():\n    pass",
        "t/test_ca.py": "import covered\ndef test_a(): covered.a()",
        "t/test_cb.py": "import covered\ndef test_b(): covered.b()",
    },
    "reruns": {
        "t/test_r.py": "n = []\n@pytest.mark.flaky(reruns=1)\n"
        "def test_r():\n    n.append(1)\n    assert n[1:]"
    },
    "timeout": {"addopts": "--timeout=100"},
    "asyncio": {"t/test_io.py": "@pytest.mark.asyncio\nasync def test_io(): pass"},
    "mock": {"t/test_mock.py": "def test_mock(mocker): mocker.patch('os.getcwd')"},
    "importlib": {"addopts": "--import-mode=importlib"},
    "skipped-file": {"t/test_sf.py": "pytest.importorskip('absent')\ndef test_sf(): pass"},
    "own-workers": {"addopts": "-n 2"},
}
FAILING = {
    "assertion": {"t/test_f.py": "def test_f(): assert 0\ndef test_after(): pass"},
    "teardown": {
        "t/test_t.py": "@pytest.fixture\ndef f():\n    yield\n    assert 0\ndef test_t(f): pass"
    },
    "strict-xfail": {"t/test_sx.py": "@pytest.mark.xfail(strict=True)\ndef test_sx(): pass"},
    "subtest": {"t/test_st.py": "def test_st(subtests):\n    with subtests.test(): assert 0"},
    "doctest": {"t/test_bad.txt": ">>> 1\n2"},
    "import": {"t/sub/test_i.py": "import absent"},
    "floor": {
        "addopts": "--cov=half --cov-fail-under=100",
        "half.py": "def a():\n    pass",
        "t/test_h.py": "import half\ndef test_h(): pass",
    },
    "soft-check": {"t/test_sc.py": "def test_sc(check): check.equal(1, 2)"},
    "collector": {
        "t/custom/conftest.py": "class Case(pytest.Item):\n"
        "    def runtest(self): assert self.name == 'good'\n"
        "class Cases(pytest.File):\n    def collect(self):\n"
        "        return [Case.from_parent(self, name=n) for n in self.path.read_text().split()]\n"
        "def pytest_collect_file(parent, file_path):\n"
        "    if file_path.suffix == '.cases': return Cases.from_parent(parent, path=file_path)",
        "t/custom/my.cases": "good bad",
    },
    "counted": {
        "t/conftest.py": "import pytest\n@pytest.hookimpl(tryfirst=True)\n"
        "def pytest_runtestloop(session): session.testsfailed += 1",
    },
    "no-xpass": {
        "t/test_xp.py": "@pytest.mark.xfail\ndef test_xp(): pass",
        "t/conftest.py": "def pytest_terminal_summary(terminalreporter):\n"
        "    if terminalreporter.stats.get('xpassed'): terminalreporter._session.exitstatus = 1",
    },
}
ORACLE = """
import json
seen = {}
def pytest_runtest_logreport(report):
    if report.failed or (report.outcome != "rerun" and seen.get(report.nodeid) != "failed"):
        if report.when == "call" or not report.passed:
            seen[report.nodeid] = report.outcome
def pytest_collectreport(report):
    if not report.passed:
        seen[report.nodeid] = report.outcome
def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        config.rootpath.joinpath("seen.json").write_text(json.dumps(seen))
"""
PROJECTS = int(os.environ.get("HARNESS_TESTS_PROJECTS", 7))


def features_of(seed):
    """Seven projects in a row hold every feature, and two of them are healthy."""
    round_number, place = divmod(seed, 7)
    chance = random.Random(round_number)
    passing, failing = (chance.sample(sorted(kind), len(kind)) for kind in (PASSING, FAILING))
    # These fail no test, so they are tried where nothing else is red.
    alone = ["floor", "counted", "no-xpass"]
    failing = [name for name in failing if name not in alone]
    red = [[], [], failing[::2], failing[1::2], *([name] for name in alone)][place]
    return [
        *dict.fromkeys([*passing[place::7], *passing[place % 2 :: 2][: 10 if place < 2 else 0]]),
        *red,
    ]


def write_features(project, names):
    files = defaultdict(list, {"t/test_base.py": ["def test_base(): pass"], "addopts": []})
    for name in names:
        for file, text in {**PASSING, **FAILING}[name].items():
            files[file].append(text)
    project.write("pytest.ini", f"[pytest]\naddopts = {' '.join(files.pop('addopts'))}")
    for file, texts in files.items():
        header = (
            "import os, sys, unittest, pytest\n" if "test" in file and file.endswith(".py") else ""
        )
        project.write(file, header + "\n".join(texts) + "\n")


def plain_pytest(project, folder):
    python = project.harness("build").stdout.replace(" (cached)", "").split()[-1] + "/bin/python"
    shutil.copytree(project.root, folder)
    (folder / "oracle.py").write_text(ORACLE)
    argv = [python, "-m", "pytest", "-p", "oracle", "--continue-on-collection-errors", "t"]
    status = subprocess.run(argv, cwd=folder, env=project.environment).returncode
    return status, json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize("seed", range(PROJECTS))
def test_every_way_to_launch_agrees_with_plain_pytest(project, tmp_path, seed):
    names = features_of(seed)
    print(names)
    project.cell("cell", {"REQUIREMENTS": f"{PLUGINS} {MPI}"})
    write_features(project, names)
    for name, keys in {"alone": {}, "mpi": {"ranks": 2}, "xdist": {"workers": 2}}.items():
        project.add("suites", name, paths=["t"], **keys)
    status, tests = plain_pytest(project, tmp_path / "plain")
    assert status == bool(set(names) & set(FAILING))

    jobs = project.run().jobs
    assert len(jobs) == 3
    for name, job in jobs.items():
        ours = {test["id"]: test["verdict"].replace("error", "failed") for test in job["tests"]}
        of_the_session = ("(exit)", "(coverage)")
        assert {t: ours[t] for t in ours if not t.endswith(of_the_session)} == tests, name
        assert job["status"] == ("failed" if status else "passed"), name
