"""A Gaussian process with a linear trend, whose one kernel serves every output (Rasmussen and Williams 2006)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize

from retrodict.language.arrays import Floats

JITTER = 1e-12
TREND_SD = 1e5
"""All but flat, yet it keeps the trend defined when the runs are too few to settle it."""
CLOSE_ENOUGH = 3e-4
"""Residuals below this earn no credit. Else a direction that is fitted exactly would outweigh all the others."""
SHAPE = 2.0
"""Of the rational quadratic kernel, which is as smooth as the Gaussian one but forgives more than one scale."""


def squared_distances(a: Floats, b: Floats) -> Floats:
    squares = a @ (-2 * b.T)
    squares += (a * a).sum(1)[:, None]
    squares += (b * b).sum(1)
    return np.maximum(squares, 0, out=squares)


def _kernel(squares: Floats) -> Floats:
    return (1 + squares / (2 * SHAPE)) ** -SHAPE


@dataclass(frozen=True, eq=False)
class GaussianProcess:
    """Variances are in units of the process's own, which differs from output to output."""

    x: Floats
    """(run, coordinate)"""
    centre: Floats
    metric: Floats
    """(coordinate, direction): from offsets to lengths over which the outputs bend."""
    nuggets: Floats
    """(run,): the variance by which the process may miss each run."""

    def scaled(self, x: Floats) -> Floats:
        return (x - self.centre) @ self.metric

    def basis(self, x: Floats) -> Floats:
        """(point, run + trend): the functions of which a prediction is a weighted sum."""
        kernel = _kernel(squared_distances(self.scaled(x), self.scaled(self.x)))
        return np.concatenate([kernel, self._trend(x)], axis=1)

    def coefficients(self, y: Floats) -> Floats:
        """(run + trend, output): the weights of `basis` that reproduce `y`, (run, output)."""
        whiten, q, r = self._factors
        white = whiten @ y
        along = q.T @ white
        return np.concatenate([whiten.T @ (white - q @ along), solve_triangular(r, along)])

    def variance(self, x: Floats) -> Floats:
        known, unsettled = self._projections(x)
        return np.maximum(1 - (known**2).sum(1) + (unsettled**2).sum(1), JITTER / len(self.x))

    def covariance(self, x: Floats) -> Floats:
        known, unsettled = self._projections(x)
        scaled = self.scaled(x)
        return _kernel(squared_distances(scaled, scaled)) - known @ known.T + unsettled @ unsettled.T

    @cached_property
    def precision(self) -> Floats:
        """(run, run). Leaving runs out needs nothing else (Dubrule 1983)."""
        whiten, q, r = self._factors
        projected = whiten - q @ (q.T @ whiten)
        trend_prior = solve_triangular(r, q.T @ whiten) / TREND_SD
        return projected.T @ projected + trend_prior.T @ trend_prior

    def loo_residuals(self, y: Floats) -> Floats:
        """Leave-one-out residuals (run, output): each run, less its prediction from all the others."""
        return self.coefficients(y)[: len(y)] / np.diag(self.precision)[:, None]

    def of_runs(self, runs: np.ndarray) -> "GaussianProcess":
        return replace(self, x=self.x[runs], nuggets=self.nuggets[runs])

    @property
    def log_determinant(self) -> float:
        whiten, _, r = self._factors
        return 2 * float(np.log(np.abs(np.diag(r))).sum() - np.log(np.diag(whiten)).sum())

    def _trend(self, x: Floats) -> Floats:
        return np.column_stack([np.ones(len(x)), x - self.centre])

    @cached_property
    def _factors(self) -> tuple[Floats, Floats, Floats]:
        """The inverse Cholesky factor of the runs' covariance, and the QR factors of the whitened trend."""
        scaled, trend = self.scaled(self.x), self._trend(self.x)
        rounding = JITTER + 1e-14 * (scaled**2).sum(1)
        covariance = _kernel(squared_distances(scaled, scaled)) + np.diag(self.nuggets + rounding)
        lower = cholesky(covariance, lower=True, check_finite=False)
        whiten = solve_triangular(lower, np.eye(len(lower)), lower=True, check_finite=False)
        q, r = np.linalg.qr(np.concatenate([whiten @ trend, np.eye(trend.shape[1]) / TREND_SD]))
        return whiten, q[: len(lower)], r

    def _projections(self, x: Floats) -> tuple[Floats, Floats]:
        whiten, q, r = self._factors
        basis = self.basis(x)
        known = basis[:, : len(self.x)] @ whiten.T
        return known, solve_triangular(r, basis[:, len(self.x) :].T, trans="T", check_finite=False).T - known @ q


