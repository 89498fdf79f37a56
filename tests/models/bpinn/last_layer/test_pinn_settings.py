"""The keys of `[pinn]`, and what the B-PINN refuses or owns up to."""

import numpy as np
import pytest
from numpy import pi, sin
from pinn_kit import GRID, assert_matches, distance, normal_log_likelihoods, problem

import retrodict as rd
from retrodict.inference.setup import assemble
from retrodict.models.bpinn.last_layer import output_layer
from retrodict.models.kinds import build_model
from retrodict.runtime.context import Context

X = np.linspace(0.1, 0.9, 9)
SEEN = sin(pi * X) / (0.8 * pi**2) + 0.04 * np.random.default_rng(1).standard_normal(9)
EXACT = normal_log_likelihoods(sin(pi * X) / (GRID[:, None] * pi**2), SEEN, 0.04)
EQUATION = "-k*d(u, x, x) = sin(pi*x)"


def rod(equations=(EQUATION, "u = 0 at boundary"), **pinn):
    model = {"domain": {"x": [0, 1]}, "equations": list(equations)}
    return problem(model, {"x": X, "seen": SEEN}, "seen ~ normal(u, 0.04)", pinn=pinn)


@pytest.mark.parametrize(
    "pinn",
    [
        {"layers": [30]},
        {"layers": [20, 40], "activation": "sin"},
        {"layers": [30], "weight_sd": 2.0, "points": 40, "residual_sd": 0.01},
        {"points": 30},
        {"residual_sd": 0.01},
    ],
    ids=str,
)
def test_stated_settings_are_used_and_give_the_exact_posterior(pinn):
    posterior = rd.fit(rod(**pinn))
    assert_matches(posterior, EXACT)
    reported = posterior.info["model"]
    assert all(reported[key] == pinn[key] for key in {"layers", "activation", "residual_sd"} & set(pinn))


def test_an_ansatz_stands_in_for_conditions():
    assert_matches(rd.fit(rod([EQUATION], ansatz={"u": "x*(1 - x)*net"})), EXACT)


def test_the_penalty_form_is_biased_and_says_so():
    posterior = rd.fit(rod(physics="penalty"))
    assert distance(posterior["k"], EXACT) > 1
    assert "penalty" in [finding.kind for finding in posterior.findings]
    assert posterior.log_evidence is None


def test_a_network_that_cannot_represent_the_state_is_not_converged():
    posterior = rd.fit(rod(["-k*d(u, x, x) = 50*sin(7*pi*x)", "u = 0 at boundary"], layers=[3]))
    assert not posterior.converged
    assert "cannot represent the state" in posterior.findings[0].message


def test_too_few_points_are_caught_between_them():
    posterior = rd.fit(rod(["-k*d(u, x, x) = 50*sin(7*pi*x)", "u = 0 at boundary"], layers=[40], points=4))
    assert not posterior.converged


def test_a_stated_residual_sd_is_noise_in_the_equation():
    """For u' = k, errors of sd s at n points add up to about s/sqrt(n) in u(1)."""
    model = {"domain": {"x": [0, 1]}, "equations": ["d(u, x) = k", "u = 0 at x = 0"]}
    stated = problem(
        model, {"x": [1.0], "seen": [1.0]}, "seen ~ normal(u, 0.001)", pinn={"points": 25, "residual_sd": 0.05}
    )
    assert rd.fit(stated)["k"].std() == pytest.approx(0.05 / 5, rel=0.1)


def test_the_summary_reports_the_deterministic_fit_and_the_unseen_residuals():
    posterior = rd.fit(rod())
    reported = posterior.info["model"]
    best = GRID[np.argmax(EXACT - (np.log(GRID) / 0.3) ** 2 / 2)]
    assert abs(reported["point_estimate"]["k"] - best) < 0.15 * posterior["k"].std()
    assert [line["relative"] < 1e-4 for line in reported["unseen_residuals"].values()] == [True, True]
    assert len(posterior.result.record["loss"]) > 1


def test_the_same_seed_gives_the_same_draws():
    np.testing.assert_array_equal(rd.fit(rod(), seed=3)["k"], rd.fit(rod(), seed=3)["k"])


def test_the_state_can_be_had_at_any_values_without_a_fit():
    stated, k = rod(), np.array([0.3, 1.0, 4.0])
    setup = assemble(stated, build_model(stated))
    (state,) = setup.model.bind(setup.likelihood.probes, setup, {}, Context())({"k": k}, np)
    np.testing.assert_allclose(state, sin(pi * X) / (k[:, None] * pi**2), rtol=1e-6)
    with pytest.raises(rd.ProblemError, match="prior of k"):
        setup.model.bind(setup.likelihood.probes, setup, {}, Context())({"k": -k}, np)


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        (rod(["-d(where(x < 0.5, k, 1)*d(u, x), x) = 1", "u = 0 at boundary"]), "line 1.*step inside d"),
        (rod(["d(u, x) = log(-1 - u^2)*k", "u = 0 at x = 0"]), "finds no state"),
        (rod(layers=[5000], points=100_000), "past its limit"),
    ],
)
def test_what_cannot_be_solved_is_refused(stated, words):
    with pytest.raises(rd.ProblemError, match=words):
        rd.fit(stated)


def test_threads_change_no_number(monkeypatch):
    monkeypatch.setattr(output_layer, "THREADED_ENTRIES", 0)
    monkeypatch.setattr(output_layer, "BATCH_ENTRIES", 1)
    rng = np.random.default_rng(0)
    x, t = rng.random((2, 60))
    equations = ["d(u, t) = 0.01*k*d(u, x, x) + u*(1 - u)", "u = exp(-200*(x - 0.5)^2) at t = 0", "u = 0 at boundary"]
    model = {"domain": {"x": [0, 1], "t": [0, 1]}, "states": ["u"], "equations": equations, "method": "pinn"}
    data = rd.Data({"x": x, "t": t, "y": np.exp(-30 * (x - 0.5) ** 2) / 2}, observe="y ~ normal(u, 0.1)")
    stated = rd.Problem(parameters={"k": "lognormal(0, 0.3)"}, model=model, data=data)
    alone, shared = (rd.fit(stated, workers=workers) for workers in (1, 3))
    assert np.array_equal(alone["k"], shared["k"])
