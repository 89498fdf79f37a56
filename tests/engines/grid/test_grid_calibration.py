"""Truths drawn from the prior should rank uniformly among the grid's draws, for models that are hard to search."""

import numpy as np
import pytest
from scipy import stats
from target_kit import ready

from retrodict.engines.grid.engine import Grid
from retrodict.problem.problem import Data, Problem
from retrodict.runtime.context import Context

MODELS = {
    "a*sin(w*x)": {"a": "uniform(0, 2)", "w": "uniform(0, 50)"},
    "sin(w*x + p)": {"p": "uniform(0, 2*pi)", "w": "loguniform(0.1, 30)"},
    "a/(1 + ((x - m)/w)^2)": {"a": "normal(0, 2)", "m": "uniform(0, 5)", "w": "loguniform(0.1, 3)"},
    "1/(1 + exp(k*(m - x)))": {"k": "lognormal(1, 1.5)", "m": "normal(2, 2)"},
    "a*x/(b + x)": {"a": "halfcauchy(1)", "b": "halfcauchy(1)"},
    "a*exp(k*x)": {"a": "loguniform(1e-4, 10)", "k": "normal(0, 1)"},
    "a/(x - m)": {"a": "uniform(0, 1)", "m": "uniform(-1, 6)"},
}


def prepare(formula, x, y, seed):
    data = Data({"x": x, "y": y}, observe=f"y ~ normal({formula}, s)")
    problem = Problem(parameters=MODELS[formula] | {"s": "loguniform(0.01, 0.5)"}, data=data)
    context = Context(seed=seed, workers=1)
    return ready(problem, context), context


def ranks_of_truth(formula, seed):
    """On each axis, and of the likelihood, which is what a missed mode would give away."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 5, 20)
    blank, _ = prepare(formula, x, x, seed)
    truth = blank.prior.sample(rng, 1)
    y = blank.predict(truth)[0] + blank.prior.values(truth)["s"] * rng.standard_normal(len(x))
    target, context = prepare(formula, x, y, seed)
    draws = Grid().run(target, context)
    assert draws.converged, (seed, draws.faults)
    return [*(draws.flat < truth).mean(0), (target.log_likelihood(draws.flat) < target.log_likelihood(truth)).mean()]


@pytest.mark.slow
@pytest.mark.parametrize("formula", MODELS)
def test_truths_rank_uniformly(formula):
    ranks = np.array([ranks_of_truth(formula, seed) for seed in range(25)])
    assert ranks[:, -1].max() < 1
    assert stats.kstest(ranks, "uniform").pvalue.min() > 0.01 / ranks.shape[1] / len(MODELS)
