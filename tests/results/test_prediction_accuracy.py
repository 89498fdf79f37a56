"""Predictions away from the readings, and the stated error of the evidence, against closed forms."""

import numpy as np
import pytest
from scipy.special import erfc, logsumexp

import retrodict as rd
from retrodict.numerics.rows import thinned

X, T = np.tile([0.3, 0.6], 5), np.repeat(np.linspace(0.4, 1, 5), 2)


def slab(x, t, D):
    """One face is held at 1 from t = 0 and the other at 0, by the method of images."""
    width = 2 * np.sqrt(np.multiply.outer(D, t))
    return sum(erfc((2 * n + x) / width) - erfc((2 * n + 2 - x) / width) for n in range(8))


Y = slab(X, T, 0.15) + 0.005 * np.random.default_rng(0).standard_normal(10)


def heated(method="solver", sd=0.005):
    equations = ["d(u, t) = D*d(u, x, x)", "u = 0 at t = 0", "u = 1 at x = 0", "u = 0 at x = 1"]
    return rd.Problem(
        parameters={"D": "uniform(0.05, 0.5)"},
        model={"domain": {"x": [0, 1], "t": [0, 1]}, "states": ["u"], "equations": equations, "method": method},
        data=rd.Data({"x": X, "t": T, "y": Y}, observe=f"y ~ normal(u, {sd})"),
    )


@pytest.fixture(scope="module")
def solved():
    return rd.fit(heated())


def check_early_points(posterior):
    x, t = np.array([0.004, 0.02, 0.2, 0.5]), np.array([0.0002, 0.001, 0.02, 0.7])
    found = posterior.predict_draws(x=x, t=t, what="u", num_draws=500)["u"].curve
    exact = slab(x, t, thinned(posterior.result.values, 500)["D"])
    assert (np.abs(found - exact).mean(0) < 0.15 * exact.std(0)).all()


def test_the_mesh_is_refined_for_the_points_asked_for(solved):
    check_early_points(solved)


@pytest.mark.slow
def test_a_network_yields_to_the_solver_where_it_is_too_coarse():
    check_early_points(rd.fit(heated("pinn")))


def test_a_point_that_no_mesh_resolves_is_refused(solved):
    with pytest.raises(rd.ProblemError, match="cannot resolve u at x = 1e-05, t = 1e-09"):
        solved.predict(x=[1e-5], t=[1e-9], what="u")


def test_a_late_decay_keeps_its_digits():
    model = {"domain": {"t": [0, 30]}, "states": ["c"], "equations": ["d(c, t) = -k*c", "c = 1 at t = 0"]}
    data = rd.Data({"t": [1, 2], "y": np.exp([-0.7, -1.4])}, observe="y ~ normal(c, 0.001)")
    posterior = rd.fit(rd.Problem(parameters={"k": "uniform(0.1, 2)"}, model=model, data=data))
    found = posterior.predict_draws(t=[30], what="c", num_draws=200)["c"].curve[:, 0]
    np.testing.assert_allclose(found, np.exp(-30 * thinned(posterior.result.values, 200)["k"]), rtol=0.01)


def test_the_error_of_the_evidence_covers_that_of_the_mesh():
    # A steep profile that the parameter does not touch: the mesh shifts the evidence, and not the posterior.
    x = np.linspace(0.01, 0.1, 400)
    y = np.sinh(30 * (1 - x)) / np.sinh(30) + 0.02 * np.exp(-30 * x)
    model = {"domain": {"x": [0, 1]}, "states": ["u"], "equations": ["d(u, x, x) = 900*u", "u(0) = 1", "u(1) = 0"]}
    data = [rd.Data({"x": x, "y": y}, observe="y ~ normal(u, 0.01)"), rd.Data({"z": [0]}, observe="z ~ normal(m, 1)")]
    info = rd.fit(rd.Problem(parameters={"m": "normal(0, 1)"}, model=model, data=data)).info
    exact = -np.sum((2 * np.exp(-30 * x)) ** 2) / 2 - 400 * np.log(0.01 * (2 * np.pi) ** 0.5) - np.log(4 * np.pi) / 2
    assert 0.05 < abs(info["log_evidence"] - exact) < info["log_evidence_error"] < 1.1


