"""The search for modes, and the peak in the user's units."""

import numpy as np
import pytest
from scipy import optimize, stats
from target_kit import ready

import retrodict as rd
from retrodict.engines.optimise.point_estimates import map_estimate
from retrodict.engines.optimise.search import find_modes
from retrodict.errors import ProblemError
from retrodict.runtime.context import Context

X = np.linspace(0, 1, 20)


def target_of(parameters, observe, require=(), **columns):
    problem = rd.Problem(parameters=parameters, data=rd.Data(columns, observe=observe), require=require)
    return ready(problem, Context())


def modes_of(target):
    return find_modes(target, target.context).every_mode


def peak_of(target):
    mode = modes_of(target)[0]
    draws = mode.z + np.random.default_rng(0).standard_normal((300, len(mode.z))) @ mode.root.T
    top = map_estimate(target, draws[target.allowed(draws)])
    return None if top is None else target.prior.values(top)


def test_laplace_is_exact_for_a_line():
    y = 1 + 2 * X
    (mode,) = modes_of(target_of({"a": "normal(0, 1)", "b": "normal(0, 1)"}, "y ~ normal(a + b*x, 0.1)", x=X, y=y))
    design = np.column_stack([np.ones(20), X])
    covariance = np.linalg.inv(design.T @ design / 0.01 + np.eye(2))
    assert mode.z == pytest.approx(covariance @ design.T @ y / 0.01, abs=2e-3)
    assert mode.covariance == pytest.approx(covariance, rel=1e-4)
    evidence = stats.multivariate_normal(cov=design @ design.T + 0.01 * np.eye(20)).logpdf(y)
    assert mode.log_mass == pytest.approx(evidence, abs=2e-3)


def test_curvature_that_least_squares_leaves_out_is_counted():
    (mode,) = modes_of(target_of({"a": "normal(0, 1)"}, "y ~ normal(a^2, 0.1)", y=[-1.0]))
    assert mode.covariance[0, 0] == pytest.approx(1 / 201, rel=0.01)


def test_scales_far_apart_and_a_posterior_a_millionth_of_the_prior():
    parameters = {"big": "uniform(0, 1e12)", "small": "loguniform(1e-14, 1e-10)"}
    target = target_of(parameters, "y ~ normal(big/1e12 + small*1e12*x, 1e-6)", x=X, y=0.3 + 2 * X)
    values = target.prior.values(modes_of(target)[0].z)
    assert [values["big"] / 3e11, values["small"] / 2e-12] == pytest.approx([1, 1], rel=3e-7)


def test_a_posterior_a_thousand_sds_from_the_prior():
    (mode,) = modes_of(target_of({"a": "normal(0, 1)"}, "y ~ normal(a, 0.01)", y=[1000.0]))
    assert mode.z[0] == pytest.approx(1000 / 1.0001, abs=1e-3)


def test_all_six_orderings_of_three_peaks_are_found():
    t = np.arange(100.0)
    parameters = {
        f"{name}{i}": prior for i in range(3) for name, prior in (("h", "uniform(0, 5)"), ("c", "uniform(0, 100)"))
    }
    observe = f"y ~ normal({' + '.join(f'h{i}*exp(-(t - c{i})^2/9)' for i in range(3))}, 0.1)"
    y = sum(height * np.exp(-((t - centre) ** 2) / 9) for height, centre in [(1, 20), (2, 50), (3, 80)])
    target = target_of(parameters, observe, t=t, y=y)
    orders = {tuple(round(float(target.prior.values(mode.z)[f"h{i}"])) for i in range(3)) for mode in modes_of(target)}
    assert len(orders) == 6
    assert all(sorted(order) == [1, 2, 3] for order in orders)


def test_a_start_leads_to_a_peak_that_no_search_would_find():
    t = 5e8 + np.arange(40.0)
    parameters = {"c": {"prior": "uniform(0, 1e9)", "start": 5e8 + 22}}
    target = target_of(parameters, "y ~ normal(exp(-(t - c)^2/20), 0.05)", t=t, y=np.exp(-((t - t[20]) ** 2) / 20))
    assert target.prior.values(modes_of(target)[0].z)["c"] == pytest.approx(t[20], abs=0.02)


def test_a_model_that_fails_everywhere_is_refused():
    with pytest.raises(ProblemError, match="every draw tried"):
        modes_of(target_of({"a": "uniform(0, 1)"}, "y ~ normal(sqrt(-1 - a), 1)", y=[1.0]))


def test_with_flat_priors_the_peak_is_the_least_squares_fit():
    t = np.linspace(0, 4, 30)
    y = 3 * np.exp(-0.7 * t) + 0.5 + 0.01 * np.random.default_rng(1).standard_normal(30)
    parameters = {"a": "uniform(0, 100)", "k": "uniform(0, 20)", "c": "uniform(-9, 9)", "sd": "loguniform(1e-5, 10)"}
    top = peak_of(target_of(parameters, "y ~ normal(a*exp(-k*t) + c, sd)", t=t, y=y))
    best = optimize.least_squares(lambda p: p[0] * np.exp(-p[1] * t) + p[2] - y, [3, 0.7, 0.5], xtol=1e-14)
    assert [top["a"], top["k"], top["c"]] == pytest.approx(best.x, rel=1e-5)
    assert top["sd"] == pytest.approx((2 * best.cost / 30) ** 0.5, rel=1e-4)


def test_the_peak_is_in_the_users_units():
    top = peak_of(target_of({"rate": "gamma(1.5, 0.5)"}, "n ~ poisson(rate)", n=[0.0, 2, 1]))
    assert top["rate"] == pytest.approx(3.5 / 3.5, rel=1e-3)


def test_a_peak_on_a_wall():
    parameters, y = {"a": "uniform(-2, 2)", "b": "uniform(-2, 2)"}, 0.3 * X + 0.5
    top = peak_of(target_of(parameters, "y ~ normal(a*x + b, 0.05)", ["a > b"], x=X, y=y))
    assert [top["a"], top["b"]] == pytest.approx([(X + 1) @ y / ((X + 1) @ (X + 1))] * 2, abs=1e-3)


def test_a_count_keeps_its_best_value():
    top = peak_of(target_of({"n": "poisson(8)", "b": "normal(0, 1)"}, "y ~ normal(n*x + b, 0.1)", x=X, y=5 * X))
    assert [top["n"], top["b"]] == pytest.approx([5, 0], abs=1e-3)


def test_there_is_no_peak_where_the_density_has_no_bound():
    assert peak_of(target_of({"a": "gamma(0.5, 1)"}, "y ~ normal(a, 1)", y=[0.5])) is None
    groups = {"tau": "halfnormal(1)", "effect": {"prior": "normal(0, tau)", "per": "g"}}
    assert peak_of(target_of(groups, "y ~ normal(effect, 1)", g=["a", "b", "c"], y=[1.0, -2, 0.5])) is None
