"""A known covariance matrix, against SciPy's multivariate normal and generalised least squares."""

import numpy as np
import pytest
from scipy import stats

import retrodict as rd

RNG = np.random.default_rng(0)
X, ROOT = np.linspace(0, 1, 9), RNG.normal(0, 0.1, (9, 9))
COVARIANCE = ROOT @ ROOT.T
Y = 1 + 2 * X + ROOT @ RNG.normal(size=9)


def line(folder, noise="normal(a + b*x, covariance='cov.csv')", matrix=COVARIANCE, y=Y, where=None):
    np.savetxt(folder / "cov.csv", matrix, delimiter=",")
    data = rd.Data({"x": X, "y": y}, observe=f"y ~ {noise}", where=where)
    return rd.Problem(parameters={"a": "normal(0, 100)", "b": "normal(0, 100)"}, data=data, folder=folder)


@pytest.mark.parametrize("engine", ["auto", "nuts"])
def test_a_line_has_the_posterior_of_generalised_least_squares(engine, tmp_path):
    assert rd.fit(line(tmp_path), engine=engine, out=tmp_path / "fit", report=engine == "auto").converged
    (tmp_path / "cov.csv").unlink()
    posterior, design = rd.load(tmp_path / "fit"), np.vander(X, 2)
    for fit, count in [(posterior, 9), (posterior.after(5), 5)][: 1 + (engine == "auto")]:
        weighted = np.linalg.solve(COVARIANCE[:count, :count], design[:count]).T
        spread = np.linalg.inv(weighted @ design[:count])
        assert abs(fit["b"].mean() - (spread @ weighted @ Y[:count])[0]) < 0.1 * spread[0, 0] ** 0.5
        assert fit["b"].std() == pytest.approx(spread[0, 0] ** 0.5, rel=0.08)
    assert posterior.predict(x=0)["curve_mean"][0] == pytest.approx(posterior["a"].mean(), abs=0.01)


@pytest.mark.parametrize("is_cut", [False, True])
def test_the_matrix_follows_the_rows_that_are_used_and_an_sd_adds_to_it(is_cut, tmp_path):
    y, kept = np.where(X == 0.5, np.nan, Y), (X > 0.2) & (X != 0.5)
    matrix = COVARIANCE[2:, 2:] if is_cut else COVARIANCE
    problem = line(tmp_path, "normal(a + b*x, b/10, covariance='cov.csv')", matrix, y, "x > 0.2")
    expected = stats.multivariate_normal(1 + 2 * X[kept], COVARIANCE[np.ix_(kept, kept)] + 0.04 * np.eye(6))
    assert rd.evaluate(problem, {"a": 1, "b": 2}).log_likelihood == pytest.approx(expected.logpdf(Y[kept]))


def test_each_sample_takes_its_own_part_of_the_matrix_and_the_earlier_fit(tmp_path):
    whole = line(tmp_path)
    rd.fit(whole.replace(data=rd.Data({"y": [1.0]}, observe="y ~ normal(a, 0.01)")), out=tmp_path / "one", report=False)
    data = rd.Data({"x": X, "y": Y, "g": list("pqpqpqpqp")}, observe=whole.data[0].observe)
    problem = whole.replace(parameters={**whole.parameters, "a": "posterior('one')"}, data=data)
    found = rd.fit_each(problem, "g", workers=1)["q"]
    weighted = np.linalg.solve(COVARIANCE[1::2, 1::2] + 1e-4, X[1::2])
    assert found["b"].std() == pytest.approx((weighted @ X[1::2]) ** -0.5, rel=0.08)


def test_simulated_readings_have_that_covariance(tmp_path):
    problem = line(tmp_path)
    made = [rd.simulate(problem, {"a": 0, "b": 0}, seed=seed).tables[0]["y"] for seed in range(40)]
    assert (np.linalg.solve(ROOT, np.transpose(made)) ** 2).mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"matrix": COVARIANCE[1:, 1:]}, "a row for each"),
        ({"matrix": np.tril(COVARIANCE)}, "not symmetric"),
        ({"matrix": np.ones((9, 9))}, "not positive definite"),
        ({"matrix": -COVARIANCE}, "negative variance"),
        ({"noise": "normal(a, covariance=x)"}, "name of a file"),
        ({"noise": "laplace(a, covariance='cov.csv')"}, "Only normal"),
        ({"noise": "normal(a, covariance='none.csv')"}, "none.csv"),
    ],
)
def test_a_wrong_matrix_is_refused(changes, message, tmp_path):
    with pytest.raises(rd.ProblemError, match=message):
        rd.evaluate(line(tmp_path, **changes))
