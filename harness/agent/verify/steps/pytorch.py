"""Hooks on PyTorch's optimizers. They wrap each class's `step`, whatever else wraps that."""

from __future__ import annotations

import functools
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable

from ..endings import after_each_test
from .pytorch_passes import Passes, is_capturing, is_compiling
from .pytorch_tensors import has_data, is_opaque, torch
from .pytorch_weights import TorchWeights
from .record import FIRST_STEPS, Record, Series, is_due

_MARK = "recorded_by_harness"


def hook_torch(record: Record, _torch: object) -> None:
    hooks_of(record).install()


def hook_compiled_modules(record: Record, eval_frame: Any) -> None:
    """See a compiled module's inputs from outside, since a hook on it would be compiled too."""
    passes = hooks_of(record).passes
    plain = eval_frame.OptimizedModule.__call__

    @functools.wraps(plain)
    def call(module: Any, /, *inputs: object, **keywords: object) -> object:
        __tracebackhide__ = True
        if is_compiling():
            return plain(module, *inputs, **keywords)
        passes.leave_modules_alone()
        passes.on_forward(module, (*inputs, *keywords.values()))
        output = plain(module, *inputs, **keywords)
        passes.on_output(module, inputs, output)
        return output

    eval_frame.OptimizedModule.__call__ = call


def hook_pipeline_stages(record: Record, stage: Any) -> None:
    stages = hooks_of(record).stages
    _follow(stage._PipelineStageBase, "__init__", lambda made: stages.add(made.submod))


@dataclass
class _Trained:
    """An optimizer's open series."""

    series: Series
    weights: TorchWeights
    # How many tensors the optimizer had. A new group of them begins a new series.
    count: int
    gradient_figures: dict[str, float] = field(default_factory=dict)


