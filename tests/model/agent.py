"""Plays the agent in the invented project. It finds the faults in the files that it is given."""

import base64
import json
from collections import Counter
from dataclasses import dataclass, field

from support.fake_backend import FakeMachine
from support.trainings import events_of

from harness.agent import layout, process_events
from harness.agent import protocol as events
from harness.agent.spec import in_order, is_selected, lies_in
from harness.backends.protocol import NodeLost, Resources
from harness.builders.protocol import BuildError
from harness.util.errors import MissingHardware, Unavailable
from model.world import (
    CASES,
    FILES,
    LAST,
    PRINTER,
    SCRIPT,
    SLOW,
    TESTS,
    Fault,
    circumstances,
    showing,
)

_FAILURES = ("fail", "fail-otherwise", "crash", "rare")


@dataclass
class Mishap:
    """Something that happens once, as the n-th test of a command starts."""

    kind: str
    countdown: int


@dataclass
class Sighting:
    """What really happened to one job in one command."""

    circumstances: frozenset
    # Each test's tries, and the tests and files that got to their end or to their fault.
    tries: Counter = field(default_factory=Counter)
    reached: set = field(default_factory=set)
    # The faults that showed only since one test ran before another.
    by_order: dict = field(default_factory=dict)


class ModelMachine(FakeMachine):
    def __init__(self):
        super().__init__()
        self.world = None
        self.begin()

    def begin(self, mishap=None):
        self.mishap = mishap
        self.has_had_mishap = False
        self.sightings = {}
        self.calls.clear()

    def why_not_runnable(self, job, request):
        if job.cell.gpu and not self.world.has_gpus:
            return MissingHardware("this machine has no GPU")
        if job.cell.name == self.world.broken_cell or job.suite.nodes > 1:
            return Unavailable("no Docker engine answers")
        return None

    def recipe(self, cell):
        return self.world.recipe

    def build(self, cell, log):
        if self.world.recipe == "broken":
            log(b"error: the compiler failed\n")
            raise BuildError("install.sh exited with code 1")

    def play(self, call):
        if call.job == Resources().name:
            # It asks what the cell has installed, and has no files.
            return [events.Probed(0, True, {}, {}, _installed_in(call.cell), {})]
        suite = call.job.partition("/")[2]
        now = circumstances(self.world, call.request, call.cell.name, suite)
        sighting = self.sightings.setdefault(call.job, Sighting(now))
        return getattr(_Program(self, call, sighting), call.program.replace(".", "_"))()

    def mishap_now(self):
        if not self.mishap:
            return None
        self.mishap.countdown -= 1
        self.has_had_mishap |= self.mishap.countdown == 0
        return self.mishap.kind if self.mishap.countdown == 0 else None


class _Halt(Exception):
    pass


