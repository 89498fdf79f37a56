"""Tables whose runs hide something between them."""

import numpy as np
import pytest
from emulator_kit import ALLOWED, Diode, log_normal, quadrature, said, worst_shift

import retrodict as rd

X = np.linspace(0, 4, 15)
NOISE = 0.03 * np.random.default_rng(0).standard_normal(15)


def fitted(function, levels, truth):
    table = {"w": np.repeat(levels, 15), "x": np.tile(X, len(levels)), "f": function(levels[:, None]).ravel()}
    data = rd.Data({"x": X, "y": function(truth) + NOISE}, observe="y ~ normal(f, 0.03)")
    model = {"table": table, "conditions": ["x"], "outputs": ["f"]}
    return rd.fit(rd.Problem(parameters={"w": "uniform(0, 3)"}, model=model, data=data))


def threshold(w):
    return 0.2 * w + 1.1 * X * np.maximum(w - 1.68, 0)


def resonance(w):
    """It gives much the same on both flanks, of which the runs show only the feet."""
    return 0.02 * w * X + (1 + X) * np.exp(-(((w - 1.62) / 0.07) ** 2) / 2)


@pytest.mark.parametrize(("function", "truth"), [(threshold, 1.58), (resonance, 1.55)])
def test_what_lies_between_runs_is_asked_for_until_the_posterior_is_right(function, truth):
    levels = np.linspace(0, 3, 13)
    posterior = fitted(function, levels, truth)
    assert not posterior.converged
    for _ in range(5):
        levels = np.union1d(levels, posterior.next_runs["w"])
        if (posterior := fitted(function, levels, truth)).converged:
            break
    exact = quadrature(lambda w: log_normal(function(truth) + NOISE, function(w), 0.03), w=np.linspace(0, 3, 60_001))
    assert posterior.converged
    shares = [np.mean(posterior["w"] < quantile) for quantile in exact["w"][0]]
    assert shares == pytest.approx([0.05, 0.5, 0.95], abs=0.04)


def test_a_sentinel_in_a_table_is_set_aside_and_named():
    runs = Diode.grid(10)
    runs["J"][np.flatnonzero(np.isclose(runs["n"], 1 + 7 / 9))[43]] = 9999
    posterior = rd.fit(Diode.problem(runs))
    assert posterior.converged
    assert worst_shift(posterior, Diode.exact()) < ALLOWED
    assert "1 of 100 runs gave 9999" in said(posterior, "sentinels")
