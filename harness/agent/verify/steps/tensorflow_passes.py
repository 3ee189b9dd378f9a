"""Learn the batch, the loss and the model from the passes that precede a step in TensorFlow."""

from __future__ import annotations

import importlib
import weakref
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, Sequence

from .arrays import np
from .tensorflow_weights import Batch, tf

_runtime: Any = importlib.import_module("tensorflow.python.pywrap_tfe")

# More calls of a model than this before one step leave its batch unknown.
_MAX_CALLS = 64
_RANDOM_LAYERS = ("Dropout", "Random", "GaussianNoise", "StochasticDepth")


@dataclass
class Seen:
    """What the passes of one step have shown. While a function is traced, these are symbolic."""

    # The first model that was called, and the data of each call.
    model: weakref.ref[Any] | None = None
    batches: list[Batch] = field(default_factory=list)
    # By the id of the first variable that it was differentiated by.
    losses: dict[int, Any] = field(default_factory=dict)
    traits: set[str] = field(default_factory=set)

    def usable_batches(self) -> list[Batch]:
        is_whole = len(self.batches) <= _MAX_CALLS
        is_here = all(_is_at_hand(batch.inputs[0]) for batch in self.batches)
        if not (is_whole and is_here):
            return []
        return [Batch(one.inputs, list(filter(_is_at_hand, one.labels))) for one in self.batches]

    def loss_for(self, variables: Iterable[Any]) -> Any:
        losses = (self.losses.get(id(variable)) for variable in variables)
        return next(filter(_is_at_hand, losses), None)


class Passes:
    """Follows a process's calls of models and tapes. Each optimizer step calls `take`."""

    def __init__(self) -> None:
        self.models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # By a variable's id: the ranks over which a tape of Horovod's averages its gradient.
        self.groups: dict[int, Sequence[int]] = {}
        # The id of a scaled loss, and the loss itself.
        self._unscaled: tuple[int, Any] | None = None
        self._seen = Seen()
        self._is_taken = False

    def forget(self) -> None:
        self._seen = Seen()
        self._unscaled = None
        self._is_taken = False

    def take(self) -> Seen:
        """Several optimizers may follow one pass, and each gets the same."""
        self._is_taken = True
        return self._seen

    def on_model(self, model: Any, *arguments: object, **keywords: object) -> None:
        if _runtime.TFE_Py_TapeSetIsEmpty():
            return
        self.models[id(model)] = model
        tensors = list(filter(_is_data, tf.nest.flatten([arguments[:1], keywords.get("inputs")])))
        earlier = self._seen.batches
        if self._is_taken or (earlier and not _is_at_hand(earlier[0].inputs[0])):
            self.forget()
        seen = self._seen
        if not seen.model:
            seen.model = weakref.ref(model)
        if tensors and seen.model() is model and len(seen.batches) <= _MAX_CALLS:
            seen.batches.append(Batch(tensors, []))
        if keywords.get("training") is not False:
            seen.traits.update(_traits_of(model))

    def on_loss(
        self,
        _loss: object,
        y_true: object = None,
        y_pred: object = None,
        sample_weight: object = None,
        **_: object,
    ) -> None:
        """It has the parameters of Keras's `Loss.__call__`."""
        if self._is_taken or not self._seen.batches or _runtime.TFE_Py_TapeSetIsEmpty():
            return
        labels = self._seen.batches[-1].labels
        if len(labels) < _MAX_CALLS:
            labels += filter(_is_data, tf.nest.flatten([y_true, sample_weight]))

    def on_scale(self, loss: object, scaled: object) -> None:
        self._unscaled = id(scaled), loss

    def on_compression(self) -> None:
        self._seen.traits.add("float16")

    def on_gradient(self, tape: Any, target: Any, sources: Any, *_: object, **__: object) -> None:
        variables = tf.nest.flatten(sources)
        if self._unscaled and self._unscaled[0] == id(target):
            target = self._unscaled[1]
        self._unscaled = None
        if self._is_taken and not self._seen.batches:
            self.forget()
        if variables and isinstance(target, tf.Tensor) and target.dtype.is_floating:
            if len(self._seen.losses) > _MAX_CALLS:
                self._seen.losses.clear()
            self._seen.losses[id(variables[0])] = target
        if not tf.executing_eagerly() and _draws_at_random(tf.compat.v1.get_default_graph()):
            self._seen.traits.add("dropout")
        if hasattr(tape, "_local_sources"):
            for variable, ranks in horovod_groups(tape, tape._local_sources, variables):
                if id(variable) not in self.groups:
                    weakref.finalize(variable, self.groups.pop, id(variable))
                self.groups[id(variable)] = ranks


def horovod_groups(
    wrapper: Any, local: Iterable[Any], variables: Iterable[Any]
) -> Iterator[tuple[Any, Sequence[int]]]:
    """Yield each variable with the ranks that share it, which for a local one are none."""
    local_ids = {id(reference.deref()) for reference in local}
    process_set = wrapper.process_set
    ranks = process_set.ranks or range(process_set.size() or 0)
    for variable in variables:
        yield variable, () if id(variable) in local_ids else ranks


def _is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.ndim and value.dtype.kind in "biuf")
    if not isinstance(value, tf.Tensor) or not value.shape.rank:
        return False
    return bool(value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_bool)


def _is_at_hand(tensor: Any) -> bool:
    """Say whether the code that is now running or being traced can use a tensor."""
    if tensor is None:
        return False
    if tf.executing_eagerly():
        return hasattr(tensor, "numpy") or isinstance(tensor, np.ndarray)
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and graph is not getattr(tensor, "graph", None):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def _draws_at_random(graph: Any) -> bool:
    kinds = {operation.type for operation in graph.get_operations()}
    return any("Random" in kind or "Normal" in kind for kind in kinds)


def _traits_of(model: Any) -> Iterator[str]:
    for layer in model._flatten_layers():
        kind = type(layer).__name__
        if str(layer.compute_dtype).endswith("float16"):
            yield str(layer.compute_dtype)
        is_synchronized = "Sync" in kind or getattr(layer, "synchronized", False)
        if "BatchNorm" in kind and layer.trainable and not is_synchronized:
            yield "batch-norm"
        is_random = any(name in kind for name in _RANDOM_LAYERS) and getattr(layer, "rate", True)
        rate = getattr(layer, "dropout", None)
        if is_random or (isinstance(rate, float) and rate):
            yield "dropout"
