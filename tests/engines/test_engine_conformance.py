"""Every engine meets the same closed-form problems, with tolerances set by the errors that it states itself."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import special, stats

import retrodict as rd
from retrodict.fitting.choice import ENGINES

NUM_ERRORS = 4.5
"""About 400 comparisons are made, so a right engine then fails one in a few hundred runs."""
CHAINS = ("nuts", "hmc")
LEVELS = {"q025": 0.025, "q05": 0.05, "q50": 0.5, "q95": 0.95, "q975": 0.975}
X = np.linspace(1, 3, 12)
Y = 0.4 + 1.5 * X + 0.2 * np.random.default_rng(0).standard_normal(12)


@dataclass
class Known:
    problem: rd.Problem
    marginals: dict
    log_evidence: float


def line(stated_sd=0.2):
    design = np.column_stack([np.ones_like(X), X])
    covariance = np.linalg.inv(design.T @ design / 0.2**2 + np.eye(2) / 2**2)
    mean = covariance @ design.T @ Y / 0.2**2
    total = np.array([1, 2.0])
    problem = rd.Problem(
        parameters={"a": "normal(0, 2)", "b": "normal(0, 2)"},
        define={"middle": "a + 2*b"},
        data=rd.Data({"x": X, "y": Y}, observe=f"y ~ normal(a + b*x, {stated_sd})"),
    )
    marginals = {
        name: stats.norm(row @ mean, (row @ covariance @ row) ** 0.5)
        for name, row in zip(("a", "b", "middle"), (*np.eye(2), total), strict=True)
    }
    readings = stats.multivariate_normal(cov=2**2 * design @ design.T + 0.2**2 * np.eye(12))
    return Known(problem, marginals, readings.logpdf(Y))


def skewed_rate():
    counts = np.array([0.0, 2, 1])
    problem = rd.Problem(
        parameters={"rate": "gamma(1.5, 0.5)"}, data=rd.Data({"n": counts}, observe="n ~ poisson(rate)")
    )
    prior, posterior = stats.gamma(1.5, scale=2), stats.gamma(4.5, scale=1 / 3.5)
    return Known(
        problem, {"rate": posterior}, prior.logpdf(1) + stats.poisson(1).logpmf(counts).sum() - posterior.logpdf(1)
    )


def unknown_noise():
    """Flat in the level and in log sd, over ranges that cut off nothing: Student's t and an inverse gamma."""
    count, squares = len(Y), ((Y - Y.mean()) ** 2).sum()
    problem = rd.Problem(
        parameters={"level": "uniform(-50, 50)", "sd": "loguniform(0.01, 100)"},
        define={"precision": "1/sd^2"},
        data=rd.Data({"y": Y}, observe="y ~ normal(level, sd)"),
    )
    half = (count - 1) / 2
    marginals = {"level": stats.t(count - 1, Y.mean(), stats.sem(Y)), "precision": stats.gamma(half, scale=2 / squares)}
    log_integral = special.gammaln(half) - half * np.log(np.pi * squares) - np.log(2 * count**0.5)
    return Known(problem, marginals, log_integral - np.log(100 * np.log(1e4)))


def cut_by_prior():
    problem = rd.Problem(parameters={"a": "uniform(0, 5)"}, data=rd.Data({"y": [-0.1]}, observe="y ~ normal(a, 0.2)"))
    return Known(problem, {"a": stats.truncnorm(0.5, np.inf, -0.1, 0.2)}, np.log(stats.norm.sf(0.5) / 5))


def far_in_the_tail():
    problem = rd.Problem(
        parameters={"a": "normal(0, 1e-9)"}, data=rd.Data({"y": [9e-9]}, observe="y ~ normal(a, 1e-10)")
    )
    posterior = stats.norm(9e-9 / 1.01, 1e-10 / 1.01**0.5)
    return Known(problem, {"a": posterior}, stats.norm(0, 1e-9 * 1.01**0.5).logpdf(9e-9))


def faults(posterior, known):
    """Each way in which the fit is further from the truth than its own errors allow."""
    info, found = posterior.info, []
    # An emulator promises only that its own error moves no quantile by 0.1 sd.
    bias = 0.1 if info["engine"] == "emulator" else 0.0
    for name, exact in known.marginals.items():
        fitted = info["parameters"][name]
        error = NUM_ERRORS / fitted["ess"] ** 0.5
        tolerances = {
            "mean": (exact.mean(), error * exact.std()),
            "sd": (exact.std(), error * exact.std() * (exact.stats("k") + 2) ** 0.5 / 2),
        }
        for key, level in LEVELS.items():
            tolerances[key] = (exact.ppf(level), error * (level * (1 - level)) ** 0.5 / exact.pdf(exact.ppf(level)))
        found += [f"{name}.ess"] * (fitted["ess"] < 2000)  # A vague run must not pass.
        found += [
            f"{name}.{key}"
            for key, (truth, tolerance) in tolerances.items()
            if not abs(fitted[key] - truth) <= tolerance + bias * exact.std()
        ]
    if info["engine"] not in CHAINS:  # Chains give no evidence.
        error = info["log_evidence_error"]
        if error > 0.1 or abs(info["log_evidence"] - known.log_evidence) > NUM_ERRORS * error:
            found.append("evidence")
    return found


def combinations():
    """NUTS compiles for seconds, so by default it meets only two problems."""
    for engine in ENGINES:
        for build in (line, unknown_noise, skewed_rate, cut_by_prior, far_in_the_tail):
            slow = engine == "nuts" and build not in (line, unknown_noise)
            yield pytest.param(engine, build, id=f"{engine}-{build.__name__}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(("engine", "build"), list(combinations()))
def test_mean_spread_tails_and_evidence(engine, build):
    known = build()
    posterior = rd.fit(known.problem, engine=engine, seed=1)
    assert (posterior.converged, posterior.info["engine"]) == (True, engine)
    assert faults(posterior, known) == []


@pytest.mark.parametrize("engine", ENGINES)
def test_a_fit_with_misstated_noise_is_caught(engine):
    twin = line(stated_sd=0.14)
    found = faults(rd.fit(twin.problem, engine=engine, seed=1), twin)
    assert {"b.sd", "b.q025", "b.q975"} <= set(found)
    assert engine in CHAINS or "evidence" in found


@pytest.mark.parametrize("engine", [pytest.param(e, marks=[pytest.mark.slow] * (e == "nuts")) for e in ENGINES])
def test_two_modes_are_weighed_rightly_or_named_as_the_fault(engine):
    problem = rd.Problem(
        parameters={"a": "normal(0.5, 1)"}, data=rd.Data({"y": [1.0]}, observe="y ~ normal(a^2, 0.02)")
    )
    posterior = rd.fit(problem, engine=engine, seed=1)
    named = [found["kind"] for found in posterior.info["findings"] if "2 separate modes" in found["message"]]
    if engine in CHAINS:  # Chains cannot cross a valley of a thousand nats.
        assert not posterior.converged
        assert "not_converged" in named
        return
    assert posterior.converged
    assert named == ["modes"]
    error = (0.2 / posterior.info["parameters"]["a"]["ess"]) ** 0.5
    assert (posterior["a"] > 0).mean() == pytest.approx(special.expit(1), abs=NUM_ERRORS * error)
