"""What is truly wrong with the jobs that a request selects, worked out without the harness."""

from dataclasses import dataclass, field

from model.agent import is_wanted
from model.world import (
    FILES,
    LAST,
    OF_THE_CALL,
    PRINTER,
    SLOW,
    TESTS,
    VARIANTS,
    circumstances,
    showing,
    table_of,
)

# A whole job is in question when one of these is, whichever tests ran.
BUILD, MACHINE, CELL = "build", "machine", "cell"
OUTPUT, FLOOR, ALL_SKIPPED = "output", "floor", "skips"
STEPS = "steps"


@dataclass
class Truth:
    """One job as it is now, under one request."""

    job: str
    call: frozenset
    version: tuple
    tests: list
    lacks_hardware: bool = False
    is_ruled_out: bool = False
    # Each thing that is not as declared, and how.
    wrong: dict = field(default_factory=dict)
    # The files whose tests cannot run.
    unimportable: set = field(default_factory=set)
    # The tests that show nothing, since they skip or give no figure.
    silent: dict = field(default_factory=dict)
    # The second test would fail behind the first. Only the run shows whether it was put there.
    has_a_leak: bool = False

    def skips(self, test):
        return self.silent.get(test) == "skip"


def selected_jobs(world, request):
    selection = request.selection
    cells = world.cells(selection.sweep)
    is_asked_for = selection.profiles or "spare" in selection.cells
    cells += ["spare"] if is_asked_for and not selection.sweep else []
    cells = [cell for cell in cells if not selection.cells or cell in selection.cells]
    names = [name for suite in world.suites for name in world.names_of(suite, selection)]
    if selection.suites:
        names = [name for name in names if {name, table_of(name)} & {*selection.suites}]
    jobs = [(cell, name) for cell in cells for name in names]
    if selection.sweep and _has_reference(world, selection):
        jobs += [("a", name) for name in names if table_of(name) == "unit"]
    # What a floating pin rules out, only a build shows.
    return [job for job in jobs if world.need == "floating" or not world.is_ruled_out(*job)]


def _has_reference(world, selection):
    return world.check == "reference" and (not selection.cells or "a" in selection.cells)


def truths(world, request):
    return [truth_of(world, request, cell, suite) for cell, suite in selected_jobs(world, request)]


def unknown_tests(world, request):
    """Name each --test that no selected suite has."""
    suites = {table_of(suite) for _, suite in selected_jobs(world, request)}
    known = {name for suite in suites for name in world.suites[suite]}
    known |= set(FILES) if "unit" in suites else set()
    known |= set(VARIANTS) if "train" in suites else set()
    return [name for name in request.selection.tests if name not in known]


def truth_of(world, request, cell, name):
    selection = request.selection
    suite = table_of(name)
    now = circumstances(world, request, cell, name)
    named = [t for t in world.suites[suite] if _is_named(t, selection.tests)]
    named = [] if world.is_ruled_out(cell, suite) else named
    is_built_first = world.need == "floating" and suite == "unit"
    tests = [test for test in named if is_wanted(test, selection.keyword, selection.markers)]
    started = named if suite == "unit" else _started_variants(world, selection, named)
    truth = Truth(f"{cell}/{name}", now & OF_THE_CALL, world.version(suite), tests)
    truth.is_ruled_out = world.is_ruled_out(cell, suite)
    faults = showing(world.faults, now)
    truth.silent = {t: faults[t] for t in tests if faults.get(t) in ("skip", "unmeasured")}
    is_leaking = suite == "unit" and PRINTER not in faults and world.isolation != "test"
    truth.has_a_leak = is_leaking and faults.get(SLOW) == "behind"
    if cell == "g" and not world.has_gpus:
        truth.lacks_hardware = True
    elif cell == world.broken_cell or (selection.nodes and world.ranks and suite == "unit"):
        truth.wrong[MACHINE] = "broken"
    elif world.recipe == "broken" and (is_built_first or started):
        truth.wrong[BUILD] = "broken"
    elif suite == "train" and world.runner:
        _add_faults_of_runner(truth, faults, started)
    elif suite == "train":
        truth.wrong = {test: faults[test] for test in tests if test in faults}
    else:
        _add_faults_of_pytest(truth, world, faults, named)
        _add_silent_faults(truth, world, request, faults)
    fault = faults.get("cell")
    is_in_force = fault != "lone-world" or (world.ranks and suite == "unit")
    is_replaced = fault == "wrong-pin" and request.packages
    if fault and is_in_force and tests and not (is_replaced or truth.lacks_hardware):
        truth.wrong[CELL] = fault
    return truth


