"""Elastic training in which one worker dies. Each survivor leaves a record in the given folder."""

import json
import os
import signal
import sys
from pathlib import Path

import horovod.tensorflow as hvd
import tensorflow as tf

STEPS, FATAL_STEP, DOOMED_HOST = 12, 5, "127.0.0.1"
TARGET = 3.0

hvd.init()
weight = tf.Variable(0.0)


@hvd.elastic.run
def train(state):
    while state.step < STEPS:
        # Only the average of the ranks' targets is the true one.
        own_target = TARGET + hvd.rank() - (hvd.size() - 1) / 2
        with tf.GradientTape() as tape:
            loss = tf.square(weight - own_target)
        # This half of a step is lost with the worker, so the others have to undo it.
        weight.assign_add(100.0)
        if state.step == FATAL_STEP and os.environ["HOROVOD_HOSTNAME"] == DOOMED_HOST:
            os.kill(os.getpid(), signal.SIGKILL)
        (gradient,) = hvd.DistributedGradientTape(tape).gradient(loss, [weight])
        weight.assign_sub(100.0 + 0.125 * gradient)
        state.sizes = [*state.sizes, hvd.size()]
        state.step += 1
        state.commit()


state = hvd.elastic.TensorFlowState([weight], step=0, sizes=[])
train(state)
record = {"sizes": state.sizes, "weight": float(weight)}
Path(sys.argv[1], f"rank-{hvd.rank()}.json").write_text(json.dumps(record))
