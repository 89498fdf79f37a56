"""Hierarchical priors, held to quadrature; and populations with several modes, which must be left to another engine."""

import numpy as np
import pytest
from scipy import special, stats

import retrodict as rd
from retrodict.engines.gibbs.conditionals import Normal, inverse_root
from retrodict.engines.gibbs.engine import sample_groups
from retrodict.engines.mcmc.proposals import Warped
from retrodict.fitting.choice import separate_groups
from retrodict.fitting.run import set_up
from retrodict.runtime.checkpoint import Checkpoint
from retrodict.runtime.context import Context

LEVELS = np.array([0.05, 0.5, 0.95])


def problem_of(priors, x, y, observe, **more):
    """`y` is (group, reading), and names that end in _g have a value for each group."""
    table = {"g": np.repeat(np.arange(len(y)), len(x)), "x": np.tile(x, len(y)), "y": y.ravel()}
    parameters = {name: {"prior": prior, "per": "g" if name.endswith("_g") else None} for name, prior in priors.items()}
    return rd.Problem(parameters=parameters, data=rd.Data(table, observe=observe), **more)


def sampled(problem, **settings):
    setup = set_up(problem)
    _, groups = separate_groups(setup.model.prepare(setup, {}, Context()).target)
    return sample_groups(groups, Context(ess=1000, **settings))


def error(draws, grid, density, ess):
    """The largest of three quantiles, in standard errors."""
    levels = np.interp(np.quantile(draws, LEVELS), grid, (np.cumsum(density) - density / 2) / density.sum())
    return np.abs((levels - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / ess)).max()


@pytest.mark.parametrize("spread", [0.05, 3])
def test_a_funnel_and_a_well_measured_population_match_quadrature(spread):
    rng, x = np.random.default_rng(2), np.array([-1.0, 0, 1])
    y = rng.normal(rng.normal(3, spread, (12, 1)) + 2 * x, 0.5)
    priors = {"mu": "normal(0, 1000)", "c": "normal(0, 1000)", "tau": "halfnormal(5)", "s": "loguniform(0.01, 10)"}
    posterior = rd.fit(problem_of(priors | {"b_g": "normal(mu, tau)"}, x, y, "y ~ normal(b_g + c*x, s)"))
    assert posterior.converged and posterior.info["engine"] == "gibbs"
    tau, s, means = (np.arange(4000)[:, None] + 0.5) / 400, np.linspace(0.2, 1.3, 400), y.mean(1)
    variance, within = tau**2 + s**2 / 3, np.sum((y - means[:, None] - np.mean(y @ x) / 2 * x) ** 2)
    density = variance**-5.5 * s**-24 * np.exp(-6 * means.var() / variance - within / 2 / s**2 - tau**2 / 50)
    lines = posterior.info["parameters"]
    assert error(posterior["tau"], tau[:, 0], density.sum(1), lines["tau"]["ess"]) < 4
    assert error(posterior["s"], s, density.sum(0), lines["s"]["ess"]) < 4


@pytest.mark.parametrize("is_broken", [False, True])
def test_counts_with_skewed_groups_match_quadrature_unless_the_jacobian_is_wrong(is_broken, monkeypatch):
    if is_broken:
        right = Normal.log_volumes.fget
        monkeypatch.setattr(Normal, "log_volumes", property(lambda self: 0.8 * right(self)))
    rng, x = np.random.default_rng(3), np.array([0.5, 2.0])
    y = rng.poisson(12 * np.exp(-rng.lognormal(-0.5, 0.7, (40, 1)) * x))
    priors = {"mu": "normal(0, 1)", "tau": "halfnormal(1)", "k_g": "lognormal(mu, tau)"}
    found = sampled(problem_of(priors, x, y, "y ~ poisson(12*exp(-k_g*x))"))
    mu, tau, log_k = np.linspace(-1.5, 0.5, 120), np.linspace(0.15, 1.8, 120), np.linspace(-8, 5, 400)
    each = stats.poisson.pmf(y[..., None], 12 * np.exp(-np.outer(x, np.exp(log_k)))).prod(1)
    prior = stats.norm.pdf(log_k, mu[:, None, None], tau[:, None])
    density = special.softmax(np.log(prior @ each.T).sum(-1) - mu[:, None] ** 2 / 2 - tau**2 / 2)
    first = np.einsum("mt,mtk->k", density / (prior @ each[0]), prior) * each[0]
    errors = [
        error(found.values["mu"], mu, density.sum(1), found.ess["mu"]),
        error(found.values["tau"], tau, density.sum(0), found.ess["tau"]),
        error(np.log(found.values["k_g"][:, 0]), log_k, first, found.ess["k_g[0]"]),
    ]
    assert (max(errors) > 4) == is_broken


