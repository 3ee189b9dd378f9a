"""Check cells' pins against the rules, and against what harness.toml declares as known."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from harness.config.cell import Cell
from harness.config.project import Project
from harness.pins.conditions import expectations_of
from harness.pins.conflicts import Conflict, conflicts_in, nearest_pin
from harness.pins.facts import Facts, facts_of, is_specifier
from harness.pins.pinned import SYSTEM_ARGS, usual_arg
from harness.pins.rules import RuleBook, rules_of
from harness.util.errors import suggest
from harness.util.text import hide_credentials

UNKNOWN = "unknown"
_STALE = "stale-expectation"


@dataclass(frozen=True)
class Finding:
    cell: str
    rule: str
    severity: Literal["error", "warning"]
    message: str
    file: str
    line: int
    fix: str | None = None
    source: str | None = None
    # The reason that an [[expect]] gives for it.
    declared: str | None = None

    @property
    def is_red(self) -> bool:
        return self.severity == "error" and self.declared is None


class Checker:
    def __init__(self, project: Project) -> None:
        self._project, self._book = project, rules_of(project)

    def findings(self, cell: Cell) -> list[Finding]:
        facts = facts_of(cell, {})
        found = [self._finding(cell, one, facts, {}) for one in conflicts_in(facts, self._book)]
        return self._declare(cell, [*found, *_unknowns(cell, facts, self._book)])

    def errors(self, cell: Cell, replaced: Sequence[str] = ()) -> list[Finding]:
        """List the findings that stop a build, except those about a pin that --package replaces."""
        unpinned = set(map(usual_arg, replaced))
        args = {arg: value for arg, value in cell.args.items() if arg not in unpinned}
        found = [finding for finding in self.findings(replace(cell, args=args)) if finding.is_red]
        return [finding for finding in found if not (replaced and finding.rule == _STALE)]

    def on_machine(self, cell: Cell, machine: Mapping[str, str]) -> list[Finding]:
        """Return what the machine's own facts add."""
        facts = facts_of(cell, machine)
        return [
            self._finding(cell, conflict, facts, machine)
            for conflict in conflicts_in(facts, self._book)
            if machine.keys() & set(conflict.subjects)
        ]

    def _finding(
        self, cell: Cell, conflict: Conflict, facts: Facts, machine: Mapping[str, str]
    ) -> Finding:
        rule = conflict.rule
        tests = [facts.fill(test) for test in conflict.case.require[conflict.subject]]
        needs = f" (it needs {conflict.subject} {' or '.join(tests)})"
        reason = facts.fill(rule.reason) + (needs if all(map(is_specifier, tests)) else "")
        pin = nearest_pin(cell, conflict, self._book, machine)
        fixes = [rule.fix and facts.fill(rule.fix), pin and f"pin {pin[0]}: {_as_yaml(pin[1])}"]
        fix = ", or ".join(filter(None, fixes)) or None
        places = [facts[name].location for name in conflict.subjects if name in facts]
        # A line in the cell's own block is more use than one in a base that many cells share.
        known = [place for place in places if place] or [cell.location]
        own = [p for p in known if p.file == cell.location.file and p.line >= cell.location.line]
        place = (own or known)[0]
        message = hide_credentials(f"{reason}." + (f" To mend it, {fix}." if fix else ""))
        return Finding(
            cell.name,
            rule.id,
            rule.severity,
            message,
            str(place.file),
            place.line,
            fix,
            rule.source,
        )

    def _declare(self, cell: Cell, findings: list[Finding]) -> list[Finding]:
        for expectation in expectations_of(self._project, cell):
            if not expectation.rule:
                continue
            met = [
                f for f in findings if f.rule == expectation.rule and expectation.fits(f.message)
            ]
            findings = [
                replace(f, declared=expectation.reason) if f in met else f for f in findings
            ]
            if not met and expectation.strict:
                findings.append(self._stale(cell, expectation.rule))
        return findings

    def _stale(self, cell: Cell, rule: str) -> Finding:
        ids = [UNKNOWN, *(known.id for known in self._book.rule)]
        advice = "Remove it from harness.toml." if rule in ids else suggest(rule, ids)
        message = (
            f"An [[expect]] declares the rule '{rule}', which this cell does not break. {advice}"
        )
        return Finding(
            cell.name, _STALE, "error", message, str(cell.location.file), cell.location.line
        )


def _unknowns(cell: Cell, facts: Facts, book: RuleBook) -> Iterator[Finding]:
    for name in (*book.known, *SYSTEM_ARGS):
        if not (fact := facts.get(name)):
            continue
        known, place = book.known.get(name), fact.location or cell.location
        # Anything with a slash may be a path or a URL that pip takes.
        if known and f"{name}.distribution" not in facts and "/" not in fact.text:
            message = f"{fact.text!r} is not a pip requirement. Write it like {name}==1.2.3."
            yield Finding(cell.name, "invalid-pin", "error", message, str(place.file), place.line)
            continue
        if fact.version is None:
            why = f"{hide_credentials(fact.text)} names no exact version"
        elif known and not known.covers(fact.version):
            why = f"the rules cover {known.oldest} to {known.newest}, and not {fact.text}"
        else:
            continue
        message = f"Whether this {name} fits the other pins is unknown: {why}."
        yield Finding(cell.name, UNKNOWN, "warning", message, str(place.file), place.line)


def _as_yaml(pin: str) -> str:
    return f'"{pin}"' if pin.replace(".", "", 1).isdigit() else pin
