"""One run of a Python function: calling it, and checking what it returns."""

import faulthandler
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import listing
from retrodict.language.arrays import Array, Namespace
from retrodict.language.complex_numbers import IMAGINARY
from retrodict.models.simulator.files import SourceFile
from retrodict.models.simulator.references import References
from retrodict.models.simulator.workers.job import Call, Code, RunFailure, RunSpec
from retrodict.runtime.devices import gpu_for, jax_on


def jax_settings(uses_jax: bool) -> AbstractContextManager[Any]:
    """How much work a function hides cannot be seen, so one written in JAX counts as large."""
    return jax_on(gpu_for(is_large=True)) if uses_jax else nullcontext()


@dataclass(frozen=True)
class PythonFunction(Code):
    function: Callable[..., Any] | SourceFile
    positional: tuple[str, ...]
    """The arguments that cannot be passed by name."""
    uses_jax: bool

    def in_process(self) -> Call | None:
        return None if isinstance(self.function, SourceFile) else partial(self._call, self.function)

    def pickled(self) -> bytes:
        """The user's own modules travel with the function, as it is now, since a worker may not have them."""
        if isinstance(self.function, SourceFile):
            return super().pickled()
        import cloudpickle

        own = References(self.function).own_modules - cloudpickle.list_registry_pickle_by_value()
        with suppress(Exception), ExitStack() as stack:
            for module in map(sys.modules.get, own):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return cloudpickle.dumps(self)
        # They hold something that cannot travel, such as a loaded library, so the worker must import them.
        return cloudpickle.dumps(self)

    def scope(self) -> AbstractContextManager[Any]:
        return jax_settings(self.uses_jax)

    def start(self, scratch: Path) -> Call:
        faulthandler.enable(all_threads=False)  # A crash then says where it happened.
        source = self.function
        if not isinstance(source, SourceFile):
            return partial(self._call, source)
        root = source.root
        if not source.snapshot.matches(root):  # Another machine, or the files were edited during the fit.
            root = scratch
            source.snapshot.write(root)
            (root / source.folder).mkdir(parents=True, exist_ok=True)
        os.chdir(root / source.folder)
        sys.path.insert(0, str((root / source.file).parent))
        with self.scope():
            return partial(self._call, source.load(root))

    def _call(self, function: Callable[..., Any], numbers: dict[str, float], spec: RunSpec, out: np.ndarray) -> None:
        returned = self.invoke(function, numbers, spec)
        is_floats = type(returned) is np.ndarray and returned.dtype == float
        if is_floats and (1, *returned.shape) == out.shape:  # The usual case, which needs no checks.
            out[0] = returned
        else:
            out[:] = by_output(returned, spec.outputs, out.shape[1])

    def invoke(self, function: Callable[..., Any], numbers: dict[str, Any], spec: RunSpec) -> Any:
        # Copies, so that a function which changes its inputs harms no later run.
        given = {**numbers, **spec.constants, **{name: column.copy() for name, column in spec.columns.items()}}
        first = [given.pop(name) for name in self.positional]
        return function(*first, **given)


def by_output(returned: Any, outputs: Sequence[str], size: int, xp: Namespace = np) -> list[Array]:
    """A real array (condition,) for each output. The imaginary parts that are wanted come last."""
    names = [name for name in outputs if not name.endswith(IMAGINARY)]
    found = dict(zip(names, _columns(returned, names, size, xp), strict=True))
    real = [
        x.real if name + IMAGINARY in outputs else xp.where(x.imag == 0, x.real, np.nan) for name, x in found.items()
    ]
    return [*real, *(found[name.removesuffix(IMAGINARY)].imag for name in outputs[len(names) :])]


def _columns(returned: Any, outputs: Sequence[str], size: int, xp: Namespace) -> list[Array]:
    if returned is None:
        raise RunFailure("it returned None. It must return an array, or a mapping from the names of outputs to arrays")
    if hasattr(returned, "keys") and not (
        len(outputs) == 1 and getattr(returned, "ndim", 0) == 1 and outputs[0] not in returned
    ):
        if absent := [name for name in outputs if name not in returned]:
            raise RunFailure(
                f"it returned {listing(map(repr, returned.keys()))} but no {absent[0]!r}. "
                "Make `outputs` in [model] list the names that it returns"
            )
        return [_column(returned[name], name, size, xp, may_be_single=True) for name in outputs]
    if len(outputs) == 1:
        return [_column(returned, outputs[0], size, xp, may_be_single=False)]
    shape = getattr(returned, "shape", None)
    if shape == (size, size) == (len(outputs), size):
        raise RunFailure(
            f"it returned a {size} by {size} array, in which outputs cannot be told from conditions. Return a mapping"
        )
    if shape == (size, len(outputs)):
        returned = returned.T
    elif not (shape or isinstance(returned, list | tuple)) or len(returned) != len(outputs):
        raise RunFailure(
            f"it returned {f'an array of shape {shape}' if shape else f'a {type(returned).__name__}'} for "
            f"{len(outputs)} outputs at {size:,} conditions. Return a mapping with the keys {listing(outputs)}"
        )
    return [_column(part, name, size, xp, may_be_single=False) for name, part in zip(outputs, returned, strict=True)]


def _column(returned: Any, name: str, size: int, xp: Namespace, *, may_be_single: bool) -> Array:
    array = xp.asarray(np.ma.filled(returned, np.nan) if hasattr(returned, "filled") else returned)
    if array.dtype.kind not in "cfiubO":
        raise RunFailure(f"it returned {returned!r:.60} for {name}, not numbers")
    if not (array.size == size and array.squeeze().ndim <= 1) and not (may_be_single and array.ndim == 0):
        remedy = (
            "Return one number for each entry of the columns that it is given"
            if size > 1
            else "If the output depends on a column of the data, add that column to its arguments"
        )
        raise RunFailure(
            f"it returned an array of shape {array.shape} for {name}, where ({size},) was expected. {remedy}"
        )
    return xp.broadcast_to(array.astype(complex if array.dtype.kind == "c" else float).ravel(), (size,))
