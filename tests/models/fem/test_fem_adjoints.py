"""Adjoint gradients against central differences, and the factorisations against dense ones."""

import numpy as np
import pytest
from fem_kit import scattered
from scipy import sparse

import retrodict as rd
from retrodict.compiled.host import WIDTH
from retrodict.engines.laplace.derivatives import Derivatives
from retrodict.fitting.run import set_up
from retrodict.models.fem import sparse_lu
from retrodict.models.fem.sparse_lu import LaneFactors, Pattern, PivotedFactors, zeros
from retrodict.runtime.context import Context

SCALARS = {"a": "lognormal(0, 0.3)", "b": "normal(1, 0.3)", "noise": "lognormal(-1, 0.3)"}
PLANE, LINE = {"x": [0, 1], "y": [0, 1]}, {"x": [0, 1], "t": [0, 1]}
PROBLEMS = {
    "a field with an unknown prior": (
        PLANE,
        {
            "s": "lognormal(-1, 0.2)",
            "l": "uniform(0.4, 0.5)",
            "m": "field(x, y, mean=b, sd=s, length=l, smoothness=2.5)",
        },
        ["d(exp(m)*d(u, x), x) + d(exp(m)*d(u, y), y) = a*d(u, x) - 9", "u = b*y + m at boundary"],
    ),
    "an array, and a nonlinear boundary": (
        PLANE,
        {"k": {"prior": "lognormal(0, a/3)", "shape": [2, 3]}},
        ["d(k[floor(2*x), floor(3*y)]*d(u, x), x) + d(u, y, y) = -a", "-d(u, normal) = b*u^3 + u at boundary"],
    ),
    "fields of the state and of time": (
        LINE,
        {"g": "field(u, sd=0.3, length=1, range=[-1, 3])", "f": "field(t, sd=1, length=0.5)"},
        ["d(u, t) = d(0.1*exp(g)*d(u, x), x) + f", "u = a*x at t = 0", "u = b*t at x = 0", "d(u, x) = a at x = 1"],
    ),
    "a wave from an unknown shape": (
        LINE,
        {"f": "field(x, sd=1, length=0.5)"},
        [
            "d(u, t, t) + b*d(u, t) = a*d(u, x, x)",
            "u = f at t = 0",
            "d(u, t) = b*x at t = 0",
            "u = f + a*t^2 at boundary",
        ],
    ),
}


def target_of(name):
    domain, parameters, equations = PROBLEMS[name]
    table = scattered([*domain, "seen", "slope"], 5, 0.2, 1.0)
    lines = ["seen ~ normal(b*u, noise, correlation=exp(-lag(x)/0.1))", "slope ~ student_t(4, d(u, x), 2)"]
    model = {"domain": domain, "elements": 2, "states": "u", "equations": equations}
    setup = set_up(rd.Problem(parameters=SCALARS | parameters, model=model, data=rd.Data(table, observe=lines)))
    return setup.model.prepare(setup, {}, Context(workers=1)).target


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_gradient_and_the_jacobian_match_differences(name):
    target, rng = target_of(name), np.random.default_rng(0)
    derivatives, (z, directions) = Derivatives(target), rng.normal(0, 0.5, (2, 3, target.dimension))
    ahead, behind = z + 1e-5 * directions, z - 1e-5 * directions
    totals, gradients = derivatives.gradient(z)
    assert totals == pytest.approx(target.log_likelihood(z), rel=1e-9)
    slopes = (target.log_likelihood(ahead) - target.log_likelihood(behind)) / 2e-5
    assert (gradients * directions).sum(1) == pytest.approx(slopes, rel=2e-5)

    directions[:, derivatives.noise_axes] = 0
    ahead, behind = (
        target.residuals(x, target.predict(x)) for x in (z[0] + 1e-5 * directions, z[0] - 1e-5 * directions)
    )
    jacobian, root = (ahead - behind) / 2e-5, derivatives.linearised(z[0], rng)[1] @ directions.T
    assert root.T @ root == pytest.approx(jacobian @ jacobian.T, rel=1e-3)


def test_one_factorisation_serves_the_state_and_its_adjoint(monkeypatch):
    derivatives, made = Derivatives(target := target_of("a field with an unknown prior")), []
    monkeypatch.setattr(Pattern, "factor", lambda *args, factor=Pattern.factor: made.append(1) or factor(*args))
    derivatives.gradient(np.zeros((WIDTH, target.dimension)))
    assert len(made) == 1


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize(("diagonal", "kind"), [(12.0, LaneFactors), (1e-13, PivotedFactors)])
def test_factors_solve_each_lane_and_pivot_where_they_must(is_symmetric, diagonal, kind):
    rng, size = np.random.default_rng(3), 40
    linked = np.eye(size, k=1) + (rng.random((size, size)) < 0.06)
    linked = linked + linked.T + np.eye(size) > 0
    pattern, matrices = (
        Pattern(sparse.csc_array(linked * 1.0), is_symmetric),
        rng.normal(size=(WIDTH, size, size)) * linked,
    )
    matrices = matrices + is_symmetric * matrices.swapaxes(1, 2)
    matrices[:, np.arange(size), np.arange(size)] = diagonal
    entries, (rows, columns) = zeros(pattern.num_entries), np.nonzero(linked)
    entries[pattern.slots(pattern.places[rows], pattern.places[columns])] = matrices[:, rows, columns].T
    factors, wanted = pattern.factor(entries, WIDTH), rng.normal(size=(WIDTH, size, 1))
    assert isinstance(factors, kind)
    for transposed in (False, True):
        vectors = zeros(size)
        vectors[pattern.places] = ((matrices.swapaxes(1, 2) if transposed else matrices) @ wanted)[..., 0].T
        factors.solve(vectors, transposed)
        assert pytest.approx(wanted[..., 0], abs=1e-7) == vectors[pattern.places].T


def test_a_large_matrix_gives_the_same_jacobian_by_superlu(monkeypatch):
    target, rng = target_of("a field with an unknown prior"), np.random.default_rng(0)
    z = rng.normal(0, 0.5, target.dimension)
    in_lanes = Derivatives(target).linearised(z, rng)[1]
    monkeypatch.setattr(sparse_lu, "_WORTH_SUPERNODES", 0)
    monkeypatch.setattr(LaneFactors, "solve", lambda *args, solve=LaneFactors.solve: shared.append(1) or solve(*args))
    shared = []
    assert Derivatives(target).linearised(z, rng)[1] == pytest.approx(in_lanes, rel=1e-6, abs=1e-9) and shared
