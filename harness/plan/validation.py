"""Find mistakes in a project that would silently drop work, and names that may be mistyped."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import chain

from packaging.utils import canonicalize_name

from harness.agent.launchers import LAUNCHERS, mpi_kinds
from harness.config.cell import Cell, Location
from harness.config.conditions import TRAITS, Term, terms_of
from harness.config.hold import JobFilter
from harness.config.project import Project
from harness.config.settings import Settings
from harness.config.suite_names import aliases_of, matches_suite, plain_name
from harness.config.sweep import split_kind
from harness.config.toml_file import place_of
from harness.pins.conditions import has_horovod, is_undecided
from harness.pins.pinned import SYSTEM_ARGS, package_args, pins_of
from harness.plan.applicability import may_apply, why_inapplicable
from harness.plan.holds import Holds
from harness.plan.sweeps import span
from harness.util.errors import ConfigError, suggest
from harness.util.patterns import matches

# Shorter names are one letter apart by design: A and B, MODE and MODEL.
_MIN_TYPO_LENGTH = 5
_MIN_SIMILARITY = 0.8
# The shipped suites ask for these, also in a project that has dropped the cells which pin them.
_USUAL_PACKAGES = ("horovod", "keras", "sok", "tensorflow", "tf-keras", "tfra", "torch")

_MPI_KIND = "MPI_KIND"
# Horovod's own matrix has oneCCL cells. No launcher fits them, but they are no mistake.
_KINDS_WITHOUT_A_LAUNCHER = ("None", "ONECCL")
_SUITES = "harness.suites"
_EXPERIMENTAL = "harness.experimental"
_LABELS = (_SUITES, _EXPERIMENTAL)
_FLAGS = ("true", "yes", "1", "false", "no", "0", "")


def likely_typos(project: Project) -> Iterator[str]:
    """Yield a warning for each name in a condition or an [[expect]] that matches nothing."""
    yield from _typos_in_conditions(project)
    yield from _typos_in_expectations(project)
    yield from _typos_in_holds(project)


def _typos_in_conditions(project: Project) -> Iterator[str]:
    """Refuse a condition that nothing could meet, and warn of one that these cells do not."""
    cells = [*project.cells, *_cells_for_sweep_values(project)]
    packages = _pinnable_packages(cells) | set(SYSTEM_ARGS)
    # On the host, a cell that pins no package may have any.
    may_have_any_package = project.on_host and not all(pins_of(cell) for cell in project.cells)
    for keys, condition in dict.fromkeys(_conditions(project.settings)):
        is_need = keys[-1] == "needs"
        place = partial(place_of, project.config, *keys)
        for term in terms_of(condition):
            if term.kind == "arg":
                yield from _typos_in_arg(term, cells, place)
            elif term.kind == "cell":
                yield from _typos_in_cell(term.glob or "", project, place)
            elif term.kind == "package" and not (is_need and may_have_any_package):
                yield from _typos_in_package(term.name, packages, place)
        if is_need:
            continue
        for cell in project.cells:
            if is_undecided(condition, cell):
                yield (
                    f"{place()}: {cell.name} does not pin the version that '{condition}' asks "
                    "about, so it does not meet that. Add the build arg, such as PYTHON_VERSION."
                )
                break


def _typos_in_package(package: str, known: set[str], place: Callable[[], str]) -> Iterator[str]:
    if canonicalize_name(package) in known:
        return
    if canonicalize_name(package) not in _USUAL_PACKAGES:
        raise ConfigError(
            f"{place()}: '{package}' is no condition, and no cell pins it. "
            f"{suggest(package, known.union(TRAITS))}"
        )
    yield f"{place()}: no cell pins '{package}'."


def _typos_in_arg(term: Term, cells: Sequence[Cell], place: Callable[[], str]) -> Iterator[str]:
    # Its value comes from the shell, and may be another tomorrow.
    if any(term.name in cell.machine_args for cell in cells):
        return
    values = {cell.args[term.name].strip() for cell in cells if term.name in cell.args}
    if not values:
        known = set(chain.from_iterable(cell.args for cell in cells))
        raise ConfigError(
            f"{place()}: no cell has the build arg {term.name}. {suggest(term.name, known)}"
        )
    if term.glob and not any(matches(value, term.glob) for value in values):
        yield f"{place()}: in no cell is {term.name} '{term.glob}'. {suggest(term.glob, values)}"


def _typos_in_cell(glob: str, project: Project, place: Callable[[], str]) -> Iterator[str]:
    names = [cell.name for cell in project.cells]
    sweep_prefixes = tuple(f"{name}-" for name in project.settings.sweeps)
    if not (glob.startswith(sweep_prefixes) or any(matches(name, glob) for name in names)):
        yield f"{place()}: '{glob}' matches no cell. {suggest(glob, names)}"


def _conditions(settings: Settings) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Yield each condition, with the keys that lead to it in harness.toml."""
    for name, suite in settings.suites.items():
        for key, condition in suite.conditions():
            yield suite.keys_to(name, key), condition
    for index, expectation in enumerate(settings.expect):
        if expectation.when:
            yield ("expect", index, "when"), expectation.when
    for keys, wanted in _filters_of_holds(settings):
        if wanted.when:
            yield keys, wanted.when


