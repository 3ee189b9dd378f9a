"""Record optimizers' steps in TensorFlow, whether they run eagerly or in a compiled function.

A traced step cannot call Python. It leaves its figures in variables, which are read when a function
that holds them returns.
"""

from __future__ import annotations

import functools
import importlib
import re
import weakref
from dataclasses import dataclass, field
from typing import Any, Iterator, Sequence

from ..endings import after_each_test
from .record import Record, Series, is_due, traits_of_weights
from .tensorflow_passes import Passes, horovod_groups
from .tensorflow_weights import TensorFlowWeights, tf
from .wrapping import before, is_dynamic_embedding

_functions: Any = importlib.import_module("tensorflow.python.eager.function")
_saving: Any = importlib.import_module("tensorflow.python.saved_model.save_context")
_replicas: Any = importlib.import_module("tensorflow.python.distribute.values_util")


@dataclass
class Trained:
    """An optimizer with one list of variables. Each test has a series of its own."""

    optimizer: str
    weights: TensorFlowWeights
    traits: set[str] = field(default_factory=set)
    series: Series | None = None


class TensorFlowHooks:
    """Records the steps of all of a process's optimizers, from the import of TensorFlow on."""

    def __init__(self, record: Record) -> None:
        self.passes = Passes()
        self._record = record
        # By the ids of an optimizer and of its variables.
        self._trained: dict[tuple[int, ...], Trained] = {}
        # By the id of its counter's handle, which is among a function's captured inputs.
        self._by_handle: dict[int, Trained] = {}
        # The keys of optimizers that are gone. A garbage collection is no time to run operations.
        self._gone: list[tuple[int, ...]] = []
        before(record, tf.GradientTape, "gradient", self.passes.on_gradient)
        self._hook_functions()
        after_each_test.append(self._tidy_up)

    def before_step(
        self, framework: str, optimizer: Any, pairs: Sequence[tuple[Any, Any]], divisor: Any = None
    ) -> tuple[Trained, Any] | None:
        """`pairs` are the gradients and their variables. Return what `after_step` needs."""
        if not _is_recordable() or all(gradient is None for gradient, _ in pairs):
            return None
        self._drop_the_gone()
        # TFRA may make its variables afresh in each step.
        lasting = [variable for _, variable in pairs if not is_dynamic_embedding(variable)]
        key = (id(optimizer), *map(id, lasting))
        if key not in self._trained:
            self._add(key, framework, optimizer, pairs)
        trained = self._trained[key]
        seen = self.passes.take()
        trained.traits.update(seen.traits)
        if tf.executing_eagerly() and not is_due(self._open(trained).count + 1):
            return trained, None
        if framework != "Keras 2" and tf.distribute.has_strategy():
            # It has yet to average the gradients.
            return trained, None
        described = iter(trained.weights.described)
        shared: list[Any] = []
        local: list[Any] = []
        for gradient, variable in pairs:
            is_local = is_dynamic_embedding(variable) or next(described).ranks
            if gradient is not None:
                (local if is_local else shared).append(_divided(gradient, divisor))
        loss = seen.loss_for(variable for _, variable in pairs)
        with tf.name_scope("harness_steps"):
            return trained, trained.weights.measure(shared, local, seen.usable_batches(), loss)

    def after_step(self, trained: Trained, figures: Any) -> None:
        with tf.name_scope("harness_steps"):
            trained.weights.add_step(figures)
        if tf.executing_eagerly():
            self._catch_up(trained)

    def _hook_functions(self) -> None:
        plain = _functions.ConcreteFunction._call_flat

        @functools.wraps(plain)
        def call(function: Any, /, *arguments: Any, **keywords: Any) -> object:
            __tracebackhide__ = True
            stepping: list[Trained] = []
            if self._by_handle and tf.executing_eagerly():
                with self._record.guard():
                    handles = map(id, function._captured_inputs)
                    stepping = list(filter(None, map(self._by_handle.get, handles)))
                    for trained in stepping:
                        self._open(trained)
            result = plain(function, *arguments, **keywords)
            for trained in stepping:
                with self._record.guard():
                    self._catch_up(trained)
            return result

        _functions.ConcreteFunction._call_flat = call

    def _open(self, trained: Trained) -> Series:
        """Return its series, ready for a step."""
        if trained.series and trained.series.is_open:
            trained.series.before_step()
        else:
            trained.weights.restart()
            trained.series = self._record.begin(trained.optimizer, trained.weights)
        return trained.series

    def _catch_up(self, trained: Trained) -> None:
        """Record the steps that have run. A loss scale, or an accumulation, may have let none."""
        series = trained.series
        count = trained.weights.count()
        if not (series and series.is_open) or count <= series.count:
            return
        series.traits.update(trained.traits)
        if series.count + 1 < count and is_due(series.count + 1):
            for number, figures in sorted(trained.weights.figures().items()):
                if series.count < number < count:
                    series.add_figures(number, figures)
        series.after_step(lambda: trained.weights.figures().get(count, {}), count - series.count)

    def _add(
        self, key: tuple[int, ...], framework: str, optimizer: Any, pairs: Sequence[tuple[Any, Any]]
    ) -> None:
        lasting = [pair for pair in pairs if not is_dynamic_embedding(pair[1])]
        variables = [variable for _, variable in lasting]
        groups = self._groups(optimizer, variables)
        # A frozen weight goes with the others.
        usual = max(groups.values(), key=len, default=None)
        variables += self._frozen_beside(variables)
        variables += [variable for _, variable in pairs if is_dynamic_embedding(variable)]
        alone = [self._record.world().rank]
        described = []
        readable = []
        for variable in variables:
            ranks = () if is_dynamic_embedding(variable) else groups.get(id(variable), usual)
            shape = [size or 0 for size in variable.shape] if ranks != () else []
            weight = self._record.describe(_name_of(variable), shape, ranks)
            described.append(weight)
            readable.append(None if weight.ranks == alone else _in_tensorflow(variable))
        sparse = {n: isinstance(pair[0], tf.IndexedSlices) for n, pair in enumerate(lasting)}
        weights = TensorFlowWeights(framework, readable, described, bool(groups), sparse)
        trained = Trained(type(optimizer).__name__, weights)
        for name in {one.dtype.name for one in readable if one is not None}:
            trained.traits.update(traits_of_weights(name))
        is_on_gpu = "GPU" in weights.counter.device
        if is_on_gpu and tf.config.experimental.tensor_float_32_execution_enabled():
            trained.traits.add("tf32")
        self._trained[key] = trained
        self._by_handle[id(weights.counter.handle)] = trained
        weakref.finalize(optimizer, self._gone.append, key)

    def _groups(self, optimizer: Any, variables: list[Any]) -> dict[int, Sequence[int]]:
        """Map the id of each variable that Horovod looks after to the ranks that share it."""
        of_tapes = self.passes.groups
        groups = {id(one): of_tapes[id(one)] for one in variables if id(one) in of_tapes}
        if hasattr(optimizer, "_local_vars"):
            local = (optimizer._agg_helper or optimizer)._local_vars
            for variable, ranks in horovod_groups(optimizer, local, variables):
                groups.setdefault(id(variable), ranks)
        return groups

    def _frozen_beside(self, variables: list[Any]) -> list[Any]:
        trained = set(map(id, variables))
        frozen = {}
        for model in list(self.passes.models.values()):
            layers = list(model._flatten_layers())
            if any(id(one) in trained for layer in layers for one in _own_weights(layer)):
                for layer in layers:
                    if not layer.trainable:
                        frozen.update({id(one): one for one in _own_weights(layer)})
        return [one for number, one in frozen.items() if number not in trained]

    def _drop_the_gone(self) -> None:
        while self._gone:
            trained = self._trained.pop(self._gone.pop())
            del self._by_handle[id(trained.weights.counter.handle)]
            if trained.series:
                trained.series.end()

    def _tidy_up(self) -> None:
        self._drop_the_gone()
        self.passes.forget()


