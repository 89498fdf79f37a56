"""The coordinates that cells are laid out in."""

import numpy as np
from scipy.special import ndtr, ndtri

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.points import lattice

REACH = 5.0
"""How many prior sds the first cells cover on an open axis."""


class Axes:
    """One coordinate `x` for each of the model's axes.

    A uniform or loguniform prior gives a closed axis, its quantile from 0 to 1, which is linear in the value or in
    its log. Any other prior gives an open axis, `z` itself, which is linear for a normal and logarithmic for a
    lognormal.
    """

    def __init__(self, target: Target) -> None:
        self.target, prior = target, target.prior
        self.model = np.asarray(target.model_axes, int)
        self.noise = np.setdiff1d(np.arange(prior.dimension), self.model)
        self.names = [prior.labels[axis] for axis in self.model]
        flat = np.zeros(prior.dimension, bool)
        for unknown in prior.unknowns.values():
            flat[unknown.axes] = unknown.spec is not None and unknown.spec.name in ("uniform", "loguniform")
        self.closed = flat[self.model]
        self.low, self.high = np.where(self.closed, 0.0, -REACH), np.where(self.closed, 1.0, REACH)
        self.limits = np.where(self.closed, [[0.0], [1.0]], [[-np.inf], [np.inf]])

    def __len__(self) -> int:
        return len(self.model)

    def z(self, x: Floats, noise: Floats | float = 0.0) -> Floats:
        """Whole points from `x` (..., model axis) and the noise parameters' own `z` (..., noise axis)."""
        z = np.empty((*np.broadcast_shapes(x.shape[:-1], np.shape(noise)[:-1]), self.target.dimension))
        z[..., self.model] = np.where(self.closed, ndtri(np.clip(x, 1e-300, 1 - 1e-16)), x)
        z[..., self.noise] = noise
        return z

    def x(self, z: Floats) -> Floats:
        return np.where(self.closed, ndtr(z[..., self.model]), z[..., self.model])

    def first_box(self) -> tuple[Floats, Floats]:
        """Where the grid starts: the whole prior, unless the model has found its mode and is unsure far from it."""
        if not (start := self.target.start):
            return self.low, self.high
        mode, reach = start.z, REACH * np.sqrt(np.diag(start.covariance))
        return self.x(mode - reach), self.x(mode + reach)

    def log_prior(self, x: Floats, noise: Floats) -> Floats:
        """The prior density of `x` and `noise` together, before `require`."""
        squares = np.square(x) @ ~self.closed + np.square(noise).sum(-1)
        return -(squares + (self.target.dimension - self.closed.sum()) * np.log(2 * np.pi)) / 2

    def bounds(self, centre: Floats, half: Floats) -> tuple[Floats, Floats]:
        """The edges of cells (cell, model axis) in the user's units, each taken through the cell's centre."""
        steps = np.array([-1.0, 1.0])[:, None, None, None] * np.eye(len(self))[:, None] * half
        z, prior = self.z(centre + steps), self.target.prior
        reported = prior.reported(prior.values(z))
        edges = [reported.get(name, z[..., self.model[i]])[:, i] for i, name in enumerate(self.names)]
        low, high = np.stack(edges, axis=-1)
        return low, high


def divide(low: Floats, high: Floats, divisions: np.ndarray) -> tuple[Floats, Floats]:
    """The centres and half-widths of equal cells that fill a box."""
    half = (high - low) / divisions / 2
    centre = low + lattice([np.arange(1.0, 2 * count, 2) for count in divisions]) * half
    return centre, np.tile(half, (len(centre), 1))
