"""Metropolis steps on the parameters and the whitened latent axes, with the costly latent axes held fixed."""

import math

import numpy as np
from numpy.random import Generator

from retrodict.engines.mcmc.proposals import Warped
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats


def parameter_step(
    target: Target, z: Floats, log_likelihood: Floats, proposal: Warped, reach: float, rng: Generator
) -> tuple[Floats, Floats, np.ndarray]:
    """From each of `z` (draw, axis): where it ends, the log likelihood there, and whether it moved."""
    assert target.latent
    size, trial = target.prior.dimension, z.copy()
    whitened = slice(size, size + target.latent.num_whitened)
    trial[:, :size], log_ratio = proposal.propose(z[:, :size], reach, rng)
    # A Crank-Nicolson step, which leaves the prior of these axes as it is.
    trial[:, whitened] = math.sqrt(1 - reach**2) * z[:, whitened] + reach * rng.standard_normal(z[:, whitened].shape)
    tried = target.log_likelihood(trial)
    log_ratio = log_ratio[:, 0] + tried - log_likelihood - np.sum(trial[:, :size] ** 2 - z[:, :size] ** 2, axis=1) / 2
    is_taken = log_ratio > -rng.standard_exponential(len(z))
    return np.where(is_taken[:, None], trial, z), np.where(is_taken, tried, log_likelihood), is_taken


def with_extra_draws(target: Target, chains: Floats, count: int, rng: Generator) -> Floats:
    """(chain, draw * count, axis): each draw of `chains`, followed by `count - 1` steps from it.

    Every step is a draw from the posterior, since its starting point is. All advance as one batch.
    """
    z = chains.reshape(-1, target.dimension)
    proposal, log_likelihood = Warped.fitted(z[:, : target.prior.dimension]), target.log_likelihood(z)
    draws = np.repeat(z[:, None], count, axis=1)
    for step in range(1, count):
        z, log_likelihood, _ = parameter_step(target, z, log_likelihood, proposal, 1.0, rng)
        draws[:, step] = z
    return draws.reshape(len(chains), -1, target.dimension)
