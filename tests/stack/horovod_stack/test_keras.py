"""Horovod's optimizers, callbacks and layers keep the ranks of a Keras model in step."""

import horovod.tensorflow as hvd_tf
import horovod.tensorflow.keras as hvd
import numpy as np
import pytest
import tensorflow as tf
from ranks import RANK, SIZE, assert_close, assert_same_on_all_ranks, data_of, data_of_all

RATE = 0.1
INPUTS, TARGETS = data_of(RANK, 8, 3), np.ones((8, 1), "float32")


def linear_model(optimizer, start=0.0):
    kernel = tf.keras.initializers.Constant(start)
    dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer=kernel)
    model = tf.keras.Sequential([tf.keras.Input((3,)), dense])
    model.compile(optimizer=optimizer, loss="mse")
    # Still a graph, but AutoGraph does not spend 20 s rewriting the source of tf-keras.
    model.train_step = tf.autograph.experimental.do_not_convert(model.train_step)
    return model


def fit(model, *callbacks, epochs=1, targets=TARGETS):
    return model.fit(
        INPUTS, targets, batch_size=8, epochs=epochs, callbacks=[*callbacks], verbose=0
    )


def sgd(family):
    optimizers = tf.keras.optimizers.legacy if family == "legacy" else tf.keras.optimizers
    return optimizers.SGD(RATE)


@pytest.mark.parametrize("family", ["legacy", "current"])
def test_optimizer_applies_the_average_gradient(family):
    model = linear_model(hvd.DistributedOptimizer(sgd(family)))
    fit(model)
    # From zero weights and targets of one, the gradient of the error is -2 times the mean input.
    expected = 2 * RATE * data_of_all(8, 3).mean(axis=(0, 1))
    assert_close(model.get_weights()[0][:, 0], expected, "The gradients were not averaged")


def test_weights_are_equal_after_fit():
    model = linear_model(hvd.DistributedOptimizer(tf.keras.optimizers.Adam(RATE)))
    fit(model, epochs=3)
    assert np.abs(model.get_weights()[0]).max() > 0, "Training changed nothing"
    assert_same_on_all_ranks(model.get_weights(), "weights")


def test_plain_wrapper_takes_a_legacy_optimizer():
    """`horovod.tensorflow` has a wrapper of its own, with its own test of an optimizer's type."""
    optimizer = hvd_tf.DistributedOptimizer(tf.keras.optimizers.legacy.SGD(1.0))
    weights = tf.Variable(tf.zeros(3))
    optimizer.minimize(lambda: tf.reduce_sum(weights * data_of(RANK, 3)), [weights])
    assert_close(weights.numpy(), -data_of_all(3).mean(axis=0), "The gradients were not averaged")


def test_broadcast_callback_spreads_the_root_weights():
    model = linear_model(tf.keras.optimizers.SGD(0.0), start=RANK + 1.0)
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(SIZE - 1))
    assert_close(model.get_weights()[0], SIZE)


def test_metric_callback_averages_the_loss():
    model = linear_model(tf.keras.optimizers.SGD(0.0))
    history = fit(model, hvd.callbacks.MetricAverageCallback(), targets=TARGETS * RANK)
    assert_close(history.history["loss"], [np.mean(np.arange(SIZE) ** 2)])


def test_warmup_callback_reaches_the_full_rate():
    model = linear_model(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(RATE)))
    # Horovod's momentum correction works with legacy optimizers only.
    warmup = hvd.callbacks.LearningRateWarmupCallback(
        RATE, warmup_epochs=2, steps_per_epoch=1, momentum_correction=False
    )
    history = fit(model, warmup, epochs=2)
    assert_close(history.history["lr"], [RATE * (SIZE + 1) / (2 * SIZE), RATE])


def test_sync_batch_normalization_uses_every_rank():
    everything = data_of_all(8, 3)
    mean, variance = everything.mean(axis=(0, 1)), everything.var(axis=(0, 1))
    layer = hvd_tf.SyncBatchNormalization(epsilon=1e-3)
    normalized = layer(tf.constant(INPUTS), training=True)
    assert_close(normalized, (INPUTS - mean) / np.sqrt(variance + 1e-3))