class TorchHooks:
    """Records the steps of all of a process's optimizers, from the import of PyTorch on."""

    def __init__(self, record: Record) -> None:
        self.passes = Passes(record)
        # The modules that are one stage of a pipeline.
        self.stages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._record = record
        # Only the modules know the weights' names and wrappers.
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # By the id of each optimizer that is alive.
        self._optimizers: dict[int, _Trained | None] = {}
        # Its `optimizer` is the outermost whose `step` this thread is in.
        self._thread = threading.local()

    def install(self) -> None:
        for method in ("__init__", "__setstate__"):
            _follow(torch.nn.Module, method, self._add_module)
            _follow(torch.optim.Optimizer, method, self.add_optimizer)
        _follow(torch, "compile", self.passes.leave_modules_alone)
        self._hook_backward()
        self._hook_scaler(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler)
        after_each_test.append(self._start_afresh)

    def add_optimizer(self, optimizer: Any) -> None:
        with self._record.guard():
            kind = type(optimizer)
            if hasattr(kind, "step") and not hasattr(kind.step, _MARK):
                kind.step = self._recording(kind.step)
            if id(optimizer) not in self._optimizers:
                self._optimizers[id(optimizer)] = None
                weakref.finalize(optimizer, self._remove_optimizer, id(optimizer))
                self.passes.watch(True)

    def before_step(self, optimizer: Any, tensors: list[Any]) -> _Trained | None:
        trained = self._optimizers.get(id(optimizer))
        if not tensors:
            return None
        if is_capturing(tensors[0]):
            self._record.note_unseen("in a CUDA graph")
            return None
        if trained and trained.count != len(tensors):
            trained.series.end()
        if trained and trained.series.is_open:
            trained.series.before_step()
        elif any(map(has_data, tensors)):
            modules = list(self._modules.values())
            weights = TorchWeights(self._record, optimizer, tensors, modules, list(self.stages))
            series = self._record.begin(type(optimizer).__name__, weights)
            trained = _Trained(series, weights, len(tensors))
            trained.series.traits.update(weights.traits)
            self._optimizers[id(optimizer)] = trained
        else:
            if is_opaque(tensors[0]):
                self._record.note_unseen(f"weights of the type {type(tensors[0]).__name__}")
            return None
        trained.gradient_figures = {}
        return trained

    def read_gradients(
        self, trained: _Trained, optimizer: Any, gradients: dict[int, Any] | None = None
    ) -> None:
        if is_due(trained.series.count + 1):
            # A fused optimizer undoes a GradScaler's scale itself.
            scale = getattr(optimizer, "grad_scale", None)
            divisor = 1.0 if scale is None else float(scale)
            figures = trained.weights.gradient_figures(gradients)
            trained.gradient_figures = {name: value / divisor for name, value in figures.items()}

    def after_step(self, trained: _Trained) -> None:
        series = trained.series
        seen = self.passes.take()
        trained.weights.take_sample()
        series.traits.update(seen.traits)
        if seen.has_gone_backward and is_due(series.count + 1):
            series.traits.add("gradient" if trained.gradient_figures else "no-gradient")
        gradient_figures = trained.gradient_figures
        series.after_step(lambda: {**seen.figures(), **gradient_figures})
        self.passes.watch(any(one.count < FIRST_STEPS for one in self._record.open_series))

    def _recording(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        enter = _uncompiled(self._enter)
        leave = _uncompiled(self._leave)

        @functools.wraps(plain)
        def step(optimizer: Any, /, *arguments: object, **keywords: object) -> object:
            __tracebackhide__ = True
            has_closure = any(map(callable, (*arguments, *keywords.values())))
            is_outermost = enter(optimizer)
            has_stepped = False
            try:
                result = plain(optimizer, *arguments, **keywords)
                has_stepped = True
                return result
            finally:
                if is_outermost:
                    leave(optimizer, has_stepped, has_closure)

        setattr(step, _MARK, True)
        return step

    def _enter(self, optimizer: Any) -> bool:
        """ZeRO's `step` calls that of another optimizer, and Horovod's that of its base class."""
        thread = self._thread
        is_outermost = getattr(thread, "optimizer", None) is None
        with self._record.guard():
            if is_outermost:
                thread.optimizer = optimizer
                thread.trained = None
                self.add_optimizer(optimizer)
                thread.trained = self.before_step(optimizer, _tensors_of(optimizer))
            # Horovod's allreduce is still writing to the gradients in the outer call.
            is_ready = not (is_outermost and hasattr(optimizer, "synchronize"))
            if thread.trained and thread.optimizer is optimizer and is_ready:
                self.read_gradients(thread.trained, optimizer)
        return is_outermost

    def _leave(self, optimizer: Any, has_stepped: bool, has_closure: bool) -> None:
        trained = self._thread.trained
        self._thread.optimizer = None
        self._thread.trained = None
        if trained and has_stepped and trained.series.is_open:
            with self._record.guard():
                if has_closure or not trained.gradient_figures:
                    self.read_gradients(trained, optimizer)
                self.after_step(trained)

    def _add_module(self, module: object) -> None:
        self._modules[id(module)] = module

    def _remove_optimizer(self, number: int) -> None:
        if trained := self._optimizers.pop(number):
            trained.series.end()
        if not self._optimizers:
            self.passes.watch(False)

    def _start_afresh(self) -> None:
        """A fixture's optimizer begins a new series in the next test."""
        self._optimizers.update(dict.fromkeys(self._optimizers))
        self.passes.forget()
        self.passes.watch(bool(self._optimizers))

    def _hook_backward(self) -> None:
        plain = torch.autograd.backward

        @_uncompiled
        def note(outputs: object) -> None:
            with self._record.guard():
                self.passes.on_backward(outputs)

        @functools.wraps(plain)
        def backward(tensors: object, *arguments: object, **keywords: object) -> object:
            __tracebackhide__ = True
            if not is_compiling() and self._optimizers:
                note(tensors)
            return plain(tensors, *arguments, **keywords)

        torch.autograd.backward = backward

    def _hook_scaler(self, scaler: Any) -> None:
        plain = scaler.scale

        @functools.wraps(plain)
        def scale(instance: object, outputs: object) -> object:
            __tracebackhide__ = True
            scaled = plain(instance, outputs)
            if not is_compiling():
                self.passes.on_scale(outputs, scaled)
            return scaled

        scaler.scale = scale


hooks_of = functools.lru_cache(maxsize=None)(TorchHooks)


def _tensors_of(optimizer: Any) -> list[Any]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have `torch.compile` call a function as it is. PyTorch 2.0 has no means to."""
    disable = getattr(torch, "_disable_dynamo", None)
    # It marks what it is given, which a bound method does not allow.
    return disable(functools.partial(function)) if disable else function


def _follow(owner: Any, name: str, follow: Callable[[Any], None]) -> None:
    """Call `follow` with a function's first argument after each call that is not being compiled."""
    plain = getattr(owner, name)

    # `torch.compile` looks at all that `call` refers to, and cannot take a bound method.
    def note(first: object = None) -> None:
        follow(first)

    @functools.wraps(plain)
    def call(*arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        result = plain(*arguments, **keywords)
        if not is_compiling():
            note(*arguments[:1])
        return result

    setattr(owner, name, call)
