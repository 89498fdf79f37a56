"""Where the equations leave part of the state free, against integrating that part out by hand."""

import numpy as np
import pytest
from numpy import pi, sin
from pinn_kit import GRID, assert_matches, free_log_likelihoods, problem
from scipy import special, stats

import retrodict as rd

X = np.linspace(0.03, 0.97, 25)
ROD = {"domain": {"x": [0, 1]}, "equations": ["-k*d(u, x, x) = pi^2*sin(pi*x)"]}
LINES = 100 * (1 + np.outer(X, X))
"""The covariance of a + b x, with a and b all but free."""
CURVES = sin(pi * X) / GRID[:, None]


def rod_readings(noise):
    return sin(pi * X) / 0.8 + 0.3 - 0.5 * X + noise


@pytest.fixture(scope="module")
def readings():
    return rod_readings(0.03 * np.random.default_rng(1).standard_normal(len(X)))


@pytest.fixture(scope="module")
def rod(readings):
    return rd.fit(problem(ROD, {"x": X, "seen": readings}, "seen ~ normal(u, 0.03)", define={"left": "u(0)"}))


def test_no_boundary_condition(rod, readings):
    assert_matches(rod, free_log_likelihoods(CURVES, readings, LINES + 0.03**2 * np.eye(len(X))))
    assert not rod.info["model"]["equations_settle_state"]


def test_precise_readings_get_tighter_physics_rather_than_endless_cells():
    x = np.linspace(0, 1, 60)
    seen = sin(pi * x) / 0.8 + x
    posterior = rd.fit(problem(ROD, {"x": x, "seen": seen}, "seen ~ normal(u, 0.001)"))
    basis = np.column_stack([sin(pi * x), np.ones_like(x), x])
    sd = 0.8**2 * 0.001 * np.sqrt(np.linalg.inv(basis.T @ basis)[0, 0])
    assert posterior.converged
    assert abs(posterior["k"].mean() - 0.8) < 0.15 * sd
    assert posterior["k"].std() == pytest.approx(sd, rel=0.07)


def test_bands_of_the_state_and_its_slope_include_the_free_part(rod, readings):
    basis = np.column_stack([sin(pi * X), np.ones_like(X), X])
    covariance = 0.03**2 * np.linalg.inv(basis.T @ basis)
    best = np.linalg.lstsq(basis, readings)[0]
    slope = rod.predict_draws(x=[0.5], what="d(u, x)", num_draws=2000)["d(u, x)"].curve
    for draws, index in ((rod["left"], 1), (slope, 2)):
        sd = np.sqrt(covariance[index, index])
        assert abs(draws.mean() - best[index]) < 0.2 * sd
        assert draws.std() == pytest.approx(sd, rel=0.08)


def test_a_stored_posterior_predicts_the_same(rod, tmp_path):
    rod.save(tmp_path)
    before, after = (each.predict(x=[0.0, 0.4], what="u") for each in (rod, rd.load(tmp_path)))
    np.testing.assert_allclose(after["curve_sd"], before["curve_sd"], rtol=1e-6)
    np.testing.assert_allclose(after["curve_mean"], before["curve_mean"], rtol=1e-6)


def test_conditions_that_leave_a_constant_free(readings):
    """Counting finds enough conditions here, so only the numerical test can tell."""
    equations = ["-k*d(u, x, x) = pi^2*cos(pi*x)", "d(u, x) = 0 at boundary"]
    seen = readings - rod_readings(0) + np.cos(pi * X) / 0.8 + 2
    posterior = rd.fit(problem(ROD | {"equations": equations}, {"x": X, "seen": seen}, "seen ~ normal(u, 0.03)"))
    assert_matches(
        posterior, free_log_likelihoods(np.cos(pi * X) / GRID[:, None], seen, 100 + 0.03**2 * np.eye(len(X)))
    )


def test_unknown_noise(readings):
    stated = problem(ROD, {"x": X, "seen": readings}, "seen ~ normal(u, s)", parameters={"s": "loguniform(0.003, 0.3)"})
    each = [
        free_log_likelihoods(CURVES, readings, covariance) - np.linalg.slogdet(covariance)[1] / 2
        for covariance in (LINES + s**2 * np.eye(len(X)) for s in np.geomspace(0.003, 0.3, 100))
    ]
    assert_matches(rd.fit(stated), special.logsumexp(each, axis=0))


def test_correlated_noise():
    covariance = 0.03**2 * np.exp(-np.abs(X[:, None] - X) / 0.2)
    seen = rod_readings(np.linalg.cholesky(covariance) @ np.random.default_rng(2).standard_normal(len(X)))
    posterior = rd.fit(problem(ROD, {"x": X, "seen": seen}, "seen ~ normal(u, 0.03, correlation=exp(-lag(x)/0.2))"))
    assert_matches(posterior, free_log_likelihoods(CURVES, seen, LINES + covariance))