@pytest.mark.parametrize("engine", ["smc", "emulator"])
def test_the_evidence_of_a_pde_is_within_its_stated_error(engine):
    D = np.linspace(0.13, 0.17, 2001)
    log_likelihood = -(((Y - slab(X, T, D)) / 0.005) ** 2).sum(1) / 2 - 10 * np.log(0.005 * (2 * np.pi) ** 0.5)
    info = rd.fit(heated(), engine=engine).info
    exact = logsumexp(log_likelihood) + np.log(np.diff(D)[0] / 0.45)
    assert abs(info["log_evidence"] - exact) < 3 * info["log_evidence_error"] < 0.5


TIMES = np.array([0, 1, 2.5, 4, 7, 8, 3.0])
DRIFTING = np.array([1.2, 1.5, 0.9, 0.4, 1.8, 2.1, 0.6])
NEW = np.array([-1, 3.4, 3.6, 7.9, 8.2, 8.3, 60])


@pytest.mark.parametrize(("spec", "scale"), [("normal", np.positive), ("lognormal", np.log)])
@pytest.mark.parametrize(
    ("correlation", "kernel"),
    [
        ("exp(-lag(t)/3)", lambda lag: np.exp(-lag / 3)),
        ("0.8*exp(-lag(t)^2/9)", lambda lag: 0.8 * np.exp(-(lag**2) / 9)),
    ],
)
def test_a_new_reading_is_conditioned_on_the_old_ones(correlation, kernel, spec, scale):
    data = rd.Data({"t": TIMES, "y": DRIFTING}, observe=f"y ~ {spec}(m, 0.5, correlation={correlation})")
    posterior = rd.fit(rd.Problem(parameters={"m": "normal(0, 2)"}, data=data), ess=8000)
    every = np.append(TIMES, NEW)
    joint = 4 + 0.25 * np.where(np.eye(14, dtype=bool), 1, kernel(np.abs(every[:, None] - every)))
    weights = np.linalg.solve(joint[:7, :7], joint[:7, 7:]).T
    mean, covariance = weights @ scale(DRIFTING), joint[7:, 7:] - weights @ joint[:7, 7:]
    sd = np.sqrt(np.diag(covariance))
    readings = scale(posterior.predict_draws(t=NEW, num_draws=8000)["y"].reading)
    assert (np.abs(readings.mean(0) - mean) < 4 * sd / 8000**0.5).all()
    np.testing.assert_allclose(np.cov(readings.T) / np.outer(sd, sd), covariance / np.outer(sd, sd), atol=0.07)
    assert (np.abs(scale(posterior.predict(t=NEW)["reading_q50"]) - mean) < 0.1 * sd).all()

    # What a reading tells of m is half the log of its variance over that which is left once m is known.
    noise = joint - 4
    left = np.diag(noise[7:, 7:] - noise[7:, :7] @ np.linalg.solve(noise[:7, :7], noise[:7, 7:]))
    ranked = rd.suggest(posterior, t=NEW).sort_values("t")
    assert (np.abs(ranked["information_bits"] - np.log2(sd**2 / left) / 2) < 4 * ranked["error_bits"] + 0.005).all()


def test_readings_of_another_site_tell_nothing_of_a_new_ones_noise():
    observe = "y ~ normal(m, 1, correlation=exp(-lag(t)/tau)*(lag(site) == 0))"
    data = rd.Data({"t": [0, 0], "site": ["a", "c"], "y": [2, -1]}, observe=observe)
    posterior = rd.fit(rd.Problem(parameters={"m": "normal(0, 1e-6)", "tau": "uniform(0.999, 1.001)"}, data=data))
    found = posterior.predict(t=0.5, site=["a", "b", "c"])
    np.testing.assert_allclose(found["reading_mean"], np.exp(-0.5) * np.array([2, 0, -1]), atol=0.07)


def test_a_table_refuses_a_condition_that_its_runs_do_not_resolve():
    a, x = (each.ravel() for each in np.meshgrid(np.linspace(0, 2, 9), [1, 2, 3, 40]))
    model = {"table": {"a": a, "x": x, "u": np.where(x < 9, a * x, np.sin(a * x))}, "conditions": "x", "outputs": "u"}
    data = rd.Data({"x": [1, 2], "y": [1.1, 2.2]}, observe="y ~ normal(u, 0.02)")
    posterior = rd.fit(rd.Problem(parameters={"a": "uniform(0, 2)"}, model=model, data=data))
    assert posterior.predict(x=[3])["curve_mean"][0] == pytest.approx(3.3, abs=0.005)
    with pytest.raises(rd.ProblemError, match="too far apart to predict at x = 40"):
        posterior.predict(x=[40])
