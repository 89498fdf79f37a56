"""States that nothing observes, whose prior must not decide anything unannounced."""

import numpy as np
import pytest
from pinn_kit import GRID, assert_matches, problem

import retrodict as rd
from retrodict.models.bpinn.last_layer import storage, verdict
from retrodict.report.maps import equation_panels, state_panels

Y = np.linspace(0.02, 0.98, 25)
NOISE = 0.01 * np.random.default_rng(0).standard_normal(len(Y))
PIPE = {
    "domain": {"y": [0, 1]},
    "states": ["u", "G"],
    "equations": ["0.02*k*d(u, y, y) = -G", "d(G, y) = 0", "u = 0 at boundary"],
}


@pytest.fixture(scope="module")
def pipe():
    table = {"y": Y, "seen": 4 * Y * (1 - Y) + NOISE}
    return rd.fit(problem(PIPE, table, "seen ~ normal(u, 0.01)", define={"ratio": "G(0.5)/k"}))


def test_a_hidden_pressure_gradient_follows_the_readings_and_leaves_the_viscosity_its_prior(pipe):
    assert_matches(pipe, np.zeros(len(GRID)))
    shape = Y * (1 - Y) / 0.04
    sd = 0.01 / np.linalg.norm(shape)
    assert abs(pipe["ratio"].mean() - (0.16 + shape @ NOISE / (shape @ shape))) < 0.15 * sd
    assert pipe["ratio"].std() == pytest.approx(sd, rel=0.07)


def test_a_parameter_that_only_the_states_prior_would_settle_is_named():
    """One reading fits any rate, given the right start."""
    model = {"domain": {"t": [0, 1]}, "equations": ["d(u, t) = -3*k*u"]}
    table = {"t": [0.999, 1.0], "seen": [1.0, 1.02]}
    posterior = rd.fit(problem(model, table, "seen ~ normal(u, 0.02)"))
    assert not posterior.converged
    (message,) = [finding.message for finding in posterior.findings if finding.kind == "not_converged"]
    assert "do not settle k" in message and "solver" not in message


def test_where_no_condition_is_missing_the_pull_of_the_states_prior_is_blamed_on_rounding():
    """As in chaos, where the equations cannot be solved without the readings."""
    model = {"domain": {"t": [0, 1]}, "equations": ["d(u, t) = -k*u", "u(0) = 1"]}
    result = rd.fit(problem(model, {"t": Y, "seen": np.exp(-Y) + NOISE}, "seen ~ normal(u, 0.01)")).result
    point = storage.load_point(result.state["anchor"], result.setup.model.task(result.setup))
    unpinned = point.changed(rule="conditioned", residual_sd=1e-4)
    assert not verdict.incurable(unpinned, np.zeros(1))
    (message,) = verdict.incurable(unpinned, np.ones(1))
    assert "chaos" in message and 'method = "solver"' in message and "missing" not in message


def test_the_report_shows_every_state_and_every_equation():
    rng = np.random.default_rng(1)
    x, y = rng.random((2, 20))
    equations = ["u = k*x*y", "v = d(u, x)", "p = d(u, y) + v"]
    model = {"domain": {"x": [0, 1], "y": [0, 1]}, "states": ["u", "v", "p"], "equations": equations}
    result = rd.fit(problem(model, {"x": x, "y": y, "seen": x * y}, "seen ~ normal(u, 0.01)")).result
    assert [panel.caption[0] for panel in state_panels(result)] == list("uuvvpp")
    assert all(line in panel.caption for line, panel in zip(equations, equation_panels(result), strict=True))


@pytest.mark.slow
def test_velocities_that_fit_every_viscosity_do_not_pass_for_a_measurement_of_it():
    rng = np.random.default_rng(2)
    x, y = rng.random((2, 100))
    table = {"x": x, "y": y, "along": rng.normal(4 * y * (1 - y), 0.01), "across": rng.normal(0, 0.01, 100)}
    equations = [
        f"u*d({w}, x) + v*d({w}, y) + d(p, {a}) = 0.02*k*(d({w}, x, x) + d({w}, y, y))" for w, a in ("ux", "vy")
    ]
    model = {
        "domain": {"x": [0, 1], "y": [0, 1]},
        "states": list("uvp"),
        "equations": [*equations, "d(u, x) + d(v, y) = 0"],
    }
    observe = ["along ~ normal(u, 0.01)", "across ~ normal(v, 0.01)"]
    posterior = rd.fit(problem(model, table, observe, parameters={"k": "lognormal(0, 1)"}))
    assert not posterior.converged
    (message,) = [finding.message for finding in posterior.findings if finding.kind == "not_converged"]
    assert "Measure p" in message and posterior.info["model_runs"] < 100
