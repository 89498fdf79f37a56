"""Pareto k, effective sizes and resampling."""

import numpy as np
import pytest
from arviz_stats.base import array_stats

from retrodict.numerics.weights import (
    effective_size,
    least_effective_size,
    log_mean,
    log_mean_error,
    log_sum_exp,
    normalised,
    pareto_k,
    pareto_smooth,
    resample,
    resampled_size,
)


@pytest.mark.parametrize("k", [0.2, 0.5, 1.0])
def test_pareto_k_of_pareto_weights(k):
    assert pareto_k(k * np.random.default_rng(0).exponential(size=200_000)) == pytest.approx(k, abs=0.12)


def test_equal_weights_have_no_tail_and_too_few_cannot_be_judged():
    assert pareto_k(np.zeros(1000)) < 0.7 < pareto_k(np.zeros(10))


def test_failed_draws_count_for_nothing():
    assert effective_size(np.array([5.0, 5.0, -np.inf])) == pytest.approx(2)
    assert effective_size(np.full(3, -np.inf)) == 0


def test_a_tail_that_few_draws_stand_for_lowers_the_size():
    points = np.arange(1000.0)[:, None]
    assert least_effective_size(points, np.full(1000, 1e-3)) == pytest.approx(1000, rel=0.03)
    log_weights = np.log(np.r_[np.full(4, 12.0), np.ones(996)])
    assert least_effective_size(points, normalised(log_weights)) < effective_size(log_weights) / 5


def test_a_draw_that_is_chosen_twice_counts_once():
    points = np.arange(1000.0)[:, None]
    assert resampled_size(points, np.repeat(np.arange(0, 1000, 2), 2)) == pytest.approx(500, rel=0.05)


def test_the_log_mean_of_lognormal_weights_and_its_error():
    log_weights = 0.5 * np.random.default_rng(0).standard_normal(10_000)
    error = (np.expm1(0.5**2) / 10_000) ** 0.5
    assert log_mean_error(log_weights) == pytest.approx(error, rel=0.05)
    assert log_mean(log_weights) == pytest.approx(0.5**2 / 2, abs=4 * error)


def test_resampling_gives_each_draw_its_share_to_within_one():
    weights = np.array([0.0, 0.123, 0.5, 0.0, 0.377])
    counts = np.bincount(resample(weights, 200, np.random.default_rng(0)), minlength=5)
    assert (np.abs(counts - 200 * weights) < 1).all()


@pytest.mark.parametrize("spread", [0.3, 1.5, 4.0])
def test_smoothed_weights_and_their_shape_match_arviz(spread):
    log_weights = spread * np.random.default_rng(0).standard_normal(3600)
    expected, expected_k = array_stats.psislw(
        -log_weights
    )  # It takes log likelihoods, whose negatives are the weights.
    smoothed, k = pareto_smooth(log_weights)
    assert k == pytest.approx(float(expected_k), abs=0.01)
    np.testing.assert_allclose(smoothed - log_sum_exp(smoothed), expected, atol=0.03)
