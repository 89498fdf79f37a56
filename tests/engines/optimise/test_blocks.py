"""The search through experiments that each have unknowns of their own."""

import numpy as np
import pytest
from target_kit import ready

import retrodict as rd
from retrodict.engines.optimise.search import find_modes
from retrodict.runtime.context import Context

NUM_EXPERIMENTS, NEAR, FAR = 16, -0.3, 2.0


@pytest.mark.parametrize("seed", [0, 1])
def test_the_best_basin_of_every_experiment_is_found_at_once(seed):
    """Each has two roots. Most starts fall to the near one, and a last reading prefers the far one by eight nats."""
    level = "(a + b + c + d)/2"
    observe = [f"{name} ~ normal({name[0]} - {name[1]}, 0.05)" for name in ("ab", "bc", "cd")]
    observe += [f"root ~ normal(({level} - {NEAR})*({level} - {FAR}), 0.05)", f"far ~ normal({level}, 0.575)"]
    columns = dict.fromkeys(["ab", "bc", "cd", "root"], np.zeros(NUM_EXPERIMENTS))
    columns |= {"far": np.full(NUM_EXPERIMENTS, FAR), "experiment": np.arange(NUM_EXPERIMENTS)}
    parameters = {name: {"prior": "normal(0, 1)", "per": "experiment"} for name in "abcd"}
    problem = rd.Problem(parameters=parameters, data=rd.Data(columns, observe=observe))
    target = ready(problem, Context(seed=seed))
    best = find_modes(target, target.context).modes[0].z
    assert best == pytest.approx(np.full(len(best), FAR / 2), abs=0.02)
