"""TFRA's dynamic embeddings hold the right values, on one rank and across all."""

import itertools

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf
from ranks import DEVICES, RANK, SIZE, assert_close, assert_same_on_all_ranks, data_of, data_of_all
from tensorflow.python.client import device_lib
from tensorflow_recommenders_addons import dynamic_embedding as de

WIDTH = 4
# Far apart, as hashed features are, and spread evenly over up to 12 ranks.
KEYS = np.arange(12, dtype="int64") * (2**40 + 1) + 7
VALUES = data_of(99, len(KEYS), WIDTH)

_serial_numbers = itertools.count()


@pytest.fixture(autouse=True)
def _no_listing_of_devices(monkeypatch):
    """On GPUs, a listing stops every rank but the first. This shows it on a CPU too."""

    def refuse(*_arguments):
        raise AssertionError("TFRA listed the machine's devices. Give the table `devices=`")

    monkeypatch.setattr(device_lib, "list_local_devices", refuse)


def new_table():
    return de.get_variable(
        f"table{next(_serial_numbers)}", dim=WIDTH, initializer=-1.0, devices=DEVICES
    )


def train_one_step(optimizer):
    """Return dense weights and embeddings whose gradients are this rank's data."""
    optimizer = de.DynamicEmbeddingOptimizer(optimizer, synchronous=True)
    layer = de.keras.layers.Embedding(
        WIDTH,
        initializer=tf.keras.initializers.Zeros(),
        devices=DEVICES,
        name=f"layer{next(_serial_numbers)}",
    )
    dense = tf.Variable(tf.zeros(WIDTH))
    with tf.GradientTape() as tape:
        rows = layer(tf.constant(KEYS[:2]))
        loss = tf.reduce_sum(rows * data_of(RANK, 2, WIDTH))
        loss += tf.reduce_sum(dense * data_of(RANK, WIDTH))
    variables = [dense, layer.shadow]
    optimizer.apply_gradients(list(zip(tape.gradient(loss, variables), variables)))
    return dense.numpy(), layer.params.lookup(KEYS[:2]).numpy()


def test_lookup_returns_what_was_stored():
    table = new_table()
    table.upsert(KEYS[:8], VALUES[:8])
    table.remove(KEYS[:2])
    expected = np.full_like(VALUES, -1)
    expected[2:8] = VALUES[2:8]
    assert_close(table.lookup(KEYS), expected)
    assert table.size() == 6


def test_synchronous_training_combines_dense_gradients():
    dense, rows = train_one_step(tf.keras.optimizers.legacy.SGD(1.0))
    assert_close(dense, -data_of_all(WIDTH).sum(axis=0), "The gradients were not summed")
    assert_close(rows, -data_of(RANK, 2, WIDTH))


def test_wraps_adam():
    dense, rows = train_one_step(tf.keras.optimizers.Adam(0.5))
    assert_same_on_all_ranks([dense], "dense weights")
    # Adam's first step is the learning rate, against the gradient's sign.
    np.testing.assert_allclose(rows, -0.5 * np.sign(data_of(RANK, 2, WIDTH)), atol=1e-3)


def test_all_to_all_embedding_reads_other_ranks():
    layer = de.keras.layers.HvdAllToAllEmbedding(
        embedding_size=WIDTH,
        initializer=tf.keras.initializers.Zeros(),
        mpi_size=SIZE,
        devices=DEVICES,
        name="all_to_all",
        kv_creator=de.CuckooHashTableCreator(saver=de.FileSystemSaver(SIZE, RANK)),
    )
    keys = np.arange(4 * SIZE, dtype="int64")
    values, is_mine = data_of(99, len(keys), WIDTH), keys % SIZE == RANK
    layer.params.upsert(keys[is_mine], values[is_mine])
    asked = np.roll(keys, RANK)[: 3 * SIZE]
    assert_close(layer(tf.constant(asked)), values[asked])
    assert hvd.allreduce(layer.params.size(), op=hvd.Sum) == len(keys)


def test_save_and_restore(tmp_path):
    table = new_table()
    table.upsert(KEYS, VALUES)
    checkpoint = tf.train.Checkpoint(table=table)
    path = checkpoint.save(str(tmp_path / "table"))
    table.clear()
    assert table.size() == 0
    checkpoint.restore(path)
    assert_close(table.lookup(KEYS), VALUES)
