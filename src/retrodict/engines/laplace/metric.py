"""Fitting the sampler's normal approximation to where its chains are."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.random import Generator

from retrodict.engines.laplace.derivatives import MAX_RANK, Derivatives
from retrodict.engines.laplace.low_rank import LowRankNormal
from retrodict.language.arrays import Floats

_LEAST_INFORMATION = 0.1  # Relative to the prior's. Less is left to the trajectories.
_MOST_NUMBERS = 40_000_000  # In the rows of Hessians that are held at once.
_MOST_PLAIN = 200  # Axes that are no field's, up to which all are fitted to the draws.


def mean_curvature(
    derivatives: Derivatives, z: Floats, rng: Generator, each: Callable[..., Iterable[Floats]]
) -> LowRankNormal:
    """The Gauss-Newton Hessian averaged over the points: the likelihood-informed subspace (Cui et al. 2014).

    The informed directions turn from draw to draw, so a step that suits the mode alone would be unstable elsewhere.
    """
    rows = np.empty((0, z.shape[1]))
    for root in each(lambda point, own: derivatives.linearised(point, own)[1], z, rng.spawn(len(z))):
        if len(rows) + len(root) > max(MAX_RANK, min(2 * MAX_RANK, _MOST_NUMBERS // z.shape[1])):
            rows = LowRankNormal.of(z[0], rows, _LEAST_INFORMATION / len(z), MAX_RANK).root
        rows = np.vstack([rows, root / np.sqrt(len(z))])
    return LowRankNormal.of(z.mean(0), rows, _LEAST_INFORMATION, MAX_RANK)


def fitted(curvature: LowRankNormal, draws: Floats, plain: np.ndarray) -> tuple[LowRankNormal, float]:
    """With the geometric mean of the inverse curvature and the draws' covariance; and the draws' widest sd in it.

    The mean is as in the metric of nuts. `plain` are the axes that belong to no field.
    """
    plain = plain if len(plain) <= _MOST_PLAIN else plain[:0]
    units = 1.0 * (plain[:, None] == np.arange(draws.shape[1]))
    others = LowRankNormal.of(curvature.mean, units - units @ curvature.directions.T @ curvature.directions, 1e-6)
    directions = np.vstack([curvature.directions, others.directions])
    sds = np.concatenate([curvature.sds, np.ones(len(others.sds))])
    mean = draws.mean(0)
    white = (draws - mean) @ directions.T / sds
    # As if so many more draws had shown the curvature to be right.
    num_assumed = 2.0 * len(sds) + 1
    spreads, vectors = np.linalg.eigh((white.T @ white + num_assumed * np.eye(len(sds))) / (len(draws) + num_assumed))
    root = sds[:, None] * vectors * spreads**0.25
    axes, widths, _ = np.linalg.svd(root)
    # Across the informed directions the mean is the prior's, which is known better than the draws could tell.
    mean = mean @ directions.T @ directions
    return LowRankNormal(mean, axes.T @ directions, widths), float(spreads.max(initial=1.0) ** 0.25)
