"""Integrals, sums, roots and convolutions, against closed forms and SciPy."""

import jax
import numpy as np
import pytest
from scipy import integrate, special

import retrodict as rd
from retrodict.fitting.run import set_up

T = np.array([0.3, 0.7, 1.0, 2.5, 4.0, 5.0, 9.0, 11.0, 20.0])
RNG = np.random.default_rng(0)
KNOTS = np.cumsum(RNG.uniform(0.005, 0.03, 700)) - 1
ROUGH = np.exp(-((KNOTS - 1) ** 2)) * RNG.uniform(0.5, 1.5, 700)


def problem_of(mean, interpolate="linear", **others):
    rough = rd.Input({"t": KNOTS, "r": ROUGH}, over="t", value="r", interpolate=interpolate)
    data = rd.Data({"t": T, "y": np.ones(len(T))}, observe=f"y ~ normal({mean}, 1)")
    return rd.Problem(**{"parameters": {"a": "uniform(0, 3)"}, "inputs": {"r": rough}, "data": data} | others)


def predicted(mean, a=1.5, **others):
    return rd.evaluate(problem_of(mean, **others), {"a": a}).columns["predicted"]


CLOSED = {
    "integral(exp(-a*x), x, 0, t)": lambda a: -np.expm1(-a * T) / a,
    "integral(sin(40*x), x, t, a)": lambda a: (np.cos(40 * T) - np.cos(40 * a)) / 40,
    "integral(a/sqrt(x) + log(x), x, 0, t)": lambda a: 2 * a * T**0.5 + T * np.log(T) - T,
    "integral(exp(-x) + 1e6*exp(-1e6*a*x), x, 0, t)": lambda a: 1 - np.exp(-T) + 1 / a,
    "integral(exp(-((x - a)/0.001)^2), x, 0, 100*t)*1000": lambda a: np.pi**0.5 + 0 * T,
    "integral(exp(-(log(x/a)/0.02)^2)/x, x, 0, 1000*t)*50": lambda a: np.pi**0.5 + 0 * T,
    "integral(1/cosh((x - a)*1e4)^2, x, -100*t, 900)*1e4": lambda a: 2 + 0 * T,
    "integral(exp(-1e6*(x - a)*(x - a)), x, -100*t, 900)*1e3": lambda a: np.pi**0.5 + 0 * T,
    "integral(where(mod(x, 24) < 0.001, a, 0), x, t, 250)*100": lambda a: a + 0 * T,
    "sum(sum(sum(a*i*j*k, k, 1, 60), j, 1, 60), i, 1, 60)/1830^3": lambda a: a + 0 * T,
    "integral(where(x < a, x, 0), x, 0, t)": lambda a: np.minimum(a, T) ** 2 / 2,
    "integral(sin(a*x)/x, x, -t, t)": lambda a: 2 * special.sici(a * T)[0],
    "integral(integral(x*z, z, 0, a*x), x, 0, t)": lambda a: a**2 * T**4 / 8,
    "sum(exp(-a*i*t), i, 1, 500)": lambda a: 1 / np.expm1(a * T),
    "sum(a*i, i, 1, floor(t))": lambda a: a * np.floor(T) * (np.floor(T) + 1) / 2,
    "root(x*exp(x) - a*t, x, -1, 1000)": lambda a: special.lambertw(a * T).real,
    "root(log(x) + 20*a, x, 0, t)*1e13": lambda a: np.exp(-20 * a) * 1e13 + 0 * T,
    "root(x*(x - a*t/1e4), x, 0, 1)": lambda a: a * T / 1e4,
    "root(integral(exp(z), z, 0, x) - a*t, x, 0, 9)": lambda a: np.log1p(a * T),
    "convolve(exp(-a*t), exp(-t), t)": lambda a: (np.exp(-T) - np.exp(-a * T)) / (a - 1),
}


@pytest.mark.parametrize("text", CLOSED)
def test_values_and_gradients_match_closed_forms(text):
    np.testing.assert_allclose(predicted(text), CLOSED[text](1.5), rtol=1e-7, atol=1e-12)
    ahead, behind = (-((CLOSED[text](1.5 + step) - 1) ** 2).sum() / 2 for step in (1e-6, -1e-6))
    slope = rd.log_likelihood(problem_of(text)).gradient({"a": 1.5})["a"]
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-5)


