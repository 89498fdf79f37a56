"""A target's predictions as interpolated from its runs, and how far that can be trusted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.inference.parts import Widening
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.points import spread_out
from retrodict.surrogate.bounded_noise import softened
from retrodict.surrogate.feasibility import FeasibilityClassifier, fit_classifier
from retrodict.surrogate.interpolant import (
    Interpolant,
    TrainedInterpolant,
    in_noise_units,
    lengths,
    succeeded,
    train_interpolant,
)
from retrodict.surrogate.sentinels import find_sentinels, set_aside

MAX_PARAMETERS = 15
MAX_KEPT = 400  # Training costs the cube of the number of runs.
NEARLY_ALL = 0.9  # Of the readings' weight. With more, a posterior is as good as unwidened.
NEAR_BEST, FAR_FROM_BEST = 5.0, 15.0
"""In noise sds beyond the best run's misfit: what looks like a good fit, and what (beyond twice it) is clearly none."""


@dataclass(frozen=True, eq=False)
class InputTransform:
    """Coordinates to interpolate in, in which the prior is about one unit wide."""

    of_runs: Floats
    of_z: Callable[[Floats], Floats]


@dataclass(frozen=True, eq=False)
class Emulation:
    stated: Target
    runs: np.ndarray
    """Which runs it rests on, best first."""
    z: Floats
    """(run, axis): those runs, with the noise that suits the best."""
    transform: InputTransform
    trained: TrainedInterpolant
    feasibility: FeasibilityClassifier | None
    sentinels: dict[int, float]
    """The runs that are set aside as failed, and what each gave."""

    @cached_property
    def target(self) -> Target:
        """The stated one, with any bounded noise softened. Runs are ranked and placed by it."""
        return softened(self.stated)

    @property
    def interpolant(self) -> Interpolant:
        return self.trained.interpolant

    @cached_property
    def residuals(self) -> Floats:
        """(run, reading): the residuals of its runs."""
        return self.target.residuals(self.z[:1], self.interpolant.outputs)

    def changes(self, in_logs: bool) -> Floats:
        """(run, reading): from the best run, in units of the noise there."""
        interpolant, distances = replace(self.interpolant, in_logs=in_logs), lengths(self.residuals - self.residuals[0])
        return in_noise_units(interpolant, lambda outputs: self.target.residuals(self.z[:1], outputs), distances)

    @cached_property
    def output_range(self) -> float:
        """How far the outputs lie from the best run's elsewhere in the prior, in units of the noise."""
        far = spread_out(self.interpolant.process.x, [0], 9)[1:]
        return float(np.median(lengths(self.residuals[far] - self.residuals[0])))

    def mean(self, z: Floats) -> Floats:
        """(draw, term), whether or not the model is expected to fail."""
        return self.interpolant(self.transform.of_z(z))

    def failures(self, z: Floats) -> np.ndarray:
        """(classifier, draw)"""
        return self.feasibility.votes(self.transform.of_z(z)) if self.feasibility else np.zeros((1, len(z)), bool)

    def predict(self, z: Floats, optimistic: bool = False) -> Floats:
        """NaN where the model may fail; if `optimistic`, only where it surely does."""
        predictions = self.mean(z)
        if self.feasibility:
            failures = self.failures(z)
            predictions[failures.all(0) if optimistic else failures.any(0)] = np.nan
        return predictions

    def predictive_sd(self, z: Floats) -> Floats:
        """(draw,): the likely length of the error, in units of the noise."""
        return self.trained.amplitude * np.sqrt(self.interpolant.process.variance(self.transform.of_z(z)))

    def as_target(self, share: float = 1.0, optimistic: bool = False) -> Target:
        """The emulated target, with only a `share` of the readings' weight, as if their noise were wider."""
        best = self.interpolant.outputs[0]
        batch_size = max(2**20 * len(best) // sum(self.interpolant.outputs.shape), 1)
        source = self.stated if share > NEARLY_ALL else self.target
        target = source.emulated(lambda z: self.predict(z, optimistic), batch_size, shows_failures=True)
        is_bounded = source is not self.target  # Tempering cannot widen a hard bound.
        return target if share >= 1 or is_bounded else replace(target, widening=Widening(share, self.z[0], best))

    def perturbed(self, z: Floats, rng: Generator) -> Floats:
        """(draw, term): predictions with errors like those of leaving a near run out, scaled to where each lies."""
        interpolant, x = self.interpolant, self.transform.of_z(z)
        process = interpolant.process
        standardised = process.loo_residuals(interpolant.deviations) * np.sqrt(np.diag(process.precision))[:, None]
        sizes = np.sqrt(process.variance(x)) * rng.choice([-1, 1], len(z))
        errors = standardised[rng.integers(self.trained.num_near, size=len(z))] * sizes[:, None]
        return interpolant.restore(process.basis(x) @ process.coefficients(interpolant.deviations) + errors)


def emulate(
    stated: Target, z: Floats, predictions: Floats, transforms: Sequence[InputTransform], most: int = MAX_KEPT
) -> Emulation | None:
    """Learn from runs at `z`, of which only the model's axes count. None if no run could have given the readings.

    More than `most` runs are thinned.
    """
    target, sentinels = softened(stated), find_sentinels(stated, z, transforms[0].of_runs, predictions)
    predictions = set_aside(predictions, sentinels)
    z, log_densities = _with_best_noise(target, z, predictions)
    failed = ~succeeded(predictions)
    order = np.argsort(-log_densities, kind="stable")
    order = order[~failed[order]]
    if len(order) < 2:
        return None

    def residuals(outputs: Floats) -> Floats:
        return target.residuals(z[order[:1]], outputs)

    runs = order if len(order) <= most else order[_thinned(transforms[0].of_runs[order], log_densities[order])]
    with np.errstate(all="ignore"):
        distances = lengths(residuals(predictions[runs]) - residuals(predictions[runs[:1]]))
        runs = runs[distances <= min(1e8 * (1 + np.median(distances)), 1e60)]
        if len(runs) < 2:
            return None
        trained = train_interpolant([transform.of_runs[runs] for transform in transforms], predictions[runs], residuals)
        trained = replace(trained, interpolant=_without_false_optima(trained.interpolant, residuals))
    x = transforms[trained.transform].of_runs
    feasibility = fit_classifier(x[runs], x[failed], trained.num_near) if failed.any() else None
    return Emulation(stated, runs, z[runs], transforms[trained.transform], trained, feasibility, sentinels)


def _without_false_optima(interpolant: Interpolant, residuals: Callable[[Floats], Floats]) -> Interpolant:
    """A remote run may be missed, but not by so much that it looks like a good fit."""
    actual = lengths(residuals(interpolant.outputs))
    for _ in range(30):
        process = interpolant.process
        predicted = lengths(residuals(interpolant(process.x)))
        flattered = (predicted < actual[0] + NEAR_BEST) & (actual > 2 * actual[0] + FAR_FROM_BEST)
        if not flattered.any():
            break
        nuggets = np.where(flattered, process.nuggets / 10, process.nuggets)
        interpolant = replace(interpolant, process=replace(process, nuggets=nuggets))
    return interpolant


def _with_best_noise(target: Target, z: Floats, predictions: Floats) -> tuple[Floats, Floats]:
    """The runs with the noise that suits the best of them, by random search, and their log posterior densities."""
    z, others = z.copy(), np.setdiff1d(np.arange(target.dimension), target.model_axes)
    z[:, others] = 0
    rng = np.random.default_rng(0)
    for _ in range(2 if len(others) else 0):
        best = int(target.log_posterior(z, predictions).argmax())
        for step in np.geomspace(2, 0.01, 10 + 2 * min(len(others), 15)):
            trials = np.tile(z[best], (32, 1))
            trials[1:, others] += step * rng.standard_normal((31, len(others)))
            z[best] = trials[target.log_posterior(trials, predictions[best]).argmax()]
        z[:, others] = z[best, others]
    return z, target.log_posterior(z, predictions)


def _thinned(x: Floats, log_densities: Floats) -> np.ndarray:
    """Indices, in order, into runs that come best first: the best, and others spread over ever wider shells."""
    num_plausible = int((log_densities > log_densities[0] - 12 - x.shape[1]).sum())
    shells = np.geomspace(max(num_plausible, MAX_KEPT // 4), len(x), 4).astype(int)
    kept = [0]
    for size, share in zip(shells, (0.5, 0.7, 0.85, 1.0), strict=True):
        kept = spread_out(x[:size] / (x[:size].std(0) + 1e-12), kept, int(share * MAX_KEPT * 0.75))
    return np.sort(kept)