def _is_named(test, names):
    return not names or test in names or test.partition("::")[0] in names


def _started_variants(world, selection, named):
    """Only a run shows which tests a runner has, so a word that is no variant's name starts all."""
    keyword = selection.keyword
    if world.runner and keyword not in VARIANTS:
        keyword = None
    wanted = [test for test in named if is_wanted(test, keyword, selection.markers)]
    return {test.partition("::")[0] for test in wanted}


def _add_faults_of_runner(truth, faults, started):
    truth.wrong = {variant: faults[variant] for variant in started if variant in faults}
    truth.unimportable = {name for name, how in truth.wrong.items() if how != "bad-status"}
    for test in truth.tests:
        if test in faults and test.partition("::")[0] not in truth.unimportable:
            truth.wrong[test] = faults[test]


def _add_faults_of_pytest(truth, world, faults, named):
    wrong = truth.wrong
    for file in {test.partition("::")[0] for test in named}:
        if faults.get(file) in ("import-error", "import-crash"):
            wrong[file] = faults[file]
            truth.unimportable.add(file)
    running = [test for test in truth.tests if test.partition("::")[0] not in truth.unimportable]
    for test in running:
        if _is_wrong(test, faults.get(test), world, "repeat" in truth.call):
            wrong[test] = faults[test]
        if faults.get(file := test.partition("::")[0]) == "exit-crash":
            wrong[f"{file} at exit"] = "crash"
    if running and all(faults.get(test) == "skip" for test in running):
        wrong[ALL_SKIPPED] = "all"
    if running:
        _add_broken_rules(wrong, world, faults, running)


def _add_silent_faults(truth, world, request, faults):
    cell, name = truth.job.split("/")
    running = [test for test in truth.tests if test.partition("::")[0] not in truth.unimportable]
    fault = faults.get(SLOW)
    caught = set()
    if world.check == "replicas" or request.selection.verify:
        caught.add("drift")
    if world.check == "one-rank":
        caught.add("summed")
    if cell != "a" and _has_reference(world, request.selection):
        of_reference = showing(world.faults, circumstances(world, request, "a", name))
        caught.update(["halved"] if of_reference.get(SLOW) == fault else ["halved", "untrained"])
    if SLOW in running and fault in caught:
        truth.wrong[SLOW] = fault
    passing = [test for test in running if faults.get(test) != "skip"]
    has_a_pass = passing not in ([], [LAST] if world.rule == "expect" else [])
    is_checked = world.check or request.selection.verify
    if is_checked and running == TESTS and has_a_pass and fault in ("untrained", "skip"):
        truth.wrong[STEPS] = "none"


def _add_broken_rules(wrong, world, faults, running):
    if world.rule == "must_print" and (PRINTER not in running or faults.get(PRINTER) == "mute"):
        wrong[OUTPUT] = "unprinted"
    if world.rule == "floor" and (running != TESTS or faults.get(LAST) == "uncovered"):
        wrong[FLOOR] = "missed"
    # Only a job that ran whole owes a metric which any of its tests may give.
    if world.rule == "bound" and running == TESTS and faults.get(SLOW) in ("unmeasured", "skip"):
        wrong["accuracy"] = "missing"


def _is_wrong(test, fault, world, is_repeated):
    if fault in ("flake", "low-once"):
        # A test that is declared to fail then fails in two ways.
        return is_repeated or not world.retries or (world.rule == "expect" and test == LAST)
    if fault == "skip":
        return world.rule == "skips"
    return fault in ("fail", "fail-otherwise", "crash", "fixed", "low", "rare")
