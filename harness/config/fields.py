"""The value types of harness.toml, and the base of its tables."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    Tag,
    ValidationError,
)
from pydantic_core import CoreSchema, InitErrorDetails
from pydantic_core.core_schema import no_info_before_validator_function

from harness.config.conditions import alternatives_of
from harness.util.text import SIZE_NUMBER, SIZE_UNIT, parse_size, unquoted

JsonSchema = dict[str, Any]

_Item = TypeVar("_Item")
_MAX_ALTERNATIVES = 64
_SHELL_SYNTAX = re.compile(r"[;&|<>`]|\$[({A-Za-z_]|\n(?!\s*-)")
_SIZE_WITH_UNIT = f"{SIZE_NUMBER} ?{SIZE_UNIT}"
# In JSON Schema \w is only ASCII. So this allows any other character, and the loader checks it.
_NAME_IN_SCHEMA = r"^(?:\w|[^\x00-\x7f])(?:[\w.+-]|[^\x00-\x7f]){0,99}$"
_BAD_PATH_IN_SCHEMA = r"^/|(?:^|/)\.\.(?:/|$)|[^/]\*\*|\*\*[^/]"


class Table(BaseModel):
    # Keys have `Field` descriptions: reading attribute docstrings would slow every start-up.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


def error_at(keys: Sequence[str], problem: str) -> ValidationError:
    """Make the error by which a table's validator blames a key further down."""
    details = InitErrorDetails(
        type="value_error", loc=tuple(keys), input=None, ctx={"error": problem}
    )
    return ValidationError.from_exception_data("Table", [details])


@dataclass(frozen=True)
class InSchema:
    """Changes a type's JSON Schema to match a validator, which pydantic cannot see into."""

    change: Callable[[JsonSchema], JsonSchema]

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, generate: GetJsonSchemaHandler
    ) -> JsonSchema:
        return self.change(generate(core))


@dataclass(frozen=True)
class ShortFor:
    """Lets a bare string stand for a table with this one key."""

    key: str

    def __get_pydantic_core_schema__(
        self, table: type, generate: GetCoreSchemaHandler
    ) -> CoreSchema:
        return no_info_before_validator_function(self._expand, generate(table))

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, generate: GetJsonSchemaHandler
    ) -> JsonSchema:
        table = generate(core)
        return {"anyOf": [generate.resolve_ref_schema(table)["properties"][self.key], table]}

    def _expand(self, value: object) -> object:
        return {self.key: value} if isinstance(value, str) else value


def _or_one_string(array: JsonSchema) -> JsonSchema:
    """Allow one string in place of a list, under the rules for its items."""
    string = {**array["items"], "type": "string"}
    if array.get("minItems"):
        string["minLength"] = 1
    return {"anyOf": [string, array]}


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _check_distinct(values: list[_Item]) -> list[_Item]:
    if len(set(values)) < len(values):
        raise ValueError("a value is in this list twice. Remove one")
    return values


def _as_words(value: object) -> object:
    if not isinstance(value, str):
        return value
    joined = value.replace("\\\n", " ").strip()
    # Passed on as arguments, a second command would never run, and the first would decide alone.
    if found := _SHELL_SYNTAX.search(unquoted(joined)):
        what = "a second line that is not a flag" if found[0].isspace() else f"a bare {found[0]}"
        raise ValueError(
            f'no shell reads this, so it cannot have {what}. Write ["sh", "-ec", "..."]'
        )
    return shlex.split(joined)


def as_bytes(value: object) -> int:
    """Parse a size, which must have a unit: a bare 2 is more likely gigabytes than bytes."""
    text = str(value)
    size = parse_size(text)
    if size is None or not re.fullmatch(_SIZE_WITH_UNIT, text):
        raise ValueError('write a size with its unit, such as "512MB" or "2GB"')
    return size


def _leaves_folder(path: PurePosixPath) -> bool:
    return path.is_absolute() or ".." in path.parts


def _check_suite_path(pattern: str) -> str:
    path = PurePosixPath(pattern)
    if _leaves_folder(path):
        raise ValueError(
            f"{pattern!r} leaves the suite's folder. For tests elsewhere, add a "
            "[sources.NAME] table with their `path`"
        )
    if any("**" in part and part != "**" for part in path.parts):
        raise ValueError(f"in {pattern!r}, ** must stand alone between slashes")
    return str(path)


