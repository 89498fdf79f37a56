"""The search through experiments that each have unknowns of their own."""

import numpy as np
import pytest
from target_kit import ready

import retrodict as rd
from retrodict.engines.optimise.search import find_modes
from retrodict.engines.population.leaps import leapt
from retrodict.runtime.context import Context

NEAR, FAR = -0.3, 2.0


def search(num_experiments, nats):
    """Each has two roots, and most starts fall to the near one. The posterior prefers the far one by `nats`."""
    level, sd = "(a + b + c + d)/2", (FAR - NEAR) / (2 * nats + FAR**2 - NEAR**2) ** 0.5
    observe = [f"{name} ~ normal({name[0]} - {name[1]}, 0.05)" for name in ("ab", "bc", "cd")]
    observe += [f"root ~ normal(({level} - {NEAR})*({level} - {FAR}), 0.05)", f"far ~ normal({level}, {sd})"]
    gaps = np.random.default_rng(0).uniform(-0.4, 0.4, (3, num_experiments))  # So that no two are mirror images.
    columns = dict(zip(["ab", "bc", "cd"], gaps, strict=True)) | {"root": np.zeros(num_experiments)}
    columns |= {"far": np.full(num_experiments, FAR), "experiment": np.arange(num_experiments)}
    parameters = {name: {"prior": "normal(0, 1)", "per": "experiment"} for name in "abcd"}
    target = ready(rd.Problem(parameters=parameters, data=rd.Data(columns, observe=observe)), Context())
    found = find_modes(target, target.context)
    return target, found, levels_of(np.array([mode.z for mode in found.modes]))


def levels_of(z):
    return z.reshape(len(z), 4, -1).sum(1) / 2


@pytest.mark.slow
def test_the_best_basin_of_every_experiment_is_found_at_once():
    assert search(12, nats=6)[2][0] == pytest.approx(np.full(12, FAR), abs=0.02)


def test_every_combination_of_the_experiments_peaks_is_a_mode():
    _, found, levels = search(7, nats=1)
    is_near = levels < 1
    assert len(np.unique(is_near, axis=0)) == 2**7
    assert [found.modes[0].log_mass - mode.log_mass for mode in found.modes] == pytest.approx(is_near.sum(1), abs=0.1)
    assert not found.doubt


def test_more_combinations_than_can_be_listed_leave_a_doubt():
    assert "combinations are too many" in search(9, nats=0)[1].doubt


def test_leaps_alone_give_each_peak_its_weight():
    target, found, _ = search(3, nats=1)
    rng, best = np.random.default_rng(0), found.modes[0]
    z = best.z + rng.standard_normal((4000, len(best.z))) @ best.root.T
    population = {"z": z, "log_likelihood": target.log_likelihood(z), "spent": 0}
    for peaks in 8 * found.peaks:
        population = leapt(target, population, peaks, rng)
    assert (levels_of(population["z"]) < 1).mean(0) == pytest.approx(np.full(3, 1 / (1 + np.e)), abs=0.03)
