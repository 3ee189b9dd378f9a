"""Read from a shell script or a Makefile what a failure of one of its commands leads to.

This errs towards "unknown". It knows no variable's value, so a word with one may stand for any.
"""

from __future__ import annotations

import re
from os.path import basename
from typing import Iterator, NamedTuple, Sequence

from .protocol import AfterFailure

TOKEN = re.compile(
    r"""\#.*
    | (?P<word>(?: '[^']*' | "(?:\\.|[^"\\])*" | \\. | `[^`]*`
        | [$=<>]\( (?:[^()] | \([^()]*\))* \) | [<>]& | &> | [^\s;&|()'"\\] )+)
    | (?P<end>&& | \|\| | ;; | \(\) | [;&|()\n])""",
    re.VERBOSE,
)
_KEYWORDS = {"if", "then", "elif", "else", "while", "until", "do", "!", "{", "time", "exec"}
# Leaving these out loses no test, and they do not fail.
_INERT = {"echo", "printf", "tee", "true", ":", "exit", "fi", "}", "set", "for"}
_ASSIGNMENT = re.compile(r"\w+\+?=.*", re.DOTALL)
_REDIRECTION = re.compile(r"\d*[<>]|&>")
_OPEN_WORD = re.compile(r"[$`*?\[{~]")
_PYTHON = re.compile(r"python[\d.]*")
_ERREXIT = re.compile(r"-[a-zA-Z]*e[a-zA-Z]*|errexit")
_RULE = re.compile(r"([^\t#:=][^#:=]*)::?(?![:=])([^#;=]*)(?:;(.*)|#.*)?")
_RECIPE = re.compile(r"^\t([\t @+-]*)(.*)", re.MULTILINE)

# The arguments of a process, and of each process between it and the script.
Chain = Sequence[Sequence[str]]


class _Command(NamedTuple):
    assignments: list[str]
    words: list[str]
    # What joins it to the next, such as "&&".
    end: str

    @property
    def is_inert(self) -> bool:
        return not self.words or self.words[0] in _INERT


def after_failure_in_script(text: str, options: Sequence[str], chain: Chain) -> AfterFailure:
    commands = list(_commands_in(text))
    running = [command for command in commands if starts(command.words, chain)]
    if not running:
        return "unknown"
    rest = commands[commands.index(running[0]) :]
    kept = re.fullmatch(r"exit \$\{?(\w+)\}?", " ".join(commands[-1].words))
    if kept and not _is_set_only_by_pythons(kept[1], commands, running):
        return "unknown"
    if all(command.is_inert for command in rest[1:]):
        return "goes on" if kept else "nothing"
    settings = list(options)
    for command in commands:
        if command.words[:1] == ["set"]:
            settings += command.words
    has_errexit = any(map(_ERREXIT.fullmatch, settings))
    return "goes on" if kept and _runs_to_its_end(rest, running, has_errexit) else "unknown"


def after_failure_in_makefile(text: str, arguments: Sequence[str], chain: Chain) -> AfterFailure:
    prerequisites: dict[str, list[str]] = {}
    recipes: dict[str, list[str]] = {}
    targets: list[str] = []
    for line in text.replace("\\\n", " ").splitlines():
        recipe = line if line.startswith("\t") else ""
        if rule := _RULE.fullmatch(line):
            targets = rule[1].split()
            recipe = rule[3] or ""
            for target in targets:
                prerequisites.setdefault(target, []).extend(rule[2].split())
        for target in targets:
            recipes.setdefault(target, []).append(recipe.lstrip("\t @+-"))
    seen = set()

    def lines_of(target: str) -> Iterator[str]:
        if target in seen:
            return
        seen.add(target)
        if target not in recipes:
            # A file, or a target that only make can work out.
            yield "make"
        for prerequisite in prerequisites.get(target, ()):
            yield from lines_of(prerequisite)
        yield from recipes.get(target, ())

    named = [target for target in recipes if not target.startswith(".")]
    lines: list[str] = []
    for goal in _goals_among(arguments) or named[:1]:
        lines += lines_of(goal)
    is_last = after_failure_in_script("\n".join(lines), [], chain) == "nothing"
    return "make" if is_last else "unknown"


