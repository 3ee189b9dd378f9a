"""What holds for ranks on two nodes, alike in Docker, on Slurm and on Kubernetes."""

import os
import signal
import time

import pytest
from support.places import each, output
from support.project import wait_until

TWO_NODES = {"ranks": 4, "nodes": 2, "grace": 2, "startup_timeout": 60}
WAITS = """
    def test_before(): comm.barrier()
    def test_waits():
        if {}:
            print("harness test is waiting")
            time.sleep(9999)
    def test_after(): comm.barrier()
"""


def start_waiting(place, condition="True", **keys):
    """Return a run whose ranks are in their second test, and the name of its second node."""
    place.project.suite(WAITS.format(condition), **{**TWO_NODES, "ranks": 2, **keys})
    process = place.start()
    place.project.wait_for_log("[1]<stdout>:harness test is waiting")
    log = (place.project.root / "harness-results/jobs/cell/suite/job.log").read_text()
    return process, log.partition("rank 1 on ")[2].split()[0]


@each()
def test_ranks_are_on_two_hosts_and_each_has_its_setup_and_gives_its_files(place):
    code = """
        import socket
        def test_hosts():
            hosts = comm.allgather(socket.gethostname())
            assert hosts[0] == hosts[1] != hosts[2] == hosts[3]
            assert comm.Split_type(MPI.COMM_TYPE_SHARED).size == 2
            assert open("set-up").read().split() == [hosts[rank]]
            assert len(set(map(socket.gethostbyname, hosts))) == 2
            assert len(set(comm.allgather(os.getcwd()))) == 1
            assert os.environ["API_TOKEN"] == "hush" * 3
            assert len(os.sched_getaffinity(0)) > 1
            open(os.environ["HARNESS_ARTIFACTS"] + "/own", "w").close()
            if rank % 2:
                open("big.out", "wb").write(bytes([rank]) * 6_000_000)
    """
    keys = {"setup": ["sh", "-c", "uname -n >>set-up"], "env": {"API_TOKEN": "hush" * 3}}
    place.project.suite(code, **TWO_NODES, **keys, artifacts="*.out")
    run = place.run()
    assert (run.status, run.verdicts) == (0, {"test_hosts": "passed"})
    first, second = run.job["nodes"]
    assert {first, second} == {"node1", "node2"}
    nodes = {rank_run["rank"]: rank_run["node"] for rank_run in run.tests["test_hosts"]["runs"]}
    assert nodes == {0: first, 1: first, 2: second, 3: second}
    folder = run.out / run.job["artifacts_folder"]
    assert (folder / "big.out").read_bytes() == b"\1" * 6_000_000
    assert (folder / second / "big.out").read_bytes() == b"\3" * 6_000_000
    assert len(list(folder.glob("rank-*/own"))) == 4
    assert run.job["node_notices"] == []


@each()
def test_faults_on_the_second_node_are_blamed_and_the_other_tests_run(place):
    code = """
        def test_before(): assert comm.allreduce(1) == 4
        def test_hang():
            if rank == 3: time.sleep(9999)
            comm.allreduce(1)
        def test_crash():
            if rank == 2: ctypes.string_at(0)
            comm.allreduce(1)
        def test_after(): assert comm.allreduce(1) == 4
        # As some MPIs do, when they start.
        if rank >= 2: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    """
    place.project.suite(code, **TWO_NODES, timeout=4)
    run = place.run()
    assert (run.status, list(run.verdicts.values())) == (
        1,
        ["passed", "failed", "failed", "passed"],
    )
    second = run.job["nodes"][1]
    hang = run.tests["test_hang"]
    assert hang["message"].startswith(f"rank 3 on {second}: Timed out after 4 s: rank 3 was else")
    stacks = {rank_run["rank"]: rank_run["details"] for rank_run in hang["runs"]}
    assert ["allreduce(1)" in stacks[rank] for rank in range(4)] == [True, True, True, False]
    assert run.tests["test_crash"]["message"].startswith(f"rank 2 on {second} died of SIGSEGV")
    assert f"rank 2 on {second}" in run.stdout
    (notice,) = run.job["node_notices"]
    assert notice.startswith(f"On {second} it had 2 cores, but its processes were bound to 1 core.")


def test_on_one_machine_ranks_that_share_a_core_are_reported_and_one_each_is_not(project):
    cores = sorted(os.sched_getaffinity(0))
    code = f"os.sched_setaffinity(0, [{cores}[rank]])\ndef test_a(): pass"
    project.suite(code, "apart", ranks=2)
    project.suite("def test_a(): pass", "together", ranks=2, wrapper=f"taskset -c {cores[0]}")
    run = project.run()
    assert run.status == 0
    assert [len(job["node_notices"]) for job in run.jobs.values()] == [0, 1]
    assert "its processes were bound to 1 core" in " ".join(run.stdout.split())


@each()
def test_a_lost_node_is_named_and_is_no_test_s_failure(place):
    process, second = start_waiting(place)
    place.fail(second)
    run = place.finish(process)
    assert (run.status, run.job["status"]) == (3, "infrastructure")
    assert run.job["reason"].startswith(f"Lost {second}: ")
    assert run.verdicts == {"test_before": "passed"}


