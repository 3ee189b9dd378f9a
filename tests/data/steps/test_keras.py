"""Right and wrong training in Keras with Horovod, on 2 ranks. No test asserts that they agree."""

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras
from tensorflow.python.keras.optimizer_v2 import gradient_descent

ALONE = [hvd.ProcessSet([0]), hvd.ProcessSet([1])]
hvd.init(process_sets=ALONE)
RANK = hvd.rank()
IS_KERAS_3 = hasattr(keras, "ops")
keras_2 = pytest.mark.skipif(IS_KERAS_3, reason="Horovod lacks this under Keras 3")


def network(seed=0, *more):
    keras.utils.set_random_seed(seed)
    first = keras.layers.Dense(40, "tanh", name="first")
    return keras.Sequential([keras.Input([8]), first, *more, keras.layers.Dense(2, name="last")])


def data(steps, rank=RANK):
    inputs = np.random.default_rng(rank).normal(size=(4 * steps, 8)).astype("float32")
    return inputs, np.zeros((len(inputs), 2), "float32")


def fit(model, optimizer=None, steps=3, callbacks=(), batches=None, **settings):
    model.compile(
        optimizer or hvd_keras.DistributedOptimizer(keras.optimizers.SGD()), "mse", **settings
    )
    batches = batches or data(steps)
    model.fit(*batches, batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks))


def stepper(model, optimizer, averages=True):
    def step(inputs):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(inputs, training=True) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        if averages:
            gradients = [hvd.allreduce(gradient) for gradient in gradients]
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss, tf.linalg.global_norm(gradients)

    return step


def test_fit():
    fit(network(), steps=40)


def test_figures():
    """The record is compared with what this test computes itself."""
    step = tf.function(stepper(network(), keras.optimizers.Adam(clipnorm=1e-3)))
    loss, norm = step(data(1)[0])
    print(f"figures of rank {RANK}: {float(loss)} {float(norm)}")


def test_eager_late_drift():
    model = network()
    step = stepper(model, keras.optimizers.SGD())
    for number in range(1, 20):
        step(data(1)[0])
        if number == 17 and RANK == 1:
            kernel = model.layers[0].kernel
            kernel.assign_add(np.eye(8, 40, 39, "float32") * 1e-6)


def test_no_broadcast():
    step = tf.function(stepper(network(seed=RANK), keras.optimizers.SGD()))
    step(data(1)[0])


def test_xla_without_average():
    fit(network(), keras.optimizers.SGD(), jit_compile=True)


def test_steps_per_execution_without_average():
    fit(network(), keras.optimizers.SGD(), steps=8, steps_per_execution=4)


def test_loss_scale_and_same_batch():
    model = network(0, keras.layers.Dense(4, dtype="mixed_float16"))
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD())
    fit(model, optimizer, batches=data(3, rank=0))


def test_sparse_gradients():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([], dtype="int32"), keras.layers.Embedding(50, 4)])
    step = tf.function(stepper(model, keras.optimizers.SGD()))
    for number in range(2):
        step(tf.constant([number, RANK, 7]))


def test_frozen_weights_differ():
    model = network()
    model.layers[0].trainable = False
    model.layers[0].bias.assign_add(np.full(40, RANK, "float32"))
    stepper(model, keras.optimizers.SGD())(data(1)[0])


@pytest.mark.parametrize("averages", [True, False], ids=["averaged", "local"])
def test_session(averages):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight = tf.compat.v1.get_variable("weight", initializer=tf.ones([3]))
        optimizer = tf.compat.v1.train.AdamOptimizer(0.1)
        if averages:
            optimizer = hvd.DistributedOptimizer(optimizer)
        step = optimizer.minimize(tf.reduce_sum((weight - 3 * RANK) ** 2))
        session.run(tf.compat.v1.global_variables_initializer())
        for _ in range(12):
            session.run(step)


