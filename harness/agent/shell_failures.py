"""Tell from a shell's script whether the shell stops when one of its commands fails.

Nothing else shows it: `train || exit 1` and `train || true; exit 1` start the same processes, and
end with the same status. This reads the grammar only, and expands nothing.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice, takewhile
from os.path import basename, isfile
from typing import Iterator, NamedTuple, Sequence

from .child.shells import MAX_SCRIPT, SHELLS
from .shell_text import TOKEN, arguments_in, inline_script_index, starts

_HERE_DOCUMENT = re.compile(r"""<<-?\s*['"]?(\w+)['"]?(.*)(?:\n.*)*?\n\s*\1$""", re.MULTILINE)
_CAPTURE = re.compile(r'="?(?:\$\(|`)(.*)[)`]"?$', re.DOTALL)
_SHEBANG = re.compile(rf"#!.*?\b((?:{'|'.join(SHELLS)})\b.*)")
_RUNS_PYTHON = re.compile(r"(?!echo |printf ).*(python|\.py\b|pytest|torchrun)", re.IGNORECASE)
_IS_PYTHON = re.compile(r"(\S*/)?python[\d.]* ")
_OPERATORS = ("&&", "||", "|", "&", ";", "\n")
_OPENERS = ("(", "{", "if", "while", "until", "for", "case")
_DIVIDERS = ("then", "elif", "else", "do", ";;")
_CLOSERS = (")", "}", "fi", "done", "esac")
_CONDITIONS = ("if", "elif", "while", "until")
_MAX_DEPTH = 30
_MAX_COMMANDS = 2_000


class _Outcome(Enum):
    """What a list of commands does after one of them has failed."""

    GOES_ON = auto()
    # It is at its end, and has that command's status.
    FAILS = auto()
    RETURNS = auto()
    EXITS = auto()


@dataclass(eq=False)
class _Command:
    """A simple command has words, a compound one has parts, and a function's call has both."""

    words: list[str] = field(default_factory=list)
    # Each list of commands in it, with the keyword before that list.
    parts: list[tuple[str, list[_Command]]] = field(default_factory=list)
    operator: str = ";"

    @property
    def text(self) -> str:
        return " ".join(self.words)


class _Place(NamedTuple):
    """Where a command stands in the one that holds it."""

    holder: _Command
    part: int
    number: int

    @property
    def keyword(self) -> str:
        return self.holder.parts[self.part][0]

    @property
    def rest(self) -> list[_Command]:
        """Return the command, and those after it in its list."""
        return self.holder.parts[self.part][1][self.number :]

    @property
    def command(self) -> _Command:
        return self.holder.parts[self.part][1][self.number]


def stops_at_failure(argv: Sequence[str], script: str, command: Sequence[str]) -> bool:
    """Say whether a shell with these arguments and this script fails if `command` does."""
    return _script_of(argv, script).stops_at(command)


def tolerates_every_python(argv: Sequence[str]) -> bool:
    """Say whether a command is a shell's script that runs Pythons, and goes on from each."""
    try:
        if basename(argv[0]) in SHELLS:
            files = [] if inline_script_index(argv) else list(filter(isfile, argv[1:]))
            text = _start_of(files[0]) if files else ""
        else:
            text = _start_of(argv[0])
            shebang = _SHEBANG.match(text)
            if not shebang:
                return False
            argv = shebang[1].split()
        stops = _script_of(argv, text).stops_at_each(_RUNS_PYTHON)
    except (OSError, IndexError):
        return False
    return bool(stops) and not any(stops)


def stops_at_every_python(script: str) -> bool:
    """Say whether a script starts Pythons by name, and fails with whichever of them does."""
    stops = _Script(script, []).stops_at_each(_IS_PYTHON)
    return bool(stops) and all(stops)


