"""Horovod's collectives give what MPI itself gives."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf
from ranks import RANK, SIZE, assert_close, data_of, data_of_all


class MpiReference:
    def __init__(self):
        from mpi4py import MPI

        self.world = MPI.COMM_WORLD

    def sum(self, make):
        mine = make(RANK)
        total = np.empty_like(mine)
        self.world.Allreduce(mine, total)
        return total

    def gather(self, make):
        return self.world.allgather(make(RANK))

    def broadcast(self, make, root):
        return self.world.bcast(make(RANK), root)

    def exchange(self, make):
        return self.world.alltoall(make(RANK))


class LocalReference:
    """With Gloo there is no MPI, so each rank works out the data of all."""

    def sum(self, make):
        return sum(self.gather(make))

    def gather(self, make):
        return [make(rank) for rank in range(SIZE)]

    def broadcast(self, make, root):
        return make(root)

    def exchange(self, make):
        return [parts[RANK] for parts in self.gather(make)]


@pytest.fixture(scope="module")
def reference():
    return MpiReference() if hvd.mpi_enabled() else LocalReference()


def test_every_rank_takes_part():
    assert SIZE > 1, "These tests need two ranks or more"
    assert hvd.allgather([RANK]).numpy().tolist() == list(range(SIZE))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_allreduce_sums(reference, dtype):
    def make(rank):
        return (100 * data_of(rank, 5, 3)).astype(dtype)

    total = hvd.allreduce(make(RANK), op=hvd.Sum)
    assert total.dtype == dtype
    np.testing.assert_allclose(total, reference.sum(make), atol=1e-3)


def test_allreduce_averages(reference):
    def make(rank):
        return data_of(rank, 300_000)

    assert_close(hvd.allreduce(make(RANK)), reference.sum(make) / SIZE)


def test_grouped_allreduce_keeps_its_tensors_apart(reference):
    makers = [lambda rank, length=length: data_of(rank, length) for length in (1, 7, 64)]
    totals = hvd.grouped_allreduce([tf.constant(make(RANK)) for make in makers], op=hvd.Sum)
    for total, make in zip(totals, makers):
        assert_close(total, reference.sum(make))


def test_allgather_takes_unequal_lengths(reference):
    def make(rank):
        return data_of(rank, rank + 1, 2)

    assert_close(hvd.allgather(make(RANK)), np.concatenate(reference.gather(make)))


def test_broadcast_from_the_last_rank(reference):
    def make(rank):
        return data_of(rank, 4, 4)

    assert_close(hvd.broadcast(make(RANK), SIZE - 1), reference.broadcast(make, SIZE - 1))


def test_alltoall_takes_unequal_splits(reference):
    def make(rank):
        return [data_of(rank * SIZE + peer, rank + peer + 1) for peer in range(SIZE)]

    parts, expected = make(RANK), reference.exchange(make)
    received, lengths = hvd.alltoall(np.concatenate(parts), splits=[len(part) for part in parts])
    assert lengths.numpy().tolist() == [len(part) for part in expected]
    assert_close(received, np.concatenate(expected))


def test_gradient_tape_averages():
    weights = tf.Variable(tf.zeros(6))

    @tf.function(autograph=False)
    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights * data_of(RANK, 6))
        return hvd.DistributedGradientTape(tape).gradient(loss, [weights])[0]

    assert_close(gradient(), data_of_all(6).mean(axis=0), "The gradients were not averaged")


def test_convolution():
    """Horovod's own Keras tests have none, so they pass with a cuDNN that is too old."""
    images, kernel = data_of(RANK, 2, 6, 6, 3), data_of(SIZE, 3, 3, 3, 4)
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), axis=(1, 2))
    expected = np.einsum("nhwcij,ijco->nhwo", windows, kernel)
    assert_close(tf.nn.conv2d(images, kernel, strides=1, padding="VALID"), expected)