def test_readings_of_a_difference_between_two_places(readings):
    seen = readings - 0.3
    posterior = rd.fit(problem(ROD, {"x": X, "seen": seen}, "seen ~ normal(u - u(0), 0.03)"))
    assert_matches(posterior, free_log_likelihoods(CURVES, seen, 100 * np.outer(X, X) + 0.03**2 * np.eye(len(X))))


NOISES = {
    "lognormal(log(u), 0.1)": lambda u: stats.lognorm(0.1, scale=u),
    "poisson(u)": stats.poisson,
    "student_t(4, u, 3)": lambda u: stats.t(4, u, 3),
    "laplace(u, 3)": lambda u: stats.laplace(u, 3),
    "normal(u, 0.1*u)": lambda u: stats.norm(u, 0.1 * u),
}


@pytest.mark.parametrize("noise", NOISES)
def test_any_noise_with_an_unknown_start(noise):
    t, starts = np.linspace(0, 2, 40), np.linspace(70, 130, 61)
    seen = NOISES[noise](100 * np.exp(-0.8 * t)).rvs(random_state=np.random.default_rng(3))
    model = {"domain": {"t": [0, 2]}, "equations": ["d(u, t) = -k*u"]}
    posterior = rd.fit(problem(model, {"t": t, "seen": seen}, f"seen ~ {noise}"))
    near = (GRID > 0.55) & (GRID < 1.1)
    law = NOISES[noise](starts[:, None, None] * np.exp(-GRID[near, None] * t))
    exact = np.full(len(GRID), -np.inf)
    exact[near] = special.logsumexp((law.logpmf if "poisson" in noise else law.logpdf)(seen).sum(-1), axis=0)
    assert_matches(posterior, exact)


def test_a_nonlinear_equation_with_an_unknown_start():
    t, starts = np.linspace(0, 5, 30), np.linspace(0.05, 0.16, 100)[:, None, None]
    seen = 1 / (1 + 9 * np.exp(-0.8 * t)) + 0.02 * np.random.default_rng(4).standard_normal(30)
    model = {"domain": {"t": [0, 5]}, "equations": ["d(u, t) = k*u*(1 - u)"]}
    posterior = rd.fit(problem(model, {"t": t, "seen": seen}, "seen ~ normal(u, 0.02)"))
    curves = 1 / (1 + (1 / starts - 1) * np.exp(-GRID[:, None] * t))
    assert_matches(posterior, special.logsumexp(-np.sum((curves - seen) ** 2, axis=-1) / (2 * 0.02**2), axis=0))


def test_a_measured_source_needs_no_equation():
    rng, x = np.random.default_rng(5), np.linspace(0, 1, 40)
    state, source = 1 + sin(3 * x), -0.09 * sin(3 * x) + 0.8 * (1 + sin(3 * x)) ** 2
    table = {"x": x, "seen": state + 0.002 * rng.standard_normal(40), "f": source + 0.1 * rng.standard_normal(40)}
    observe = ["seen ~ normal(u, 0.002)", "f ~ normal(0.01*d(u, x, x) + k*u^2, 0.1)"]
    posterior = rd.fit(problem({"domain": {"x": [0, 1]}}, table, observe))
    # The state is measured so much better than the source that it might as well be known.
    curves = -0.09 * sin(3 * x) + GRID[:, None] * state**2
    assert_matches(posterior, free_log_likelihoods(curves, table["f"], 0.1**2 * np.eye(40)))


@pytest.mark.slow
def test_a_steep_front_with_no_condition_gathers_the_knots_and_gives_the_viscosity():
    """Knowing the front's form would give the narrowest error bar, so the B-PINN's can only be somewhat wider."""
    rng = np.random.default_rng(6)
    x, t = rng.uniform(-1, 1, 1000), rng.uniform(0, 1, 1000)

    def front(k):
        return -np.tanh((x - 0.2) / (0.02 * k))

    seen = front(0.8) + 0.01 * rng.standard_normal(1000)
    model = {"domain": {"x": [-1, 1], "t": [0, 1]}, "equations": ["d(u, t) + u*d(u, x) = 0.01*k*d(u, x, x)"]}
    posterior = rd.fit(problem(model, {"x": x, "t": t, "seen": seen}, "seen ~ normal(u, 0.01)"))
    narrowest = 0.01 * 1e-4 / np.linalg.norm(front(0.8 + 1e-4) - front(0.8))
    assert posterior.converged
    assert 0.9 * narrowest < posterior["k"].std() < 2 * narrowest
    assert abs(posterior["k"].mean() - 0.8) < 3 * posterior["k"].std()
    widths = np.diff(posterior.result.state["anchor"]["axes"][0]["edges"])
    assert widths.max() > 5 * widths.min()
