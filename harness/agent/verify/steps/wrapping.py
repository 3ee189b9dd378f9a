"""What the hooks on TensorFlow and Keras have in common. It imports neither."""

from __future__ import annotations

import functools
from typing import Any, Callable

from .record import Record


def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` in a method's place. AutoGraph is to call it as it is."""
    functools.update_wrapper(wrapper, getattr(owner, name))
    vars(wrapper)["autograph_info__"] = None
    setattr(owner, name, wrapper)


def before(record: Record, owner: Any, name: str, note: Callable[..., None]) -> None:
    """Call `note` with a method's arguments, before the method."""
    plain = getattr(owner, name)

    def call(*arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        with record.guard():
            note(*arguments, **keywords)
        return plain(*arguments, **keywords)

    replace(owner, name, call)


def is_dynamic_embedding(variable: object) -> bool:
    """Say whether it is one of TFRA's, which hold only the rows that this rank has looked up."""
    modules = (kind.__module__ for kind in type(variable).__mro__)
    return any(module.startswith("tensorflow_recommenders_addons.") for module in modules)
