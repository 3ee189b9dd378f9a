"""Read an optimizer's PyTorch tensors, and find which ranks are to hold equal copies of each."""

from __future__ import annotations

import ctypes
import importlib
import math
import sys
import traceback
import zlib
from typing import Any, Iterable, Iterator, Sequence

from .record import PIECE_SIZE, SKETCH_SIZE, Reading, Record, sample_stride

torch: Any = importlib.import_module("torch")

_COMPRESSIONS = (("fp16", "float16"), ("bf16", "bfloat16"))
_WRAPPER_NAMES = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")
# These have a plain optimizer train shards, or copies that they average only now and then.
_LOCAL_CALLERS = (
    "deepspeed.runtime.zero.",
    "deepspeed.runtime.bf16_optimizer",
    "torch.distributed.optim.post_localSGD_optimizer",
)


class TorchWeights:
    """The weights of one optimizer, and the frozen weights of the models that they belong to.

    It is made before a series' first step, and `take_sample` is called after each step.
    """

    framework = "PyTorch"

    def __init__(
        self,
        record: Record,
        optimizer: Any,
        trained: Sequence[Any],
        modules: Sequence[Any],
        stages: Sequence[Any],
    ) -> None:
        models = _models_of(trained, modules)
        names: dict[int, str] = {}
        weights = {id(weight): weight for weight in trained}
        for model in models:
            for name, weight in model.named_parameters():
                names.setdefault(id(weight), _without_wrappers(name, model))
                if not weight.requires_grad:
                    weights.setdefault(id(weight), weight)
        groups = self._groups(optimizer, trained, models)
        self.is_distributed = bool(groups)
        for stage in stages:
            groups = {**dict.fromkeys(map(id, stage.parameters()), ()), **groups}
        self._weights = list(weights.values())
        self.traits = set(_traits_of(self._weights, models))
        if "FP16" in repr(getattr(optimizer, "_compression", None)):
            self.traits.add("float16")
        self.described = []
        for number, weight in enumerate(self._weights):
            ranks = self._replicas_of(weight, groups.get(id(weight)))
            name = names.get(id(weight), f"parameter {number}")
            self.described.append(record.describe(name, weight.shape, ranks))
        # A shard or a local weight is compared with nothing, so it is never read.
        alone = [record.world().rank]
        self._is_read = [weight.ranks != alone for weight in self.described]
        self._read = [weight for weight, is_read in zip(self._weights, self._is_read) if is_read]
        self._trained = {id(weight) for weight in trained}
        self._sample: dict[object, Any] = {}
        self._sample_sizes: list[tuple[object, int]] = []
        self._versions: list[int] = []

    def read(self) -> Reading:
        checksums = []
        squares = 0.0
        sketch = torch.zeros(SKETCH_SIZE, dtype=torch.float64, device="cpu")
        shared = 0
        for weight, described, is_read in zip(self._weights, self.described, self._is_read):
            checksum = 0
            for piece in _pieces(weight) if is_read else ():
                checksum = _checksum(piece, checksum)
                if described.ranks is None:
                    numbers = _as_float64(piece)
                    squares += float(numbers.dot(numbers))
                    sketch += _fold(numbers).roll(shared)
            shared += described.ranks is None
            checksums.append(checksum)
        return Reading(checksums, math.sqrt(squares), sketch.tolist())

    def take_sample(self) -> None:
        """This follows every step, so it is one small copy on each device, and waits for none."""
        self._sample, self._sample_sizes = _sample_of(self._read)
        self._versions = [weight._version for weight in self._read]

    def sample_checksums(self) -> list[int]:
        rest = {device: sample.cpu() for device, sample in self._sample.items()}
        sizes = iter(self._sample_sizes)
        checksums = []
        for is_read in self._is_read:
            checksum = 0
            if is_read:
                device, size = next(sizes)
                checksum = _checksum(rest[device][:size])
                rest[device] = rest[device][size:]
            checksums.append(checksum)
        return checksums

    def have_changed(self) -> bool:
        if self._versions != [weight._version for weight in self._read]:
            return True
        if not all(map(has_data, self._read)):
            return True
        # A write through `.data` leaves the version alone.
        now, _ = _sample_of(self._read)
        return _checksums(now) != _checksums(self._sample)

    def gradient_figures(self, gradients: dict[int, Any] | None = None) -> dict[str, float]:
        """`gradients` has them by their weights' ids, unless they are in `.grad`."""
        squares: dict[str, float] = {}
        total = 0.0
        for weight, described in zip(self._weights, self.described):
            gradient = weight.grad if gradients is None else gradients.get(id(weight))
            if gradient is None or id(weight) not in self._trained:
                continue
            if gradient.is_sparse:
                gradient = gradient.coalesce().values()
            name = "local_gradient_norm" if described.ranks else "gradient_norm"
            squares.setdefault(name, 0.0)
            for piece in _pieces(gradient) if has_data(gradient) else ():
                numbers = _as_float64(piece)
                squares[name] += float(numbers.dot(numbers))
                if not described.ranks:
                    total += float(numbers[::SKETCH_SIZE].sum())
        figures = {name: math.sqrt(value) for name, value in squares.items()}
        return {**figures, "gradient_sum": total} if figures else {}

    def _groups(
        self, optimizer: Any, trained: Sequence[Any], models: list[Any]
    ) -> dict[int, Sequence[int]]:
        """Map the id of each weight that a wrapper looks after to the ranks that share it."""
        groups: dict[int, Sequence[int]] = {}
        for model in models:
            # An inner wrapper comes later, and has the last word.
            for module in model.modules():
                groups.update(_groups_of_wrapper(module))
        ids = [id(weight) for weight in trained]
        if process_set := getattr(optimizer, "process_set", None):
            frozen = [id(weight) for model in models for weight in model.parameters()]
            everyone = range(process_set.size())
            groups.update(dict.fromkeys(ids + frozen, process_set.ranks or everyone))
        elif _is_a(optimizer, "ZeroRedundancyOptimizer") and not groups:
            groups.update(dict.fromkeys(ids, _ranks_of(optimizer.process_group)))
        if _has_local_caller():
            groups.update(dict.fromkeys(ids, ()))
        return groups

    def _replicas_of(self, weight: Any, ranks: Sequence[int] | None) -> Sequence[int] | None:
        if _is_a(weight, "DTensor"):
            mesh = weight.device_mesh
            coordinate = mesh.get_coordinate()
            if coordinate is None:
                return ()
            index = [
                slice(None) if placement.is_replicate() else position
                for placement, position in zip(weight.placements, coordinate)
            ]
            replicas: list[int] = mesh.mesh[tuple(index)].flatten().tolist()
            is_whole = all(placement.is_replicate() for placement in weight.placements)
            return replicas if is_whole or len(replicas) > 1 else ()
        is_unknown_shard = ranks is None and getattr(weight, "_fsdp_flattened", False)
        if is_unknown_shard or _is_a(weight, "ShardedTensor") or not has_data(weight):
            return ()
        return ranks


