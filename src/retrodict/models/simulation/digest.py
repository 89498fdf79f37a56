"""A digest of all that a callable does: its code, defaults, and the values and functions that it refers to."""

import dis
import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
import threading
import types
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.models.simulation.sources import imported_files

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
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
_STATELESS = (type(threading.Lock()), type(threading.RLock()))
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__annotations__"}


class Digest:
    """The same in every process. Installed libraries count by name alone; the user's own code counts in full."""

    def __init__(self, function: Any) -> None:
        self.packages: set[str] = set()
        """The libraries that it refers to."""
        self.own_modules: set[str] = set()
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
        if isinstance(value, types.FunctionType) and not self._is_library(value.__globals__.get("__name__", "")):
            names = frozenset(name for code in _codes(value.__code__) for name in code.co_names)
            parts = list(self._parts_of_function(value))
        else:
            parts = list(self._parts(value, names))
        self._add(type(value).__name__, len(parts))
        return [(part, names) for part in parts]

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[Any]:
        steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
        loads = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
        read = {
            step.argval for i, step in enumerate(steps) if step.opname in loads and not _only_writes(steps[i : i + 7])
        }
        scope = {name: function.__globals__[name] for name in read if name in function.__globals__} | _cells(function)
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield {name: scope[name] for name in sorted(read) if name in scope}
        yield {name: value for name, value in vars(function).items() if name != "__signature__"}
        for name in sorted({step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME"} - {""}):
            found = None if name == "__main__" else importlib.util.find_spec(name)
            if found and found.has_location and not _is_installed(str(found.origin)):
                yield from (file.read_bytes() for file in imported_files(Path(str(found.origin)))[0])
            else:
                self.packages.add(name)

    def _parts(self, value: Any, names: frozenset[str]) -> Iterator[Any]:
        if isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars)
        elif isinstance(value, types.ModuleType):
            yield value.__name__
            if not self._is_library(value.__name__):
                yield {name: vars(value)[name] for name in sorted(names) if name in vars(value)}
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self._hash.update(value.tobytes())
            yield from (value.dtype, value.shape)
        elif type(value) in (list, tuple):
            yield from value
        elif type(value) in (set, frozenset):
            yield from sorted(value, key=repr)
        elif type(value) in (dict, types.MappingProxyType):
            yield from (part for item in value.items() for part in item)
        elif not isinstance(value, _STATELESS):
            yield from self._parts_of_object(value)

    def _parts_of_object(self, value: Any) -> Iterator[Any]:
        is_library = self._is_library(str((value if isinstance(value, type) else type(value)).__module__))
        if isinstance(value, type):
            yield value.__qualname__
            if not is_library:
                yield from (value.__bases__, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING})
        elif isinstance(value, types.FunctionType):
            yield from (value.__module__, value.__qualname__)
            if "<locals>" in value.__code__.co_qualname:  # A library's wrapper around the user's function.
                yield getattr(value, "__wrapped__", None)
                yield _cells(value)
        elif isinstance(value, types.MethodType | classmethod | staticmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif is_library and hasattr(value, "__wrapped__") and not isinstance(value, functools.partial):
            yield value.__wrapped__  # Compiled by JAX or Numba, or cached: the wrapper's own state changes with use.
        else:
            yield from _reduced(value)

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        file = getattr(sys.modules.get(module) or sys.modules.get(package), "__file__", None) or ""
        if package in (*sys.builtin_module_names, "retrodict") or (module != "__main__" and _is_installed(file)):
            self.packages.add(package)
            return True
        if file.endswith(".py") and module != "__main__" and module in sys.modules:
            self.own_modules.add(module)
        return False


def _is_installed(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _cells(function: types.FunctionType) -> dict[str, Any]:
    contents = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not yet assigned.
            contents[name] = cell.cell_contents
    return contents


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _only_writes(steps: list[dis.Instruction]) -> bool:
    """Whether a load begins `log.append(...)`, `count += 1` or `counts["runs"] += 1`, which change no output."""
    load, *after = steps
    kinds = [step.opname.replace("SMALL_INT", "CONST") for step in after]
    if kinds[:1] in (["LOAD_METHOD"], ["LOAD_ATTR"]):
        return after[0].argval == "append"
    if kinds[:3] in (["LOAD_CONST", "BINARY_OP", "STORE_DEREF"], ["LOAD_CONST", "BINARY_OP", "STORE_GLOBAL"]):
        return after[2].argval == load.argval
    return kinds[:3] == ["LOAD_CONST", "COPY", "COPY"] and kinds[4:] == ["LOAD_CONST", "BINARY_OP"]


def _reduced(value: Any) -> Iterator[Any]:
    """What the object would be rebuilt from. One that will not say matches no stored run."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        yield uuid.uuid4().hex
        return
    for part in [recipe] if isinstance(recipe, str) else recipe:
        yield tuple(part) if isinstance(part, Iterator) else part
