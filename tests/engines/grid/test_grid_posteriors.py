"""The adaptive grid against closed forms and dense quadrature."""

import numpy as np
import pytest
from scipy import special, stats
from target_kit import ready

from retrodict.engines.grid.engine import Grid
from retrodict.problem.problem import Data, Problem
from retrodict.runtime.context import Context

LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
X = np.linspace(0.1, 2, 12)
NOISE = np.random.default_rng(1).standard_normal(len(X))


def fit(parameters, observe, require=(), divisions=None, **columns):
    problem = Problem(parameters=parameters, data=Data(columns, observe=observe), require=require)
    context = Context(seed=0, workers=1)
    target = ready(problem, context)
    draws = Grid(divisions=divisions or {}).run(target, context)
    assert draws.converged, draws.faults
    assert draws.ess >= 2000
    return draws, target.prior.values(draws.flat)


def assert_follows(values, cdf, ess):
    """Each quantile of the draws has its share of the true distribution below it, within four Monte Carlo errors."""
    errors = (cdf(np.quantile(values, LEVELS)) - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / ess)
    assert np.abs(errors).max() < 4, errors


def assert_matches_quadrature(fitted, log_density, count=600, **ranges):
    """`log_density` is of prior times likelihood, and takes each parameter as (..., 1)."""
    draws, values = fitted
    edges = [np.linspace(low, high, count + 1) for low, high in ranges.values()]
    mesh = np.meshgrid(*[(e[1:] + e[:-1]) / 2 for e in edges], indexing="ij", sparse=True)
    with np.errstate(all="ignore"):
        log_mass = log_density(*[m[..., None] for m in mesh]) + sum(np.log(e[1] - e[0]) for e in edges)
    log_mass = np.nan_to_num(log_mass, nan=-np.inf)
    log_evidence = special.logsumexp(log_mass)
    for axis, (name, e) in enumerate(zip(ranges, edges, strict=True)):
        mass = np.moveaxis(np.exp(log_mass - log_evidence), axis, 0).reshape(count, -1).sum(1)
        assert_follows(values[name], lambda q, e=e, mass=mass: np.interp(q, e, np.cumsum([0, *mass])), draws.ess)
    assert draws.log_evidence == pytest.approx(log_evidence, abs=4 * draws.log_evidence_error + 0.01)


