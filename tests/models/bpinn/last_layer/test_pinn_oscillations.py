"""Frequencies that a coarse network would pass off as noise."""

import numpy as np
import pytest
from numpy import cos, pi, sin
from pinn_kit import free_log_likelihoods

import retrodict as rd

T = np.sort(np.random.default_rng(0).uniform(0, 15, 30))
NOISE = 0.1 * np.random.default_rng(1).standard_normal(len(T))


def fitted(equations, t, seen, noise="0.1", **parameters):
    model = {"domain": {"t": [0, 15]}, "states": "u", "equations": equations, "method": "pinn"}
    data = rd.Data({"t": t, "seen": seen}, observe=f"seen ~ normal(u, {noise})")
    return rd.fit(rd.Problem(parameters={"w": "uniform(0.5, 10)"} | parameters, model=model, data=data))


def test_fewer_than_two_readings_a_period_and_no_initial_condition():
    seen, grid = sin(8.3 * T + 1) + NOISE, np.linspace(8.25, 8.35, 401)
    covariances = [cos(w * (T[:, None] - T)) + 0.01 * np.eye(len(T)) for w in grid]
    exact = [
        free_log_likelihoods(np.zeros((1, 1)), seen, each)[0] - np.linalg.slogdet(each)[1] / 2 for each in covariances
    ]
    shares = np.exp(exact - np.max(exact))
    mean = np.average(grid, weights=shares)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=shares))
    posterior = fitted(["d(u, t, t) + w^2*u = 0"], T, seen)
    assert posterior.converged
    assert abs(posterior["w"].mean() - mean) < 0.15 * sd
    assert posterior["w"].std() == pytest.approx(sd, rel=0.07)


def test_the_frequency_of_a_forcing_is_found_though_the_noise_is_unknown():
    seen = 6 * (2 * sin(7.1 * T) - 7.1 * cos(7.1 * T)) / (4 + 7.1**2) + NOISE
    posterior = fitted(["d(u, t) + 2*u = 6*sin(w*t)"], T, seen, "s", s="loguniform(0.01, 2)")
    assert posterior.converged
    assert abs(posterior["w"].mean() - 7.1) < 3 * posterior["w"].std() < 0.02
    assert posterior["s"].mean() == pytest.approx(NOISE.std(), rel=0.15)


def test_exact_aliases_are_never_reported_as_one_frequency():
    t = np.linspace(0, 15, 16)
    posterior = fitted(["d(u, t, t) + w^2*u = 0"], t, sin(5.1 * t) + NOISE[:16])
    shares = [np.mean(np.abs(posterior["w"] - w) < 0.1) for w in (2 * pi - 5.1, 5.1, 4 * pi - 5.1)]
    assert not posterior.converged or min(shares) > 0.2


def test_a_frequency_outside_the_prior_is_not_converged():
    posterior = fitted(["d(u, t, t) + w^2*u = 0"], T, sin(8.3 * T + 1) + NOISE, w="uniform(0.5, 3)")
    assert not posterior.converged
    assert any("missed a frequency" in finding.message for finding in posterior.findings)


@pytest.mark.slow
def test_a_high_mode_of_a_string_with_no_initial_condition_is_not_taken_for_noise():
    """Each finer network admits more free modes, which move the noise a little, so the fit need not converge."""
    rng = np.random.default_rng(2)
    x, t = rng.random(200), 2 * rng.random(200)
    seen = sin(4 * pi * x) * cos(4 * pi * 2.2 * t + 0.4) + 0.1 * rng.standard_normal(200)
    equations = ["d(u, t, t) = c^2*d(u, x, x)", "u = 0 at boundary"]
    stated = rd.Problem(
        parameters={"c": "uniform(0.5, 3)", "s": "loguniform(0.01, 2)"},
        model={"domain": {"x": [0, 1], "t": [0, 2]}, "states": "u", "equations": equations},
        data=rd.Data({"x": x, "t": t, "seen": seen}, observe="seen ~ normal(u, s)"),
    )
    posterior = rd.fit(stated)
    assert posterior["s"].mean() == pytest.approx(0.1, rel=0.15)
    assert abs(posterior["c"].mean() - 2.2) < 3 * posterior["c"].std() < 0.02
