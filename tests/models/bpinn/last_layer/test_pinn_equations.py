"""Every kind of equation against the posterior of its closed-form solution."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from pinn_kit import GRID, assert_matches, normal_log_likelihoods, problem, scattered

import retrodict as rd

UNIT = [0, 1]


@dataclass
class Case:
    domain: dict
    equations: list
    exact: object
    model: dict = field(default_factory=dict)
    keep: object = None
    sd: float = 0.02


def outside_hole(x, y, **_):
    return np.hypot(x, y) > 0.3


HOLE = {"shapes": {"hole": "disc(0, 0, 0.3)"}, "region": "box - hole"}
CASES = {
    "rod": Case(
        {"x": UNIT}, ["-k*d(u, x, x) = sin(pi*x)", "u = 0 at boundary"], lambda k, x: sin(pi * x) / (k * pi**2), sd=0.06
    ),
    "rod in SI units": Case(
        {"x": [0, 1e-6]},
        ["-1e-9*k*d(u, x, x) = 1e-12*sin(pi*x/1e-6)", "u = 0 at boundary"],
        lambda k, x: 1e-15 * sin(pi * x / 1e-6) / (k * pi**2),
        sd=6e-17,
    ),
    "small change on a large value": Case(
        {"x": UNIT},
        ["-k*d(u, x, x) = 0.001", "u = 300 at boundary"],
        lambda k, x: 300 + 0.0005 * x * (1 - x) / k,
        sd=1e-5,
    ),
    "unknown in a Robin condition": Case(
        {"x": UNIT},
        ["d(u, x, x) = 0", "u = 1 at x = 0", "d(u, normal) = -k*u at x = 1"],
        lambda k, x: 1 - k * x / (1 + k),
    ),
    "beam": Case(
        {"x": UNIT},
        ["k*d(u, x, x, x, x) = 24", "u = 0 at boundary", "d(u, x) = 0 at boundary"],
        lambda k, x: (x * (1 - x)) ** 2 / k,
        sd=0.005,
    ),
    "boundary layer": Case(
        {"x": UNIT},
        ["d(u, x) = 0.002*d(u, x, x) + k", "u = 0 at boundary"],
        lambda k, x: k * (x - exp((x - 1) / 0.002)),
    ),
    "logistic growth": Case(
        {"t": [0, 12]}, ["d(u, t) = k*u*(1 - u)", "u = 0.001 at t = 0"], lambda k, t: 1 / (1 + 999 * exp(-k * t))
    ),
    "coupled states, one hidden and far smaller": Case(
        {"t": [0, 6]},
        ["d(u, t) = 1e9*v", "d(v, t) = -1e-9*k^2*u", "u = 1 at t = 0", "v = 0 at t = 0"],
        lambda k, t: cos(k * t),
        {"states": ["u", "v"]},
        sd=0.1,
    ),
    "dose": Case(
        {"t": [0, 4]},
        ["d(u, t) = -k*u", "u = 1 at t = 0", "u += 2 at t = 1.5"],
        lambda k, t: exp(-k * t) + 2 * (t >= 1.5) * exp(-k * (t - 1.5)),
        sd=0.05,
    ),
    "periodic": Case(
        {"x": [0, 2 * pi], "t": UNIT},
        ["d(u, t) + k*d(u, x) = 0.1*d(u, x, x)", "u = sin(x) at t = 0"],
        lambda k, x, t: exp(-0.1 * t) * sin(x - k * t),
        {"periodic": ["x"]},
    ),
    "hole with a flux condition": Case(
        {"x": [-1, 1], "y": [-1, 1]},
        ["d(u, x, x) + d(u, y, y) = 0", "u = k*x*(1 + 0.09/(x^2 + y^2)) at box", "d(u, normal) = 0 at hole"],
        lambda k, x, y: k * x * (1 + 0.09 / (x**2 + y**2)),
        HOLE,
        outside_hole,
    ),
    "triangle": Case(
        {"x": UNIT, "y": UNIT},
        ["-k*(d(u, x, x) + d(u, y, y)) = 40*(x + y)", "u = 0 at boundary"],
        lambda k, x, y: 20 * x * y * (1 - x - y) / k,
        {"shapes": {"plate": "polygon(0, 0, 1, 0, 0, 1)"}, "region": "plate"},
        lambda x, y: x + y < 1,
    ),
}
SLOW_CASES = {
    "travelling front": Case(
        {"x": [-1, 1], "t": UNIT},
        [
            "d(u, t) + k*u*d(u, x) = 0.02*d(u, x, x)",
            "u = (1 - tanh(k*(x + 0.3)/0.08))/2 at t = 0",
            "u = (1 - tanh(k*(x + 0.3 - k*t/2)/0.08))/2 at boundary",
        ],
        lambda k, x, t: (1 - np.tanh(k * (x + 0.3 - k * t / 2) / 0.08)) / 2,
    ),
    "disc in time": Case(
        {"x": [-1, 1], "y": [-1, 1], "t": UNIT},
        [
            "d(u, t) = k*(d(u, x, x) + d(u, y, y))",
            "u = sin(x + 1)*cos(y) at t = 0",
            "u = exp(-2*k*t)*sin(x + 1)*cos(y) at boundary",
        ],
        lambda k, x, y, t: exp(-2 * k * t) * sin(x + 1) * cos(y),
        {"shapes": {"dish": "disc(0, 0, 1)"}, "region": "dish"},
        lambda x, y, t: np.hypot(x, y) < 1,
    ),
    "cube": Case(
        {"x": UNIT, "y": UNIT, "z": UNIT},
        ["-k*(d(u, x, x) + d(u, y, y) + d(u, z, z)) = 3*pi^2*sin(pi*x)*sin(pi*y)*sin(pi*z)", "u = 0 at boundary"],
        lambda k, x, y, z: sin(pi * x) * sin(pi * y) * sin(pi * z) / k,
    ),
    "cube in time": Case(
        {"x": UNIT, "y": UNIT, "z": UNIT, "t": [0, 0.5]},
        [
            "d(u, t) = 0.1*k*(d(u, x, x) + d(u, y, y) + d(u, z, z))",
            "u = sin(pi*x)*sin(pi*y)*sin(pi*z) at t = 0",
            "u = 0 at boundary",
        ],
        lambda k, x, y, z, t: exp(-0.3 * pi**2 * k * t) * sin(pi * x) * sin(pi * y) * sin(pi * z),
    ),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)])
def test_posterior_matches_the_closed_form(name):
    case, rng = (CASES | SLOW_CASES)[name], np.random.default_rng(1)
    points = scattered(case.domain, 15, rng, case.keep)
    readings = case.exact(0.8, **points) + case.sd * rng.standard_normal(15)
    model = {"domain": case.domain, "equations": case.equations} | case.model
    posterior = rd.fit(problem(model, points | {"seen": readings}, f"seen ~ normal(u, {case.sd})"))
    assert_matches(posterior, normal_log_likelihoods(case.exact(GRID[:, None], **points), readings, case.sd))
    assert posterior.info["model"]["equations_settle_state"]


def test_experiments_have_their_own_conditions_and_new_ones_can_be_predicted():
    rng = np.random.default_rng(2)
    t, start = np.tile(np.linspace(0.2, 2, 6), 2), np.repeat([1.0, 3.0], 6)
    readings = start / (1 + 0.8 * start * t) + 0.03 * rng.standard_normal(12)
    model = {"domain": {"t": [0, 2]}, "equations": ["d(u, t) = -k*u^2", "u = start at t = 0"], "experiments": "run"}
    table = {"t": t, "start": start, "run": np.repeat(["a", "b"], 6), "seen": readings}
    posterior = rd.fit(problem(model, table, "seen ~ normal(u, 0.03)"))
    assert_matches(posterior, normal_log_likelihoods(start / (1 + GRID[:, None] * start * t), readings, 0.03))
    predicted = posterior.predict(t=[1.0], run=["c"], start=[2.0], what="u")
    assert predicted["curve_mean"][0] == pytest.approx(np.mean(2 / (1 + 2 * posterior["k"])), rel=0.005)


def test_a_measured_input_drives_the_state():
    rng, t = np.random.default_rng(3), np.linspace(0.1, 2, 12)

    def ramp(k, t):
        return np.where(t > 0, t / k - (1 - exp(-k * t)) / k**2, 0)

    def exact(k):
        return ramp(k, t) - 2 * ramp(k, t - 0.7)

    readings = exact(0.8) + 0.01 * rng.standard_normal(12)
    feed = rd.Input({"t": [0, 0.7, 2], "rate": [0, 0.7, -0.6]}, over="t", value="rate")
    model = {"domain": {"t": [0, 2]}, "equations": ["d(u, t) = feed(t) - k*u", "u = 0 at t = 0"]}
    posterior = rd.fit(problem(model, {"t": t, "seen": readings}, "seen ~ normal(u, 0.01)", inputs={"feed": feed}))
    assert_matches(posterior, normal_log_likelihoods(exact(GRID[:, None]), readings, 0.01))


def test_an_unknown_field_matches_gaussian_process_regression():
    """The state is the integral of the field, so the posterior is normal and known."""
    rng, x, fine = np.random.default_rng(4), np.linspace(0.1, 1, 10), np.linspace(0.0005, 0.9995, 1000)
    kernel = exp(-((fine[:, None] - fine) ** 2) / (2 * 0.3**2))
    integral = (fine < x[:, None]) / 1000
    readings = integral @ sin(4 * fine) + 0.01 * rng.standard_normal(10)
    gain = np.linalg.solve(integral @ kernel @ integral.T + 1e-4 * np.eye(10), integral @ kernel[500])
    mean, sd = gain @ readings, np.sqrt(1 - gain @ integral @ kernel[500])
    stated = rd.Problem(
        parameters={"f": "field(x, mean=0, sd=1, length=0.3)"},
        define={"middle": "f(0.5005)"},
        model={
            "domain": {"x": UNIT},
            "states": "u",
            "equations": ["d(u, x) = f(x)", "u = 0 at x = 0"],
            "method": "pinn",
        },
        data=rd.Data({"x": x, "seen": readings}, observe="seen ~ normal(u, 0.01)"),
    )
    posterior = rd.fit(stated)
    assert posterior.converged
    assert abs(posterior["middle"].mean() - mean) < 0.1 * sd
    assert posterior["middle"].std() == pytest.approx(sd, rel=0.07)


def test_a_forward_problem_needs_no_parameter_and_no_data():
    equations = ["d(u, x, x) + exp(u) = 0", "u = 0 at boundary"]
    model = {"domain": {"x": UNIT}, "states": "u", "equations": equations, "method": "pinn"}
    posterior = rd.fit(rd.Problem(model=model, define={"top": "u(0.5)"}))
    assert posterior.converged
    assert posterior["top"].mean() == pytest.approx(0.14053921, rel=1e-5)  # Bratu's problem, lower branch.


def test_a_mirror_image_of_the_mode_is_found():
    x = np.linspace(0.1, 0.9, 9)
    model = {"domain": {"x": UNIT}, "equations": ["-d(u, x, x) = k^2*pi^2*sin(pi*x)", "u = 0 at boundary"]}
    table = {"x": x, "seen": 0.64 * sin(pi * x)}
    posterior = rd.fit(problem(model, table, "seen ~ normal(u, 0.02)", parameters={"k": "normal(0.3, 1)"}))
    assert posterior.converged
    assert np.mean(posterior["k"] > 0) == pytest.approx(1 / (1 + exp(-2 * 0.3 * 0.8)), abs=0.04)


def test_many_periods_do_not_trap_the_frequency():
    t = np.linspace(0, 10, 120)
    model = {"domain": {"t": [0, 10]}, "equations": ["d(u, t, t) = -k^2*u", "u = 1 at t = 0", "d(u, t) = 0 at t = 0"]}
    table = {"t": t, "seen": cos(7.3 * t)}
    posterior = rd.fit(problem(model, table, "seen ~ normal(u, 0.05)", parameters={"k": "uniform(1, 20)"}))
    sd = 0.05 / np.linalg.norm(t * sin(7.3 * t))
    assert posterior.converged
    assert abs(posterior["k"].mean() - 7.3) < 0.15 * sd
    assert posterior["k"].std() == pytest.approx(sd, rel=0.07)


def growth_from(start):
    t = np.linspace(0, -2 * np.log(start), 30)
    readings = 1 / (1 + (1 / start - 1) * exp(-0.8 * t)) + 0.02 * np.random.default_rng(6).standard_normal(30)
    model = {"domain": {"t": [0, t[-1]]}, "equations": ["d(u, t) = k*u*(1 - u)", f"u = {start} at t = 0"]}
    exact = normal_log_likelihoods(1 / (1 + (1 / start - 1) * exp(-GRID[:, None] * t)), readings, 0.02)
    return problem(model, {"t": t, "seen": readings}, "seen ~ normal(u, 0.02)"), exact


def test_growth_over_five_decades():
    stated, exact = growth_from(1e-5)
    assert_matches(rd.fit(stated), exact)


@pytest.mark.slow
def test_growth_past_the_networks_precision_is_not_converged():
    assert not rd.fit(growth_from(1e-14)[0]).converged


@pytest.mark.slow
def test_a_corner_that_points_into_the_region():
    rng = np.random.default_rng(7)
    points = scattered({"x": [-1, 1], "y": [-1, 1]}, 20, rng, lambda x, y: (x < 0) | (y > 0))
    shape = np.hypot(*points.values()) ** (2 / 3) * sin(2 / 3 * (np.arctan2(points["y"], points["x"]) % (2 * pi)))
    readings = 0.8 * shape + 0.02 * rng.standard_normal(20)
    outer = "u = k*(x^2 + y^2)^(1/3)*sin(2/3*mod(atan2(y, x), 2*pi)) at box"
    model = {
        "domain": {"x": [-1, 1], "y": [-1, 1]},
        "shapes": {"notch": "polygon(0, 0, 0, -1, 1, -1, 1, 0)"},
        "region": "box - notch",
        "equations": ["d(u, x, x) + d(u, y, y) = 0", "u = 0 at notch", outer],
    }
    posterior = rd.fit(problem(model, points | {"seen": readings}, "seen ~ normal(u, 0.02)"))
    assert_matches(posterior, normal_log_likelihoods(GRID[:, None] * shape, readings, 0.02))
