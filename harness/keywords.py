"""pytest's -k expressions, to reject a bad one early and to select scripts by the same rule."""

import re

from harness.errors import ConfigError

_TOKEN = re.compile(r"[()]|[^\s()]+")
_WORD = re.compile(r"[\w:+.\[\]\\/-]+")


def keyword_matches(expression: str, name: str) -> bool:
    tokens = _TOKEN.findall(expression)[::-1]

    def take(wanted: str) -> bool:
        return tokens[-1:] == [wanted] and bool(tokens.pop())

    def either() -> bool:
        value = both()
        while take("or"):
            value |= both()
        return value

    def both() -> bool:
        value = single()
        while take("and"):
            value &= single()
        return value

    def single() -> bool:
        if take("not"):
            return not single()
        if take("("):
            value = either()
            if take(")"):
                return value
        elif tokens and tokens[-1] not in ("and", "or") and _WORD.fullmatch(tokens[-1]):
            return tokens.pop().lower() in name.lower()
        raise _invalid(expression)

    value = either() if tokens else True
    if tokens:
        raise _invalid(expression)
    return value


def _invalid(expression: str) -> ConfigError:
    return ConfigError(
        f"-k {expression!r} is not an expression. Join words with and, or, not and parentheses, "
        "or give one test's id with --test."
    )
