"""Starts that the conditions give only implicitly, against closed forms."""

import numpy as np
import pytest

import retrodict as rd


def solution(equations, states=("A",), t=(0,), what="A", method="auto", **define):
    model = {"domain": {"t": [0, 10]}, "states": list(states), "equations": equations, "method": method}
    return rd.fit(rd.Problem(model=model, define=define)).predict(t=list(t), what=what)["curve_mean"].to_numpy()


@pytest.mark.parametrize("unit", [1, 1e-9, 1e7])
@pytest.mark.parametrize(
    ("rate", "rest"),
    [
        ("2*c + A*(1 - A/c)", 2.0),  # The other root is -1.
        ("A*(1 - A/(7*c))", 7.0),
        ("c - 3*c*A/(2*c + A)", 1.0),
        ("-(A + 4*c)*(1 + (A/c)^2)", -4.0),
        ("3*c - 2*A", 1.5),
    ],
)
def test_a_start_at_rest_is_the_stable_state(rate, rest, unit):
    found = solution([f"d(A, t) = {rate}", "d(A, t) = 0 at t = 0"], t=[0, 10], c=unit)
    np.testing.assert_allclose(found, rest * unit, rtol=1e-4)


def test_rest_comes_before_a_switch_and_a_dose():
    equations = ["d(A, t) = (t <= 0)*(4 - A^2) - (t > 0)*A", "d(A, t) = 0 at t = 0", "A += 1 at t = 1"]
    np.testing.assert_allclose(solution(equations, t=[0, 2]), [2, 2 * np.exp(-2) + np.exp(-1)], rtol=1e-4)


def test_a_total_that_is_conserved_can_be_stated():
    equations = ["d(A, t) = B - A^2", "d(B, t) = A^2 - B", "d(A, t) = 0 at t = 0"]
    assert solution([*equations, "A + B = 6 at t = 0"], ["A", "B"]) == pytest.approx(2)


@pytest.mark.parametrize("states", ["SX", "XS"])
@pytest.mark.parametrize("growth", [0.2, 0.4, 2])
def test_a_chemostat_rests_with_its_cells_unless_they_wash_out(states, growth):
    equations = ["d(S, t) = 0.3*(10 - S) - 2*g*S/(1 + S)*X", "d(X, t) = (g*S/(1 + S) - 0.3)*X"]
    found = solution([*equations, "d(S, t) = 0 at t = 0", "d(X, t) = 0 at t = 0"], states, what="X", g=growth)
    assert found == pytest.approx((10 - 0.3 / (growth - 0.3)) / 2 if growth > 0.33 else 0)


def test_a_neuron_rests_below_zero():
    assert solution(["d(A, t) = (A + 65)*(A + 50)/10", "d(A, t) = 0 at t = 0"]) == pytest.approx(-65)


def test_each_draw_of_a_fit_has_its_own_rest():
    equations = ["d(S, t) = 1 - S - b*S*I", "d(I, t) = b*S*I - 2*I", "d(S, t) = 0 at t = 0", "d(I, t) = 0 at t = 0"]
    problem = rd.Problem(
        parameters={"b": "uniform(0, 10)"},
        model={"domain": {"t": [0, 1]}, "states": ["I", "S"], "equations": equations},
        data=rd.Data({"t": [0.5], "y": [0.25]}, observe="y ~ normal(I, 0.001)"),
    )
    posterior = rd.fit(problem, ess=200)
    assert (posterior.converged, posterior.info["failed_runs"]) == (True, 0)
    assert posterior["b"].mean() == pytest.approx(4, abs=0.005)


def test_a_second_order_state_rests_where_the_force_vanishes():
    equations = ["d(A, t, t) = 10 - A - A^3", "d(A, t) = 0 at t = 0", "d(A, t, t) = 0 at t = 0"]
    assert solution(equations) == pytest.approx(2)


def test_an_implicit_start_with_one_solution_is_solved():
    assert solution(["d(A, t) = -A", "A + exp(A) = 1 + exp(1) at t = 0"], t=[1]) == pytest.approx(np.exp(-1), 1e-4)


@pytest.mark.parametrize(
    ("equations", "states", "method", "message"),
    [
        (["d(A, t) = -A*(A - 1)*(A - 3)", "d(A, t) = 0 at t = 0"], "A", "auto", "several steady states"),
        (["d(A, t) = -(A + 70)*(A + 40)*(A - 2)", "d(A, t) = 0 at t = 0"], "A", "auto", "several steady states"),
        (["d(A, t) = 2 + A*(1 - A)", "2 + A*(1 - A) = 0 at t = 0"], "A", "auto", "several solutions"),
        (["d(A, t) = 2 + A*(1 - A)", "d(A, t) = 0 at t = 0"], "A", "pinn", "cannot tell which is stable"),
        (
            ["d(A, t) = 5/(1 + B^2) - A", "d(B, t) = 5/(1 + A^2) - B", "d(A, t) = 0 at t = 0", "d(B, t) = 0 at t = 0"],
            "AB",
            "auto",
            "several steady states",
        ),
    ],
)
def test_a_start_that_is_ambiguous_is_refused(equations, states, method, message):
    with pytest.raises(rd.ProblemError, match=message):
        solution(equations, states, method=method)


@pytest.mark.parametrize("engine", ["smc", "nuts"])
def test_draws_that_never_come_to_rest_get_no_probability(engine):
    # A² at rest is 1/k² for either sign of k, but only a positive k is stable.
    problem = rd.Problem(
        parameters={"k": "normal(0, 2)"},
        model={"domain": {"t": [0, 1]}, "states": ["A"], "equations": ["d(A, t) = 1 - k*A", "d(A, t) = 0 at t = 0"]},
        data=rd.Data({"t": [0.5], "y": [1.0]}, observe="y ~ normal(A^2, 0.05)"),
    )
    assert rd.fit(problem, engine=engine, ess=200)["k"].min() > 0


def test_a_dose_on_a_row_without_a_reading_is_not_lost():
    table = {"id": [1, 1, 1], "t": [1, 2, 3], "dose": [0, 5, 0], "y": [0.9, np.nan, 5.0]}
    equations = ["d(A, t) = -k*A", "A = 1 at t = 0", "A += dose at t = 2"]
    model = {"domain": {"t": [0, 3]}, "states": ["A"], "equations": equations, "experiments": "id"}
    with pytest.raises(rd.ProblemError, match="'dose', which varies within id = 1"):
        rd.fit(
            rd.Problem(parameters={"k": "uniform(0, 1)"}, model=model, data=rd.Data(table, observe="y ~ normal(A, 1)"))
        )
