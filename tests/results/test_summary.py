"""Point estimates and printed figures."""

import numpy as np
import pytest
from scipy import stats

import retrodict as rd
from retrodict.results.summary import quoted, summarise

X = np.arange(1.0, 9)
Y = 2 * X + np.array([0.3, -0.5, 0.1, 0.6, -0.4, 0.2, -0.7, 0.3])
SLOPE = X @ Y / (X @ X)


def fit(parameters, observe="y ~ normal(a*x, 0.5)", **more):
    return rd.fit(rd.Problem(parameters=parameters, data=rd.Data({"x": X, "y": Y}, observe=observe), **more)).info


def test_the_mode_is_taken_in_logs_under_priors_in_logs():
    lines = fit({"a": "loguniform(1e-12, 1e6)", "idle": "lognormal(1, 2)"})["parameters"]
    assert lines["a"]["mode"] == pytest.approx(SLOPE, rel=1e-5)
    assert lines["idle"]["mode"] == pytest.approx(np.e, rel=1e-3)
    assert lines["idle"]["best_fit"] is None


@pytest.mark.parametrize("more", [{}, {"require": ["a > 1.5"]}, {"engine": "grid"}])
def test_the_best_fit_ignores_the_shape_of_the_priors(more):
    info = fit({"a": "normal(1.8, 0.1)", "s": "lognormal(0, 0.3)"}, "y ~ normal(a*x, s)", define={"b": "2*a"}, **more)
    sd = np.sqrt(np.mean((Y - SLOPE * X) ** 2))
    found = [info["parameters"][name]["best_fit"] for name in "asb"]
    assert found == pytest.approx([SLOPE, sd, 2 * SLOPE], rel=1e-3)
    assert info["best_log_likelihood"] == pytest.approx(stats.norm.logpdf(Y, SLOPE * X, sd).sum(), abs=1e-5)


def test_the_best_fit_keeps_within_the_priors():
    info = fit({"a": "uniform(0, 1.9)"})
    assert info["parameters"]["a"]["best_fit"] == pytest.approx(1.9, abs=1e-5)
    assert info["best_log_likelihood"] == pytest.approx(stats.norm.logpdf(Y, 1.9 * X, 0.5).sum(), abs=1e-3)


def test_a_likelihood_without_a_maximum_has_no_best_fit():
    data = rd.Data({"y": [1.0]}, observe="y ~ normal(a, s)")
    info = rd.fit(rd.Problem(parameters={"a": "normal(0, 3)", "s": "lognormal(0, 0.5)"}, data=data)).info
    assert info["best_log_likelihood"] is None


def test_a_likelihood_that_only_levels_off_has_no_best_fit():
    info = fit({"top": "lognormal(3, 2)", "half": "lognormal(3, 2)"}, "y ~ normal(top*x/(half + x) - 0.05*x^2, 2)")
    assert info["parameters"]["top"]["best_fit"] is None


def line_of(draws):
    return summarise(draws, 2000, None, {}, "")


@pytest.mark.parametrize("seed", range(20))
def test_only_settled_moments_are_given(seed):
    rng = np.random.default_rng(seed)
    normal = rng.standard_normal(16_000)
    for draws in (rng.standard_cauchy(4000), np.append(normal, 1e5), np.exp(3 * normal)):
        assert line_of(draws)["sd"] is line_of(draws)["mean"] is None
    for draws in (normal, np.exp(0.6 * normal), rng.gamma(0.5, size=4000), 10 ** rng.uniform(-5, 5, 4000)):
        assert (line_of(draws)["mean"], line_of(draws)["sd"]) == pytest.approx((draws.mean(), draws.std()))


@pytest.mark.parametrize("seed", range(20))
def test_every_printed_quantile_keeps_its_leading_digits(seed):
    rng = np.random.default_rng(seed)
    draws = rng.choice([-1, 1]) * 10 ** (rng.uniform(-9, 9) + 10 ** rng.uniform(-3, 0.5) * rng.standard_normal(4000))
    line = line_of(draws)
    for key in ("q025", "q16", "q50", "q84", "q975"):
        assert float(quoted(line)[key]) == pytest.approx(line[key], rel=0.05)


def test_a_dash_for_a_moment_is_explained():
    data = rd.Data({"y": [0.3]}, observe="y ~ normal(a, 1)")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(0, 5)"}, define={"inverse": "1/a"}, data=data))
    assert "moments left out for inverse" in " ".join(repr(posterior).split())
    assert np.isnan(posterior.summary().loc["inverse", "sd"])
