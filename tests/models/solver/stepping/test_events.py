"""Switches that depend on a state, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from solver_kit import Solved

import retrodict as rd
from retrodict.models.solver.sensitivities import Directions
from retrodict.models.solver.stepping import integration
from retrodict.models.solver.stepping.tableaux import RODAS5P, TSIT5

T = np.linspace(0, 10, 21)
ANY = "normal(0, 1)"


@pytest.fixture(params=[TSIT5, RODAS5P], ids=["explicit", "implicit"])
def each_method(request, monkeypatch):
    monkeypatch.setattr(integration, "_ATTEMPTS", [(request.param, 1.0)])


@pytest.mark.parametrize(
    ("pulse", "area"),
    [
        ("where(3.3 < a < 3.300001, 1e6, 0)", 1),
        ("1e5*(abs(a - 3.3) < 1e-5)", 2),
        ("1e3*((a - 3.3)^2 < 1e-6)", 2),
        ("1e4*(mod(a - 0.1, 1.5) < 1e-4)", 7),
        ("floor(a) + ceil(a) + sign(a - 3)", 104),
        ("sin(200*pi*a) > 0.99", 10 * np.arccos(0.99) / np.pi),
        ("max(0, 1 - 1e4*abs(a - 3.3))*1e4", 1),
        ("min(a, t/2 + 1)", 34),
        ("1e3*f(a)", 1),
    ],
)
def test_no_window_of_a_state_is_stepped_over(pulse, area):
    table = {"s": [0, 4, 4.001, 11], "f": [0, 1, 0, 0]}
    inputs = {"f": {"file": table, "over": "s", "value": "f", "interpolate": "step"}}
    lines = [f"d(u, t) = {pulse}", "d(a, t) = 1", "u(0) = 0", "a(0) = 0"]
    assert Solved({"t": [0, 10]}, ["u", "a"], lines, inputs=inputs)("u", t=10)[0, 0] == pytest.approx(area, rel=1e-6)


def test_a_kink_that_acts_only_near_peaks(each_method):
    lines = ["d(a, t, t) = -a", "a(0) = 0", "d(a, t) = 1 at t = 0", "d(u, t) = max(a - 0.999, 0)", "u(0) = 0"]
    area = 2 * (np.sqrt(1 - 0.999**2) - 0.999 * np.arccos(0.999))
    found = Solved({"t": [0, 10]}, ["u", "a"], lines)("u", t=[1, 5, 10], refinement=10)
    assert_allclose(found[0] / area, [0, 1, 2], atol=1e-3)


def test_derivatives_hold_the_movement_of_a_switch(each_method):
    lines = ["d(u, t) = -where(u > c, a, 0.1)*u", "u(0) = 1"]
    ode = Solved({"t": [0, 10]}, ["u"], lines, parameters={"a": ANY, "c": ANY})
    a, c = np.random.default_rng(0).uniform(0.3, 0.7, (2, 19, 1))
    when = -np.log(c) / a
    u = np.where(when > T, np.exp(-a * T), c * np.exp(-0.1 * (T - when)))
    together = ode("u", values={"a": a[:, 0], "c": c[:, 0]}, t=T)
    assert_allclose(together, u, atol=1e-5)
    assert_array_equal(ode("u", values={"a": a[3], "c": c[3]}, t=T), together[3:4])
    slopes = Directions(ode.solver).at(np.hstack([a, c]), 1)[1]
    assert_allclose(slopes[:, 0], u * np.where(when > T, -T, -0.1 * when / a), atol=1e-4)
    assert_allclose(slopes[:, 1], u * np.where(when > T, 0, (1 - 0.1 / a) / c), atol=1e-4)


def test_derivatives_through_many_events_and_a_moving_stop():
    lines = ["d(u, t, t) = -(t > s)*g*sign(u)", "u(0) = h", "d(u, t) = 0 at t = 0"]
    ode = Solved({"t": [0, 10]}, ["u"], lines, parameters=dict.fromkeys("ghs", ANY))

    def exact(g, h, s):
        fall = np.sqrt(2 * h / g)
        half_turns = np.round(np.maximum(T - s, 0) / 2 / fall)
        return (-1) ** half_turns * (h - g / 2 * (np.maximum(T - s, 0) - 2 * fall * half_turns) ** 2)

    point = np.array([9.8, 0.3, 1.23])
    ode("u", values=dict(zip("ghs", point[:, None], strict=True)), t=T)
    found, slopes = Directions(ode.solver).at(point[None], 1)
    assert_allclose(found[0], exact(*point), atol=1e-9)
    expected = [(exact(*point + step) - exact(*point - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert_allclose(slopes[0], expected, rtol=1e-3, atol=1e-4)


def test_a_dose_may_carry_a_state_across_its_switch(each_method):
    ode = Solved({"t": [0, 10]}, ["u"], ["d(u, t) = -(u > 1)", "u(0) = 0", "u += 3 at t = 2.2"])
    assert_allclose(ode("u", t=T)[0], (T > 2.2) * np.maximum(5.2 - T, 1), atol=1e-9)


@pytest.mark.parametrize(
    "rate", ["sqrt(max(u - 1, 0))", "where(u > 1, sqrt(u - 1), 0)", "sign(u - 1)*sqrt(abs(u - 1))"]
)
def test_a_state_may_come_to_rest_on_a_kink(rate):
    ode = Solved({"t": [0, 10]}, ["u"], [f"d(u, t) = -k*{rate}", "u(0) = 2"], parameters={"k": ANY})
    k = np.linspace(0.1, 3, 30)[:, None]
    assert_allclose(ode("u", values={"k": k[:, 0]}, t=T), 1 + np.maximum(1 - k * T / 2, 0) ** 2, atol=1e-4)


def test_sliding_is_given_up_within_a_few_steps():
    ode = Solved({"t": [0, 10]}, ["u"], ["d(u, t) = h*(u < 1) - u", "u(0) = 0"], parameters={"h": ANY})
    found = ode("u", values={"h": [0.5, 3]}, t=T)
    assert_allclose(found[0], 0.5 - 0.5 * np.exp(-T), atol=1e-5)
    assert np.isnan(found[1]).all() and ode.gave_up.tolist() == [False, True]
    backend = ode.solver.backend
    records = backend._run({"h": np.array([3.0])}, 1, backend._trial, ode.solver.threads)[1]
    assert records[0, integration.NUM_STEPS] < 100


@pytest.mark.parametrize("window", ["50 < v < 50.1", "abs(v - 50.05) < 0.05", "(v - 50.05)^2 < 0.05^2"])
def test_no_cell_is_stepped_over_a_window(window):
    lines = ["d(v, t) = 0.1*d(v, x, x) - 10", f"d(u, t) = 100*({window})", "d(v, x) = 0 at boundary"]
    pde = Solved({"x": [0, 1], "t": [0, 10]}, ["u", "v"], [*lines, "v = 100 at t = 0", "u = 0 at t = 0"])
    assert pde("u", x=0.3, t=10, refinement=1)[0, 0] == pytest.approx(1, abs=0.01)


def test_a_pde_with_a_switch_on_its_state_offers_no_gradient():
    lines = ["d(u, t) = 0.1*d(u, x, x) - 2*(u > c)", "u = 1 at t = 0", "d(u, x) = 0 at boundary"]
    model = {"domain": {"x": [0, 1], "t": [0, 1]}, "states": ["u"], "equations": lines}
    data = rd.Data({"x": [0.3], "t": [0.4], "y": [0.5]}, observe="y ~ normal(u, 0.1)")
    function = rd.log_likelihood(rd.Problem(parameters={"c": "uniform(0, 1)"}, model=model, data=data))
    assert function({"c": 0.4}) - function({"c": 0.5}) == pytest.approx(-0.5, abs=0.02)
    with pytest.raises(rd.ProblemError, match="no gradient"):
        function.gradient({"c": 0.4})