def has_data(tensor: Any) -> bool:
    """Say whether it is dense and has numbers: one that is traced or not yet made has none."""
    if _is_a(tensor, "FakeTensor") or _is_a(tensor, "UninitializedTensorMixin"):
        return False
    return tensor.layout == torch.strided and not tensor.is_meta


def type_name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


def _is_a(value: object, name: str) -> bool:
    """Ask without importing the class, which moves between versions."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def _models_of(trained: Sequence[Any], modules: Sequence[Any]) -> list[Any]:
    """Return the outermost modules that hold any of the weights, the largest first."""
    wanted = set(map(id, trained))
    inner = {id(child) for module in modules for child in module.children()}
    models = []
    for module in modules:
        if id(module) not in inner and not wanted.isdisjoint(map(id, module.parameters())):
            models.append(module)
    return sorted(models, key=lambda model: -len(list(model.modules())))


def _traits_of(weights: list[Any], models: list[Any]) -> Iterator[str]:
    yield from (type_name(weight.dtype) for weight in weights)
    if any(weight.is_cuda for weight in weights) and _may_use_tf32(weights):
        yield "tf32"
    for model in models:
        for module in model.modules():
            kind = type(module).__name__
            if module.training and "BatchNorm" in kind and "Sync" not in kind:
                yield "batch-norm"
            if module.training and "Dropout" in kind and getattr(module, "p", True):
                yield "dropout"
            # DDP's hooks may compress the gradients.
            for hook, _ in vars(module).get("_comm_hooks", ()):
                yield from (name for short, name in _COMPRESSIONS if short in repr(hook))


def _may_use_tf32(weights: list[Any]) -> bool:
    # cuDNN's convolutions do by default.
    if any(weight.dim() > 2 for weight in weights):
        return True
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:
        # PyTorch refuses to answer once the program has used its newer setting.
        return True


def _without_wrappers(name: str, model: Any) -> str:
    for wrapper in _WRAPPER_NAMES:
        name = name.replace(wrapper, "")
    if _is_a(getattr(model, "_orig_mod", model), "DistributedDataParallel"):
        return name.partition("module.")[2]
    return name


def _groups_of_wrapper(module: Any) -> dict[int, Sequence[int]]:
    if _is_a(module, "DistributedDataParallel"):
        ranks = _ranks_of(module.process_group)
        ignored = module.parameters_to_ignore
        named = module.module.named_parameters()
        return {id(weight): () if name in ignored else ranks for name, weight in named}
    if _is_a(module, "FullyShardedDataParallel"):
        strategy = module.sharding_strategy.name
        ranks = []
        # On one rank, FSDP changes any strategy to this.
        if strategy == "NO_SHARD" and module.world_size > 1:
            ranks = _ranks_of(module.process_group)
        elif "HYBRID" in strategy:
            ranks = _ranks_of(module._inter_node_pg)
        ignored = set(map(id, module._ignored_params))
        ids = map(id, module.parameters())
        return {number: () if number in ignored else ranks for number in ids}
    return {}


def _ranks_of(group: Any) -> list[int]:
    return list(torch.distributed.get_process_group_ranks(group))


def _has_local_caller() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return any(caller.startswith(_LOCAL_CALLERS) for caller in callers)


def _own_part(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor).detach()


def _pieces(tensor: Any) -> Iterator[Any]:
    """Yield a tensor's numbers in order, in contiguous pieces on the CPU."""
    if has_data(tensor):
        for piece in _own_part(tensor).reshape(-1).split(PIECE_SIZE):
            yield piece.cpu().contiguous()


