"""The compiled likelihood against NumPy's, and its gradients against differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import retrodict as rd
from retrodict.compiled import host, kernel
from retrodict.compiled.kernel import Threads
from retrodict.compiled.likelihood import CompiledLikelihood
from retrodict.fitting.run import set_up
from retrodict.priors.distributions.spec import FAMILIES

X = np.linspace(0.1, 2, 21)
TABLE = {"x": X, "y": 0.5 + 0.3 * np.sin(7 * X), "n": np.arange(21) % 6, "kind": list("pqr") * 7}
NOISES = {
    "normal": "y ~ normal(a*x, s",
    "lognormal": "y ~ lognormal(log(a*x), s",
    "uniform": "y ~ uniform(-a*x, 0.3 + s",
    "loguniform": "y ~ loguniform(0.01*a*x, 0.3 + s",
    "halfnormal": "y ~ halfnormal(a*x + s",
    "halfcauchy": "y ~ halfcauchy(a*x + s",
    "exponential": "y ~ exponential(a*x + s",
    "gamma": "y ~ gamma(a*x + 1, s",
    "beta": "y ~ beta(a*x + 1, s",
    "student_t": "y ~ student_t(3 + a, a*x, s",
    "cauchy": "y ~ cauchy(a*x, s",
    "loglaplace": "y ~ loglaplace(log(a*x), s",
    "weibull": "y ~ weibull(a*x + 1, s",
    "laplace": "y ~ laplace(a*x, s",
    "integer": "n ~ integer(-ceil(a*x + 1), 6 + floor(s)",
    "poisson": "n ~ poisson(a*x + s",
    "binomial": "n ~ binomial(7, logistic(a*x - s)",
    "negative_binomial": "n ~ negative_binomial(a*x, s",
}


def likelihood_of(observe, parameters, table=TABLE, **sections):
    return set_up(rd.Problem(parameters=parameters, data=rd.Data(table, observe=observe), **sections)).likelihood


def check_against_numpy(likelihood, values):
    prior, compiled = likelihood.prior, CompiledLikelihood(likelihood, Threads())
    table = prior.as_table(values)

    def by_numpy(table):
        values = prior.from_table(table)
        return likelihood.log_total(values, likelihood.predictions(values, [], len(table)))

    expected, predictions = by_numpy(table), likelihood.predictions(values, [], len(table))
    found, failed = compiled.log_total(values, [], len(table))
    assert_allclose(found, expected, rtol=1e-11)
    assert np.array_equal(failed, np.isnan(predictions).any(1))
    assert_allclose(compiled.predictions(values, [], len(table)), predictions, rtol=1e-11, atol=1e-13)
    total, derivatives, _ = compiled.gradient(values, [], len(table))
    assert_allclose(total, expected, rtol=1e-11)
    kept = np.isfinite(expected) & np.isfinite(table).all(1)
    assert kept.sum() >= 5
    steps = 1e-6 * np.eye(prior.dimension)
    slopes = np.column_stack([by_numpy(table[kept] + h) - by_numpy(table[kept] - h) for h in steps]) / 2e-6
    assert_allclose(prior.as_table(derivatives)[kept], slopes, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("limits", ["", "truncated", "censored"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_noise_agrees_with_numpy(family, limits):
    low, high = (1, 4) if FAMILIES[family].discrete else (0.3, 0.7)
    options = {"truncated": f", lower={low}/4 - {low == 1:d}, upper={high}*1.4", "": ""}
    options["censored"] = f", censored_below={low}, censored_above={high}"
    likelihood = likelihood_of(f"{NOISES[family]}{options[limits]})", {"a": "normal(0, 1)", "s": "normal(0, 1)"})
    a, s = np.random.default_rng(0).uniform(-0.3, 1.5, (2, 40))
    a[:3], s[3:6] = [np.nan, np.inf, -np.inf], [np.nan, np.inf, -np.inf]
    check_against_numpy(likelihood, {"a": a, "s": s})


@pytest.mark.parametrize(
    "mean",
    [
        "k*x + k('q') + a",
        "where(kind == 'p', sqrt(x - 0.1)*a, k)",
        "where(x > 1, k*sqrt(a^2*(x - 1)), erfc(1/sqrt(exp(a)*(x - 0.1))))",
        "k*besselj(2 + a^2, x) + digamma(2 + a^2) + exp1(x*exp(k)) + lambertw(x*exp(a))",
        "k*f(x) + d(f(x), x)/9 + f(1)",
        "k*f(x + a/9 + f(1)/9)",
        "k*drive(x - a) + drive(0.5)",
    ],
)
def test_groups_fields_inputs_and_special_functions_agree_with_numpy(mean):
    parameters = {"a": "normal(0, 0.5)", "k": {"prior": "normal(0, 1)", "per": "kind"}}
    if "f(" in mean:
        parameters["f"] = "field(x, mean=a, sd=exp(a), length=0.6 + logistic(a)/4)"
    inputs = {"drive": rd.Input({"x": [-9, 0, 0.4, 1.1, 9], "v": [0, 1, 3, -1, 2]}, over="x", value="v")}
    likelihood = likelihood_of([f"y ~ normal({mean}, 1)", "n ~ poisson(exp(a))"], parameters, inputs=inputs)
    z = np.random.default_rng(0).standard_normal((6, likelihood.prior.dimension))
    check_against_numpy(likelihood, likelihood.prior.values(z))


@pytest.mark.parametrize("noise", ["normal(k*sin(x), exp(a*x)", "lognormal(k*x, 1"])
def test_markov_noise_agrees_with_numpy(noise):
    parameters = {"a": "normal(0, 0.5)", "k": {"prior": "normal(0, 1)", "per": "kind"}}
    table = TABLE | {"x": np.random.default_rng(0).permutation(X)}
    likelihood = likelihood_of(f"y ~ {noise}, correlation=exp(-lag(x)/a))", parameters, table)
    check_against_numpy(likelihood, likelihood.prior.values(np.random.default_rng(0).standard_normal((20, 4))))


def test_a_draw_gets_the_same_numbers_whatever_the_workers_and_its_batch():
    rng = np.random.default_rng(0)
    table = {"x": rng.uniform(0, 2, 50_001), "y": rng.normal(size=50_001), "kind": rng.integers(5, size=50_001)}
    parameters = {"a": "normal(0, 1)", "k": {"prior": "normal(0, 1)", "per": "kind"}}
    likelihood = likelihood_of("y ~ student_t(4, a*exp(k*x), 1)", parameters, table)
    prior, z = likelihood.prior, rng.standard_normal((30, 6))

    def results(z, workers):
        compiled, values = CompiledLikelihood(likelihood, Threads(workers)), prior.values(z)
        total, derivatives, _ = compiled.gradient(values, [], len(z))
        return np.column_stack([total, compiled.log_total(values, [], len(z))[0], prior.as_table(derivatives)])

    assert np.array_equal(results(z, 1), results(z, 2))
    assert np.array_equal(results(z, 1)[7:8], results(z[7:8], 2))
    check_against_numpy(likelihood, prior.values(z[:5] / 4))


def test_no_text_of_the_users_reaches_the_code(monkeypatch):
    texts = []
    monkeypatch.setattr(kernel, "library", lambda text: texts.append(text) or host.library(text))
    labels = ['zq"} define void @zq() {', "zq\\00; ret void", "%zq = call"]
    table = {"zq_x": X, "zq_y": X, "zq_kind": labels * 7}
    parameters = {"zq_a": "normal(0, 1)", "zq_k": {"prior": "normal(0, 1)", "per": "zq_kind"}}
    parameters["zq_f"] = "field(zq_x, sd=exp(zq_a), length=1)"
    series = {"zq_x": [0, 3] * 3, "zq_kind": np.repeat(labels, 2), "zq_v": np.arange(6)}
    likelihood = likelihood_of(
        "zq_y ~ normal(zq_k*zq_f(zq_x) + zq_in(zq_x*exp(zq_a), zq_kind) + zq_d, 1)",
        parameters,
        table,
        define={"zq_d": "where(zq_kind == '%zq = call', zq_a, zq_k('%zq = call'))"},
        inputs={"zq_in": rd.Input(series, over=["zq_x", "zq_kind"], value="zq_v")},
    )
    z = np.random.default_rng(0).standard_normal((5, likelihood.prior.dimension))
    check_against_numpy(likelihood, likelihood.prior.values(z))
    assert len(texts) >= 3
    assert not [text for text in texts if "zq" in text]
