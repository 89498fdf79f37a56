"""Arrays of unknowns, against linear models and the same problems written out element by element."""

import sys

import numpy as np
import pytest

import retrodict as rd

X = np.linspace(-1, 1, 30)
Y = np.polyval([1.0, -2.0, 0.5], X) + np.random.default_rng(0).normal(0, 0.1, 30)


def polynomial(x, c):
    assert isinstance(c, np.ndarray) and c.shape == (3,)
    return np.polyval(c, x)


def traced(x, c):
    import jax.numpy as jnp

    return jnp.polyval(c, x)


def array(shape, prior="normal(0, 10)"):
    return {"prior": prior, "shape": shape}


@pytest.mark.parametrize(
    ("mean", "model", "engine"),
    [
        ("c[0]*x^2 + c[1]*x + c[2]", None, "auto"),
        ("c[0]*x^2 + c[1]*x + c[2]", None, "nuts"),
        ("polynomial", polynomial, "auto"),
    ],
)
def test_a_polynomial_has_its_conjugate_posterior(mean, model, engine, tmp_path):
    data = rd.Data({"x": X, "y": Y}, observe=f"y ~ normal({mean}, 0.1)")
    problem = rd.Problem(parameters={"c": array(3)}, define={"twice": "2*c"}, model=model, data=data)
    rd.fit(problem, engine=engine, out=tmp_path, report=False)
    posterior, design = rd.load(tmp_path, model=model), np.vander(X, 3)
    covariance = np.linalg.inv(design.T @ design / 0.01 + np.eye(3) / 100)
    for i, (centre, sd) in enumerate(zip(covariance @ design.T @ Y / 0.01, np.diag(covariance) ** 0.5, strict=True)):
        assert abs(posterior[f"c[{i}]"].mean() - centre) < 0.1 * sd
        assert posterior[f"twice[{i}]"].std() == pytest.approx(2 * sd, rel=0.08)
    assert posterior.predict(x=0)["curve_mean"][0] == pytest.approx(posterior["c[2]"].mean(), abs=0.003)


@pytest.mark.parametrize("index", ["i", "floor(mod(i + shift, 2))"])
def test_values_and_gradients_follow_the_indices(index):
    rng = np.random.default_rng(1)
    i, j, y, a = rng.integers(0, 2, 21), rng.integers(0, 3, 21), rng.normal(size=21), rng.normal(size=(2, 3))
    data = rd.Data({"i": i, "j": j, "y": y}, observe=f"y ~ normal(a[{index}, j], 1)")
    problem = rd.Problem(parameters={"a": array([2, 3]), "shift": "uniform(0, 1)"}, data=data)
    total, slopes = rd.log_likelihood(problem).value_and_gradient({"a": a, "shift": 0.5})
    expected = np.zeros((2, 3))
    np.add.at(expected, (i, j), y - a[i, j])
    assert total == pytest.approx(-((y - a[i, j]) ** 2).sum() / 2 - 10.5 * np.log(2 * np.pi))
    assert total == pytest.approx(rd.evaluate(problem, {"a": a}).log_likelihood)
    assert slopes["a"] == pytest.approx(expected)


def test_a_function_in_jax_gets_an_array():
    data = rd.Data({"x": X, "y": Y}, observe="y ~ normal(traced, 0.1)")
    found = rd.evaluate(rd.Problem(parameters={"c": array(3)}, model=traced, data=data), {"c": [1, 2, 3]})
    assert found.columns["predicted"] == pytest.approx(np.polyval([1, 2, 3], X))


def test_a_program_gets_the_elements_in_order():
    script = "import sys; print('total'); print(sum(k*float(x) for k, x in enumerate(sys.argv[1].split())))"
    model = {"command": [sys.executable, "-c", script, "{a}"], "outputs": ["total"]}
    data = rd.Data({"y": [1.0]}, observe="y ~ normal(total, 1)")
    problem = rd.Problem(parameters={"a": array([2, 2])}, model=model, data=data)
    assert rd.evaluate(problem, {"a": [[1, 2], [3, 5]]}, workers=1).columns["predicted"] == [2 + 6 + 15]


def layers(index):
    model = {
        "domain": {"x": [0, 1]},
        "states": ["u"],
        "equations": ["d(k*d(u, x), x) = 0", "u = 0 at x = 0", "u = 1 at x = 1"],
    }
    data = rd.Data({"x": [0.25, 0.5, 1.0], "y": [0, 0, 0]}, observe="y ~ normal(u + k, 0.01)")
    return rd.Problem(
        parameters={"a": array(4, "lognormal(0, 1)")}, define={"k": f"a[{index}]"}, model=model, data=data
    )


def test_layers_conduct_in_series_and_the_edge_takes_the_value_from_inside():
    a = np.array([1.0, 2.0, 4.0, 0.5])
    u = np.cumsum(1 / a) / np.sum(1 / a)
    assert rd.evaluate(layers("floor(4*x)"), {"a": a}).columns["predicted"] == pytest.approx(
        u[[0, 1, 3]] + a[[1, 2, 3]]
    )


def test_an_ode_takes_its_rate_from_an_array():
    model = {"domain": {"t": [0, 3]}, "states": ["u"], "equations": ["d(u, t) = -k[floor(t)]*u", "u = 1 at t = 0"]}
    data = rd.Data({"t": [1, 2, 3], "y": [0, 0, 0]}, observe="y ~ normal(u, 1)")
    function = rd.log_likelihood(rd.Problem(parameters={"k": array(3, "lognormal(0, 1)")}, model=model, data=data))
    k = np.random.default_rng(2).uniform(0.1, 1, (11, 3))
    squares = np.exp(-2 * np.cumsum(k, axis=1))
    assert function.gradient({"k": k})["k"] == pytest.approx(np.cumsum(squares[:, ::-1], axis=1)[:, ::-1], rel=1e-2)


def test_an_index_out_of_range_inside_the_domain_is_refused():
    problem = layers("floor(5*x)").replace(data=rd.Data({"x": [0.5], "y": [0]}, observe="y ~ normal(u, 1)"))
    with pytest.raises(rd.ProblemError, match=r"an index is 4 at x = 0\.875"):
        rd.evaluate(problem)


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        ("c[3]", "from 0 to 2"),
        ("c[-1]", "from 0 to 2"),
        ("c[n]", "is 3 in row"),
        ("c[n/2]", "floor"),
        ("c", "whole array"),
        ("c[0, 1]", "one number for each axis"),
        ("n[0]", "not an array"),
        ("c[floor(c[0]) + 3]", "no number"),
    ],
)
def test_a_wrong_index_is_refused(mean, message):
    data = rd.Data({"n": [1, 3], "y": [0, 0]}, observe=f"y ~ normal({mean}, 1)")
    with pytest.raises(rd.ProblemError, match=message):
        rd.evaluate(rd.Problem(parameters={"c": array(3)}, data=data))


def test_a_prior_takes_another_array_element_by_element():
    parameters = {"mean": array(2), "c": array(2, "normal(mean, 2)")}
    problem = rd.Problem(parameters=parameters, data=rd.Data({"y": [0]}, observe="y ~ normal(c[0] + c[1], 1)"))
    values = rd.evaluate(problem, {"mean": [3, 4]}).values
    assert (values["c[0]"], values["c[1]"]) == (3, 4)
