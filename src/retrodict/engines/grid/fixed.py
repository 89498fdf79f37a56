"""A grid that is never refined, with one run in each cell: the method as bayesim published it (Kurchin et al. 2019)."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtr

from retrodict.engines.grid.axes import REACH, Axes, divide
from retrodict.engines.grid.cells import MAX_CELLS, NOTHING_FITS, record
from retrodict.engines.grid.runs import MAX_KEPT, KeptRuns
from retrodict.errors import ProblemError, listing
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.points import NUMBERS_IN_MEMORY, lattice
from retrodict.numerics.rows import in_batches
from retrodict.numerics.weights import LEVELS, log_sum_exp, normalised
from retrodict.priors.distributions.continuous import LogNormal, Symmetric
from retrodict.runtime.context import Context

DIVISIONS = {1: 200, 2: 50, 3: 20, 4: 12}
NOISE_DIVISIONS = {0: 1, 1: 60, 2: 24, 3: 12}
MAX_SHIFT, MAX_WIDTH = 0.05, 0.6  # In posterior sds: of a quantile by the added error, and of a cell.
MAX_AT_END, MAX_BETWEEN = 1e-3, 0.02  # Shares of the posterior: in the outer cells, and possibly between cells.


class FixedGrid:
    def __init__(self, axes: Axes, context: Context, divisions: Mapping[str, int]) -> None:
        self.axes, self.target, self.context = axes, axes.target, context
        tabled = {name: levels for name, levels in _tabled_levels(axes).items() if name not in divisions}
        usual = int(min(DIVISIONS[len(axes)], (context.max_runs or np.inf) ** (1 / len(axes)) + 1e-9))
        self.shape = [len(tabled[name]) if name in tabled else divisions.get(name, usual) for name in axes.names]
        self._check_size()
        self.levels, self.edges = [], []
        for name, count, low, high in zip(axes.names, self.shape, axes.low, axes.high, strict=True):
            even = np.linspace(low, high, 2 * count + 1)
            self.levels.append(tabled.get(name, even[1::2]))
            self.edges.append(_edges(tabled[name], low, high) if name in tabled else even[::2])
        self.x = lattice(self.levels)
        self.low, self.high = lattice([e[:-1] for e in self.edges]), lattice([e[1:] for e in self.edges])
        self.log_prior = np.log(np.where(axes.closed, self.high - self.low, _normal_mass(self.low, self.high))).sum(1)
        context.expect_runs(len(self.x))
        self.predictions = context.once("runs", lambda _: {"runs": KeptRuns(axes, context).make(self.x)})["runs"]

    def fit(self, model_error: str | None) -> Draws:
        changes = largest_changes(self.predictions, self.shape)
        errors = self._table_errors() if model_error == "table" else changes if model_error else None
        log_mass, noise, noise_half = self._posterior(errors)
        joint = normalised(log_mass)
        faults = self._coarseness(joint, log_mass, noise, changes)
        if errors is not None and (moved := self._moved_by_rule(joint, noise)) > MAX_SHIFT:
            faults.insert(0, f"The added model error moves the posterior by {moved:.2g} of its sds.")
        advice = " This is not yet the posterior of the stated problem: remove refine = false, or use more divisions."

        rng, count = self.context.rng("draws"), 2 * self.context.ess
        cell, node = np.divmod(rng.choice(joint.size, count, p=joint.ravel()), len(noise))
        centres = self.axes.z(self.x[cell], noise[node])
        jitter = noise_half * rng.uniform(-1, 1, (count, noise.shape[1]))
        z = self.axes.z(rng.uniform(self.low[cell], self.high[cell]), noise[node] + jitter)
        z = np.where(self.target.allowed(z)[:, None], z, centres)
        bounds = self.axes.bounds((self.low + self.high) / 2, (self.high - self.low) / 2)
        are_runs_scarce = self.target.predictor.is_slow or self.context.max_runs
        return Draws(
            z=z[None],
            ess=float(count),
            faults=[" ".join(faults) + advice] if faults else [],
            log_evidence=float(log_sum_exp(log_mass.ravel())),
            target=self.target.emulated(self._nearest) if are_runs_scarce else None,
            details={"cells": len(self.x)},
            record=record(self.axes.names, *bounds, joint.sum(1)),
        )

    def _check_size(self) -> None:
        if len(self.axes.noise) not in NOISE_DIVISIONS:
            raise ProblemError(
                f"[engine] refine = false serves up to {max(NOISE_DIVISIONS)} noise parameters, and this problem has "
                f"{len(self.axes.noise)}. Remove it, or fix some of them in [define]."
            )
        width = max(self.target.likelihood.num_terms, NOISE_DIVISIONS[len(self.axes.noise)] ** len(self.axes.noise))
        count, most = np.prod(self.shape, dtype=float), min(MAX_CELLS, MAX_KEPT // width)
        if count > most:
            raise ProblemError(f"The grid has {count:,.0f} cells, but the limit is {most:,}. Lower [engine] divisions.")
        if count > (self.context.max_runs or np.inf):
            raise ProblemError(f"The grid takes {count:,.0f} runs. Lower [engine] divisions, or raise max_runs.")

    def _table_errors(self) -> Floats:
        if not self.target.runs or not self.target.runs.uncertainty:
            raise ProblemError(
                '[engine] model_error is "table", but the model is not a table with an uncertainty column. '
                'Add that column, or use "neighbours".'
            )
        return self.target.runs.uncertainty(self.axes.z(self.x))

    def _posterior(self, errors: Floats | None) -> tuple[Floats, Floats, Floats]:
        """Log masses (cell, noise cell), and the noise cells' centres and half-widths, which close in on the mass."""
        size = len(self.axes.noise)
        if not size:
            return self._log_mass(np.empty((1, 0)), np.empty(0), errors), np.empty((1, 0)), np.empty(0)
        low, high = np.full(size, -2 * REACH), np.full(size, 2 * REACH)
        for _ in range(20):
            noise, halves = divide(low, high, np.full(size, NOISE_DIVISIONS[size]))
            half = halves[0]
            log_mass = self._log_mass(noise, half, errors)
            marginal = log_sum_exp(log_mass, axis=0)
            held = noise[marginal > marginal.max() - 12]
            width, low, high = high - low, held.min(0) - 3 * half, held.max(0) + 3 * half
            if (high - low > 0.7 * width).all():
                break
        return log_mass, noise, half

    def _log_mass(self, noise: Floats, half: Floats, errors: Floats | None) -> Floats:
        def score(cells: np.ndarray) -> Floats:
            z, predictions = self.axes.z(self.x[cells, None], noise), self.predictions[cells, None]
            if errors is None:
                return self.target.score(z, predictions)
            return widened_score(self.target, z, predictions, errors[cells, None])

        size = NUMBERS_IN_MEMORY // (len(noise) * max(self.predictions.shape[1], 8))
        log_noise_prior = (np.log(2 * half) - (noise**2 + np.log(2 * np.pi)) / 2).sum(1)
        log_mass = in_batches(score, size, np.arange(len(self.x))) + self.log_prior[:, None] + log_noise_prior
        if not np.isfinite(log_mass).any():
            raise ProblemError(NOTHING_FITS)
        return log_mass

    def _coarseness(self, joint: Floats, log_mass: Floats, noise: Floats, changes: Floats) -> list[str]:
        """Sentences on where the cells shape the answer."""
        names, probability = self.axes.names, joint.sum(1)
        sds = np.sqrt(probability @ (self.x - probability @ self.x) ** 2)
        wide = probability @ (self.high - self.low) > MAX_WIDTH * sds
        outer = (self.low == self.low.min(0)) | (self.high == self.high.max(0))
        ends_early = ~self.axes.closed | (self.low.min(0) > 0) | (self.high.max(0) < 1)
        cut = ends_early & (probability @ outer > MAX_AT_END)
        faults = [
            f"{what} {listing(name for name, fault in zip(names, which, strict=True) if fault)}."
            for what, which in (("The cells are too wide in", wide), ("The grid cuts off the posterior of", cut))
            if which.any()
        ]
        z = self.axes.z(self.x, noise[log_mass.argmax(1)])
        with np.errstate(all="ignore"):
            residuals = self.target.residuals(z, self.predictions)
            shift = np.linalg.norm(self.target.residuals(z, self.predictions + changes) - residuals, axis=1)
            misfit = np.linalg.norm(residuals, axis=1)
            could_hold = log_sum_exp(log_mass) + (misfit**2 - np.maximum(misfit - shift, 0) ** 2) / 2
        if not faults and log_sum_exp(could_hold[shift > 2]) - log_sum_exp(log_mass.ravel()) > np.log(MAX_BETWEEN):
            faults.append("The model changes so much from cell to cell that a peak or a ridge could lie between them.")
        return faults

    def _moved_by_rule(self, joint: Floats, noise: Floats) -> float:
        """The largest shift of a quantile that the model error causes, in sds."""
        log_mass, stated_noise, _ = self._posterior(None)
        stated = normalised(log_mass)
        pairs = [(x, x, 1) for x in self.x.T] + [(a, b, 0) for a, b in zip(noise.T, stated_noise.T, strict=True)]
        moves = []
        for at, stated_at, summed in pairs:
            quantiles, sd = _summary(at, joint.sum(summed))
            moves.append(np.abs(quantiles - _summary(stated_at, stated.sum(summed))[0]).max() / sd)
        return float(max(moves))

    def _nearest(self, z: Floats) -> Floats:
        index = [np.searchsorted(edges[1:-1], x) for edges, x in zip(self.edges, self.axes.x(z).T, strict=True)]
        return self.predictions[np.ravel_multi_index(index, self.shape)]