def ignores_failure_in_makefile(text: str, argv: Sequence[str]) -> bool:
    """Say whether each line of a recipe that may have started this process has make's `-`."""
    ignored = []
    for prefix, line in _RECIPE.findall(text.replace("\\\n", " ")):
        if any(starts(command.words, [argv]) for command in _commands_in(line)):
            ignored.append("-" in prefix)
    return bool(ignored) and all(ignored)


def inline_script_index(argv: Sequence[str]) -> int | None:
    """Find the script among a shell's arguments, if it has `-c`."""
    for index, word in enumerate(argv):
        if re.fullmatch(r"-[a-z]*c[a-z]*", word) and "".join(argv[1:index])[:1] in ("", "-"):
            return index + 1
    return None


def arguments_in(words: list[str]) -> list[str]:
    """Leave out a command's assignments, redirections and quotes."""
    return _command_of(words, "").words


def starts(words: Sequence[str], chain: Chain) -> bool:
    """Say whether a command may be what started one of these processes, as `env python x` did."""
    if not words or words[0] in _INERT:
        return False
    parts = [".*" if _OPEN_WORD.search(word) else re.escape(f" {word}") for word in words]
    for index, word in enumerate(words):
        rest = re.sub(r"(?:\.\*){2,}", ".*", "".join(parts[index + 1 :]))
        for argv in chain:
            if parts[index] == ".*":
                is_a_program = index == 0 or rest not in ("", ".*")
                if is_a_program and re.search(rf"{rest}\Z", _spaced(argv), re.DOTALL):
                    return True
            # An interpreter comes before a program that has a #! line.
            for place, program in enumerate(argv[:2], 1):
                is_named = basename(program) == basename(word)
                if is_named and re.fullmatch(rest, _spaced(argv[place:]), re.DOTALL):
                    return True
    return False


def _is_set_only_by_pythons(name: str, commands: list[_Command], running: list[_Command]) -> bool:
    is_after_python = False
    for command in commands:
        if not command.is_inert:
            is_after_python = _is_python(command, running)
        for assignment in command.assignments:
            sets_status = assignment.startswith(f"{name}=") and assignment != f"{name}=0"
            if sets_status and not is_after_python:
                return False
    return True


def _runs_to_its_end(rest: list[_Command], running: list[_Command], has_errexit: bool) -> bool:
    for command in rest[:-1]:
        if command.words[:1] in (["exit"], ["break"], ["return"]):
            return False
        if command.is_inert or command.words == ["done"]:
            continue
        if has_errexit and command.end != "||":
            return False
        if command.end == "&&" and _is_python(command, running):
            return False
    return True


def _is_python(command: _Command, running: list[_Command]) -> bool:
    return command in running or any(_PYTHON.fullmatch(basename(word)) for word in command.words)


def _commands_in(text: str) -> Iterator[_Command]:
    words: list[str] = []
    for token in TOKEN.finditer(text.replace("\\\n", " ") + "\n"):
        if token["word"] and (words or token["word"] not in _KEYWORDS):
            words.append(token["word"])
        elif token["end"] and words:
            yield _command_of(words, token["end"])
            words = []


def _command_of(words: list[str], end: str) -> _Command:
    command = _Command([], [], end)
    for word in words:
        if _REDIRECTION.match(word):
            break
        is_assignment = not command.words and _ASSIGNMENT.fullmatch(word)
        (command.assignments if is_assignment else command.words).append(_unquoted(word))
    return command


def _unquoted(word: str) -> str:
    return re.sub(r"""'([^']*)'|"([^"]*)"|\\(.)""", lambda found: "".join(found.groups("")), word)


def _goals_among(arguments: Sequence[str]) -> list[str]:
    goals = []
    for before, word in zip(["", *arguments], arguments):
        is_value = before in ("-C", "-f", "--directory", "--file") or word.isdecimal()
        if not (is_value or word.startswith("-") or "=" in word):
            goals.append(word)
    return goals


def _spaced(words: Sequence[str]) -> str:
    return "".join(f" {word}" for word in words)