def _filters_of_holds(settings: Settings) -> Iterator[tuple[tuple[str | int, ...], JobFilter]]:
    for index, hold in enumerate(settings.hold):
        yield ("hold", index), hold
        yield ("hold", index, "until"), hold.until


def _cells_for_sweep_values(project: Project) -> Iterator[Cell]:
    """Make a cell of each value that a sweep may give to a build arg."""
    for sweep in project.settings.sweeps.values():
        for assignment in sweep.all_assignments():
            kind, name = split_kind(assignment.name)
            if kind != "env":
                yield Cell("", Location(project.config, 0), {name: assignment.value})


def _pinnable_packages(cells: Sequence[Cell]) -> set[str]:
    packages: set[str] = set()
    for cell in cells:
        packages.update(package_args(cell))
        if has_horovod(cell):
            packages.add("horovod")
        for pin in pins_of(cell):
            packages.update(pin.names)
    return packages


def _typos_in_expectations(project: Project) -> Iterator[str]:
    settings = project.settings
    names = _names_by_kind(project)
    sweep_prefixes = tuple(f"{name}-" for name in settings.sweeps)
    for index, expectation in enumerate(settings.expect):
        globs = [("cell", glob) for glob in expectation.cell]
        globs.append(("suite", expectation.suite))
        for key, glob in globs:
            if glob == "*" or glob.startswith(sweep_prefixes):
                continue
            if not any(matches(name, glob) for name in names[key]):
                yield (
                    f"{place_of(project.config, 'expect', index, key)}: '{glob}' matches no "
                    f"{key}. {suggest(glob, names[key])}"
                )


def _typos_in_holds(project: Project) -> Iterator[str]:
    """Refuse a cycle, and a name that matches nothing. Warn of an entry that holds no job."""
    settings = project.settings
    if not settings.hold:
        return
    _refuse_unknown_names_in_holds(project)
    jobs = []
    for cell in project.cells:
        for name, suite in settings.suites.items():
            if may_apply(project, cell, name, suite):
                jobs.append((cell, name))
    in_use = {barrier.index for barrier in Holds(project, jobs).barriers}
    for index in range(len(settings.hold)):
        if index not in in_use:
            yield (
                f"{place_of(project.config, 'hold', index)}: holds no job. It has to name jobs "
                "that wait, and in `until` other jobs, of a cell that is not experimental."
            )


def _refuse_unknown_names_in_holds(project: Project) -> None:
    names = _names_by_kind(project)
    for keys, wanted in _filters_of_holds(project.settings):
        for key, globs in (("cell", wanted.cell), ("suite", wanted.suite)):
            for glob in globs:
                if glob != "*" and not any(matches(name, glob) for name in names[key]):
                    raise ConfigError(
                        f"{place_of(project.config, *keys, key)}: '{glob}' matches no {key}. "
                        f"{suggest(glob, names[key])}"
                    )


def _names_by_kind(project: Project) -> dict[str, set[str]]:
    suites = set(chain.from_iterable(map(aliases_of, project.settings.suites)))
    return {"cell": {cell.name for cell in project.cells}, "suite": suites}


def typo_of(name: str, known: Iterable[str]) -> str | None:
    """Find the known name that differs only in case, or by one mistyped letter."""
    for candidate in sorted(known):
        if _is_within_one_edit(name.upper(), candidate.upper()):
            return candidate
    return None


def similar_name(name: str, known: Collection[str]) -> str | None:
    """Find the known name that is spelt much like this one, or has all its words and more."""
    if intended := typo_of(name, known):
        return intended
    words = set(name.upper().split("_"))
    similarities = {}
    for candidate in sorted(known):
        similarity = SequenceMatcher(None, name.upper(), candidate.upper()).ratio()
        if similarity >= _MIN_SIMILARITY or words <= set(candidate.upper().split("_")):
            similarities[candidate] = similarity
    return max(similarities, key=lambda candidate: similarities[candidate], default=None)


def _is_within_one_edit(first: str, second: str) -> bool:
    """Allow one letter to be added, dropped or changed, or two neighbours to be swapped."""
    if min(len(first), len(second)) < _MIN_TYPO_LENGTH:
        return first == second
    while first and second and first[0] == second[0]:
        first = first[1:]
        second = second[1:]
    while first and second and first[-1] == second[-1]:
        first = first[:-1]
        second = second[:-1]
    is_swap = len(first) == 2 and first == second[::-1]
    return is_swap or max(len(first), len(second)) <= 1


def mistakes_in(project: Project) -> list[str]:
    """List the mistakes that would silently drop work. They are refused, whatever is selected."""
    mistakes = list(_unknown_mpi_kinds(project))
    for cell in project.cells:
        mistakes += _unknown_labels(cell)
        mistakes += _unmatched_suites(cell, project)
    mistakes += _unknown_reference_cells(project)
    # Any of those can leave a suite without a cell, and is then the cause.
    if not mistakes:
        mistakes += _suites_without_a_cell(project)
    return list(dict.fromkeys(mistakes))