@each("docker", "slurm")
def test_with_a_retry_the_rest_runs_in_a_new_allocation(place):
    setup = ["touch", "stamp"]
    # Only in the first attempt does a test come before it.
    before = "os.stat('stamp') and seen"
    place.project.write("conftest.py", SEEN)
    process, second = start_waiting(place, before, retries=1, setup=setup)
    place.fail(second)
    place.boot(second)
    run = place.finish(process)
    assert (run.status, set(run.verdicts.values()), len(run.verdicts)) == (0, {"passed"}, 3)
    assert [len(test["runs"]) for test in run.job["tests"]] == [2, 2, 2]
    assert [attempt["halted_by"] for attempt in run.job["attempts"]] == ["lost-node", None]
    assert f"Lost {second}" in run.job["node_notices"][0]
    assert (run.out / run.job["log"]).read_text().count("attempt 0, (setup)") == 2


SEEN = """
    import builtins
    builtins.seen = []
    def pytest_runtest_logfinish(nodeid): seen.append(nodeid)
"""


@each()
def test_cancelling_leaves_nothing(place):
    process, _ = start_waiting(place)
    process.send_signal(signal.SIGINT)
    run = place.project.finish(process)
    assert (run.status, run.verdicts) == (130, {"test_before": "passed"})
    wait_until(lambda: not place.leftovers(), "the clean-up")


@each("slurm", "kubernetes")
def test_after_sigkill_the_cluster_s_side_ends_by_itself(place):
    place.project.config["kubernetes"] = {"reconnect_seconds": 5}
    process, _ = start_waiting(place)
    process.kill()
    place.project.finish(process)
    wait_until(lambda: not place.leftovers() or time.sleep(0.5), "the cluster to clean up")


@each("docker")
def test_after_sigkill_the_next_run_clears_the_containers_and_their_network(place):
    process, _ = start_waiting(place)
    process.kill()
    place.project.finish(process)
    wait_until(lambda: not place.project.processes(), "the ranks to end")
    assert place.run("-k", "before").status == 0


@each("docker")
def test_nodes_that_differ_are_named_and_a_broken_pin_is_red(place):
    place.project.cell("cell", {"NUMPY_PACKAGE": "numpy==1.26.4"})
    setup = """
        version=1.26.4; [ "$(uname -n)" = node2 ] && version=2.0.0
        cd /opt/venv/lib/python3*/site-packages && mkdir numpy-$version.dist-info
        printf "Name: numpy\\nVersion: $version\\n" >numpy-$version.dist-info/METADATA
    """
    place.project.suite("def test_a(): pass", **TWO_NODES, setup=["sh", "-ec", setup])
    run = place.run()
    assert run.status == 1
    assert run.tests["(environment)"]["message"].endswith("2.0.0, on node2")
    assert "Its nodes differ in numpy: 1.26.4 on node1; 2.0.0 on node2." in " ".join(
        run.text.split()
    )


@each("docker")
def test_a_setup_that_fails_on_one_node_names_it(place):
    setup = ["sh", "-c", '[ "$(uname -n)" = node1 ]']
    place.project.suite("def test_a(): pass", **TWO_NODES, setup=setup)
    run = place.run()
    assert (run.status, run.verdicts) == (1, {"(setup)": "error"})
    assert run.tests["(setup)"]["message"].startswith("On node2: The process exited with code 1")


@each("docker")
def test_uneven_ranks_the_debugger_and_a_marker_for_fewer_ranks(place):
    code = """
        def test_all():
            assert comm.allgather(os.uname().nodename) == ["node1", "node1", "node2"]
            if rank == 2: breakpoint()
        @pytest.mark.parallel(1)
        def test_one(): assert comm.size == 1
    """
    place.project.suite(code, ranks=3)
    with place.project.write("../typed", "p rank + 100\nc\n").open() as typed:
        run = place.run("--nodes", 2, "--pdb", stdin=typed)
    assert (run.status, len(run.verdicts), "[2] 102" in run.stdout) == (0, 2, True)


@pytest.mark.parametrize(
    ("option", "reason", "status"),
    [((), "it needs 2 nodes, which takes Docker", 3), (("--ranks", 1), "a rank each", 2)],
)
def test_where_nodes_cannot_be_had_the_job_is_not_run(project, option, reason, status):
    project.suite("def test_a(): pass", **TWO_NODES)
    run = project.run(*option)
    assert (run.status, run.job["status"]) == (status, "not-run")
    assert reason in run.job["reason"]


@each("docker")
def test_a_pass_on_one_node_does_not_clear_a_failure_on_two(place):
    place.project.suite(
        "def test_a(): assert len(set(comm.allgather(os.uname()[1]))) == 1", ranks=2
    )
    assert place.run("--nodes", 2, "--out", "two").status == 1
    assert place.run("--out", "one").status == 0
    merged = place.project.harness("report", "two", "one", "--out", "both")
    assert merged.status == 1


@each("docker")
def test_a_test_file_that_setup_makes_on_one_node_only_is_red(place):
    place.project.suite("def test_a(): pass", "a", **{**TWO_NODES, "ranks": 2}, paths=["test_*.py"])
    make = '[ "$(uname -n)" = node2 ] && sleep 1 || echo "def test_b(): pass" >test_b.py'
    place.project.config["suites"]["a"].update(setup=["sh", "-c", make])
    run = place.run()
    assert (run.status, run.verdicts["test_a"]) == (1, "passed")


@each("docker")
def test_a_node_that_is_taken_off_the_network_is_lost(place):
    process, second = start_waiting(place)
    network = output(
        "docker", "network", "ls", "-q", f"--filter=label=test.mark={place.project.mark}"
    )
    output("docker", "network", "disconnect", network.strip(), place.container_of(second))
    run = place.finish(process)
    assert (run.status, run.job["reason"]) == (3, "Lost node2: it was taken off the network")
