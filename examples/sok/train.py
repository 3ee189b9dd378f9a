"""Start the benchmark's main.py with this script's arguments. Run it in the benchmark's folder."""

import builtins
import runpy
import sys

import horovod.tensorflow as hvd
import tensorflow as tf

if __name__ == "__main__":
    # SOK takes every GPU that it sees. The benchmark's hvd_wrapper.sh would leave each rank one,
    # but does nothing when CUDA_VISIBLE_DEVICES is set, as it is under the harness.
    hvd.init()
    gpus = tf.config.list_physical_devices("GPU")
    if hvd.local_rank() >= len(gpus):
        sys.exit(f"SOK needs a GPU for each rank, and TensorFlow sees {len(gpus)}.")
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

    # model.py reads the name `amp`, which nothing defines.
    builtins.amp = "--amp" in sys.argv
    sys.path.insert(0, ".")
    runpy.run_path("main.py", run_name="__main__")
