"""Correlated priors, against the multivariate normal and the LKJ density."""

import numpy as np
import pytest
from scipy import stats

import retrodict as rd
from retrodict.fitting.run import set_up

ONE_READING = rd.Data({"y": [0.0]}, observe="y ~ normal(a, 1)")


def tied(value, names="ab", **parameters):
    parameters = dict.fromkeys(names, "normal(0, 1)") | parameters
    return rd.Problem(parameters=parameters, correlations={"between": list(names), "value": value}, data=ONE_READING)


def test_the_log_prior_is_that_of_a_gaussian_copula():
    problem = tied("rho", a="lognormal(1, 0.5)", b="uniform(0, 4)", rho="uniform(-1, 1)")
    scores = [(np.log(2) - 1) / 0.5, stats.norm.ppf(0.75)]
    copula = stats.multivariate_normal(cov=[[1, 0.6], [0.6, 1]]).logpdf(scores) - stats.norm.logpdf(scores).sum()
    expected = copula + stats.lognorm(0.5, scale=np.e).logpdf(2) + np.log(1 / 4 / 2)
    assert rd.evaluate(problem, {"a": 2, "b": 3, "rho": 0.6}).log_prior == pytest.approx(expected)


def test_an_unknown_matrix_has_the_lkj_distribution():
    problem = tied("lkj(2)", "abcd")
    prior = set_up(problem).prior
    z = np.random.default_rng(0).standard_normal((20_000, prior.dimension))
    values = prior.values(z)
    np.testing.assert_allclose(prior.to_z(values), z, atol=1e-4)
    for name in ("corr_a_b", "corr_b_d", "corr_c_d"):
        assert stats.kstest(values[name], stats.beta(3, 3, -1, 2).cdf).pvalue > 0.01
    assert np.mean(values["c"] * values["d"] * values["corr_c_d"]) == pytest.approx(1 / 7, abs=0.01)
    rest = []
    for draw in range(3):
        matrix, point = np.eye(4), {name: x[draw] for name, x in values.items()}
        for i, j in zip(*np.triu_indices(4, 1), strict=True):
            matrix[i, j] = matrix[j, i] = point[f"corr_{'abcd'[i]}_{'abcd'[j]}"]
        members = stats.multivariate_normal(cov=matrix).logpdf([point[name] for name in "abcd"])
        rest.append(rd.evaluate(problem, point).log_prior - members - np.linalg.slogdet(matrix)[1])
    assert np.ptp(rest) < 1e-8


def test_pairs_that_share_a_parameter_make_one_matrix():
    pairs = [{"between": ["c", "a"], "value": 0.5}, {"between": ["b", "c"], "value": -0.4}]
    problem = tied(0, "ab", c="normal(0, 1)").replace(correlations=pairs)
    expected = stats.multivariate_normal(cov=[[1, 0, 0.5], [0, 1, -0.4], [0.5, -0.4, 1]]).logpdf([1, 2, -1])
    assert rd.evaluate(problem, {"a": 1, "b": 2, "c": -1}).log_prior == pytest.approx(expected)


@pytest.mark.parametrize(("value", "engine", "count"), [("rho", "auto", 4), ("lkj(1)", "nuts", 25)])
def test_pooled_groups_give_the_correlation_that_quadrature_does(value, engine, count, tmp_path):
    rng, weight = np.random.default_rng(1), np.linspace(1, 2, count)
    pairs = rng.multivariate_normal([0, 0], [[1.09, 0.7], [0.7, 1.09]], count)
    table = {"id": np.arange(count), "w": weight, "p": pairs[:, 0] + weight, "q": pairs[:, 1]}
    parameters = {"a": {"prior": "normal(w, 1)", "per": "id"}, "b": {"prior": "lognormal(0, 1)", "per": "id"}}
    problem = rd.Problem(
        parameters=parameters | ({"rho": "uniform(-1, 1)"} if value == "rho" else {}),
        correlations=[{"between": ["a", "b"], "value": value}],
        data=rd.Data(table, observe=["p ~ normal(a, 0.3)", "q ~ normal(log(b), 0.3)"]),
    )
    assert rd.fit(problem, engine=engine, out=tmp_path, report=False).converged
    posterior, grid = rd.load(tmp_path), np.linspace(-0.999, 0.999, 1000)
    density = np.exp([stats.multivariate_normal(cov=[[1.09, r], [r, 1.09]]).logpdf(pairs).sum() for r in grid])
    mean = np.average(grid, weights=density)
    sd, rho = np.average((grid - mean) ** 2, weights=density) ** 0.5, posterior["rho" if value == "rho" else "corr_a_b"]
    assert abs(rho.mean() - mean) < 0.1 * sd
    assert rho.std() == pytest.approx(sd, rel=0.1)
    new = posterior.predict_draws(id="new", w=1, what=["a", "log(b)"], new_groups=True)
    assert np.corrcoef(new["a"].curve[:, 0], new["log(b)"].curve[:, 0])[0, 1] == pytest.approx(mean, abs=0.06)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tied(1.5), "between -1 and 1"),
        (lambda: tied("rho", rho="normal(0, 1)"), "between -1 and 1"),
        (lambda: tied("rho"), "not a parameter"),
        (lambda: tied(0.5, "abc"), "lkj"),
        (lambda: tied(0.5, "aa"), "each once"),
        (lambda: tied("lkj(a)"), "constant"),
        (lambda: tied("tanh(b)"), "circle"),
        (lambda: tied(0.5, b="integer(0, 3)"), "count"),
        (lambda: tied(0.5, b={"prior": "normal(0, 1)", "shape": 2}), "same groups or shape"),
    ],
)
def test_an_impossible_correlation_is_refused(build, message):
    with pytest.raises(rd.ProblemError, match=message):
        rd.evaluate(build())
