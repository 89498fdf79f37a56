"""No finding advises what the problem already does, or what would be refused."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import retrodict as rd
from retrodict.engines.grid import adaptive
from retrodict.engines.importance.engine import Smc
from retrodict.models.solver import fit as solver_fit

X = np.linspace(0, 4, 80)
NOISE = 0.1 * np.random.default_rng(0).standard_normal(80)
DRIFTING = 1 + 2 * X + signal.lfilter([0.8], [1, -0.6], NOISE)


def advice(kind, y, noise, x=X, **more):
    data = rd.Data({"x": x, "y": y}, observe=f"y ~ {noise}")
    posterior = rd.fit(rd.Problem(parameters={"a": "normal(1, 1)", "b": "normal(2, 1)"} | more, data=data), ess=300)
    return next(finding.message for finding in posterior.findings if finding.kind == kind)


@pytest.mark.parametrize(
    "noise", ["student_t(50, a + b*x, 0.1)", "normal(a + b*x, 0.1, correlation=exp(-lag(x)/0.001))"]
)
def test_student_t_is_not_advised_where_it_is_used_or_barred(noise):
    assert "student_t" not in advice("outlier", 1 + 2 * X + NOISE + 0.9 * (np.arange(80) == 17), noise)


@pytest.mark.parametrize(
    "noise",
    ["student_t(9, a + b*x, 0.1)", "normal(a + b*x, 0.1, lower=0)", "normal(a + b*x, 0.1, correlation=0.01^lag(99*x))"],
)
def test_correlation_is_not_advised_where_it_is_stated_or_barred(noise):
    assert "correlation=" not in advice("correlated_residuals", DRIFTING, noise)


def test_the_correlation_advised_for_replicates_is_accepted():
    x = X[::2].repeat(2)
    y, noise = DRIFTING + 2 * (x - X), "normal(a + b*x, 0.1{})"
    option = re.search(r"correlation=\S+", advice("correlated_residuals", y, noise.format(""), x))[0]
    data = rd.Data({"x": x, "y": y}, observe="y ~ " + noise.format(f", {option}"))
    parameters = {"a": "normal(1, 1)", "b": "normal(2, 1)", "tau": "lognormal(-2, 1)"}
    assert rd.fit(rd.Problem(parameters=parameters, data=data), ess=300).converged


def test_the_advice_on_scatter_follows_what_is_unknown():
    y, kind = 1 + 2 * X + 3 * NOISE, "uncertainty_too_small"
    assert advice(kind, y, "normal(a + b*x, s)", s="uniform(0.01, 0.1)").endswith("Widen the prior of s.")
    assert "write s_noise*(0.1)" in advice(kind, y, "normal(a + b*x + s, 0.1)", s="normal(0, 1)")
    counts = np.random.default_rng(0).negative_binomial(5, 0.1, 80)
    assert "write s*(500)" in advice(kind, counts, "negative_binomial(45*exp(a - 1 + 0*b), 500)")
    assert "negative_binomial" not in advice(kind, counts, "binomial(200, logistic(a - b))")


def test_another_engine_is_advised_only_if_it_would_serve_and_has_not_failed(straight, monkeypatch):
    def message(engine):
        return rd.fit(straight.problem(engine=engine)).findings[0].message

    monkeypatch.setattr(adaptive, "PARETO_K_LIMIT", -np.inf)
    coarse = {"name": "grid", "min_width": {"a": 5, "b": 5}}
    assert message(coarse).endswith('Lower or remove min_width. Or set name = "smc" in [engine].')
    run = Smc.run
    with monkeypatch.context() as patch:
        patch.setattr(Smc, "run", lambda *args: replace(run(*args), faults=["Failed."], alternatives=["smc", "grid"]))
        assert message({"name": "smc"}) == 'Failed. Or set name = "grid" in [engine].'
    monkeypatch.setattr(Smc, "refuses", lambda *_: "Too many unknowns.")
    assert "smc" not in message(coarse)


@pytest.mark.parametrize(("conductivity", "is_advised"), [("k", True), ("where(x < 0.5, k, 1)", False)])
def test_the_network_is_advised_only_if_it_takes_the_equations(conductivity, is_advised, monkeypatch):
    monkeypatch.setattr(solver_fit, "finer", lambda *_: None)
    equations = [f"d({conductivity}*d(u, x), x) = 900*u", "u = 1 at boundary"]
    problem = rd.Problem(
        parameters={"k": "lognormal(0, 0.1)"},
        model={"domain": {"x": [0, 1]}, "states": ["u"], "equations": equations},
        data=rd.Data({"x": [0.05], "y": [0.223]}, observe="y ~ normal(u, 0.001)"),
    )
    message = rd.fit(problem, ess=100).findings[0].message
    assert "at its finest" in message and "switch" not in message and ('"pinn"' in message) == is_advised