def random_function(rng, depth):
    if not depth:
        return f"({rng.uniform(-3, 3):.3f}*x + {rng.uniform(-1, 1):.3f}*a)"
    form = rng.choice(["sin({})", "atan({})", "exp(-{}^2)", "abs({})", "max({}, {})", "({}*{})", "({} + r({}))"])
    return form.format(random_function(rng, depth - 1), random_function(rng, 0))


@pytest.mark.parametrize("seed", range(12))
def test_each_undoes_what_it_should_on_random_functions(seed):
    define = {"f": random_function(np.random.default_rng(seed), 3), "g": "x^3 + x + atan(f)/1e6"}
    tried = "integral(d(f, x), x, -a, t/4) + root(g - g(x=t/4), x, -9, 9) + sum(f(x=i) - f(x=i - 1), i, 1, 70)"
    expected = "f(x=t/4) - f(x=-a) + t/4 + f(x=70) - f(x=0)"
    np.testing.assert_allclose(predicted(tried, define=define), predicted(expected, define=define), 1e-6, 1e-6)


def test_cancellation_in_the_integrand_does_not_stall_it():
    found = predicted("integral((1 - cos(x - a))/(x - a)^2, x, a - t, a + t)")
    np.testing.assert_allclose(found, 2 * (special.sici(T)[0] - (1 - np.cos(T)) / T), rtol=1e-7)


def test_a_singularity_away_from_zero_is_resolved_as_far_as_rounding_allows():
    np.testing.assert_allclose(predicted("integral(1/sqrt(t^2 - x^2), x, -t, t)"), np.pi, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "exact"),
    [
        ("integral(1/sqrt(abs(x - a)), x, 0, t + 2)", lambda a: 2 * (a**0.5 + (T + 2 - a) ** 0.5)),
        ("integral(abs(a*x - 1)^-0.4, x, 0, t + 2)", lambda a: (1 + (a * (T + 2) - 1) ** 0.6) / (0.6 * a)),
        ("integral(1/sqrt(abs(x^2 - a)), x, 0, t + 2)", lambda a: np.pi / 2 + np.arccosh((T + 2) / a**0.5)),
    ],
)
def test_the_gradient_follows_a_singularity_that_an_unknown_moves(text, exact):
    function = rd.log_likelihood(problem_of(text))
    for a in (1.37, 1.9):
        ahead, behind = (-((exact(a + step) - 1) ** 2).sum() / 2 for step in (1e-6, -1e-6))
        assert function.gradient({"a": a})["a"] == pytest.approx((ahead - behind) / 2e-6, rel=5e-4)


@pytest.mark.parametrize("interpolate", ["linear", "step"])
@pytest.mark.parametrize(
    ("text", "rate", "shift"),
    [
        ("convolve(exp(-t), r(t), t)", 1, 0),
        ("convolve(r(t - a), exp(-300*t), t)", 300, 1.5),
        ("convolve(exp(-t), sqrt(r(t - a)^2), t)", 1, 1.5),
    ],
)
def test_a_rough_response_is_convolved_exactly(text, rate, shift, interpolate):
    def exact(t):
        edges = np.append(KNOTS[t > KNOTS], t)
        heights = np.interp(edges, KNOTS, ROUGH)
        slopes = np.diff(heights) / np.diff(edges) * (interpolate == "linear")
        lower, upper = np.exp(-rate * (t - edges[:-1])), np.exp(-rate * (t - edges[1:]))
        return np.sum(((heights[:-1] - slopes / rate) * (upper - lower) + slopes * np.diff(edges) * upper) / rate)

    expected = [exact(t - shift) for t in T]
    np.testing.assert_allclose(predicted(text, interpolate=interpolate), expected, rtol=1e-7)


