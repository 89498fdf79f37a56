import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from retrodict.language.parser import parse
from retrodict.language.program import Program
from retrodict.language.resolver import Resolver
from retrodict.priors.distributions.spec import FAMILIES, NOISE_OPTIONS, DistributionSpec

CONTINUOUS = {
    "normal(1, 2)": stats.norm(1, 2),
    "lognormal(0.5, 0.7)": stats.lognorm(0.7, scale=np.exp(0.5)),
    "uniform(-1, 3)": stats.uniform(-1, 4),
    "loguniform(1e-3, 10)": stats.loguniform(1e-3, 10),
    "halfnormal(2)": stats.halfnorm(scale=2),
    "halfcauchy(2)": stats.halfcauchy(scale=2),
    "exponential(5)": stats.expon(scale=0.2),
    "gamma(3, 2)": stats.gamma(3, scale=0.5),
    "beta(2, 5)": stats.beta(2, 5),
    "student_t(4, 1, 2)": stats.t(4, 1, 2),
    "cauchy(1, 2)": stats.cauchy(1, 2),
    "laplace(1, 2)": stats.laplace(1, 2),
    "loglaplace(0.5, 0.25)": stats.loglaplace(4, scale=np.exp(0.5)),
    "weibull(1.5, 2)": stats.weibull_min(1.5, scale=2),
    "normal(1, 2, lower=0)": stats.truncnorm(-0.5, np.inf, 1, 2),
    "normal(0, 1, lower=40, upper=41)": stats.truncnorm(40, 41),
    "exponential(2, lower=-1, upper=1)": stats.truncexpon(2, scale=0.5),
}
COUNTS = {
    "poisson(4.5)": stats.poisson(4.5),
    "integer(2, 10)": stats.randint(2, 11),
    "binomial(12, 0.3)": stats.binom(12, 0.3),
    "negative_binomial(6, 2)": stats.nbinom(2, 0.25),
}
Z = np.linspace(-4, 4, 17)


def bound(text, xp=np, **scope):
    spec = DistributionSpec.read(parse(text), Resolver({}, {}, scope), NOISE_OPTIONS)
    return spec.bind(Program(list(spec.arguments.values()))(scope, xp=xp), xp)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def test_every_family_is_covered():
    assert {text.partition("(")[0] for text in CONTINUOUS | COUNTS} == set(FAMILIES)


@pytest.mark.parametrize("text", CONTINUOUS)
def test_continuous_families_match_scipy(text):
    ours, theirs = bound(text), CONTINUOUS[text]
    x = ours.from_normal(Z)
    np.testing.assert_allclose(x, theirs.ppf(stats.norm.cdf(Z)), rtol=1e-8, atol=1e-12)
    np.testing.assert_allclose(ours.log_density(x), theirs.logpdf(x), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(ours.log_total(x), theirs.logpdf(x).sum(), rtol=1e-9)
    np.testing.assert_allclose(ours.to_normal(x), Z, atol=1e-6)
    outside = theirs.support()[0] - 1
    assert outside == -np.inf or ours.log_density(np.array(outside)) == -np.inf


@pytest.mark.parametrize("text", CONTINUOUS)
def test_traced_quantiles_have_the_slope_that_the_density_implies(text):
    z = np.array([-2.0, 0.0, 1.5])
    with jax.enable_x64(True):
        x, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda z: bound(text, jnp).from_normal(z))))(z)
    np.testing.assert_allclose(x, bound(text).from_normal(z), rtol=1e-8, atol=1e-12)
    np.testing.assert_allclose(slope, stats.norm.pdf(z) / CONTINUOUS[text].pdf(np.asarray(x)), rtol=1e-4)


@pytest.mark.parametrize("text", CONTINUOUS)
def test_samples_follow_the_distribution(text):
    assert stats.kstest(bound(text).sample(np.random.default_rng(0), (4000,)), CONTINUOUS[text].cdf).pvalue > 1e-4


@pytest.mark.parametrize("text", COUNTS)
def test_counts_match_scipy(text):
    ours, theirs, k = bound(text), COUNTS[text], np.arange(13.0)
    np.testing.assert_allclose(ours.log_density(k), theirs.logpmf(k), rtol=1e-9)
    k = k[theirs.pmf(k) > 0]
    np.testing.assert_array_equal(ours.from_normal(Z), theirs.ppf(stats.norm.cdf(Z)))
    np.testing.assert_allclose(stats.norm.cdf(ours.to_normal(k)), theirs.cdf(k) - theirs.pmf(k) / 2, rtol=1e-8)
    drawn = ours.sample(np.random.default_rng(0), (4000,))
    assert abs(drawn.mean() - theirs.mean()) < 4 * theirs.std() / 4000**0.5
    assert drawn.std() == pytest.approx(theirs.std(), rel=0.08)


@pytest.mark.parametrize(
    "text", ["normal(1, 2, lower=0)", "halfnormal(1)", "exponential(1)", "gamma(3, 2)", "laplace(0, 1)"]
)
def test_the_far_tail_keeps_its_density(text):
    """Sixty sds out, where the probability underflows, dx/dz must still be the ratio of the two densities."""
    ours, z = bound(text), np.array([59.999, 60, 60.001])
    x = ours.from_normal(z)
    assert np.log((x[2] - x[0]) / 0.002) == pytest.approx(stats.norm.logpdf(60) - ours.log_density(x[1]), abs=1e-4)


def test_a_truncated_count_includes_its_bounds():
    density = np.exp(bound("poisson(3, lower=1, upper=4)").log_density(np.arange(7.0)))
    expected = stats.poisson.pmf(np.arange(7), 3) * [0, 1, 1, 1, 1, 0, 0]
    np.testing.assert_allclose(density, expected / expected.sum())


def test_a_censored_reading_has_the_probability_of_its_tail():
    noise, plain = bound("lognormal(0, 1, censored_below=0.5, censored_above=4)"), stats.lognorm(1)
    expected = [plain.logcdf(0.5), plain.logcdf(0.5), plain.logpdf(1), plain.logsf(4)]
    np.testing.assert_allclose(noise.log_density(np.array([0, 0.5, 1, 9])), expected)
    assert np.mean(noise.sample(np.random.default_rng(0), (4000,)) == 0.5) == pytest.approx(plain.cdf(0.5), abs=0.03)


@pytest.mark.parametrize(
    "text",
    [
        "normal(m, 1, censored_below=0.5)",
        "lognormal(m, 1, censored_below=0.5)",
        "normal(m, 1, lower=0, upper=3)",
        "poisson(m)",
        "negative_binomial(m, 1/m)",
        "binomial(3, m)",
    ],
)
def test_traced_noise_has_the_right_gradient(text):
    y = np.array([0.0, 1.0, 2.0])
    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(lambda m: bound(text, jnp, m=m).log_total(y)))(0.4)
    above, below = (bound(text, m=0.4 + step).log_total(y) for step in (1e-6, -1e-6))
    assert float(slope) == pytest.approx((above - below) / 2e-6, rel=1e-5)
