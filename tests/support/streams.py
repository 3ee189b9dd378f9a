"""Record real event streams for tests to replay: `PYTHONPATH=tests python -m support.streams`."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from harness.agent import encoding, orders, protocol
from harness.agent.coordinator.coordinator import Coordinator
from harness.agent.spec import AttemptSpec
from harness.verdicts.attempt.recorder import AttemptRecorder
from support.project import DATA, Project

STREAMS = DATA / "streams"
TICK = 0.02

RANKS = {"ranks": 2, "grace": 2, "timeout": 3}
# Each is a file of tests or a script, its suite's keys, and perhaps a conftest.py.
SCENARIOS = {
    "passes": ("def test_a(): comm.barrier()\ndef test_b(): pytest.skip('why')", RANKS),
    "skips-on-one-rank": (
        "def test_a():\n    if rank: pytest.skip('root only')\ndef test_b(): pass",
        RANKS,
    ),
    "blocked": (
        "def test_a():\n    assert rank != 1, 'planted'\n    comm.allreduce(1)\ndef test_b(): pass",
        RANKS,
    ),
    "diverged": ("def test_a(): assert rank != 1, 'planted'\ndef test_b(): pass", RANKS),
    "fails-alike": ("def test_a(): assert 0, 'planted'\ndef test_b(): pass", RANKS),
    "segfault": ("def test_a():\n    if rank: ctypes.string_at(0)\n    comm.barrier()", RANKS),
    "hang": ("def test_a():\n    if rank: time.sleep(9999)\n    comm.barrier()", RANKS),
    "mismatch": ("if rank == 0:\n    def test_a(): pass", RANKS),
    "abort-at-exit": (
        "import atexit\ndef test_a():\n    if rank: atexit.register(os.abort)",
        RANKS,
    ),
    "abort-in-teardown": (
        "@pytest.fixture\ndef thing():\n    yield\n    os.abort()\n"
        "def test_a(thing): assert 0, 'planted'",
        {},
    ),
    "lost-worker": ("def test_a(): os._exit(9)\ndef test_b(): time.sleep(1)", {"workers": 2}),
    "objection": (
        "def test_a(): assert 0, 'planted'",
        {},
        "def pytest_sessionfinish(session):\n    print('ERROR: 3 leaks')\n"
        "    session.exitstatus = 1",
    ),
    "script": (
        "assert rank != 1, 'planted'\ncomm.barrier()",
        {**RANKS, "timeout": 60, "script": True},
    ),
}


def load(name):
    """Return the spec of a scenario's first attempt, and its events as dictionaries."""
    spec, *events = map(json.loads, (STREAMS / f"{name}.jsonl").read_text().splitlines())
    return AttemptSpec.from_dict(spec), events


def recorder_of(name, edit=list):
    spec, events = load(name)
    recorder = AttemptRecorder(1, spec)
    for event in edit(events):
        recorder.feed(protocol.Stamped(encoding.from_dict(event), 0, event["time"]))
    return recorder


def decisions(spec, events):
    """Give a coordinator what the node said, on a fake clock, and list what it orders when."""
    coordinator, now, decided = Coordinator(spec, 0, lambda _stamped: None), 0, []

    def decide():
        for order in coordinator.orders(now):
            if isinstance(order, orders.Release):
                decided.extend(
                    ("start", process_index, test, now) for process_index, test in order.tests
                )
            elif isinstance(order, orders.Halt):
                decided.append(
                    ("halt", order.cause, [process_index for process_index, _ in order.phases], now)
                )

    for event in events:
        while now + TICK < event["time"]:
            now += TICK
            decide()
        now = event["time"]
        if event["kind"] not in ("start", "halt", "output", "end"):
            coordinator.observe(encoding.from_dict(event), 0, now)
        decide()
    return decided


def _record(name, code, keys, conftest=None, *, folder):
    (folder / name).mkdir()
    project = Project(folder / name, folder / "cache")
    add = project.script if keys.get("script") else project.suite
    add(code, **{key: value for key, value in keys.items() if key != "script"})
    if conftest:
        project.write("conftest.py", conftest)
    project.save()
    environment = {**project.environment, "PYTHONPATH": str(DATA.parent)}
    argv = [sys.executable, "-m", __spec__.name, str(STREAMS / f"{name}.jsonl")]
    subprocess.run(argv, cwd=project.root, env=environment, stdout=subprocess.DEVNULL)


def _run_and_save(file):
    from harness.cli.main import cli
    from harness.execution.agent import AgentClient, _agent_files

    # A replay also needs the events that the coordinator keeps to itself.
    _agent_files()["agent/harness_agent/coordinator/coordinator.py"] += b"_NOT_PASSED_ON = ()\n"
    run, lines = AgentClient.run_attempt, []

    def recording(agent, spec, on_event, **options):
        own = [] if lines else lines
        own.append(asdict(spec))

        def record(stamped):
            own.append({**encoding.to_dict(stamped.event), "time": stamped.time})
            on_event(stamped)

        return run(agent, spec, record, **options)

    AgentClient.run_attempt = recording
    cli.main(["run", "--runtime", "venv"], standalone_mode=False)
    text = "".join(f"{json.dumps(line)}\n" for line in lines if line.get("kind") != "probe")
    text = re.sub(r"/[\w./-]*/(harness-)[\w-]+/(work|agent)/", r"/\1job/\2/", text)
    text = re.sub(r"/[\w./-]*?/lib/", "/cell/lib/", text)
    file.write_text(text)


if __name__ == "__main__":
    if sys.argv[1:]:
        _run_and_save(Path(sys.argv[1]))
    else:
        STREAMS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            for scenario, parts in SCENARIOS.items():
                _record(scenario, *parts, folder=Path(scratch))
