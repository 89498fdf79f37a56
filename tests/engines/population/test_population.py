"""Tempering and chains alone, against quadrature."""

import copy

import numpy as np
import pytest
from scipy import special, stats
from target_kit import Remembering, ready
from threadpoolctl import threadpool_limits

import retrodict as rd
from retrodict.engines.optimise.search import find_modes
from retrodict.engines.population import chains
from retrodict.engines.population.chains import _judge
from retrodict.engines.population.clusters import Clusters
from retrodict.engines.population.coordinates import Coordinates
from retrodict.engines.population.sampler import PopulationSampler
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context


@pytest.fixture(params=[np.inf, 0], ids=["clusters", "flow"])
def either_proposal(request, monkeypatch):
    monkeypatch.setattr(chains, "SECONDS_BEFORE_FLOW", request.param)


def sampled(parameters, observe, missed=(), context=None, needs_prior=False, **columns):
    target = ready(rd.Problem(parameters=parameters, data=rd.Data(columns, observe=observe)), context)
    modes = find_modes(target, target.context).modes
    options = {"count": 1000, "fold": np.asarray, "unreached": lambda *_: (np.array(missed), np.ones(len(missed)))}
    sampler = PopulationSampler(target=target, context=target.context, modes=modes, needs_prior=needs_prior, **options)
    with threadpool_limits(1):  # As in a fit.
        draws = sampler.run()
    return draws, draws and target.prior.values(draws.flat)


def assert_matches(draws, x, grid, log_density):
    assert draws.converged
    cumulative = np.cumsum(special.softmax(log_density))
    for level in (0.01, 0.05, 0.5, 0.95, 0.99):
        share = (x <= grid[np.searchsorted(cumulative, level)]).mean()
        assert share == pytest.approx(level, abs=4.5 * (level * (1 - level) / draws.ess) ** 0.5)
    exact = special.logsumexp(log_density) + np.log(grid[1] - grid[0])
    assert draws.log_evidence == pytest.approx(exact, abs=4.5 * draws.log_evidence_error)


@pytest.mark.parametrize("missed", [[], [[2.0, 5.0]]], ids=["alone", "with chains from far along it"])
def test_a_bent_ridge(missed, either_proposal):
    draws, values = sampled({"a": "normal(0, 1)", "b": "normal(0, 1)"}, "y ~ normal(b - a^2, 0.02)", missed, y=[1.0])
    a = np.linspace(-4, 4, 20_000)
    assert_matches(draws, values["a"], a, stats.norm.logpdf(a) + stats.norm(0, (1 + 0.02**2) ** 0.5).logpdf(a**2 + 1))


def test_a_sum_and_a_product_of_rates_that_span_decades(either_proposal):
    """Given a, b and c, the readings fix d and e, whose priors then weigh the rest."""
    parameters = dict.fromkeys("abcde", "loguniform(1e-4, 1e2)")
    draws, values = sampled(parameters, ["y ~ normal(a*b + d, 1e-3)", "w ~ normal(log(c*e/a), 1e-3)"], y=[1.0], w=[0.0])
    span, edges = np.log(1e6), np.linspace(np.log(1e-4), np.log(1e2), 1201)
    log_a = (edges[1:] + edges[:-1]) / 2
    log_product = np.r_[np.linspace(np.log(1e-8), -0.05, 2000), np.linspace(-0.0499, 0.01, 2000)]
    log_d = np.r_[np.linspace(np.log(1e-4), -4, 500), np.log(np.linspace(0.0184, 1.01, 5000))]
    of_product = np.trapezoid(stats.norm.pdf(np.exp(log_product)[:, None] + np.exp(log_d), 1, 1e-3), log_d) / span
    below = np.r_[0, np.cumsum(np.diff(log_product) * (of_product[1:] + of_product[:-1]) / 2)]
    first = np.diff(np.interp(log_a[:, None] + edges[[0, -1]], log_product, below))[:, 0] / span
    second = (span - np.abs(log_a - edges[0] - edges[-1])) / span**2
    assert_matches(draws, np.log(values["a"]), log_a, np.log(first * second / span))


