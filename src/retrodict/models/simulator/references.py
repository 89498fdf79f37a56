"""What a callable refers to: the user's own functions and modules, and installed packages."""

import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


class References:
    """Found by following names. What that misses, such as a changed value, shows when stored runs are repeated."""

    def __init__(self, function: Any) -> None:
        self.packages: set[str] = set()
        self.own_modules: set[str] = set()
        self.own_functions: list[types.FunctionType] = []
        seen, pending = dict[int, Any](), [function]
        while pending:
            value = pending.pop()
            if id(value) not in seen and not isinstance(value, int | float | str):
                seen[id(value)] = value  # Held, so that no other object takes its id.
                pending += self._parts(value)

    def sources(self) -> list[str]:
        """The text of the user's functions, where Python has it."""
        texts = set()
        for function in self.own_functions:
            with suppress(OSError):
                texts.add(inspect.getsource(function.__code__))
        return sorted(texts)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple | dict):
            yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, types.ModuleType):
            yield from vars(value).values() if self._is_own(value.__name__) else ()
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
        elif self._is_own(str((value if isinstance(value, type) else type(value)).__module__)):
            yield from (type(value), *getattr(value, "__bases__", ()), *getattr(value, "__dict__", {}).values())
        else:  # A library's wrapper around the user's function.
            yield from (inspect.getattr_static(value, name, None) for name in ("__wrapped__", "pyfunc"))

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Not yet assigned.
                yield cell.cell_contents
        if self._is_own(function.__globals__.get("__name__", "")):
            self.own_functions.append(function)
            names = list(_names_in(function.__code__))
            yield from (function.__defaults__, function.__kwdefaults__, *map(function.__globals__.get, names))
            # An import inside the function leaves only a name.
            self.packages |= {name.partition(".")[0] for name in names if name not in function.__globals__}

    def _is_own(self, module: str) -> bool:
        package = module.partition(".")[0]
        file = getattr(sys.modules.get(module) or sys.modules.get(package), "__file__", None) or ""
        if package in (*sys.builtin_module_names, "retrodict") or (module != "__main__" and _is_installed(file)):
            self.packages.add(package)
            return False
        if file.endswith(".py") and module != "__main__" and module in sys.modules:
            self.own_modules.add(module)
        return True


def _is_installed(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
