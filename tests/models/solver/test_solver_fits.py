"""Whole fits through the solver, against posteriors found by quadrature of closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import erfc
from solver_kit import Solved
from target_kit import ready

import retrodict as rd
from retrodict.engines.importance.engine import Smc
from retrodict.models.solver.finite_volume import refinement
from retrodict.models.solver.surrogate import answer_many

HEAT = {
    "domain": {"x": [0, 10], "t": [0, 1]},
    "states": ["u"],
    "equations": ["d(u, t) = k*d(u, x, x)", "u = 0 at t = 0", "u = 1 at x = 0", "u = 0 at x = 10"],
}


def problem_and_quantiles(model, points, exact, sd, grid):
    """Readings at k = 0.5 with a uniform prior, and the exact posterior's quantiles and sd."""
    y = exact(0.5) + sd * np.random.default_rng(1).standard_normal(len(exact(0.5)))
    log_density = -0.5 * (((y - exact(grid[:, None])) / sd) ** 2).sum(1)
    weights = np.exp(log_density - log_density.max())
    quantiles = np.interp([0.05, 0.5, 0.95], (np.cumsum(weights) - weights / 2) / weights.sum(), grid)
    data = rd.Data(points | {"y": y}, observe=f"y ~ normal(u, {sd})")
    problem = rd.Problem(parameters={"k": "uniform(0.2, 1)"}, model=model, data=data)
    return problem, quantiles, (quantiles[2] - quantiles[0]) / 3.29


def heated():
    x, t = np.tile([0.1, 0.3, 0.6], 4), np.repeat([0.05, 0.1, 0.3, 1], 3)
    grid = np.linspace(0.45, 0.55, 4001)
    return problem_and_quantiles(HEAT, {"x": x, "t": t}, lambda k: erfc(x / np.sqrt(4 * k * t)), 0.002, grid)


def check(posterior, quantiles, sd):
    assert posterior.converged
    assert_allclose(np.quantile(posterior["k"], [0.05, 0.5, 0.95]), quantiles, atol=0.2 * sd, rtol=0)


def test_the_mesh_is_refined_until_the_posterior_is_right(tmp_path):
    problem, quantiles, sd = heated()
    posterior = rd.fit(problem)
    check(posterior, quantiles, sd)
    assert posterior.info["model"]["cells"]["x"] > 64
    posterior.save(tmp_path)
    assert rd.load(tmp_path).predict(x=[0.2], t=[0.5]).equals(posterior.predict(x=[0.2], t=[0.5]))


def test_a_mesh_that_cannot_be_refined_is_not_converged(monkeypatch):
    monkeypatch.setattr(refinement, "MAX_CELLS_ALONG", 64)
    problem, quantiles, sd = heated()
    posterior = rd.fit(problem)
    shift = abs(np.median(posterior["k"]) - quantiles[1]) / sd
    assert not posterior.converged
    assert 0.3 < shift < 1.5 * posterior.info["model"]["error_in_sds"]


def test_the_tolerance_is_tightened_for_very_precise_data():
    t = np.linspace(1, 20, 30)
    model = {"domain": {"t": [0, 20]}, "states": ["u"]}
    model["equations"] = ["d(u, t, t) = -k^2*u", "u = 1 at t = 0", "d(u, t) = 0 at t = 0"]
    grid = 0.5 + np.linspace(-2e-7, 2e-7, 4001)
    problem, quantiles, sd = problem_and_quantiles(model, {"t": t}, lambda k: np.cos(k * t), 1e-6, grid)
    posterior = rd.fit(problem)
    check(posterior, quantiles, sd)
    assert posterior.info["model"]["tolerance"] < 1e-7


def test_nuts_fits_an_ode_with_a_dose():
    t = np.linspace(0.5, 6, 12)
    model = {"domain": {"t": [0, 6]}, "states": ["u"]}
    model["equations"] = ["d(u, t) = -k*u", "u = 0 at t = 0", "u += 1 at t = 0", "u += 2 at t = 3"]

    def exact(k):
        return np.exp(-k * t) + 2 * (t >= 3) * np.exp(-k * (t - 3))

    problem, quantiles, sd = problem_and_quantiles(model, {"t": t}, exact, 0.05, np.linspace(0.2, 1, 4001))
    posterior = rd.fit(problem, engine="nuts", ess=2000, seed=1)
    assert posterior.info["engine"] == "nuts"
    check(posterior, quantiles, sd)


def test_a_forward_problem_needs_no_unknowns_and_no_data():
    posterior = rd.fit(rd.Problem(model=HEAT, define={"k": 0.5, "near": "u(x=0.1, t=0.05)"}))
    assert posterior.converged
    assert posterior["near"].mean() == pytest.approx(erfc(0.1 / np.sqrt(0.1)), abs=5e-4)


