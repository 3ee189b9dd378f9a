"""Read an optimizer's TensorFlow variables, and leave each step's figures in a variable of ours."""

from __future__ import annotations

import contextlib
import importlib
import math
import zlib
from typing import Any, NamedTuple, Sequence

from ...check_events import Weight
from .arrays import np, read_arrays
from .record import (
    COLUMN_FACTOR,
    FIRST_STEPS,
    SAMPLE_SIZE,
    Reading,
    sample_stride,
)

tf: Any = importlib.import_module("tensorflow")
_variables: Any = importlib.import_module("tensorflow.python.ops.resource_variable_ops")

FIGURES = (
    "gradient_norm",
    "local_gradient_norm",
    "gradient_sum",
    "batch",
    "rows",
    "labels",
    "loss",
)
_SAMPLED_ROWS = 4


class Batch(NamedTuple):
    """The inputs of one call of a model, and what the losses that followed it were given."""

    inputs: list[Any]
    labels: list[Any]


class TensorFlowWeights:
    """The variables that one optimizer trains, and the frozen ones of their model.

    It lasts as long as the optimizer, since compiled functions hold its three variables. `add_step`
    runs, or is traced, after each step. The other methods read outside of any graph.
    """

    def __init__(
        self,
        framework: str,
        variables: Sequence[Any],
        described: list[Weight],
        is_distributed: bool,
        trained: dict[int, bool],
    ) -> None:
        """A variable is None if it is never read. `trained` says which have sparse gradients."""
        self.framework = framework
        self.described = described
        self.is_distributed = is_distributed
        self._variables = variables
        self._sampled = {
            number: is_sparse
            for number, is_sparse in trained.items()
            if variables[number] is not None and variables[number].shape.num_elements()
        }
        device = next((variables[number].device for number in self._sampled), None)
        is_wide = any(variables[number].dtype == tf.float64 for number in self._sampled)
        sample_type = tf.float64 if is_wide else tf.float32
        with _eagerly(), tf.device(device):
            self.counter = _new_variable(0, tf.int64)
            # A row for each of the first steps and one for the latest: its number and figures.
            self._figures = _new_variable(np.zeros((FIRST_STEPS + 1, len(FIGURES) + 1)), tf.float64)
            self._sample = _new_variable(np.zeros((len(self._sampled), SAMPLE_SIZE)), sample_type)

    def add_step(self, figures: Any) -> None:
        """`figures` is what `measure` returned before the step."""
        number = self.counter.assign_add(1)
        if figures is not None:
            row = tf.concat([[tf.cast(number, tf.float64)], figures], 0)
            slots = tf.range(1, FIRST_STEPS + 2, dtype=tf.int64)[:, None]
            is_its_row = tf.equal(slots, tf.minimum(number, FIRST_STEPS + 1))
            self._figures.assign(tf.where(is_its_row, row, self._figures), read_value=False)
        if self._sampled:
            self._sample.assign(self._take_sample(), read_value=False)

    def measure(self, shared: list[Any], local: list[Any], batches: list[Batch], loss: Any) -> Any:
        """Compute the figures of the coming step. All but the loss are NaN unless it is due."""
        number = self.counter + 1
        is_power_of_two = tf.equal(tf.bitwise.bitwise_and(number, number - 1), 0)
        unknown = tf.fill([len(FIGURES) - 1], _nan())
        figures = tf.cond(
            tf.logical_or(number <= FIRST_STEPS, is_power_of_two),
            tf.autograph.experimental.do_not_convert(lambda: _figures_of(shared, local, batches)),
            tf.autograph.experimental.do_not_convert(lambda: unknown),
        )
        total = _nan() if loss is None else tf.reduce_sum(tf.cast(loss, tf.float64))
        return tf.concat([figures, [total]], 0)

    def count(self) -> int:
        # This follows every step, and is several times quicker than `numpy()`.
        return int(_value_of(self.counter)._numpy())

    def restart(self) -> None:
        with _eagerly():
            self.counter.assign(0)
            self._figures.assign(tf.zeros_like(self._figures))

    def figures(self) -> dict[int, dict[str, float]]:
        """Return the known figures of the first steps, and of the latest."""
        with _eagerly():
            rows = self._figures.numpy().tolist()
        figures = {}
        for number, *values in rows:
            named = zip(FIGURES, values)
            figures[int(number)] = {name: value for name, value in named if not math.isnan(value)}
        return figures

    def read(self) -> Reading:
        return read_arrays(map(_as_array, self._variables), self.described)

    def sample_checksums(self) -> list[int]:
        with _eagerly():
            rows = dict(zip(self._sampled, self._sample.numpy()))
        return [zlib.crc32(rows.get(number, b"")) for number in range(len(self.described))]

    def have_changed(self) -> bool:
        if not self._sampled:
            return False
        with _eagerly():
            return bool(self._take_sample().numpy().tobytes() != self._sample.numpy().tobytes())

    def _take_sample(self) -> Any:
        samples = []
        for number, is_sparse in self._sampled.items():
            variable = self._variables[number]
            shape = variable.shape.as_list()
            if is_sparse:
                # To read the whole of such a variable copies it.
                values = variable.sparse_read(np.arange(_SAMPLED_ROWS) * shape[0] // _SAMPLED_ROWS)
                shape[0] = _SAMPLED_ROWS
            else:
                values = _value_of(variable)
            size = math.prod(shape)
            indexes = np.arange(SAMPLE_SIZE) * sample_stride(size) % size
            sample = tf.raw_ops.GatherV2(params=tf.reshape(values, [-1]), indices=indexes, axis=0)
            samples.append(tf.cast(_real(sample), self._sample.dtype))
        return tf.stack(samples)


def _eagerly() -> Any:
    """Leave any graph that is being traced."""
    return contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope()


def _new_variable(value: object, dtype: object) -> Any:
    # `tf.Variable` would go through a strategy's or a function's own way of making variables.
    return _variables.ResourceVariable(value, dtype=dtype, trainable=False, name="harness_steps")


def _value_of(variable: Any) -> Any:
    """Read a variable in such a way that no tape comes to watch it."""
    return _variables.read_variable_op(variable.handle, variable.dtype)


def _nan() -> Any:
    return tf.constant(math.nan, tf.float64)


def _figures_of(shared: list[Any], local: list[Any], batches: list[Batch]) -> Any:
    shared = list(map(_numbers_of, shared))
    local = list(map(_numbers_of, local))
    inputs: list[Any] = []
    rows = []
    labels = []
    for batch in batches:
        sums = list(map(_row_sums, batch.inputs))
        inputs += map(tf.reduce_sum, sums)
        rows.append(tf.cast(tf.size(sums[0]), tf.float64))
        labels += [_row_by_row(sums[0], _row_sums(tensor)) for tensor in batch.labels]
    total = _total(list(map(tf.reduce_sum, shared)))
    return tf.stack([_norm(shared), _norm(local), total, *map(_total, (inputs, rows, labels))])


def _total(terms: list[Any]) -> Any:
    return tf.add_n(terms) if terms else _nan()


def _norm(tensors: list[Any]) -> Any:
    # This is half the sum of the squares, in one operation.
    return tf.sqrt(2 * _total(list(map(tf.nn.l2_loss, tensors))))


def _numbers_of(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        # Slices of one row add up, and an allgather leaves each rank's apart.
        rows, places = tf.unique(gradient.indices)
        gradient = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return tf.cast(_real(gradient), tf.float64)


def _real(tensor: Any) -> Any:
    tensor = tf.convert_to_tensor(tensor)
    return tf.math.real(tensor) if tensor.dtype.is_complex else tensor


def _row_sums(tensor: Any) -> Any:
    """Each column has a factor of its own, so that one-hot rows differ too."""
    numbers = tf.cast(tensor, tf.float64)
    columns = tf.shape(numbers)[1:]
    places = tf.cast(tf.range(tf.reduce_prod(columns)), tf.float64)
    factors = tf.reshape(1 + places * COLUMN_FACTOR % 1, columns)
    axes = list(range(1, numbers.shape.rank))
    return tf.reduce_sum((tf.abs(numbers) + numbers / 2) * factors, axes)


def _row_by_row(inputs: Any, labels: Any) -> Any:
    """Tie each label to its input, so that shuffled labels differ. It must not fail in a graph."""
    rows = tf.minimum(tf.size(inputs), tf.size(labels))
    total = tf.reduce_sum(inputs[:rows] * labels[:rows])
    return tf.where(tf.equal(tf.size(inputs), tf.size(labels)), total, _nan())


def _as_array(variable: Any) -> Any:
    with _eagerly():
        # On a CPU, this shares the variable's memory.
        return None if variable is None else _value_of(variable)._numpy()
