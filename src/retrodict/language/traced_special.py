"""`scipy.special` for JAX: JAX's own function where it has a complete one, otherwise a call out to SciPy."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array
from jax.custom_derivatives import SymbolicZero

_NATIVE = {"erf", "erfc", "erfinv", "gammaln", "digamma", "ndtr", "ndtri", "log_ndtr", "xlogy", "xlog1py", "i0", "i1"}


class TracedSpecial:
    def __getattr__(self, name: str) -> Callable[..., Array]:
        if name not in _NATIVE:
            return _from_scipy(name)
        return lambda *args: getattr(jax.scipy.special, name)(*(jnp.asarray(arg, float) for arg in args))

    def ndtri_exp(self, log_p: Array) -> Array:
        """The normal quantile of exp(log_p), for p up to about a half, and far beyond where p underflows."""
        far = log_p < -600
        depth = -2 * jnp.where(far, log_p, -600.0)
        square = depth
        for _ in range(3):  # A fixed point of the tail's asymptotic series.
            square = depth - jnp.log(2 * np.pi * square) + 2 * jnp.log1p((3 / square - 1) / square)
        return jnp.where(far, -jnp.sqrt(square), self.ndtri(jnp.exp(jnp.where(far, -1.0, log_p))))


def on_host(function: Callable[..., np.ndarray], *args: Array) -> Array:
    """An elementwise function for NumPy, at traced arrays of one shape."""

    # Floats cross as pairs of 32-bit words: XLA calls back on its own thread, where JAX would round them to 32 bits.
    def compute(words: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = function(*np.moveaxis(np.ascontiguousarray(words).view(float)[..., 0], -1, 0))
        return np.where(result.imag == 0, result.real, np.nan)[..., None].view(np.uint32)

    words = jax.lax.bitcast_convert_type(jnp.stack(args, axis=-1), jnp.uint32)
    answer = jax.ShapeDtypeStruct((*args[0].shape, 2), jnp.uint32)
    return jax.lax.bitcast_convert_type(jax.pure_callback(compute, answer, words, vmap_method="broadcast_all"), float)


@cache
def _from_scipy(name: str) -> Callable[..., Array]:
    @jax.custom_jvp
    def call(*args: Array) -> Array:
        return on_host(getattr(scipy.special, name), *args)

    def jvp(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
        # Central differences: a sampler needs only approximate gradients, since it accepts on exact values.
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        steps = [1e-6 * jnp.where(arg == 0, 1e-3, jnp.abs(arg)) for arg in args]
        shifts = [(None, 0), *((i, sign) for i in moving for sign in (1, -1))]
        # One call for the value and all its neighbours, since leaving JAX costs far more than the function.
        found = call(*(jnp.stack([x + sign * steps[j] * (i == j) for i, sign in shifts]) for j, x in enumerate(args)))
        partials = [(found[2 * k + 1] - found[2 * k + 2]) / (2 * steps[i]) for k, i in enumerate(moving)]
        partials = [jnp.where(jnp.isfinite(partial), partial, 0.0) for partial in partials]
        return found[0], sum(tangents[i] * partial for i, partial in zip(moving, partials, strict=True))

    call.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: call(*jnp.broadcast_arrays(*(jnp.asarray(arg, float) for arg in args)))
