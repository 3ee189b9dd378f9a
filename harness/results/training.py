"""The records of training steps in results.json."""

from dataclasses import dataclass

# Only this many of a test's models are stored, and so compared with another run.
MAX_STORED = 16


@dataclass(frozen=True)
class Step:
    """One optimizer step on one rank. A figure is None if it is unknown or not finite."""

    # From 1. Step 0 has only the weights from before the first step.
    number: int
    loss: float | None = None
    # Of the gradients that the optimizer was given, after any allreduce and before its own
    # clipping. The first is over the weights that all ranks share, and the second over the rest.
    gradient_norm: float | None = None
    local_gradient_norm: float | None = None
    # A weighted sum of the model's inputs, and their rows. Both add up over ranks, in any order.
    batch: float | None = None
    rows: int | None = None
    # The norm of the shared weights after the step, and a few sums that each take a share of them.
    # Only the first steps of a model's first rank have the sums.
    weight_norm: float | None = None
    sketch: tuple[float, ...] = ()
    # Sums like `batch`: of the targets that the framework's own loss functions were given, each
    # times its row of the inputs, and in PyTorch of the model's outputs.
    labels: float | None = None
    outputs: float | None = None


@dataclass(frozen=True)
class Series:
    """One rank's recorded steps: the first ten, then ever fewer, and the last."""

    rank: int
    steps: tuple[Step, ...]

    @property
    def count(self) -> int:
        return self.steps[-1].number if self.steps else 0


@dataclass(frozen=True)
class Parting:
    """Where the ranks' weights first differed: after step `agreed`, and by step `differed`."""

    agreed: int
    differed: int
    odd_ranks: tuple[int, ...]


@dataclass(frozen=True)
class Training:
    """What one optimizer did in one test, on each rank that has it."""

    test: str
    attempt: int
    # Such as "PyTorch" and "Adam".
    framework: str
    optimizer: str
    world_size: int
    # How many numbers the shared weights hold, and the least precise type that is computed in:
    # float64, float32, tf32, float16 or bfloat16.
    size: int
    precision: str
    # Any of "dropout", "batch-norm" and "sharded".
    traits: tuple[str, ...]
    series: tuple[Series, ...]
    parting: Parting | None = None
    # The least precise type that a weight is kept in.
    weight_type: str = "float32"
