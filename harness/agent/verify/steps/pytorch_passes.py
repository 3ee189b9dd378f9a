"""Learn the batch, the loss and the types from the passes that precede a PyTorch step."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping

from .pytorch_tensors import has_data, torch, type_name, unseen
from .record import COLUMN_FACTOR, PIECE_SIZE, Record

# A loss function is among this many of the nodes that are nearest to the loss.
_LOSS_NODES = 64
# This many numbers from the last dimension of a model's output show whether it differs.
_OUTPUT_COLUMNS = 64
# The second is for PyTorch 2.0 to 2.2.
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or (
    torch._utils.is_compiling
)


@dataclass
class Seen:
    """What the passes of one step have shown."""

    # It stays on its device, since only some steps are recorded.
    loss: Any = None
    batch: dict[str, float] = field(default_factory=dict)
    traits: set[str] = field(default_factory=set)
    has_gone_backward: bool = False
    # The id of the module whose inputs are the batch, and whether it was in training mode.
    model: tuple[int, bool] | None = None
    # A sum for each row of its latest input, until the backward pass.
    rows: Any = None
    random_state: list[bytes] | None = None
    device: Any = None

    def add(self, name: str, number: Any) -> None:
        self.batch[name] = self.batch.get(name, 0) + float(number)

    @unseen()
    def figures(self) -> dict[str, float]:
        return self.batch if self.loss is None else {**self.batch, "loss": float(self.loss)}


class Passes:
    """Follows a process's forward and backward passes. Each optimizer step calls `take`.

    Its hooks on all modules are in place only while `watch` asks for them, which is for the first
    steps, and never once `torch.compile` is in use.
    """

    def __init__(self, record: Record) -> None:
        self._record = record
        self._is_watching = False
        self._may_hook_modules = True
        self._handles: list[Any] = []
        # The id of what a GradScaler has just returned, and the loss that it was given.
        self._unscaled: tuple[int, Any] | None = None
        self._seen = Seen()
        self._taken = Seen()

    def watch(self, is_watching: bool) -> None:
        self._is_watching = is_watching
        wants_hook = is_watching and self._may_hook_modules
        if wants_hook and not self._handles:
            self._handles = [
                torch.nn.modules.module.register_module_forward_pre_hook(self.on_forward),
                torch.nn.modules.module.register_module_forward_hook(self.on_output),
            ]
        while self._handles and not wants_hook:
            self._handles.pop().remove()

    def leave_modules_alone(self, *_: object) -> None:
        self._may_hook_modules = False
        self.watch(self._is_watching)

    def forget(self) -> None:
        self._seen = Seen()
        self._taken = Seen()

    def take(self) -> Seen:
        """Several optimizers may follow one backward pass, and each gets the same."""
        if self._seen.has_gone_backward:
            self._taken = self._seen
            self._seen = Seen()
        return self._taken

    def on_forward(self, module: Any, inputs: tuple[object, ...]) -> None:
        if is_compiling() or not (self._is_watching and torch.is_grad_enabled()):
            return
        with self._record.guard(), unseen():
            tensors = list(filter(_is_plain, _flattened(inputs)))
            if tensors and not torch.jit.is_tracing() and not is_capturing(tensors[0]):
                self._add_types(tensors)
                self._add_batch(module, tensors)

    def on_output(self, module: Any, _inputs: object, output: object) -> None:
        if is_compiling() or self._seen.model != (id(module), module.training):
            return
        with self._record.guard(), unseen():
            for tensor in filter(_is_plain, _flattened(output)):
                is_real = not (torch.jit.is_tracing() or is_capturing(tensor))
                if self._is_watching and is_real and tensor.grad_fn and tensor.dim():
                    part = tensor.detach()
                    part = part[..., :_OUTPUT_COLUMNS] if part.dim() > 1 else part
                    self._seen.add("outputs", _row_sums(part).sum())

    @unseen()
    def on_scale(self, loss: Any, scaled: object) -> None:
        self._unscaled = (id(scaled), loss.detach()) if _is_plain(loss) else None

    @unseen()
    def on_backward(self, output: Any) -> None:
        seen = self._seen
        seen.has_gone_backward = True
        # A scaled loss has the graph, and so the labels. What it was scaled from has the number.
        loss = output
        if self._unscaled and self._unscaled[0] == id(output):
            loss = self._unscaled[1]
        self._unscaled = None
        is_loss = _is_plain(loss) and loss.numel() == 1 and loss.is_floating_point()
        if is_loss and not is_capturing(loss):
            loss = loss.detach().reshape(())
            is_first = seen.loss is None or seen.loss.device != loss.device
            seen.loss = loss.clone() if is_first else seen.loss + loss
            if seen.rows is not None:
                for labels in _labels_of(output):
                    seen.add("labels", _row_by_row(seen.rows, labels))
        seen.rows = None
        if seen.random_state and seen.random_state != _random_state(seen.device):
            seen.traits.add("dropout")
        seen.random_state = None

    def _add_types(self, tensors: list[Any]) -> None:
        nothing = tensors[0].new_empty((0, 0), dtype=torch.float32)
        # Only autocast gives a product another type.
        types = {torch.mm(nothing, nothing).dtype} - {torch.float32}
        types.update(tensor.dtype for tensor in tensors if tensor.grad_fn)
        self._seen.traits.update(map(type_name, types))

    def _add_batch(self, module: Any, tensors: list[Any]) -> None:
        seen = self._seen
        data = [tensor for tensor in tensors if tensor.grad_fn is None and tensor.dim()]
        if not data or next(module.parameters(), None) is None:
            return
        # A validation without `no_grad` may have come first.
        if seen.model is None or (module.training and not seen.model[1]):
            seen.model = id(module), module.training
            seen.batch = {}
            seen.rows = None
        if seen.model == (id(module), module.training):
            sums = list(map(_row_sums, data))
            seen.add("batch", torch.cat(sums).sum())
            seen.add("rows", len(data[0]))
            if seen.rows is not None:
                # Nothing tells which of the two calls a label belongs to.
                seen.add("labels", math.nan)
            seen.rows = sums[0]
            seen.device = data[0].device
            seen.random_state = _random_state(seen.device)


def is_capturing(tensor: Any) -> bool:
    """To read a number would break the capture of a CUDA graph."""
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_plain(value: Any) -> bool:
    """Leave out subclasses, and what `vmap` and the like put in a tensor's place."""
    if type(value) is not torch.Tensor or value.is_nested or value.is_quantized:
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(value) and has_data(value)


