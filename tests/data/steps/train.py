"""Time 1,000 steps of 4.2 million weights in batches of 64. The argument names a function here."""

import sys
import time

STEPS = 1000
ROWS = 64
WIDTH = 1024
LAYERS = 4


def pytorch():
    import torch

    torch.distributed.init_process_group("gloo")
    layers = []
    for _ in range(LAYERS):
        layers += [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    inputs, targets = torch.randn(2, ROWS, WIDTH)
    began = time.monotonic()
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    # The last weights are read when the optimizer goes.
    del optimizer
    print(f"trained in {time.monotonic() - began:.3f} s")
    torch.distributed.destroy_process_group()


def keras():
    import horovod.tensorflow.keras as hvd
    import tensorflow as tf

    hvd.init()
    layers = [tf.keras.layers.Dense(WIDTH, "tanh") for _ in range(LAYERS)]
    model = tf.keras.Sequential([tf.keras.Input([WIDTH]), *layers])
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.Adam(1e-4)), "mse")
    batch = tuple(tf.random.normal([2, ROWS, WIDTH]))
    batches = tf.data.Dataset.from_tensors(batch).repeat(STEPS)
    began = time.monotonic()
    model.fit(batches, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)], verbose=0)
    print(f"trained in {time.monotonic() - began:.3f} s")


globals()[sys.argv[1]]()
