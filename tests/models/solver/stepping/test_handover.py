"""Solves that change method on the way, or are paused and taken up in another block."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from solver_kit import Solved

from retrodict.models.solver.stepping import integrator

TIMES = np.linspace(0.01, 9.99, 23)
RATES = 10 ** np.random.default_rng(0).uniform(-1, 5, 400)


def relaxation():
    lines = ["d(u, t) = -k*(u - cos(t))", "d(v, t) = u", "u(0) = 0", "v(0) = 0", "v += 1 at t = 4"]
    return Solved({"t": [0, 10]}, ["u", "v"], lines, parameters={"k": "loguniform(0.1, 1e5)"})


def test_readings_and_jumps_are_right_on_both_sides_of_a_change_of_method():
    k, t = RATES[:, None], TIMES
    exact = k / (1 + k**2) * (k * np.sin(t) - np.cos(t) + np.exp(-k * t)) + (t > 4)
    assert_allclose(relaxation()("v", t=TIMES, values={"k": RATES}), exact, atol=1e-5)


def test_pausing_changes_no_digit(monkeypatch):
    ode, calls, run = relaxation(), [], integrator.Kernel.run
    monkeypatch.setattr(integrator.Kernel, "run", lambda *args: calls.append(1) or run(*args))
    paused, num_calls = ode("u", t=TIMES, values={"k": RATES}), len(calls)
    monkeypatch.setattr(integrator, "_LEAST_TO_PAUSE", np.inf)
    assert_array_equal(paused, ode("u", t=TIMES, values={"k": RATES}))
    assert len(calls) - num_calls < num_calls


def test_a_pole_fails_alone_and_growth_by_many_decades_does_not():
    lines = ["d(u, t) = u^p", "u(0) = 1"]
    ode = Solved({"t": [0, 40]}, ["u"], lines, parameters={"p": "uniform(-1, 2)"})
    found = ode("u", t=40.0, values={"p": [1, 2]})[:, 0]
    assert_allclose(found, [np.exp(40), np.nan], rtol=1e-4)
    assert ode.gave_up.tolist() == [False, True]
