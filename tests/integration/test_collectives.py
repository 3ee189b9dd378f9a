"""Ranks that wait in vain, and `verify = ["collectives"]`, with real libraries."""

from textwrap import dedent

import pytest
from support.places import each
from support.project import HEADER

FOR_EVER = {"timeout": 3000, "grace": 3000}


def causes(run):
    return {name: test["cause"]["category"] for name, test in run.tests.items() if test["cause"]}


@pytest.mark.quick
def test_a_test_ends_when_the_rest_wait_for_a_rank_that_has_left(project):
    project.suite(
        """
        def test_fails_before_the_first_allreduce():
            assert rank == 0
            comm.allreduce(1)
        def test_passes_before_the_first_allreduce():
            if rank == 0:
                assert comm.allreduce(comm.Get_rank()) == 1
        def test_skips():
            copy = comm.Dup()
            if rank == 1: pytest.skip()
            copy.Barrier()
        """,
        ranks=2,
        **FOR_EVER,
    )
    fails, passes, skips = project.run().tests.values()
    assert "a failed rank will not join" in fails["runs"][1]["message"]
    for test, call in (passes, "comm.allreduce"), (skips, "copy.Barrier"):
        assert (test["cause"]["category"], test["cause"]["rank"]) == ("stall", 1)
        assert "rank 0 waited at test_suite.py" in test["message"]
        assert call in test["message"]


def test_ranks_that_rightly_leave_first_end_no_test(project):
    project.suite(
        """
        import threading
        class SlowToLoad:
            def __reduce__(self): return time.sleep, (2.5,)
        def spin(a, b):
            until = time.process_time() + 1.5
            while time.process_time() < until: pass
            return a + b
        def test_root_of_a_broadcast(): comm.bcast(SlowToLoad() if rank == 0 else None)
        def test_senders_of_a_reduce(): comm.reduce(1, op=spin)
        def test_others_in_a_communicator_of_their_own():
            pair = comm.Split(rank == 2)
            until = time.monotonic() + 2
            while rank < 2 and pair.allreduce(time.monotonic() < until) == 2: pass
        def test_thread_that_joins_later():
            if rank == 1: threading.Timer(4, comm.Barrier).start()
            else: comm.Barrier()
        """,
        ranks=3,
        verify=["collectives"],
    )
    assert project.run().status == 0


@pytest.mark.quick
def test_mpi4py_mismatches_are_named_in_the_test_that_made_them(project):
    project.suite(
        """
        from array import array
        def test_operator():
            comm.Barrier()
            comm.allreduce(1, op=MPI.MAX if rank else MPI.SUM)
        def test_type():
            comm.Dup().Allreduce(MPI.IN_PLACE, array("if"[rank], [1]))
        def test_left_over():
            if rank == 0: comm.bcast("stale")
        def test_next_is_spared():
            assert comm.bcast("fresh") == "fresh"
        def test_hangs():
            comm.Barrier() if rank else comm.gather(1)
        def test_own_error_leads():
            try:
                assert rank == 0, "own error"
                comm.bcast(1)
            finally:
                comm.gather(1, root=0) if rank else None
        def test_legal():
            pair = MPI.INT.Create_contiguous(2).Commit()
            data = array("i", [1, 2])
            comm.Bcast([data, 1, pair] if rank else data)
            comm.Reduce(data if rank else MPI.IN_PLACE, None if rank else data)
            comm.Gatherv(array("d") if rank else data, None if rank else [array("i", data), [2, 0]])
            first, second = comm.Dup(), comm.Dup()
            order = [first.Ibarrier, lambda: second.Ibcast(data)]
            MPI.Request.Waitall([start() for start in order[:: 1 if rank else -1]])
            inter = comm.Split(rank).Create_intercomm(0, comm, 1 - rank)
            inter.bcast(1, root=0 if rank else MPI.ROOT)
            inter.Merge().allreduce(1, op=lambda a, b: a + b)
            if rank:
                with pytest.raises(TypeError) as raised: comm.Bcast("no buffer")
                assert not any("harness" in str(entry.path) for entry in raised.traceback[1:])
            comm.barrier() if rank else comm.Barrier()
        """,
        ranks=2,
        verify=["collectives"],
        timeout=3000,
        grace=0.5,
    )
    run = project.run()
    mismatches = ["test_operator", "test_type", "test_left_over", "test_hangs"]
    assert causes(run) == dict.fromkeys(mismatches, "mismatch") | {
        "test_own_error_leads": "user-code"
    }
    assert run.tests["test_operator"]["message"].endswith(
        "Call 2 on COMM_WORLD differs: rank 0 called allreduce(op=SUM) at test_suite.py:10; "
        "rank 1 called allreduce(op=MAX) at test_suite.py:10"
    )
    assert "rank 1 called Allreduce(dtype=float32)" in run.tests["test_type"]["message"]
    assert "rank 1 finished the test without it" in run.tests["test_left_over"]["message"]
    assert "harness_agent" not in run.stdout


