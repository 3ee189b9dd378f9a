"""The rules that a cell breaks, and the nearest pin that would mend each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from harness.config.cell import Cell
from harness.pins.facts import Fact, Facts, facts_of
from harness.pins.pinned import usual_arg
from harness.pins.rules import Case, Rule, RuleBook


@dataclass(frozen=True)
class Conflict:
    rule: Rule
    case: Case
    # The fact that fails the requirement.
    subject: str

    @property
    def subjects(self) -> list[str]:
        return [self.subject, *self.case.when]


def conflicts_in(facts: Facts, book: RuleBook) -> list[Conflict]:
    found = (next(_broken(rule, facts, book), None) for rule in book.rule)
    return [conflict for conflict in found if conflict]


def nearest_pin(
    cell: Cell, conflict: Conflict, book: RuleBook, machine: Mapping[str, str]
) -> tuple[str, str] | None:
    """Try each known pin of each build arg involved. It must mend this and break nothing."""
    facts = facts_of(cell, machine)
    before = {found.rule.id for found in conflicts_in(facts, book)}
    options = []
    for order, name in enumerate(conflict.subjects):
        now = facts.get(name) or Fact("", arg=usual_arg(name))
        owner = name.removesuffix(".distribution").removesuffix(".cuda")
        for pin in book.pins.get(now.arg or "", ()):
            assert now.arg
            changed = facts_of(replace(cell, args={**cell.args, now.arg: pin}), machine)
            after = [found.rule for found in conflicts_in(changed, book)]
            errors = {rule.id for rule in after if rule.severity == "error"}
            if conflict.rule not in after and errors <= before:
                distance = abs(_position(facts.get(owner)) - _position(changed.get(owner)))
                rank = _weight(now.arg), order, distance, len(errors)
                options.append((rank, (now.arg, pin)))
    return min(options, key=lambda option: option[0])[1] if options else None


def _broken(rule: Rule, facts: Facts, book: RuleBook) -> Iterator[Conflict]:
    for case in rule.all_cases:
        if all(facts.passes(name, tests) for name, tests in case.when.items()):
            for name, tests in case.require.items():
                if facts.passes(name, tests) is False and not _is_newer(name, facts, book):
                    yield Conflict(rule, case, name)


def _is_newer(name: str, facts: Facts, book: RuleBook) -> bool:
    version = facts[name].version if name in facts else None
    return bool(version and name in book.known and book.known[name].is_newer(version))


def _weight(arg: str) -> bool:
    """Sort TensorFlow last among the pins to change, because it is what a cell is for."""
    return arg == "TENSORFLOW_PACKAGE"


def _position(fact: Fact | None) -> int:
    version = fact.version if fact else None
    return (version.major * 1000 + version.minor) * 1000 + version.micro if version else 0