def test_giving_up_beside_the_posterior_is_not_converged():
    data = {"file": {"x": [0.5], "y": [1.1]}, "observe": "y ~ normal(u, 5)"}
    lines = ["d(u, x, x) + k*exp(u) = 0", "u = 0 at boundary"]  # There is no solution beyond k = 3.51.
    bratu = Solved({"x": [0, 1]}, ["u"], lines, parameters={"k": "normal(0, 1)"}, data=data)
    target = ready(bratu.problem)
    target.predict(np.array([[9.0]]))
    for highest, kind in [(1.0, "failed_runs"), (3.0, "not_converged")]:
        (finding,) = target.failures_at(np.random.default_rng(0).uniform(0, highest, (60, 1)))
        assert (finding.kind, "far from" in finding.message) == (kind, highest == 1.0)


@pytest.mark.parametrize(("spread", "most_solves"), [(0.05, 60), (3.0, 600)])
def test_many_predictions_are_interpolated_only_where_that_is_right(monkeypatch, spread, most_solves):
    ode = Solved({"t": [0, 9]}, ["u"], ["d(u, t) = k*cos(k*t)", "u(0) = 0"], parameters={"k": "normal(1, 3)"})
    t, k = np.linspace(0, 9, 10), 1 + spread * np.random.default_rng(0).standard_normal(500)
    ode("u", values={"k": k[:1]}, t=t)
    counts, solve = [], ode.solver.backend.solve
    monkeypatch.setattr(ode.solver.backend, "seconds", lambda refinement: 1.0)
    monkeypatch.setattr(
        ode.solver.backend, "solve", lambda values, *rest: counts.append(len(values["k"])) or solve(values, *rest)
    )
    assert_allclose(answer_many(ode.solver, {"k": k}, 1.0)[0], np.sin(k[:, None] * t), atol=0.01)
    assert sum(counts) <= most_solves


@pytest.mark.parametrize(("rate", "has_twin"), [("k", False), ("(0.5 + abs(k - 0.6) - 0.1)", True)])
def test_a_finer_mesh_searches_again_only_if_there_is_a_rival(rate, has_twin):
    equations = [HEAT["equations"][0].replace("k", rate), *HEAT["equations"][1:]]
    posterior = rd.fit(heated()[0].replace(model=HEAT | {"equations": equations}))
    assert posterior.converged and posterior.info["model"]["cells"]["x"] > 64
    assert bool(posterior.info["diagnostics"]["starts"]) == has_twin
    assert np.mean(posterior["k"] > 0.6) == pytest.approx(0.5 * has_twin, abs=0.03)


def test_a_solution_that_blows_up_cuts_the_posterior_exactly_there():
    """u = 1/(1 - a t) ends before the reading if a > 1, though only v = a t is read."""
    equations = ["d(u, t) = a*u^2", "u(0) = 1", "d(v, t) = a", "v(0) = 0"]
    model = {"domain": {"t": [0, 1]}, "states": ["u", "v"], "equations": equations}
    data = rd.Data({"t": [1.0], "y": [0.95]}, observe="y ~ normal(v, 0.1)")
    posterior = rd.fit(rd.Problem(parameters={"a": "uniform(0, 1.6)"}, model=model, data=data), seed=1)
    assert posterior.converged and "border the posterior" in str(posterior.findings)
    assert stats.kstest(posterior["a"], stats.truncnorm(-9.5, 0.5, 0.95, 0.1).cdf).statistic < 0.04


def test_a_poor_fit_is_not_repeated_where_the_cap_on_steps_has_cost_no_run(monkeypatch):
    rates, rounds, run = [f"k{index}" for index in range(6)], [], Smc.run
    monkeypatch.setattr(Smc, "run", lambda *args: rounds.append(args[1]) or run(*args))
    model = {"domain": {"t": [0, 1]}, "states": ["u"], "equations": [f"d(u, t) = {' + '.join(rates)}", "u(0) = 0"]}
    t, y = np.linspace(0.1, 1, 10), np.random.default_rng(0).normal(size=10)
    data = rd.Data({"t": t, "y": y}, observe="y ~ normal(u, 1)")
    posterior = rd.fit(rd.Problem(parameters=dict.fromkeys(rates, "normal(0, 0.1)"), model=model, data=data))
    assert posterior.converged and len(rounds) == 1
    assert sum(posterior[name] for name in rates).mean() == pytest.approx(t @ y / (t @ t + 1 / 0.06), abs=0.02)
