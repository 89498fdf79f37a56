"""Manufactured solutions. Each source is the equation's own operator, applied to the solution as a formula."""

import math

import meshio
import numpy as np
import pytest
import skfem
from fem_kit import KINDS, error, layered_wall, scattered, solver_for, unit_mesh
from skfem.io.meshio import to_meshio

import retrodict as rd

SMOOTH = {1: "sin(2*x + 1)", 2: "sin(2*x + y)*exp(y)", 3: "sin(2*x + y)*exp(y - z)"}


def smooth(x, y=None, z=0.0):
    return np.sin(2 * x + 1) if y is None else np.sin(2 * x + y) * np.exp(y - z)


def diffusion(names):
    """With a conductivity that varies, a value on one side and a law of transfer on the others."""
    operator = " + ".join(f"d((1 + x^2)*d(@, {name}), {name})" for name in names)
    sides = [f"{name} = {end}" for name in names for end in (0, 1)]
    transfer = [f"d(u, normal) + 2*u = d(w, normal) + 2*w at {side}" for side in sides[1:]]
    return [f"{operator.replace('@', 'u')} = {operator.replace('@', 'w')}", "u = w at x = 0", *transfer]


def order(solver, exact, coarse=1):
    return math.log2(error(solver, exact, coarse) / error(solver, exact, 2 * coarse))


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_each_cell_of_a_file_shows_its_order(kind, degree, tmp_path):
    names = "xyz"[: KINDS[kind].elem.refdom.dim()]
    mesh, points = unit_mesh(tmp_path / "unit.vtu", kind, 6 - len(names)), scattered(names)
    model = {"mesh": mesh, "elements": degree, "states": "u", "equations": diffusion(names)}
    solver = solver_for(model, points, define={"w": SMOOTH[len(names)]})
    assert order(solver, smooth(**points)) == pytest.approx(degree + 1, abs=0.3)


@pytest.mark.parametrize(
    ("names", "degree"),
    [("x", 3), ("x", 4), ("xy", 2), ("xy", 3), ("xy", 4), pytest.param("xyz", 3, marks=pytest.mark.slow)],
)
def test_a_box_shows_its_order(names, degree):
    model = {"domain": dict.fromkeys(names, (0, 1)), "elements": degree, "states": "u", "equations": diffusion(names)}
    solver = solver_for(model, points := scattered(names), define={"w": SMOOTH[len(names)]})
    assert order(solver, smooth(**points)) == pytest.approx(degree + 1, abs=0.3)


def test_elasticity_under_tractions_on_a_curved_hole():
    """Lamé's thick ring under a pressure within, in plane strain."""
    lam, mu, inner = 2.0, 0.7, 0.5
    define = {"p": f"{lam}*(d(u, x) + d(v, y))", "sxx": f"p + 2*{mu}*d(u, x)", "syy": f"p + 2*{mu}*d(v, y)"}
    define |= {"sxy": f"{mu}*(d(u, y) + d(v, x))", "nx": "d(x, normal)", "ny": "d(y, normal)"}
    equations = ["d(sxy, x) + d(syy, y) = 0", "d(sxx, x) + d(sxy, y) = 0", "u = 0 at x = 0", "sxy = 0 at x = 0"]
    equations += ["v = 0 at y = 0", "sxy = 0 at y = 0"]
    for place, pressure in (("bore", 1), ("rim", 0)):
        equations += [f"sxx*nx + sxy*ny = -{pressure}*nx at {place}", f"sxy*nx + syy*ny = -{pressure}*ny at {place}"]
    model = {"domain": {"x": [0, 1.1], "y": [0, 1.1]}, "states": ["u", "v"], "equations": equations}
    model |= {"shapes": {"bore": f"disc(0, 0, {inner})", "rim": "disc(0, 0, 1)"}, "region": "rim - bore"}
    r, angle = np.random.default_rng(0).uniform([[inner], [0]], [[1], [np.pi / 2]], (2, 300))
    radial = inner**2 / (1 - inner**2) * (r / (2 * (lam + mu)) + 1 / (2 * mu * r))
    solver = solver_for(model, {"x": r * np.cos(angle), "y": r * np.sin(angle)}, define=define)
    exact = radial * np.array([np.cos(angle), np.sin(angle)])
    assert error(solver, exact, 4) < 1e-5 and math.log2(error(solver, exact, 1) / error(solver, exact, 4)) / 2 > 2.6


