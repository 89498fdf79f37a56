"""Draws from an emulated posterior."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.importance.engine import Smc
from retrodict.engines.optimise.symmetry import Group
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
from retrodict.surrogate.search import Candidate

WALL = 1e-6  # In sds of the noise: so steep that hardly a draw lies beyond a bound.
SURPLUS = 4  # Particles for each effective draw that is asked for, since every stage resamples them.
MAX_STAGES, NUM_SWEEPS = 60, 12
_STEPS = np.geomspace(1, 1e-18, 120)  # Shares of the rest of the way, from which each stage takes the longest it can.
NUM_ATTEMPTS = 3
WEIGHTY = 0.015  # A share of the posterior that a thousand draws cannot miss by chance.
_MISSED = (
    "Sampling missed a mode that the runs have shown. Fit one mode at a time, with narrower priors or `require`, and "
    "weigh them by their evidence."
)
_IMPOSSIBLE = (
    "No values of the parameters were found that keep every reading within the bounds of its noise. Widen those "
    "bounds, give their width a prior, or use normal noise."
)


def sample(target: Target, modes: Sequence[Candidate], group: Group, context: Context) -> Draws:
    """The draws must visit the `modes` that the runs have shown, and their images under the `group`."""
    # Sampling is cheap to repeat, and is no charge on the budget of runs. Its densities may be widened.
    context = replace(context, checkpoint=Checkpoint(), max_runs=None, forecast=Forecast(), best=BestPoint())
    if len(group) > 1:  # A folded emulation has the symmetry exactly, so the search may look for it as in a model.
        target = replace(target, predictor=replace(target.predictor, is_local=False))
    soft = softened(target)
    for attempt in range(NUM_ATTEMPTS):
        own = replace(context, ess=context.ess if soft is target else 2 * context.ess).within(f"attempt {attempt}")
        draws = Smc().run(soft, own)
        if not draws.converged or not _misses(soft, modes, group, draws.some(1000)):
            break
    else:
        return replace(draws, faults=[_MISSED], log_evidence=None, log_evidence_error=None)
    if soft is target or not draws.converged:
        return draws
    return _within_bounds(target, draws, SURPLUS * context.ess, context.rng("bounds"))


def _misses(target: Target, modes: Sequence[Candidate], group: Group, z: Floats) -> bool:
    """Whether a mode to which Laplace's approximation gives some weight has hardly any of the draws `z`."""
    axes, centres = target.model_axes, np.array([mode.z for mode in modes])
    hessians = np.array([mode.hessian for mode in modes]) + np.eye(len(axes))
    log_masses = target.log_posterior(centres) - np.linalg.slogdet(hessians)[1] / 2
    if not np.isfinite(log_masses).any() or len(group) * WEIGHTY > 1:
        return False
    shares = normalised(log_masses) / len(group)
    offsets = np.array([(group.apply(z, element) - centres[:, None])[..., axes] for element in range(len(group))])
    squares = np.einsum("emdi,mij,emdj->emd", offsets, hessians, offsets)
    visits = ((squares == squares.min((0, 1))) | (squares < (len(axes) ** 0.5 + 2) ** 2)).mean(2)
    return bool(((shares > WEIGHTY) & (visits < shares / 10)).any())


def _within_bounds(target: Target, draws: Draws, count: int, rng: Generator) -> Draws:
    """Sequential Monte Carlo (Del Moral et al. 2006), from draws under softened noise to the noise as stated."""
    ends = softened(target), softened(target, WALL)

    def scores(z: Floats) -> Floats:
        predictions = target.predict(z)
        return np.column_stack([end.score(z, predictions) for end in ends])

    def log_density(z: Floats) -> Floats:
        both = target.in_batches(scores, z)
        tempered = np.nan_to_num(both, neginf=0) @ [1 - power, power]
        return np.where(np.isfinite(both).all(1), tempered, -np.inf) + log_standard_normal(z)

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
