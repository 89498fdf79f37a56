"""Narrow features, large offsets and rounded times, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from solver_kit import Solved

import retrodict as rd
from retrodict.models.solver.shared import costs, switches
from retrodict.models.solver.stepping.integration import NUM_STEPS

X, T = np.tile([0.1, 0.3, 0.45, 0.55, 0.7, 0.9], 2), np.repeat([0.05, 0.4], 6)
BOX, MODES = {"x": [0, 1], "t": [0, 0.5]}, np.pi * np.arange(1, 400)[:, None]


def stated(parameters, domain, lines, columns, sd):
    model = {"domain": domain, "states": ["u"], "equations": lines}
    return rd.Problem(parameters=parameters, model=model, data=rd.Data(columns, observe=f"y ~ normal(u, {sd})"))


def log_density(residuals, sd):
    return np.sum(-((residuals / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi)))


@pytest.mark.parametrize(("periods", "level"), [(1000, 0.99), (4096, 0), (365, 0.999999)])
def test_no_pulse_of_a_sine_is_lost(periods, level):
    ode = Solved({"t": [0, periods]}, ["u"], [f"d(u, t) = (sin(2*pi*t) > {level})", "u(0) = 0"])
    assert ode("u", t=periods)[0, 0] == pytest.approx(periods * np.arccos(level) / np.pi, rel=1e-6)


def test_draws_are_sampled_apart_when_together_they_take_too_much_memory(monkeypatch):
    monkeypatch.setattr(switches, "_MOST_SAMPLES", 100_000)
    ode = Solved(
        {"t": [0, 10]}, ["u"], ["d(u, t) = (sin(2*pi*f*t) > 0.99)", "u(0) = 0"], parameters={"f": "normal(9, 1)"}
    )
    assert_allclose(ode("u", values={"f": np.arange(1.0, 40, 4)}, t=10), 10 * np.arccos(0.99) / np.pi, rtol=1e-6)
    with pytest.raises(rd.ProblemError, match="switch more than"):
        ode("u", values={"f": [1e6]}, t=10)


def test_times_that_differ_by_rounding_are_the_same():
    lines = ["d(u, t) = 0", "u(0) = 0", "u += 1 at t = a + 0.2", "u += 2 at t = 7*a", "u += 4 at t = 0.3 - a - 0.2"]
    ode = Solved({"t": [0, 1]}, ["u"], lines, parameters={"a": "uniform(0, 0.2)"})
    assert_allclose(ode("u", values={"a": [0.1]}, t=[0, 0.3 - 1e-12, 0.3, 0.7])[0], [4, 4, 5, 7])


@pytest.mark.parametrize("start", [2020, 1.7e9])
def test_the_gradient_in_the_width_of_a_late_pulse(start):
    t = np.array([3.0, 4, 6, 9])

    def exact(w):
        return np.exp(-0.3 * (t - 2.5)) * np.expm1(0.3 * w) / 0.3 / w

    lines = [f"d(u, t) = ({start + 2.5} < t < {start + 2.5} + w)/w - 0.3*u", f"u = 0 at t = {start}"]
    columns = {"t": start + t, "y": exact(0.01) + 0.01}
    problem = stated({"w": "lognormal(-4, 1)"}, {"t": [start, start + 10]}, lines, columns, 0.01)
    slope = 100 * np.sum(exact(0.0101) - exact(0.0099)) / 2e-4
    assert rd.log_likelihood(problem).gradient({"w": 0.01})["w"] == pytest.approx(slope, rel=0.01)


@pytest.mark.parametrize("middle", [0, 1])
def test_an_oscillation_about_a_large_offset(middle):
    t = np.array([0.5, 1, 2, 3, 4, 6, 9])
    lines, wave = ["d(u, t, t) = 30*(1e7 - u)", "u(0) = 1e7 + A", "d(u, t) = 0 at t = 0"], np.cos(30**0.5 * t)
    problem = stated({"A": f"normal({middle}, 1)"}, {"t": [0, 10]}, lines, {"t": t, "y": 1e7 + 1.01 * wave}, 0.01)
    assert rd.log_likelihood(problem).gradient({"A": 1})["A"] == pytest.approx(100 * np.sum(wave**2), rel=0.01)


@pytest.mark.parametrize(("offset", "values"), [("101325", 101325), ("1e5*x", 1e5 * X)])
def test_diffusion_about_a_large_offset(offset, values):
    """The tolerance knows nothing of the sloping one, so the error estimate must see the steps' error."""
    noise = 0.005 * np.random.default_rng(0).normal(size=12)
    lines = ["d(u, t) = k*d(u, x, x)", f"u = {offset} + sin(pi*x) at t = 0", f"u = {offset} at boundary"]
    y = values + np.sin(np.pi * X) * np.exp(-(np.pi**2) * T) + noise
    found = rd.evaluate(stated({"k": "lognormal(0, 1)"}, BOX, lines, {"x": X, "t": T, "y": y}, 0.005))
    assert found.log_likelihood == pytest.approx(log_density(noise, 0.005), abs=5e-4) and not found.findings


