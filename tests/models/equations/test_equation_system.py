"""Reading equations and their geometry, and refusing those that cannot be used."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from retrodict.errors import ProblemError
from retrodict.inference.setup import assemble
from retrodict.models.bpinn.shared.settings import PinnSettings
from retrodict.models.equations.system import System
from retrodict.models.kinds import build_model
from retrodict.problem.problem import Problem

HEAT = ["d(u, t) = k*d(u, x, x)", "u = sin(pi*x) at t = 0", "u = 0 at boundary"]


def heat(equations=HEAT, data=(), pinn=None, **keys):
    model = {"domain": {"x": [0, 1], "t": [0, 1]}, "states": ["u"], "equations": equations} | keys
    return Problem(parameters={"k": "lognormal(0, 1)"}, model=model, data=data, pinn=pinn)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("d(v, t) = -u", "'v' is not a state"),
        ("u = kk at x = 0.5", "'kk' is not a state, a coordinate.*Did you mean 'k'"),
        ("u = 0 at x = 2", "x = 2 is outside the domain"),
        ("u = 0 at y = 0", "'y' is not a coordinate"),
        ("d(u, z) = 0", "'z' is not a coordinate"),
        ("u = 0 at boundry", "Did you mean 'boundary'"),
        ("u = 1 at x = 0", "contradicts line 3"),
        ("u(x, 0) = k", "contradicts line 2"),
        ("d(u, normal) = 0 at x = 0.5", "no outward normal"),
        ("d(u, normal) = 0", "only on an edge"),
        ("du/dt = -k*u", r"Write a derivative as d\(u, t\)"),
        ("k = 2", "says nothing about any state"),
        ("d(u, t) = u(x, t - 1)", "delays"),
        ("u = 0 at x = k", "must be a number"),
        ("u += 1 at t = 3", "t = 3 is outside"),
        ("u += 1 at x = 0", "Write a jump as"),
    ],
)
def test_an_unusable_line_is_named(line, message):
    with pytest.raises(ProblemError, match=f"line 4 .*{message}"):
        build_model(heat([*HEAT, line]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"domain": {"x": [1, 0], "t": [0, 1]}}, "not a range"),
        ({"periodic": "y"}, "'y' is not a coordinate"),
        ({"states": ["u", "v"]}, "Add one for v"),
        ({"method": "solver", "equations": HEAT[:2]}, "need 1 condition at x = 0, and have none"),
        ({"method": "solver", "equations": HEAT[::2]}, "at the start of t, and have none"),
        ({"method": "solver", "equations": ["d(u, t) = d(u, x, x, x)", *HEAT[1:]]}, "second order in space"),
        (
            {"method": "solver", "equations": ["d(u, t) = d(u, x)", *HEAT[1:]]},
            "need 1 condition where the flow along x enters",
        ),
        ({"method": "solver", "periodic": "x", "equations": [*HEAT[:2], "u = 0 at x = 0"]}, "which is periodic"),
        (
            {"method": "solver", "domain": {"x": [0, 1]}, "equations": ["d(u, x, x) = 0", "d(u, x) = k at boundary"]},
            "leaves its level free",
        ),
        ({"method": "solver", "pinn": {"layers": [8]}}, "has no effect"),
    ],
)
def test_an_unusable_model_gets_its_reason(changes, message):
    with pytest.raises(ProblemError, match=message):
        build_model(heat(**changes))


@pytest.mark.parametrize("pinn", [{"layers": [10**6]}, {"layers": [999] * 5}, {"points": 10**9}, {"residual_sd": 0}])
def test_network_limits(pinn):
    with pytest.raises(ProblemError, match=r"\[pinn\] " + next(iter(pinn))):
        PinnSettings.of(heat(pinn=pinn))


def test_auto_takes_the_solver_only_where_it_applies():
    assert build_model(heat()).traits.method == "solver"
    assert build_model(heat(HEAT[:2])).traits.method == "pinn"
    assert build_model(heat(pinn={"layers": [8]})).traits.method == "pinn"


@pytest.mark.parametrize(
    ("conditions", "hint"),
    [([], "need 1 condition at the start of t, and have none"), (["u(0) = 1", "u = 10 at t = 12"], "+=")],
)
def test_auto_says_why_it_left_the_solver(conditions, hint):
    (finding,) = build_model(heat(["d(u, t) = -k*u", *conditions], domain={"t": [0, 24]})).findings
    assert hint in finding.message


@pytest.mark.parametrize(
    ("rows", "message"),
    [({"x": [0.5, 1.5], "w": [1, 1]}, "row .: x = 1.5, t = 1 is outside"), ({"x": [0, 1], "w": [1, 2]}, "'w'.*varies")],
)
def test_data_that_do_not_fit_the_equations(rows, message):
    data = {"file": {"t": [1, 1], "y": [0, 0], "run": ["a", "a"], **rows}, "observe": "y ~ normal(u, 1)"}
    problem = heat([HEAT[0] + " + w", *HEAT[1:]], data, experiments="run")
    model = build_model(problem)
    with pytest.raises(ProblemError, match=message):
        model.check(assemble(problem, model).likelihood.probes)


@pytest.mark.parametrize(
    ("term", "hidden"),
    [
        ("d(where(x < 0.5, 1, k)*d(u, x), x)", True),
        ("d(abs(x - 0.5)*u, x, x)", True),
        ("where(x < 0.5, 1, k)*d(u, x, x)", False),
        ("d(where(t < 0.5, 1, k)*d(u, x), x)", False),
    ],
)
def test_a_step_inside_a_derivative_is_noticed(term, hidden):
    assert System(heat([f"d(u, t) = {term}"])).equations[0].hides_step is hidden


def test_time_is_known_by_its_conditions_and_is_no_part_of_the_boundary():
    lines = [line.replace("t)", "age)").replace("t =", "age =") for line in HEAT]
    system = System(heat(lines, domain={"age": [0, 1], "x": [0, 1]}))
    assert system.geometry.time == "age"
    assert [system.geometry.side(face) for face in system.conditions[1].faces] == [("x", -1), ("x", 1)]


def test_points_and_normals_of_a_plate_with_a_hole_and_a_cut_corner():
    shapes = {"hole": "disc(1, 0.5, 0.2)", "corner": "polygon((0, 0), (0.4, 0), (0, 0.4))"}
    geometry = System(heat([], domain={"x": [0, 2], "y": [0, 1]}, shapes=shapes, region="box - hole - corner")).geometry
    area = 2 - np.pi * 0.2**2 - 0.08
    inside = geometry.interior(4000)
    assert geometry.contains(inside).all()
    assert inside[:, 0].mean() == pytest.approx((2 - np.pi * 0.2**2 - 0.08 * 0.4 / 3) / area, abs=2e-3)
    assert_allclose(geometry.contains(np.array([[1, 0.5], [1.2, 0.5], [0.1, 0.1], [2, 1], [2.1, 1]])), [0, 1, 0, 1, 0])

    # By the divergence theorem, the outflow of the position vector is twice the area.
    lengths = {"hole": 0.4 * np.pi, "corner": 0.4 * 2**0.5, ("x", 0): 0.6, ("x", 2): 1, ("y", 0): 1.6, ("y", 1): 2}
    outflow = 0
    for face in geometry.faces({}, "boundary"):
        points, normals = geometry.on([face], 200)
        outflow += (points * normals).sum(1).mean() * lengths[face.shape or face.fixed[0]]
    assert outflow == pytest.approx(2 * area, rel=1e-3)
