"""An invented project, its faults, and the files that say both. Nothing here asks the harness."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from support.project import to_toml

FILES = {"tests/test_a.py": ("one", "two"), "tests/test_b.py": ("three",)}
TESTS = [f"{file}::test_{name}" for file, names in FILES.items() for name in names]
# The first prints what the suite must print, and the second has a marker and gives a number.
PRINTER, SLOW, LAST = TESTS
VARIANTS = ["small", "large"]
# What the variants give, if the script has a runner.
CASES = ["small::one", "small::two", "large::three"]
GONE = "tests/test_a.py::test_gone"
SCRIPT = "train.py"

# What can be wrong, by the kind of thing that it is wrong with.
OF_A_TEST = ("fail", "fail-otherwise", "crash", "skip", "flake")
# With "behind" it fails if the first test has passed in its process. With "rare" it fails on its
# second try under --repeat.
OF_THE_SECOND_TEST = ("behind", "behind", "rare")
OF_A_FILE = ("import-error", "import-crash", "exit-crash")
OF_A_VARIANT = ("fail", "crash", "slow", "unmeasured")
OF_A_CASE = ("fail", "fail-with-status-0")
OF_A_RUNNER = ("crash", "no-tests", "bad-status")
OF_A_RULE = {
    "must_print": (PRINTER, ("mute",)),
    "floor": (LAST, ("uncovered",)),
    "bound": (SLOW, ("low", "low-once", "unmeasured")),
    "expect": (LAST, ("fixed", "fail-otherwise")),
    "skips": (LAST, ("skip",)),
}
# Only the second test trains. Each fault is silent unless its check is on.
OF_A_CHECK = {"replicas": "drift", "one-rank": "summed", "reference": "halved"}
OF_A_CELL = ("wrong-pin", "lone-world", "silent")

_KEYS_OF_CHECK = {
    None: {},
    "replicas": {"verify": "replicas"},
    "one-rank": {"verify": "one-rank"},
    "reference": {"reference_cell": "a"},
}
NEEDS = {"arg": "not arg.KIND==new or gpu", "floating": "dep<2"}
HOLDS = {
    "cell": {"when": "cell!=a", "until": {"cell": "a"}},
    "suite": {"until": {"suite": "unit", "same_cell": True}},
}
# For each cluster, the keys of its table that an edit may set.
CLUSTER_KEYS = {
    "slurm": {"gpu_type": "a100", "gpu_constraint": "nvlink"},
    "kubernetes": {"cuda_cache_claim": "ptx", "repair_seconds": 5},
}


@dataclass(frozen=True)
class Fault:
    # A test, a file, a variant, or "cell".
    subject: str
    kind: str
    # It shows only under this circumstance.
    when: str | None = None


@dataclass
class World:
    root: Path
    ranks: int | None = None
    retries: int = 0
    max_relaunches: int = 20
    rule: str | None = None
    shards: int = 1
    # Besides the cell "a": None, "b", or the GPU cell "g".
    other_cell: str | None = None
    has_script: bool = False
    # Where the script's own tests come from: None, "unittest" or "junit".
    runner: str | None = None
    has_volume: bool = False
    isolation: str | None = None
    # The suite "unit" has its keys from a template.
    is_inherited: bool = False
    # Its key that is a list, if it has ranks: None, "ranks" or "launcher".
    listed: str | None = None
    # What keeps it out of the cell "b": None, an "arg", or what a "floating" pin resolves to.
    need: str | None = None
    # None, or a key of HOLDS.
    hold: str | None = None
    # None, or a key of OF_A_CHECK. The reference is the cell "a".
    check: str | None = None
    pin: str = "1"
    # None, or the one of CLUSTER_KEYS that is set.
    cluster_key: str | None = None
    # The rest is in no copied file.
    faults: list[Fault] = field(default_factory=list)
    recipe: str = "good"
    is_volume_bad: bool = False
    is_shell_odd: bool = False
    has_gpus: bool = False
    # A cell whose jobs this machine cannot run, until someone repairs it.
    broken_cell: str | None = None
    _written: dict[str, str] = field(default_factory=dict)

    @property
    def suites(self):
        of_script = CASES if self.runner else VARIANTS
        return {"unit": TESTS, **({"train": of_script} if self.has_script else {})}

    def names_of(self, suite, selection):
        """Name the jobs that one table gives in a cell."""
        if suite != "unit" or not self.listed:
            return [suite]
        if self.listed == "launcher":
            return ["unit@mpi", "unit@torchrun"]
        return ["unit@np3"] if selection.ranks else ["unit@np2", "unit@np3"]

    def is_ruled_out(self, cell, suite):
        return bool(self.need) and (cell, table_of(suite)) == ("b", "unit")

    def waits_for(self, job, gate):
        cell, suite = job.split("/")
        gate_cell, gate_suite = gate.split("/")
        if self.hold == "cell":
            return gate_cell == "a" and cell != "a"
        is_alike = cell == gate_cell and not cell.startswith("s-")
        return self.hold == "suite" and is_alike and suite == "train" != gate_suite

    def cells(self, sweep=None):
        return ["s-x"] if sweep else ["a", *filter(None, [self.other_cell])]

    def version(self, suite):
        """Return what differs between two commits, as far as this suite can tell."""
        names = [*FILES] if suite == "unit" else [f"up/{SCRIPT}"]
        return (self.pin, *(self._written[name] for name in names))

    def write(self):
        files = {"harness.toml": self._settings(), "compose.yml": self._compose()}
        for file in FILES:
            files[file] = self._faults_of(lambda s, file=file: s.startswith((file, "cell")))
        if self.has_script:
            script = self._faults_of(lambda subject: subject in (*VARIANTS, *CASES, "cell"))
            files.update({f"up/{SCRIPT}": script, f"fork/{SCRIPT}": script})
        for name, text in files.items():
            if self._written.get(name) != text:
                with open(f"{self.root}/{name}", "w") as file:
                    file.write(text)
        self._written = files

    def _faults_of(self, is_own):
        return json.dumps([vars(fault) for fault in self.faults if is_own(fault.subject)])

    def _settings(self):
        unit = {"paths": ["tests"], "files": [], "retries": self.retries, "shards": self.shards}
        unit["max_relaunches"] = self.max_relaunches
        unit.update({"ranks": self.ranks} if self.ranks else {})
        unit.update({"isolation": self.isolation} if self.isolation else {})
        unit.update({"needs": NEEDS[self.need]} if self.need else {})
        unit.update(_KEYS_OF_CHECK[self.check])
        if self.listed:
            unit[self.listed] = [2, 3] if self.listed == "ranks" else ["mpi", "torchrun"]
        settings = {"compose": "compose.yml", "suites": {"unit": unit}, "metrics": {}}
        if self.is_inherited:
            child = {"extends": "common", "paths": unit.pop("paths")}
            settings["suites"] = {"common": unit, "unit": child}
        settings["hold"] = [HOLDS[self.hold]] if self.hold else []
        settings["sweeps"] = {"s": {"base": "a", "axes": {"env.AXIS": ["x"]}}}
        settings["sources"] = {"up": {"path": "up"}}
        settings.update(self._cluster_table())
        if self.rule == "must_print":
            unit["must_print"] = ["done"]
        elif self.rule == "floor":
            unit["pytest_args"] = ["--cov-fail-under=100"]
        elif self.rule == "skips":
            unit["skips"] = []
        elif self.rule == "bound":
            settings["metrics"]["accuracy"] = {"suites": "unit", "min": 0.9}
        elif self.rule == "expect":
            settings["expect"] = [{"test": LAST, "message": "declared", "reason": "it is known"}]
        if self.runner:
            train = {"source": "up", "command": f"python -m {self.runner}", "retries": self.retries}
            train.update({"junit": "out.xml"} if self.runner == "junit" else {})
            settings["suites"]["train"] = {**train, "variants": dict.fromkeys(VARIANTS, "")}
        elif self.has_script:
            train = {"source": "up", "command": f"python {SCRIPT}", "measure": {"speed": r"(\d+)"}}
            train["variants"] = dict.fromkeys(VARIANTS, "")
            settings["suites"]["train"] = train
            settings["metrics"]["speed"] = {"suites": "train", "better": "higher"}
            settings["metrics"]["speed"]["tolerance"] = "10%"
        return "".join(f"{key} = {to_toml(value)}\n" for key, value in settings.items())

    def _cluster_table(self):
        key = self.cluster_key
        return {name: {key: keys[key]} for name, keys in CLUSTER_KEYS.items() if key in keys}

    def _compose(self):
        cell = {"build": {"args": {"LIB_PACKAGE": f"lib=={self.pin}"}}, "environment": ["MODE"]}
        cell.update({"volumes": ["./data:/data"]} if self.has_volume else {})
        services = {"a": cell, "spare": {**cell, "profiles": ["extra"]}}
        if self.other_cell:
            services[self.other_cell] = {**cell, "gpus": "all"} if self.other_cell == "g" else cell
        for name, service in services.items() if self.need else ():
            args = {"KIND": "new" if name == "b" else "old"}
            args.update({"DEP_PACKAGE": "dep"} if self.need == "floating" else {})
            services[name] = {**service, "build": {"args": {**cell["build"]["args"], **args}}}
        return json.dumps({"services": services})


def table_of(suite):
    return suite.partition("@")[0]


def circumstances(world, request, cell, suite):
    """Name all that is unusual about one job. A fault may show under any one of these."""
    selection = request.selection
    is_pytest = table_of(suite) == "unit"
    holding = {
        "ranks": (selection.ranks or suite.endswith("@np3")) and world.ranks and is_pytest,
        "pytest_args": "--dtype=fp16" in selection.pytest_args and is_pytest,
        "env": selection.env,
        "runtime": request.runtime == "docker",
        "backend": request.backend == "slurm",
        "sources": request.sources and not is_pytest,
        "packages": request.packages,
        "cold": request.cold,
        "repeat": request.repeat,
        "verify": selection.verify,
        "shell": world.is_shell_odd,
        "pin": world.pin != "1",
        "recipe": world.recipe == "odd",
        "cluster": world.cluster_key in CLUSTER_KEYS.get(request.backend, ()),
        "volume": world.has_volume and world.is_volume_bad,
        "cell": cell != "a" or suite.endswith("@torchrun"),
    }
    return frozenset(name for name, holds in holding.items() if holds)


# Those that come from how the harness was called. A pass with others clears no failure.
OF_THE_CALL = frozenset(
    ["ranks", "pytest_args", "env", "runtime", "backend", "sources", "packages", "cold", "shell"]
) | {"repeat", "verify"}
CIRCUMSTANCES = (*sorted(OF_THE_CALL), "pin", "recipe", "cluster", "volume", "cell")


def showing(faults, circumstances):
    """Map each subject to the kind of its fault."""
    faults = [fault for fault in faults if fault.kind != "rare" or "repeat" in circumstances]
    return {f.subject: f.kind for f in faults if f.when is None or f.when in circumstances}
