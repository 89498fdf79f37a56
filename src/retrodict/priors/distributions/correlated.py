"""Normal and lognormal noise that is correlated between readings, through a Cholesky factor L of the correlation.

Along the last axis, `whiten` solves L e = r and `colour` gives L e. With P the inverse of the correlation,
`precision` gives P r from e, and the diagonal of P.
"""

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.numerics.linalg import cholesky, substitute
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.limits import Wrapper


class MarkovFactor:
    """Ornstein-Uhlenbeck noise, or AR(1) at uneven steps: each reading depends on the one before, so time is linear."""

    def __init__(self, xp: Namespace, rho: Array, previous: Array, order: Array) -> None:
        self.rho, self.previous, self.order = rho, previous, order
        self.sds = xp.sqrt((1 - rho) * (1 + rho))
        self.log_diagonal = xp.log(self.sds)

    def whiten(self, r: Array) -> Array:
        return (r - self.rho * r[..., self.previous]) / self.sds

    def colour(self, e: Array) -> Array:
        r = e * self.sds
        for row in self.order:
            r[..., row] += self.rho[..., row] * r[..., self.previous[row]]
        return r

    def precision(self, e: Array) -> tuple[Array, Array]:
        after = np.argsort(self.previous)
        pull = -(self.rho / self.sds)[..., after]
        return e / self.sds + pull * e[..., after], self.sds**-2 + pull**2


class DenseFactor:
    """Any correlation. A matrix that is not positive definite gives NaN."""

    def __init__(self, xp: Namespace, matrix: Array) -> None:
        self.xp, self.factor = xp, cholesky(matrix, xp)
        self.log_diagonal = xp.log(xp.diagonal(self.factor, axis1=-2, axis2=-1))

    def whiten(self, r: Array) -> Array:
        return substitute(self.factor, r, self.xp)

    def colour(self, e: Array) -> Array:
        return (self.factor @ e[..., None])[..., 0]

    def precision(self, e: Array) -> tuple[Array, Array]:
        inverse = np.linalg.inv(self.factor)
        return (e[..., None, :] @ inverse)[..., 0, :], (inverse**2).sum(-2)


class FixedFactor(DenseFactor):
    """Of a matrix that no unknown changes, so that whitening is one product."""

    def __init__(self, matrix: Floats) -> None:
        super().__init__(np, matrix)
        self._inverse = np.linalg.inv(self.factor)

    def whiten(self, r: Array) -> Array:
        return r @ self._inverse.T


class Correlated(Wrapper):
    """The density and residual of each reading are those given the readings before it."""

    def __init__(self, inner: Distribution, correlation: MarkovFactor | DenseFactor) -> None:
        super().__init__(inner)
        self.correlation = correlation

    def rules(self) -> list[tuple[Array, str]]:
        valid = self.correlation.log_diagonal > -np.inf
        return [*super().rules(), (valid, "its correlation must be valid, and below 1 between different readings")]

    def residual(self, x: Array) -> Array:
        return self.correlation.whiten(self.inner.residual(x))

    def to_normal(self, x: Array) -> Array:
        return self.residual(x)

    def _log_density(self, x: Array) -> Array:
        alone = self.inner.residual(x)
        given_earlier = self.correlation.whiten(alone)
        return self.inner._log_density(x) + (alone**2 - given_earlier**2) / 2 - self.correlation.log_diagonal

    def log_density_given_others(self, x: Array) -> Array:
        """Of each reading given all the rest, for leave-one-out scores (Bürkner, Gabry and Vehtari 2021)."""
        alone = self.inner.residual(x)
        pull, precision = self.correlation.precision(self.correlation.whiten(alone))
        return self.inner.log_density(x) + (alone**2 - pull**2 / precision + np.log(precision)) / 2

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.inner.from_normal(self.correlation.colour(rng.standard_normal(shape)))
