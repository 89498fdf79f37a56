import numpy as np
import pytest

import retrodict as rd


def rod(**more):
    x = np.linspace(0.1, 0.9, 9)
    y = np.sin(np.pi * x) / (0.7 * np.pi**2) + 0.003 * np.random.default_rng(0).standard_normal(9)
    model = {"domain": {"x": [0, 1]}, "states": ["u"], "equations": ["-k*d(u, x, x) = sin(pi*x)", "u = 0 at boundary"]}
    data = rd.Data({"x": x, "y": y}, observe="y ~ normal(u, 0.003)")
    return rd.Problem(parameters={"k": "lognormal(0, 0.5)"}, model=model, data=data, **more)


def test_an_audit_finds_the_default_network_right_and_a_slack_one_wrong():
    agreed = rd.fit(rod(), audit=True).info
    assert (agreed["method"], agreed["audit"]["method"]) == ("solver", "pinn")
    assert agreed["audit"]["differences"]["k"]["largest"] < 0.3
    slack = rd.fit(rod(pinn={"points": 15, "residual_sd": 0.2}), audit=True).info
    assert slack["audit"]["differences"]["k"]["sd_ratio"] < 0.6
    assert any("Trust the solver" in finding["message"] for finding in slack["findings"])


def test_an_audit_needs_equations(straight):
    with pytest.raises(rd.ProblemError, match="needs a \\[model\\] with equations"):
        rd.fit(straight.problem(), audit=True)
