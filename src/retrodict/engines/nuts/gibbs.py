"""Metropolis-within-Gibbs: cheap extra draws of the parameters, for targets whose cost lies in their latent axes.

From each draw of a chain, independence proposals move the parameters and the whitened latent axes with the rest held
fixed. Every step is a draw from the posterior, since its starting point is. All advance as one batch.
"""

import numpy as np
from numpy.random import Generator

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats

_DEGREES = 8
"""Of the Student t proposal, whose tails must be heavier than the posterior's."""


def metropolis_within_gibbs(target: Target, chains: Floats, num_whitened: int, count: int, rng: Generator) -> Floats:
    """(chain, draw * count, axis): each draw of `chains`, followed by `count - 1` steps from it."""
    z = chains.reshape(-1, target.dimension)
    size = target.prior.dimension
    centre = z[:, :size].mean(axis=0)
    offsets = z[:, :size] - centre
    factor = np.linalg.cholesky(offsets.T @ offsets / len(z) + 1e-10 * np.diag(offsets.var(axis=0) + 1e-200))

    def log_weight(z: Floats) -> Floats:
        """Posterior over proposal. The whitened axes are proposed from their prior, which cancels."""
        squares = np.sum(np.linalg.solve(factor, (z[:, :size] - centre).T) ** 2, axis=0)
        log_proposal = -(_DEGREES + size) / 2 * np.log1p(squares / _DEGREES)
        return target.log_likelihood(z) - np.sum(z[:, :size] ** 2, axis=1) / 2 - log_proposal

    draws, current = np.repeat(z[:, None], count, axis=1), log_weight(z)
    for step in range(1, count):
        proposed = z.copy()
        scales = np.sqrt(_DEGREES / rng.chisquare(_DEGREES, (len(z), 1)))
        proposed[:, :size] = centre + scales * rng.standard_normal((len(z), size)) @ factor.T
        proposed[:, size : size + num_whitened] = rng.standard_normal((len(z), num_whitened))
        offered = log_weight(proposed)
        taken = offered > current - rng.standard_exponential(len(z))
        current = np.where(taken, offered, current)
        draws[:, step] = z = np.where(taken[:, None], proposed, z)
    return draws.reshape(len(chains), -1, target.dimension)
