"""Which engine `auto` takes, and what it does when that one fails."""

from dataclasses import replace

import numpy as np
import pytest
from target_kit import ready

import retrodict as rd
from retrodict.engines.importance.engine import Smc
from retrodict.engines.nuts.engine import Nuts
from retrodict.fitting.choice import automatic
from retrodict.inference.engine import Draws


def groups(count, prior="normal(0, 1)", model=None, **more):
    data = rd.Data({"g": np.arange(count), "t": np.ones(count), "y": np.zeros(count)}, observe="y ~ normal(u, 1)")
    stated = {"model": model} if model else {"define": {"u": "a"}}
    return ready(rd.Problem(parameters={"a": {"prior": prior, "per": "g"}, **more}, data=data, **stated))


def names(target):
    return [choice.name for choice in automatic(target)]


def test_the_order_follows_the_size_the_pooling_and_the_gradient():
    ode = {"domain": {"t": [0, 1]}, "states": ["u"], "equations": ["d(u, t) = a", "u(0) = 0"]}
    pooled = {"prior": "normal(m, 1)", "m": "normal(0, 1)"}
    assert names(groups(3)) == ["smc", "nuts"]
    assert names(groups(80)) == ["nuts", "smc"]
    assert names(groups(3, **pooled)) == ["smc", "nuts"]
    assert names(groups(12, **pooled)) == ["nuts", "smc"]
    assert names(groups(3, model=ode, **pooled)) == ["smc", "nuts"]
    assert names(groups(20, model=ode, **pooled)) == ["nuts", "smc"]
    assert names(replace(groups(80), gradient=None)) == ["smc"]
    assert names(groups(3).with_predictor(is_slow=True, seconds=10.0)) == ["emulator"]
    assert names(groups(3).with_predictor(is_slow=True)) == ["emulator", "smc"]


def failing(message, **more):
    def run(engine, target, context):
        z = target.prior.sample(context.rng("failed"), 100)[None]
        return Draws(z=z, ess=100, faults=[message], **more)

    return run


def test_a_second_engine_takes_over_from_one_that_fails(monkeypatch, straight):
    monkeypatch.setattr(Smc, "run", failing("First."))
    posterior, (mean, covariance) = rd.fit(straight.problem()), straight.exact()
    assert (posterior.converged, posterior.info["engine"]) == (True, "nuts")
    assert posterior.info["engine_reason"] == "smc did not converge"
    assert posterior["b"].mean() == pytest.approx(mean[1], abs=4.5 * (covariance[1, 1] / 2000) ** 0.5)


def test_if_both_fail_the_first_is_reported(monkeypatch, straight):
    monkeypatch.setattr(Smc, "run", failing("First."))
    monkeypatch.setattr(Nuts, "run", failing("Second."))
    posterior = rd.fit(straight.problem())
    assert (posterior.converged, posterior.info["engine"], posterior.findings[0].message) == (False, "smc", "First.")


@pytest.mark.parametrize(
    ("more", "engine"), [({"has_unresolved_modes": True}, {}), ({}, {"max_runs": 10**6}), ({}, {"name": "smc"})]
)
def test_no_second_engine_runs_past_unresolved_modes_a_budget_or_a_named_engine(monkeypatch, straight, more, engine):
    monkeypatch.setattr(Smc, "run", failing("First.", **more))
    posterior = rd.fit(straight.problem(engine=engine))
    assert (posterior.converged, posterior.info["engine"]) == (False, "smc")
