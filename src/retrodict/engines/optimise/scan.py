"""A scan of one axis across its prior, as finely as the model itself varies along it.

Like a periodogram or a bank of templates, it cannot step over a peak, since what sets its spacing is how fast the
predictions change, not whether the readings point anywhere.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy.special import ndtr, ndtri

from retrodict.engines.optimise.objective import Objective
from retrodict.engines.optimise.projection import SKETCH, Projected, Projection, is_bent
from retrodict.language.arrays import Floats

NUM_STRATA = 12
_EDGE = 4.3  # In prior sds. A hundred-thousandth of the prior lies beyond.
_NARROWEST = 1e-7  # A step in the model is never resolved, but is placed to within this.
_GRADING = 3.5  # No interval is left so many times wider than its neighbour.
_EXPLAINED = 10.0
"""A fit leaves little to explain if elsewhere along an axis the squared residuals are so many times its own."""
_SLIGHT, _NEGLIGIBLE = 1 / 200, 1 / 2000
"""Beside such a fit, cells of this share of its own hold too little prior to doubt it for, or to be worth splitting."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan:
    """Its points are in order along the axis."""

    axis: int
    z: Floats
    """With the companions at their linear fit."""
    squares: Floats
    raw_squares: Floats
    strides: Floats
    """How far the residuals move from each point to the further of its neighbours."""
    num_cells: float
    """How many different things the model does along the axis: about 2 if it only rises, and more for each wave."""
    widest_unresolved: float
    """In prior probability."""
    base_squares: float
    base_cell: float
    """The prior probability of the interval that holds the point from which the scan was made."""

    @cached_property
    def masses(self) -> Floats:
        """The prior probability that each point stands for."""
        along = self.z[:, self.axis]
        return np.diff(ndtr(np.r_[-np.inf, (along[1:] + along[:-1]) / 2, np.inf]))

    def typical(self, squares: Floats) -> float:
        """The median over the prior, of the points that did not fail."""
        order = np.argsort(squares, kind="stable")
        reached = np.cumsum((self.masses * np.isfinite(squares))[order])
        return float(squares[order][np.searchsorted(reached, reached[-1] / 2)])

    @cached_property
    def is_explained(self) -> bool:
        return self.typical(self.raw_squares) > _EXPLAINED * self.base_squares + 100

    @property
    def is_sufficient(self) -> bool:
        return self.widest_unresolved <= self.is_explained * _SLIGHT * self.base_cell

    def peaks(self) -> np.ndarray:
        """The local minima of `squares`, best first."""
        padded = np.r_[np.inf, self.squares, np.inf]
        found = np.flatnonzero((self.squares < padded[:-2]) & (self.squares <= padded[2:]))
        return found[np.argsort(self.squares[found], kind="stable")]


