"""A part of the proposal that follows one axis cell by cell, for mass that is spread over too many modes to list.

In each cell the other axes are integrated out by Laplace's approximation, which is exact for those that enter linearly.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import ndtr, ndtri

from retrodict.engines.optimise.objective import Objective, affordable
from retrodict.engines.optimise.optimiser import Optimiser, runs_per_step, searches_from
from retrodict.engines.optimise.survey import redrawn
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.linalg import inverse_root, matvec
from retrodict.numerics.modes import Mode, log_standard_normal
from retrodict.numerics.rows import joined, take
from retrodict.numerics.weights import log_sum_exp, normalised
from retrodict.runtime.serialisation import State

SECONDS, NUM_STEPS, TOLERANCE = 6.0, 6, 0.05  # As `affordable` reckons them; and of the climb in each cell, in nats.
_ABOUT_A_MODE = np.array([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6])  # In sds.
_EDGE = 8.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Sweep:
    """A triangular map, like `TransportMap`: the axis by its piecewise linear distribution, then the rest given it."""

    axis: int
    edges: Floats
    levels: Floats
    """The distribution function at the edges."""
    means: Floats
    roots: Floats
    """For each cell, or one for all."""

    @property
    def centre(self) -> Floats:
        return self.from_standard(np.zeros((1, self.means.shape[1] + 1)))[0]

    def to_standard(self, z: Floats) -> tuple[Floats, Floats]:
        along = z[:, self.axis]
        cell, first = self._cell(along), np.clip(ndtri(np.interp(along, self.edges, self.levels)), -_EDGE, _EDGE)
        own, where = np.unique(cell % len(self.roots), return_inverse=True)
        rest = matvec(
            np.linalg.inv(self.roots[own])[where], np.delete(z, self.axis, 1) - self.means[cell % len(self.means)]
        )
        log_density = np.log(np.diff(self.levels) / np.diff(self.edges) + 1e-300)[cell]
        log_volume = log_density + (first**2 + np.log(2 * np.pi)) / 2 - np.linalg.slogdet(self.roots[own])[1][where]
        return np.column_stack([first, rest]), log_volume

    def from_standard(self, v: Floats) -> Floats:
        along = np.interp(ndtr(v[:, 0]), self.levels, self.edges)
        cell = self._cell(along)
        rest = self.means[cell % len(self.means)] + matvec(self.roots[cell % len(self.roots)], v[:, 1:])
        return np.insert(rest, self.axis, along, axis=1)

    def _cell(self, along: Floats) -> np.ndarray:
        return np.clip(np.searchsorted(self.edges, along) - 1, 0, len(self.edges) - 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class Product:
    """Independent blocks of axes, so that the peaks along several lines are drawn in every combination."""

    blocks: Sequence[np.ndarray]
    parts: Sequence[State]
    """A `Sweep` for each block."""

    @classmethod
    def of(cls, lines: Sequence[State], sweeps: Sequence[State], mode: Mode) -> "Product | None":
        """None if two lines act together. Each block is an axis and its companions; the first takes the rest too."""
        blocks = [np.union1d(line["companions"], [line["axis"]]).astype(int) for line in lines]
        if len(taken := np.unique(np.concatenate(blocks))) < sum(map(len, blocks)):
            return None
        blocks[0], parts = np.union1d(blocks[0], np.setdiff1d(np.arange(len(mode.z)), taken)), []
        for block, sweep in zip(blocks, sweeps, strict=True):
            kept = np.isin(np.delete(np.arange(len(mode.z)), sweep["axis"]), block)
            roots = np.linalg.qr(sweep["roots"][:, kept].mT).R.mT if kept.any() else sweep["roots"][:, :0, :0]
            own = {"axis": int(np.searchsorted(block, sweep["axis"])), "means": sweep["means"][:, kept], "roots": roots}
            parts.append(sweep | own)
        return cls(blocks=blocks, parts=parts)

    @property
    def centre(self) -> Floats:
        return self.from_standard(np.zeros((1, sum(map(len, self.blocks)))))[0]

    def to_standard(self, z: Floats) -> tuple[Floats, Floats]:
        v, total = np.empty(z.shape), np.zeros(len(z))
        for block, part in zip(self.blocks, self.parts, strict=True):
            v[:, block], log_volume = Sweep(**part).to_standard(z[:, block])
            total += log_volume
        return v, total

    def from_standard(self, v: Floats) -> Floats:
        z = np.empty(v.shape)
        for block, part in zip(self.blocks, self.parts, strict=True):
            z[:, block] = Sweep(**part).from_standard(v[:, block])
        return z


def fit_sweeps(target: Target, line: State, rng: Generator, most_runs: int) -> State:
    """Their `log_mass`, and two `sweeps`. The second draws the rest from all cells at once, for rival fits in one."""
    axis, objective, z = int(line["axis"]), Objective(target, held=int(line["axis"])), line["z"]
    each = NUM_STEPS * runs_per_step(objective)
    z = z[:: 1 + len(z) // max(min(affordable(target, SECONDS / each, 500, 100_000), most_runs // each), 1)]
    # The linear fit cannot turn a phase far, or change the sign of an amplitude that must be positive.
    if len(others := redrawn(objective, z, np.intersect1d(line["companions"], objective.signal), rng, 3)):
        z = np.where((objective.log_density(others) > objective.log_density(z))[:, None], others, z)
    about = line["about"][:, :1] + _ABOUT_A_MODE[:, None] * line["about"][:, 1:]
    ends = _climbed(objective, np.vstack([z, *about]))
    for _ in range(2):
        z, log_marginal, _ = _profile(ends, axis)
        shares = normalised(np.maximum(log_marginal[1:], log_marginal[:-1]) + np.log(np.diff(z[:, axis])))
        coarse = np.flatnonzero(shares * np.minimum(np.abs(np.diff(log_marginal)), 3) ** 2 > 1e-3)
        ends = joined([ends, _climbed(objective, (z[coarse] + z[coarse + 1]) / 2)])
    z, log_marginal, roots = _profile(ends, axis)
    along, means = z[:, axis], np.delete(z, axis, 1)
    edges = np.r_[min(-_EDGE, along[0] - 1), (along[1:] + along[:-1]) / 2, max(_EDGE, along[-1] + 1)]
    log_masses = log_marginal - log_standard_normal(along[:, None]) + np.log(np.diff(ndtr(edges)) + 1e-300)
    shares = (
        0.8 * normalised(log_masses) + 0.17 * normalised(log_masses - log_marginal / 2) + 0.03 * np.diff(ndtr(edges))
    )
    levels, mean = np.r_[0, np.cumsum(shares)] / np.cumsum(shares)[-1], shares @ means / shares.sum()
    spread = (means - mean).T * shares @ (means - mean) + np.einsum("k,kij,klj->il", shares, roots, roots)
    shared = {"axis": axis, "edges": edges, "levels": levels}
    pooled = {"means": mean[None], "roots": 1.5 * np.linalg.cholesky(spread + 1e-24 * np.eye(len(mean)))[None]}
    return {"log_mass": log_sum_exp(log_masses), "sweeps": [shared | {"means": means, "roots": roots}, shared | pooled]}


def _climbed(objective: Objective, z: Floats) -> Searches:
    return Optimiser(objective, TOLERANCE, NUM_STEPS, lambda s: s["active"]).run(searches_from(z, 1.0))


def _profile(ends: Searches, axis: int) -> tuple[Floats, Floats, Floats]:
    """In order along the axis: the points, the log marginal density, and roots of the others' covariance."""
    ends = take(ends, np.unique(ends["z"][:, axis].round(12), return_index=True)[1])
    others = np.delete(np.arange(ends["z"].shape[1]), axis)
    roots = inverse_root(ends["hessian"][:, others[:, None], others]) if len(others) else ends["hessian"][:, :0, :0]
    log_marginal = ends["log_density"] + np.linalg.slogdet(roots)[1] + len(others) * np.log(2 * np.pi) / 2
    return ends["z"], np.fmax(log_marginal, np.nanmax(log_marginal) - 100), roots
