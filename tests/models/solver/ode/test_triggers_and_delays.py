"""Triggered jumps, delays and rest, against closed forms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import lambertw
from solver_kit import Solved

import retrodict as rd
from retrodict.models.solver.stepping import integration
from retrodict.models.solver.stepping.tableaux import RODAS5P, TSIT5

T = np.linspace(0.05, 3, 30)
BALL = ["d(y, t) = v", "d(v, t) = -g", "y(0) = 2", "v(0) = 0", "v = -e*v when y < 0"]


@pytest.fixture(params=[TSIT5, RODAS5P], ids=["explicit", "implicit"])
def each_method(request, monkeypatch):
    monkeypatch.setattr(integration, "_ATTEMPTS", [(request.param, 1.0)])


def problem(equations, states, observe, table, parameters, end=3, define=None, **model):
    model |= {"domain": {"t": [0, end]}, "states": states, "equations": equations}
    return rd.Problem(parameters=parameters, define=define, model=model, data=rd.Data(table, observe=observe))


def assert_gradient_matches(stated, exact, point):
    """`exact` gives the curve, whose readings are zeros with an sd of 1."""
    total, slopes = rd.log_likelihood(stated).value_and_gradient(point)

    def by_formula(**values):
        return -0.5 * np.sum(exact(**values) ** 2 + np.log(2 * np.pi))

    assert total == pytest.approx(by_formula(**point), rel=1e-4)
    for name, x in point.items():
        ahead, behind = (by_formula(**point | {name: x + step}) for step in (1e-6, -1e-6))
        assert slopes[name] == pytest.approx((ahead - behind) / 2e-6, rel=2e-3)


def height(g, e):
    found = []
    for time in T:
        speed = math.sqrt(4 * g)
        time += speed / g
        while time > 2 * speed / g:
            time, speed = time - 2 * speed / g, e * speed
        found.append(speed * time - g * time**2 / 2)
    return np.array(found)


def test_a_ball_bounces(each_method):
    parameters = {"g": "uniform(5, 15)", "e": "uniform(0, 1)"}
    solved = Solved({"t": [0, 3]}, ["y", "v"], BALL, parameters=parameters)
    assert_allclose(
        solved("y", t=T, values={"g": [9.8, 6], "e": [0.8, 0.65]}), [height(9.8, 0.8), height(6, 0.65)], atol=1e-9
    )
    stated = problem(BALL, ["y", "v"], "m ~ normal(y, 1)", {"t": T, "m": 0 * T}, parameters)
    assert_gradient_matches(stated, height, {"g": 9.8, "e": 0.8})


@pytest.mark.parametrize("e", [0.5, 0.1, 0.01])
def test_a_ball_that_stops_bouncing_does_not_fall_through(e):
    stated = problem(
        BALL, ["y", "v"], "m ~ normal(y, 1)", {"t": T, "m": 0 * T}, {"e": "uniform(0, 1)"}, define={"g": 10}
    )
    with pytest.raises(rd.ProblemError, match="repeats ever faster"):
        rd.evaluate(stated, {"e": e})


@pytest.mark.parametrize(
    ("jumps", "last"),
    [
        (["a = 0 when a > 0.4", "n += 1 when a > 0.4"], (0.2, 7, 0)),
        (["n = m + 1 when a > 1", "m = n + 2 when a > 1"], (3, 1, 2)),
        (["n += 1 when a > 1", "m = 5*n when n > 0.5"], (3, 1, 5)),
        (["n += 1 when a >= 0"], (3, 0, 0)),
        (["n += 1 when mod(t, 1) > 0.5"], (3, 3, 0)),
        (["n += 1 when 1 < a < 1.0001"], (3, 1, 0)),
        (["a += 10 at t = 1", "n = t when a > 5"], (13, 1, 0)),
        (["n = a when t >= 2", "m = 2*n when 2 <= t", "a = 0 when t == 2.5"], (0.5, 2, 4)),
    ],
)
def test_jumps_follow_their_tests(jumps, last, each_method):
    lines = ["d(a, t) = 1", "d(n, t) = 0", "d(m, t) = 0", "a(0) = 0", "n(0) = 0", "m(0) = 0", *jumps]
    solved = Solved({"t": [0, 3]}, ["a", "n", "m"], lines)
    assert_allclose([solved(state, t=3)[0, 0] for state in "anm"], last, atol=1e-9)


def by_steps(k, tau):
    """u' = -k u(t - tau) from a history of 1, by the method of steps."""
    return sum((-k) ** n * np.maximum(T - (n - 1) * tau, 0) ** n / math.factorial(n) for n in range(60))


