"""python -m benchmarks [ROW...] prints the rows as Markdown. With none, it measures all."""

import sys
import tempfile
from pathlib import Path

from benchmarks import (
    collectives,
    coordinator,
    metrics,
    noise,
    pace,
    reading,
    running,
    scheduling,
    silent,
    skipping,
    stack,
    steps,
    warm,
)
from benchmarks.tools import Measurement

ROWS: dict[str, Measurement] = {
    "mpi4py": pace.mpi4py_suite,
    "small-files": pace.small_files,
    "trivial": pace.trivial,
    "children": pace.children,
    "keras": stack.keras_suite,
    "files": warm.files,
    "memory": warm.memory,
    "watch": warm.watch,
    "overhead": running.overhead,
    "build": stack.cold_build,
    "verdict": running.verdict,
    "verdict-horovod": stack.verdict,
    "silent-faults": silent.faults,
    "noise": noise.between_ranks,
    "replicas": steps.cost,
    "collectives": collectives.cost_of_a_call,
    "reuse": skipping.reuse,
    "shards": skipping.shards,
    "report": reading.report,
    "plan": reading.plan,
    "diagnose": reading.diagnose,
    "history": reading.history,
    "metrics-history": metrics.history,
    "metrics-detection": metrics.detection,
    "schedule": scheduling.simulate,
    "coordinator": coordinator.coordinate,
}

if unknown := set(sys.argv[1:]) - ROWS.keys():
    sys.exit(f"No row {', '.join(unknown)}. The rows are: {', '.join(ROWS)}.")
print("| Work | Harness | Baseline | Result |\n|---|---|---|---|")
for name in sys.argv[1:] or ROWS:
    with tempfile.TemporaryDirectory() as folder:
        for row in ROWS[name](Path(folder)):
            print(f"| {' | '.join(row)} |", flush=True)