def _unknown_mpi_kinds(project: Project) -> Iterator[str]:
    for cell in project.cells:
        if problem := _mpi_kind_problem(cell.args.get(_MPI_KIND, "")):
            yield f"{cell.arg_locations[_MPI_KIND]}: {problem}"
    for sweep_name, sweep in project.settings.sweeps.items():
        for assignment in sweep.all_assignments():
            _, name = split_kind(assignment.name)
            if name != _MPI_KIND:
                continue
            if problem := _mpi_kind_problem(assignment.value):
                place = place_of(project.config, "sweeps", sweep_name, "axes", *assignment.keys)
                yield f"{place}: {problem}"


def _mpi_kind_problem(kind: str) -> str | None:
    known: list[str] = []
    for launcher in LAUNCHERS:
        known += mpi_kinds(launcher)
    known += _KINDS_WITHOUT_A_LAUNCHER
    if not kind.strip() or kind.strip() in known:
        return None
    if intended := typo_of(kind, known):
        return f"{kind!r} is not an {_MPI_KIND}. Did you mean '{intended}'?"
    return f"{kind!r} is not an {_MPI_KIND}. Choose from: {', '.join(known)}."


def _unknown_labels(cell: Cell) -> Iterator[str]:
    for key in cell.labels:
        # A label such as harness.io/team has a domain in front, and is another tool's.
        is_ours = key.lower().startswith("harness.") and "/" not in key
        if key not in _LABELS and (is_ours or typo_of(key, _LABELS)):
            yield (
                f"{cell.location}: {cell.name} has the unknown label {key!r}. "
                f"{suggest(key, _LABELS)}"
            )
    flag = cell.labels.get(_EXPERIMENTAL, "")
    if flag.lower() not in _FLAGS:
        yield (
            f"{cell.location}: the label {_EXPERIMENTAL} of {cell.name} is {flag!r}. "
            'Write "true" or "false".'
        )


def _unmatched_suites(cell: Cell, project: Project) -> Iterator[str]:
    suites = project.settings.suites
    for pattern in cell.suites:
        if suites and not any(matches_suite(name, pattern) for name in suites):
            yield (
                f"{cell.location}: {pattern!r}, in the label {_SUITES} of {cell.name}, "
                f"matches no suite. {suggest(pattern, suites)}"
            )


def _unknown_reference_cells(project: Project) -> Iterator[str]:
    cells = {cell.name: cell for cell in project.cells}
    for name, suite in project.settings.suites.items():
        reference = suite.reference_cell
        if not reference:
            continue
        place = place_of(project.config, *suite.keys_to(plain_name(name), "reference_cell"))
        if reference not in cells:
            yield f"{place}: there is no cell '{reference}'. {suggest(reference, cells)}"
        elif not may_apply(project, cells[reference], name, suite):
            why = why_inapplicable(project, cells[reference], name, suite)
            yield f"{place}: {name} does not run in {reference}, as {why}. Name another cell."


def _suites_without_a_cell(project: Project) -> Iterator[str]:
    for name, suite in project.settings.suites.items():
        cells = _candidate_cells(project, name)
        if any(may_apply(project, cell, name, suite) for cell in cells):
            continue
        table = plain_name(name)
        place = place_of(project.config, "suites", table)
        subject = "" if name == table else f"{name} "
        never = f"{place}: {subject}fits no cell of any profile or sweep, so it would never run."
        if _lacks_only_its_launcher(project, name):
            yield f"{never} Add a cell that has {suite.launcher}, or take that out of `launcher`."
        else:
            why = _why_no_cell(project, name)
            yield f"{never} {why}, or delete the suite and whatever names it."


def _candidate_cells(project: Project, suite: str) -> Iterator[Cell]:
    yield from project.cells
    by_name = {cell.name: cell for cell in project.cells}
    for name, sweep in project.settings.sweeps.items():
        # A broken sweep is refused when it is selected, and so runs nothing.
        is_valid = sweep.base in by_name and not sweep.bad_ranks()
        if is_valid and (not sweep.suites or set(aliases_of(suite)).intersection(sweep.suites)):
            for cell, _ in span(name, sweep, by_name[sweep.base], project.cells):
                yield cell


def _lacks_only_its_launcher(project: Project, name: str) -> bool:
    suite = project.settings.suites[name]
    with_any_launcher = suite.model_copy(update={"launcher": None})
    cells = _candidate_cells(project, name)
    return any(may_apply(project, cell, name, with_any_launcher) for cell in cells)


def _why_no_cell(project: Project, suite: str) -> str:
    if not project.cells:
        return f"{project.settings.compose} has no cell. Add one"
    if not any(cell.takes_suite(suite) for cell in project.cells):
        return f"The label {_SUITES} of every cell leaves it out. Add it to one"
    needs = " and ".join(f"'{need.condition}'" for need in project.settings.suites[suite].needs)
    return f"No cell that takes it meets {needs}. Add such a cell, correct `needs`"
