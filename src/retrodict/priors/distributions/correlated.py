"""Normal and lognormal noise that is correlated between readings."""

from abc import ABC, abstractmethod

import numpy as np

from retrodict.language.arrays import Array, Namespace
from retrodict.numerics.linalg import cholesky, substitute
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.limits import Wrapper


class Correlation(ABC):
    """A Cholesky factor L of the readings' correlation matrix."""

    log_diagonal: Array

    @abstractmethod
    def whiten(self, r: Array) -> Array:
        """Solve L e = r along the last axis."""

    @abstractmethod
    def colour(self, e: Array) -> Array:
        """L e."""


class Chain(Correlation):
    """Correlation that decays exponentially, where each reading depends only on the one before: linear time."""

    def __init__(self, xp: Namespace, links: Array, previous: Array, order: Array) -> None:
        self.links, self.previous, self.order = links, previous, order
        self.sds = xp.sqrt((1 - links) * (1 + links))
        self.log_diagonal = xp.log(self.sds)

    def whiten(self, r: Array) -> Array:
        return (r - self.links * r[..., self.previous]) / self.sds

    def colour(self, e: Array) -> Array:
        r = e * self.sds
        for row in self.order:
            r[..., row] += self.links[..., row] * r[..., self.previous[row]]
        return r


class Matrix(Correlation):
    """Any correlation. A matrix that is not positive definite gives NaN."""

    def __init__(self, xp: Namespace, matrix: Array) -> None:
        self.xp, self.factor = xp, cholesky(matrix, xp)
        self.log_diagonal = xp.log(xp.diagonal(self.factor, axis1=-2, axis2=-1))

    def whiten(self, r: Array) -> Array:
        return substitute(self.factor, r, self.xp)

    def colour(self, e: Array) -> Array:
        return (self.factor @ e[..., None])[..., 0]


class Correlated(Wrapper):
    """The density and residual of each reading are those given the readings before it."""

    def __init__(self, inner: Distribution, correlation: Correlation) -> None:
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

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.inner.from_normal(self.correlation.colour(rng.standard_normal(shape)))
