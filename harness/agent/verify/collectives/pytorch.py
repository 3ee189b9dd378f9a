"""Hooks on PyTorch's process groups, and on DDP.

Calls from native code pass no hook. A group counts its calls, so each such call is recorded as one
that matches any other. Those of DDP are known in advance, and are recorded as expected.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from dataclasses import dataclass, field
from sys import _getframe
from types import FrameType
from typing import Any, Callable, Iterator, Sequence
from weakref import WeakKeyDictionary, WeakSet

from ...call_records import OF_DDP, Entered, Freed, Raised, Withdrawn
from ...flight_recorder import replace_function, world_name
from ...importing import after_import
from ...layout import AGENT_FOLDER, in_root
from ...private_apis import drop_own_frame, hide_from_dynamo, process_groups
from ...probes.frameworks import followed_by
from .writer import Signature, Writer, place_of

_LIBRARY = "torch"
# By method of `ProcessGroup`: the call's name, and the position of an argument whose type counts.
_COLLECTIVES: dict[str, tuple[str, int | None]] = {
    "allreduce": ("all_reduce", 1),
    "allreduce_coalesced": ("all_reduce_coalesced", 1),
    "broadcast": ("broadcast", 1),
    "reduce": ("reduce", 1),
    "allgather": ("all_gather", 2),
    "_allgather_base": ("all_gather", 2),
    "all_gather_single": ("all_gather", 2),
    "allgather_coalesced": ("all_gather_coalesced", None),
    "allgather_into_tensor_coalesced": ("all_gather_coalesced", None),
    "all_gather_single_coalesced": ("all_gather_coalesced", None),
    "gather": ("gather", 2),
    "scatter": ("scatter", 1),
    "reduce_scatter": ("reduce_scatter", 1),
    "_reduce_scatter_base": ("reduce_scatter", 1),
    "reduce_scatter_single": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter_coalesced", None),
    "reduce_scatter_single_coalesced": ("reduce_scatter_coalesced", None),
    "alltoall": ("all_to_all", None),
    "alltoall_base": ("all_to_all", 2),
    "all_to_all_single": ("all_to_all", 2),
    "barrier": ("barrier", None),
    "monitored_barrier": ("monitored_barrier", None),
}
# These are no collectives, but a group may count them.
_COUNTED = ("send", "recv", "recv_anysource", "_start_coalescing", "_end_coalescing")
_OF_ONE_LENGTH = ("all_reduce", "broadcast", "reduce")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_BUCKET: Signature = "all_reduce", None, None, OF_DDP, None
_NATIVE: Signature = None, None, None, None, None
_C10D_FILES = ("/distributed_c10d.py", "/c10d_logger.py")
# Under `join`, a rank that has run out of batches makes DDP's calls from these files.
_SHADOWING = ("/torch/nn/parallel/distributed.py", "/ddp_comm_hooks/default_hooks.py")
# All that runs during a call.
_OUR_CODE = (
    *("verify/collectives/", "call_records.py", "user_lines.py"),
    *("probes/frameworks.py", "private_apis.py"),
)

_Reader = Callable[[Sequence[Any], "dict[str, Any]", "list[int]"], Signature]
_operators: dict[int, str] = {}


class _Method:
    """A hook that a subclass does not see. PyTorch would take it for that class's own method."""

    def __init__(self, owner: type, name: str, hook: Callable[..., Any]) -> None:
        self._owner = owner
        self._plain = vars(owner)[name]
        self._hook: Any = hook

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        return (self._hook if kind is self._owner else self._plain).__get__(instance, kind)


@dataclass(eq=False)
class _Group:
    name: str
    ranks: list[int]
    # The group's own count of calls, when all had been recorded. None if it keeps no count.
    counted: int | None
    # One item for each thread that is in a hooked call.
    callers: list[None] = field(default_factory=list)
    # The call that native code is expected to make, and the frame that led to it.
    expected: tuple[Signature, FrameType | None] | None = None


