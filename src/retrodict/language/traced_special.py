"""`scipy.special` for JAX: JAX's own function where it has a complete one, otherwise a call out to SciPy."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

from retrodict.language.arrays import Array

_NATIVE = {"erf", "erfc", "erfinv", "gammaln", "digamma", "ndtr", "ndtri", "log_ndtr", "xlogy", "xlog1py", "i0", "i1"}


class TracedSpecial:
    def __getattr__(self, name: str) -> Callable[..., Array]:
        if name not in _NATIVE:
            return _on_host(name)
        return lambda *args: getattr(jax.scipy.special, name)(*(jnp.asarray(arg, float) for arg in args))

    def ndtri_exp(self, log_p: Array) -> Array:
        """The normal quantile of exp(log_p), for p up to about a half, and far beyond where p underflows."""
        far = log_p < -600
        depth = -2 * jnp.where(far, log_p, -600.0)
        square = depth
        for _ in range(3):  # A fixed point of the tail's asymptotic series.
            square = depth - jnp.log(2 * np.pi * square) + 2 * jnp.log1p((3 / square - 1) / square)
        return jnp.where(far, -jnp.sqrt(square), self.ndtri(jnp.exp(jnp.where(far, -1.0, log_p))))


@cache
def _on_host(name: str) -> Callable[..., Array]:
    def compute(*args: Array) -> Array:
        with np.errstate(all="ignore"):
            result = getattr(scipy.special, name)(*map(np.asarray, args))
        return np.asarray(np.where(result.imag == 0, result.real, np.nan), float)

    @jax.custom_jvp
    def call(*args: Array) -> Array:
        return jax.pure_callback(
            compute, jax.ShapeDtypeStruct(args[0].shape, float), *args, vmap_method="broadcast_all"
        )

    def slope(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        # Central differences: a sampler needs only approximate slopes, since it accepts on exact values.
        total = jnp.zeros_like(args[0])
        for i, tangent in enumerate(tangents):
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero):
                step = 1e-6 * jnp.where(args[i] == 0, 1e-3, jnp.abs(args[i]))
                above, below = (call(*args[:i], args[i] + sign * step, *args[i + 1 :]) for sign in (1, -1))
                total += tangent * jnp.nan_to_num((above - below) / (2 * step), posinf=0.0, neginf=0.0)
        return call(*args), total

    call.defjvp(slope, symbolic_zeros=True)
    return lambda *args: call(*jnp.broadcast_arrays(*(jnp.asarray(arg, float) for arg in args)))