def _summary(x: Floats, probability: Floats) -> tuple[Floats, float]:
    """Quantiles and sd of one coordinate of cells, with each cell's probability spread over it."""
    levels, index = np.unique(x, return_inverse=True)
    mass, edges = np.bincount(index, probability), _edges(levels, -np.inf, np.inf)
    variance = mass @ ((levels - mass @ levels) ** 2 + np.diff(edges) ** 2 / 12)
    return np.interp(LEVELS, np.cumsum([0, *mass]), edges), float(np.sqrt(variance))


def _edges(levels: Floats, low: float, high: float) -> Floats:
    """Halfway between levels, and as far again at the ends, but not beyond a closed axis."""
    gaps = np.diff(levels) if len(levels) > 1 else np.ones(1)
    edges = np.concatenate([levels[:1] - gaps[0] / 2, (levels[1:] + levels[:-1]) / 2, levels[-1:] + gaps[-1] / 2])
    return np.clip(edges, 0, 1) if (low, high) == (0, 1) else edges


def _normal_mass(low: Floats, high: Floats) -> Floats:
    return np.where(low > 0, ndtr(-low) - ndtr(-high), ndtr(high) - ndtr(low))


def _tabled_levels(axes: Axes) -> dict[str, Floats]:
    """The `x` of a gridded table's own levels, where they lie inside a prior that depends on no other parameter."""
    target, prior = axes.target, axes.target.prior
    levels = (target.runs.levels if target.runs else None) or {}
    found = {}
    for name, closed in zip(axes.names, axes.closed, strict=True):
        if name in levels and not prior.unknowns[name].needs:
            spec, values = prior.distribution(name, {}), levels[name]
            with np.errstate(all="ignore"):
                z = spec.to_normal(values[spec.contains(values * (1 + 1e-9)) | spec.contains(values * (1 - 1e-9))])
            found[name] = np.unique(ndtr(z) if closed else np.clip(z, -4 * REACH, 4 * REACH))
    return {name: x for name, x in found.items() if len(x) > 1}


