"""Laplace approximation at a mode: N(z, H^-1), H the Hessian of minus the log density (Tierney and Kadane 1986)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from retrodict.language.arrays import Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Mode:
    """A local maximum of the posterior density of `z`."""

    z: Floats
    log_density: float
    """The log likelihood plus the standard normal log density of `z`."""
    root: Floats
    """`z + root @ e` follows the approximation when `e` is standard normal."""

    @property
    def covariance(self) -> Floats:
        return self.root @ self.root.T

    @property
    def log_mass(self) -> float:
        """This mode's part of the evidence."""
        return float(self.log_density + np.linalg.slogdet(self.root)[1] + len(self.z) * np.log(2 * np.pi) / 2)

    def is_near(self, z: Floats) -> np.ndarray:
        """Whether points could be draws from it."""
        return np.linalg.norm((z - self.z) @ np.linalg.inv(self.root).T, axis=-1) < np.sqrt(len(self.z)) + 2


def lowest_between(log_density: Callable[[Floats], Floats], start: Floats, end: Floats, at: ArrayLike) -> Floats:
    """Hill-valley test (Ursem 1999): for each pair of points, the least log density at those shares of the way."""
    points = start + np.reshape(at, (-1, 1, 1)) * (end - start)
    return log_density(points.reshape(-1, points.shape[-1])).reshape(np.size(at), -1).min(0)
