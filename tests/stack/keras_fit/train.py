"""A plain `model.fit` under Horovod. It asserts nothing: the suite's `verify` judges it.

Every cell and any number of ranks get the same first weights and the same global batches.
"""

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

FEATURES, GLOBAL_BATCH, STEPS = 8, 48, 12

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
tf.config.experimental.enable_tensor_float_32_execution(False)

random = np.random.RandomState(0)
inputs = random.normal(size=(STEPS * GLOBAL_BATCH, FEATURES)).astype("float32")
targets = np.sin(inputs).sum(axis=1, keepdims=True)

layers = tf.keras.layers
model = tf.keras.Sequential(
    [tf.keras.Input((FEATURES,)), layers.Dense(16, activation="tanh"), layers.Dense(1)]
)
# One seed gives Keras 2 and Keras 3 different weights.
model.set_weights([random.normal(scale=0.3, size=array.shape) for array in model.get_weights()])
model.compile(optimizer=hvd.DistributedOptimizer(tf.keras.optimizers.Adam(0.01)), loss="mse")

own = slice(hvd.rank(), None, hvd.size())
batch_size = GLOBAL_BATCH // hvd.size()
model.fit(inputs[own], targets[own], batch_size=batch_size, shuffle=False, verbose=2)
