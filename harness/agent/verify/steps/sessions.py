"""Record the steps that run in TensorFlow 1's sessions, as TFRA's own tests have them.

A new operation would change the seeds of those that follow it. So this adds none, and records only
the weights. A step is a run that leads to one of the optimizers' own operations.
"""

from __future__ import annotations

import functools
import re
import weakref
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from ..endings import after_each_test
from .arrays import read_arrays
from .record import Reading, Record, Series
from .wrapping import before, is_dynamic_embedding, replace

_UPDATE = re.compile(r"(?:Resource)?(?:Sparse)?Apply(\w+)")
_WRITE = re.compile(r"Assign|Scatter|InplaceBroadcast")


class _Effects(NamedTuple):
    """What a run does to variables."""

    optimizer: str
    trained: tuple[Any, ...]
    has_other_writes: bool


class SessionWeights:
    """The variables that one run of a session trains. It lasts for one series."""

    framework = "TensorFlow 1"
    is_distributed = False

    def __init__(self, record: Record, variables: Iterable[Any], fetch: Callable[..., Any]) -> None:
        self.is_written = False
        self.described = []
        self._fetch = fetch
        self._tensors = []
        for variable in variables:
            ranks = () if is_dynamic_embedding(variable) else None
            shape = variable.shape.as_list() if ranks is None else []
            weight = record.describe(variable.op.name, shape, ranks)
            self.described.append(weight)
            self._tensors.append(None if weight.ranks else variable._as_graph_element())

    def read(self) -> Reading:
        values = iter(self._fetch([tensor for tensor in self._tensors if tensor is not None]))
        arrays = [None if tensor is None else next(values) for tensor in self._tensors]
        return read_arrays(arrays, self.described)

    def sample_checksums(self) -> list[int]:
        return [0] * len(self.described)

    def have_changed(self) -> bool:
        return self.is_written


class SessionHooks:
    """Follows all of a process's sessions. Closing one ends its series."""

    def __init__(self, record: Record, session_class: Any) -> None:
        self._record = record
        self._plain_run = session_class._do_run
        # By session, and then by the ids of the operations that a run asks for.
        self._effects: weakref.WeakKeyDictionary[Any, dict[frozenset[int], _Effects]]
        self._effects = weakref.WeakKeyDictionary()
        # By the ids of the session and of the variables.
        self._series: dict[tuple[int, ...], tuple[Series, SessionWeights]] = {}
        after_each_test.append(self._series.clear)

    def run(self, session: Any, handle: Any, targets: Any, fetches: Any, *rest: object) -> object:
        __tracebackhide__ = True
        step = None
        with self._record.guard():
            # The variables of a session on a server may be in another process.
            if handle is None and not session.sess_str:
                step = self._before_run(session, [*targets, *(tensor.op for tensor in fetches)])
        result = self._plain_run(session, handle, targets, fetches, *rest)
        if step:
            with self._record.guard():
                series, weights = step
                weights.is_written = False
                series.after_step(dict)
        return result

    def on_close(self, session: Any) -> None:
        for key in [key for key in self._series if key[0] == id(session)]:
            series, _ = self._series.pop(key)
            series.end()

    def _before_run(
        self, session: Any, operations: list[Any]
    ) -> tuple[Series, SessionWeights] | None:
        known = self._effects.setdefault(session, {})
        asked = frozenset(map(id, operations))
        if asked not in known:
            known[asked] = _effects_of(session.graph, operations)
        effects = known[asked]
        if not effects.trained:
            for _, weights in self._series.values():
                weights.is_written |= effects.has_other_writes
            return None
        key = (id(session), *map(id, effects.trained))
        if key in self._series and self._series[key][0].is_open:
            self._series[key][0].before_step()
        else:
            fetch = functools.partial(self._fetch, session)
            weights = SessionWeights(self._record, effects.trained, fetch)
            self._series[key] = self._record.begin(effects.optimizer, weights), weights
        return self._series[key]

    def _fetch(self, session: Any, tensors: list[Any]) -> Any:
        return self._plain_run(session, None, [], tensors, {}, None, None) if tensors else []


def hook_sessions(record: Record, module: Any) -> None:
    hooks = SessionHooks(record, module.BaseSession)
    replace(module.BaseSession, "_do_run", lambda *arguments: hooks.run(*arguments))
    before(record, module.BaseSession, "close", hooks.on_close)


def _effects_of(graph: Any, operations: list[Any]) -> _Effects:
    optimizer = ""
    updated = set()
    has_other_writes = False
    for operation in _with_ancestors(operations):
        if update := _UPDATE.fullmatch(operation.type):
            optimizer = update[1]
            updated.add(_source_of(operation.inputs[0]))
        has_other_writes |= bool(_WRITE.search(operation.type))
    variables = graph.get_collection("variables") + graph.get_collection("trainable_variables")
    by_operation = {one.op: one for one in variables} if updated else {}
    trained = tuple(one for operation, one in by_operation.items() if operation in updated)
    return _Effects(optimizer, trained, has_other_writes)


def _with_ancestors(operations: list[Any]) -> Iterator[Any]:
    seen = set(operations)
    waiting = list(seen)
    while waiting:
        operation = waiting.pop()
        yield operation
        earlier = {*operation.control_inputs, *(tensor.op for tensor in operation.inputs)} - seen
        seen |= earlier
        waiting += earlier


def _source_of(tensor: Any) -> Any:
    """Follow a variable out of the conditions and loops that it has been passed into."""
    while tensor.op.type in ("Switch", "RefSwitch", "Enter", "RefEnter"):
        tensor = tensor.op.inputs[0]
    return tensor.op
