"""Modes of a posterior: their Laplace approximation, when two are separate, and when one is negligible."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from retrodict.language.arrays import Floats

LEAST_SHARE = 0.005
"""A mode with less of the mass moves no reported quantile by much, so it is not named and chains need not visit it."""
NEGLIGIBLE = 8.0
"""In nats below the heaviest mode: a fifteenth of `LEAST_SHARE`. For where each candidate costs runs or solves."""
NEGLIGIBLE_DENSITY = 2 * NEGLIGIBLE
"""Where only log densities are known, since a lower mode may be the wider."""
NEGLIGIBLE_ESTIMATE = 3 * NEGLIGIBLE
"""Where the figure may be far off, as for an unfinished search or a curved ridge, and a candidate is cheap to keep."""
VALLEY_DEPTH = 1.5
"""In nats. Samplers cross a shallower valley freely."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Mode:
    """Laplace approximation: N(z, H^-1), H the Hessian of minus the log density at `z` (Tierney and Kadane 1986)."""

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


def valley_between(
    log_density: Callable[[Floats], Floats], start: Floats, end: Floats, level: Floats | float, at: ArrayLike
) -> np.ndarray:
    """Hill-valley test (Ursem 1999): for each pair of points, whether the density between them dips below `level`.

    `level` is the log density at the lower of the two, and `at` are the shares of the way that are tried.
    """
    points = start + np.reshape(at, (-1, 1, 1)) * (end - start)
    lowest = log_density(points.reshape(-1, points.shape[-1])).reshape(np.size(at), -1).min(0)
    return lowest < level - VALLEY_DEPTH


def log_standard_normal(z: Floats) -> Floats:
    """The log prior density of `z`, (..., axis)."""
    return -(np.einsum("...i,...i->...", z, z) + z.shape[-1] * np.log(2 * np.pi)) / 2