def test_jax_differentiates_through_routines():
    problem = problem_of("convolve(exp(-t), r(t - a), t) + root(x^3 - a*t, x, 0, 9)")
    likelihood, function = set_up(problem).likelihood, rd.log_likelihood(problem)

    def total(a):
        values = {"a": a[None]}
        return likelihood.log_total(values, likelihood.predictions(values, [], 1, jax.numpy), jax.numpy)[0]

    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(total))(1.5)
    assert float(slope) == pytest.approx(np.diff(function({"a": [1.4999, 1.5001]}))[0] / 2e-4, rel=1e-4)


def ode(rate):
    return {"domain": {"t": [0, 20]}, "states": ["u"], "equations": [f"d(u, t) = {rate}", "u = 1 at t = 0"]}


def test_an_equation_may_hold_a_root_and_an_integral():
    found = predicted("u", model=ode("root(v + a*u, v, -5, 5) + integral(cos(s), s, 0, t) + convolve(r(t), 0*t, t)"))
    np.testing.assert_allclose(found, (1.5 * np.sin(T) - np.cos(T) + 4.25 * np.exp(-1.5 * T)) / 3.25, atol=1e-4)


def test_a_state_can_be_integrated_and_convolved():
    found = predicted("integral(u(s), s, 0, t) + convolve(u, exp(-t), t)", model=ode("-a*u"))
    np.testing.assert_allclose(found, -np.expm1(-1.5 * T) / 1.5 + 2 * (np.exp(-T) - np.exp(-1.5 * T)), atol=1e-4)


def test_a_function_is_convolved_with_a_rough_response():
    found = predicted("convolve(model, r, t)", model=lambda t, a: np.exp(-a * t))
    np.testing.assert_allclose(found, predicted("convolve(exp(-a*t), r, t)"), rtol=1e-6, atol=1e-8)


def test_a_sum_runs_over_an_array():
    problem = problem_of("sum(c[i]*t^i, i, 0, 2)", parameters={"c": {"prior": "normal(0, 1)", "shape": 3}})
    np.testing.assert_allclose(rd.evaluate(problem, {"c": [1, 2, 3]}).columns["predicted"], np.polyval([3, 2, 1], T))


@pytest.mark.parametrize("engine", ["auto", "nuts"])
def test_a_fit_agrees_with_quadrature(engine):
    y = special.sici(1.2 * T)[0] + RNG.normal(0, 0.1, len(T))
    data = rd.Data({"t": T, "y": y}, observe="y ~ normal(integral(sin(a*x)/x, x, 0, t), 0.1)")
    posterior, grid = rd.fit(problem_of("", data=data), engine=engine, ess=1000), np.linspace(0, 3, 3001)
    density = np.exp(-50 * ((special.sici(grid[:, None] * T)[0] - y) ** 2).sum(1))
    assert posterior.converged
    assert (
        abs(posterior["a"].mean() - integrate.trapezoid(grid * density) / density.sum()) < 0.15 * posterior["a"].std()
    )


def test_a_bracket_that_cuts_the_posterior_is_not_converged():
    posterior = rd.fit(problem_of("root(x - a, x, 0, 1.1)"))
    assert not posterior.converged
    assert "Move the limits" in posterior.findings[0].message


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        ("integral(a/x, x, 0, 1)", "does not converge"),
        ("integral(a/(1 - x), x, 0, 1)", "does not converge"),
        ("integral(x, a + 1, 0, 1)", "name of its own"),
        ("integral(a*x, a, 0, 1)", "name of its own"),
        ("integral(a*x, x, 0, inf)", "finite limits"),
        ("integral(a*x, x, 0)", "wrong arguments"),
        ("root(sin(x + a), x, 0, 9)", "several"),
        ("root(a/(x - 0.3), x, 0, 1)", "no zero"),
        ("root(a, x, 0, 1)", "does not use x"),
        ("sum(a*i, i, 0, 1e9)", "at most"),
        ("root(lag(a*x), x, 0, 1)", "cannot depend on the variable"),
        ("sum(a*i, i, 0, t)", "whole limits"),
        ("convolve(a*t, r(t), t - 1)", "do not use"),
    ],
)
def test_what_cannot_be_computed_is_refused(mean, message):
    with pytest.raises(rd.ProblemError, match=message):
        rd.fit(problem_of(mean))