def test_groups_that_saturate_keep_their_long_tails():
    rng, b, tau = np.random.default_rng(1), np.linspace(-8, 8, 6401), np.linspace(0.2, 3, 200)
    y = np.tanh(2 * rng.normal(0, 1, (25, 1))) + rng.normal(0, 0.15, (25, 3))
    priors = {"tau": "halfnormal(1)", "b_g": "normal(0, tau)"}
    found = sampled(problem_of(priors, np.zeros(3), y, "y ~ normal(tanh(2*b_g), 0.15)"))
    each, prior = stats.norm.pdf(y[..., None], np.tanh(2 * b), 0.15).prod(1), stats.norm.pdf(b, 0, tau[:, None])
    density = special.softmax(np.log(prior @ each.T).sum(1) - tau**2 / 2)
    for g, own in enumerate((density / (each @ prior.T)) @ prior * each):
        assert error(found.values["b_g"][:, g], b, own, found.ess[f"b_g[{g}]"]) < 4


@pytest.mark.parametrize("num_stages", [1, 3, 5])
def test_a_resumed_fit_equals_an_uninterrupted_one(num_stages, tmp_path):
    priors = {"mu": "normal(0, 3)", "tau": "halfnormal(2)", "b_g": "normal(mu, tau)"}
    problem = problem_of(priors, np.zeros(1), np.random.default_rng(8).normal(0, 2, (20, 1)), "y ~ normal(b_g, 1)")
    whole, left = Checkpoint(), Checkpoint(tmp_path / "left.npz")
    expected = sampled(problem, checkpoint=whole)
    for name, stage in list(whole.stages.items())[:num_stages]:
        left.record(name, stage)
    left.write()
    assert np.array_equal(sampled(problem, checkpoint=Checkpoint(left.path)).z, expected.z)


def oral_doses(**more):
    """Each subject's two rates can be swapped, and the priors hardly tell them apart."""
    rng, t = np.random.default_rng(4), np.array([0.25, 0.5, 1, 2, 4, 8, 12])
    ka, k, clearance = rng.lognormal([[[0.5]], [[-1.5]], [[0]]], 0.15, (3, 20, 1))
    y = ka * k / (ka - k) / clearance * (np.exp(-k * t) - np.exp(-ka * t)) * rng.lognormal(0, 0.05, (20, len(t)))
    priors = {"s": "halfnormal(0.5)", "w": "halfnormal(0.5)", "ka": "normal(0, 2)", "k": "normal(-0.2, 2)"}
    priors |= {"cl": "normal(-1, 2)"} | {f"{name}_g": f"lognormal({name}, w)" for name in ("ka", "k", "cl")}
    curve = "ka_g*k_g/(ka_g - k_g)/cl_g*(exp(-k_g*x) - exp(-ka_g*x))"
    return problem_of(priors, t, y, f"y ~ lognormal(log({curve}), s)", **more)


def test_flip_flop_kinetics_are_left_to_another_engine_unless_one_side_is_ruled_out():
    assert sampled(oral_doses()) is None
    found = sampled(oral_doses(require=["ka > k"]))
    assert abs(found.values["ka"].mean() - 0.5) < 4 * found.values["ka"].std() < 0.3


@pytest.mark.parametrize(
    ("curve", "truth"),
    [
        ("b_g + c^2*x", lambda x: x),  # Mirror images of what is shared.
        ("b_g + c*x*(g != 7) + (g == 7)*(b_g^2*x - b_g)", lambda x: x),  # And of one group.
        ("b_g + sin(100*c*x)", lambda x: np.sin(70 * x)),  # A needle.
    ],
)
def test_other_modes_leave_the_fit_to_another_engine(curve, truth):
    rng = np.random.default_rng(5)
    x = rng.uniform(0, 2, 8)
    y = truth(x) + rng.normal(0, 1, (30, 1)) * (np.arange(30) != 7)[:, None] + rng.normal(0, 0.1, (30, 8))
    priors = {"c": "normal(0, 1)", "tau": "halfnormal(1)", "s": "halfnormal(1)", "b_g": "normal(0, tau)"}
    assert sampled(problem_of(priors, x, y, f"y ~ normal({curve}, s)")) is None


def test_the_roots_of_many_small_matrices_are_those_of_their_inverses():
    factors = np.random.default_rng(6).normal(0, 3, (2, 7, 5, 5))
    precision = factors @ factors.mT + np.eye(5)
    root = np.moveaxis(inverse_root(np.moveaxis(precision, 1, -1)), -1, 1)
    np.testing.assert_allclose(root @ root.mT, np.linalg.inv(precision), atol=1e-12)


@pytest.mark.parametrize("reach", [0.4, 1])
def test_a_proposal_fitted_to_other_draws_leaves_a_normal_as_it_is(reach):
    rng = np.random.default_rng(7)
    move, x = Warped.fitted(rng.gamma(3, 0.7, (500, 2)) - 2), rng.standard_normal((20_000, 2))
    for _ in range(10):
        trial, log_ratio = move.propose(x, reach, rng)
        x = np.where(np.log(rng.random((len(x), 1))) < log_ratio + (x**2 - trial**2).sum(1)[:, None] / 2, trial, x)
    assert stats.kstest(x.ravel(), "norm").pvalue > 1e-3
