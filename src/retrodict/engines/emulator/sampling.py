"""Draws from an emulated posterior."""

import math
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.engine import Smc
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import log_standard_normal
from retrodict.numerics.weights import effective_size, log_mean, log_mean_error, normalised, resample
from retrodict.runtime.best_point import BestPoint
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context
from retrodict.runtime.forecast import Forecast
from retrodict.surrogate.bounded_noise import softened
from retrodict.surrogate.differential_evolution import sweep

WALL = 1e-6  # In sds of the noise: so steep that hardly a draw lies beyond a bound.
SURPLUS = 4  # Particles for each effective draw that is asked for, since every stage resamples them.
MAX_STAGES, NUM_SWEEPS = 60, 12
_STEPS = np.geomspace(1, 1e-18, 120)  # Shares of the rest of the way, from which each stage takes the longest it can.
_IMPOSSIBLE = (
    "No values of the parameters were found that keep every reading within the bounds of its noise. Widen those "
    "bounds, give their width a prior, or use normal noise."
)


def sample(target: Target, context: Context) -> Draws:
    """Sampling is cheap to repeat, and is no charge on the budget of runs. Its densities may be widened."""
    context = replace(context, checkpoint=Checkpoint(), max_runs=None, forecast=Forecast(), best=BestPoint())
    if (soft := softened(target)) is target:
        return Smc().run(target, context)
    draws = Smc().run(soft, replace(context, ess=2 * context.ess))
    return _within_bounds(target, draws, SURPLUS * context.ess, context.rng("bounds")) if draws.converged else draws


def _within_bounds(target: Target, draws: Draws, count: int, rng: Generator) -> Draws:
    """Sequential Monte Carlo (Del Moral et al. 2006), from draws under softened noise to the noise as stated."""
    ends = softened(target), softened(target, WALL)

    def scores(z: Floats) -> Floats:
        predictions = target.predict(z)
        return np.column_stack([end.score(z, predictions) for end in ends])

    def log_density(z: Floats) -> Floats:
        both = target.in_batches(scores, z)
        return np.where(
            np.isfinite(both).all(1), np.nan_to_num(both, neginf=0) @ [1 - power, power], -np.inf
        ) + log_standard_normal(z)

    z, power, log_ratio, variance = draws.flat, 0.0, 0.0, 0.0
    for _ in range(MAX_STAGES):
        gains = np.diff(target.in_batches(scores, z))[:, 0] * (1 - power)
        step = next((step for step in _STEPS if effective_size(step * gains) > len(z) / 2), _STEPS[-1])
        log_ratio, variance = log_ratio + log_mean(step * gains), variance + log_mean_error(step * gains) ** 2
        z, power = z[resample(normalised(step * gains), count, rng)], power + step * (1 - power)
        current = log_density(z)
        for _ in range(NUM_SWEEPS):
            z, current = sweep(log_density, z, current, rng)
        if step == 1:
            break
    possible = np.isfinite(target.log_likelihood(z))
    if step < 1 or possible.mean() < 0.9:
        return replace(draws, faults=[_IMPOSSIBLE], log_evidence=None, log_evidence_error=None)
    z, ess = z[possible], len(np.unique(z[possible], axis=0)) / (SURPLUS - 1)
    if draws.log_evidence is None:
        return replace(draws, z=z[None], ess=ess)
    error = math.hypot(draws.log_evidence_error or 0, variance**0.5)
    return replace(draws, z=z[None], ess=ess, log_evidence=draws.log_evidence + log_ratio, log_evidence_error=error)