def test_scripts_are_checked_and_do_not_wait_for_a_rank_that_has_ended(project):
    project.script("for _ in range(3 - rank): comm.allreduce(1)", ranks=2, **FOR_EVER)
    project.add("suites", "checked", extends="script", verify=["collectives"])
    project.write("idle.py", "from mpi4py import MPI")
    project.add("suites", "idle", extends="checked", command="python idle.py")
    jobs = project.run().jobs
    plain, checked, idle = (jobs[f"cell/{name}"] for name in ("script", "checked", "idle"))
    assert plain["tests"][0]["message"].startswith("rank 1 finished without joining")
    assert "Call 3 on COMM_WORLD differs" in checked["tests"][0]["message"]
    assert idle["status"] == "failed"


# DDP imports Dynamo, which is slow. A forked child inherits it.
PYTORCH = """
    import torch, torch._dynamo, torch.distributed as dist, torch.multiprocessing as mp
    from torch.nn.parallel import DistributedDataParallel
    def one_more_batch(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(3 - rank): model(torch.ones(2)).sum().backward()
"""
EXTRA_BUCKET = "rank 0 called all_reduce for DDP at test_suite.py:8; rank 1 finished the test"
IN_CHILDREN = """
    def operator(rank):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    def legal(rank):
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
        model = DistributedDataParallel(torch.nn.Linear(2, 2), find_unused_parameters=True)
        with model.join():
            for _ in range(3 - rank): model(torch.ones(2)).sum().backward()
        alone = dist.new_group([0])
        if rank == 0: dist.all_reduce(torch.ones(1), group=alone)
    def work(rank, function, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        function(rank)
        dist.destroy_process_group()
    @pytest.mark.parametrize("function", [operator, one_more_batch, legal])
    def test_in(function, tmp_path):
        mp.start_processes(work, (function, tmp_path / "store"), 2, start_method="fork")
"""


def test_pytorch_is_checked_in_a_test_s_children(project):
    project.with_pytorch()
    project.suite(PYTORCH + IN_CHILDREN, verify=["collectives"], **FOR_EVER)
    run = project.run()
    assert causes(run) == {"test_in[operator]": "mismatch", "test_in[one_more_batch]": "mismatch"}
    assert run.verdicts["test_in[legal]"] == "passed"
    assert "Then: Call" not in run.stdout
    assert EXTRA_BUCKET in run.tests["test_in[one_more_batch]"]["message"]


def test_the_flight_recorder_names_the_call_without_verify(project):
    project.with_pytorch()
    in_ranks = 'dist.init_process_group("gloo")\ndef test_it(): one_more_batch(dist.get_rank())'
    project.write("test_suite.py", HEADER + dedent(PYTORCH) + in_ranks)
    project.add("suites", "it", paths=["test_suite.py"], ranks=2, launcher="torchrun", **FOR_EVER)
    test = project.run().tests["test_it"]
    assert (test["cause"]["category"], test["cause"]["rank"]) == ("mismatch", 1)
    assert EXTRA_BUCKET in test["message"]


def test_a_rank_that_skips_and_destroys_its_group_is_the_cause(project):
    project.with_pytorch()
    code = """
        import torch.distributed as dist
        @pytest.fixture(scope="session", autouse=True)
        def group():
            dist.init_process_group("gloo")
            yield
            dist.destroy_process_group()
        def test_last():
            if dist.get_rank() == 1: pytest.skip()
            dist.barrier()
    """
    project.write("test_suite.py", HEADER + dedent(code))
    project.add("suites", "it", paths=["test_suite.py"], ranks=2, launcher="torchrun", **FOR_EVER)
    test = project.run().tests["test_last"]
    assert test["message"].startswith("rank 1 skipped the test while rank 0 still waited at test_")


@each("docker")
def test_calls_are_compared_across_nodes(place):
    code = """
        def test_alike():
            for _ in range(5000): comm.allreduce(1)
        def test_root(): comm.bcast(1, root=rank)
        def test_after(): assert comm.bcast(2) == 2
    """
    place.project.suite(code, ranks=2, nodes=2, verify=["collectives"])
    run = place.run()
    assert run.verdicts == {"test_alike": "passed", "test_root": "failed", "test_after": "passed"}
    assert "rank 1 called bcast(root=1)" in run.tests["test_root"]["message"]
