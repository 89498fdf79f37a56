"""`rd.log_likelihood` against closed forms, for each kind of model."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import retrodict as rd

T = np.linspace(0.1, 2, 11)
Y = 2 * np.exp(-T) + 0.05 * np.sin(9 * T)
PARAMETERS = {"a": "lognormal(0.7, 0.3)", "k": "uniform(0.5, 1.5)", "sd": "halfnormal(1)"}
DRAWS = {"a": np.array([1.8, 2.0, 2.3]), "k": np.array([0.7, 1.0, 1.2]), "sd": 0.1}


def decay(t, k):
    return np.exp(-k * t)


def table_of_runs(folder):
    k, t = np.meshgrid(np.linspace(0.4, 1.6, 25), T)
    rows = np.column_stack([k.ravel(), t.ravel(), decay(t, k).ravel()])
    np.savetxt(folder / "runs.csv", rows, delimiter=",", header="k,t,u", comments="")
    return {"model": {"table": str(folder / "runs.csv"), "outputs": ["u"], "conditions": ["t"]}}


ODE = {"domain": {"t": [0, 2]}, "states": ["u"], "equations": ["d(u, t) = -k*u", "u = 1 at t = 0"]}
MODELS = {
    "formula": (lambda folder: {"define": {"u": "exp(-k*t)"}}, 1e-12),
    "function": (lambda folder: {"model": {"function": decay, "outputs": ["u"]}}, 1e-5),
    "equations": (lambda folder: {"model": ODE}, 2e-3),
    "table": (table_of_runs, 2e-3),
}


def problem_of(observe="y ~ normal(a*u, sd)", **sections):
    return rd.Problem(parameters=PARAMETERS, data=rd.Data({"t": T, "y": Y}, observe=observe), **sections)


def exact(a, k, sd, correlation=None):
    correlation = np.eye(len(T)) if correlation is None else correlation
    curve = a[:, None] * decay(T, k[:, None])
    pull = np.linalg.solve(correlation, (Y - curve).T).T / sd**2
    slopes = {"a": (pull * curve).sum(1) / a, "k": -(pull * curve) @ T, "sd": ((pull * (Y - curve)).sum(1) - 11) / sd}
    return stats.multivariate_normal(Y, sd**2 * correlation).logpdf(curve), slopes


def check(function, expected, tolerance):
    total, slopes = function.value_and_gradient(DRAWS)
    assert_allclose([function(DRAWS), total], [expected[0]] * 2, rtol=tolerance)
    for name, slope in expected[1].items():
        assert_allclose(slopes[name], slope, atol=tolerance * np.abs(slope).max())


@pytest.mark.parametrize("kind", MODELS)
def test_every_kind_of_model_gives_the_closed_form(kind, tmp_path):
    sections, tolerance = MODELS[kind]
    check(rd.log_likelihood(problem_of(**sections(tmp_path)), workers=1), exact(**DRAWS), tolerance)


LAGS = np.abs(T - T[:, None])
CORRELATIONS = {
    "": (None, 1e-12),
    ", correlation=exp(-lag(t))": (np.exp(-LAGS), 1e-12),
    ", correlation=1/(1 + lag(t))": (1 / (1 + LAGS), 1e-4),
}


@pytest.mark.parametrize("noise", CORRELATIONS)
def test_a_models_own_jacobian_is_used_in_place_of_runs(noise):
    @dataclass
    class Decay:
        k: np.ndarray

        @property
        def answers(self):
            return [decay(T, self.k[:, None])]

        def near(self, values):
            return [self.answers[0][:, None] * (1 - T * (values["k"] - self.k[:, None])[..., None])]

        def pull_back(self, cotangents):
            return {"k": -(cotangents[0] * self.answers[0]) @ T}

    function = rd.log_likelihood(problem_of(f"y ~ normal(a*u, sd{noise})", model=ODE))
    matrix, tolerance = CORRELATIONS[noise]
    function._refined_at = None  # A refinement would put the solver back.
    function._function = replace(function._function, forward=None, linearised=lambda values: Decay(values["k"]))
    for name, slope in function.gradient(DRAWS).items():
        assert_allclose(slope, exact(**DRAWS, correlation=matrix)[1][name], rtol=tolerance)


@pytest.mark.parametrize("noise", CORRELATIONS)
def test_correlated_noise_gives_the_closed_form(noise):
    matrix, tolerance = CORRELATIONS[noise]
    function = rd.log_likelihood(problem_of(f"y ~ normal(a*exp(-k*t), sd{noise})"))
    check(function, exact(**DRAWS, correlation=matrix), tolerance)


def test_differences_suit_a_prior_far_too_wide_and_the_edge_of_require():
    problem = problem_of(model={"function": decay, "outputs": ["u"]}, require="a <= 2.3")
    problem = problem.replace(parameters=PARAMETERS | {"k": "normal(0, 1e5)"})
    check(rd.log_likelihood(problem, workers=1), exact(**DRAWS), 1e-4)


def test_arrays_broadcast_and_impossible_points_give_minus_infinity():
    function = rd.log_likelihood(problem_of(define={"u": "exp(-k*t)"}, require="a < 5"))
    one = function({"a": 2, "k": 3, "sd": 0.1})  # Outside the prior of k.
    assert isinstance(one, float)
    assert one == pytest.approx(exact(np.array([2]), np.array([3]), 0.1)[0])
    total, slopes = function.value_and_gradient({"a": [[2], [6]], "k": [3, 1, np.nan], "sd": [0.1, -1, 1]})
    assert total.tolist() == [[one, -np.inf, -np.inf], [-np.inf] * 3]
    assert np.array_equal(np.isnan(slopes["k"]), total == -np.inf)
    assert function({"a": [], "k": 1, "sd": 1}).shape == (0,)


def test_pooled_equations_give_the_closed_form():
    who, k = np.arange(len(T)) % 3, np.array([[0.7, 1.0, 1.2], [1.1, 0.9, 0.6]])
    parameters = {"k": {"prior": "lognormal(0, 1)", "per": "who"}}
    data = rd.Data({"t": T, "y": Y, "who": who}, observe="y ~ normal(2*u, 0.1)")
    function = rd.log_likelihood(rd.Problem(parameters=parameters, model=ODE | {"experiments": "who"}, data=data))
    curve = 2 * decay(T, k[:, who])
    total, slopes = function.value_and_gradient({"k": k})
    assert_allclose(total, stats.norm(curve, 0.1).logpdf(Y).sum(1), atol=1e-2)
    assert_allclose(slopes["k"], ((curve - Y) * curve * T / 0.01) @ np.eye(3)[who], atol=0.05)


@pytest.fixture(scope="module")
def pooled():
    parameters = {"mu": "normal(0, 1)", "b": {"prior": "normal(mu, 1)", "per": "who"}}
    data = rd.Data({"who": ["Ann", "Bo", "Bo"], "y": [1, 2, 4]}, observe="y ~ normal(b, 1)")
    return rd.log_likelihood(rd.Problem(parameters=parameters, data=data))


def test_groups_are_given_whole_or_singly(pooled):
    assert pooled.labels == {"mu": ["mu"], "b": ["b[Ann]", "b[Bo]"]}
    assert pooled({"mu": 0, "b": [0, 1]}) == pytest.approx(stats.norm.logpdf([1, 1, 3]).sum())
    assert pooled.gradient({"mu": 0, "b[Bo]": 1, "b[Ann]": 0}) == {"mu": 0, "b[Bo]": 4, "b[Ann]": 1}
    assert pooled.gradient({"mu": 0, "b": [[0, 1], [1, 3], [2, 2]]})["b"].tolist() == [[1, 4], [0, 0], [-1, 2]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mu": 0, "b": 0, "nu": 0}, "'nu', which is not a parameter"),
        ({"mu": 0, "b[Anne]": 0}, r"b\[Ann\]"),
        ({"mu": 0}, "No value is given for b[.]"),
        ({"mu": 0, "b[Ann]": 0}, r"No value is given for b\[Bo\]"),
        ({"mu": 0, "b": 0, "b[Ann]": 0}, "both whole and in part"),
        ({"mu": 0, "b": [0, 1, 2]}, "last axis must hold 2"),
        ({"mu": [0, 1, 2], "b": np.zeros((4, 2))}, "shapes of the draws differ"),
        ({"mu": "high", "b": 0}, "not a number"),
        ([0, 1, 2], "dict with the keys mu, b"),
    ],
)
def test_wrong_values_are_named(pooled, values, message):
    with pytest.raises(rd.ProblemError, match=message):
        pooled(values)
