"""The flow's density, draws, gradient and training."""

import numpy as np
import pytest
from scipy import stats

from retrodict.engines.population.flow import NUM_LOGISTICS, Flow, _gradient, _Logistics

LIMITS = np.array([0.5, 0.5])


def arc(rng, count, width):
    """Along a parabola that runs into two sides of the box."""
    a = rng.uniform(-0.5, 0.5, count)
    return np.column_stack([a, 2 * a**2 - 0.25 + width * rng.standard_normal(count)])


def learnt(x, rng):
    return Flow.about(x, LIMITS, rng).trained(x)


def test_the_density_sums_to_one_and_the_draws_follow_it():
    rng = np.random.default_rng(0)
    flow, edges = learnt(arc(rng, 20_000, 0.04), rng), np.linspace(-0.5, 0.5, 401)
    middles = (edges[1:] + edges[:-1]) / 2
    masses = np.exp(flow.log_density(np.dstack(np.meshgrid(middles, middles, indexing="ij")).reshape(-1, 2))) / 400**2
    assert masses.sum() == pytest.approx(1, abs=2e-3)
    x, log_density = flow.sample_with_density(rng, 100_000)
    assert log_density == pytest.approx(flow.log_density(x), abs=1e-3)
    expected, counts = masses.reshape(10, 40, 10, 40).sum((1, 3)), np.histogram2d(*x.T, edges[::40])[0]
    assert (np.abs(counts - len(x) * expected) < 4.5 * np.sqrt(len(x) * expected + 1)).all()


def test_it_learns_a_thin_arc():
    rng, width = np.random.default_rng(0), 0.002
    flow, x = learnt(arc(rng, 200_000, width), rng), arc(rng, 5000, width)
    exact = stats.norm(2 * x[:, 0] ** 2 - 0.25, width).logpdf(x[:, 1])
    assert -0.02 < (exact - flow.log_density(x)).mean() < 0.3  # A normal distribution falls 4.5 nats short.


def test_the_gradient_is_that_of_the_density():
    rng = np.random.default_rng(0)
    outputs = 0.7 * rng.standard_normal((3 * NUM_LOGISTICS, 2, 50))
    whitened = np.array([rng.standard_normal((2, 50)), *rng.exponential(2, (2, 2, 50))])
    for found, step in zip(_gradient(whitened, outputs), 1e-6 * np.eye(len(outputs))[..., None, None], strict=True):
        after, before = (_Logistics(outputs + each, whitened).log_density for each in (step, -step))
        assert found == pytest.approx((after - before) / 2e-6, abs=1e-6)
