import numpy as np
import pytest
from scipy import stats
from target_kit import ready

import retrodict as rd
from retrodict.inference.target import reported
from retrodict.language.parser import parse
from retrodict.language.program import Program

T = np.array([0.3, 0.0, 1.1, 2.0, 0.7, 1.5])
Y = np.array([1.2, 0.4, 2.5, 2.2, 1.0, 3.1])


def target_of(parameters, observe, table=None, **more):
    return ready(rd.Problem(parameters=parameters, data=rd.Data(table or {"t": T, "y": Y}, observe=observe), **more))


def log_likelihood(target, **values):
    return target.log_likelihood(target.prior.to_z({name: np.array([x], float) for name, x in values.items()}))[0]


@pytest.mark.parametrize(
    ("written", "kernel", "is_markov"),
    [
        ("exp(-lag(t)/tau)", lambda lag: np.exp(-lag / 0.8), True),
        ("tau^lag(t)", lambda lag: 0.8**lag, True),
        ("0.9*exp(-(lag(t)/tau)^2)", lambda lag: 0.9 * np.exp(-((lag / 0.8) ** 2)) + 0.1 * (lag == 0), False),
    ],
)
def test_correlated_noise_is_the_multivariate_normal(written, kernel, is_markov):
    target = target_of(
        {"a": "normal(0, 3)", "tau": "uniform(0, 1)"}, f"y ~ normal(a*t, 0.5 + t, correlation={written})"
    )
    covariance = kernel(np.abs(T[:, None] - T)) * np.outer(0.5 + T, 0.5 + T)
    assert target.likelihood.observations[0].correlation.is_markov == is_markov
    assert log_likelihood(target, a=1.5, tau=0.8) == pytest.approx(
        stats.multivariate_normal.logpdf(Y, 1.5 * T, covariance)
    )
    values = {"a": np.array([1.5]), "tau": np.array([0.8])}
    (noise,) = target.likelihood.noise(values, target.likelihood.run(lambda values, xp: [], values)).values()
    drawn = noise.sample(np.random.default_rng(0), (20_000, 6))
    np.testing.assert_allclose(np.cov(drawn.T) / np.outer(0.5 + T, 0.5 + T), kernel(np.abs(T[:, None] - T)), atol=0.04)


def test_parameters_of_the_noise_are_not_model_axes():
    target = target_of({"s": "halfnormal(1)", "a": "normal(0, 3)"}, "y ~ normal(a*t, sqrt(s^2 + (0.1*a*t)^2))")
    assert list(target.model_axes) == [1]
    assert log_likelihood(target, a=2, s=0.4) == pytest.approx(
        stats.norm.logpdf(Y, 2 * T, np.hypot(0.4, 0.2 * T)).sum()
    )


def test_a_missing_cell_drops_that_reading_alone_and_replicates_count():
    table = {"t": [1, 1, 2, np.nan], "y": [1, 1, np.nan, 4], "w": [np.nan, 2, 3, 4]}
    target = target_of({"a": "normal(0, 3)"}, ["y ~ normal(a*t, 1)", "w ~ normal(a, 1)"], table)
    assert log_likelihood(target, a=0.5) == pytest.approx(stats.norm.logpdf([1, 1, 2, 3, 4], 0.5).sum())
    assert [finding.kind for finding in target.setup.findings] == ["missing", "missing"]


def test_groups_get_their_own_values_and_priors_may_use_their_columns():
    table = {"y": [1.0, 2, 3], "who": ["b", "a", "b"], "weight": [70, 50, 70]}
    parameters = {"v": {"prior": "normal(mu*weight, 2)", "per": "who"}, "mu": "normal(0, 1)"}
    target = target_of(parameters, "y ~ normal(v, 1)", table, define={"gap": "v('b') - v('a')", "double": "2*v"})
    z = np.array([[0.1, 1.0, -1.0]])
    found = {name: x[0] for name, x in reported(target, z, target.prior.values(z)).items()}
    assert found == pytest.approx({"mu": 0.1, "v[a]": 7, "v[b]": 5, "gap": -2, "double[a]": 14, "double[b]": 10})
    assert target.log_likelihood(z)[0] == pytest.approx(stats.norm.logpdf([1, 2, 3], [5, 7, 5]).sum())


def test_require_cuts_the_prior_and_renormalises_it():
    target = target_of({"a": "normal(0, 1)", "b": "normal(0, 1)"}, "y ~ normal(a + b*t, 1)", require="a > b")
    assert log_likelihood(target, a=0, b=1) == -np.inf
    assert log_likelihood(target, a=1, b=0) == pytest.approx(stats.norm.logpdf(Y, 1).sum() + np.log(2), abs=0.02)


@pytest.mark.parametrize("length", ["0.4", "ell"])
def test_a_field_has_the_stated_covariance(length):
    parameters = {"ell": "uniform(0.2, 0.6)", "f": f"field(t, mean=1, sd=0.5, length={length})"}
    prior = (target := target_of(parameters, "y ~ normal(f(t), 1)")).prior
    z = np.vstack([np.zeros(prior.dimension), np.eye(prior.dimension)[1:]])
    at_t = target.predict(z)
    np.testing.assert_allclose(at_t[0], 1)
    exact = 0.25 * np.exp(-((T[:, None] - T) ** 2) / (2 * 0.4**2))
    np.testing.assert_allclose((at_t[1:] - 1).T @ (at_t[1:] - 1), exact, atol=1e-4)


@pytest.mark.parametrize(("how", "expected"), [("linear", [1, 2, 4, 5]), ("step", [1, 1, 3, 5])])
def test_an_input_is_interpolated_and_held_beyond_its_ends(how, expected):
    series = rd.Input({"t": [2, 0, 1, 1], "q": [5, 1, 2, 4]}, over="t", value="q", interpolate=how)
    table = {"t": [-1, 0.5, 1.5, 9], "y": np.zeros(4)}
    target = target_of({"a": "normal(1, 1)"}, "y ~ normal(a*q(t), 1)", table, inputs={"q": series})
    np.testing.assert_allclose(target.predict(np.zeros((1, 1)))[0], expected)


def test_an_input_over_two_columns_is_bilinear():
    x, t = (grid.ravel() for grid in np.meshgrid([0, 1, 3], [0, 2]))
    series = rd.Input({"x": x, "t": t, "q": 1 + x * t}, over=["x", "t"], value="q")
    setup = target_of({"a": "normal(1, 1)"}, "y ~ normal(a*q(2*t/3, t), 1)", inputs={"q": series}).setup
    program = Program([setup.resolver.resolve(parse("q(2.5, t)"))])
    np.testing.assert_allclose(setup.prior.evaluate(program, {}, {"t": T})[0], 1 + 2.5 * T)


def test_nuts_can_use_functions_that_only_scipy_has():
    data = rd.Data({"n": [4, 6, 5]}, observe="n ~ poisson(rate)")
    posterior = rd.fit(rd.Problem(parameters={"rate": "gamma(3, 2)"}, data=data), engine="nuts", ess=400)
    assert posterior.converged
    assert posterior["rate"].mean() == pytest.approx(18 / 5, abs=4 * 18**0.5 / 5 / 400**0.5)


def test_a_field_at_a_column_of_text_is_refused():
    data = rd.Data({"x": [0, 1], "y": [1, 2], "g": ["p", "q"]}, observe="y ~ normal(f(x) + f(g) + (g == 'p'), 1)")
    with pytest.raises(rd.ProblemError, match="g is text where a number is needed"):
        rd.fit(rd.Problem(parameters={"f": "field(x, sd=1, length=1)"}, data=data))