@pytest.mark.parametrize("how", ["sparse", "callable", "condition"])
def test_session_without_average(how):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight = tf.compat.v1.get_variable("weight", initializer=tf.ones([3]))
        used = tf.gather(weight, [RANK]) if how == "sparse" else weight
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.1)
        pairs = optimizer.compute_gradients(tf.reduce_sum((used - 3 * RANK) ** 2))
        if how == "condition":
            is_due = tf.compat.v1.placeholder_with_default(True, [])
            step = tf.cond(is_due, lambda: optimizer.apply_gradients(pairs), tf.no_op)
        else:
            step = optimizer.apply_gradients(pairs)
        session.run(tf.compat.v1.global_variables_initializer())
        if how == "callable":
            session.make_callable(step)()
        else:
            session.run(step)


def test_partial_run():
    stepper(network(), keras.optimizers.SGD())(data(1)[0])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight = tf.compat.v1.get_variable("weight", initializer=tf.ones([3]))
        step = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(weight**2)
        with tf.control_dependencies([step]):
            done = tf.constant(1)
        session.run(weight.initializer)
        session.partial_run(session.partial_run_setup(done), done)


@pytest.mark.parametrize("averages", [True, False], ids=["averaged", "local"])
@pytest.mark.parametrize("kind", ["v1", "copy"])
def test_tensorflows_own_optimizers(kind, averages):
    make = tf.compat.v1.train.AdamOptimizer if kind == "v1" else gradient_descent.SGD
    optimizer = make(0.1)
    weight = tf.Variable([1.0, 2.0], name="weight")
    gradient = tf.fill([2], 1.0 if averages else RANK - 0.5)

    def step():
        optimizer.apply_gradients([(gradient, weight)])

    step()
    tf.function(step)()


def train_baseline():
    fit(network(), keras.optimizers.SGD())


def test_declared_baseline():
    train_baseline()


@pytest.mark.parametrize("order", [1, -1], ids=["in-order", "reversed"])
def test_labels(order):
    inputs, _ = data(1, rank=0)
    fit(network(), keras.optimizers.SGD(), batches=(inputs, inputs[::order, :2]))


@keras_2
@pytest.mark.parametrize("averages", [True, False], ids=["averaged", "local"])
def test_fit_in_a_session(averages):
    with tf.Graph().as_default(), tf.compat.v1.Session():
        optimizer = keras.optimizers.legacy.RMSprop()
        if averages:
            optimizer = hvd_keras.DistributedOptimizer(optimizer)
        fit(network(), optimizer, steps=12, metrics=["mae"])


@keras_2
def test_broadcast_callback():
    model = network(RANK, keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
    fit(model, callbacks=[hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0)])


@keras_2
def test_legacy_optimizer_with_accumulation():
    legacy = keras.optimizers.legacy.Adam()
    fit(network(), hvd_keras.DistributedOptimizer(legacy, backward_passes_per_step=2), steps=6)


@keras_2
def test_legacy_optimizer_without_average():
    fit(network(), keras.optimizers.legacy.SGD())


@keras_2
def test_local_variables():
    model = network()
    optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.SGD())
    for variable in model.layers[0].trainable_weights:
        optimizer.register_local_var(variable)
    fit(model, optimizer)


@keras_2
def test_process_sets():
    model = network()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(data(1)[0]))
    tape = hvd.DistributedGradientTape(tape, process_set=ALONE[RANK])
    gradients = tape.gradient(loss, model.trainable_variables)
    keras.optimizers.SGD().apply_gradients(zip(gradients, model.trainable_variables, strict=True))


@keras_2
def test_a_training_function_can_be_saved(tmp_path):
    module = tf.Module()
    module.model = network()
    module.optimizer = keras.optimizers.legacy.SGD()
    step = stepper(module.model, module.optimizer, averages=False)
    module.step = tf.function(step, input_signature=[tf.TensorSpec([4, 8])])
    module.step(data(1, rank=0)[0])
    tf.saved_model.save(module, str(tmp_path))
