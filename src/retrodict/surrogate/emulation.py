"""A target's predictions as its runs foretell them, and how far that can be trusted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.inference.parts import Widening
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.points import spread_out
from retrodict.surrogate.fence import Fence, build_fence
from retrodict.surrogate.interpolant import Interpolant, Learnt, learn, lengths, succeeded
from retrodict.surrogate.selection import rank, thin


@dataclass(frozen=True, eq=False)
class Chart:
    """Coordinates to interpolate in, in which the prior is about one unit wide."""

    of_runs: Floats
    of_z: Callable[[Floats], Floats]


@dataclass(frozen=True, eq=False)
class Emulation:
    target: Target
    runs: np.ndarray
    """Which runs it rests on, best first."""
    z: Floats
    """(run, axis): those runs, with the noise that suits the best."""
    chart: Chart
    learnt: Learnt
    fence: Fence | None

    @property
    def interpolant(self) -> Interpolant:
        return self.learnt.interpolant

    @cached_property
    def misses(self) -> Floats:
        """(run, reading): the residuals of its runs."""
        return self.target.residuals(self.z[:1], self.interpolant.outputs)

    @cached_property
    def reach(self) -> float:
        """How far the outputs lie from the best run's elsewhere in the prior, in units of the noise."""
        far = spread_out(self.interpolant.process.x, [0], 9)[1:]
        return float(np.median(lengths(self.misses[far] - self.misses[0])))

    def mean(self, z: Floats) -> Floats:
        """(draw, term), whether or not the model is expected to fail."""
        return self.interpolant(self.chart.of_z(z))

    def failures(self, z: Floats) -> np.ndarray:
        """(guess, draw)"""
        return self.fence.guesses(self.chart.of_z(z)) if self.fence else np.zeros((1, len(z)), bool)

    def predict(self, z: Floats, hopeful: bool = False) -> Floats:
        """NaN where the model may fail; if `hopeful`, only where it surely does."""
        predictions = self.mean(z)
        if self.fence:
            failures = self.failures(z)
            predictions[failures.all(0) if hopeful else failures.any(0)] = np.nan
        return predictions

    def doubt(self, z: Floats) -> Floats:
        """(draw,): the likely length of the error, in units of the noise."""
        return self.learnt.amplitude * np.sqrt(self.interpolant.process.variance(self.chart.of_z(z)))

    def stand_in(self, share: float = 1.0, hopeful: bool = False) -> Target:
        """The emulated target, with only a `share` of the readings' weight, as if their noise were wider."""
        best = self.interpolant.outputs[0]
        target = self.target.emulated(
            lambda z: self.predict(z, hopeful), max(2**20 * len(best) // self._width, 1), shows_failures=True
        )
        return replace(target, widening=Widening(share, self.z[0], best)) if share < 1 else target

    def perturbed(self, z: Floats, rng: Generator) -> Floats:
        """(draw, term): predictions with errors like those of leaving a near run out, scaled to where each lies."""
        interpolant, x = self.interpolant, self.chart.of_z(z)
        process = interpolant.process
        typical = process.misses(interpolant.deviations) * np.sqrt(np.diag(process.precision))[:, None]
        sizes = np.sqrt(process.variance(x)) * rng.choice([-1, 1], len(z))
        errors = typical[rng.integers(self.learnt.num_near, size=len(z))] * sizes[:, None]
        return interpolant.restore(process.basis(x) @ process.coefficients(interpolant.deviations) + errors)

    @cached_property
    def _width(self) -> int:
        return sum(self.interpolant.outputs.shape)


def emulate(target: Target, z: Floats, predictions: Floats, charts: Sequence[Chart]) -> Emulation | None:
    """Learn from runs at `z`, of which only the model's axes count. None if no run could have given the readings."""
    z, log_densities = rank(target, z, predictions)
    failed = ~succeeded(predictions)
    order = np.argsort(-log_densities, kind="stable")
    order = order[~failed[order]]
    if len(order) < 2:
        return None

    def residuals(outputs: Floats) -> Floats:
        return target.residuals(z[order[:1]], outputs)

    runs = order[thin(charts[0].of_runs[order], log_densities[order])]
    with np.errstate(all="ignore"):
        distances = lengths(residuals(predictions[runs]) - residuals(predictions[runs[:1]]))
        runs = runs[distances <= min(1e8 * (1 + np.median(distances)), 1e60)]
        if len(runs) < 2:
            return None
        learnt = learn([chart.of_runs[runs] for chart in charts], predictions[runs], residuals)
        learnt = replace(learnt, interpolant=_heeding(learnt.interpolant, residuals))
    x = charts[learnt.chart].of_runs
    fence = build_fence(x[runs], x[failed], learnt.num_near) if failed.any() else None
    return Emulation(target, runs, z[runs], charts[learnt.chart], learnt, fence)


def _heeding(interpolant: Interpolant, residuals: Callable[[Floats], Floats]) -> Interpolant:
    """A remote run may be missed, but not by so much that it looks like a good fit."""
    actual = lengths(residuals(interpolant.outputs))
    for _ in range(30):
        process = interpolant.process
        foretold = lengths(residuals(interpolant(process.x)))
        flattered = (foretold < actual[0] + 5) & (actual > 2 * actual[0] + 15)
        if not flattered.any():
            break
        nuggets = np.where(flattered, process.nuggets / 10, process.nuggets)
        interpolant = replace(interpolant, process=replace(process, nuggets=nuggets))
    return interpolant