def test_a_flow_gives_the_same_draws_when_resumed_with_other_workers(monkeypatch, tmp_path):
    def ring(**options):
        parameters = {"a": "uniform(-2, 2)", "b": "normal(0, 1)"}
        return sampled(parameters, "y ~ normal(a^2 + b^2, 0.05)", context=Context(**options), y=[1.0])[0]

    monkeypatch.setattr(chains, "SECONDS_BEFORE_FLOW", 0)
    expected = ring(checkpoint=(whole := Remembering()), workers=1)
    left = Checkpoint(tmp_path / "left.npz")
    for name, stage in copy.deepcopy(whole.moments[-5]).items():
        left.record(name, stage)
    left.write()
    assert "flow" in str(whole.moments[-5])
    assert np.array_equal(ring(checkpoint=Checkpoint(left.path), workers=2).z, expected.z)


def test_doubtful_modes_are_not_vouched_for_by_tempering_that_missed_them():
    """From the prior, the particles all settle on the plateau. The search finds the far heavier needle."""
    problem = {"a": {"prior": "uniform(0, 1)", "start": 0.3}}, "y ~ normal(exp(-(1e7*(a - 0.3))^2), 0.1)"
    assert sampled(*problem, needs_prior=True, y=[1.0])[0] is None
    draws, values = sampled(*problem, y=[1.0])
    assert draws.converged and np.abs(values["a"] - 0.3).max() < 2e-7


def test_each_set_of_coordinates_has_the_prior_as_its_density():
    parameters = {"a": "loguniform(0.1, 30)", "b": "normal(1, 2)", "c": "uniform(2, 3)", "d": "loguniform(1, 2)"}
    prior = ready(rd.Problem(parameters=parameters, data=rd.Data({"y": [0.0]}, observe="y ~ normal(a*b*c*d, 1)"))).prior
    z, charts = np.random.default_rng(0).standard_normal((20, 4)), Coordinates.for_prior(prior)
    assert len(charts) == 3
    for chart in charts:
        slopes = (chart.of(z + 1e-6) - chart.of(z - 1e-6)) / 2e-6
        assert chart.log_prior(chart.of(z)) + np.log(slopes).sum(1) == pytest.approx(
            stats.norm.logpdf(z).sum(1), abs=1e-6
        )
        assert chart.to_z(chart.of(z)) == pytest.approx(z)


@pytest.mark.parametrize("axes", [None, np.array([2]), np.array([0, 2])])
def test_steps_within_clusters_leave_their_mixture_as_it_is(axes):
    rng = np.random.default_rng(0)
    clusters = Clusters(np.array([0.3, 0.7]), rng.standard_normal((2, 3)), np.tril(rng.standard_normal((2, 3, 3))))
    x = start = clusters.sample(rng, 20_000)
    for _ in range(10):
        x = clusters.crank_nicolson(x, np.full(len(x), 0.8), axes, rng)[0]
    assert np.corrcoef(x[:, 2], start[:, 2])[0, 1] < 0.99
    for one, other in zip(x.T, clusters.sample(rng, 20_000).T, strict=True):
        assert stats.ks_2samp(one, other).pvalue > 1e-3


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda x, origins: None, None),
        (lambda x, origins: np.copyto(x[:, :, 0], x[0, :, 0], where=np.arange(2000) % 2 == 0), "stuck"),
        (lambda x, origins: np.add(x[:, :, 1], 3, out=x[:, :, 1], where=origins == 2), "disagree"),
        (lambda x, origins: np.multiply(x[:, :, 2], np.linspace(1, 1.4, 25)[:, None], out=x[:, :, 2]), "drifting"),
    ],
)
def test_chains_that_have_not_settled_are_told_from_those_that_have(spoil, fault):
    x, origins = np.random.default_rng(0).standard_normal((25, 2000, 4)), np.repeat([0, 1, 2], [985, 985, 30])
    spoil(x, origins)
    faults = _judge(list(x), origins, 2000).faults
    assert fault in faults[0] if fault else not faults