def _check_job_path(pattern: str) -> str:
    if _leaves_folder(PurePosixPath(pattern)):
        raise ValueError(f"{pattern!r} leaves the job's folder. Give a path inside it, with no ..")
    return _check_suite_path(pattern)


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise ValueError("a name is up to 100 letters, digits and the signs . _ + -")
    return name


def _check_module_name(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(
            f"{name!r} is not a module's name. Give one in each entry, like horovod.tensorflow"
        )
    return name


def _check_requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(
            f"{text!r} is not a requirement. Give one package in each entry, like tqdm==4.66.4, "
            "or helper @ ./vendor/helper for a folder"
        ) from None
    return text


def _check_line_pattern(text: str) -> str:
    try:
        matches_empty_line = re.search(text, "") is not None
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"{text!r} is not a regular expression ({error}). Put a backslash before a plain "
            "( [ * + or ?"
        ) from None
    # A pattern that matches no line, or every line, would make a check that cannot fail.
    without_negated_sets = re.sub(r"\[\^.*?\]", "", text)
    if re.search(r"\n|(?<!\\)\\n", without_negated_sets):
        raise ValueError(f"{text!r} is matched within one line, so it cannot hold a line break")
    if matches_empty_line:
        raise ValueError(f"{text!r} matches even an empty line. Give the text to look for")
    return text


def _check_one_group(text: str) -> str:
    if re.compile(text).groups != 1:
        raise ValueError(
            f"{text!r} needs one group in ( ), around the number. Write any other as (?: )"
        )
    return text


def _check_condition(condition: str) -> str:
    try:
        alternatives_of(condition)
    except ValueError:
        raise ValueError(
            f"{condition!r} is not a condition. Write gpu, cpu, mpi, gloo, python>=3.9, a pin such "
            "as tfra or tfra<0.8, arg.NAME==VALUE or cell==GLOB. Put 'not' before one, and join "
            "several by 'and' or 'or', without parentheses"
        ) from None
    return condition


def _check_local_weight(entry: str) -> str:
    """A frame knows its function's name, but not its class before Python 3.11."""
    alone = re.split(r"[.:/]", entry)[-1]
    if entry.endswith("()") and alone != entry:
        raise ValueError(f"name a function without its class or file, as in {alone!r}")
    return entry


Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Name = Annotated[
    str, AfterValidator(_check_name), InSchema(lambda text: {**text, "pattern": _NAME_IN_SCHEMA})
]
Variable = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
OneOrMore = Annotated[list[_Item], BeforeValidator(_as_list), InSchema(_or_one_string)]
_Alternatives = Annotated[
    list[_Item],
    Field(min_length=1, max_length=_MAX_ALTERNATIVES),
    AfterValidator(_check_distinct),
    InSchema(lambda array: {**array, "uniqueItems": True}),
]
# Unlike OneOrMore, it keeps a single value apart from a list of one.
ValueOrList = Annotated[
    Annotated[_Item, Tag("value")] | Annotated[_Alternatives[_Item], Tag("list")],
    Discriminator(lambda given: "list" if isinstance(given, list) else "value"),
]
Words = Annotated[list[Word], BeforeValidator(_as_words), InSchema(_or_one_string)]
Command = Annotated[
    list[Word], Field(min_length=1), BeforeValidator(_as_words), InSchema(_or_one_string)
]
Size = Annotated[
    int,
    BeforeValidator(as_bytes),
    InSchema(lambda _: {"type": "string", "pattern": f"^{_SIZE_WITH_UNIT}$"}),
]
Seconds = Annotated[float, Field(gt=0, le=7 * 24 * 3600)]
Count = Annotated[int, Field(ge=0)]
Processes = Annotated[int, Field(ge=1, le=1024)]
_STAYS_INSIDE = InSchema(lambda text: {**text, "not": {"pattern": _BAD_PATH_IN_SCHEMA}})
PathPattern = Annotated[Text, AfterValidator(_check_suite_path), _STAYS_INSIDE]
Condition = Annotated[str, AfterValidator(_check_condition)]
JobPath = Annotated[Text, AfterValidator(_check_job_path), _STAYS_INSIDE]
PackageRequirement = Annotated[Text, AfterValidator(_check_requirement)]
LocalWeight = Annotated[Text, AfterValidator(_check_local_weight)]
ModuleName = Annotated[str, AfterValidator(_check_module_name)]
LinePattern = Annotated[Text, AfterValidator(_check_line_pattern)]
NumberPattern = Annotated[LinePattern, AfterValidator(_check_one_group)]
