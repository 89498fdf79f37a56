"""Functions written in JAX: traced for gradients, and compiled to make many runs in one call."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.language.arrays import Array
from retrodict.models.simulator.callables import PythonFunction, by_output
from retrodict.models.simulator.workers.job import SLOW_SECONDS, RunResults, RunSpec
from retrodict.models.simulator.workers.pool import CHUNK_NUMBERS
from retrodict.runtime.compilation import Compiled
from retrodict.runtime.devices import gpu_for

WIDTH = 32
"""Runs in one call. It is fixed, since another width would be compiled anew and might round differently."""


class TracedFunction:
    """From one row of numbers to (output, condition), for one spec."""

    def __init__(self, jaxpr: Any, spec: RunSpec) -> None:
        self._jaxpr, self.spec = jaxpr, spec
        self._many: Compiled | None = None
        self._width = 1

    def one(self, row: Array) -> Array:
        """Replayed from its jaxpr, so that its columns become arguments of whatever is compiled around it."""
        return jax.core.eval_jaxpr(self._jaxpr.jaxpr, self._jaxpr.consts, row)[0]

    def run(self, rows: np.ndarray) -> RunResults:
        many = self._many = self._many or self._compile(rows[0])
        padded = rows[np.minimum(np.arange(-(-len(rows) // self._width) * self._width), len(rows) - 1)]
        start = time.perf_counter()
        values = np.concatenate([many(part)[0] for part in np.split(padded, len(padded) // self._width)])
        return RunResults(values[: len(rows)], {}, (time.perf_counter() - start) / len(padded))

    def _compile(self, row: np.ndarray) -> Compiled:
        """Padding would waste too much of a slow function, so that is run a row at a time."""
        gpu = gpu_for(is_large=True)
        single = Compiled(lambda rows: self.one(rows[0])[None], row[None], gpu=gpu)
        for _ in range(2):  # The first call may be slowed by start-up.
            start = time.perf_counter()
            single(row[None])[0].block_until_ready()
            if (seconds := time.perf_counter() - start) < SLOW_SECONDS or seconds > 1:
                break
        if seconds >= SLOW_SECONDS:
            return single
        self._width = int(np.clip(CHUNK_NUMBERS // np.prod(self.spec.shape), 1, WIDTH))
        return Compiled(jax.vmap(self.one), np.tile(row, (self._width, 1)), gpu=gpu)


def trace_function(code: PythonFunction, function: Callable[..., Any], spec: RunSpec) -> TracedFunction | None:
    """None if the function also does what JAX cannot follow. It is then run like any other."""

    def one(given: RunSpec, row: Array) -> Array:
        returned = code.invoke(function, spec.named(row, jnp), given)
        return jnp.stack(by_output(returned, spec.outputs, spec.shape[1], jnp))

    # Some functions take float(t[-1]), which needs NumPy's arrays, and some t.at[0], which needs JAX's.
    as_jax: dict[str, Array] = {name: jnp.asarray(x) if x.dtype == float else x for name, x in spec.columns.items()}
    for given in (spec, replace(spec, columns=as_jax)):
        with suppress(Exception):
            return TracedFunction(jax.make_jaxpr(partial(one, given))(np.zeros(len(spec.names))), spec)
    return None
