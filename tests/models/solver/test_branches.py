"""Steady problems with several solutions, against closed forms."""

import re

import numpy as np
import pytest
from scipy.optimize import brentq

import retrodict as rd
from retrodict.models.solver.accuracy import LARGEST_SHIFT

X = np.linspace(0.1, 0.9, 9)
BRATU = ["d(u, x, x) + lam*exp(u) = 0", "u = 0 at boundary"]


def bratu(x, lam, is_upper):
    theta = brentq(lambda t: t - np.sqrt(2 * lam) * np.cosh(t / 4), *((4.8, 40) if is_upper else (0, 4.8)))
    return -2 * np.log(np.cosh((x - 0.5) * theta / 2) / np.cosh(theta / 4))


def upper(lam):
    return bratu(X, lam, True)


class Fitted:
    """Readings of `curve(lam)`, which is a closed form."""

    def __init__(self, curve, lam, of="u", noise="sigma", columns=None, equations=BRATU, options=None, **model):
        self.curve, self.noise, self.y = curve, noise, np.random.default_rng(0).normal(curve(lam), 0.03)
        parameters = {"lam": "uniform(0.1, 3.5)"} | ({"sigma": "loguniform(0.001, 10)"} if noise == "sigma" else {})
        data = rd.Data((columns or {"x": X}) | {"y": self.y}, observe=f"y ~ normal({of}, {noise})")
        model = {"domain": {"x": [0, 1]}, "states": ["u"], "equations": equations} | model
        self.posterior = rd.fit(rd.Problem(parameters=parameters, model=model, data=data), **(options or {}))
        self.on_branches = " ".join(each.message for each in self.posterior.findings if each.kind == "branch")

    def assert_right(self):
        lam = np.linspace(0.1, 3.5, 2000)
        squares = np.array([np.sum((self.curve(each) - self.y) ** 2) for each in lam])
        weights = squares ** (-len(self.y) / 2) if self.noise == "sigma" else np.exp(-squares / (2 * self.noise**2))
        mean, sd = np.average(lam, weights=weights), np.sqrt(np.cov(lam, aweights=weights, ddof=0))
        error = 4 / self.posterior.info["ess_target"] ** 0.5
        assert self.posterior.converged
        assert self.posterior["lam"].mean() == pytest.approx(mean, abs=(error + LARGEST_SHIFT) * sd)
        assert self.posterior["lam"].std() == pytest.approx(sd, rel=error)


def test_readings_on_the_upper_branch_are_fitted_stored_and_predicted_there(tmp_path):
    fitted = Fitted(upper, 1.5, options={"out": tmp_path, "report": False})
    fitted.assert_right()
    assert "lie on the one where u runs from 0 to 3.4" in fitted.on_branches
    predicted = rd.load(tmp_path).predict(x=[0.25, 0.5])["curve_mean"].to_numpy()
    assert predicted == pytest.approx(bratu(np.array([0.25, 0.5]), fitted.posterior["lam"].mean(), True), abs=0.003)


def test_readings_on_the_first_branch_stay_there_without_a_word():
    fitted = Fitted(lambda lam: bratu(X, lam, False), 2.5, noise=0.03)
    fitted.assert_right()
    assert not fitted.on_branches and "branch" not in fitted.posterior.result.state


def test_a_branch_is_found_from_readings_of_the_slope_alone():
    Fitted(lambda lam: (bratu(X + 1e-5, lam, True) - bratu(X - 1e-5, lam, True)) / 8e-5, 2, "d(u, x)/4").assert_right()


def test_each_experiment_keeps_its_own_branch():
    columns = {"x": np.tile(X, 2), "run": ["cold"] * 9 + ["hot"] * 9}
    fitted = Fitted(lambda lam: np.r_[bratu(X, lam, False), upper(lam)], 2, columns=columns, experiments="run")
    fitted.assert_right()
    predicted = fitted.posterior.predict({"x": [0.5, 0.5], "run": ["hot", "cold"]})["curve_mean"].to_numpy()
    lam = fitted.posterior["lam"].mean()
    assert predicted == pytest.approx([bratu(0.5, lam, True), bratu(0.5, lam, False)], abs=0.003)


def test_collocation_follows_a_branch_too():
    half = ["d(u, x, x) + lam*exp(u) = 0", "u = 0 at x = 0", "d(u, x) = 0 at x = 0.5"]
    Fitted(upper, 2, noise=0.03, equations=half, options={"ess": 200}).assert_right()


def test_a_mirror_branch_that_fits_as_well_is_named():
    well = ["0.01*d(u, x, x) + (u - 3)*(lam - (u - 3)^2) = 0", "d(u, x) = 0 at boundary"]
    fitted = Fitted(lambda lam: lam + 0 * X, 2, "(u - 3)^2", 0.03, equations=well)
    fitted.assert_right()
    assert "do not rule out another" in fitted.on_branches


def test_a_branch_that_ends_within_the_posterior_is_not_converged():
    """The upper solution of u^3 - 3u + lam = 0 meets the middle one at lam = 2, u = 1."""
    fold = ["d(u, x, x) = (u - 3)^3 - 3*(u - 3) + lam", "d(u, x) = 0 at boundary"]
    posterior = Fitted(lambda lam: 4 + 0 * X, 2, noise=0.5, equations=fold).posterior
    assert not posterior.converged and re.search("ends, or is lost|may end there", posterior.findings[0].message)
