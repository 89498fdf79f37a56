"""A target in closed form: y = a + h + noise, where h is a latent standard normal that the sweep draws exactly."""

from dataclasses import replace

import numpy as np
import pytest

import retrodict as rd
from retrodict.engines.gibbs.latent import sample_latent
from retrodict.fitting.run import Options, set_up
from retrodict.inference.parts import Latent, Predictor
from retrodict.inference.target import Target

READING = 3.0


def sum_target(noise_sd):
    data = rd.Data({"y": [READING]}, observe=f"y ~ normal(a, {noise_sd})")
    setup = set_up(rd.Problem(parameters={"a": "normal(0, 1)"}, data=data))

    def sweep(z, rng):
        variance = 1 / (1 + noise_sd**-2)
        return np.column_stack([z[:, 0], rng.normal(variance * (READING - z[:, 0]) / noise_sd**2, variance**0.5)])

    def starts(count, rng):
        a = rng.normal(READING / 2, 1, count)
        return np.column_stack([a, READING - a]), np.eye(1)

    latent = Latent(
        groups=np.zeros(1, int),
        inverse_mass_scales=np.ones(1),
        num_whitened=0,
        longest_path=64,
        never_turns=False,
        acceptance=0.9,
        gibbs_move=None,
        sweep=sweep,
        starts=starts,
        watched=lambda z, values: {"h": z[:, 1]},
        remedy="",
    )
    predictor = Predictor(lambda z: z[:, :1], log_likelihood=lambda z: -(((z.sum(1) - READING) / noise_sd) ** 2) / 2)
    return Target(setup.prior, setup.likelihood, predictor, latent=latent)


@pytest.mark.parametrize("seed", range(3))
def test_the_draws_have_the_exact_mean_and_spread(seed):
    draws = sample_latent(sum_target(1.0), Options(seed=seed).context())
    a, ess, sd = draws.values["a"], draws.ess["a"], np.sqrt(2 / 3)
    assert ess >= 2000
    assert abs(a.mean() - READING / 3) < 4 * sd / ess**0.5
    assert abs(a.std() / sd - 1) < 4 / (2 * ess) ** 0.5


def test_chains_that_the_latent_axes_hold_fast_are_given_up():
    assert sample_latent(sum_target(0.01), Options().context()) is None


def test_a_sweep_that_changes_nothing_is_given_up_at_once():
    target, context = sum_target(1.0), Options().context()
    assert sample_latent(replace(target, latent=replace(target.latent, sweep=lambda z, rng: z)), context) is None
    assert context.tally["runs"] < 500