def check_noise(target: Target) -> None:
    for observation in target.likelihood.observations:
        spec = observation.spec
        if not issubclass(spec.family, Symmetric | LogNormal) or len(spec.nodes) > len(spec.family.arguments):
            raise ProblemError(
                f"[engine] model_error widens an sd, which the noise of {observation.name} does not allow. Remove it, "
                "or use normal, lognormal, student_t or laplace noise without limits or correlation."
            )


def largest_changes(predictions: Floats, shape: Sequence[int]) -> Floats:
    """(cell, term): the largest change from each cell to one that shares a face with it, leaving out failed runs."""
    grid = predictions.reshape(*shape, -1)
    largest = np.zeros_like(grid)
    for axis in range(len(shape)):
        with np.errstate(invalid="ignore"):
            steps, along = np.abs(np.diff(np.moveaxis(grid, axis, 0), axis=0)), np.moveaxis(largest, axis, 0)
        for side in (along[:-1], along[1:]):
            np.fmax(side, steps, out=side)
    return largest.reshape(predictions.shape)


def widened_score(target: Target, z: Floats, predictions: Floats, errors: Floats) -> Floats:
    """bayesim's rule: `Target.score`, with each sd increased by what `errors` do to that reading's centre."""
    likelihood, values = target.likelihood, target.prior.values(z)
    total = np.zeros(z.shape[:-1]) - target.prior.log_allowed_mass
    with np.errstate(all="ignore"):
        shifted = likelihood.noise(values, predictions + errors)
        for observation, spec in likelihood.noise(values, predictions).items():
            wider = type(spec)(np, *spec.args[:-1], spec.args[-1] + np.abs(shifted[observation].centre - spec.centre))
            total = total + wider.log_total(observation.observed)
    return np.where(target.prior.allowed(values) & (total < np.inf), total, -np.inf)