def fit_process(
    x: Floats,
    y: Floats,
    centre: Floats,
    directions: Floats,
    remoteness: Floats,
    scales: Sequence[float] = (-1.5, 0, 1.5),
) -> GaussianProcess:
    """Restricted maximum likelihood, for a length scale along each of `directions` (coordinate, direction) and nuggets.

    `y` is in units of the noise. `remoteness` (run,) says how little each run matters, so that the process is free
    to miss distant runs where following them would cost accuracy near the others. The search starts from the
    best of `scales`, which are log inverse lengths.
    """
    offsets, count = (x - centre) @ directions, directions.shape[1]
    # The likelihood needs only the runs' inner products.
    y = np.transpose(np.linalg.qr(np.concatenate([y.T, CLOSE_ENOUGH * np.eye(len(y))]), mode="r"))
    freedom = max(len(x) - x.shape[1] - 1, 1)
    log_remoteness = np.log(np.maximum(remoteness, 1e-12))
    # Log inverse lengths, then the log sd of a common nugget, and the log factor and power of the remote ones.
    prior_mean = np.concatenate([np.full(count, -1.2), [-12.0, -6.0, 1.5]])
    prior_sd = np.concatenate([np.full(count, 1.0), [8.0, 8.0, 1.0]]) * 2
    bounds = [(-7.0, 5.0)] * count + [(-16.0, 0.0), (-16.0, 2.0), (1.0, 3.0)]

    def build(hyper: Floats) -> tuple[GaussianProcess, Floats]:
        remote = np.exp(2 * (hyper[-2] + hyper[-1] * log_remoteness))
        return GaussianProcess(x, centre, directions * np.exp(hyper[:count]), np.exp(2 * hyper[-3]) + remote), remote

    def loss(hyper: Floats) -> tuple[float, Floats]:
        process, remote = build(hyper)
        weights = process.precision @ y
        energy = float((weights * y).sum())
        by_covariance = (process.precision - freedom / energy * weights @ weights.T) / 2
        scaled = offsets * np.exp(hyper[:count])
        by_distance = by_covariance * (1 + squared_distances(scaled, scaled) / (2 * SHAPE)) ** (-SHAPE - 1)
        by_length = 2 * ((scaled * (by_distance @ scaled)).sum(0) - by_distance.sum(1) @ scaled**2)
        each = 2 * np.diag(by_covariance)
        by_nugget = [each.sum() * np.exp(2 * hyper[-3]), each @ remote, each @ (remote * log_remoteness)]
        offset = (hyper - prior_mean) / prior_sd
        value = process.log_determinant + freedom * np.log(energy) + offset @ offset
        return value / 2, np.concatenate([by_length, by_nugget]) + offset / prior_sd

    factors = (-3, 3) if remoteness.any() else (0,)
    starts = [prior_mean + np.concatenate([np.full(count, a), [0, b, 0]]) for a in scales for b in factors]
    start = min(starts, key=lambda hyper: loss(hyper)[0])
    found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 30, "ftol": 1e-3})
    return build(found.x)[0]


def most_informative(process: GaussianProcess, x: Floats, count: int, num_fixed: int = 0) -> list[int]:
    """Active learning after Cohn (1996): which `count` of the points `x` leave the least variance over them all.

    The first `num_fixed` points are chosen in any case.
    """
    covariance = process.covariance(x)
    chosen: list[int] = []
    floor = JITTER + float(process.nuggets.min())
    for turn in range(min(count, len(x))):
        variances = np.maximum(np.diag(covariance), 0) + floor
        limits = np.sqrt(np.outer(variances, variances))
        covariance = np.clip(covariance, -limits, limits)  # Rounding errors would otherwise grow at each turn.
        gains = (covariance**2).sum(0) / variances
        gains[chosen] = -1
        best = turn if turn < num_fixed else int(gains.argmax())
        chosen.append(best)
        covariance = covariance - np.outer(covariance[best], covariance[best] / variances[best])
    return chosen