def test_a_curved_file_keeps_its_shape_when_refined(tmp_path):
    disc = to_meshio(skfem.MeshTri2.init_circle(3))
    meshio.write(tmp_path / "disc.vtu", meshio.Mesh(np.pad(disc.points, ((0, 0), (0, 1))), disc.cells))
    model = {
        "mesh": tmp_path / "disc.vtu",
        "states": "u",
        "equations": ["d(u,x,x) + d(u,y,y) = -4", "u = 0 at boundary"],
    }
    points = scattered("xy", low=-0.7, high=0.7)
    assert error(solver_for(model, points), 1 - points["x"] ** 2 - points["y"] ** 2, 2) < 2e-5


SQUARE = {"domain": {"x": [0, 1], "y": [0, 1]}, "elements": 2}


@pytest.mark.parametrize(
    "operator",
    [
        "0.1*(d(@, x, x) + d(@, y, y)) - d((1 + y)*@, x) + x*d(@, y)",
        "d(@, x, x) + d(@, y, y) + 90*@",
        "d((1 + x)*d(@, x), x)/(1 + x) + d(@, y, y)",
        "(2 + x*y)*(d(@, x, x) + d(@, y, y) + d(@, x, y))",
        "d((1 + @^2)*d(@, x), x) + (1 + @^2)*d(@, y, y) - @^3",
    ],
    ids=["transport", "helmholtz", "cylinder", "anisotropic", "nonlinear"],
)
def test_other_operators(operator):
    equations = [f"{operator.replace('@', 'u')} = {operator.replace('@', 'w')}", "u = w at x = 0", "u = w at x = 1"]
    equations += ["d(u, y) + u^3 = d(w, y) + w^3 at y = 1", "where(x < 0.4, u - w, d(u - w, y)) = 0 at y = 0"]
    solver = solver_for(
        SQUARE | {"states": "u", "equations": equations}, points := scattered("xy"), define={"w": SMOOTH[2]}
    )
    assert order(solver, smooth(**points), 2) > 2.7 and error(solver, smooth(**points), 4) < 1e-5


@pytest.mark.parametrize(("diffusivity", "least"), [(1e-5, 3.6), (0.2, 2.0)])
@pytest.mark.parametrize(
    "in_time", ["d(@, t)", "d(@, t, t) + d(@, t)", pytest.param("(1 + t + @^2)*d(@, t)", marks=pytest.mark.slow)]
)
def test_steps_in_time_are_of_fourth_order_and_of_second_at_worst(in_time, diffusivity, least):
    """The elements hold this solution exactly. Where it is stiff, a boundary that changes lowers the steps' order."""
    operator = f"{in_time} - {diffusivity}*d(@, x, x)"
    equations = [f"{operator.replace('@', 'u')} = {operator.replace('@', 'w')}", "u = w at t = 0", "u = w at x = 0"]
    equations += ["d(u, x) = d(w, x) at x = 1", *["d(u, t) = d(w, t) at t = 0"] * ("t, t" in in_time)]
    model = {"domain": {"x": [0, 1], "t": [0, 1]}, "elements": 2, "states": "u", "equations": equations}
    points, define = scattered("xt"), {"w": "1 + x*(1 + x)*sin(3*t)"}
    shape = points["x"] * (1 + points["x"])
    assert order(solver_for(model, points, define=define), 1 + shape * np.sin(3 * points["t"])) > least
    assert error(solver_for(model, points, (0, 1), define=define), 3 * shape * np.cos(3 * points["t"]), 2) < 1e-4


