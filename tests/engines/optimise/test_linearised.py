"""The search through a model that offers its Jacobian."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.testing import assert_allclose

import retrodict as rd
from retrodict.engines.optimise.objective import Objective
from retrodict.engines.optimise.search import find_modes
from retrodict.fitting.run import set_up
from retrodict.numerics.differences import forward_points
from retrodict.runtime.context import Context

T = np.linspace(0.1, 2, 5)


@dataclass
class Decay:
    k: np.ndarray

    def near(self, values):
        k = self.k[:, None, None]
        return [np.exp(-k * T) * (1 - T * (values["k"][..., None] - k))]


def decay():
    problem = rd.Problem(
        parameters={"k": "normal(1, 0.1)", "gain": "normal(1, 0.1)"},
        require=["gain <= 1"],
        model={"domain": {"t": [0, 2]}, "states": ["u"], "equations": ["d(u, t) = -k*u", "u = 1 at t = 0"]},
        data=rd.Data({"t": T, "y": np.exp(-T)}, observe="y ~ normal(gain*u, 0.1)"),
    )
    setup, context = set_up(problem), Context()
    return setup.model.prepare(setup, {}, context).target, context


def test_neighbours_come_from_one_solve_and_respect_require():
    target, context = decay()
    predictor = replace(target.predictor, function=None, linearised=lambda values: Decay(values["k"]))
    context.tally.clear()
    found = Objective(replace(target, predictor=predictor)).predict_around(forward_points(np.zeros((1, 2)), 1e-4))
    assert_allclose(found[0, :2], np.exp(-np.outer([1, 1 + 1e-5], T)), rtol=1e-9)
    assert np.isnan(found[0, 2]).all()
    assert context.tally == {"runs": 2, "failed_runs": 0}


def test_a_peak_keeps_its_width_where_only_the_sensitivities_fail():
    target, context = decay()
    predictor = replace(target.predictor, linearised=lambda values: Decay(values["k"] * np.nan))
    expected = find_modes(target, context.within("whole")).modes[0]
    found = find_modes(replace(target, predictor=predictor), context.within("failing")).modes[0]
    assert_allclose(np.diag(found.covariance), np.diag(expected.covariance), rtol=0.05)
