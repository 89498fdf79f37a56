"""The search through many groups."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from target_kit import ready

import retrodict as rd
from retrodict.engines.optimise.linearisation import ByDifferences, linearising
from retrodict.engines.optimise.objective import Objective
from retrodict.engines.optimise.search import find_modes
from retrodict.numerics.least_squares import damped_steps


def pooled(count, mean="a*exp(-k*t) + c", noise="s", **priors):
    rng = np.random.default_rng(0)
    who, t = rng.permutation(np.repeat(np.arange(count), 5)), rng.uniform(0, 2, 5 * count)
    parameters = {"m": "normal(0, 1)", "c": "normal(0, 1)", "s": "lognormal(-1, 0.5)"}
    parameters |= {"a": {"prior": "normal(m, 1)", "per": "who"}, "k": {"prior": "lognormal(0, 0.3)", "per": "who"}}
    table = {"who": who, "t": t, "y": rng.normal(2, 1, count)[who] * np.exp(-t) + rng.normal(0, 0.1, len(t))}
    data = rd.Data(table, observe=f"y ~ normal({mean}, {noise})")
    return ready(rd.Problem(parameters=parameters | priors, data=data))


@pytest.mark.parametrize(
    ("options", "is_separable"),
    [
        ({}, True),
        ({"noise": "s*k"}, True),
        ({"mean": "a*exp(-k*t) + c*a(3)"}, False),
        ({"noise": "s, correlation=exp(-lag(t)*30)"}, False),
    ],
)
def test_colours_give_what_a_run_for_each_axis_does(options, is_separable):
    objective = Objective(pooled(15, **options))
    objective.batch_size = lambda points_each: 2
    z, step = np.random.default_rng(1).normal(0, 0.5, (3, 33)), np.full((3, 32), 1e-6)
    found, expected = (method.linearise(z, step) for method in (linearising(objective), ByDifferences(objective)))
    assert (found.blocks is not None) == is_separable
    index, other = np.array([0, 2]), z[1:]
    pulls = [here.pull(index, other, objective.predict(other)) for here in (found, expected)]
    for one, two in [*zip(found.sums, expected.sums, strict=True), pulls]:
        assert_allclose(one, two, atol=1e-7 * np.abs(two).max())
    system = found.sums.gauss_newton, found.sums.gradient[:, None], np.array([[0.1, 3.0]] * 3)
    assert_allclose(damped_steps(*system, found.blocks), damped_steps(*system), rtol=1e-6)


def test_groups_that_share_nothing_are_found_one_by_one():
    who, y = np.arange(20), np.linspace(-1, 1, 20)
    data = rd.Data({"who": who, "y": y}, observe="y ~ normal(a, 1)")
    target = ready(rd.Problem(parameters={"a": {"prior": "normal(0, 1)", "per": "who"}}, data=data))
    assert_allclose(find_modes(target, target.context).modes[0].z, y / 2, atol=0.03)


def test_the_mode_of_a_linear_model_is_exact_and_its_runs_do_not_grow_with_the_groups():
    runs = []
    for count in (40, 80):
        target = pooled(count, "a*exp(-t) + c + 0*k", "0.1 + 0*s")
        z, zero = np.eye(target.dimension), np.zeros((1, target.dimension))
        offset = target.residuals(zero, target.predict(zero))[0]
        jacobian = target.residuals(z, target.predict(z)) - offset
        target.context.tally.clear()
        mode = find_modes(target, target.context).modes[0]
        exact = -np.linalg.solve(jacobian @ jacobian.T + z, jacobian @ offset)
        assert mode.log_density == pytest.approx(target.log_posterior(exact[None])[0], abs=2e-3)
        runs.append(target.context.tally["runs"])
    assert runs[1] < 1.3 * runs[0]