class _Program:
    def __init__(self, machine, call, sighting):
        self._machine = machine
        self._call = call
        self._spec = call.spec
        self._sighting = sighting
        names = [SCRIPT] if call.job.endswith("/train") else FILES
        faults = [Fault(**one) for name in names for one in json.loads(call.copied(name))]
        self._faults = showing(faults, sighting.circumstances)
        self._covered = []
        self._passed = set()

    @property
    def _processes(self):
        return range(self._spec.ranks or 1)

    @property
    def _runs_one_file(self):
        return self._spec.pytest.isolation != "job"

    @property
    def _has_floor(self):
        return "--cov-fail-under=100" in self._spec.pytest.args

    def probes_hardware(self):
        yield events.Probed(0, True, {"hardware": "2 x CPU"}, {}, {}, {})

    def probes_probe(self):
        packages = _installed_in(self._call.cell)
        packages.update({"lib": "0"} if self._faults.get("cell") == "wrong-pin" else {})
        facts = {"python": "3.11.0", **({"gpus": "1"} if self._call.cell.gpu else {})}
        yield events.Probed(0, True, facts, {}, packages, {})

    def combine(self):
        files = self._call.files
        data = [path for name, path in files.items() if name.startswith(layout.COVERAGE_FOLDER)]
        lines = list(range(len(TESTS)))
        missed = sorted(set(lines).difference(*(json.loads(one.read_text()) for one in data)))
        percent = 100 - 100 * len(missed) / len(lines)
        yield events.CoverageTotal(percent, f"{percent:.0f}", 100 if missed else None, "table")
        own = {"digest": "", "lines": lines, "missed_lines": missed}
        report = {"lib.py": {**own, "taken_branches": [], "missed_branches": []}}
        yield _file("coverage-report", layout.LINES_FILE, report)

    def supervisor(self):
        if self._faults.get("cell") == "silent":
            yield events.Ended()
            return
        yield from map(events.Launched, self._processes)
        try:
            yield from self._run()
        except _Halt as halt:
            if halt.args[0] == "agent":
                return
            states = [
                process_events.ProcessState(process_index, "testing", [])
                for process_index in self._processes
            ]
            yield process_events.Halted(halt.args[0], states, 0, "")
        if self._has_floor:
            yield _file("coverage-data", "data", self._covered)
        yield events.Ended()

    def _run(self):
        if self._spec.ranks == 1:
            return self._on_one_rank()
        if not self._spec.script:
            return self._pytest()
        return self._runner() if self._machine.world.runner else self._script()

    def _on_one_rank(self):
        """No test has its fault here, and none counts as run."""
        yield events.Collected(0, [SLOW], 0, [], [], {})
        yield events.Started(0, SLOW)
        yield from events_of(0, 0, 1, steps=1)
        yield events.Finished(0, SLOW, "passed", "", 1, [], False, [])
        yield events.Started(0, None)
        yield events.Exited(0, 0, False, clean=True)

    def _train(self, fault=None):
        """A process that is no rank starts two of its own."""
        if "steps" not in self._spec.verify or fault in ("untrained", "skip"):
            return
        ranks = self._spec.ranks or 2
        gradient = ranks if fault == "summed" else 1
        if fault == "halved" and self._call.cell.name != "a":
            gradient = 0.5
        for rank in range(ranks):
            process_index = rank if self._spec.ranks else 0
            drift = fault == "drift"
            yield from events_of(process_index, rank, ranks, drift, steps=1, gradient=gradient)

    def _runner(self):
        name = self._spec.script_name
        self._meet_mishap()
        self._sighting.reached.add(name)
        fault = self._faults.get(name)
        if fault == "crash":
            yield from self._die(-11)
        yield from self._train()
        cases = [case for case in CASES if case.startswith(name) and fault != "no-tests"]
        failures = {case: self._faults.get(case) for case in cases}
        self._sighting.reached.update(filter(self._counts, cases))
        if not self._spec.junit:
            yield from _unittest_run(name, failures)
        elif cases:
            yield _junit_file(failures)
        if fault == "bad-status":
            yield from self._die(-6)
        if "fail" in failures.values():
            yield from self._die(1)
        yield events.Exited(0, 0, False, clean=True)

    def _counts(self, case):
        """A runner runs all its tests, but only those that are selected are promised a verdict."""
        selection = self._call.request.selection
        is_named = is_selected(case, selection.tests or None)
        return is_named and is_wanted(case, selection.keyword, selection.markers)

    def _script(self):
        name = self._spec.script_name
        self._meet_mishap()
        self._sighting.reached.add(name)
        fault = self._faults.get(name)
        if fault in ("fail", "crash"):
            yield from self._die(1 if fault == "fail" else -11)
        yield from self._train()
        if fault != "unmeasured":
            yield events.Measured(0, "speed", ["10" if fault == "slow" else "100"])
        yield events.Exited(0, 0, False, clean=True)

    def _pytest(self):
        if self._has_floor:
            yield events.CoverageStarted(0, "", "", 100, None, {})
        files, left_out, deferred = self._choose_files()
        found = []
        for file in files:
            found += yield from self._import(file)
        tests = self._select(found, left_out)
        for process_index in self._processes:
            yield events.Collected(
                process_index, tests, len(found) - len(tests), left_out, deferred, {}
            )
        yield from self.probes_probe()
        if self._spec.ranks:
            size = 1 if self._faults.get("cell") == "lone-world" else self._spec.ranks
            yield from (
                events.World(process_index, "MPI", size) for process_index in self._processes
            )
        tests = self._those_that_run(tests)
        for test in tests:
            has_failed = yield from self._test(test)
            # Only the last rank fails, so the ranks are out of step.
            if has_failed and test != tests[-1] and (self._spec.ranks or self._spec.exit_first):
                raise _Halt("diverged")
        yield from (events.Started(process_index, None) for process_index in self._processes)
        for file in {test.partition("::")[0] for test in tests}:
            if self._faults.get(file) == "exit-crash":
                self._sighting.reached.add(f"{file} at exit")
                yield from self._die(-6)
        yield from (
            events.Exited(process_index, 0, False, clean=True) for process_index in self._processes
        )

    def _those_that_run(self, tests):
        if "--collect-only" in self._spec.pytest.args:
            return []
        return tests[:1] if self._spec.pytest.isolation == "test" else tests

    def _choose_files(self):
        spec = self._spec
        inside = [file for file in FILES if any(lies_in(file, path) for path in spec.pytest.paths)]
        files = [file for file in inside if f"--ignore={file}" not in spec.pytest.args]
        left_out = [
            file
            for file in files
            if spec.pytest.files is not None and not is_selected(file, spec.pytest.files)
        ]
        if self._runs_one_file and spec.pytest.shard:
            left_out += [file for file in files if not spec.pytest.shard.has_share_of(file)]
        files = [file for file in files if file not in left_out]
        if not self._runs_one_file:
            return files, left_out, []
        own = spec.pytest.only_file or next(
            (f for f in files if f not in spec.pytest.done_files), None
        )
        return [f for f in files if f == own], left_out, [f for f in files if f != own]

    def _import(self, file):
        for process_index in self._processes:
            yield events.Collecting(process_index, file, file if self._runs_one_file else None)
        fault = self._faults.get(file)
        # As in the real plugin, a retry does not report another file's error again.
        is_wanted = self._spec.pytest.only is None or any(
            o.startswith(file) for o in self._spec.pytest.only + self._spec.pytest.order
        )
        if is_wanted or fault == "import-crash":
            self._sighting.reached.add(file)
        if fault == "import-crash":
            yield from self._die(-11)
        if fault != "import-error":
            return [test for test in TESTS if test.startswith(file)]
        for process_index in self._processes if is_wanted else ():
            yield events.Failed(process_index, file, "collect", "ImportError: no lib", "", "")
        return []

    def _select(self, found, left_out):
        spec = self._spec
        markers = (
            spec.pytest.args[spec.pytest.args.index("-m") + 1]
            if spec.pytest.has_own_options and ("-m" in spec.pytest.args)
            else None
        )
        wanted = [test for test in found if is_wanted(test, spec.pytest.keyword, markers)]
        own = spec.pytest.shard.take(wanted, spec.pytest.dealt) if spec.pytest.shard else wanted
        tests = [test for test in wanted if test in own and is_selected(test, spec.pytest.only)]
        left_out += [test for test in found if test not in tests]
        return in_order(wanted, spec.pytest.order, tests) if spec.pytest.order else tests

    def _test(self, test):
        yield from (events.Started(process_index, test) for process_index in self._processes)
        self._meet_mishap()
        self._sighting.tries[test] += 1
        is_first_try = self._sighting.tries[test] == 1
        fault = self._fault_now(test)
        is_selected_test = is_selected(test, self._spec.pytest.only)
        if (
            is_selected_test
            and test == PRINTER
            and fault != "mute"
            and self._spec.output.must_print
        ):
            yield events.Printed(0, "done", "done")
        if fault == "crash":
            yield from self._die(-11)
        if is_selected_test and fault != "uncovered":
            self._covered.append(TESTS.index(test))
        if test == SLOW:
            yield from self._train(fault)
        message = _message(test, fault, is_first_try, self._machine.world.rule)
        is_low = fault == "low" or (fault == "low-once" and is_first_try)
        gives = test == SLOW and self._machine.world.rule == "bound" and fault != "unmeasured"
        properties = [("accuracy", "0.1" if is_low else "0.95")] if gives else []
        for process_index in self._processes:
            outcome = "skipped" if fault == "skip" else "passed"
            if message and process_index == self._processes[-1]:
                outcome = "failed"
                yield events.Failed(process_index, test, "call", message, "", "")
            yield events.Finished(process_index, test, outcome, "no way", 1, [], False, properties)
        if not (message or fault == "skip"):
            self._passed.add(test)
        return bool(message)

    def _fault_now(self, test):
        """Return the fault that a test shows in this try, and note what has been seen."""
        sighting = self._sighting
        fault = self._faults.get(test)
        if fault == "rare" and sighting.tries[test] != 2:
            return None
        if is_selected(test, self._spec.pytest.only):
            sighting.reached.add(test)
        elif fault in _FAILURES or (fault == "flake" and sighting.tries[test] == 1):
            sighting.by_order[test] = fault
        if fault == "behind" and PRINTER in self._passed:
            sighting.by_order[test] = fault
            sighting.reached.add(test)
        elif fault == "behind":
            return None
        return fault

    def _die(self, status):
        yield events.Exited(self._processes[-1], status, False)
        raise _Halt("crash")

    def _meet_mishap(self):
        kind = self._machine.mishap_now()
        if kind == "interrupt":
            self._call.cancel.request("SIGINT")
            self._call.cancel.check()
        if kind == "node":
            raise NodeLost("Lost node")
        if kind == "agent":
            raise _Halt("agent")