def rough_axes(objective: Objective, base: Floats, axes: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    """Those along which the model bends within a twelfth of the prior, from `count` triples of points on each.

    Every other triple lies through a draw of the prior, since at the base a faint amplitude may hide the waves.
    """
    z = np.tile(base, (len(axes), count, 1))
    z[:, 1::2, objective.signal] = rng.standard_normal(z[:, 1::2, objective.signal].shape)
    strata, shares = rng.permutation(NUM_STRATA)[np.arange(count) // 2, None], rng.uniform(0.4, 0.6, count)
    places = _places((strata + np.column_stack([0 * shares, shares, 0 * shares + 1])) / NUM_STRATA, 2.8)
    triples = z[:, :, None].repeat(3, 2)
    triples[np.arange(len(axes)), :, :, axes] = places
    found = Projection(objective, axes[:0])(triples.reshape(-1, len(base)))
    sketches, is_run = found.sketches.reshape(-1, 3, 2, SKETCH), np.isfinite(found.squares).reshape(-1, 3)
    bent = is_bent(
        objective, (sketches[:, 0], sketches[:, 1], sketches[:, 2]), np.tile(shares, len(axes))
    ) & is_run.all(1)
    return axes[bent.reshape(len(axes), count).any(1)]


def interactions(objective: Objective, base: Floats, axes: np.ndarray, among: np.ndarray, rng: Generator) -> np.ndarray:
    """(axis, one of `among`): whether their effects fail to add, as those of a peak's place and its height do."""
    size, trials = len(base), 3
    moves = np.eye(size)[among] * (rng.standard_normal((trials, 1, size)) - base)
    first = np.concatenate([np.zeros((trials, 1, size)), moves[:, np.searchsorted(among, axes)]], axis=1)
    z = base + first[:, :, None] + np.concatenate([np.zeros((trials, 1, size)), moves], axis=1)[:, None]
    r = Projection(objective, axes[:0])(z.reshape(-1, size)).sketches[:, 0].reshape(*z.shape[:3], -1)
    own, other = (np.linalg.norm(each - r[:, :1, :1], axis=-1) for each in (r[:, 1:, :1], r[:, :1, 1:]))
    mixed = np.linalg.norm(r[:, 1:, 1:] - r[:, 1:, :1] - r[:, :1, 1:] + r[:, :1, :1], axis=-1)
    is_mixed = mixed > np.maximum(0.3 * np.minimum(own, other), 1e-3 * np.maximum(own, other))
    return (is_mixed.sum(0) > trials / 2) & (axes[:, None] != among)


def scan(projection: Projection, base: Floats, axis: int, most: int, rng: Generator) -> Scan:
    """By bisection, widest intervals first, at up to `most` points. They are jittered, so that no wave aliases."""
    places = _places(
        np.r_[0, (np.arange(1, NUM_STRATA) + rng.uniform(-0.2, 0.2, NUM_STRATA - 1)) / NUM_STRATA, 1], _EDGE
    )
    along = np.unique(np.append(places, base[axis]))

    def at(places: Floats) -> Floats:
        return np.where(np.arange(len(base)) == axis, places[:, None], base)

    largest = Projection(projection.objective, projection.axes[:0])(at(along)).largest
    projection = replace(projection, bound=float(np.clip(3 * np.sort(largest)[len(along) // 4], 10, 1e100)))
    points, open_ = projection(at(along)), np.ones(len(along) - 1, bool)
    reach = float(np.median(np.linalg.norm(np.diff(points.sketches[:, 1], axis=0), axis=1)))
    while True:
        found = _summary(axis, points, open_, base)
        widths = np.diff(ndtr(along))
        is_near = np.minimum(points.largest[1:], points.largest[:-1]) <= projection.bound
        wanted = np.flatnonzero(
            (open_ | (is_near & _is_out_of_step(np.diff(along))))
            & (widths > found.is_explained * _NEGLIGIBLE * found.base_cell)
        )
        if not len(split := np.sort(wanted[np.argsort(-widths[wanted], kind="stable")[: max(most - len(along), 0)]])):
            return found
        shares = rng.uniform(0.4, 0.6, len(split))
        middles = along[split] + shares * (along[split + 1] - along[split])
        new = projection(at(middles))
        sketches = points.sketches[split], new.sketches, points.sketches[split + 1]
        least = np.minimum(np.minimum(points.squares[split], points.squares[split + 1]), new.squares)
        is_passed = _has_slight_steps(sketches, reach, least - min(points.squares.min(), 1e300))
        # Far beyond the readings a solver's noise and failures never end, and hide nothing.
        is_passed |= np.min([points.largest[split], new.largest, points.largest[split + 1]], axis=0) > projection.bound
        open_[split] = (
            is_bent(projection.objective, sketches, shares) & (middles - along[split] > _NARROWEST) & ~is_passed
        )
        order = np.insert(np.arange(len(along)), split + 1, len(along) + np.arange(len(split)))
        along, open_ = np.append(along, middles)[order], np.insert(open_, split + 1, open_[split])
        points = Projected(*(np.concatenate(pair)[order] for pair in zip(points, new, strict=True)))


def _is_out_of_step(widths: Floats) -> np.ndarray:
    """With few readings, three unrelated points can lie in line by chance. Such an interval stands out by its width."""
    padded = np.r_[np.inf, widths, np.inf]
    return (widths > _GRADING * np.minimum(padded[:-2], padded[2:])) & (widths > _GRADING * _NARROWEST)


def _has_slight_steps(sketches: tuple[Floats, Floats, Floats], reach: float, excess: Floats) -> np.ndarray:
    """Steps, as of a box or a sawtooth, always bend. They need no placing where they could not mend an `excess` misfit.

    They show as one half that holds all the change, or as halves that each hold less than the whole. Waves do neither.
    """
    first, middle, last = (each[:, 1] for each in sketches)
    whole, *halves = np.linalg.norm([last - first, middle - first, last - middle], axis=-1)
    path = np.sum(halves, axis=0)
    are_steps = (np.min(halves, axis=0) < 0.15 * path) | (np.max(halves, axis=0) < 0.85 * whole)
    return are_steps & (path < 0.7 * reach) & (excess > (1.2 * path + 5) ** 2)


def _summary(axis: int, points: Projected, open_: np.ndarray, base: Floats) -> Scan:
    widths, own = np.diff(ndtr(points.z[:, axis])), np.searchsorted(points.z[:, axis], base[axis])
    sketch = points.sketches[np.isfinite(points.squares)]
    path = np.linalg.norm(np.diff(sketch, axis=0), axis=-1).sum(0)
    reach = np.linalg.norm(sketch - sketch[:1], axis=-1).max(0, initial=0) + np.array([1e-3, 1])
    chords = np.pad(np.linalg.norm(np.diff(points.sketches[:, 1], axis=0), axis=-1), 1)
    return Scan(
        axis=axis,
        z=points.z,
        squares=points.squares,
        raw_squares=points.raw_squares,
        strides=np.maximum(chords[1:], chords[:-1]),
        num_cells=float((2 * path / reach).min()),
        widest_unresolved=float(widths[open_].max(initial=0)),
        base_squares=float(points.raw_squares[own]),
        base_cell=float(widths[max(own - 1, 0) : own + 1].sum()),
    )


def _places(probabilities: Floats, edge: float) -> Floats:
    return np.clip(ndtri(probabilities), -edge, edge)
