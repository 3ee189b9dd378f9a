"""Invents a project, and makes the random edits that plant and fix its faults."""

from model import world as project
from model.world import Fault, World


class Author:
    def __init__(self, dice, options, root, log):
        self._random = dice
        self._options = options
        self._log = log
        self.world = self._invent_world(root)
        self._candidates = [self._invent_fault() for _ in range(dice.randint(1, 2))]

    def _invent_world(self, root):
        dice, options = self._random, self._options
        world = World(
            root,
            ranks=2 if "ranks" in options or dice.random() < 0.3 else None,
            retries=dice.choice([0, 0, 1]),
            max_relaunches=dice.choice([0, 20, 20]),
            rule=dice.choice([None, None, *project.OF_A_RULE]),
            shards=dice.choice([1, 2]),
            other_cell=dice.choice([None] * 8 + ["b", "g"]),
            has_script="sources" in options or dice.random() < 0.2,
            has_volume=dice.random() < 0.15,
            has_gpus=dice.random() < 0.5,
        )
        world.isolation = dice.choice([None, None, "job", "job", "file", "test"])
        world.is_inherited = dice.random() < 0.2
        world.listed = dice.choice([None] * 6 + ["ranks", "launcher"]) if world.ranks else None
        world.need = dice.choice([None] * 18 + [*project.NEEDS])
        world.hold = dice.choice([None] * 10 + [*project.HOLDS])
        world.has_script |= world.hold == "suite"
        if world.need or world.hold == "cell":
            world.other_cell = dice.choice(["b", "b", "g"])
        world.runner = dice.choice([None, None, "unittest", "junit"]) if world.has_script else None
        world.check = dice.choice([None] * 15 + [*project.OF_A_CHECK])
        if world.check == "one-rank":
            world.ranks = 2
        if world.check == "reference":
            world.other_cell = world.other_cell or "b"
        self._log.append(repr(world))
        return world

    def _invent_fault(self):
        dice, world = self._random, self.world
        choices = [(dice.choice(project.TESTS), project.OF_A_TEST)] * 4
        choices += [(dice.choice([*project.FILES]), project.OF_A_FILE)] * 2
        is_asked_for = "repeat" in self._options or "after" in self._options
        choices += [(project.SLOW, project.OF_THE_SECOND_TEST)] * (8 if is_asked_for else 2)
        choices += [("cell", project.OF_A_CELL)]
        choices += [project.OF_A_RULE[world.rule]] * 4 if world.rule else []
        if check := world.check or ("verify" in self._options and "replicas"):
            choices += [(project.SLOW, (project.OF_A_CHECK[check],) * 2 + ("untrained",))] * 16
        if world.runner:
            choices += [(dice.choice(project.CASES), project.OF_A_CASE)] * 6
            choices += [(dice.choice(project.VARIANTS), project.OF_A_RUNNER)] * 6
        elif world.has_script:
            choices += [(dice.choice(project.VARIANTS), project.OF_A_VARIANT)] * 9
        subject, kinds = dice.choice(choices)
        own = [name for name in project.CIRCUMSTANCES if name in self._options]
        own += ["volume"] * 2 * world.has_volume
        own += ["cluster"] * ("backend" in self._options)
        when = dice.choice([None] * 6 + own * 6 + ["shell", "pin", "recipe", "cell"])
        return Fault(subject, dice.choice(kinds), when)

    def edit(self):
        dice, world = self._random, self.world
        fault = dice.choice(self._candidates)
        is_planted = fault in world.faults
        if dice.random() < 0.05:
            world.broken_cell = None if world.broken_cell else dice.choice(world.cells())
        elif dice.random() < 0.04:
            world.recipe = "good" if world.recipe == "broken" else "broken"
        elif is_planted and fault.when in ("shell", "pin", "recipe", "cluster", "volume"):
            self._toggle(fault.when)
        else:
            others = [one for one in world.faults if one.subject != fault.subject]
            world.faults = others if is_planted else [*others, fault]
            if fault.when and dice.random() < 0.5:
                self._toggle(fault.when)
        self._log.append(f"edit: {world!r}".partition("_written")[0])

    def _toggle(self, circumstance):
        world = self.world
        if circumstance == "shell":
            world.is_shell_odd = not world.is_shell_odd
        elif circumstance == "volume":
            world.is_volume_bad = not world.is_volume_bad
        elif circumstance == "pin":
            world.pin = "2" if world.pin == "1" else "1"
        elif circumstance == "recipe":
            world.recipe = "odd" if world.recipe == "good" else "good"
        elif circumstance == "cluster":
            key = self._random.choice([*project.CLUSTER_KEYS["slurm"]])
            world.cluster_key = None if world.cluster_key else key
