"""Density estimation by a mixture of normal distributions: EM, splitting components for as long as BIC improves."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.numerics.weights import log_sum_exp

MAX_COMPONENTS = 16
_TRIAL_STEPS, _MOST_STEPS, _NUM_SPLITS, _PATIENCE = 12, 150, 4, 2


class GaussianMixture(NamedTuple):
    weights: Floats
    means: Floats
    """(component, axis)"""
    covariances: Floats

    def marginal(self, axes: np.ndarray) -> "GaussianMixture":
        return GaussianMixture(self.weights, self.means[:, axes], self.covariances[:, axes][:, :, axes])

    def log_parts(self, x: Floats) -> Floats:
        """(component, point): each one's weight times its density."""
        whiten = np.linalg.inv(np.linalg.cholesky(self.covariances))
        squares = ((whiten @ (x.T - self.means[..., None])) ** 2).sum(1)
        log_norms = np.log(np.diagonal(whiten, axis1=1, axis2=2) / np.sqrt(2 * np.pi)).sum(1)
        return (np.log(self.weights) + log_norms)[:, None] - squares / 2

    def log_density(self, x: Floats) -> Floats:
        return log_sum_exp(self.log_parts(x), 0)

    def sample(self, rng: np.random.Generator, count: int) -> Floats:
        owners = rng.choice(len(self.weights), count, p=self.weights)
        noise = rng.standard_normal((count, self.means.shape[1], 1))
        return self.means[owners] + (np.linalg.cholesky(self.covariances)[owners] @ noise)[..., 0]


def fit_mixture(draws: Floats, ess: float) -> tuple[GaussianMixture, GaussianMixture]:
    """The best mixture, and a rival with more components. Where they differ, the draws do not settle the density.

    Raises LinAlgError if the draws do not span every axis.
    """
    x, counts = np.unique(draws, axis=0, return_counts=True)
    weights, size = counts / counts.sum(), x.shape[1]
    penalty = (size + 1) * (size + 2) / 4 * np.log(ess) / ess
    best = latest = _improved(x, weights, np.ones((1, len(x))), 1)
    while len(latest[1].weights) < min(len(best[1].weights) + _PATIENCE, MAX_COMPONENTS):
        trials = []
        for shares in _splits(x, latest[1]):
            with suppress(np.linalg.LinAlgError):
                trials.append(_improved(x, weights, shares, _TRIAL_STEPS))
        if not trials:
            break
        latest = max(trials, key=lambda trial: trial[0])
        with suppress(np.linalg.LinAlgError):
            latest = _improved(x, weights, _shares(latest[1], x)[1], _MOST_STEPS)
        if latest[0] - best[0] > penalty * (len(latest[1].weights) - len(best[1].weights)):
            best = latest
    return best[1], latest[1]


def _shares(mixture: GaussianMixture, x: Floats) -> tuple[Floats, Floats]:
    parts = mixture.log_parts(x)
    total = log_sum_exp(parts, 0)
    return total, np.exp(parts - total)


def _improved(x: Floats, weights: Floats, shares: Floats, num_steps: int) -> tuple[float, GaussianMixture]:
    """From each component's share of each point to the mean log density and the mixture."""
    score = -np.inf
    for _ in range(num_steps):
        if shares.sum(1).min() < 2 * x.shape[1] + 5:  # It would collapse on to a few points.
            raise np.linalg.LinAlgError
        masses = shares * weights
        totals = masses.sum(1)
        means = masses @ x / totals[:, None]
        offsets = x.T - means[..., None]
        mixture = GaussianMixture(totals, means, (offsets * masses[:, None]) @ offsets.mT / totals[:, None, None])
        logs, shares = _shares(mixture, x)
        last, score = score, float(weights @ logs)
        if score - last < 2e-5:
            break
    return score, mixture


def _splits(x: Floats, mixture: GaussianMixture) -> Iterator[Floats]:
    """Shares with one component cut in two: across its length, or into its core and its tails."""
    shares = _shares(mixture, x)[1]
    standard = np.linalg.solve(np.linalg.cholesky(mixture.covariances), x.T - mixture.means[..., None])
    radii, size = (standard**2).sum(1), x.shape[1]
    # The least normal come first, by their skewness and kurtosis.
    skew = ((standard * (shares * radii)[:, None]).sum(-1) ** 2).sum(1) / shares.sum(1) / (2 * size + 4)
    kurtosis = (shares * (radii**2 - size * (size + 2))).sum(1) ** 2 / shares.sum(1) / (8 * size * (size + 2))
    for index in np.argsort(-(skew + kurtosis), kind="stable")[: _NUM_SPLITS // 2]:
        length = np.linalg.eigh(mixture.covariances[index])[1][:, -1]
        for side in ((x - mixture.means[index]) @ length > 0, radii[index] > 1.5 * size):
            yield np.vstack([np.delete(shares, index, 0), shares[index] * side, shares[index] * ~side])