def test_a_short_pulse_is_not_stepped_over():
    equations = ["d(u, t) = d(u, x, x) + 1000*(2 < t < 2.0001)", "u = 0 at t = 0", "d(u, x) = 0 at boundary"]
    model = {"domain": {"x": [0, 1], "t": [0, 10]}, "elements": 2, "states": "u", "equations": equations}
    solver = solver_for(model, {"x": np.full(4, 0.3), "t": np.array([0, 2, 2.00005, 9])})
    assert solver.answer({}, 1)[0][0] == pytest.approx([0, 0, 0.05, 0.1], abs=1e-7)


def test_parts_conserve_the_flux_between_them(tmp_path):
    equations = [
        "d(k*d(u, x), x) + d(k*d(u, y), y) = 0",
        "k*d(u, normal) = 3 at hot",
        "u = 0 at cold",
        "d(u, normal) = 0 at sides",
    ]
    model = {"mesh": layered_wall(tmp_path / "wall.msh"), "states": "u", "equations": equations}
    posterior = rd.fit(rd.Problem(model=model, define={"k": "where(part == 'left', 6, 0.5)"}))
    assert posterior.converged and not posterior.findings
    assert posterior.predict(x=[0, 1, 1.5], y=0.3)["curve_mean"].tolist() == pytest.approx([6.5, 6, 3])


def test_a_wrong_source_has_no_order():
    equations = [line.replace("= d((1 + x^2)", "= d((1.01 + x^2)") for line in diffusion("xy")]
    solver = solver_for(
        SQUARE | {"states": "u", "equations": equations}, points := scattered("xy"), define={"w": SMOOTH[2]}
    )
    assert order(solver, smooth(**points)) < 1


def test_a_re_entrant_corner_does_not_spoil_the_order():
    outer = "u = (x^2 + y^2)^(1/3)*sin(2/3*mod(atan2(y, x), 2*pi)) at box"
    model = {
        "domain": {"x": [-1, 1], "y": [-1, 1]},
        "shapes": {"notch": "rectangle(0, -1, 1, 0)"},
        "region": "box - notch",
    }
    model |= {"states": "u", "equations": ["d(u, x, x) + d(u, y, y) = 0", "u = 0 at notch", outer]}
    r, angle = np.random.default_rng(0).uniform([[0.1], [0]], [[1], [1.5 * np.pi]], (2, 200))
    assert (
        order(solver_for(model, {"x": r * np.cos(angle), "y": r * np.sin(angle)}), r ** (2 / 3) * np.sin(2 * angle / 3))
        > 2.3
    )


def test_a_source_between_the_quadrature_points_is_noticed():
    equations = ["d(u, x, x) + d(u, y, y) = exp(-((x - 0.375)^2 + (y - 0.5)^2)/0.004^2)", "u = 0 at boundary"]
    backend = solver_for(SQUARE | {"states": "u", "equations": equations}, scattered("xy")).backend
    assert [backend.hides_feature(refinement) for refinement in (1, 16)] == [True, False]


def test_a_state_and_its_rate_are_given_at_the_start_alone():
    equations = ["d(u, t) = d(u, x, x)", "u = 0 at boundary", "u = sin(pi*x) at t = 0"]
    problem = rd.Problem(
        parameters={"a": "normal(0, 1)"},
        model={"domain": {"x": [0, 1], "t": [0, 1]}, "states": "u", "elements": 4, "equations": equations},
        data=rd.Data({"x": [0.5], "t": [0.0], "y": [1.0]}, observe="y ~ normal(u + a, 0.1)"),
    )
    posterior = rd.fit(problem, ess=200)
    assert posterior.predict(x=0.5, t=0, what="u")["curve_mean"][0] == pytest.approx(1, abs=1e-6)
    assert posterior.predict(x=0.5, t=0, what="d(u, t)")["curve_mean"][0] == pytest.approx(-(np.pi**2), rel=1e-3)
