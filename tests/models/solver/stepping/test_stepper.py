"""The compiled time stepper, against SciPy's solvers and closed forms."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from solver_kit import Solved

from retrodict.language.parser import parse
from retrodict.language.program import Program
from retrodict.models.solver.sensitivities import Directions
from retrodict.models.solver.stepping import integration, jacobian
from retrodict.models.solver.stepping.tableaux import RODAS5P, TSIT5

# Rates, first values and times, as in Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.10.
STIFF = {
    "Robertson": (
        {"A": "-0.04*A + 1e4*B*C", "B": "0.04*A - 3e7*B^2 - 1e4*B*C", "C": "3e7*B^2"},
        [1, 0, 0],
        np.geomspace(1e-4, 1e7, 12),
    ),
    "HIRES": (
        {
            "a": "-1.71*a + 0.43*b + 8.32*c + 0.0007",
            "b": "1.71*a - 8.75*b",
            "c": "-10.03*c + 0.43*g + 0.035*h",
            "g": "8.32*b + 1.71*c - 1.12*g",
            "h": "-1.745*h + 0.43*p + 0.43*q",
            "p": "-280*p*r + 0.69*g + 1.71*h - 0.43*p + 0.69*q",
            "q": "280*p*r - 1.81*q",
            "r": "-280*p*r + 1.81*q",
        },
        [1, 0, 0, 0, 0, 0, 0, 0.0057],
        np.geomspace(0.1, 321.8122, 12),
    ),
    "Van der Pol": ({"u": "v", "v": "((1 - u^2)*v - u)/1e-6"}, [2, 0], np.linspace(0.25, 3, 12)),
    "Oregonator": (
        {"u": "77.27*(v + u*(1 - 8.375e-6*u - v))", "v": "(w - (1 + u)*v)/77.27", "w": "0.161*(u - w)"},
        [1, 2, 3],
        np.linspace(30, 360, 12),
    ),
}


def as_solved(rates, first, end):
    lines = [f"d({name}, t) = {rate}" for name, rate in rates.items()]
    lines += [f"{name}(0) = {value}" for name, value in zip(rates, first, strict=True)]
    return Solved({"t": [0, end]}, list(rates), lines)


@pytest.mark.parametrize("name", STIFF)
def test_standard_stiff_problems_match_scipy(name, monkeypatch):
    rates, first, times = STIFF[name]
    program = Program([parse(rate) for rate in rates.values()])
    exact = solve_ivp(
        lambda _, y: program(dict(zip(rates, y, strict=True))),
        (0, times[-1]),
        first,
        "LSODA",
        times,
        rtol=1e-11,
        atol=1e-16,
    ).y
    for limit in (None, "_MOST_UNROLLED", "_MOST_ENTRIES"):  # The sparse LU written out, then looped; the banded one.
        if limit:
            monkeypatch.setattr(jacobian, limit, 0)
        ode = as_solved(rates, first, times[-1])
        for refinement, tolerance in [(1, 1e-3), (30, 2e-6)]:
            found = [ode(state, t=times, refinement=refinement)[0] for state in rates]
            assert (np.abs(found - exact) <= tolerance * (np.abs(exact) + 1e-3 * np.abs(exact).max(1)[:, None])).all()


@pytest.mark.parametrize("method", [TSIT5, RODAS5P], ids=["explicit", "implicit"])
def test_steps_are_of_fifth_order_and_so_are_readings_between_them(method, monkeypatch):
    monkeypatch.setattr(integration, "_ATTEMPTS", [(method, 1e8)])  # No step is rejected.
    times, errors = np.linspace(0.01, 4, 301), []
    for num_steps in (200, 400):
        monkeypatch.setattr(integration, "_LEAST_FORCED_STEPS", num_steps)
        ode = Solved({"t": [0, 4]}, ["u"], ["d(u, t) = -u^2*(2*cos(2*t) + 1)", "u(0) = 1"])
        errors.append(np.sqrt(np.mean((ode("u", t=times, refinement=1) - 1 / (1 + times + np.sin(2 * times))) ** 2)))
    assert 4.7 < np.log2(errors[0] / errors[1]) < 6


def switching_stiffness():
    lines = ["d(u, t) = -k*(u - cos(t)) - sin(t)", "u(0) = 2"]
    return Solved({"t": [0, 10]}, ["u"], lines, parameters={"k": "loguniform(0.01, 1e9)"})


def test_a_draw_gets_the_same_numbers_whatever_its_company_and_the_workers():
    ode, t, k = switching_stiffness(), np.linspace(0, 10, 21), 10 ** np.random.default_rng(0).uniform(-2, 9, 999)
    found = ode("u", values={"k": k}, t=t)
    assert_allclose(found, np.cos(t) + np.exp(-k[:, None] * t), atol=2e-5)
    assert_array_equal(ode("u", values={"k": k[::-1]}, t=t, workers=3)[::-1], found)
    assert_array_equal(ode("u", values={"k": k[5:6]}, t=t), found[5:6])


def test_a_draw_that_defeats_one_method_is_retried_and_then_given_up(monkeypatch):
    ode = switching_stiffness()
    monkeypatch.setattr(integration, "_ATTEMPTS", [(TSIT5, 1.0)])
    assert np.isnan(ode("u", values={"k": [1, 1e9]}, t=10)[:, 0]).tolist() == [False, True]
    monkeypatch.undo()
    pole = Solved({"t": [0, 2]}, ["u"], ["d(u, t) = a*u^2", "u(0) = 1"], parameters={"a": "normal(0, 1)"})
    assert np.isnan(pole("u", values={"a": [0.1, 1, np.nan]}, t=2)[:, 0]).tolist() == [False, True, True]
    assert not pole.gave_up.any()  # There is nothing to solve.


def test_thousands_of_input_points_cost_a_step_each():
    knots = np.linspace(0, 50, 5001)
    inputs = {"f": {"file": {"t": knots, "f": np.random.default_rng(0).random(5001)}, "over": "t", "value": "f"}}
    ode = Solved({"t": [0, 50]}, ["u"], ["d(u, t) = f(t)", "u(0) = 0"], inputs=inputs)
    assert ode("u", t=50)[0, 0] == pytest.approx(np.trapezoid(inputs["f"]["file"]["f"], knots), rel=1e-9)
    assert ode.solver.backend._trial.num_steps < 5100


@pytest.mark.parametrize("refinement", [1, 4])
def test_noise_at_the_edge_of_stability_stays_out_of_derivatives(refinement):
    lines = ["d(u, t, t) = c^2*d(u, x, x)", "u = sin(2*pi*x) at t = 0", "d(u, t) = 0 at t = 0"]
    wave = Solved({"x": [0, 1], "t": [0, 2]}, ["u"], lines, {"periodic": "x"}, parameters={"c": "lognormal(0, 1)"})
    x = np.linspace(0, 1, 17)
    wave("u", values={"c": [1]}, x=x, t=1.3)
    slopes = Directions(wave.solver).at(np.ones((1, 1)), refinement)[1]
    assert_allclose(slopes[0, 0], -2.6 * np.pi * np.sin(2 * np.pi * x) * np.sin(2.6 * np.pi), atol=2e-3)


@pytest.mark.parametrize("level", ["avx2", "sse"])
def test_narrower_processors_solve_and_differentiate_alike(level):
    script = """
import numpy as np, retrodict as rd
model = {"domain": {"t": [0, 2]}, "states": ["u"], "equations": ["d(u, t) = -(a + b + c + g)*(u - h)", "u(0) = 0"]}
data = rd.Data({"t": [1.0], "y": [0.0]}, observe="y ~ normal(u, 1)")
score = rd.log_likelihood(rd.Problem(parameters=dict.fromkeys("abcgh", "lognormal(0, 9)"), model=model, data=data))
rate = np.array([0.5, 1, 1e7])
u, slopes = 2 - 2*np.exp(-rate), score.gradient({**dict.fromkeys("abcg", rate/4), "h": 2.0})
assert np.allclose(slopes["h"], -u*u/2, atol=1e-4) and np.allclose(slopes["g"], -u*(2 - u), atol=1e-4), slopes
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"RETRODICT_SIMD": level}, check=True)