def _start_of(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read(MAX_SCRIPT)


def _script_of(argv: Sequence[str], text: str) -> _Script:
    if index := inline_script_index(argv):
        return _Script(argv[index], argv[1:index])
    options = takewhile(lambda word: word.startswith("-") or word.isalpha(), argv[1:])
    return _Script(text, list(options))


class _Script:
    def __init__(self, text: str, options: Sequence[str]) -> None:
        self._text = text
        self._options = options
        # The path from the top to each simple command, in the order of the text.
        self._paths = list(islice(_paths_in(_parse(text)), _MAX_COMMANDS))

    def stops_at(self, argv: Sequence[str]) -> bool:
        """Follow the failure of the last command that may have had these arguments."""
        commands = [_arguments_of(path[-1].command) for path in self._paths]
        numbers = [number for number, words in enumerate(commands) if starts(words, [argv])]
        if not numbers:
            return self._is_set("errexit", len(self._paths))
        return self._stops_at(numbers[-1])

    def stops_at_each(self, wanted: re.Pattern[str]) -> list[bool]:
        commands = [" ".join(_arguments_of(path[-1].command)) for path in self._paths]
        return [self._stops_at(n) for n, text in enumerate(commands) if wanted.match(text)]

    def _stops_at(self, number: int) -> bool:
        if not any(_job_of(place.rest)[-1].operator == "&" for place in self._paths[number]):
            return self._stops_after(number)
        later = range(number, len(self._paths))
        # A bare `wait` always succeeds.
        waits = [n for n in later if self._paths[n][-1].command.text.startswith("wait ")]
        return any(map(self._stops_after, waits))

    def _stops_after(self, number: int) -> bool:
        path = self._paths[number]
        has_errexit = self._is_set("errexit", number)
        has_pipefail = self._is_set("pipefail", number)
        outcome = _Outcome.FAILS
        for depth, place in reversed(list(enumerate(path))):
            if outcome is _Outcome.FAILS:
                is_strict = has_errexit and not any(map(_is_tested, path[: depth + 1]))
                outcome = self._after(place, is_strict, has_pipefail)
            has_left_subshell = outcome is _Outcome.EXITS and place.keyword == "("
            if has_left_subshell or (outcome is _Outcome.RETURNS and place.holder.words):
                outcome = _Outcome.FAILS
        return outcome is not _Outcome.GOES_ON

    def _after(self, place: _Place, is_strict: bool, has_pipefail: bool) -> _Outcome:
        rest = place.rest
        if rest[0].operator == "|" and not (has_pipefail or "PIPESTATUS" in self._text):
            return _Outcome.GOES_ON
        # What follows an `&&` does not run.
        passed = len(list(takewhile(lambda one: one.operator in ("|", "&&"), rest)))
        following = rest[passed + 1 :]
        if following and rest[passed].operator == "||":
            return self._handled_by(following[:1])
        if place.keyword in _CONDITIONS:
            branches = dict(reversed(place.holder.parts[place.part :]))
            is_negated = rest[0].words[:1] == ["!"]
            return self._handled_by(branches.get("then" if is_negated else "else", []))
        if is_strict:
            return _Outcome.EXITS
        if not following:
            return _Outcome.FAILS
        first = next(_simple_commands(following), _Command()).text
        if first in ("exit", "return") or re.search(r"\$\?|PIPESTATUS", first):
            return self._handled_by(_job_of(following))
        return _Outcome.GOES_ON

    def _handled_by(self, commands: list[_Command]) -> _Outcome:
        """Judge the commands that run because of a failure."""
        for command in _simple_commands(commands):
            name, *arguments = command.words
            if name in ("exit", "return") and arguments != ["0"]:
                return _Outcome.EXITS if name == "exit" else _Outcome.RETURNS
            if name == "false":
                return _Outcome.FAILS
            if assigned := re.match(r"(local )?(\w+)=", command.text):
                value = rf'"?\$\{{?{assigned[2]}\b\}}?"?'
                is_checked = rf'(exit|return) {value}|{value} (-ne|-eq|-gt|[!=]?=) "?0'
                if re.search(is_checked, self._text):
                    return _Outcome.EXITS
        return _Outcome.GOES_ON

    def _is_set(self, option: str, before: int) -> bool:
        settings = list(self._options)
        for path in self._paths[:before]:
            if path[-1].command.words[0] == "set":
                settings += path[-1].command.words
        letter = r"|\w*e" if option == "errexit" else ""
        signs = re.findall(rf" ([-+])(?:\w*o {option}{letter})", " " + " ".join(settings))
        return signs[-1:] == ["-"]


def _arguments_of(command: _Command) -> list[str]:
    """An `eval`, or an assignment of a command's output, has the status of the command in it."""
    arguments = arguments_in(command.words)
    if arguments[:1] == ["eval"]:
        inner = " ".join(arguments[1:])
    elif not arguments and (captured := _CAPTURE.search(command.text)):
        inner = captured[1]
    else:
        return arguments
    inside = list(_simple_commands([_parse(inner)]))
    return arguments_in(inside[-1].words) if inside else []


def _is_tested(place: _Place) -> bool:
    """`set -e` does not hold in a condition, nor before an `&&` or an `||`."""
    after_pipes = next((one.operator for one in place.rest if one.operator != "|"), ";")
    return place.keyword in _CONDITIONS or after_pipes in ("&&", "||")


def _job_of(commands: list[_Command]) -> list[_Command]:
    """Return the first commands, as far as they are joined by `|`, `&&` and `||`."""
    joined = list(takewhile(lambda one: one.operator in ("|", "&&", "||"), commands))
    return commands[: len(joined) + 1]


def _simple_commands(commands: list[_Command]) -> Iterator[_Command]:
    paths = _paths_in(_Command(parts=[("", commands)]))
    return (path[-1].command for path in islice(paths, _MAX_COMMANDS))


def _paths_in(holder: _Command, above: Sequence[_Place] = ()) -> Iterator[Sequence[_Place]]:
    for part, (_, commands) in enumerate(holder.parts):
        for number, command in enumerate(commands):
            path = [*above, _Place(holder, part, number)]
            if command.words:
                yield path
            if len(path) < _MAX_DEPTH:
                yield from _paths_in(command, path)


class _Parser:
    """Is given each token in turn, and builds `top`. A mistake in the text raises nothing."""

    def __init__(self) -> None:
        self.top = _Command(parts=[("", [])])
        self._holders = [self.top]
        self._functions: dict[str, _Command] = {}
        # The function whose body comes next.
        self._defined = ""
        # The command that has yet to get its operator.
        self._current: _Command | None = None

    def take(self, token: str) -> None:
        current = self._current
        keyword, commands = self._holders[-1].parts[-1]
        self._current = None
        if token in _OPERATORS:
            if current:
                current.operator = token
        elif token == ")" and keyword in ("case", ";;"):
            # What came before was a pattern.
            commands.clear()
        elif current and token == "()":
            self._defined = commands.pop().text
        elif current and current.words and token not in (")", ";;"):
            current.words.append(token)
            self._current = current
        elif token in _OPENERS:
            self._open(token, commands)
        elif token in _DIVIDERS:
            self._holders[-1].parts.append((token, []))
        elif token in _CLOSERS:
            self._current = self._holders.pop() if len(self._holders) > 1 else None
        else:
            # After a compound command come only its redirections.
            self._current = current or self._begin(token, commands)

    def _open(self, keyword: str, commands: list[_Command]) -> None:
        compound = _Command(parts=[(keyword, [])])
        self._holders.append(compound)
        if self._defined:
            self._functions[self._defined] = compound
        else:
            commands.append(compound)
        self._defined = ""

    def _begin(self, name: str, commands: list[_Command]) -> _Command:
        """A function's call has the function's body, unless it is within that."""
        body = self._functions.get(name)
        commands.append(_Command([name], body.parts if body and body not in self._holders else []))
        return commands[-1]


def _parse(text: str) -> _Command:
    text = _HERE_DOCUMENT.sub(r"\2", text.replace("\\\n", " "))
    text = re.sub(r"\bfunction +(\w+) *(\(\))?", r"\1()", text.replace("|&", "|"))
    parser = _Parser()
    for token in TOKEN.finditer(text):
        if not token[0].startswith("#"):
            parser.take(token[0])
    return parser.top
