"""A digest of all that a callable does: its code, defaults, and the values and functions that it refers to."""

import functools
import hashlib
import os
import site
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.models.simulation.sources import JAX_PACKAGES

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    site.getusersitepackages(),
)
_SIMPLE = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    type(...),
    np.generic,
    np.dtype,
    os.PathLike,
)
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__annotations__"}


class Digest:
    """The same in every process. Installed libraries count by name alone; the user's own code counts in full."""

    def __init__(self, function: Any) -> None:
        self.packages: set[str] = set()
        """The libraries that it refers to."""
        self._hash = hashlib.sha256(str(sys.version_info[:2]).encode())
        self._seen: dict[Any, tuple[int, Any]] = {}
        pending: list[tuple[Any, frozenset[str]]] = [(function, frozenset())]
        while pending:
            pending += self._visit(*pending.pop())
        self.text = self._hash.hexdigest()

    def _add(self, *words: Any) -> None:
        self._hash.update(repr(words).encode(errors="backslashreplace"))

    def _visit(self, value: Any, names: frozenset[str]) -> list[tuple[Any, frozenset[str]]]:
        """`names` are those that the referring code uses, and so the attributes of a module that matter."""
        if isinstance(value, _SIMPLE):
            self._add(value)
            return []
        if not isinstance(value, tuple | frozenset):
            key = (id(value), names if isinstance(value, types.ModuleType) else None)
            if key in self._seen:
                self._add("again", self._seen[key][0])
                return []
            self._seen[key] = (len(self._seen), value)  # Held, so that no other object takes its id.
        self._add(type(value).__name__)
        if isinstance(value, types.FunctionType) and not self._is_library(value):
            names = frozenset(_names(value.__code__))
            used = {name: value.__globals__[name] for name in sorted(names) if name in value.__globals__}
            self.packages |= names & JAX_PACKAGES  # Imported inside the function.
            return [(part, names) for part in (value.__code__, *_bound(value), vars(value), used)]
        parts = list(self._parts(value, names))
        self._add(len(parts))
        return [(part, names) for part in parts]

    def _parts(self, value: Any, names: frozenset[str]) -> Iterator[Any]:
        if isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars)
        elif isinstance(value, types.ModuleType):
            yield value.__name__
            if not self._is_library(value):
                yield {name: vars(value)[name] for name in sorted(names) if name in vars(value)}
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject and type(value) is np.ndarray:
            self._hash.update(value.tobytes())
            yield from (value.dtype, value.shape)
        elif type(value) in (list, tuple):
            yield from value
        elif type(value) in (set, frozenset):
            yield from sorted(value, key=repr)
        elif type(value) in (dict, types.MappingProxyType):
            yield from (part for item in value.items() for part in item)
        else:
            yield from self._parts_of_object(value)

    def _parts_of_object(self, value: Any) -> Iterator[Any]:
        is_library = self._is_library(value if isinstance(value, type | types.FunctionType) else type(value))
        if isinstance(value, type):
            yield value.__qualname__
            if not is_library:
                yield from (value.__bases__, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING})
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property | functools.cached_property):
            yield getattr(value, "fget", None) or value.func  # type: ignore[union-attr]
        elif (
            callable(value)
            and (wrapped := getattr(value, "__wrapped__", None)) is not None
            and not isinstance(value, types.FunctionType)
        ):
            yield wrapped  # Compiled by JAX or Numba, or cached: the wrapper's own state changes as it is used.
        elif isinstance(value, types.FunctionType):
            yield from (
                value.__module__,
                value.__qualname__,
                *(_bound(value) if "<locals>" in value.__code__.co_qualname else ()),
            )
        elif isinstance(value, classmethod):
            yield value.__func__
        else:
            yield from _reduced(value)

    def _is_library(self, value: Any) -> bool:
        if isinstance(value, types.FunctionType):
            name = value.__globals__.get("__name__", "")
        else:
            name = value.__name__ if isinstance(value, types.ModuleType) else str(getattr(value, "__module__", ""))
        package = name.partition(".")[0]
        file = getattr(sys.modules.get(name) or sys.modules.get(package), "__file__", None) or ""
        installed = name != "__main__" and (file.startswith(_LIBRARY_FOLDERS) or "site-packages" in Path(file).parts)
        if found := installed or package in (*sys.builtin_module_names, "retrodict"):
            self.packages.add(package)
        return found


def _bound(function: types.FunctionType) -> tuple[Any, ...]:
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:
            cells.append(None)
    return function.__defaults__, function.__kwdefaults__, tuple(cells)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _names(code: types.CodeType) -> set[str]:
    return {name for inner in _codes(code) for name in inner.co_names}


def _reduced(value: Any) -> Iterator[Any]:
    """What the object would be rebuilt from. One that will not say matches no stored run."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        yield uuid.uuid4().hex
        return
    for part in [recipe] if isinstance(recipe, str) else recipe:
        yield tuple(part) if isinstance(part, Iterator) else part
