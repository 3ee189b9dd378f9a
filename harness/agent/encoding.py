"""Events as lines of JSON, and back."""

from __future__ import annotations

from json import JSONDecoder, dumps
from typing import Any, Sequence

from . import check_events, process_events, protocol
from .process_events import Child, Children, Frame, Halted, ProcessState, Raised
from .protocol import Event, Stamped

# Marks our events among whatever an image's entrypoint prints.
EVENT_PREFIX = "@harness "
# These names are stored in a job's rank-N.jsonl files, so they must not change.
_KINDS: dict[str, Any] = {
    "launched": protocol.Launched,
    "exit": protocol.Exited,
    "bound": protocol.Bound,
    "cold": protocol.Cold,
    "collecting": protocol.Collecting,
    "skipped_file": protocol.SkippedFile,
    "collected": protocol.Collected,
    "found": protocol.TestsFound,
    "python_started": protocol.PythonStarted,
    "python_ended": protocol.PythonEnded,
    "loading": protocol.LoadingTests,
    "failure_aside": protocol.FailedAside,
    "ready": protocol.Ready,
    "failure": protocol.Failed,
    "rerun": protocol.Rerun,
    "finish": protocol.Finished,
    "warned": protocol.Warned,
    "objection": protocol.SessionFailed,
    "summarising": protocol.Summarising,
    "measuring": protocol.CoverageStarted,
    "durations": protocol.DurationsAsked,
    "prompt": protocol.Prompt,
    "sighted": protocol.BlockedAnswer,
    "world": protocol.World,
    "probe": protocol.Probed,
    "stale": protocol.Stale,
    "launcher_started": protocol.LauncherStarted,
    "launcher_ended": protocol.LauncherEnded,
    "start": protocol.Started,
    "output": protocol.Output,
    "printed": protocol.Printed,
    "training": check_events.TrainingStarted,
    "step": check_events.Stepped,
    "steps_lost": check_events.StepsLost,
    "measured": protocol.Measured,
    "resumed": protocol.Resumed,
    "file": protocol.FilePiece,
    "junit": protocol.JunitPiece,
    "gathered": protocol.ArtifactsSent,
    "listed": protocol.PathsListed,
    "covered": protocol.CoverageTotal,
    "disconnected": protocol.Disconnected,
    "children": process_events.Children,
    "neighbours": process_events.Neighbours,
    "halt": process_events.Halted,
    "end": protocol.Ended,
    "calls": check_events.Calls,
    "flight_record": check_events.FlightRecord,
    "mismatched": check_events.Mismatched,
    "calls_compared": check_events.CallsCompared,
    "arrived": protocol.NodeReady,
    "alive": protocol.Alive,
    "unplugged": protocol.AddressLost,
    "remote_call": protocol.RemoteCall,
    "remote_ended": protocol.RemoteEnded,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
# These skip some checks, which count when a thousand ranks report each test.
_make = tuple.__new__
_decode = JSONDecoder().raw_decode


def to_dict(event: Event) -> dict[str, Any]:
    return {"kind": _NAMES[type(event)], **event._asdict()}


def from_dict(fields: dict[str, Any]) -> Event:
    kind = _KINDS[fields["kind"]]
    event: Event = _make(kind, map(fields.__getitem__, kind._fields))
    if isinstance(event, Children):
        children = [_child(Child(*child)) for child in event.children]
        return event._replace(children=children, errors=_errors(event.errors))
    if not isinstance(event, Halted):
        return event
    processes = []
    for process_index, phase, threads, native in event.processes:
        stacks = [_frames(thread) for thread in threads]
        processes.append(ProcessState(process_index, phase, stacks, _frames(native)))
    return event._replace(processes=processes)


def _child(child: Child) -> Child:
    threads = [_frames(thread) for thread in child.threads]
    return child._replace(errors=_errors(child.errors), threads=threads)


def _errors(listed: Sequence[Any]) -> list[Raised]:
    errors = [Raised(*error) for error in listed]
    return [error._replace(frames=_frames(error.frames)) for error in errors]


def _frames(listed: Sequence[Any]) -> list[Frame]:
    return [Frame(*frame) for frame in listed]


def to_line(stamped: Stamped) -> str:
    fields = {**to_dict(stamped.event), "node": stamped.node, "time": stamped.time}
    return f"{EVENT_PREFIX}{dumps(fields)}\n"


def print_event(event: Event) -> None:
    """Report an event from a program that runs alone, with no coordinator to stamp it."""
    print(to_line(Stamped(event, 0, 0)), end="", flush=True)


def from_line(line: str) -> Stamped | None:
    """Return None for a line that holds no event."""
    try:
        fields, _ = _decode(line.partition(EVENT_PREFIX)[2])
        return _make(Stamped, (from_dict(fields), fields["node"], fields["time"]))
    except (ValueError, KeyError, TypeError):
        return None