def _installed_in(cell):
    version = cell.args["LIB_PACKAGE"].partition("==")[2]
    return {"lib": version, "dep": "3" if cell.name == "b" else "1"}


def is_wanted(test, keyword, markers):
    """The only expressions are a word, and `not` before one."""
    by_name = not keyword or (keyword.removeprefix("not ") in test) != keyword.startswith("not ")
    return by_name and (not markers or (test == SLOW) != markers.startswith("not "))


def _message(test, fault, is_first_try, rule):
    if fault in ("fail", "behind", "rare") or (fault == "flake" and is_first_try):
        return "AssertionError: planted"
    if fault == "fail-otherwise":
        return "KeyError: another"
    if rule == "expect" and test == LAST and fault not in ("fixed", "skip"):
        return "ValueError: declared"
    return None


def _unittest_run(script, failures):
    yield events.TestsFound(0, list(failures))
    for case, fault in failures.items():
        yield events.Started(0, case)
        if fault:
            yield events.Failed(0, case, "call", "AssertionError: planted", "", "")
        yield events.Finished(0, case, "failed" if fault else "passed", "", 1, [], False, [])
    yield events.Started(0, script)


def _junit_file(failures):
    cases = ""
    for case, fault in failures.items():
        failure = '<failure message="planted"/>' if fault else ""
        cases += f'<testcase name="{case.partition("::")[2]}">{failure}</testcase>'
    content = base64.b64encode(f"<testsuite>{cases}</testsuite>".encode()).decode()
    return events.JunitPiece("out.xml", "out.xml", 0, content, True, "")


def _file(purpose, name, content):
    encoded = base64.b64encode(json.dumps(content).encode()).decode()
    return events.FilePiece(purpose, name, encoded, True)
