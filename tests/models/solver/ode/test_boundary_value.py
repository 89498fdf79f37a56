"""Boundary-value ODEs against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from solver_kit import Solved

LINE = {"x": [0, 1]}


def test_a_cantilever_with_a_stiffer_root():
    lines = ["d(M, x, x) = 0", "where(x < 0.5, 2e9, 1e9)*d(w, x, x) = M"]
    lines += ["w(0) = 0", "d(w, x) = 0 at x = 0", "M(1) = 0", "d(M, x) = -3 at x = 1"]
    assert Solved(LINE, ["w", "M"], lines)("w", x=1)[0, 0] == pytest.approx(0.875 / 2e9 + 0.125 / 1e9, rel=1e-5)


def test_a_beam_of_fourth_order():
    beam = Solved(LINE, ["w"], ["1e9*d(w, x, x, x, x) = 24", "w = 0 at boundary", "d(w, x) = 0 at boundary"])
    x = np.linspace(0, 1, 7)
    assert_allclose(beam("w", x=x)[0] * 1e9, x**2 * (1 - x) ** 2, atol=1e-6)
    assert_allclose(beam("w", "x x x", x=x)[0] * 1e9, 24 * x - 12, atol=1e-4)


def test_a_condition_in_the_middle():
    ode, t = Solved({"t": [0, 4]}, ["u"], ["d(u, t) = u*(1 - u)", "u = 0.5 at t = 1"]), np.linspace(0, 4, 9)
    assert_allclose(ode("u", t=t)[0], 1 / (1 + np.exp(1 - t)), atol=1e-4)
