"""Bayes' rule over the cells: each one's mass, and draws from it, by importance sampling."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit, logit

from retrodict.engines.grid.cells import Cells
from retrodict.engines.grid.evaluation import CellEvaluator
from retrodict.language.arrays import Floats
from retrodict.numerics.points import NUMBERS_IN_MEMORY
from retrodict.numerics.rows import in_batches, joined, members, take
from retrodict.numerics.weights import PARETO_K_LIMIT, least_effective_size, normalised, pareto_k, resample
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

WANTED = 2.2
"""The weighted draws' effective size, as a multiple of the one asked for."""
MOST_TRIES = 150
"""The most weighted draws, likewise."""
TOLERANCE = 0.05
"""The error in log likelihood that interpolation may make. It moves a quantile by about as many sds at most."""
NUM_CHECKS, NUM_CHECKS_IF_SLOW = 200, 48  # Runs that measure that error.
SCALES = np.array([0.6, 1.3, 8.0])
"""Of logistic distributions, in sds. The first is close to a normal; the others cover heavy tails and mistakes."""
CHANCES = np.array([0.77, 0.2, 0.03])


class WeightedDraws(NamedTuple):
    z: Floats
    cell: np.ndarray
    log_weight: Floats
    """The weights average to the evidence."""
    interpolated: np.ndarray

    @property
    def effective_size(self) -> float:
        """In the bulk and in the tails."""
        return least_effective_size(self.z, normalised(self.log_weight)) if np.isfinite(self.log_weight).any() else 0.0


class CellSampler:
    def __init__(self, evaluator: CellEvaluator, cells: Cells, context: Context, settled: bool) -> None:
        self.evaluator, self.cells, self.context = evaluator, cells, context
        self.axes, self.runs, self.target = evaluator.axes, evaluator.runs, evaluator.axes.target
        # Drawing as often as a cell could deserve keeps every weight small. Far from settled, that bound is no guide.
        optimistic = cells.log_high if settled else np.minimum(cells.log_high, cells.log_mass + 2)
        optimistic = np.where(cells.is_linear, cells.log_mass, optimistic)
        self.shares = normalised(optimistic if np.isfinite(optimistic).any() else cells.log_high)

    def run(self) -> tuple[WeightedDraws, float | None]:
        """The draws, and the measured error of interpolation: zero if there was none, None if it is unconfirmed."""
        cells = self.cells
        interpolable = cells.interpolable & ~self._beside_failures()
        for name, interpolate in (("draws", interpolable), ("real draws", np.zeros_like(interpolable))):
            draws, short_of_runs = self._gather(name, interpolate)
            if short_of_runs:
                break
            error = self.context.once(f"{name} confirmed", partial(self._confirm, draws))["error"]
            if error is None or error < TOLERANCE:
                return draws, error
        succeeded = cells.complete if self.shares[cells.complete].any() else self.shares > 0
        self.shares = self.shares * succeeded / self.shares[succeeded].sum()
        return self._gather("guessed draws", succeeded)[0], None

    def predict(self, z: Floats) -> Floats:
        """(draw, term) by interpolation alone, from the cell that holds each point, or the nearest with runs."""
        x, cells = self.axes.x(z), self.cells
        known = np.flatnonzero(np.isfinite(cells.log_mass))
        centre, half, size = cells.centre[known], cells.half[known], NUMBERS_IN_MEMORY // len(known)
        cell = known[in_batches(lambda x: np.abs((x[:, None] - centre) / half).max(-1).argmin(1), size, x)]
        return self._interpolate(cell, np.clip((x - cells.centre[cell]) / cells.half[cell], -1, 1))

    def _beside_failures(self) -> np.ndarray:
        """(cell,): where failures may reach past the outermost runs of a cell whose own runs all succeeded."""
        cells, beside = self.cells, np.zeros(len(self.shares), bool)
        if self.context.tally["failed_runs"]:
            centre, half = cells.centre[~cells.complete], cells.half[~cells.complete]
            for cell in np.flatnonzero(cells.interpolable & (self.shares > 1e-9)):
                beside[cell] = (np.abs(centre - cells.centre[cell]) < half + 1.001 * cells.half[cell]).all(1).any()
        return beside

    def _gather(self, name: str, interpolate: np.ndarray) -> tuple[WeightedDraws, bool]:
        """Draws, interpolated in the cells marked and from real runs in the rest; and whether the runs gave out."""
        none = WeightedDraws(np.empty((0, self.target.dimension)), np.empty(0, int), np.empty(0), np.empty(0, bool))
        start = {"interpolate": interpolate, "draws": none._asdict(), "short_of_runs": False}
        state = self.context.iterate(name, lambda _: start, self._step)
        return WeightedDraws(**state["draws"]), state["short_of_runs"]

    def _step(self, state: State, rng: Generator) -> State:
        earlier, wanted = WeightedDraws(**state["draws"]), WANTED * self.context.ess
        tried, reached = len(earlier.z), earlier.effective_size
        self.context.progress("Drawing from the cells", min(reached, wanted), wanted)
        if reached < 0.9 * wanted:
            needed = 1.1 * tried * (wanted / max(reached, 1) - 1) if tried else 1.5 * wanted
        else:  # The weights have a bound, which a small sample may not show.
            needed = tried if pareto_k(earlier.log_weight) > PARETO_K_LIMIT else 0
        count = int(min(needed, 8 * max(tried, wanted), MOST_TRIES * self.context.ess - tried))
        if not count:
            return state | {"done": True}
        cell = np.sort(resample(self.shares, count, rng))
        interpolated = state["interpolate"][cell]
        num_runs = int((~interpolated).sum())
        self.context.expect_runs(num_runs, "about" if tried else "at least")
        if num_runs > self.context.runs_left:
            return state | {"done": True, "short_of_runs": reached < self.context.ess}
        return state | {"draws": joined([earlier, self._draw(cell, interpolated, rng)])._asdict()}

    def _draw(self, cell: np.ndarray, interpolated: np.ndarray, rng: Generator) -> WeightedDraws:
        cells, size = self.cells, len(self.axes)
        points, log_proposal = _propose(cells.peak[cell], cells.root[cell], size, rng)
        offsets, noise = points[:, :size], points[:, size:]
        x = cells.centre[cell] + cells.half[cell] * offsets
        z, scores = self.axes.z(x, noise), np.empty(len(cell))
        scores[~interpolated] = self.target.log_likelihood(z[~interpolated])
        scores[interpolated] = self._score(z[interpolated], cell[interpolated], offsets[interpolated])
        log_proposal += np.log(self.shares[cell]) - np.log(cells.half).sum(1)[cell]
        return WeightedDraws(z, cell, scores + self.axes.log_prior(x, noise) - log_proposal, interpolated)

    def _score(self, z: Floats, cell: np.ndarray, offsets: Floats) -> Floats:
        size = NUMBERS_IN_MEMORY // max(self.runs.width, 1)
        return in_batches(lambda z, *at: self.target.score(z, self._interpolate(*at)), size, z, cell, offsets)

    def _interpolate(self, cell: np.ndarray, offsets: Floats) -> Floats:
        evaluator, rows_in = self.evaluator, members(cell)
        distinct, basis = list(rows_in), evaluator.stencil.basis(offsets)
        predictions = np.empty((len(cell), self.runs.width))
        for first in range(0, len(distinct), evaluator.cells_at_once):
            some = distinct[first : first + evaluator.cells_at_once]
            polynomials = evaluator.stencil.fit(*evaluator.nodes(take(self.cells, some))[:2])
            for own, coefficients in zip(some, polynomials, strict=True):
                predictions[rows_in[own]] = basis[rows_in[own]] @ coefficients
        return predictions

    def _confirm(self, draws: WeightedDraws, rng: Generator) -> State:
        """Run the model at some of the interpolated draws."""
        has_mass = np.isfinite(draws.log_weight).any()
        weights = normalised(draws.log_weight) * draws.interpolated if has_mass else np.zeros(1)
        count = int(np.ceil((NUM_CHECKS_IF_SLOW if self.target.predictor.is_slow else NUM_CHECKS) * weights.sum()))
        if not count or count > self.context.runs_left:
            return {"error": None if count else 0.0}
        chosen = resample(weights, count, rng)
        z, cell = draws.z[chosen], draws.cell[chosen]
        offsets = (self.axes.x(z) - self.cells.centre[cell]) / self.cells.half[cell]
        errors = self.target.log_likelihood(z) - self._score(z, cell, offsets)
        return {"error": float(min(np.sqrt(np.mean(errors**2) * weights.sum()), 1e9))}