def _flattened(value: object, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)) and depth:
        for item in value:
            yield from _flattened(item, depth - 1)
    else:
        yield value


def _row_sums(tensor: Any) -> Any:
    """Each column has a factor of its own, so that one-hot rows differ too."""
    if tensor.is_complex() or not tensor.numel():
        return torch.zeros(len(tensor), dtype=torch.float64, device="cpu")
    rows = tensor.detach().reshape(len(tensor), -1)
    columns = torch.arange(rows.shape[1], dtype=torch.float64, device="cpu")
    factors = 1 + (columns * COLUMN_FACTOR).frac()
    sums = []
    for piece in rows.split(max(1, PIECE_SIZE // len(factors))):
        numbers = piece.cpu().double()
        sums.append(((numbers.abs() + numbers / 2) * factors).sum(1))
    return torch.cat(sums)


def _row_by_row(inputs: Any, labels: Any) -> float:
    """Tie each label to its input, so that shuffled labels differ. A row may have several."""
    if not (len(inputs) and labels.numel()) or labels.numel() % len(inputs):
        return math.nan
    return float((inputs * _row_sums(labels.reshape(len(inputs), -1))).sum())


def _labels_of(loss: Any) -> Iterator[Any]:
    """Yield the targets that PyTorch's own loss functions have saved for the backward pass."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    for node in nodes:
        # To unpack what a checkpoint has saved would compute it again.
        saved = getattr(node, "_raw_saved_target", None)
        if getattr(saved, "unpack_hook", True) is None:
            # If it is freed or overwritten, `backward` is about to say so.
            with contextlib.suppress(RuntimeError):
                sides: tuple[Any, Any] = (node._saved_target, getattr(node, "_saved_self", None))
                yield from (side for side in sides if _is_plain(side) and not side.requires_grad)
        for earlier, _ in node.next_functions:
            if earlier and len(nodes) < _LOSS_NODES and earlier not in nodes:
                nodes.append(earlier)


def _random_state(device: Any) -> list[bytes]:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return [bytes(state.tolist()) for state in states]
