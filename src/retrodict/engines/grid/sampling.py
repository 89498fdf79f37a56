"""Bayes' rule over the cells: each one's mass, and draws from it, by importance sampling."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrodict.engines.grid.cells import Cells, take
from retrodict.engines.grid.proposal import propose
from retrodict.engines.grid.survey import NUMBERS_AT_ONCE, Surveyor
from retrodict.language.arrays import Floats
from retrodict.numerics.weights import PARETO_K_LIMIT, least_effective_size, normalised, pareto_k, resample
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

WANTED = 2.2
"""The weighted draws' effective size, as a multiple of the one asked for."""
MOST_TRIES = 150
"""The most weighted draws, likewise."""
TOLERANCE = 0.05
"""The error in log likelihood that interpolation may make. It moves a quantile by about as many sds at most."""


class Weighted(NamedTuple):
    z: Floats
    cell: np.ndarray
    log_weight: Floats
    """The weights average to the evidence."""
    interpolated: np.ndarray

    @property
    def effective_size(self) -> float:
        """In the bulk and in the tails."""
        return least_effective_size(self.z, normalised(self.log_weight)) if np.isfinite(self.log_weight).any() else 0.0


class Sampler:
    def __init__(self, surveyor: Surveyor, cells: Cells, context: Context, settled: bool) -> None:
        self.surveyor, self.cells, self.context = surveyor, cells, context
        self.axes, self.runs, self.target = surveyor.axes, surveyor.runs, surveyor.axes.target
        # Drawing as often as a cell could deserve keeps every weight small. Far from settled, that bound is no guide.
        hoped = cells.log_high if settled else np.minimum(cells.log_high, cells.log_mass + 2)
        hoped = np.where(cells.plain, cells.log_mass, hoped)
        self.shares = normalised(hoped if np.isfinite(hoped).any() else cells.log_high)

    def run(self) -> tuple[Weighted, float | None]:
        """The draws, and the measured error of interpolation: zero if there was none, None if it is unconfirmed."""
        cells = self.cells
        trusted = cells.trusted & ~self._beside_failures()
        for name, interpolate in (("draws", trusted), ("real draws", np.zeros_like(trusted))):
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
        centre, half, step = cells.centre[known], cells.half[known], max(1, NUMBERS_AT_ONCE // len(known))
        distances = (
            np.abs((x[start : start + step, None] - centre) / half).max(-1) for start in range(0, len(x), step)
        )
        cell = known[np.concatenate([part.argmin(1) for part in distances])]
        return self._interpolate(cell, np.clip((x - cells.centre[cell]) / cells.half[cell], -1, 1))

    def _beside_failures(self) -> np.ndarray:
        """(cell,): where failures may reach past the outermost runs of a cell whose own runs all succeeded."""
        cells, beside = self.cells, np.zeros(len(self.shares), bool)
        if self.context.tally["failed_runs"]:
            centre, half = cells.centre[~cells.complete], cells.half[~cells.complete]
            for cell in np.flatnonzero(cells.trusted & (self.shares > 1e-9)):
                beside[cell] = (np.abs(centre - cells.centre[cell]) < half + 1.001 * cells.half[cell]).all(1).any()
        return beside

    def _gather(self, name: str, interpolate: np.ndarray) -> tuple[Weighted, bool]:
        """Draws, interpolated in the cells marked and from real runs in the rest; and whether the runs gave out."""
        none = Weighted(np.empty((0, self.target.dimension)), np.empty(0, int), np.empty(0), np.empty(0, bool))
        start = {"interpolate": interpolate, "draws": none._asdict(), "short_of_runs": False}
        state = self.context.iterate(name, lambda _: start, self._step)
        return Weighted(**state["draws"]), state["short_of_runs"]

    def _step(self, state: State, rng: Generator) -> State:
        earlier, wanted = Weighted(**state["draws"]), WANTED * self.context.ess
        tried, reached = len(earlier.z), earlier.effective_size
        self.context.progress("Drawing from the cells", min(reached, wanted), wanted)
        if reached < 0.9 * wanted:
            needed = 1.1 * tried * (wanted / max(reached, 1) - 1) if tried else 1.5 * wanted
        else:  # The weights have a bound, which a small sample may not show.
            needed = tried * (pareto_k(earlier.log_weight) > PARETO_K_LIMIT)
        if not (count := int(min(needed, 8 * max(tried, wanted), MOST_TRIES * self.context.ess - tried))):
            return state | {"done": True}
        cell = np.sort(resample(self.shares, count, rng))
        interpolated = state["interpolate"][cell]
        if np.count_nonzero(~interpolated) > self.context.runs_left:
            return state | {"done": True, "short_of_runs": reached < self.context.ess}
        new = self._draw(cell, interpolated, rng)
        return state | {"draws": Weighted(*map(np.concatenate, zip(earlier, new, strict=True)))._asdict()}

    def _draw(self, cell: np.ndarray, interpolated: np.ndarray, rng: Generator) -> Weighted:
        cells, size = self.cells, len(self.axes)
        points, log_proposal = propose(cells.peak[cell], cells.root[cell], size, rng)
        offsets, noise = points[:, :size], points[:, size:]
        x = cells.centre[cell] + cells.half[cell] * offsets
        z, scores = self.axes.z(x, noise), np.empty(len(cell))
        scores[~interpolated] = self.target.log_likelihood(z[~interpolated])
        scores[interpolated] = self._score(z[interpolated], cell[interpolated], offsets[interpolated])
        log_proposal += np.log(self.shares[cell]) - np.log(cells.half).sum(1)[cell]
        return Weighted(z, cell, scores + self.axes.log_prior(x, noise) - log_proposal, interpolated)

    def _score(self, z: Floats, cell: np.ndarray, offsets: Floats) -> Floats:
        step = max(1, NUMBERS_AT_ONCE // max(self.runs.width, 1))
        parts = [slice(start, start + step) for start in range(0, len(z), step)]
        return np.concatenate([[], *(self.target.score(z[p], self._interpolate(cell[p], offsets[p])) for p in parts)])

    def _interpolate(self, cell: np.ndarray, offsets: Floats) -> Floats:
        surveyor, order = self.surveyor, np.argsort(cell, kind="stable")
        distinct, starts = np.unique(cell[order], return_index=True)
        members, basis = np.split(order, starts[1:]), surveyor.stencil.basis(offsets)
        predictions = np.empty((len(cell), self.runs.width))
        for first in range(0, len(distinct), surveyor.cells_at_once):
            part = slice(first, first + surveyor.cells_at_once)
            polynomials = surveyor.stencil.fit(*surveyor.nodes(take(self.cells, distinct[part]))[:2])
            for rows, coefficients in zip(members[part], polynomials, strict=True):
                predictions[rows] = basis[rows] @ coefficients
        return predictions

    def _confirm(self, draws: Weighted, rng: Generator) -> State:
        """Run the model at some of the interpolated draws."""
        weights = (
            normalised(draws.log_weight) * draws.interpolated if np.isfinite(draws.log_weight).any() else np.zeros(1)
        )
        count = int(np.ceil((48 if self.target.predictor.is_slow else 200) * weights.sum()))
        if not count or count > self.context.runs_left:
            return {"error": None if count else 0.0}
        chosen = resample(weights, count, rng)
        z, cell = draws.z[chosen], draws.cell[chosen]
        offsets = (self.axes.x(z) - self.cells.centre[cell]) / self.cells.half[cell]
        errors = self.target.log_likelihood(z) - self._score(z, cell, offsets)
        return {"error": float(min(np.sqrt(np.mean(errors**2) * weights.sum()), 1e9))}
