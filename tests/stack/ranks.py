"""What every stack test needs: Horovod started, one GPU per rank, and a view of all ranks."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()

_gpus = tf.config.list_physical_devices("GPU")
if _gpus:
    _own = _gpus[hvd.local_rank() % len(_gpus)]
    tf.config.set_visible_devices(_own, "GPU")
    tf.config.experimental.set_memory_growth(_own, True)
# Without these, TFRA lists the machine's devices, which makes the first GPU every rank's GPU:0.
DEVICES = ["/GPU:0" if _gpus else "/CPU:0"]
# TensorFloat-32 would round too coarsely for comparisons with NumPy.
tf.config.experimental.enable_tensor_float_32_execution(False)


def data_of(rank, *shape):
    """Each rank has other numbers, and any rank can work out those of another."""
    return np.random.RandomState(rank).uniform(-1, 1, shape).astype("float32")


def data_of_all(*shape):
    return np.stack([data_of(rank, *shape) for rank in range(SIZE)])


def assert_close(actual, expected, message="The values are wrong"):
    try:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    except AssertionError as error:
        # Reports show the first line, and NumPy's says only that something differs.
        raise AssertionError(f"{message}{error}") from None


def assert_same_on_all_ranks(arrays, what):
    flat = np.concatenate([np.ravel(array) for array in arrays])
    gathered = hvd.allgather(flat[None]).numpy()
    assert np.isfinite(gathered).all(), f"The {what} are not finite"
    spread = np.abs(gathered - gathered[0]).max()
    assert spread < 1e-6, f"The ranks' {what} differ, by up to {spread:.2g}"