DELAYED = ["d(u, t) = -k*u(t - tau)", "u = 1 before t = 0"]


def test_a_delay_equation_follows_the_method_of_steps(each_method):
    parameters, taus = {"k": "uniform(0, 3)", "tau": "uniform(0, 5)"}, [4, 0.7, 0.1, 1e-5, 0]
    solved = Solved({"t": [0, 3]}, ["u"], DELAYED, parameters=parameters)
    found = solved("u", t=T, values={"k": [1.5] * 5, "tau": taus})
    assert_allclose(found, [by_steps(1.5, tau) for tau in taus], atol=2e-5)
    stated = problem(DELAYED, ["u"], "m ~ normal(u, 1)", {"t": T, "m": 0 * T}, parameters)
    assert_gradient_matches(stated, by_steps, {"k": 1.5, "tau": 0.7})


def test_a_history_may_vary_and_serve_a_second_order(each_method):
    rate = lambertw(0.5).real / 0.5
    solved = Solved({"t": [0, 3]}, ["u"], ["d(u, t) = u(t - 0.5)", f"u = exp({rate}*t) before t = 0"])
    assert_allclose(solved("u", t=T)[0], np.exp(rate * T), rtol=1e-5)
    solved = Solved({"t": [0, 30]}, ["u"], ["d(u, t, t) = u(t - pi)", "u = sin(t) before t = 0"])
    assert_allclose(solved("u", "t", t=3 * T)[0], np.cos(3 * T), atol=1e-4)


def test_a_jump_returns_after_its_delay(each_method):
    lines = ["d(a, t) = -a", "d(b, t) = a(t - 0.8)", "a(0) = 0", "b(0) = 0", "a += 2 at t = 0.5"]
    found = Solved({"t": [0, 3]}, ["a", "b"], lines)("b", t=T)[0]
    assert_allclose(found, -2 * np.expm1(-np.maximum(T - 1.3, 0)), atol=1e-5)


def test_readings_may_lag_by_an_unknown_time():
    lines, parameters = ["d(C, t) = k*(1 - C)", "C(0) = 0"], {"k": "uniform(0, 3)", "late": "uniform(0, 2)"}
    stated = problem(lines, ["C"], "m ~ normal(C(t - late), 1)", {"t": T, "m": 0 * T}, parameters)
    assert_gradient_matches(stated, lambda k, late: -np.expm1(-k * np.maximum(T - late, 0)), {"k": 1.2, "late": 0.6})


REST = ["d(A, t) = make - (k + drug)*A", "d(B, t) = k*A - 1e-3*B", "A(0) = 1", "B(0) = 0"]


def test_experiments_start_from_their_own_rest():
    table = {"t": [*T, *T, np.inf], "run": [1] * 30 + [2] * 31, "m": np.zeros(61)}
    table |= {"make": table["run"], "drug": np.multiply(table["run"], 0.5)}
    model = {"experiments": "run", "equilibrate": {"drug": 0, "make": "2*make"}}
    stated = problem(REST, ["A", "B"], "m ~ normal(A, 1)", table, {"k": "uniform(0, 3)"}, **model)

    def exact(k):
        make, rate = np.array(table["make"]), k + table["drug"]
        return make / rate + (2 * make / k - make / rate) * np.exp(-rate * np.array(table["t"]))

    assert_gradient_matches(stated, exact, {"k": 0.7})


