"""Which stuck rank holds the others up, from stacks as the libraries really leave them."""

import pytest

from harness.agent.process_events import Frame
from harness.verdicts.attempt.stacks import ranks_elsewhere

SITE = "/venv/lib/python3.11/site-packages"


def stack(source, *library):
    """Put frames of libraries, innermost first, below one line of a test."""
    inner = [Frame(f"{SITE}/{file}", 1, function, line) for file, function, line in library]
    return [[*inner, Frame("tests/horovod/test_it.py", len(source), "test_it", source)]]


DDP_FORWARD = ("torch/nn/parallel/distributed.py", "forward", "self._run_ddp_forward(*inputs)")
EXECUTE = ("tensorflow/python/eager/execute.py", "quick_execute", "tensors = TFE_Py_Execute(")
IN_COLLECTIVE = {
    "mpi4py": stack("comm.allreduce(1)"),
    "horovod": stack("sync(model)", EXECUTE, ("horovod/tensorflow/mpi_ops.py", "broadcast", "")),
    "horovod-join": stack("hvd.join()"),
    "torch": stack("dist.recv(t, 0)", ("torch/distributed/distributed_c10d.py", "recv", "")),
    "ddp-start": stack("DDP(model)", ("torch/distributed/utils.py", "_verify_param_shape", "")),
    "ddp-buffers": stack("model(x)", DDP_FORWARD),
}
MAYBE_WAITING = {
    "backward": stack("loss.backward()", ("torch/autograd/graph.py", "_engine_run_backward", "")),
    "nccl-result": stack("print(loss.item())"),
    "cuda": stack("sync()", ("torch/cuda/__init__.py", "synchronize", "")),
    "async": stack("w.wait()"),
    "mpi-request": stack("MPI.Request.Waitall(all)"),
    "mpi-receive": stack("w.recv(source=0)"),
    "graph": stack("model.fit(data)", EXECUTE),
}
ELSEWHERE = {
    "sleep": stack("time.sleep(9999)"),
    "hvd-size": stack("save(model, hvd.size(), hvd.rank())", ("keras/saving.py", "save", "")),
    "hvd-size-in-a-library": stack("save()", ("tfra/models.py", "save", "write(hvd.size())")),
    "inside-hvd-size": stack("while hvd.size(): pass", ("horovod/common/basics.py", "size", "")),
    "get-rank": stack("spin()", ("torch/distributed/distributed_c10d.py", "get_rank", "")),
    "numpy-broadcast": stack("slow(np.broadcast_to(a, shape))"),
    "model-under-ddp": stack(
        "model(x)", ("torch/nn/modules/linear.py", "forward", ""), DDP_FORWARD
    ),
}


@pytest.mark.parametrize("suspect", [*ELSEWHERE, *MAYBE_WAITING])
@pytest.mark.parametrize("waiter", IN_COLLECTIVE)
def test_a_rank_in_a_collective_is_not_blamed(waiter, suspect):
    waiting = IN_COLLECTIVE[waiter]
    other = (ELSEWHERE | MAYBE_WAITING)[suspect]
    assert ranks_elsewhere({0: other, 1: waiting}, []) == [0]
    assert ranks_elsewhere({0: waiting, 1: other, 2: other}, []) == [1, 2]


@pytest.mark.parametrize("suspect", ELSEWHERE)
@pytest.mark.parametrize("waiter", MAYBE_WAITING)
def test_a_rank_that_waits_for_a_result_is_blamed_last(waiter, suspect):
    assert ranks_elsewhere({0: ELSEWHERE[suspect], 1: MAYBE_WAITING[waiter]}, []) == [0]


def test_a_rank_that_ran_out_of_batches_holds_up_ddp():
    assert ranks_elsewhere({0: MAYBE_WAITING["backward"]}, finished=[1]) == [1]
    assert ranks_elsewhere({0: MAYBE_WAITING["cuda"]}, finished=[1]) == [0]


def test_on_a_tie_no_rank_is_blamed():
    here = stack("time.sleep(9)")
    there = stack("exchange(halo)")
    assert ranks_elsewhere({0: here, 1: there}, []) == []
    assert ranks_elsewhere({0: here, 1: there, 2: there}, []) == [0]
