"""Importance weights: their effective size, the weight of their tail, and resampling."""

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Array, Floats, Namespace

PARETO_K_LIMIT = 0.7  # Above this, averages cannot be trusted (Vehtari et al. 2024).
LEVELS = np.array([0.05, 0.5, 0.95])  # The quantiles on which convergence is judged.


def log_sum_exp(x: Array, axis: int = -1, xp: Namespace = np) -> Array:
    top = xp.max(x, axis, keepdims=True, initial=-np.inf)
    top = xp.where(xp.isfinite(top), top, 0.0)
    with np.errstate(divide="ignore"):
        return xp.log(xp.exp(x - top).sum(axis)) + top.squeeze(axis)


def normalised(log_weights: Floats) -> Floats:
    """Weights that sum to one. At least one must be above zero."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_size(log_weights: Floats) -> float:
    """Kish's effective size; zero if no draw has any weight."""
    return float(1 / (normalised(log_weights) ** 2).sum()) if np.isfinite(log_weights).any() else 0.0


def power_for(log_weights: Floats, wanted: float, most: float = 1.0, log_base: Floats | float = 0.0) -> float:
    """The highest power, up to `most`, at which base times weights to that power has an effective size of `wanted`."""
    if effective_size(log_base + most * log_weights) >= wanted:
        return most
    low, high = np.log(most) - 80, np.log(most)
    for _ in range(12):
        middle = (low + high) / 2
        enough = effective_size(log_base + np.exp(middle) * log_weights) >= wanted
        low, high = (middle, high) if enough else (low, middle)
    return float(np.exp(low))


def least_effective_size(points: Floats, weights: Floats) -> float:
    """The least of Kish's size and the sizes for the 5%, 50% and 95% quantiles of each column of `points`.

    A tail that few heavy draws stand for is less well known than Kish's size says. The weights sum to one.
    """
    squares = weights**2
    total = squares.sum()
    least = 1 / total
    for column in points.T:
        order = np.argsort(column)
        below = np.cumsum(squares[order])[np.searchsorted(np.cumsum(weights[order]), LEVELS)]
        variances = below * (1 - LEVELS) ** 2 + (total - below) * LEVELS**2
        least = min(least, (LEVELS * (1 - LEVELS) / variances).min())
    return float(least)


def resampled_size(points: Floats, chosen: np.ndarray) -> float:
    """The least effective size of `points[chosen]`, in which a draw that was chosen twice still counts once."""
    return least_effective_size(points, np.bincount(chosen, minlength=len(points)) / len(chosen))


def log_mean(log_weights: Floats) -> float:
    """The importance sampling estimate of the log evidence."""
    return float(log_sum_exp(log_weights) - np.log(len(log_weights)))


def log_mean_error(log_weights: Floats) -> float:
    return float(np.sqrt(max(1 / effective_size(log_weights) - 1 / len(log_weights), 0.0)))


def resample(weights: Floats, count: int, rng: Generator) -> np.ndarray:
    """Indices of `count` equally weighted draws, by systematic resampling, in random order."""
    edges = np.cumsum(weights)
    return rng.permutation(np.searchsorted(edges, (np.arange(count) + rng.random()) / count * edges[-1], "right"))


def pareto_k(log_weights: Floats) -> float:
    """The shape of the largest weights' tail."""
    return pareto_smooth(log_weights)[1]


def pareto_smooth(log_weights: Floats) -> tuple[Floats, float]:
    """Pareto smoothing: the log weights with their tail replaced by a fitted distribution's quantiles, and its k."""
    finite = int(np.isfinite(log_weights).sum())
    size = int(np.ceil(min(finite / 5, 3 * finite**0.5)))
    if size < 5:
        return log_weights, np.inf
    order = np.argpartition(log_weights, -size - 1)[-size - 1 :]
    order = order[np.argsort(log_weights[order])]
    top = log_weights[order[-1]]
    cut = np.exp(log_weights[order[0]] - top)
    excess = np.exp(log_weights[order[1:]] - top) - cut
    if excess[-1] < 1e-6:  # Equal but for rounding: there is no tail.
        return log_weights, 0.0
    k, scale = _fit_pareto(np.maximum(excess, 1e-100))
    log_above = np.log1p(-(np.arange(size) + 0.5) / size)
    smoothed = log_weights.copy()
    with np.errstate(over="ignore"):
        smoothed[order[1:]] = top + np.minimum(np.log(cut + scale * np.expm1(-k * log_above) / k), 0.0)
    return smoothed, k


def _fit_pareto(x: Floats) -> tuple[float, float]:
    """Shape and scale from sorted excesses (Zhang and Stephens 2009), the shape drawn a little towards 0.5."""
    count = len(x)
    size = 30 + int(count**0.5)
    rates = 1 / x[-1] + (1 - np.sqrt(size / (np.arange(size) + 0.5))) / (3 * x[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-rates[:, None] * x).mean(1)
    with np.errstate(invalid="ignore"):
        log_profile = np.nan_to_num(count * (np.log(-rates / shapes) - shapes - 1), nan=-np.inf)
    rate = normalised(log_profile) @ rates
    k = np.log1p(-rate * x).mean()
    return float((count * k + 5) / (count + 10)), float(-k / rate)
