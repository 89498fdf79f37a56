"""Which way `auto` fits a function, by the time of one run. The time is stated, so that nothing sleeps."""

import numpy as np
import pytest
from emulator_kit import ALLOWED, Enzyme, worst_shift

import retrodict as rd
from retrodict.models.simulator.cache.evaluator import CachedEvaluator


def fitted(monkeypatch, seconds, function):
    monkeypatch.setattr(CachedEvaluator, "seconds", property(lambda _: seconds, lambda *_: None), raising=False)
    data = rd.Data({"x": Enzyme.x, "y": Enzyme.y}, observe="y ~ normal(model, 0.03)")
    return rd.fit(rd.Problem(parameters=Enzyme.priors, model=function, data=data), workers=1)


@pytest.mark.parametrize(("seconds", "engine"), [(0.025, "smc"), (0.1, "emulator"), (600, "emulator")])
def test_the_emulator_is_used_only_if_a_direct_fit_would_take_long(monkeypatch, seconds, engine):
    posterior = fitted(monkeypatch, seconds, lambda x, V, K: V * x / (K + x))
    assert posterior.info["engine"] == engine
    assert posterior.converged
    assert worst_shift(posterior, Enzyme.exact()) < ALLOWED


@pytest.mark.parametrize(("seconds", "engine"), [(0.1, "smc"), (600, "emulator")])
def test_a_direct_fit_follows_the_emulator_if_there_is_time(monkeypatch, seconds, engine):
    monkeypatch.setattr("retrodict.engines.emulator.engine.MOST_BUDGET", 8)
    posterior = fitted(monkeypatch, seconds, lambda x, V, K: V * x / (K + x))
    assert (posterior.info["engine"], posterior.converged) == (engine, engine == "smc")
    assert np.median(posterior["K"]) == pytest.approx(2, abs=3 * posterior["K"].std())