hooks_of = functools.lru_cache(maxsize=None)(TensorFlowHooks)


def _is_recordable() -> bool:
    """Leave alone the graphs of sessions, what is being saved, and a process's further devices."""
    if not tf.compat.v1.executing_eagerly_outside_functions() or _saving.in_save_context():
        return False
    return not (tf.distribute.has_strategy() and _replicas.get_current_replica_id_as_int())


def _in_tensorflow(variable: Any) -> Any:
    """Unwrap a variable of Keras 3's, of mixed precision or of a strategy."""
    if not isinstance(variable, tf.Variable):
        variable = variable._value
    variable = getattr(variable, "_variable", variable)
    return getattr(variable, "_primary", variable)


def _name_of(variable: Any) -> str:
    return re.sub(r":\d+$", "", getattr(variable, "path", None) or variable.name)


def _own_weights(layer: Any) -> Iterator[Any]:
    """Yield those that it would train, which leaves out BatchNorm's statistics."""
    attributes = vars(layer)
    for weight in attributes.get("_trainable_weights") or attributes.get(
        "_trainable_variables", ()
    ):
        if hasattr(weight, "assign") and not is_dynamic_embedding(weight):
            yield weight


def _divided(gradient: Any, divisor: Any) -> Any:
    if not divisor:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices)
    return gradient / divisor
