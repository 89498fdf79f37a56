"""Mixtures and whole numbers, against quadrature and enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import retrodict as rd
from retrodict.fitting.run import set_up

RNG = np.random.default_rng(0)
EVENTS = np.append(RNG.normal(7, 0.3, 25), RNG.uniform(0, 10, 75))
X = np.linspace(0.2, 1, 6)
Y = X**4.5 + RNG.normal(0, 0.03, 6)


def test_a_peak_on_a_background_has_the_posterior_and_gradient_of_its_density():
    data = rd.Data({"e": EVENTS}, observe="e ~ mixture(1 - w, uniform(0, 10), normal(mu, 0.3))")
    problem = rd.Problem(parameters={"mu": "uniform(0, 10)", "w": "uniform(0, 1)"}, data=data)

    def log_likelihood(mu, w):
        return np.log(w * stats.norm(mu, 0.3).pdf(EVENTS) + (1 - w) / 10).sum(-1)

    mu, w = np.meshgrid(np.linspace(6.4, 7.6, 100), np.linspace(0, 0.6, 100))
    density, posterior = np.exp(log_likelihood(mu[..., None], w[..., None])), rd.fit(problem)
    assert posterior.converged
    for name, x in (("mu", mu), ("w", w)):
        assert abs(posterior[name].mean() - np.average(x, weights=density)) < 0.1 * posterior[name].std()
    total, slopes = rd.log_likelihood(problem).value_and_gradient({"mu": 6.0, "w": 0.3})
    assert total == pytest.approx(log_likelihood(6, 0.3))
    assert slopes["mu"] == pytest.approx((log_likelihood(6 + 1e-6, 0.3) - log_likelihood(6 - 1e-6, 0.3)) / 2e-6, 1e-5)
    assert slopes["w"] == pytest.approx((log_likelihood(6, 0.3 + 1e-6) - log_likelihood(6, 0.3 - 1e-6)) / 2e-6, 1e-5)
    made = rd.simulate(problem, {"mu": 20, "w": 0.5}).tables[0]["e"]
    assert 35 < (made > 10).sum() < 65


def test_extra_zeros_and_a_part_that_cannot_give_a_reading():
    counts = rd.Data({"n": [0, 3]}, observe="n ~ mixture(0.3, poisson(0), poisson(m))")
    sizes = rd.Data({"y": [-1.0]}, observe="y ~ mixture(0.5, lognormal(m, 1), normal(m, 2))")
    problem = rd.Problem(parameters={"m": "uniform(0, 4)"}, data=[counts, sizes])
    expected = np.log((0.3 + 0.7 * np.exp(-2)) * 0.7 * stats.poisson(2).pmf(3) * 0.5 * stats.norm(2, 2).pdf(-1))
    assert rd.evaluate(problem).log_likelihood == pytest.approx(expected)
    function = rd.log_likelihood(problem)
    assert function.gradient({"m": 2})["m"] == pytest.approx(np.diff(function({"m": [1.9999, 2.0001]}))[0] / 2e-4, 1e-5)


def test_a_mixture_serves_as_a_prior():
    parameters = {"a": "mixture(0.3, normal(-5, 0.01), exponential(1))"}
    prior = set_up(rd.Problem(parameters=parameters, data=rd.Data({"y": [0]}, observe="y ~ normal(a, 1)"))).prior
    z = np.linspace(-5, 5, 41)[:, None]
    a, parts = prior.values(z)["a"], [(0.3, stats.norm(-5, 0.01)), (0.7, stats.expon)]
    np.testing.assert_allclose(sum(w * part.cdf(a) for w, part in parts), stats.norm.cdf(z[:, 0]), rtol=1e-8)
    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(lambda z: prior.values(z, jnp)["a"]))(z[24])
    assert slope[0] == pytest.approx(stats.norm.pdf(1) / sum(w * part.pdf(a[24]) for w, part in parts))


def power(x, n):
    assert type(n) is int
    return x**n


@pytest.mark.parametrize(("engine", "model"), [("auto", power), ("grid", None), ("emulator", None)])
def test_a_whole_number_has_the_probabilities_that_enumeration_gives(engine, model):
    data = rd.Data({"x": X, "y": Y}, observe=f"y ~ normal({'power' if model else 'x^n'}, 0.05)")
    posterior = rd.fit(rd.Problem(parameters={"n": "integer(1, 20)"}, model=model, data=data), engine=engine)
    each = stats.norm(X ** np.arange(1, 21)[:, None], 0.05).pdf(Y).prod(1)
    line = posterior.info["parameters"]["n"]
    assert posterior.converged
    assert posterior.log_evidence == pytest.approx(np.log(each.mean()), abs=0.1)
    assert [line["probabilities"][n] for n in "45"] == pytest.approx(each[3:5] / each.sum(), abs=0.04)
    assert line["mode"] == line["best_fit"] == 1 + each.argmax()
    assert "n is " in str(posterior)


@pytest.mark.parametrize("seed", range(2))
def test_no_value_is_missed_where_each_has_a_narrow_peak_of_its_own(seed):
    data = rd.Data({"y": [30.0]}, observe="y ~ normal(a*n, 0.003)")
    posterior = rd.fit(rd.Problem(parameters={"n": "integer(1, 24)", "a": "normal(0, 10)"}, data=data), seed=seed)
    each = stats.norm(0, 10 * np.arange(1, 25)).pdf(30)
    assert posterior.converged
    found = np.bincount(posterior["n"].astype(int), minlength=25)[1:] / len(posterior["n"])
    assert found == pytest.approx(each / each.sum(), abs=0.015)


def test_nuts_refuses_a_whole_number():
    data = rd.Data({"x": X, "y": Y}, observe="y ~ normal(x^n, 0.05)")
    with pytest.raises(rd.ProblemError, match="whole"):
        rd.fit(rd.Problem(parameters={"n": "integer(1, 20)"}, data=data), engine="nuts")
