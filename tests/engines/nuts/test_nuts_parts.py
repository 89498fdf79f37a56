import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import retrodict as rd
from retrodict.engines.mcmc.diagnostics import mixing
from retrodict.engines.nuts.centring import Centring, GaussianFactor
from retrodict.engines.nuts.kernel import RUN_LENGTH, Kernel, Tuning, by_fixed_path, by_tree
from retrodict.engines.nuts.metric import Metric
from retrodict.fitting.run import set_up
from retrodict.runtime.compilation import Traced


def autoregressive(correlation):
    return signal.lfilter([1], [1, -correlation], np.random.default_rng(0).standard_normal((4, 2000)))


@pytest.mark.parametrize("correlation", [-0.4, 0.0, 0.8])
def test_diagnostics_match_arviz(correlation):
    from arviz_stats.base import array_stats

    chains = np.exp(autoregressive(correlation))
    found = mixing(chains)
    expected = min(array_stats.ess(chains, method="bulk"), array_stats.ess(chains, method="tail", prob=(0.05, 0.95)))
    assert found.ess == pytest.approx(expected, rel=0.05)
    assert found.r_hat == pytest.approx(array_stats.rhat(chains), abs=1e-4)


@pytest.mark.parametrize("spoil", [lambda x: x + 1, lambda x: 2 * x, lambda x: x + np.linspace(-2, 2, len(x))])
def test_r_hat_sees_a_shifted_a_wider_and_a_drifting_chain(spoil):
    chains = autoregressive(0.0)
    assert mixing(chains).r_hat < 1.01
    chains[0] = spoil(chains[0])
    assert mixing(chains).r_hat > 1.01


def test_chains_stuck_at_different_values_have_not_mixed():
    assert mixing(np.ones((4, 100))).r_hat == 1
    assert not mixing(np.arange(4.0)[:, None] * np.ones(100)).r_hat < 1.01


def test_a_few_draws_and_gradients_give_a_normal_posteriors_covariance():
    rng = np.random.default_rng(0)
    sds = np.array([1e-6, 1.0, 1e-3, 0.1])
    covariance = (0.9 + 0.1 * np.eye(4)) * np.outer(sds, sds)
    draws = rng.standard_normal((2, 8, 4)) @ np.linalg.cholesky(covariance).T
    factor = Metric(np.eye(4), np.empty(0)).updated(draws, -draws @ np.linalg.inv(covariance)).factor
    assert factor @ factor.T == pytest.approx(covariance, rel=0.01, abs=0)


@pytest.mark.parametrize("proposal", [by_tree, by_fixed_path])
def test_transitions_leave_a_skewed_density_as_it_is(proposal):
    """The log of an exponential variable, with steps so long that many trajectories must be refused."""
    tuning, rng = Tuning(Metric(np.eye(1), np.empty(0)), (), 0.8, 3.0), np.random.default_rng(0)
    kernel = Kernel(lambda x, _: jnp.sum(x - jnp.exp(x)), np.zeros(1), tuning, False, None, proposal)
    draws = [np.zeros((1, 1))]
    for _ in range(800):
        draws.append(kernel(draws[-1][-1], np.log(0.9), tuning, np.zeros(RUN_LENGTH), rng).positions)
    x = np.concatenate(draws)[:, 0]
    for level in (0.1, 0.5, 0.9):
        assert np.mean(x < np.log(-np.log1p(-level))) == pytest.approx(level, abs=0.015)


def test_centring_is_a_change_of_variables_with_the_stated_jacobian():
    parameters = {
        "top": "halfnormal(1)",
        "tau": "lognormal(0, top)",
        "b": {"prior": "normal(1, tau)", "per": "g"},
    }
    data = rd.Data({"g": [1, 2], "y": [0.0, 1.0]}, observe="y ~ normal(b, 1)")
    centring = Centring(set_up(rd.Problem(parameters=parameters, data=data)).prior)
    y, linear = np.random.default_rng(0).standard_normal((2, 4))
    factor = GaussianFactor(np.array([0, 2.0, 30.0, 0.5]), linear)
    z, log_jacobian = centring.to_z(y, factor)
    jacobian = (centring.to_z(y + 1e-7 * np.eye(4), factor)[0] - z) / 1e-7
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)
    assert centring.from_z(z, factor) == pytest.approx(y)


def test_a_traced_function_takes_new_constants():
    table = np.array([1.0, 2.0, 3.0])
    with jax.enable_x64(True):
        traced = Traced(lambda x: jnp.sum(jnp.sin(table) * x), 2.0)
        assert traced.given([table + 1])(2.0)[0] == pytest.approx(2 * np.sin(table + 1).sum())