def test_the_likelihood_is_refined_where_it_fits_best():
    """The middle of the prior needs no fine mesh, and the best fit does."""
    lines = ["d(u, t) = 0.01*d(u, x, x)", "u = cos(n*pi*x) at t = 0", "d(u, x) = 0 at boundary"]
    y = np.cos(24 * np.pi * X) * np.exp(-0.01 * (24 * np.pi) ** 2 * T / 10)
    problem = stated({"n": "lognormal(0, 2)"}, BOX, lines, {"x": X, "t": T / 10, "y": y}, 1e-3)
    function = rd.log_likelihood(problem)
    assert function({"n": 1}) < -1e5
    assert function({"n": [2, 24]})[1] == pytest.approx(log_density(np.zeros(12), 1e-3), abs=0.01)


def test_the_likelihood_warns_at_the_finest_mesh(monkeypatch):
    monkeypatch.setattr(costs, "FINEST_MESH", 0)
    lines = ["d(u, t) = k*d(u, x, x)", "u = (x < 0.4) at t = 0", "u = 0 at boundary"]
    function = rd.log_likelihood(stated({"k": "lognormal(-4, 1)"}, BOX, lines, {"x": X, "t": T, "y": X}, 1e-7))
    with pytest.warns(RuntimeWarning, match="at its finest"):
        function({"k": 0.02})


def test_the_first_mesh_sees_a_narrow_bell():
    lines = ["d(u, t) = 0.1*d(u, x, x)", "u = 1 + exp(-((x - 0.47)/0.001)^2) at t = 0", "d(u, x) = 0 at boundary"]
    assert Solved(BOX, ["u"], lines)("u", x=0.47, t=0.05, refinement=1)[0, 0] > 1.001


def test_the_cost_of_a_plucked_string_is_foreseen():
    lines = ["d(u, t, t) = 4*d(u, x, x)", "u = min(x/0.27, (1 - x)/0.73) at t = 0", "d(u, t) = 0 at t = 0"]
    string = Solved(BOX, ["u"], [*lines, "u = 0 at boundary"])
    string("u", x=X, t=T, refinement=1)
    backend = string.solver.backend
    _, records, is_explicit = backend._run(backend.request.middle, 8, backend._trial, string.solver.threads)
    guesses = [backend._num_steps(backend._trial, each, 8) for each in backend._integrators.popitem()[1].methods]
    assert is_explicit.all() and 0.5 < min(guesses) / records[0, NUM_STEPS] < 2
    assert not backend.can_refine_to(100)


def test_a_periodic_equation_of_fourth_order_may_start_from_a_step():
    lines = ["d(u, t) = -1e-4*d(u, x, x, x, x)", "u = where(0.2 < x < L, 2, 0) at t = 0"]
    pde, ends = Solved(BOX, ["u"], lines, {"periodic": "x"}, parameters={"L": "uniform(0.5, 0.7)"}), [0.6, 0.601]
    k = 2 * MODES
    waves = [(np.sin(k * (end - X)) - np.sin(k * (0.2 - X))) * np.exp(-1e-4 * k**4 * T) / MODES for end in ends]
    exact = [2 * (end - 0.2 + each.sum(0)) for end, each in zip(ends, waves, strict=True)]
    assert_allclose(pde("u", values={"L": ends}, x=X, t=T, refinement=4), exact, atol=2e-3)


@pytest.mark.parametrize("law", ["sqrt(abs(u))", "sqrt(max(u, 0))", "u^0.5"])
def test_a_root_in_a_transfer_law_may_start_from_zero(law):
    lines = ["d(u, t) = d(u, x, x)", "u = 0 at t = 0", "u = 1 at x = 0", f"-d(u, normal) = {law} at x = 1"]
    pde = Solved({"x": [0, 1], "t": [0, 50]}, ["u"], lines)
    assert pde("u", x=1, t=50, refinement=1)[0, 0] == pytest.approx((3 - np.sqrt(5)) / 2, abs=1e-4)
