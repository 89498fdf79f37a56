"""PDEs and steady problems against manufactured solutions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from solver_kit import Solved

from retrodict.language.algebra import expand_derivatives
from retrodict.language.parser import parse
from retrodict.language.program import Program

LINE, SQUARE, SPAN = {"x": [0, 1]}, {"x": [0, 1], "y": [0, 2]}, {"t": [0, 0.5]}

# Domain, exact solution, operator, conditions as (expression, place), other keys. `#` stands for the state.
MANUFACTURED = {
    "steady, Robin": (
        LINE,
        "sin(3*x) + 2",
        "-d((1 + x)*d(#, x), x) + #",
        [("#", "x = 0"), ("d(#, x) + 2*#", "x = 1")],
        {},
    ),
    "steady, nonlinear throughout": (
        LINE,
        "sin(3*x) + 2",
        "-d(#*d(#, x), x) + #^3 + #*d(#, x)",
        [("#", "x = 0"), ("d(#, x) + #^4", "x = 1")],
        {},
    ),
    "steady, periodic": (LINE, "exp(sin(2*pi*x))", "-d(#, x, x) + d(#, x) + 9*#", [], {"periodic": "x"}),
    "steady, 2D, mixed derivative": (
        SQUARE,
        "exp(x)*sin(2*y + x)",
        "d(#, x, x) + d(#, y, y) + 0.5*d(#, x, y) - #^3",
        [("#", "x = 0"), ("d(#, x)", "x = 1"), ("#", "y = 0"), ("d(#, y) + #", "y = 2")],
        {},
    ),
    "steady, 2D, periodic": (
        SQUARE,
        "exp(x)*sin(pi*y)",
        "d(#, x, x) + d(#, y, y)",
        [("#", "boundary")],
        {"periodic": "y"},
    ),
    "Burgers": (
        LINE | SPAN,
        "1 + sin(3*x - t)",
        "d(#, t) + #*d(#, x) - 0.1*d(#, x, x)",
        [("#", "t = 0"), ("#", "x = 0"), ("d(#, x)", "x = 1")],
        {},
    ),
    "wave, periodic": (
        LINE | SPAN,
        "exp(sin(2*pi*(x - t)))",
        "d(#, t, t) - d(#, x, x)",
        [("#", "t = 0"), ("d(#, t)", "t = 0")],
        {"periodic": "x"},
    ),
    "advection": (LINE | SPAN, "sin(6*(x + t))", "d(#, t) - d(#, x)", [("#", "t = 0"), ("#", "x = 1")], {}),
    "sphere": (
        SPAN | LINE,
        "cos(3*x)*exp(-t)",
        "d(#, t) - d(x^2*d(#, x), x)/x^2",
        [("#", "t = 0"), ("d(#, x)", "x = 0"), ("#", "x = 1")],
        {},
    ),
    "2D in time": (
        SQUARE | SPAN,
        "cos(2*x + y)*exp(-t)",
        "d(#, t) - 0.2*(d(#, x, x) + d(#, y, y)) + #^2",
        [("#", "t = 0"), ("#", "boundary")],
        {},
    ),
    "wave, bounded": (
        LINE | SPAN,
        "sin(9*x - 5*t)",
        "d(#, t, t) - d((1 + x)*d(#, x), x) + sin(#)",
        [("#", "t = 0"), ("d(#, t)", "t = 0"), ("#", "x = 0"), ("d(#, x) + #", "x = 1")],
        {},
    ),
    "wave, 2D": (
        SQUARE | SPAN,
        "sin(3*x + 2*y - 5*t)",
        "d(#, t, t) - d(#, x, x) - d(#, y, y)",
        [("#", "t = 0"), ("d(#, t)", "t = 0"), ("#", "boundary")],
        {},
    ),
    "third order": (
        LINE | SPAN,
        "exp(sin(2*pi*x - t))",
        "d(#, t) + #*d(#, x) + 0.001*d(#, x, x, x)",
        [("#", "t = 0")],
        {"periodic": "x"},
    ),
    "fourth order": (
        LINE | SPAN,
        "exp(sin(2*pi*x - t))",
        "d(#, t) + #*d(#, x) + 0.01*d(#, x, x) + 0.001*d(#, x, x, x, x)",
        [("#", "t = 0")],
        {"periodic": "x"},
    ),
}
HIGH_ORDERS = {"sphere": 4, "wave, bounded": 4, "wave, 2D": 4, "wave, periodic": 6, "third order": 6, "fourth order": 6}


def error_of(pde, exact, refinement, d="", **options):
    system = pde.model.system
    points = dict(zip(system.coordinates, system.geometry.interior(200).T, strict=True))
    tree = expand_derivatives(system.resolver.resolve(parse(f"d({exact}, {', '.join(d.split())})" if d else exact)))
    return np.sqrt(np.mean((pde("u", d, refinement=refinement, **options, **points) - Program([tree])(points)[0]) ** 2))


def manufactured(name):
    domain, exact, operator, conditions, keys = MANUFACTURED[name]

    def line(text):
        return f"{text.replace('#', 'u')} = {text.replace('#', f'({exact})')}"

    return Solved(domain, ["u"], [line(operator), *(f"{line(text)} at {at}" for text, at in conditions)], keys), exact


@pytest.mark.parametrize("name", MANUFACTURED)
def test_the_error_falls_at_the_order_of_the_scheme(name, monkeypatch):
    monkeypatch.setattr("retrodict.models.solver.stepping.integration.FIRST_TOLERANCE", 1e-9)
    pde, exact = manufactured(name)
    coarse, fine = (error_of(pde, exact, refinement) for refinement in (0.5, 1))
    assert fine < 5e-3
    # Advection alone is of third order away from the sides.
    order = HIGH_ORDERS.get(name, 2)
    assert order - 0.3 < np.log2(coarse / fine) < order + (1.1 if name == "advection" else 0.3 if order == 2 else 1.1)
    assert pde.solver.backend.describe(1)["order"] == order


@pytest.mark.parametrize(
    ("name", "d"),
    [
        ("Burgers", "x"),
        ("Burgers", "x x"),
        ("Burgers", "t"),
        ("wave, periodic", "x t"),
        ("steady, 2D, periodic", "x y"),
    ],
)
def test_derivatives_converge_too(name, d):
    pde, exact = manufactured(name)
    coarse, fine = (error_of(pde, exact, refinement, d) for refinement in (1, 2))
    assert np.log2(coarse / fine) > 1.4


@pytest.mark.parametrize("name", ["steady, 2D, mixed derivative", "2D in time"])
def test_extrapolation_cancels_the_leading_error(name):
    pde, exact = manufactured(name)
    coarse, fine = (error_of(pde, exact, refinement, extrapolated=True) for refinement in (0.5, 1))
    assert fine < error_of(pde, exact, 1)
    assert np.log2(coarse / fine) == pytest.approx(3, abs=0.3)


def test_a_wall_of_two_layers_with_an_unknown_interface():
    lines = ["d(where(x < L, k, 1)*d(u, x), x) = 0", "u(0) = 0", "u(1) = 1"]
    pde = Solved(LINE, ["u"], lines, parameters={"L": "uniform(0, 2)", "k": "lognormal(0, 3)"})
    x, place, k = np.linspace(0, 1, 41), np.array([[0.013], [0.37], [0.9], [1.5]]), np.array([[1e-3], [50], [0.2], [3]])
    resistance = np.minimum(x, place) / k + np.maximum(x - place, 0)
    found = pde("u", values={"L": place[:, 0], "k": k[:, 0]}, x=x)
    assert_allclose(found, resistance / resistance[:, -1:], atol=1e-9)


def test_layers_in_time_and_in_two_dimensions_settle_to_the_series_resistance():
    flow = "d(u, t) = d(where(y < 0.7, 0.2, 1)*d(u, y), y) + d(u, x, x)"
    sides = ["d(u, normal) = 0 at x = 0", "d(u, normal) = 0 at x = 1", "u = 0 at y = 0", "u = 4.8 at y = 2"]
    pde = Solved(SQUARE | {"t": [0, 60]}, ["u"], [flow, "u = 0 at t = 0", *sides])
    assert_allclose(pde("u", refinement=0.5, x=[0, 0.3, 1], y=[0.2, 0.7, 2], t=60)[0], [1, 3.5, 4.8], rtol=1e-4)


def test_a_heater_narrower_than_a_cell():
    pde = Solved(LINE, ["u"], ["-d(u, x, x) = 1e4*(0.3 < x < 0.3001)", "u = 0 at boundary"])
    assert pde("u", x=0.8)[0, 0] == pytest.approx(0.30005 * 0.2, rel=1e-6)


def test_coupled_states_with_coupled_conditions_and_an_immobile_one():
    lines = ["d(a, t) = d(a, x, x) - 2*a + 2*b", "d(b, t) = d(b, x, x) + 2*a - 2*b", "d(s, t) = a - b"]
    lines += ["a = cos(x) at t = 0", "b = 0 at t = 0", "s = 0 at t = 0"]
    lines += ["d(a + b, x) = 0 at boundary", "d(a - b, x) = 0 at boundary"]
    pde, x = Solved({"x": [0, "pi"], "t": [0, 1]}, ["a", "b", "s"], lines), np.linspace(0, np.pi, 9)
    assert_allclose(pde("b", x=x, t=1)[0], np.cos(x) * (np.exp(-1) - np.exp(-5)) / 2, atol=1e-4)
    assert_allclose(pde("s", x=x, t=1)[0], np.cos(x) * (1 - np.exp(-5)) / 5, atol=1e-4)


def test_a_flux_pulse_and_a_dose_are_all_kept():
    lines = [
        "d(u, t) = 1e-9*d(u, x, x)",
        "u = 0 at t = 0",
        "d(u, x) = 0 at x = 0",
        "u += 2e-12*(x < 2.5e-7) at t = 0.01",
    ]
    lines += ["1e-9*d(u, x) = where(s < t < s + 1e-5, 1e-13, 0) at x = 1e-6"]
    pde = Solved({"x": [0, 1e-6], "t": [0, 0.05]}, ["u"], lines, parameters={"s": "uniform(0, 0.03)"})
    found = pde("u", values={"s": [0.001, 0.025]}, x=5e-7, t=[0.009, 0.02, 0.05])
    assert_allclose(found * 1e12, [[1, 1.5, 1.5], [0, 0.5, 1.5]], atol=1e-3)


def test_a_field_as_the_conductivity():
    lines = ["d(exp(f(x))*d(u, x), x) = 0", "u(0) = 0", "exp(f(x))*d(u, x) = 1 at x = 1"]
    pde = Solved(LINE, ["u"], lines, parameters={"f": "field(x, sd=0.5, length=0.3)"})
    prior, x = pde.setup.prior, np.linspace(0, 1, 2001)
    values = prior.values(np.random.default_rng(0).standard_normal((3, prior.dimension)))
    exact = np.trapezoid(np.exp(-prior.declared(values)["f"]([x], (0,))), x)
    assert_allclose(pde("u", values=values, x=1.0)[:, 0], exact, rtol=3e-4)


def test_a_steady_draw_with_no_solution_fails_alone():
    pde = Solved(LINE, ["u"], ["d(u, x, x) + k*exp(u) = 0", "u = 0 at boundary"], parameters={"k": "uniform(0, 9)"})
    found = pde("u", values={"k": [2 * 2**2 / 4 / np.cosh(0.5) ** 2, 5.0]}, x=0.5)[:, 0]  # Bratu's problem.
    assert found[0] == pytest.approx(2 * np.log(np.cosh(0.5)), rel=1e-3)
    assert np.isnan(found[1])
    assert pde.gave_up.sum() == 1


def test_radiation_from_a_rod_in_kelvin():
    lines = ["d(T, x, x) = 0", "-20*d(T, x) = 5e4 at x = 0", "-20*d(T, x) = 5.67e-8*(T^4 - 300^4) at x = 0.1"]
    exact = (5e4 / 5.67e-8 + 300**4) ** 0.25 + 250
    assert Solved({"x": [0, 0.1]}, ["T"], lines)("T", x=0)[0, 0] == pytest.approx(exact, rel=1e-7)
