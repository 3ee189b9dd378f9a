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
from weakref import WeakSet, ref

from ...call_records import OF_DDP, Entered, Freed, Raised, Withdrawn
from ...flight_recorder import group_key, replace_function, world_name
from ...importing import after_import
from ...layout import AGENT_FOLDER, in_root
from ...private_apis import drop_own_frame, hide_from_dynamo, process_groups
from ...probes.frameworks import followed_by
from .pytorch_arguments import COLLECTIVES, reader
from .writer import Signature, Writer, place_of

_LIBRARY = "torch"
# These are no collectives, but a group may count them.
_COUNTED = ("send", "recv", "recv_anysource", "_start_coalescing", "_end_coalescing")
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
        self._groups: dict[ref[Any], _Group] = {}
        # The groups on which the next backward pass is to reduce buckets.
        self._due: WeakSet[Any] = WeakSet()
        self._with_comm_hooks: WeakSet[Any] = WeakSet()
        self._uses_join = False

    def install(self, c10d: Any) -> None:
        self._c10d = c10d
        kind = c10d.ProcessGroup
        for method in vars(kind).keys() & {*COLLECTIVES, *_COUNTED}:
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
        hook_join = functools.partial(self._writer.guarded, self._hook_join)
        after_import("torch.distributed.algorithms.join", hook_join)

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
        for gone in self._groups.keys() - map(ref, current):
            self._writer.write(Freed(_LIBRARY, self._groups.pop(gone).name))
        for group in current:
            if ref(group) in self._groups:
                continue
            if self._c10d.get_backend(group) in ("fake", "threaded"):
                continue
            name, ranks = current[group]
            title = f"the process group made at {place_of(_getframe())}"
            if group is self._c10d.GroupMember.WORLD:
                title = "the default process group"
            key = group_key(name, ranks)
            self._groups[ref(group)] = _Group(key, ranks, _count_of(group))
            self._writer.write(Entered(_LIBRARY, key, title, len(ranks)))

    def _recording(self, method: str, plain: Callable[..., Any]) -> Callable[..., Any]:  # noqa: C901
        read = reader(self._c10d, method) if method in COLLECTIVES else None
        writer = self._writer

        # Helpers would add a third to its cost, since Gloo's threads leave the caches cold.
        @functools.wraps(plain)
        def call(group: Any, /, *arguments: Any, **keywords: Any) -> Any:  # noqa: C901
            __tracebackhide__ = True
            known = None
            try:
                if known := self._groups.get(ref(group)):
                    known.callers.append(None)
                    if known.counted is not None and len(known.callers) == 1:
                        count = group._get_sequence_number_for_group()
                        if count != known.counted or known.expected:
                            self._catch_up(group, known)
                    if read:
                        caller = _getframe().f_back
                        signature = read(arguments, keywords, known.ranks)
                        if known.expected or (self._uses_join and _is_shadowing(caller)):
                            signature = _near_buckets(signature)
                        writer.write_call(_LIBRARY, known.name, signature, caller)
            except Exception as error:
                writer.note_failure(error)
            try:
                return plain(group, *arguments, **keywords)
            except BaseException as error:
                if known and read:
                    raised = Raised(_LIBRARY, known.name, isinstance(error, RuntimeError))
                    writer.guarded(writer.write, raised)
                drop_own_frame(error)
                raise
            finally:
                if known:
                    try:
                        if known.counted is not None:
                            known.counted = group._get_sequence_number_for_group()
                        known.callers.pop()
                        if known.expected:
                            writer.write_call(_LIBRARY, known.name, *known.expected, "expected")
                    except Exception as error:
                        writer.note_failure(error)

        return call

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
        for reference, known in list(self._groups.items()):
            group = reference()
            if group is not None and not known.callers and not known.expected:
                self._catch_up(group, known)

    def _hook_join(self, module: Any) -> None:
        def note(*_: object, **__: object) -> None:
            self._uses_join = True

        module.Join.__init__ = followed_by(module.Join.__init__, note)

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
        followed = []
        for group in groups:
            known = self._groups.get(ref(group))
            if known and known.counted is not None:
                followed.append((group, known))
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


def _is_shadowing(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename.endswith(_C10D_FILES):
        frame = frame.f_back
    return bool(frame and frame.f_code.co_filename.endswith(_SHADOWING))


def _near_buckets(signature: Signature) -> Signature:
    """In a backward pass, another rank may be known only to be near its buckets."""
    return ("all_reduce", None, None, None, None) if signature[0] == "all_reduce" else signature
