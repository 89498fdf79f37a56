"""Initial-value problems against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.special import erf
from solver_kit import Solved
from target_kit import ready

from retrodict.models.solver.sensitivities import Directions
from retrodict.runtime.context import Context

T = np.linspace(0, 10, 21)
K = {"k": "lognormal(0, 1)"}


def test_each_draw_and_derivative_of_a_damped_oscillator():
    lines = ["2*d(u, t, t) + 0.4*d(u, t) + 2*(w^2 + 0.01)*u = 0", "u(0) = a", "d(u, t) = -0.1*u at t = 0"]
    ode = Solved({"t": [0, 10]}, ["u"], lines, parameters={"w": "uniform(0, 9)", "a": "normal(0, 1)"})
    w, a = np.array([[0.5], [2], [7]]), np.array([[1], [-3], [1e-9]])
    for order in range(4):
        exact = ((1j * w - 0.1) ** order * np.exp((1j * w - 0.1) * T)).real
        found = ode("u", "t " * order, {"w": w[:, 0], "a": a[:, 0]}, t=T)
        assert_allclose(found / a / (w + 1) ** order, exact / (w + 1) ** order, atol=3e-5)


def test_coupled_derivatives_and_an_algebraic_state():
    lines = ["d(V*c, t) = 0", "d(V, t) + 0.1*d(c, t) = 1 - 0.2/V^2", "total = V + c"]
    lines += ["V = 1 at t = 0", "V*c = 2 at t = 0"]
    ode = Solved({"t": [0, 10]}, ["V", "c", "total"], lines)
    assert_allclose(ode("total", t=T)[0], 1 + T + 2 / (1 + T), rtol=2e-5)


def test_stiff_kinetics_with_a_tiny_state():
    lines = ["d(A, t) = -0.04*A + 1e4*B*C", "d(B, t) = 0.04*A - 3e7*B^2 - 1e4*B*C", "d(C, t) = 3e7*B^2"]
    ode = Solved({"t": [0, 1e8]}, list("ABC"), [*lines, "A(0) = 1", "B(0) = 0", "C(0) = 0"])

    def rates(_, y):
        return [-0.04 * y[0] + 1e4 * y[1] * y[2], 0.04 * y[0] - 3e7 * y[1] ** 2 - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2]

    times = np.geomspace(1e-3, 1e8, 12)
    exact = solve_ivp(rates, (0, 1e8), [1, 0, 0], "Radau", times, rtol=1e-8, atol=1e-18).y
    assert_allclose(ode("B", t=times)[0], exact[1], rtol=3e-4)


@pytest.mark.parametrize("size", [1e-18, 1.0, 1e18])
def test_units_do_not_matter(size):
    lines = ["d(u, t) = 1e9*(s - u^2/s)", "u = 0 at t = 0"]
    ode = Solved({"t": [0, 1e-8]}, ["u"], lines, parameters={"s": "loguniform(1e-20, 1e20)"})
    assert_allclose(ode("u", values={"s": [size]}, t=T * 1e-9)[0] / size, np.tanh(T), atol=2e-5)


def test_a_state_seen_in_logs_keeps_its_relative_accuracy():
    data = {"file": {"t": [1.0], "y": [1.0]}, "observe": "y ~ lognormal(log(u), 0.1)"}
    ode = Solved({"t": [0, 10]}, ["u"], ["d(u, t) = -3*u", "u(0) = 1"], data=data)
    assert_allclose(np.log(ode("u", t=T)[0]), -3 * T, atol=1e-3)


@pytest.mark.parametrize(
    ("pulse", "area"),
    [
        ("where(3.3 < t < 3.300001, 1e6, 0)", 1),
        ("1e5*(abs(t - 3.3) < 1e-5)", 2),
        ("1e4*(mod(t - 0.1, 1.5) < 1e-4)", 7),
        ("floor(t)", 45),
        ("sin(pi*t) > 0", 5),
        ("max(0, 1 - 1e4*abs(t - 3.3))*1e4", 1),
        ("1e3*exp(-((t - 3.3)/1e-3)^2)", np.sqrt(np.pi)),
    ],
)
def test_no_pulse_is_stepped_over(pulse, area):
    ode = Solved({"t": [0, 10]}, ["u"], [f"d(u, t) = {pulse}", "u(0) = 0"])
    assert ode("u", t=10)[0, 0] == pytest.approx(area, rel=1e-4)


def test_a_pulse_at_an_unknown_time():
    lines = ["d(u, t) = 1e3*(abs(t - s) < 5e-4) + exp(-(t - s)^2)", "u(0) = 0"]
    ode = Solved({"t": [0, 10]}, ["u"], lines, parameters={"s": "uniform(0, 12)"})
    s = np.array([[0.7], [3.2], [3.3], [11]])
    exact = (s < T) + np.sqrt(np.pi) / 2 * (erf(T - s) + erf(s))
    assert_allclose(ode("u", values={"s": s[:, 0]}, t=T), exact, atol=3e-5)


@pytest.mark.parametrize("interpolate", ["linear", "step"])
def test_a_brief_spike_in_an_input(interpolate):
    series = {"t": [0, 4, 4.001, 4.002, 9, 9.000001], "f": [0, 0, 1e3, 0, 0, 0.5]}
    inputs = {"f": {"file": series, "over": "t", "value": "f", "interpolate": interpolate}}
    ode = Solved({"t": [0, 10]}, ["u"], ["d(u, t) = f(t)", "u(0) = 0"], inputs=inputs)
    assert_allclose(ode("u", t=[3, 5, 10])[0], [0, 1, 1.5], atol=1e-5)


def test_a_step_inside_a_time_derivative_conserves_what_it_should():
    ode = Solved({"t": [0, 10]}, ["c"], ["d(where(t < 4.2, 1, 4)*c, t) = 1", "c(0) = 2"])
    assert_allclose(ode("c", t=T)[0], (2 + T) / np.where(T < 4.2, 1, 4), rtol=1e-6)


def dosed():
    rows = {"t": [1.0, 2, 3], "who": ["a", "b", "b"], "dose": [1.0, 2, 2], "again": [4.0, 6, 6], "y": [1.0, 1, 1]}
    lines = ["d(A, t) = -k*A", "A = 0 at t = 0", "A += dose at t = lag", "A += dose*(who == 'b') + 1 at t = again"]
    return Solved(
        {"t": [0, 10]},
        ["A"],
        lines,
        {"experiments": "who"},
        parameters={"k": {"prior": "lognormal(0, 1)", "per": "who"}, "lag": "uniform(0, 3)"},
        data={"file": rows, "observe": "y ~ normal(A, 1)"},
    )


def test_doses_in_several_experiments():
    ode, k, lag = dosed(), np.array([[0.3, 0.5], [1, 0.1], [0.2, 0.2]]), np.array([0, 1.2, 2.5])
    who, t = np.repeat([0, 1], len(T)), np.tile(T, 2)
    dose, again = who + 1.0, 4.0 + 2 * who
    found = ode("A", values={"k": k, "lag": lag}, t=t, who=np.array(["a", "b"])[who], dose=dose, again=again)
    since = t - lag[:, None], t - again
    exact = sum(a * (s >= 0) * np.exp(-k[:, who] * s) for a, s in zip([dose, dose * who + 1], since, strict=True))
    assert_allclose(found, exact, atol=2e-5)


def test_bad_draws_fail_alone():
    lines = ["d(u, t) = a*u^2 + sqrt(b) - 1 - c*(2*(u > 0.5) - 1)", "u(0) = 1"]
    parameters = dict.fromkeys("abc", "normal(0, 1)")
    ode = Solved({"t": [0, 10]}, ["u"], lines, parameters=parameters)
    values = {"a": [-1, 1, -2, -1, 0, 3, -3], "b": [1, 1, 1, -1, 1, 1, 1], "c": [0, 0, 0, 0, 100, 0, 0]}
    found = ode("u", values=values, t=T)
    assert np.isnan(found[[1, 3, 4, 5]]).all()  # A pole, no number, sliding, a pole.
    assert_allclose(found[[0, 2, 6]], 1 / (1 + np.array([[1], [2], [3]]) * T), rtol=3e-5)


def test_a_tank_may_run_dry():
    ode = Solved({"t": [0, 10]}, ["h"], ["d(h, t) = -k*sqrt(h)", "h(0) = 1"], parameters=K)
    k = np.array([[0.1], [0.5], [3]])
    assert_allclose(ode("h", values={"k": k[:, 0]}, t=T), np.maximum(1 - k * T / 2, 0) ** 2, atol=1e-5)


def test_many_oscillations_between_two_readings():
    ode = Solved({"t": [0, 1000]}, ["u"], ["d(u, t, t) = -u", "u(0) = 1", "d(u, t) = 0 at t = 0"])
    assert ode("u", t=1000)[0, 0] == pytest.approx(np.cos(1000), abs=2e-3)


def test_an_unknown_function_of_time():
    ode = Solved(
        {"t": [0, 10]},
        ["u"],
        ["d(u, t) = d(f(t), t)", "u = f(t) at t = 0"],
        parameters={"f": "field(t, sd=1, length=3)"},
    )
    prior = ode.setup.prior
    values = prior.values(np.random.default_rng(0).standard_normal((3, prior.dimension)))
    assert_allclose(ode("u", values=values, t=T), prior.declared(values)["f"]([T], (0,)), atol=3e-5)


def test_a_rate_is_read_through_a_field_and_an_input():
    inputs = {"g": {"file": {"t": [0, 10], "g": [1, 3]}, "over": "t", "value": "g"}}
    lines, parameters = ["d(u, t) = f(t)*g(t)", "u(0) = 0"], {"f": "field(t, sd=1, length=3)"}
    ode = Solved({"t": [0, 10]}, ["u"], lines, parameters=parameters, inputs=inputs)
    prior = ode.setup.prior
    values = prior.values(np.random.default_rng(0).standard_normal((3, prior.dimension)))
    assert_allclose(ode("u", "t", values, t=T), prior.declared(values)["f"]([T], (0,)) * (1 + T / 5), atol=1e-12)


def check_gradient(ode, z):
    import jax

    target = ready(ode.problem)
    with jax.enable_x64(True):
        value, gradient = jax.jit(target.gradient.function)(z)
    heights = target.log_likelihood(z + 1e-4 * np.vstack([np.zeros(len(z)), np.eye(len(z)), -np.eye(len(z))]))
    assert float(value) == pytest.approx(heights[0], abs=1e-4)
    assert_allclose(gradient, (heights[1 : len(z) + 1] - heights[len(z) + 1 :]) / 2e-4, rtol=1e-3, atol=1e-4)


def test_doses_have_the_right_gradient():
    check_gradient(dosed(), np.array([-0.3, 0.2, -0.8]))


@pytest.mark.parametrize(("rate", "count"), [("k", 3), ("(k + k(run='b'))", 5)])
def test_groups_share_one_direction_of_the_gradient_unless_a_solve_sees_several(rate, count):
    parameters = {"m": "normal(0, 1)", "k": {"prior": "lognormal(m, 0.3)", "per": "run"}, "a": "normal(1, 1)"}
    parameters["c"] = {"prior": "normal(0, 1)", "per": "site"}
    table = {"run": list("cabcab"), "site": list("pqqpqq"), "t": [1, 2, 3, 4, 0.5, 1.5], "y": np.linspace(0, 1, 6)}
    data, lines = {"file": table, "observe": "y ~ normal(u, 1)"}, [f"d(u, t) = c - {rate}*u", "u(0) = a"]
    ode = Solved({"t": [0, 4]}, ["u"], lines, parameters=parameters, data=data)
    assert Directions(ode.model.bound(ode.setup.likelihood.probes, ode.setup, Context())).count == count
    check_gradient(ode, np.linspace(-0.8, 0.5, 7))


def test_a_field_has_the_right_gradient():
    parameters = {"size": "halfnormal(1)", "f": "field(t, sd=size, length=5)"}
    data = {"file": {"t": T, "y": np.exp(-T)}, "observe": "y ~ normal(u, 1)"}
    ode = Solved({"t": [0, 10]}, ["u"], ["d(u, t) = f(t) - u", "u(0) = 1"], parameters=parameters, data=data)
    check_gradient(ode, np.random.default_rng(0).standard_normal(ode.setup.prior.dimension))


@pytest.mark.parametrize("fast", [1, 1e6])
def test_each_method_has_the_right_gradient(fast):
    lines = [f"d(u, t) = {fast}*(v^2 - u)", "d(v, t) = -k*v", "u(0) = 0", "v(0) = 1"]
    data = {"file": {"t": T, "y": np.exp(-T)}, "observe": "y ~ normal(u + d(v, t), 1)"}
    check_gradient(Solved({"t": [0, 10]}, ["u", "v"], lines, parameters=K, data=data), np.array([-0.5]))


def test_the_spikes_of_a_relaxation_oscillator_are_not_taken_for_a_stall():
    lines = ["d(u, t, t) = m*(1 - u^2)*d(u, t) - u", "u(0) = 2", "d(u, t) = 0 at t = 0"]
    ode, m = Solved({"t": [0, 4e4]}, ["u"], lines, parameters={"m": "uniform(0, 1)"}), np.array([1.2e4, 1.7e4])
    u = ode("u", values={"m": m}, refinement=100, t=4e4)[:, 0]
    # Between spikes, log|u| - u^2/2 rises by t/m, from |u| = 2 to 1.
    assert_allclose(np.log(abs(u) / 2) - u**2 / 2 + 2, np.mod(4e4 / m, 1.5 - np.log(2)), atol=1e-3)