def _propose(peak: Floats, root: Floats, size: int, rng: Generator) -> tuple[Floats, Floats]:
    """GHK sampler (Geweke, Hajivassiliou and Keane): each coordinate given those before it, cut to the cell.

    One point for each row of `peak` and `root`, and the log of its density. The first `size` axes lie in [-1, 1].
    """
    count, full = peak.shape
    chosen = rng.choice(len(SCALES), count, p=CHANCES), np.arange(count)
    points, densities = peak.copy(), np.repeat(CHANCES[:, None], count, axis=1)
    for axis in range(full):
        diagonal = root[:, axis, axis]
        middle = peak[:, axis] - np.vecdot(root[:, axis, :axis], (points - peak)[:, :axis]) / diagonal
        scales = SCALES[:, None] / diagonal
        below, within = np.zeros_like(scales), np.ones_like(scales)
        if axis < size:
            # Beyond ten scales only the exponential tail is inside, and it is the same wherever it starts.
            middle = np.clip(middle, -1 - 10 * scales[0], 1 + 10 * scales[0])
            below = expit((-1 - middle) / scales)
            within = expit((1 - middle) / scales) - below
        drawn = middle + scales[chosen] * logit(below[chosen] + within[chosen] * rng.random(count))
        points[:, axis] = np.clip(drawn, -1, 1) if axis < size else drawn
        tail = np.exp(-np.abs(points[:, axis] - middle) / scales)
        densities *= tail / (np.square(1 + tail) * SCALES[:, None] * within)
    return points, np.log(densities.sum(0)) + np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
