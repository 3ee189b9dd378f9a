"""One random sequence of edits and commands, with each exit status held against the truth."""

import random
import re
from dataclasses import replace
from pathlib import Path

from harness.plan.request import RunRequest
from harness.util.errors import ConfigError
from model import world as project
from model.agent import Mishap
from model.author import Author
from model.options import NEEDS, OFTEN, VALUES
from model.oracle import Episode, History, not_shown_by, outstanding, ran_other_options
from model.truth import BUILD, truth_of, truths, unknown_tests

# The combinations of options that the harness refuses, whatever state the project is in.
_REFUSALS = re.compile(
    "Leave out --|needs --|is for pytest|--nodes spreads|matches no cell|names no profile"
    "|None of the failed jobs|no job failed, but|set containers|are for a --sweep|holds no sweep"
    "|--after needs"
)
# Each command, and how likely a sequence is to have it. Those of many steps take longest.
_COMMANDS = {"failed": 4, "merge": 3, "plan": 3, "resume": 2, "run": 3, "shards": 1, "pipeline": 1}


class WrongVerdict(AssertionError):
    pass


class Sequence:
    """Each has a few options, faults and commands of its own, so that those meet often."""

    def __init__(self, seed, bench):
        self._bench = bench
        self._machine = bench.machine
        self._random = dice = random.Random(seed)
        self.log = [f"seed {seed}"]
        self._commands = [
            "run",
            *dice.choices([*_COMMANDS], _COMMANDS.values(), k=dice.randint(1, 2)),
        ]
        names = {*dice.sample(sorted(VALUES), dice.randint(0, 2))}
        names.update(dice.sample(OFTEN, dice.randint(0, 2)))
        self._options = sorted(names)
        self._author = Author(dice, self._options, bench.root, self.log)
        self._world = self._author.world
        if self._world.check == "reference":
            # Only there do cells meet for the first time in a report.
            self._commands.append("pipeline")
        self._time = 0
        # What truly happened in the runs that each folder stands for.
        self._folders = {}
        self._last = None
        self._requests = {}
        self._histories = {}
        # Every command has exited 0, up to the last and with it.
        self._was_healthy = self._has_been_healthy = True
        self._partial_reruns = set()
        # Folders whose runs, or whose plan, had different options. One --failed cannot clear those.
        self._mixed = set()
        # The earlier runs in each folder that a narrowed run has not replaced.
        self._kept = {}
        self._mishaps = ["interrupt", "interrupt", "node", "agent"]

    def play(self):
        dice = self._random
        self._bench.begin(self._world)
        for step in range(dice.randint(2, 4)):
            if dice.random() < (0.6 if step else 0.8):
                self._author.edit()
            self._world.write()
            self._bench.set_shell(self._world.is_shell_odd)
            command = dice.choice(self._commands[1:] if dice.random() < 0.6 else self._commands)
            if command in ("failed", "merge", "plan") and not (step and self._last):
                command = "run"
            getattr(self, f"_{command}")()

    def _request(self, command, chance=0.7, **fixed):
        dice, allowed = self._random, self._bench.fields_of(command)
        sticky = ("reuse", "fail_on", "history")
        names = [n for n in self._options if dice.random() < (0.9 if n in sticky else chance)]
        names += [NEEDS[name] for name in names if name in NEEDS]
        values = {name: dice.choice(VALUES[name]) for name in names if name in allowed}
        values.update(fixed)
        if values.get("after"):
            values.update(tests=(project.SLOW,), keyword=None, markers=None)
        return _request_with(values)

    def _new_folder(self):
        return Path(f"out/{self._time}")

    # ---- Commands

    def _run(self):
        request = self._request("run")
        if "out" not in request.given():
            is_again = self._last and self._random.random() < 0.3
            request = replace(request, out=self._last if is_again else self._new_folder())
        self._run_and_check(["run"], request)

    def _resume(self):
        request = self._request("sweep", sweep="s", out=Path("out/sweep"))
        self._run_and_check(["sweep", "s", "--resume"], request)

    def _run_and_check(self, words, request, may_go_wrong=True):
        is_resumed = "--resume" in words
        shown = request.selecting(sweep=None) if is_resumed else request
        status, episodes = self._execute([*words, *shown.argv()], request, may_go_wrong)
        if episodes is None:
            return status
        self._carry_over(words, request, episodes)
        self._folders[request.out] = episodes
        self._requests[request.out] = request
        history = self._history_of(request, is_resumed)
        is_deferred = (request.shard or request.measurements) and not request.history
        problems = self._problems(request, episodes, history, is_deferred)
        if request.shard or "--allow-deselected" in words:
            seen = [p for e in episodes for p in e.seen_wrong.items() if p[1] != "slow"]
            self._require(status or not seen or (history and request.fail_on == "new"), seen)
        else:
            self._require(status or not problems, problems)
            is_healthy = not (problems or any(one.truth.wrong for one in episodes))
            is_healthy &= not (
                self._machine.has_had_mishap or (is_resumed and not self._was_healthy)
            )
            self._require(not (status and is_healthy), "a healthy project is not green")
        self._record(history, request, episodes)
        return status

    def _carry_over(self, words, request, episodes):
        """Note the earlier runs whose failures a narrowed one has to leave for --failed."""
        out, selection = request.out, request.selection
        earlier = [*self._kept.pop(out, []), *self._folders.get(out, [])]
        if out in self._requests:
            self._mixed.add(out)
        leaves_jobs = selection.cells or selection.suites
        leaves_tests = selection.keyword or selection.tests or selection.markers or request.shard
        leaves_tests = leaves_tests or "--dtype=fp16" in selection.pytest_args
        if words[0] == "run" and earlier and (leaves_jobs or leaves_tests):
            replaced = set() if leaves_tests else {one.truth.job for one in episodes}
            self._kept[out] = [one for one in earlier if one.truth.job not in replaced]

    def _failed(self):
        if self._last in self._kept:
            self._failed_after_a_narrowed_run()
        else:
            self._failed_after_one_run()

    def _failed_after_a_narrowed_run(self):
        """Its jobs may have had different options, so only what is wrong under any is known."""
        out = self._last
        earlier = [*self._kept.pop(out), *self._folders.pop(out)]
        self._last = None
        self._histories = {name: _Unknown() for name in ("default", Path("named.db"))}
        self._machine.begin(None)
        status, _ = self._call(["run", "--failed", "--out", str(out)])
        always = {f.subject for f in self._world.faults if f.kind == "fail" and not f.when}
        owed = [one for one in outstanding(earlier) if one[1] in always]
        self._require(status or not owed, owed)

    def _failed_after_one_run(self):
        out = self._last
        fixed = {"out": out, "reuse": False, "shard": None, "split": None, "after": ()}
        typed = self._request("run", chance=0.15, **fixed)
        typed = replace(typed, fail_on="any")
        original = self._requests[out]
        # What the manual says that --failed repeats.
        kept = {n: v for n, v in original.given().items() if n not in _NOT_REPEATED}
        request = _request_with({**kept, **typed.given()})
        if "--dtype=fp16" in original.selection.pytest_args:
            request = request.selecting(pytest_args=("--dtype=fp16",))
        earlier = self._folders[out]
        status, episodes = self._execute(["run", "--failed", *typed.argv()], request, is_rerun=True)
        if episodes is None:
            return
        self._folders[out] = [*earlier, *episodes]
        is_partial = bool(typed.given().keys() - {"out", "exit_first", "pdb", "show_output"})
        owed = outstanding(episodes if is_partial else self._folders[out])
        if typed.measurements:
            owed = [one for one in owed if one[1] not in project.VARIANTS]
        # A rerun is not told of a regression that only a report would have found.
        if original.shard or original.measurements:
            owed = outstanding(episodes) if not typed.measurements else owed
        self._require(status or not owed, owed)
        is_healthy = not any(t.wrong or t.has_a_leak for t in truths(self._world, _whole(request)))
        # A flake on one rank needs a relaunch.
        is_flaky = any(fault.kind == "flake" for fault in self._world.faults)
        is_healthy &= not (is_flaky and self._world.ranks and not self._world.max_relaunches)
        is_alike = all(e.truth.call == self._truth(request, e).call for e in earlier)
        is_plain = not (is_partial or original.strict or self._machine.has_had_mishap)
        is_plain &= out not in self._partial_reruns | self._mixed
        is_narrow = original.given().keys() & {"keyword", "tests", "markers", "shard", "cells"}
        has_no_skip = not any(one.truth.silent for one in episodes)
        if is_healthy and is_alike and is_plain and has_no_skip and not is_narrow:
            self._require(not status, "all is fixed, and --failed is not green")
        self._record(self._history_of(request), request, episodes)
        if is_partial:
            # A merge takes only what this run has shown.
            self._partial_reruns.add(out)

    def _merge(self):
        folders = self._some_folders()
        request = self._request("report", **_NO_SELECTION, fail_on="any")
        self._report(folders, request, against_plan=False)

    def _plan(self):
        request = self._request("report", fail_on="any")
        self._report(self._some_folders(), request, against_plan=True)

    def _some_folders(self):
        folders = [folder for folder in self._folders if folder not in self._partial_reruns]
        return [folder for folder in folders if self._random.random() < 0.85] or folders[:1]

    def _shards(self):
        request = self._request("run", shard=None, split=None, out=RunRequest().out, fail_on="any")
        request = replace(request, history=None)
        steps = [
            (["run"], replace(request, shard=(index, 2), out=self._new_folder() / str(index)))
            for index in (1, 2)
        ]
        told = {n: v for n, v in request.given().items() if n in self._bench.fields_of("report")}
        is_planned = self._random.random() < 0.5 and not request.selection.markers
        is_planned &= not request.selection.pytest_args
        report = _request_with({**(told if is_planned else {}), "history": Path("named.db")})
        self._steps_and_report(request, steps, report, is_planned)

    def _pipeline(self):
        request = self._request("pipeline", no_prune=False, registry=None, fail_on="any")
        self.log.append(f"harness pipeline {' '.join(request.argv())}")
        try:
            steps, report, gates = self._bench.pipeline(request)
        except ConfigError as refusal:
            self._require(_REFUSALS.search(str(refusal)), "refused")
        else:
            request = replace(request, strict=True, runtime=steps[0][1].runtime)
            self._steps_and_report(request, steps, report, True, gates)

    def _steps_and_report(self, request, steps, report, against_plan, gates=None):
        dice = self._random
        is_complete = True
        passed = set()
        for _, own in steps:
            self._folders.pop(own.out, None)
            self._kept.pop(own.out, None)
            self._bench.remove(own.out)
        for words, own in steps:
            if dice.random() < 0.04 or (gates and not passed >= gates[own.out]):
                is_complete = False
                continue
            if dice.random() < 0.04:
                is_complete = False
                self._author.edit()
                self._world.write()
                self._bench.set_shell(self._world.is_shell_odd)
            if not self._run_and_check(words, own, may_go_wrong=False):
                passed.add(own.out)
        folders = [own.out for _, own in steps if own.out in self._folders]
        if not folders:
            return
        status = self._report(folders, report, against_plan)
        if len(folders) < len(steps):
            episodes = [one for folder in folders for one in self._folders[folder]]
            has_run = any(one.reached for one in episodes)
            lost = [own for _, own in steps if own.out not in self._folders]
            owed = [t for own in lost for t in truths(self._world, own) if not t.is_ruled_out]
            self._require(status or not (has_run and owed), "a step left no results")
        elif is_complete:
            whole = self._joined(request, folders)
            problems = self._problems(request, whole, None, is_deferred=False)
            self._require(status or not problems, problems)
            is_healthy = not (problems or any(one.truth.wrong for one in whole))
            self._require(not (status and is_healthy), "healthy steps are not green")

    def _report(self, folders, request, against_plan):
        if not folders:
            return None
        request = replace(request, out=self._new_folder())
        words = ["report", *map(str, folders), *["--against-plan"] * against_plan]
        status, refusal = self._call([*words, *request.argv()])
        episodes = [one for folder in folders for one in self._folders[folder]]
        owed = outstanding(episodes)
        for truth in truths(self._world, request) if against_plan else ():
            owed += [] if truth.lacks_hardware else not_shown_by(episodes, truth)
        self._require(status or not owed, owed)
        if self._was_healthy and not (against_plan or refusal):
            is_deferred = any(self._requests[f].measurements for f in folders)
            has_shards = any(self._requests[f].shard for f in folders)
            # One strict run makes the whole merge strict.
            is_mixed = len({self._requests[f].strict for f in folders}) > 1
            # Runs of some tests each may together make a whole, which owes its metric.
            are_parts = sum(bool(self._requests[f].selection.tests) for f in folders) > 1
            is_excused = is_deferred or has_shards or is_mixed
            is_excused |= are_parts and self._world.rule == "bound"
            # They owe their steps too, and cells that ran apart may differ.
            is_checked = self._world.check or "verify" in self._options
            is_excused |= bool(is_checked) and (are_parts or self._world.check == "reference")
            self._require(not status or is_excused, "green runs merge to red")
        if request.history and not refusal:
            self._histories.pop(request.history, None)
            self._histories[request.history] = _Unknown()
        if len({e.truth.call for e in episodes}) == 1 and not refusal and status != 2:
            self._folders[request.out] = episodes
            self._requests[request.out] = replace(
                self._requests[folders[-1]], history=request.history, shard=None, measurements=None
            )
            self._last = request.out if request.history else self._last
            if against_plan and ran_other_options(episodes, truths(self._world, request)):
                self._mixed.add(request.out)
        return status

    # ---- Observing

    def _call(self, argv):
        self._time += 1
        status, refusal = self._bench.harness(argv)
        self._bench.statuses[_kind_of(argv), bool(status)] += not refusal
        self._was_healthy = self._has_been_healthy
        self._has_been_healthy &= not status
        self.log.append(f"harness {' '.join(argv)}  -> {int(status)} {refusal or ''}")
        return status, refusal

    def _execute(self, argv, request, may_go_wrong=True, is_rerun=False):
        dice, mishap = self._random, None
        if may_go_wrong and dice.random() < 0.1:
            mishap = Mishap(dice.choice(self._mishaps), dice.randint(1, 3))
            if mishap.kind == "agent" and "fail_on" in self._options:
                # A test that loses its agent twice looks like one that crashes it: an old failure.
                self._mishaps.remove("agent")
            self.log.append(repr(mishap))
        self._machine.begin(mishap)
        status, refusal = self._call(argv)
        if refusal:
            is_empty = "matches no test" in refusal
            self._require(is_empty or _REFUSALS.search(refusal), "refused")
            self._folders.pop(request.out, None)
            self._kept.pop(request.out, None)
            self._last = None if self._last == request.out else self._last
            return status, None
        self._last = request.out
        episodes = []
        for truth in truths(self._world, _whole(request) if is_rerun else request):
            sighting = self._machine.sightings.get(truth.job)
            episode = Episode(self._time, truth, is_share=bool(request.shard) or is_rerun)
            episode.is_rerun = is_rerun
            episode.lacks_the_first = project.PRINTER not in [
                *truth.tests,
                *request.selection.after,
            ]
            world = self._world
            episode.state = truth.version, world.recipe, world.cluster_key, world.is_volume_bad
            if sighting:
                self._add_faults_by_order(truth, sighting, request)
                self._require(sighting.circumstances >= truth.call, "an option was dropped")
                episode.reached = sighting.reached
            elif not is_rerun and self._bench.was_kept(truth.job):
                episode.reached = {*truth.tests, *(t.partition("::")[0] for t in truth.tests)}
            if sighting or not is_rerun:
                episodes.append(episode)
        self._check_holds(request, episodes)
        return status, episodes

    def _add_faults_by_order(self, truth, sighting, request):
        """Each is wrong, though the test may not have been selected, unless a retry excuses it."""
        for test, fault in sighting.by_order.items():
            if fault != "flake" or request.repeat or not self._world.retries:
                truth.wrong.setdefault(test, fault)

    def _check_holds(self, request, episodes):
        """No job is launched once one that it waits for has shown a fault."""
        is_deferred = (request.shard or request.measurements) and not request.history
        for gate in episodes:
            seen = [how for how in gate.seen_wrong.values() if not (is_deferred and how == "slow")]
            held = [j for j in self._machine.sightings if self._world.waits_for(j, gate.truth.job)]
            self._require(not (seen and held), f"{held} did not wait for {gate.truth.job}")

    def _truth(self, request, episode):
        return truth_of(self._world, request, *episode.truth.job.split("/"))

    def _joined(self, request, folders):
        episodes = [one for folder in folders for one in self._folders[folder]]
        joined = []
        for truth in truths(self._world, request):
            own = (one.reached for one in episodes if one.truth.job == truth.job)
            for one in episodes:
                if one.truth.job == truth.job and one.truth.wrong.get(project.SLOW) == "behind":
                    truth.wrong[project.SLOW] = "behind"
            joined.append(Episode(self._time, truth, set().union(*own)))
        return joined

    def _problems(self, request, episodes, history, is_deferred):
        """List all that forbids status 0."""
        is_excusing = history and request.fail_on == "new"
        problems = []
        for episode in episodes:
            truth = episode.truth
            for name, how in truth.wrong.items():
                is_old = is_excusing and history.excuses(truth, name)
                # A launch that was lost never got to its exit.
                is_hidden = name.endswith(" at exit") and self._machine.has_had_mishap
                is_hidden &= name not in episode.reached
                if not (is_old or is_hidden or (is_deferred and how == "slow")):
                    problems.append((truth.job, name, how))
            is_blocked = BUILD in truth.wrong
            unrun = [t for t in episode.unrun if t.partition("::")[0] not in truth.unimportable]
            problems += [] if is_blocked else [(truth.job, test, "unrun") for test in unrun]
            if truth.lacks_hardware and request.strict:
                problems.append((truth.job, "strict"))
        running = [one.truth for one in episodes if not one.truth.lacks_hardware]
        is_unknowable = any(t.unimportable or BUILD in t.wrong for t in running) and is_excusing
        problems += [] if is_unknowable else unknown_tests(self._world, request)
        if not any(truth.tests for truth in running):
            problems.append("nothing ran")
        return problems

    def _history_of(self, request, is_sweep=False):
        measures = self._world.has_script and not self._world.runner
        has_default = is_sweep or (measures and not request.measurements)
        name = request.history or (has_default and "default")
        return name and self._histories.setdefault(name, History())

    def _record(self, history, request, episodes):
        for episode in episodes if history else ():
            if self._bench.has_run(episode.truth.job) and not request.shard:
                history.record(episode)

    def _require(self, holds, why):
        if not holds:
            raise WrongVerdict("\n".join([*self.log, f"WRONG: {why}"]))


class _Unknown(History):
    """A report has added to this history, in ways that the model does not follow."""

    def excuses(self, truth, name):
        return True


_NO_SELECTION = vars(RunRequest().selection)
_NOT_REPEATED = (
    *("cells", "suites", "keyword", "tests", "after", "fail_on", "measurements"),
    *("exit_first", "show_output", "pdb", "shard", "split", "reuse"),
)


def _kind_of(argv):
    kinds = ("--failed", "--resume", "--against-plan", "--allow-deselected", "--shard", "--fail-on")
    return next((word for word in (*kinds, "--reuse", "--repeat") if word in argv), argv[0])


def _request_with(values):
    selection = {name: values.pop(name) for name in _NO_SELECTION if name in values}
    return RunRequest(**values).selecting(**selection)


def _whole(request):
    return request.selecting(keyword=None, tests=(), after=(), markers=None, cells=(), suites=())
