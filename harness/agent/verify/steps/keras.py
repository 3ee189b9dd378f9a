"""Hooks on the optimizers and models of Keras 2, tf_keras, Keras 3 and TensorFlow itself."""

from __future__ import annotations

import importlib
import sys
import threading
from functools import partial
from typing import Any, Callable

from ...importing import after_import
from .record import Record
from .wrapping import before, replace


def hook_keras(record: Record, keras: Any) -> None:
    if not hasattr(keras, "ops"):
        _hook_keras_2(record, keras)
    elif keras.backend.backend() == "tensorflow":
        _hook_keras_3(record, keras)
    elif keras.backend.backend() == "torch":
        _hook_keras_3_on_torch(record, keras)
    else:
        (base,) = _classes(keras, "BaseOptimizer")
        how = f"with Keras's backend {keras.backend.backend()}"
        before(record, base, "apply", partial(record.note_unseen, how))


def hook_tensorflow(record: Record, tf: Any) -> None:
    """TensorFlow has optimizers of its own: those of version 1, and an old copy of Keras's."""
    hooks = importlib.import_module(".tensorflow", __package__).hooks_of(record)
    _hook_optimizers(record, tf.compat.v1.train.Optimizer, hooks, "TensorFlow 1")
    after_import(
        "tensorflow.python.keras.optimizer_v2.optimizer_v2",
        lambda module: _hook_legacy_optimizers(record, module.OptimizerV2, hooks),
    )


def _tensorflow_hooks(record: Record, keras: Any) -> Any:
    hooks = importlib.import_module(".tensorflow", __package__).hooks_of(record)
    before(record, keras.Model, "__call__", hooks.passes.on_model)
    before(record, keras.losses.Loss, "__call__", hooks.passes.on_loss)

    def hook_compression(compression: Any) -> None:
        compressor = compression.FP16Compressor
        before(record, compressor, "compress", lambda _: hooks.passes.on_compression())
        compressor.compress = staticmethod(compressor.compress)

    after_import("horovod.tensorflow.compression", hook_compression)
    return hooks


def _hook_loss_scale(owner: Any, name: str, passes: Any) -> None:
    plain = getattr(owner, name)

    def scale(optimizer: object, loss: object) -> object:
        __tracebackhide__ = True
        scaled = plain(optimizer, loss)
        passes.on_scale(loss, scaled)
        return scaled

    replace(owner, name, scale)


def _classes(keras: Any, *names: str) -> list[Any]:
    """Find classes that move between the versions of Keras. Its import has loaded them all."""
    found = []
    for path, module in sys.modules.copy().items():
        if path.startswith(f"{keras.__name__}."):
            kinds = (vars(module).get(name) for name in names)
            found += [kind for kind in kinds if getattr(kind, "__module__", None) == path]
    return found


def _hook_keras_2(record: Record, keras: Any) -> None:
    hooks = _tensorflow_hooks(record, keras)
    for base in _classes(keras, "_BaseOptimizer"):
        _hook_optimizers(record, base, hooks, "Keras 2")
    for base in _classes(keras, "OptimizerV2"):
        _hook_legacy_optimizers(record, base, hooks)
    for scaler in _classes(keras, "LossScaleOptimizer", "LossScaleOptimizerV3"):
        _hook_loss_scale(scaler, "get_scaled_loss", hooks.passes)


def _hook_optimizers(record: Record, base: Any, hooks: Any, framework: str) -> None:
    """Subclasses aggregate the gradients before they call their base class."""
    plain = base.apply_gradients

    def apply_gradients(optimizer: Any, grads_and_vars: Any, *rest: Any, **keywords: Any) -> object:
        __tracebackhide__ = True
        pairs = list(grads_and_vars)
        step = None
        with record.guard():
            step = hooks.before_step(framework, optimizer, pairs)
        result = plain(optimizer, pairs, *rest, **keywords)
        if step:
            with record.guard():
                hooks.after_step(*step)
        return result

    replace(base, "apply_gradients", apply_gradients)


def _hook_legacy_optimizers(record: Record, base: Any, hooks: Any) -> None:
    """Their `apply_gradients` aggregates the gradients, transforms them, and then updates.

    TFRA replaces it on each optimizer, so that one is wrapped too.
    """
    thread = threading.local()

    def recording(plain: Callable[..., Any]) -> Callable[..., Any]:
        def apply_gradients(*arguments: object, **keywords: object) -> object:
            __tracebackhide__ = True
            thread.step = None
            result = plain(*arguments, **keywords)
            if step := vars(thread).pop("step", None):
                with record.guard():
                    hooks.after_step(*step)
            return result

        return apply_gradients

    def note_gradients(optimizer: Any, grads_and_vars: Any) -> None:
        if isinstance(grads_and_vars, (list, tuple)):
            thread.step = hooks.before_step("Keras 2", optimizer, grads_and_vars)

    def hook_tfra(module: Any) -> None:
        plain = module.DynamicEmbeddingOptimizer

        def wrap_optimizer(*arguments: object, **keywords: object) -> object:
            __tracebackhide__ = True
            optimizer = plain(*arguments, **keywords)
            if isinstance(optimizer, base) and "apply_gradients" in vars(optimizer):
                replace(optimizer, "apply_gradients", recording(optimizer.apply_gradients))
            return optimizer

        replace(module, "DynamicEmbeddingOptimizer", wrap_optimizer)

    before(record, base, "_transform_gradients", note_gradients)
    replace(base, "apply_gradients", recording(base.apply_gradients))
    after_import("tensorflow_recommenders_addons.dynamic_embedding", hook_tfra)


def _hook_keras_3(record: Record, keras: Any) -> None:
    hooks = _tensorflow_hooks(record, keras)

    def before_step(optimizer: Any, pairs: list[tuple[Any, Any]]) -> Any:
        return hooks.before_step("Keras 3", optimizer, pairs, optimizer.loss_scale_factor)

    _hook_apply(record, keras, before_step, lambda step: hooks.after_step(*step))
    for owner in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
        _hook_loss_scale(owner, "scale_loss", hooks.passes)


def _hook_keras_3_on_torch(record: Record, keras: Any) -> None:
    hooks = importlib.import_module(".pytorch", __package__).hooks_of(record)

    def before_step(optimizer: Any, pairs: list[tuple[Any, Any]]) -> Any:
        hooks.add_optimizer(optimizer)
        trained = hooks.before_step(optimizer, [variable.value for _, variable in pairs])
        if trained:
            gradients = {id(variable.value): gradient for gradient, variable in pairs}
            hooks.read_gradients(trained, optimizer, gradients)
        return trained

    _hook_apply(record, keras, before_step, hooks.after_step)


def _hook_apply(
    record: Record, keras: Any, before_step: Callable[..., Any], after_step: Callable[[Any], None]
) -> None:
    (base,) = _classes(keras, "BaseOptimizer")
    plain = base.apply

    def apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> object:
        __tracebackhide__ = True
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        step = None
        with record.guard():
            variables = trainable_variables or optimizer._trainable_variables
            step = before_step(optimizer, list(zip(grads, variables)))
        result = plain(optimizer, grads, trainable_variables)
        if step:
            with record.guard():
                after_step(step)
        return result

    replace(base, "apply", apply)