def normal(y, mean, sd):
    return (-(((y - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))).sum(-1)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("sd", [0.3, 1e-6])
def test_a_linear_model_matches_the_conjugate_posterior(size, sd):
    design, names = np.vander(X, size, increasing=True), "abcd"[:size]
    y = design @ np.array([1.0, -0.5, 0.3, 0.7])[:size] + sd * NOISE
    formula = " + ".join(f"{name}*x^{power}" for power, name in enumerate(names))
    draws, values = fit(dict.fromkeys(names, "normal(0, 2)"), f"y ~ normal({formula}, {sd})", x=X, y=y)
    covariance = np.linalg.inv(design.T @ design / sd**2 + np.eye(size) / 4)
    mean = covariance @ design.T @ y / sd**2
    for name, centre, variance in zip(names, mean, np.diag(covariance), strict=True):
        assert_follows(values[name], stats.norm(centre, variance**0.5).cdf, draws.ess)
    exact = normal(y, design @ mean, sd) + normal(mean, 0, 2) + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    assert draws.log_evidence == pytest.approx(exact, abs=4 * draws.log_evidence_error)


def test_the_comparison_catches_halved_noise():
    draws, values = fit({"a": "uniform(-9, 9)"}, "y ~ normal(a, 0.5)", y=NOISE)
    assert_follows(values["a"], stats.norm(NOISE.mean(), 0.5 / len(X) ** 0.5).cdf, draws.ess)
    with pytest.raises(AssertionError):
        assert_follows(values["a"], stats.norm(NOISE.mean(), 1 / len(X) ** 0.5).cdf, draws.ess)


@pytest.mark.parametrize("reading", [-7.0, 300.0])
def test_a_posterior_far_in_the_tail_is_reached(reading):
    draws, values = fit({"a": "normal(0, 1)"}, "y ~ normal(a, 0.1)", y=[reading])
    assert_follows(values["a"], stats.norm(reading / 1.01, (1 / 101) ** 0.5).cdf, draws.ess)
    assert draws.log_evidence == pytest.approx(stats.norm(0, 1.01**0.5).logpdf(reading), abs=0.05)


def test_a_posterior_pressed_against_the_edge_of_its_prior():
    draws, values = fit({"a": "uniform(0, 1)"}, "y ~ normal(a, 0.01)", y=[3.0])
    assert_follows(values["a"], stats.truncnorm(-300, -200, 3, 0.01).cdf, draws.ess)


def test_a_posterior_in_a_sliver_beside_a_vanishing_factor():
    y = 2 - 1e-6 * np.exp(7 * X) + 0.05 * NOISE
    fitted = fit({"a": "uniform(0, 1)", "k": "uniform(6.5, 14)"}, "y ~ normal(2 - a*exp(k*x), 0.05)", x=X, y=y)
    assert_matches_quadrature(
        fitted, lambda a, k: normal(y, 2 - a * np.exp(k * X), 0.05) - np.log(7.5), 1000, a=(0, 3.2e-6), k=(6.5, 9)
    )


def test_unknown_noise_costs_no_runs_and_is_integrated():
    y = 2 * np.exp(-0.8 * X) + 0.1 * NOISE
    priors = {"a": "uniform(0, 10)", "k": "lognormal(0, 1)", "s": "halfcauchy(1)"}

    def log_density(a, k, s):
        prior = stats.lognorm(1).logpdf(k) + stats.halfcauchy.logpdf(s) - np.log(10)
        return normal(y, a * np.exp(-k * X), s) + prior[..., 0]

    fitted = fit(priors, "y ~ normal(a*exp(-k*x), s)", x=X, y=y)
    assert fitted[0].record["cells"]["names"] == ["a", "k"]
    assert_matches_quadrature(fitted, log_density, 90, a=(1.6, 2.6), k=(0.45, 1.25), s=(0.02, 0.25))


def test_two_noise_parameters():
    x = np.linspace(0, 5, 30)
    y = 2 * x + np.hypot(0.2, 0.2 * x) * np.random.default_rng(2).standard_normal(30)
    priors = {"a": "uniform(0, 5)", "s": "uniform(0, 1)", "r": "uniform(0, 0.25)"}
    fitted = fit(priors, "y ~ normal(a*x, sqrt(s^2 + (r*x)^2))", x=x, y=y)
    assert_matches_quadrature(
        fitted,
        lambda a, s, r: normal(y, a * x, np.hypot(s, r * x)) - np.log(1.25),
        70,
        a=(1.75, 2.25),
        s=(0, 1),
        r=(0, 0.25),
    )


def test_a_prior_that_depends_on_another_parameter():
    y = 1.5 * X + 0.5 * NOISE
    fitted = fit({"m": "normal(0, 1)", "a": "uniform(m, m + 2)"}, "y ~ normal(a*x, 0.5)", x=X, y=y)

    def log_density(m, a):
        return (
            normal(y, a * X, 0.5) + np.where((m < a) & (a < m + 2), stats.norm.logpdf(m) - np.log(2), -np.inf)[..., 0]
        )

    assert_matches_quadrature(fitted, log_density, m=(-1.5, 2.5), a=(0.8, 2.4))


MEAN = 20 * np.exp(-X)
OUTLIERS = MEAN + 0.3 * NOISE + np.where(np.arange(len(X)) % 5 == 1, 500, 0)
CORRELATION = np.exp(-np.abs(X[:, None] - X) / 0.7)
FAMILIES = {
    "poisson(mu)": (np.round(MEAN + MEAN**0.5 * NOISE), lambda y, mu: stats.poisson.logpmf(y, mu)),
    "binomial(50, mu/101)": (np.round(MEAN / 2 + NOISE), lambda y, mu: stats.binom.logpmf(y, 50, mu / 101)),
    "student_t(2, mu, 0.3)": (OUTLIERS, lambda y, mu: stats.t.logpdf(y, 2, mu, 0.3)),
    "laplace(mu, 0.3)": (OUTLIERS, lambda y, mu: -np.abs(y - mu) / 0.3 - np.log(0.6)),
    "lognormal(log(mu), 0.1)": (MEAN * np.exp(0.1 * NOISE), lambda y, mu: stats.lognorm.logpdf(y, 0.1, scale=mu)),
    "gamma(30, 30/mu)": (MEAN * np.exp(0.2 * NOISE), lambda y, mu: stats.gamma.logpdf(y, 30, scale=mu / 30)),
    "normal(mu, 0.1*mu)": (MEAN * (1 + 0.1 * NOISE), lambda y, mu: stats.norm.logpdf(y, mu, 0.1 * mu)),
    "uniform(mu - 1, mu + 1)": (MEAN + np.sin(9 * X) / 2, lambda y, mu: stats.uniform.logpdf(y, mu - 1, 2)),
    "normal(mu, 1, censored_below=7)": (
        np.maximum(MEAN + NOISE, 7),
        lambda y, mu: np.where(y > 7, stats.norm.logpdf(y, mu), special.log_ndtr(7 - mu)),
    ),
    "normal(mu, 1, correlation=exp(-lag(x)/0.7))": (
        MEAN + np.linalg.cholesky(CORRELATION) @ NOISE,
        lambda y, mu: stats.multivariate_normal(cov=CORRELATION).logpdf(y - mu)[..., None],
    ),
}


@pytest.mark.parametrize("noise", FAMILIES)
def test_every_kind_of_noise(noise):
    y, log_each = FAMILIES[noise]
    observe = "y ~ " + noise.replace("mu", "(a*exp(-k*x))")
    fitted = fit({"a": "uniform(0, 100)", "k": "uniform(0, 10)"}, observe, x=X, y=y)
    assert_matches_quadrature(
        fitted, lambda a, k: log_each(y, a * np.exp(-k * X)).sum(-1) - np.log(1000), 400, a=(8, 42), k=(0.2, 2.2)
    )


def test_heavy_tailed_noise_can_give_a_linear_model_two_modes():
    y = np.array([1.0, 1.01, 0.99, 1.3, 1.31, 1.28])
    fitted = fit({"a": "uniform(-1000, 1000)"}, "y ~ student_t(1, a, 0.01)", y=y)
    assert_matches_quadrature(
        fitted, lambda a: stats.cauchy.logpdf(y, a, 0.01).sum(-1) - np.log(2000), 20_000, a=(0, 2)
    )


def test_modes_of_unequal_width_are_weighed():
    fitted = fit({"a": "uniform(-4, 9)"}, "y ~ normal(a*(a + 1)*(a - 5), 0.01)", y=[0.0])
    assert_matches_quadrature(
        fitted, lambda a: normal(0, a * (a + 1) * (a - 5), 0.01) - np.log(13), 1_000_000, a=(-2, 6)
    )


def test_a_true_peak_is_found_where_neighbouring_cells_agree():
    # Cells of 6*pi have their runs 2*pi apart, where readings at whole times cannot tell them apart.
    t = np.array([1.0, 2, 3, 5, 8, 13])
    y = np.sin(20.3 * t)
    assert_matches_quadrature(
        fit({"w": "uniform(0, 18*pi)"}, "y ~ normal(sin(w*t), 0.1)", divisions=3, t=t, y=y),
        lambda w: normal(y, np.sin(w * t), 0.1) - np.log(18 * np.pi),
        200_000,
        w=(0, 18 * np.pi),
    )


def test_a_narrow_frequency_among_many_false_ones():
    rng = np.random.default_rng(3)
    t = np.sort(rng.uniform(0, 20, 25))
    y = 0.9 * np.cos(71.3 * t) + 0.3 * rng.standard_normal(25)
    fitted = fit({"a": "uniform(0, 3)", "w": "uniform(0, 100)"}, "y ~ normal(a*cos(w*t), 0.3)", t=t, y=y)
    assert_matches_quadrature(
        fitted, lambda a, w: normal(y, a * np.cos(w * t), 0.3) - np.log(300), 300, a=(0.3, 1.5), w=(71.2, 71.4)
    )


def test_the_strongest_of_several_narrow_lines_is_found():
    x = np.linspace(0, 100, 200)
    y = sum(height * np.exp(-(((x - at) / 0.5) ** 2)) for height, at in [(2, 63), (1.7, 50), (1.7, 16.7)])
    fitted = fit({"a": "uniform(0, 5)", "m": "uniform(0, 100)"}, "y ~ normal(a*exp(-((x - m)/0.5)^2), 0.1)", x=x, y=y)

    def log_density(a, m):
        return normal(y, a * np.exp(-(((x - m) / 0.5) ** 2)), 0.1) - np.log(500)

    assert_matches_quadrature(fitted, log_density, 100, a=(1.5, 2.5), m=(62.85, 63.15))


def test_a_thin_shell_in_three_dimensions():
    # On a sphere, each coordinate is uniform.
    draws, values = fit(dict.fromkeys("abc", "uniform(-2, 3)"), "y ~ normal(sqrt(a^2 + b^2 + c^2), 0.003)", y=[1.0])
    for name in "abc":
        assert_follows(values[name], stats.uniform(-1, 2).cdf, draws.ess)
    assert draws.log_evidence == pytest.approx(np.log(4 * np.pi / 125), abs=4 * draws.log_evidence_error)


def test_a_thin_curve_in_four_dimensions():
    observe = ["y ~ normal(b - a^2, 0.001)", "y ~ normal(c - sin(3*a), 0.001)", "y ~ normal(d - b*c, 0.001)"]
    draws, values = fit({"a": "uniform(-1, 1)", **dict.fromkeys("bcd", "uniform(-2, 2)")}, observe, y=[0.0])
    assert_follows(values["a"], stats.uniform(-1, 2).cdf, draws.ess)
    assert_follows(values["d"] - values["b"] * values["c"], stats.norm(0, 0.001).cdf, draws.ess)
    assert draws.log_evidence == pytest.approx(-3 * np.log(4), abs=4 * draws.log_evidence_error)


@pytest.mark.parametrize("slope", [1.5, 0.2])
def test_require_cuts_the_prior_even_against_the_data(slope):
    y = 1 + slope * X + 0.2 * NOISE
    fitted = fit(dict.fromkeys("ab", "uniform(0, 10)"), "y ~ normal(a + b*x, 0.2)", "b > 1.3*a", x=X, y=y)
    assert (fitted[1]["b"] > 1.3 * fitted[1]["a"]).all()

    def log_density(a, b):
        return np.where(b > 1.3 * a, -np.log(100 / 2.6), -np.inf)[..., 0] + normal(y, a + b * X, 0.2)

    ranges = {"a": (0.5, 1.4), "b": (1, 2)} if slope > 1 else {"a": (0.3, 0.6), "b": (0.4, 0.8)}
    assert_matches_quadrature(fitted, log_density, 900, **ranges)


def test_require_between_noise_parameters():
    priors = {"a": "uniform(-5, 5)", "s": "uniform(0.1, 2)", "r": "uniform(0.1, 2)"}
    fitted = fit(priors, ["y ~ normal(a, s)", "v ~ normal(a, r)"], "s < r", y=NOISE, v=NOISE[::-1] / 2)

    def log_density(a, s, r):
        inside = np.where(s < r, 1, np.where(s == r, 0.5, 0))[..., 0]
        return np.log(inside / (5 * 1.9**2)) + normal(NOISE, a, s) + normal(NOISE[::-1] / 2, a, r)

    assert_matches_quadrature(fitted, log_density, 100, a=(-0.7, 1.1), s=(0.1, 2), r=(0.1, 2))


def test_failed_runs_gain_no_mass():
    y = 0.1 * X + 0.3 * NOISE
    fitted = fit(dict.fromkeys("ab", "uniform(-3, 3)"), "y ~ normal(sqrt(a - b)*x + b, 0.3)", x=X, y=y)
    assert (fitted[1]["a"] >= fitted[1]["b"]).all()
    draws, values = fitted
    assert_matches_quadrature(
        (draws, {"root": np.sqrt(values["a"] - values["b"]), "b": values["b"]}),
        lambda root, b: normal(y, root * X + b, 0.3) + np.log(2 * root[..., 0] / 36),
        root=(0, 1),
        b=(-1, 1),
    )


@pytest.mark.parametrize("edge", np.linspace(0.49, 0.51, 8))
def test_failures_that_begin_between_runs_gain_no_mass(edge):
    _, values = fit({"a": "uniform(0, 1)"}, f"y ~ normal(where(a < {edge}, a, sqrt(-a)), 0.2)", y=[0.1])
    assert values["a"].max() <= edge


def test_a_change_point():
    y = np.where(X < 1, 0.0, 1.0) + 0.5 * NOISE
    fitted = fit({"c": "uniform(0, 2)", "h": "normal(0, 2)"}, "y ~ normal(where(x < c, 0, h), 0.5)", x=X, y=y)
    assert_matches_quadrature(
        fitted,
        lambda c, h: normal(y, np.where(c > X, 0, h), 0.5) + stats.norm.logpdf(h[..., 0], 0, 2) - np.log(2),
        800,
        c=(0, 2),
        h=(-3, 5),
    )


def test_a_whole_number_parameter():
    y = np.random.default_rng(5).normal(6.5, 6, 400)
    draws, values = fit({"n": "poisson(5)"}, "y ~ normal(n, 6)", y=y)
    n = np.arange(30)
    exact = special.softmax(stats.poisson.logpmf(n, 5) + normal(y, n[:, None], 6))
    assert (
        np.abs(np.bincount(values["n"].astype(int), minlength=30) / len(values["n"]) - exact).max() < 2 / draws.ess**0.5
    )


def test_units_change_nothing():
    y = np.exp(-X) + 0.05 * NOISE
    (small, first), (large, second) = (
        fit({"k": "loguniform(0.01, 100)"}, f"y ~ normal({unit}*exp(-k*x), {0.05 * unit})", x=X, y=y * unit)
        for unit in (1.0, 1e15)
    )
    np.testing.assert_allclose(np.quantile(first["k"], LEVELS), np.quantile(second["k"], LEVELS), rtol=1e-3)
    assert small.log_evidence - large.log_evidence == pytest.approx(len(X) * np.log(1e15), abs=1e-3)
