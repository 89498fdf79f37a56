"""The Gaussian process against the equations of universal kriging, solved directly."""

import numpy as np
import pytest

from retrodict.surrogate.gaussian_process import SHAPE, GaussianProcess, fit_process, most_informative

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(-1, 1, (15, 2)), RNG.uniform(-1, 1, (6, 2))
Y = np.column_stack([np.sin(3 * X[:, 0]) + X[:, 1], np.exp(X[:, 0] * X[:, 1])])
METRIC, NUGGET = np.diag([1.5, 0.7]), 1e-4


def process_of(x):
    return GaussianProcess(x, np.zeros(2), METRIC, np.full(len(x), NUGGET))


def kernel(a, b):
    return (1 + (((a[:, None] - b) @ METRIC) ** 2).sum(-1) / (2 * SHAPE)) ** -SHAPE


def kriging(x, y, new):
    """The mean and covariance at `new`, with Lagrange multipliers for the linear trend."""
    trend, new_trend = (np.column_stack([np.ones(len(a)), a]) for a in (x, new))
    system = np.block([[kernel(x, x) + NUGGET * np.eye(len(x)), trend], [trend.T, np.zeros((3, 3))]])
    right = np.vstack([kernel(x, new), new_trend.T])
    weights = np.linalg.solve(system, right)
    return weights[: len(x)].T @ y, kernel(new, new) - right.T @ weights


def test_mean_and_covariance_match_universal_kriging():
    process, (mean, covariance) = process_of(X), kriging(X, Y, NEW)
    assert process.basis(NEW) @ process.coefficients(Y) == pytest.approx(mean, abs=1e-7)
    assert process.covariance(NEW) == pytest.approx(covariance, abs=1e-8)
    assert process.variance(NEW) == pytest.approx(np.diag(covariance), abs=1e-8)


def test_leave_one_out_residuals_match_leaving_each_run_out():
    left_out = [kriging(np.delete(X, run, 0), np.delete(Y, run, 0), X[[run]])[0][0] for run in range(len(X))]
    assert process_of(X).loo_residuals(Y) == pytest.approx(Y - left_out, abs=1e-6)


def test_the_most_informative_point_leaves_the_least_variance():
    left = [np.trace(kriging(np.vstack([X, point]), np.zeros(len(X) + 1), NEW)[1]) for point in NEW]
    assert most_informative(process_of(X), NEW, 1) == [np.argmin(left)]
    chosen = most_informative(process_of(X), NEW, 4, num_fixed=2)
    assert chosen[:2] == [0, 1]
    assert len(set(chosen)) == 4


def test_fitted_length_scales_find_the_axis_along_which_the_outputs_bend():
    def outputs(x):
        return 100 * (np.sin(3 * x[:, :1]) + x[:, 1:])

    x = np.random.default_rng(1).uniform(-1, 1, (30, 2))
    process = fit_process(x, outputs(x), x[0], np.eye(2), np.ones(30))
    assert process.metric[0, 0] > 10 * process.metric[1, 1]
    assert process.basis(NEW) @ process.coefficients(outputs(x)) == pytest.approx(outputs(NEW), abs=0.1)
