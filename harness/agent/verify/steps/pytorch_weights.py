"""Read an optimizer's PyTorch tensors, and find which ranks are to hold equal copies of each."""

from __future__ import annotations

import math
import sys
import traceback
from typing import Any, Iterator, Sequence

from .pytorch_tensors import (
    Sample,
    as_float64,
    checksum_of,
    folded,
    has_data,
    is_a,
    pieces_of,
    torch,
    type_name,
    unseen,
)
from .record import SKETCH_SIZE, Reading, Record, traits_of_weights

_COMPRESSIONS = (("fp16", "float16"), ("bf16", "bfloat16"))
_KERAS_WEIGHTS = "torch_params."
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
                # Keras 3 keeps its statistics and seeds in parameters.
                if not weight.requires_grad and _KERAS_WEIGHTS not in name:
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
        self._sample = Sample([])
        self._versions: list[int] = []

    @unseen()
    def read(self) -> Reading:
        checksums = []
        squares = 0.0
        sketch = torch.zeros(SKETCH_SIZE, dtype=torch.float64, device="cpu")
        shared = 0
        for weight, described, is_read in zip(self._weights, self.described, self._is_read):
            checksum = 0
            for piece in pieces_of(weight) if is_read else ():
                checksum = checksum_of(piece, checksum)
                if described.ranks is None:
                    numbers = as_float64(piece)
                    squares += float(numbers.dot(numbers))
                    sketch += folded(numbers).roll(shared)
            shared += described.ranks is None
            checksums.append(checksum)
        return Reading(checksums, math.sqrt(squares), sketch.tolist())

    @unseen()
    def take_sample(self) -> None:
        self._sample = Sample(self._read)
        self._versions = [weight._version for weight in self._read]

    @unseen()
    def sample_checksums(self) -> list[int]:
        checksums = iter(self._sample.checksums())
        return [next(checksums) if is_read else 0 for is_read in self._is_read]

    @unseen()
    def have_changed(self) -> bool:
        if self._versions != [weight._version for weight in self._read]:
            return True
        if not all(map(has_data, self._read)):
            return True
        # A write through `.data` leaves the version alone.
        return Sample(self._read).checksums() != self._sample.checksums()

    @unseen()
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
            for piece in pieces_of(gradient) if has_data(gradient) else ():
                numbers = as_float64(piece)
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
        elif is_a(optimizer, "ZeroRedundancyOptimizer") and not groups:
            groups.update(dict.fromkeys(ids, _ranks_of(optimizer.process_group)))
        if _has_local_caller():
            groups.update(dict.fromkeys(ids, ()))
        return groups

    def _replicas_of(self, weight: Any, ranks: Sequence[int] | None) -> Sequence[int] | None:
        if is_a(weight, "ShardedTensor") or not has_data(weight):
            return ()
        if is_a(weight, "DTensor"):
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
        return () if is_unknown_shard else ranks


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
    for weight in weights:
        yield from traits_of_weights(type_name(weight.dtype))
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
    if _KERAS_WEIGHTS in name:
        return name.rpartition(_KERAS_WEIGHTS)[2]
    for wrapper in _WRAPPER_NAMES:
        name = name.replace(wrapper, "")
    if is_a(getattr(model, "_orig_mod", model), "DistributedDataParallel"):
        return name.partition("module.")[2]
    return name


def _groups_of_wrapper(module: Any) -> dict[int, Sequence[int]]:
    if is_a(module, "DistributedDataParallel"):
        ranks = _ranks_of(module.process_group)
        ignored = module.parameters_to_ignore
        named = module.module.named_parameters()
        return {id(weight): () if name in ignored else ranks for name, weight in named}
    if is_a(module, "FullyShardedDataParallel"):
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
