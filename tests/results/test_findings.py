from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal

import retrodict as rd
from retrodict.engines.optimise.separation import modes_finding

X = np.linspace(0, 4, 80)
WIDE = {"a": "normal(0, 5)", "b": "normal(0, 5)"}
MISFITS = {"misfit", "correlated_residuals", "outlier", "uncertainty_too_small", "uncertainty_too_large"}


def noise(seed=0):
    return 0.1 * np.random.default_rng(seed).standard_normal(len(X))


def found(y, observe="y ~ normal(a + b*x, 0.1)", parameters=WIDE, **options):
    posterior = rd.fit(
        rd.Problem(parameters=parameters, data=rd.Data({"x": X, "y": y}, observe=observe)), ess=500, **options
    )
    assert posterior.converged
    return {finding.kind: finding.message for finding in posterior.findings}


def test_a_right_model_has_no_findings():
    assert found(1 + 2 * X + noise()) == {}


def test_a_missing_term_is_a_misfit_even_if_the_noise_is_free_to_hide_it():
    y = 1 + 2 * X + 0.2 * X**2 + noise()
    assert set(found(y)) == {"misfit"}
    assert "along x" in found(y, "y ~ normal(a + b*x, s)", WIDE | {"s": "halfnormal(1)"})["misfit"]


@pytest.mark.parametrize(("factor", "kind"), [(2, "uncertainty_too_small"), (0.4, "uncertainty_too_large")])
def test_wrong_uncertainties_are_told_from_a_misfit(factor, kind):
    assert set(found(1 + 2 * X + factor * noise())) == {kind}


def test_correlated_residuals_are_found_unless_they_are_modelled():
    y = 1 + 2 * X + signal.lfilter([0.8], [1, -0.6], noise())
    assert set(found(y)) == {"correlated_residuals"}
    assert found(y, "y ~ normal(a + b*x, 0.1, correlation=exp(-lag(x)/tau))", WIDE | {"tau": "lognormal(-2, 1)"}) == {}


def test_an_outlier_is_named_by_row_unless_the_noise_expects_it():
    y = 1 + 2 * X + noise() + 0.9 * (np.arange(80) == 17)
    assert set(findings := found(y)) == {"outlier"}
    assert "row 18 (+" in findings["outlier"]
    assert "row 18 (+" in found(y, "y ~ normal(a + b*x, s)", WIDE | {"s": "halfnormal(1)"})["outlier"]
    assert found(y, "y ~ student_t(2, a + b*x, s)", WIDE | {"s": "halfnormal(1)"}) == {}


def test_a_prior_that_cuts_is_named_with_its_edge():
    y = 1 + 2 * X + noise()
    assert "b runs into the edge of its prior at 2" in found(y, parameters=WIDE | {"b": "uniform(0, 2)"})["prior_cuts"]
    assert found(y, parameters=WIDE | {"b": "uniform(0, 2.1)"}) == {}


def test_a_prior_that_dominates_or_conflicts_is_named():
    y = 1 + 2 * X + noise()
    assert "narrow b," in found(y, parameters=WIDE | {"b": "normal(2, 0.001)"})["prior_dominates"]
    assert "posterior of b" in found(y, parameters=WIDE | {"b": "normal(0, 0.4)"})["prior_conflict"]


def test_an_inseparable_combination_is_named():
    parameters = {"a": "normal(0, 5)", "p": "lognormal(0, 1)", "q": "lognormal(0, 1)"}
    assert "the data fix p*q far" in found(1 + 2 * X + noise(), "y ~ normal(a + p*q*x, 0.1)", parameters)["correlated"]
    three = WIDE | {"c": "normal(0, 5)", "e": "normal(0, 5)"}
    assert (
        "fix a + c - 2*e far" in found(1 + 2 * X + noise(), "y ~ normal(a + c - 2*e + b*x, 0.1)", three)["correlated"]
    )


@pytest.mark.parametrize("engine", ["smc", "grid"])
def test_several_modes_are_reported(engine):
    assert set(found(1 + 2 * X + noise(), "y ~ normal(a + b^2*x, 0.1)", engine=engine)) - {"symmetry"} == {"modes"}


def test_failures_that_border_the_posterior_are_reported():
    assert "border" in found(1 + 2 * X + noise(), "y ~ normal(a + b*x + 0.001*sqrt(2 - b), 0.1)")["failed_runs"]


@pytest.mark.parametrize(
    ("observe", "extra"),
    [
        ("y ~ normal(a*exp(-b*x), 0.1)", {}),
        ("y ~ lognormal(log(a) - b*x, s)", {"s": "lognormal(-2, 0.5)"}),
        ("y ~ poisson(10*a*exp(-b*x))", {}),
        ("y ~ normal(a*exp(-b*x), 0.1, censored_below=0.3)", {}),
    ],
)
@pytest.mark.parametrize("count", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_right_models_seldom_get_a_misfit_finding(observe, extra, count):
    alarms = 0
    for seed in range(count):
        data = rd.Data({"x": np.linspace(0, 4, [10, 30, 100][seed % 3])}, observe=observe)
        problem = rd.Problem(parameters={"a": "lognormal(1, 0.3)", "b": "lognormal(-0.5, 0.3)"} | extra, data=data)
        findings = rd.fit(rd.simulate(problem, seed=seed).problem, ess=200).findings
        alarms += any(finding.kind in MISFITS for finding in findings)
    # At a true rate of 1 in 10, a short run has more than 4 alarms in 15 about once in a hundred times.
    assert alarms <= (4 if count == 15 else count // 10)


def test_what_a_flexible_fit_leaves_of_the_noise_is_no_pattern():
    """Each pair's own unknown absorbs the difference within it, so the residuals are smoother than the noise was."""
    table = {"x": np.arange(32), "pair": np.arange(32) // 2}
    problem = rd.Problem(
        parameters={"a": "normal(0, 1)", "step": {"prior": "normal(0, 1)", "per": "pair"}},
        data=rd.Data(table, observe="y ~ normal(a + step*cos(pi*x), 0.1)"),
    )
    fits = [rd.fit(rd.simulate(problem, seed=seed).problem, ess=200) for seed in range(12)]
    assert all(fit.converged for fit in fits)
    assert sum(any(finding.kind in MISFITS for finding in fit.findings) for fit in fits) <= 1
    made = rd.simulate(problem, seed=0).tables[0]
    bent = rd.Data(made.assign(y=made["y"] + 0.3 * np.sin(made["x"] / 5)), observe=problem.data[0].observe)
    assert "misfit" in [finding.kind for finding in rd.fit(problem.replace(data=bent), ess=200).findings]


def test_a_resampled_tail_is_not_taken_for_a_mode(straight_fit):
    target, rng = SimpleNamespace(prior=straight_fit.result.setup.prior), np.random.default_rng(0)
    for _ in range(40):
        z = rng.standard_normal((3000, 2)) * [1, 0.01]
        weights = np.exp(0.3 * z[:, 0] ** 2 * (z[:, 0] > 0))
        assert modes_finding(target, rng.choice(z, 6000, p=weights / weights.sum())) == []