def _checksum(piece: Any, start: int = 0) -> int:
    # NumPy may be missing, and lacks bfloat16.
    size = piece.numel() * piece.element_size()
    if not size:
        return start
    return zlib.crc32((ctypes.c_char * size).from_address(piece.data_ptr()), start)


def _checksums(sample: dict[object, Any]) -> dict[object, int]:
    return {device: _checksum(numbers.cpu()) for device, numbers in sample.items()}


def _as_float64(piece: Any) -> Any:
    if piece.is_complex():
        piece = torch.view_as_real(piece.resolve_conj()).reshape(-1)
    return piece.double()


def _fold(numbers: Any) -> Any:
    """Add up every `SKETCH_SIZE`th number, from each start."""
    if missing := -len(numbers) % SKETCH_SIZE:
        numbers = torch.cat([numbers, numbers.new_zeros(missing)])
    return numbers.view(-1, SKETCH_SIZE).sum(0)


def _sample_of(weights: Iterable[Any]) -> tuple[dict[object, Any], list[tuple[object, int]]]:
    """Return the samples joined together on each device, and the device and size of each."""
    views: dict[object, list[Any]] = {}
    sizes = []
    for weight in weights:
        part = _own_part(weight)
        stride = sample_stride(part.numel())
        size = part.numel() // stride
        views.setdefault(part.device, []).append(part.as_strided((size,), (stride,)))
        sizes.append((part.device, size))
    return {device: torch.cat(its_views) for device, its_views in views.items()}, sizes