class PytorchHooks:
    """`install` is called once, with `distributed_c10d`. The hooks stay until the process ends.

    A group is followed if PyTorch has made it, and so given it a name that all its members know.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # To hold a group would keep its connections open.
        self._groups: WeakKeyDictionary[Any, _Group] = WeakKeyDictionary()
        # The groups on which the next backward pass is to reduce buckets.
        self._due: WeakSet[Any] = WeakSet()
        self._with_comm_hooks: WeakSet[Any] = WeakSet()

    def install(self, c10d: Any) -> None:
        self._c10d = c10d
        kind = c10d.ProcessGroup
        for method in vars(kind).keys() & {*_COLLECTIVES, *_COUNTED}:
            hook = self._recording(method, getattr(kind, method))
            setattr(kind, method, _Method(kind, method, hook))
        paths = [in_root(AGENT_FOLDER, path) for path in _OUR_CODE]
        for rules in ("torch._dynamo.trace_rules", "torch._dynamo.skipfiles"):
            after_import(rules, functools.partial(hide_from_dynamo, paths))
        self._follow(c10d, "init_process_group", self._join)
        for name in ("new_group", "split_group", "shrink_group"):
            if hasattr(c10d, name):
                self._follow(c10d, name, self._update_groups)
        plain_destroy = c10d.destroy_process_group

        @functools.wraps(plain_destroy)
        def destroy(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            self._writer.guarded(self._flush)
            return plain_destroy(*arguments, **keywords)

        replace_function(c10d, "destroy_process_group", destroy)
        self._follow(c10d, "destroy_process_group", self._update_groups)
        self._writer.flushes.append(self._flush)
        hook_ddp = functools.partial(self._writer.guarded, self._hook_ddp)
        after_import("torch.nn.parallel.distributed", hook_ddp)

    def _follow(self, c10d: Any, name: str, follow: Callable[[], None]) -> None:
        def after(*_: object, **__: object) -> None:
            self._writer.guarded(follow)

        replace_function(c10d, name, followed_by(getattr(c10d, name), after))

    def _join(self) -> None:
        c10d = self._c10d
        self._groups.clear()
        # Such a world has only one real process.
        if c10d.get_backend() in ("fake", "threaded"):
            return
        self._writer.join(_LIBRARY, world_name(c10d), c10d.get_rank(), c10d.get_world_size())
        self._update_groups()

    def _update_groups(self) -> None:
        current = process_groups(self._c10d)
        for group in set(self._groups) - set(current):
            self._writer.write(Freed(_LIBRARY, self._groups.pop(group).name))
        for group in set(current) - set(self._groups):
            if self._c10d.get_backend(group) in ("fake", "threaded"):
                continue
            name, ranks = current[group]
            title = f"the process group made at {place_of(_getframe())}"
            if group is self._c10d.GroupMember.WORLD:
                title = "the default process group"
            # Groups with different members may be given one name.
            key = f"{name} {hash(tuple(ranks))}"
            self._groups[group] = _Group(key, ranks, _count_of(group))
            self._writer.write(Entered(_LIBRARY, key, title, len(ranks)))

    def _recording(self, method: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        read = _reader(*_COLLECTIVES[method]) if method in _COLLECTIVES else None
        writer = self._writer

        @functools.wraps(plain)
        def call(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            known = self._before(read, arguments, keywords, _getframe().f_back)
            try:
                return plain(*arguments, **keywords)
            except BaseException as error:
                if known and read:
                    raised = Raised(_LIBRARY, known.name, isinstance(error, RuntimeError))
                    writer.guarded(writer.write, raised)
                drop_own_frame(error)
                raise
            finally:
                if known:
                    self._after(arguments[0], known)

        return call

    def _before(
        self, read: _Reader | None, arguments: Any, keywords: Any, caller: FrameType | None
    ) -> _Group | None:
        """Record a call, and return its group if that is followed."""
        try:
            known = self._groups.get(arguments[0])
            if not known:
                return None
            known.callers.append(None)
            if len(known.callers) == 1:
                self._catch_up(arguments[0], known)
            if not read:
                return known
            while caller and (file := caller.f_code.co_filename).endswith(_C10D_FILES):
                caller = caller.f_back
            signature = read(arguments, keywords, known.ranks)
            # In a backward pass, another rank may be known only to be near its buckets.
            is_for_ddp = known.expected or (caller and file.endswith(_SHADOWING))
            if is_for_ddp and signature[0] == "all_reduce":
                signature = "all_reduce", None, None, None, None
            self._writer.write_call(_LIBRARY, known.name, signature, caller)
        except Exception as error:
            self._writer.note_failure(error)
            return None
        return known

    def _after(self, group: Any, known: _Group) -> None:
        try:
            if known.counted is not None:
                known.counted = group._get_sequence_number_for_group()
            known.callers.pop()
            if known.expected:
                self._writer.write_call(_LIBRARY, known.name, *known.expected, "expected")
        except Exception as error:
            self._writer.note_failure(error)

    def _catch_up(self, group: Any, known: _Group) -> None:
        """Record the calls that native code has made."""
        if known.counted is None:
            return
        count = group._get_sequence_number_for_group()
        made = count - known.counted
        if not (made or known.expected):
            return
        known.counted = count
        if known.expected:
            self._writer.write(Withdrawn(_LIBRARY, known.name))
        signature, caller = known.expected or (_NATIVE, None)
        for _ in range(made):
            self._writer.write_call(_LIBRARY, known.name, signature, caller, "made")

    def _flush(self) -> None:
        for group, known in list(self._groups.items()):
            if not known.callers and not known.expected:
                self._catch_up(group, known)

    def _hook_ddp(self, _module: Any) -> None:
        torch = sys.modules["torch"]
        dist: Any = sys.modules["torch.distributed"]
        reducer = dist.Reducer
        reducer.prepare_for_backward = followed_by(reducer.prepare_for_backward, self._note_forward)
        for name in ("_register_comm_hook", "_register_builtin_comm_hook"):
            setattr(dist, name, followed_by(getattr(dist, name), self._note_comm_hook))
        plain_backward = torch.autograd.backward
        plain_broadcast = dist._broadcast_coalesced

        @functools.wraps(plain_backward)
        def backward(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            try:
                if not self._due:
                    return plain_backward(*arguments, **keywords)
                groups = list(self._due)
                self._due.clear()
                with self._expecting(groups, _BUCKET, _getframe().f_back):
                    return plain_backward(*arguments, **keywords)
            except BaseException as error:
                drop_own_frame(error)
                raise

        @functools.wraps(plain_broadcast)
        def broadcast(group: Any, *arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            signature = "broadcast", None, None, OF_DDP, None
            with self._expecting([group], signature, _getframe().f_back):
                return plain_broadcast(group, *arguments, **keywords)

        torch.autograd.backward = backward
        dist._broadcast_coalesced = broadcast

    def _note_forward(self, reducer: Any, *_: object) -> None:
        # Between this and DDP's own method is the frame of `followed_by`.
        group = _getframe(2).f_locals["self"].process_group
        if reducer not in self._with_comm_hooks:
            self._due.add(group)

    def _note_comm_hook(self, reducer: Any, *_: object) -> None:
        """Such a hook may make any calls."""
        self._with_comm_hooks.add(reducer)

    @contextlib.contextmanager
    def _expecting(
        self, groups: Sequence[Any], signature: Signature, caller: FrameType | None
    ) -> Iterator[None]:
        followed = [(group, self._groups[group]) for group in groups if group in self._groups]
        followed = [pair for pair in followed if pair[1].counted is not None]
        for group, known in followed:
            self._writer.guarded(self._expect, group, known, (signature, caller))
        try:
            yield
        finally:
            for group, known in followed:
                self._writer.guarded(self._expect, group, known, None)

    def _expect(
        self, group: Any, known: _Group, expected: tuple[Signature, FrameType | None] | None
    ) -> None:
        self._catch_up(group, known)
        known.expected = expected
        if expected:
            self._writer.write_call(_LIBRARY, known.name, *expected, "expected")


def _count_of(group: Any) -> int | None:
    """Only some backends count their calls."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def _reader(name: str, position: int | None) -> _Reader:
    # To look up what a call's options lack is slow.
    has_op = "reduce" in name
    has_root = name in _ROOTED
    has_one_length = name in _OF_ONE_LENGTH

    def read(arguments: Sequence[Any], keywords: dict[str, Any], ranks: list[int]) -> Signature:
        options = keywords.get("opts", arguments[-1])
        op = getattr(options, "reduceOp", None) if has_op else None
        root = getattr(options, "rootRank", None) if has_root else None
        dtype = None
        length = None
        tensor: Any = arguments[position] if position and position < len(arguments) else None
        while isinstance(tensor, (list, tuple)) and tensor:
            tensor = tensor[0]
        if hasattr(tensor, "dtype") and (elements := tensor.numel()):
            dtype = _name_of(tensor.dtype)
            length = elements if has_one_length else None
        return (
            name,
            None if op is None else _name_of_operator(op),
            dtype,
            length,
            ranks[root] if root is not None and 0 <= root < len(ranks) else None,
        )

    return read


def _name_of_operator(op: Any) -> str:
    kind = getattr(op, "op", op)
    # To hash or compare the enum itself is slow.
    number = kind.value
    if number not in _operators:
        _operators[number] = kind.name
    return _operators[number]


@functools.lru_cache(maxsize=256)
def _name_of(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]
