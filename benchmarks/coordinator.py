"""The real hub, coordinator and recorder, with simulated node agents and no network."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tools import Row
from harness.agent import encoding, orders, protocol
from harness.agent.spec import AttemptSpec
from harness.execution.logs import JobLogs
from harness.execution.streams import Nodes
from harness.results.folder import mark_as_ours
from harness.verdicts.attempt.recorder import AttemptRecorder
from harness.verdicts.job.judging import judge

_RANKS_ON_A_NODE, _TESTS, _ROUNDS = 8, 40, 5


def coordinate(folder: Path) -> Iterator[Row]:
    # Take turns, so that a slow spell of the machine hits both sizes alike.
    rounds = [
        (*_per_test(folder / f"few{turn}", 16), *_per_test(folder / f"many{turn}", 128))
        for turn in range(_ROUNDS)
    ]
    few, few_recorded, many, many_recorded = map(statistics.median, zip(*rounds, strict=True))
    work = f"{128 * _RANKS_ON_A_NODE:,} simulated ranks on 128 nodes"
    for title, small, large in (
        (f"Coordinating one test of {work}", few, many),
        ("Recording that test, while the next one runs", few_recorded, many_recorded),
    ):
        result = f"{large / small:.1f} times as long for 8 times the ranks"
        yield title, f"{large * 1000:.0f} ms", f"On 16 nodes: {small * 1000:.1f} ms", result


def _per_test(folder: Path, count: int) -> tuple[float, float]:
    """Return the median seconds that a test takes to coordinate, and to record."""
    ranks, tests = count * _RANKS_ON_A_NODE, [f"test_it.py::test_{n}" for n in range(_TESTS)]
    spec = AttemptSpec(300, 300, 10, ranks=ranks, nodes=[f"node{n}" for n in range(count)])
    recorder, published, sent = AttemptRecorder(1, spec), list[protocol.Stamped](), list[bytes]()
    nodes = Nodes(spec, published.append, lambda _node, data: sent.append(data))
    coordinating, recording = [], []
    mark_as_ours(folder)
    with JobLogs(folder, Path(f"{count}"), ranked=True) as logs:
        for done, due in zip([None, *tests], [*tests, None], strict=True):
            chunks = [
                _said(n, own, tests, done, due) for n, own in enumerate(spec.processes_by_node())
            ]
            began = time.process_time()
            # At worst each node's events come alone, and the coordinator decides after each.
            for node, chunk in enumerate(chunks):
                nodes.feed(node, chunk, now := time.monotonic())
                nodes.advance(now)
            released = time.process_time()
            for stamped in published:
                recorder.feed(stamped)
                logs.write(stamped.event)
            coordinating.append(released - began)
            recording.append(time.process_time() - released)
            assert [type(orders.order_from_line(line)) for line in sent] == [orders.Release] * count
            sent.clear()
            published.clear()
    runs = recorder.runs.by_test()
    assert [judge(test, runs[test], ranks).verdict for test in tests] == ["passed"] * _TESTS
    return statistics.median(coordinating[1:]), statistics.median(recording[1:])


def _said(
    node: int, processes: range, tests: list[str], done: str | None, due: str | None
) -> bytes:
    """Return a node's events from one barrier to the next."""
    events: list[protocol.Event] = [] if done else [protocol.LauncherStarted()]
    for process_index in processes:
        if done:
            finished = protocol.Finished(process_index, done, "passed", "", 0.01, [], False, [])
            events += [protocol.Started(process_index, done), finished]
        else:
            events += [
                protocol.Launched(process_index),
                protocol.Collected(process_index, tests, 0, [], [], {}),
            ]
        events.append(protocol.Ready(process_index, due))
    lines = (encoding.to_line(protocol.Stamped(one, node, time.monotonic())) for one in events)
    return "".join(lines).encode()
