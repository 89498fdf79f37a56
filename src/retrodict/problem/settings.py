"""Run-time checks of a problem file's tables against type hints, worded as TOML is, with a guess at each slip."""

import dataclasses
import numbers
import os
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from retrodict.errors import ProblemError, did_you_mean, listing

Settings = TypeVar("Settings")

_WORDS: dict[Any, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text in quotes"),
    type(None): (type(None), ""),
    os.PathLike: (os.PathLike, ""),
}


def check_keys(given: Any, allowed: Collection[str], place: str, required: Collection[str] = ()) -> None:
    check_type(given, Mapping[str, Any], place)
    for key in given:
        if key not in allowed:
            hint = did_you_mean(key, allowed) or f" It takes {listing(allowed, 20) or 'none'}."
            raise ProblemError(f"{place} has an unknown key, {key!r}.{hint}")
    for key in required:
        if key not in given:
            raise ProblemError(f"{place} has no {key!r}. Add it.")


def from_mapping(kind: type[Settings], given: Any, place: str) -> Settings:
    """Build a dataclass from a table of the problem file, checking keys and types against its fields."""
    fields = [field for field in dataclasses.fields(typing.cast(Any, kind)) if field.init]
    required = [f.name for f in fields if f.default is dataclasses.MISSING and f.default_factory is dataclasses.MISSING]
    check_keys(given, [field.name for field in fields], place, required)
    hints = typing.get_type_hints(kind)
    for key, value in given.items():
        check_type(value, hints[key], f"{place} {key}")
    return kind(**given)


def check_type(value: Any, hint: Any, place: str) -> None:
    if not _fits(value, hint):
        choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
        guess = did_you_mean(value, map(str, choices)) if isinstance(value, str) else ""
        raise ProblemError(f"{place} is {value!r:.80}, but it must be {_describe(hint)}.{guess}")


def as_tuple(value: Any) -> tuple[Any, ...]:
    """One item may stand for a list of one."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _fits(value: Any, hint: Any) -> bool:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, arg) for arg in args)
    if origin is typing.Literal:
        return isinstance(value, str) and value in args
    if origin in (Mapping, dict):
        return isinstance(value, Mapping) and all(_fits(k, args[0]) and _fits(v, args[1]) for k, v in value.items())
    if origin in (Sequence, list, tuple):
        return isinstance(value, list | tuple) and all(_fits(item, args[0]) for item in value)
    if origin is Callable:
        return callable(value)
    if hint in (int, float) and isinstance(value, bool):
        return False
    return hint is Any or isinstance(value, _WORDS.get(hint, (origin or hint,))[0])


def _describe(hint: Any) -> str:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(filter(None, map(_describe, args)))
    if origin is typing.Literal:
        return " or ".join(f'"{arg}"' for arg in args)
    if origin in (Mapping, dict):
        return "a table" + (f" with entries that are each {_describe(args[1])}" if args[1] is not Any else "")
    if origin in (Sequence, list, tuple):
        return "a list" + (f" with items that are each {_describe(args[0])}" if args[0] is not Any else "")
    return "a function" if origin is Callable else _WORDS.get(hint, (None, f"a {getattr(hint, '__name__', hint)}"))[1]
