"""Gaussian integrals over the output weights a, which are standard normals.

`rows` is [A b], (..., row, weight + 1), and stands for the factor exp(-|A a + b|^2 / 2). One Cholesky factor of
[A b]'[A b] + I holds the integral, the most probable weights and their spread.
"""

from functools import cache
from typing import Any

import numpy as np

from retrodict.language.arrays import Array, Namespace
from retrodict.numerics.linalg import cholesky, substitute

MAX_SWEPT = 32  # On a matrix no larger, sweeps compile and run faster than calls to LAPACK.
JITTER = 1e-14  # Of the diagonal: keeps a matrix positive where rounding would swamp the prior.


def gram(rows: Array, xp: Namespace = np) -> Array:
    return xp.swapaxes(rows, -1, -2) @ rows


def regularised(products: Array) -> Array:
    """Add the prior's identity, and jitter."""
    identity = np.eye(products.shape[-1])
    return products * (1 + JITTER * identity) + identity


def factorise(products: Array, xp: Namespace = np) -> Array:
    """From `gram`. NaN for the draws that hold anything but numbers."""
    return cholesky(regularised(products), xp)


def joint_factor(matrices: list[Array], xp: Namespace = np) -> Array:
    """Of several sets of rows together."""
    return factorise(gram(xp.concatenate(matrices, axis=1), xp), xp)


def log_volume(factor: Array, xp: Namespace = np) -> Array:
    """The log Jacobian of `weights`."""
    return -xp.log(xp.diagonal(factor, axis1=-2, axis2=-1)[..., :-1]).sum(-1)


def log_mass(factor: Array, xp: Namespace = np) -> Array:
    return log_volume(factor, xp) - (factor[..., -1, -1] ** 2 - 1) / 2


def weights(factor: Array, normals: Array, xp: Namespace = np) -> Array:
    """The most probable weights for `normals` of zero, and draws for standard normal ones."""
    return substitute(factor[..., :-1, :-1], normals - factor[..., -1, :-1], xp, transposed=True)


def log_integral(rows: Array, xp: Namespace = np) -> Array:
    """The log of the factor's mean under the prior. In JAX, for one draw."""
    if xp is np:
        return log_mass(factorise(gram(rows)))
    return _with_own_gradient()(rows[0])[None]


@cache
def _with_own_gradient() -> Any:
    """The gradient in the rows is rows @ -(inverse + v v'), with v = (best weights, 1): far cheaper than JAX's own."""
    import jax
    import jax.numpy as jnp

    def forward(rows: Array) -> tuple[Array, Array]:
        size = rows.shape[-1]
        value, sensitivity = (_by_sweeps if size <= MAX_SWEPT else _by_factor)(gram(rows, jnp))
        return value, rows @ sensitivity

    function = jax.custom_vjp(lambda rows: forward(rows)[0])
    function.defvjp(forward, lambda gradient, weight: (-weight * gradient,))
    return function


def _by_factor(products: Array) -> tuple[Array, Array]:
    import jax.numpy as jnp
    from jax.lax.linalg import triangular_solve

    factor = factorise(products, jnp)
    # With a last pivot of one, the last row of the inverse factor is v.
    unit = factor.at[-1, -1].set(1.0)
    return log_mass(factor, jnp), gram(triangular_solve(unit, np.eye(len(unit)), left_side=True, lower=True), jnp)


def _by_sweeps(products: Array) -> tuple[Array, Array]:
    """Goodnight's (1979) sweep operator."""
    import jax
    import jax.numpy as jnp

    index = np.arange(len(products))

    def sweep(k: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, log_determinant = carried
        row, pivot = matrix[k], matrix[k, k]
        v = jnp.where(index == k, -1.0, row)
        rest = jnp.where((index[:, None] == k) | (index == k), 0.0, matrix)
        return rest - v[:, None] * v / pivot, log_determinant + jnp.log(pivot)

    swept, log_determinant = jax.lax.fori_loop(0, index[-1], sweep, (regularised(products), 0.0))
    last = index == index[-1]
    v = jnp.where(last, -1.0, swept[-1])
    return -(log_determinant + swept[-1, -1] - 1) / 2, v[:, None] * v - jnp.where(last[:, None] | last, 0.0, swept)
