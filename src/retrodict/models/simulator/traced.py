"""Functions written in JAX: traced for gradients, and compiled to make many runs in one call."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from retrodict.language.arrays import Array
from retrodict.models.simulator.callables import PythonFunction, by_output, jax_settings
from retrodict.models.simulator.workers.job import SLOW_SECONDS, Outcomes, Request
from retrodict.models.simulator.workers.pool import CHUNK_NUMBERS
from retrodict.runtime.compilation import Compiled
from retrodict.runtime.devices import gpu_for

WIDTH = 32
"""Runs in one call. It is fixed, since another width would be compiled anew and might round differently."""


class TracedFunction:
    """From one row of numbers to (output, condition), for one request."""

    def __init__(self, steps: Any, request: Request) -> None:
        self._steps, self.request = steps, request
        self._many: Compiled | None = None
        self._width = 1

    @classmethod
    def trace(
        cls,
        code: PythonFunction,
        function: Callable[..., Any],
        request: Request,
        importing: Callable[[], AbstractContextManager[Any]],
    ) -> "TracedFunction | None":
        """None if the function also does what JAX cannot follow. It is then run like any other."""
        with jax_settings(uses_jax=True), importing():
            # Some functions take float(t[-1]), which needs NumPy's arrays, and some t.at[0], which needs JAX's.
            as_jax: dict[str, Array] = {
                name: jnp.asarray(x) if x.dtype == float else x for name, x in request.columns.items()
            }
            for given in (request, replace(request, columns=as_jax)):

                def one(row: Array, given: Request = given) -> Array:
                    returned = code.invoke(function, dict(zip(given.names, row, strict=True)), given)
                    return jnp.stack(by_output(returned, given.outputs, given.shape[1], jnp))

                with suppress(Exception):
                    return cls(jax.make_jaxpr(one)(np.zeros(len(request.names))), request)
        return None

    def one(self, row: Array) -> Array:
        """Replayed step by step, so that its columns become arguments of whatever is compiled around it."""
        return jax.core.eval_jaxpr(self._steps.jaxpr, self._steps.consts, row)[0]

    def run(self, rows: np.ndarray) -> Outcomes:
        many = self._many = self._many or self._compile(rows[0])
        padded = rows[np.minimum(np.arange(-(-len(rows) // self._width) * self._width), len(rows) - 1)]
        start = time.perf_counter()
        values = np.concatenate([many(part)[0] for part in np.split(padded, len(padded) // self._width)])
        return Outcomes(values[: len(rows)], {}, (time.perf_counter() - start) / len(padded))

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
        self._width = int(np.clip(CHUNK_NUMBERS // np.prod(self.request.shape), 1, WIDTH))
        return Compiled(jax.vmap(self.one), np.tile(row, (self._width, 1)), gpu=gpu)
