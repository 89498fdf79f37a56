"""Groups sampled side by side, held to quadrature; and the posteriors that must be left to another engine."""

import numpy as np
import pytest
from scipy import stats

import retrodict as rd
from retrodict.engines.gibbs.engine import sample_groups
from retrodict.engines.gibbs.groups import Groups
from retrodict.fitting.run import set_up
from retrodict.runtime.context import Context

X = np.linspace(0, 2, 8)


def plate(formula, priors, curves, noise):
    readings = curves + np.random.default_rng(1).normal(0, noise, curves.shape)
    table = {"x": np.repeat(X, len(curves)), "well": np.tile(np.arange(len(curves)), len(X)), "y": readings.T.ravel()}
    parameters = {name: {"prior": prior, "per": "well" if name != "s" else None} for name, prior in priors.items()}
    return rd.Problem(parameters=parameters, data=rd.Data(table, observe=f"y ~ normal({formula})")), readings


def assert_calibrated(levels, ess=2000):
    """`levels` (group, 3) are the exact probabilities below the 5%, 50% and 95% quantiles that were reported."""
    wanted = np.array([0.05, 0.5, 0.95])
    errors = (levels - wanted) / np.sqrt(wanted * (1 - wanted) / ess)
    assert np.abs(errors).max() < 4 and np.abs(errors.mean(0)).max() < 4 / len(levels) ** 0.5


def quantiles(posterior, name):
    return np.quantile(posterior[name], [0.05, 0.5, 0.95], axis=0).T


def test_lines_with_a_shared_noise_have_their_student_t_posteriors():
    priors = {"a": "normal(0, 1000)", "b": "normal(0, 1000)", "s": "loguniform(0.001, 10)"}
    problem, y = plate("a + b*x, s", priors, np.outer(np.arange(150) / 50, X), 0.1)
    posterior, design = rd.fit(problem), np.column_stack([X**0, X])
    assert posterior.converged and posterior.info["engine"] == "gibbs"
    best, squares = np.linalg.lstsq(design, y.T)[:2]
    freedom = y.size - best.size
    scale = np.sqrt(squares.sum() / freedom * np.linalg.inv(design.T @ design)[1, 1])
    assert_calibrated(stats.t.cdf(quantiles(posterior, "b"), freedom, best[1][:, None], scale))
    assert_calibrated(stats.chi2.sf(squares.sum() / quantiles(posterior, "s")[None] ** 2, freedom))


def test_skewed_groups_with_a_noise_each_match_quadrature():
    priors = {"k": "loguniform(0.05, 20)", "w": "loguniform(0.005, 1)"}
    problem, y = plate("exp(-k*x), w", priors, np.exp(-np.outer(np.linspace(0.4, 1.2, 150), X)), 0.04)
    posterior = rd.fit(problem)
    assert posterior.converged and posterior.info["engine"] == "gibbs"
    k, w = np.geomspace(0.05, 20, 3000), np.geomspace(0.005, 1, 300)
    levels = []
    for readings, found in zip(y, quantiles(posterior, "k"), strict=True):
        squares = ((readings - np.exp(-np.outer(k, X))) ** 2).sum(1)
        density = (w ** -len(X) * np.exp(-squares[:, None] / 2 / w**2)).sum(1)
        levels.append(np.interp(found, k, (np.cumsum(density) - density / 2) / density.sum()))
    assert_calibrated(np.array(levels))


@pytest.mark.parametrize(
    "formula",
    [
        "a + where(well == 7, b^2, b)*x",  # Two modes in one group.
        "a + where(well == 7, a*b*(x > 0) - a, b*x)",  # A curved ridge in one.
        "a + b*x + (well == 7)*b(well=8)",  # One group uses another's unknown.
    ],
)
def test_one_awkward_group_leaves_the_fit_to_another_engine(formula):
    problem, _ = plate(f"{formula}, 0.1", {"a": "normal(0, 3)", "b": "normal(0, 3)"}, np.ones((150, 1)) * X, 0.1)
    setup = set_up(problem)
    groups = Groups.of(setup.model.prepare(setup, {}, Context()).target)
    assert groups and sample_groups(groups, Context()) is None
