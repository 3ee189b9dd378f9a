"""Silent faults from public reports, rebuilt for Keras with Horovod, as in test_pytorch.py."""

import horovod.tensorflow
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

pytestmark = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "fixed"])
BATCH = 16
hvd.init()


def network():
    keras.utils.set_random_seed(0)
    layers = [keras.Input([8]), keras.layers.Dense(16, "tanh"), keras.layers.Dense(4)]
    return keras.Sequential(layers)


def batches(count):
    """Return this rank's share of each global batch."""
    inputs = np.random.default_rng(1).normal(size=(count * BATCH, 8)).astype("float32")
    own = inputs[hvd.rank() :: hvd.size()]
    return tf.data.Dataset.from_tensor_slices((own, np.sin(own[:, :4]))).batch(BATCH // hvd.size())


def test_gradients_from_outside_horovod(faulty):
    """deepmodeling/deepmd-kit#1104"""
    model = network()
    optimizer = keras.optimizers.Adam()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        if not faulty:
            tape = horovod.tensorflow.DistributedGradientTape(tape)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    for x, y in batches(20):
        step(x, y)


def test_learning_rate_lowered_on_one_rank(faulty):
    """horovod/horovod#1095"""
    model = network()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.05)), "mse")
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    ]
    if hvd.rank() == 0 or not faulty:
        callbacks.append(keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=0.05))
    model.fit(batches(20), epochs=6, callbacks=callbacks, verbose=0)


def test_resumed_with_a_plain_optimizer(faulty, tmp_path):
    """horovod/horovod#1920"""
    model = network()
    model.compile(keras.optimizers.legacy.SGD(0.05), "mse")
    model.save(tmp_path / "model.h5")
    model = keras.models.load_model(tmp_path / "model.h5")
    if not faulty:
        model.compile(hvd.DistributedOptimizer(model.optimizer), "mse")
    model.fit(batches(20), callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)], verbose=0)
