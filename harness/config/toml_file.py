"""Read a TOML file into a checked table, or say what is wrong and where."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from harness.config.fields import Table
from harness.util.errors import ConfigError, suggest
from harness.util.files import read_config_text
from harness.util.text import line_at, odd_space_advice

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

_Table = TypeVar("_Table", bound=Table)
_Keys = Sequence[str | int]
_MAX_PROBLEMS = 10
# The parser's time grows with the square of a dotted key's length, so a long one is refused first.
_TOO_MANY_DOTS = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){64}""")
_PLAIN_WORDS = {
    "missing": "this key is required",
    "model_type": "this should be a table",
    "dict_type": "this should be a table",
    "list_type": "this should be a list",
    "string_type": "this should be text, in quotes",
    "int_type": "this should be a whole number, without quotes",
    "float_type": "this should be a number, without quotes or a unit",
    "bool_type": "this should be true or false, without quotes",
    "string_too_short": "this should not be empty",
    "too_short": "this should not be empty",
    "string_pattern_mismatch": "this holds a character that is not allowed here",
}


def read_table(path: Path, model: type[_Table]) -> _Table:
    text = read_config_text(path)
    content = _parse(path, text)
    try:
        return model.model_validate(content)
    except ValidationError as error:
        # A key that takes several types has an error for each of them.
        problems: dict[str, list[str]] = {}
        for details in error.errors():
            keys = list(_keys_in(content, details))
            problems.setdefault(_place(path, text, keys), []).append(_explain(details, model))
        lines = [_problem_line(place, explanations) for place, explanations in problems.items()]
        raise ConfigError("\n".join(lines[:_MAX_PROBLEMS])) from None


def place_of(path: Path, *keys: str | int) -> str:
    """Name a key's file, line and path, as the start of a message."""
    return _place(path, read_config_text(path), keys)


def _place(path: Path, text: str, keys: _Keys) -> str:
    line = _line_of(text, keys)
    if line is None:
        return f"{path}: {_dotted(keys)}"
    return f"{path}:{line}: {_dotted(keys)}"


def _problem_line(place: str, explanations: list[str]) -> str:
    line = f"{place}: {', or '.join(dict.fromkeys(explanations))}"
    return line if line.endswith(("?", ".")) else f"{line}."


def _parse(path: Path, text: str) -> dict[str, object]:
    too_deep = ConfigError(f"{path}: keys or values are nested too deeply. Flatten them.")
    if _TOO_MANY_DOTS.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        fix = odd_space_advice(text) or "Correct that line"
        raise ConfigError(f"{path}: not valid TOML: {error}. {fix}.") from error
    except ValueError as error:
        raise ConfigError(f"{path}: a number has thousands of digits. Quote it.") from error
    except RecursionError:
        raise too_deep from None


def _keys_in(content: object, details: ErrorDetails) -> Iterator[str | int]:
    """Follow an error's path as far as the file has it. Any further keys are pydantic's."""
    for key in details["loc"]:
        if isinstance(content, list) and isinstance(key, int):
            content = content[key]
        elif isinstance(content, dict) and (key in content or details["type"] == "missing"):
            content = content.get(key)
        else:
            return
        yield key


def _explain(details: ErrorDetails, model: type[Table]) -> str:
    if details["type"] == "extra_forbidden":
        *parents, key = details["loc"]
        for parent in parents:
            if field := model.model_fields.get(str(parent)):
                model = next(_tables_in(field.annotation), model)
        return f"unknown key. {suggest(str(key), model.model_fields)}"
    if details["type"] == "too_long":
        return f"this should have at most {details['ctx']['max_length']} entries"
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "this should")
    return _PLAIN_WORDS.get(details["type"], message)


def _tables_in(annotation: object) -> Iterator[type[Table]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _tables_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, Table):
        yield annotation


def _dotted(keys: _Keys) -> str:
    """Write keys like expect[1].cell, counting from 1."""
    dotted = ""
    for key in keys:
        if isinstance(key, int):
            dotted += f"[{key + 1}]"
        else:
            dotted += f".{key}"
    return dotted.removeprefix(".")


def _line_of(text: str, keys: _Keys) -> int | None:
    """Find each key after the one before, since the parser keeps no positions."""
    position = None
    table_keys: list[str] = []
    for key in keys:
        if isinstance(key, int):
            table = re.escape(".".join(table_keys))
            headers = list(re.finditer(rf"^\s*\[\[\s*{table}\s*\]\]", text, re.MULTILINE))
            if key < len(headers):
                position = headers[key].end() - 1
            continue
        table_keys.append(key)
        written = re.compile(rf"""^[^#\n]*?(?<![\w-])["']?{re.escape(key)}["']?\s*[].=]""", re.M)
        line_start = text.rfind("\n", 0, position or 0) + 1
        match = written.search(text, line_start)
        if not match:
            break
        position = match.start()
    return None if position is None else line_at(text, position)