def test_a_slow_state_is_waited_for_and_a_total_is_kept():
    solved = Solved({"t": [0, 1]}, ["A", "B"], REST, define={"make": 2, "k": 1, "drug": 1})
    assert solved("B", t=np.inf)[0, 0] == pytest.approx(1000, rel=1e-6)
    lines = ["d(A, t) = 1e4*(B - 3*A)", "d(B, t) = -1e4*(B - 3*A)", "A(0) = 4", "B(0) = 0"]
    assert Solved({"t": [0, 100]}, ["A", "B"], lines)("B", t=np.inf)[0, 0] == pytest.approx(3, rel=1e-8)
    logistic = ["d(u, t) = u*(1 - u(t - 0.5)/4)", "u = 0.1 before t = 0"]
    assert Solved({"t": [0, 10]}, ["u"], logistic)("u", t=np.inf)[0, 0] == pytest.approx(4, rel=1e-5)


def test_a_rod_comes_to_rest():
    lines = ["d(u, t) = d(u, x, x) + 2", "u = 0 at t = 0", "u = 0 at boundary"]
    assert Solved({"x": [0, 1], "t": [0, 0.01]}, ["u"], lines)("u", x=0.5, t=np.inf)[0, 0] == pytest.approx(
        0.25, rel=1e-3
    )


@pytest.mark.parametrize(
    "lines", [["d(u, t) = k", "u(0) = 0"], ["d(u, t, t) = -k*u", "u(0) = 1", "d(u, t) = 0 at t = 0"]]
)
def test_a_system_that_never_rests_says_so(lines):
    stated = problem(lines, ["u"], "m ~ normal(u, 1)", {"t": [1.0], "m": [0.0]}, {"k": "uniform(1, 2)"}, equilibrate={})
    with pytest.raises(rd.ProblemError, match="never comes to rest"):
        rd.evaluate(stated)


@pytest.mark.parametrize(
    ("lines", "observed", "model", "message"),
    [
        (["d(u, t) = -u(t - k)", "u(0) = 1"], "u", {}, "u = 0 before t = 0"),
        (["d(u, t) = -k*u", "u(0) = 1"], "u(t - k)", {}, "outside the domain.*before t = 0"),
        (["d(u, t) = -k*u(t + 1)", "u(0) = 1"], "u", {}, "in the future"),
        (["d(u, t) = -k*u(t/2)", "u(0) = 1"], "u", {}, "do not change"),
        (["d(u, t) = -k*u", "u = 1 before t = 1"], "u", {}, "the domain's start"),
        (["d(u, t) = -k*u", "u(0) = 1", "u = 1 when u == 0.5"], "u", {}, "for an instant only"),
        (["d(u, t) = -k*u", "u(0) = 1", "u = 1 when u < 0.5"], "u", {"method": "pinn"}, "needs the solver"),
        (["d(u, t) = -k*u", "u(0) = 1"], "u", {"equilibrate": {"kk": 0}}, "Did you mean 'k'"),
    ],
)
def test_what_cannot_be_meant_is_named(lines, observed, model, message):
    with pytest.raises(rd.ProblemError, match=message):
        rd.evaluate(
            problem(lines, ["u"], f"m ~ normal({observed}, 1)", {"t": T, "m": T}, {"k": "uniform(1, 2)"}, **model)
        )


@pytest.mark.parametrize("last", [3, 30])
def test_readings_see_a_triggered_jump_of_their_own_time_and_so_does_the_last(last):
    times = np.arange(1.0, last + 1)
    lines = ["d(due, t) = 0", "due(0) = 1", "due += 1 when t >= due"]
    stated = rd.Problem(
        model={"domain": {"t": [0, last]}, "states": ["due"], "equations": lines},
        data=rd.Data({"t": times, "y": times}, observe="y ~ normal(due, 1)"),
    )
    assert rd.evaluate(stated).columns["predicted"].tolist() == (times + 1).tolist()
