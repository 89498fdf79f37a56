"""A `Routine` as a function of arrays, for NumPy and JAX. Its loop is written only once, as machine code."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from retrodict.compiled.code import REALS, Module
from retrodict.compiled.expressions import Writer, declared_arguments
from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Kernel, Threads, each_block
from retrodict.language.algebra import tangents
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.functions import is_text
from retrodict.language.program import Declared, Program
from retrodict.language.tree import ONE, Call, Routine, placeholders
from retrodict.priors.prior import Prior
from retrodict.problem.series import Series

_MOST_KEPT = 5000  # Rows.
_SECONDS = 1e-5  # A guess at one block, so that long work can be interrupted.


def compute(routine: Routine, args: Sequence[Array], declared: Declared, xp: Namespace) -> Array:
    if any(map(is_text, args)):
        raise TypeError("A routine takes no text.")
    inputs = tuple(declared[name].func for name in routine.inputs)  # type: ignore[attr-defined]
    if xp is np and routine.weight and all(np.ndim(arg) <= 1 for arg in args) and max(map(np.size, args)) <= _MOST_KEPT:
        return _at_known(routine, inputs, tuple(np.asarray(arg, float).tobytes() for arg in args))
    if xp is np:
        return _kernel(routine, len(args), inputs)(*args)
    import jax
    from jax.custom_derivatives import SymbolicZero

    from retrodict.language.traced_special import on_host

    function = jax.custom_jvp(partial(on_host, _kernel(routine, len(args), inputs)))

    def jvp(primals: Sequence[Array], changes: Sequence[Any]) -> tuple[Array, Array]:
        call = Call(routine, names := placeholders(len(primals)))
        moving = [index for index, change in enumerate(changes) if not isinstance(change, SymbolicZero)]
        slopes = [tangents([call], {names[index]: ONE}, or_differences=True)[0] for index in moving]
        value, *found = Program([call, *slopes], given=names)({}, primals, declared, xp)
        return value, sum((changes[i] * slope for i, slope in zip(moving, found, strict=True)), xp.zeros_like(value))

    function.defjvp(jvp, symbolic_zeros=True)
    return function(*xp.broadcast_arrays(*(xp.asarray(arg, float) for arg in args)))


@lru_cache(maxsize=4096)
def _at_known(routine: Routine, inputs: Sequence[Series], args: Sequence[bytes]) -> Floats:
    """Batch after batch asks for the same weights of a fixed rule."""
    return _kernel(routine, len(args), inputs)(*map(np.frombuffer, args))


@lru_cache(maxsize=64)
def _kernel(routine: Routine, num_args: int, inputs: Sequence[Series]) -> Callable[..., Floats]:
    module, prior = Module(), Prior({series.name: series for series in inputs}, {})
    with each_block(module) as block:
        code, names = block.code, placeholders(num_args)
        given = code.array("given", REALS) + block.number
        sources = {name: partial(given.__getitem__, code.argument("count") * i) for i, name in enumerate(names)}
        code.array("found", REALS)[block.number] = Writer(code, prior, {}, sources)(Call(routine, names))
    kernel = Kernel(module)
    fixed = kernel.arguments.given(declared_arguments(prior))

    def run(*args: Array) -> Floats:
        shape = np.broadcast_shapes(*map(np.shape, args))
        size = int(np.prod(shape))
        count = -(-size // WIDTH)
        given, found = np.full((num_args, count * WIDTH), np.nan), np.empty(count * WIDTH)
        for row, arg in zip(given, args, strict=True):
            row[:size].reshape(shape)[...] = arg
        kernel.run(fixed.given({"given": given, "found": found, "count": count}), count, 0, _SECONDS, Threads())
        return found[:size].reshape(shape)

    return run
