"""Replays, leftover processes and ports, with real pytest, ranks and xdist workers."""

import re
import shlex
import socket

import pytest

# A fixture's teardown fails in the module's last test, which does not use the fixture.
POLLUTED = """
    state = []

    @pytest.fixture(scope="module")
    def store():
        yield
        raise RuntimeError("cannot close the store")

    def test_leaks(store):
        state.append(1)

    def test_victim():
        assert not state

    def test_last():
        pass
"""
# Quick tests surround each that leaves a process, so that they share a tick of the clock.
LEFTOVERS = """
    import socket

    def serve(port):
        code = f"import socket, time; s = socket.create_server(('127.0.0.1', {port})); "
        code += "print(flush=True); time.sleep(300)"
        return [sys.executable, "-c", code]

    def test_quick():
        pass

    def test_child():
        subprocess.Popen(serve(PORTS[0]), stdout=subprocess.PIPE).stdout.readline()

    def test_daemon():
        command = ["sh", "-c", '"$@" &', "sh", *serve(PORTS[1])]
        subprocess.Popen(command, stdout=subprocess.PIPE, env={}).stdout.readline()

    def test_quick_too():
        pass

    def test_first_port():
        socket.create_server(("127.0.0.1", PORTS[0]))

    def test_second_port():
        socket.create_server(("127.0.0.1", PORTS[1]))

    def test_wrong_value():
        assert 1 == 2
"""


def free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


def test_a_failure_that_needs_an_earlier_test_stays_red(project):
    project.suite(POLLUTED, retries=1, ranks=2)
    outcome = project.run()
    assert outcome.verdicts == {
        "test_leaks": "passed",
        "test_victim": "failed",
        "test_last": "failed",
    }
    assert [test["passes_alone"] for test in outcome.tests.values()] == [False, True, True]
    command = re.findall(r"rerun: \S+ run (.*test_last)", outcome.text)[0]
    assert project.run(*shlex.split(command), "--out", "again").status == 1


def test_a_value_that_an_earlier_test_spoils_stays_red(project):
    code = """
        state = []

        def test_leaks(record_property):
            state.append(1)
            record_property("accuracy", 0.9)

        def test_victim(record_property):
            record_property("accuracy", 0.1 if state else 0.9)
    """
    project.suite(code, retries=1)
    project.add("metrics", "accuracy", min=0.5)
    outcome = project.run()
    values = [metric["values"] for metric in outcome.job["metrics"]]
    assert (outcome.status, values) == (1, [[0.9], [0.1, 0.1]])
    assert project.run("--failed").status == 1


def test_a_replay_has_the_tests_of_one_worker(project):
    code = """
        state = []

        @pytest.mark.xdist_group("a")
        def test_leaks():
            state.append(1)

        @pytest.mark.xdist_group("b")
        def test_cleans():
            state.clear()

        @pytest.mark.xdist_group("a")
        def test_victim():
            assert not state
    """
    project.suite(code, workers=2, pytest_args="--dist=loadgroup")
    assert project.run().status == 1
    outcome = project.run("--failed")
    (test,) = outcome.tests.values()
    assert (outcome.status, test["passes_alone"]) == (1, True)
    assert test["after"] == ["test_suite.py::test_leaks@a"]


@pytest.mark.quick
def test_a_leftover_process_is_named_with_its_test_and_its_port(project):
    ports = free_ports(2)
    project.suite(f"{LEFTOVERS}\n    PORTS = {ports}\n")
    tests = project.run().tests
    for name, starter, port in zip(("first", "second"), ("child", "daemon"), ports, strict=True):
        (note,) = tests[f"test_{name}_port"]["notes"]
        assert re.search(
            rf"::test_{starter} left running process \d+, which holds port {port}", note
        )
    assert tests["test_wrong_value"]["notes"] == []


def test_the_job_that_held_a_port_is_named(project, tmp_path):
    code = f"""
        import pathlib, socket

        def test_listens():
            done = pathlib.Path({str(tmp_path / "done")!r})
            with socket.create_server(("127.0.0.1", {free_ports(1)[0]})):
                while not done.exists():
                    time.sleep(0.01)

        def test_ends_the_wait():
            pathlib.Path({str(tmp_path / "done")!r}).touch()
    """
    project.cell("other")
    for service in project.services.values():
        # Each job would have ports of its own.
        del service["network_mode"]
    project.suite(code, timeout=60)
    outcome = project.run("-j", "2")
    (winner,) = (name for name, status in outcome.statuses.items() if status == "passed")
    assert f"The other job {winner} of this run was listening on port" in outcome.text


def test_each_repetition_has_a_hash_seed_of_its_own(project, tmp_path):
    code = f"""
        def test_notes_a_hash():
            with open({str(tmp_path / "hashes")!r}, "a") as file:
                print(hash("text"), file=file)
    """
    project.suite(code, preload=["decimal"])
    assert project.run("--repeat", "2").tests["test_notes_a_hash"]["rate"] == [0, 2]
    assert len(set((tmp_path / "hashes").read_text().split())) == 2
