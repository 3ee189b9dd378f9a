"""Record the steps that run in TensorFlow 1's sessions, as TFRA's own tests have them.

A new operation would change the seeds of those that follow it. So this adds none, and records only
the weights. A step is a run that leads to one of the optimizers' own operations, or that both
computes gradients and writes to a trainable variable.
"""

from __future__ import annotations

import functools
import importlib
import re
import weakref
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from ..endings import after_each_test
from .arrays import read_arrays
from .record import Reading, Record, Series
from .wrapping import before, is_dynamic_embedding, replace

_UPDATE = re.compile(r"(?:Resource)?(?:Sparse)?Apply(\w+)")
_WRITE = re.compile(r"Assign|Scatter|InplaceBroadcast")
_CALL = re.compile(r"If|Case|While|StatefulPartitionedCall")
# The name scopes of `tf.gradients` and of a tape.
_GRADIENT = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")


class _Effects(NamedTuple):
    """What a run does to variables."""

    optimizer: str
    trained: tuple[Any, ...]
    # The operations that make the variables which it writes to.
    written: set[Any]


class SessionWeights:
    """The variables that one run of a session trains. It lasts for one series."""

    framework = "TensorFlow 1"
    is_distributed = False

    def __init__(self, record: Record, variables: Iterable[Any], fetch: Callable[..., Any]) -> None:
        self.is_written = False
        self.described = []
        self._fetch = fetch
        self._tensors = []
        self.sources = set()
        for variable in variables:
            ranks = () if is_dynamic_embedding(variable) else None
            shape = variable.shape.as_list() if ranks is None else []
            weight = record.describe(variable.op.name, shape, ranks)
            self.described.append(weight)
            if not weight.ranks:
                self.sources.add(variable.op)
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
        operations = [*targets, *(tensor.op for tensor in fetches)]
        run = self.recording(self._plain_run, session, operations, is_partial=handle is not None)
        return run(session, handle, targets, fetches, *rest)

    def recording(
        self,
        plain: Callable[..., Any],
        session: Any,
        operations: list[Any],
        is_partial: bool = False,
    ) -> Callable[..., Any]:
        """Wrap a function that runs these operations."""

        def run(*arguments: object, **keywords: object) -> object:
            __tracebackhide__ = True
            step = None
            with self._record.guard():
                step = self._before_run(session, operations, is_partial)
            result = plain(*arguments, **keywords)
            if step:
                with self._record.guard():
                    series, weights = step
                    weights.is_written = False
                    series.after_step(dict)
            return result

        return run

    def on_close(self, session: Any) -> None:
        for key in [key for key in self._series if key[0] == id(session)]:
            series, _ = self._series.pop(key)
            series.end()

    def _before_run(
        self, session: Any, operations: list[Any], is_partial: bool
    ) -> tuple[Series, SessionWeights] | None:
        known = self._effects.setdefault(session, {})
        asked = frozenset(map(id, operations))
        if asked not in known:
            known[asked] = _effects_of(session.graph, operations)
        effects = known[asked]
        if not effects.trained:
            for _, weights in self._series.values():
                weights.is_written |= not weights.sources.isdisjoint(effects.written)
            return None
        # The variables of a session on a server may be in another process.
        if is_partial or session.sess_str:
            self._record.note_unseen("in a partial run" if is_partial else "on a TensorFlow server")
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
    _hook_callables(record, module, hooks)
    before(record, module.BaseSession, "close", hooks.on_close)


def _hook_callables(record: Record, module: Any, hooks: SessionHooks) -> None:
    """A session's callables bypass its `run`. Keras's `fit` trains through one."""
    plain_from_fetches = module.BaseSession.make_callable
    plain_from_options = module.BaseSession._make_callable_from_options

    def from_fetches(
        session: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False
    ) -> object:
        __tracebackhide__ = True
        made = plain_from_fetches(session, fetches, feed_list, accept_options)
        # One with a feed does call `run`.
        if not feed_list:
            with record.guard():
                asked = module._FetchHandler(session.graph, fetches, {})
                operations = [*asked.targets(), *(tensor.op for tensor in asked.fetches())]
                return hooks.recording(made, session, operations)
        return made

    def from_options(session: Any, callable_options: Any) -> object:
        __tracebackhide__ = True
        made = plain_from_options(session, callable_options)
        with record.guard():
            tensors = [*callable_options.target, *callable_options.fetch]
            names = [name.partition(":")[0] for name in tensors]
            operations = list(map(session.graph.get_operation_by_name, names))
            return hooks.recording(made, session, operations)
        return made

    replace(module.BaseSession, "make_callable", from_fetches)
    replace(module.BaseSession, "_make_callable_from_options", from_options)


def _effects_of(graph: Any, operations: list[Any]) -> _Effects:
    optimizer = "the optimizer"
    updated = set()
    written: set[Any] = set()
    has_gradients = False
    for operation in _with_ancestors(operations):
        if update := _UPDATE.fullmatch(operation.type):
            optimizer = update[1]
            updated.add(_source_of(operation.inputs[0]))
        written.update(map(_source_of, _written_by(operation)))
        has_gradients |= bool(_GRADIENT.search(operation.name))
    trainable = graph.get_collection("trainable_variables") if updated or has_gradients else []
    if has_gradients:
        # Sparse updates, and some optimizers, have no operation of their own.
        updated |= written & {one.op for one in trainable if not is_dynamic_embedding(one)}
    variables = graph.get_collection("variables") + trainable if updated else []
    by_operation = {one.op: one for one in variables}
    trained = tuple(one for operation, one in by_operation.items() if operation in updated)
    return _Effects(optimizer, trained, written)


def _written_by(operation: Any) -> Iterable[Any]:
    if _CALL.fullmatch(operation.type):
        resources = importlib.import_module("tensorflow.python.framework.auto_control_deps_utils")
        _, written = resources.get_read_write_resource_inputs(operation)
        return list(written)
    return list(operation.inputs) if _WRITE.search(operation.type) else []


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
