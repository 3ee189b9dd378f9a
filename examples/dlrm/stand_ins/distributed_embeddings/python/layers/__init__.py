"""Stands in for NVIDIA's distributed-embeddings, which is not on PyPI.

DLRM always imports these two modules, but uses them only to train on several GPUs. So any use is
an error that says why.
"""

from typing import NoReturn


class _Absent:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"examples/dlrm's stand-in for distributed-embeddings has no {name}. "
            "Install the real library to train on several ranks."
        )


dist_model_parallel = embedding = _Absent()
