"""Problems on which an emulator could be accurate where it has looked, and still be wrong."""

from dataclasses import replace

import numpy as np
import pytest
from emulator_kit import ALLOWED, Enzyme, log_normal, quadrature, said, worst_shift

import retrodict as rd
from retrodict.engines.importance.engine import Smc

X = np.linspace(0, 10, 40)


def peak(centre, width=0.5):
    return np.exp(-(((X - centre) / width) ** 2) / 2)


def fitted(function, priors, truth, sd, seed=0, **engine):
    y = function(*truth) + sd * np.random.default_rng(1).standard_normal(len(X))
    problem = rd.Problem(
        parameters=priors,
        model={"function": function, "outputs": ["u"]},
        data=rd.Data({"x": X, "y": y}, observe=f"y ~ normal(u, {sd})"),
        engine={"name": "emulator", **engine},
    )
    return rd.fit(problem, seed=seed, workers=1), y


def exact_in_one(function, y, sd, low, high):
    """A grid, the mass at each of its points, and the log evidence."""
    a = np.linspace(low, high, 20_001)
    logs = log_normal(y, function(a[:, None]), sd)
    mass = np.exp(logs - logs.max())
    return a, mass / mass.sum(), logs.max() + np.log(mass.mean())


def test_peaks_swap_together_with_their_heights():
    def spectrum(c1, A1, c2, A2, x=X):
        return A1 * peak(c1, 1) + A2 * peak(c2, 1)

    priors = {"c1": "uniform(0, 10)", "A1": "uniform(0.5, 3)", "c2": "uniform(0, 10)", "A2": "uniform(0.5, 3)"}
    posterior, _ = fitted(spectrum, priors, (3, 1, 7, 2), 0.05)
    assert posterior.converged
    assert "c1 with c2" in said(posterior, "symmetry")
    first = posterior["c1"] < posterior["c2"]
    assert first.mean() == pytest.approx(0.5, abs=0.04)
    assert [posterior["A1"][first].mean(), posterior["A1"][~first].mean()] == pytest.approx([1, 2], abs=0.06)


def test_a_mirror_image_that_fits_less_well_gets_its_own_weight():
    def decay(a, x=X):
        return np.exp(-(a**2) * X / 4) + 0.008 * a * np.cos(X)

    posterior, y = fitted(decay, {"a": "uniform(-2, 2)"}, (1.0,), 0.05)
    a, mass, log_evidence = exact_in_one(decay, y, 0.05, -2, 2)
    assert 0.1 < abs(mass[a > 0].sum() - 0.5) < 0.45
    assert posterior.converged
    assert np.mean(posterior["a"] > 0) == pytest.approx(mass[a > 0].sum(), abs=0.04)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.1)


def test_draws_that_miss_a_mode_of_the_runs_are_not_converged(monkeypatch):
    run = Smc.run

    def one_sided(engine, target, context):
        draws = run(engine, target, context)
        return replace(draws, z=np.abs(draws.z))

    monkeypatch.setattr(Smc, "run", one_sided)
    posterior, _ = fitted(lambda a, x=X: np.exp(-(a**2) * X / 4), {"a": "uniform(-2, 2)"}, (1.0,), 0.05)
    assert "missed a mode" in said(posterior, "not_converged")


def wave(a, x=X):
    return np.sin(a * X)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_narrow_period_is_found(seed):
    posterior, y = fitted(wave, {"a": "uniform(0.5, 11)"}, (7.3,), 0.2, seed)
    a, mass, log_evidence = exact_in_one(wave, y, 0.2, 0.5, 11)
    assert posterior.converged
    assert posterior["a"].mean() == pytest.approx(mass @ a, abs=0.002)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.1)


def test_a_good_fit_is_not_converged_while_other_regions_are_open():
    """The readings have many aliases in this prior, and the start gives away only one."""
    posterior, _ = fitted(wave, {"a": {"prior": "uniform(0.5, 100)", "start": 7.3}}, (7.3,), 0.2, max_runs=64)
    assert not posterior.converged
    assert "Narrow" in said(posterior, "not_converged")


@pytest.mark.parametrize(("sentinel", "cells"), [(-9999.0, 4), (0.0, slice(None)), (1e30, slice(10, None))])
def test_sentinels_are_set_aside_and_named(sentinel, cells):
    def rate(x, V, K):
        rates = V * x / (K + x)
        if int(K * 1e9) % 6 == 0:
            rates[cells] = sentinel
        return rates

    problem = Enzyme.problem("y ~ normal(rate, 0.03)", model={"function": rate, "outputs": ["rate"]})
    posterior = rd.fit(problem, workers=1)
    assert posterior.converged
    assert worst_shift(posterior, Enzyme.exact()) < ALLOWED
    assert f"gave {sentinel:g} " in said(posterior, "sentinels")


def test_zeros_below_a_threshold_are_the_models_own():
    def ramp(a, x=X):
        return np.maximum(a - 4, 0) * (1 + X)

    posterior, y = fitted(ramp, {"a": "uniform(0, 10)"}, (5.0,), 0.5)
    a, mass, _ = exact_in_one(ramp, y, 0.5, 0, 10)
    assert posterior.converged
    assert posterior["a"].mean() == pytest.approx(mass @ a, abs=0.002)
    assert not said(posterior, "sentinels")


def with_uniform_noise(half_width):
    y = 3 * Enzyme.x / (2 + Enzyme.x) + np.random.default_rng(0).uniform(-0.05, 0.05, 20)
    return rd.fit(Enzyme.problem(f"y ~ uniform(V*x/(K + x) - {half_width}, V*x/(K + x) + {half_width})", y)), y


def test_uniform_noise_matches_quadrature():
    posterior, y = with_uniform_noise(0.05)

    def log_density(v, k):
        within = (np.abs(y - v * Enzyme.x / (k + Enzyme.x)) < 0.05).all(-1)
        return np.where(within, -20 * np.log(0.1) - np.log(9.5 * 7.9), -np.inf)

    exact = quadrature(log_density, V=np.linspace(2.9, 3.1, 600), K=np.linspace(1.8, 2.2, 600))
    assert posterior.converged
    assert worst_shift(posterior, exact) < ALLOWED
    assert posterior.log_evidence == pytest.approx(exact["log_evidence"], abs=0.15)


def test_bounds_that_no_fit_can_meet_are_reported():
    assert "within the bounds of its noise" in said(with_uniform_noise(0.04)[0], "not_converged")
