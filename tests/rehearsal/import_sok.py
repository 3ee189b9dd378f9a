"""Load SOK's compiled libraries on each rank. Its kernels are for GPUs only, so none is run."""

import horovod.tensorflow as hvd
import sparse_operation_kit as sok
from tensorflow.python.framework import kernels

hvd.init()
sok.init()
for op in ("DummyVarSparseRead", "LookupForwardDynamic"):
    devices = {kernel.device_type for kernel in kernels.get_registered_kernels_for_op(op).kernel}
    assert "GPU" in devices, f"SOK registered no GPU kernel for {op}"
