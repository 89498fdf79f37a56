"""Levenberg-Marquardt on Rosenbrock's valley, whose minimum is at (1, 1), and its rules for damping and stopping."""

from dataclasses import replace

import numpy as np
import pytest

from retrodict.numerics.differences import forward_jacobian
from retrodict.numerics.least_squares import MAX_STEP, LevenbergMarquardt, damped_steps, limited, new_searches

METHOD = LevenbergMarquardt(max_steps=200, min_gain=1e-14, retry_below=1e8)
STARTS = np.array([[-1.2, 1.0], [3.0, -2.0], [1.0, 1.0], [0.0, 5.0]])


def residuals(z):
    return np.stack([10 * (z[..., 1] - z[..., 0] ** 2), 1 - z[..., 0]], axis=-1)


def log_density(z):
    return -(residuals(z) ** 2).sum(-1) / 2


def propose(searches):
    here, jacobian = forward_jacobian(residuals, searches["z"], 1e-8)
    dampings = searches["damping"][:, None] * [0.1, 1, 10]
    z = searches["z"][:, None] + damped_steps(jacobian @ jacobian.mT, -here[:, None] @ jacobian.mT, dampings)
    return {"z": z, "log_density": log_density(z), "damping": dampings}


def start():
    return new_searches(log_density(STARTS), 1.0, z=STARTS)


def test_every_search_of_a_batch_reaches_the_minimum_in_its_own_time():
    found = METHOD.run(start(), propose)
    assert found["z"] == pytest.approx(np.ones((4, 2)), abs=1e-6)
    assert found["num_steps"][2] < found["num_steps"][0] < 40


def test_a_step_leaves_its_argument_alone_and_does_not_depend_on_the_batch_size():
    before = start()
    whole, in_parts = METHOD.step(before, propose), METHOD.step(before, propose, batch_size=3)
    np.testing.assert_equal(before, start())
    np.testing.assert_equal(whole, in_parts)


def test_failed_trials_are_passed_over():
    def failing(searches):
        trials = propose(searches)
        trials["log_density"][:, 0] = np.nan
        return trials

    method = replace(METHOD, max_steps=1)
    assert (method.run(start(), failing)["log_density"] > log_density(STARTS))[[1, 3]].all()


def test_a_search_stops_once_little_gain_is_predicted_or_made():
    def creep(searches):
        searches["predicted_gain"] = searches["promise"]
        return {"log_density": (searches["log_density"] + searches["gain"])[:, None]}

    searches = new_searches(np.zeros(4), promise=np.array([0.0, 9, 9, 0]), gain=np.array([0.5, 0.01, 0.5, 500]))
    found = LevenbergMarquardt(max_steps=7, min_gain=0.1, patience=3, tolerance=1).run(searches, creep)
    assert found["num_steps"].tolist() == [1, 3, 7, 7]


def test_one_search_of_objects_follows_the_stated_dampings():
    tried = []

    def halve(point, damping):
        tried.append(damping)
        x = point["x"] / 2 if damping >= 9 else 99
        return None if point["x"] < 3 else ({"x": x}, -x)

    method = LevenbergMarquardt(max_steps=20, min_gain=0.1, retry_below=50, decrease=6, increase=5, increment=1.5)
    assert method.run_one({"x": 8}, -8.0, halve) == ({"x": 2}, [-8, -4, -2])
    assert tried == [0, 1.5, 9, 1.5, 9, 1.5]


def test_a_limited_step_keeps_its_direction():
    steps = np.array([[0.5, -1.0], [3.0, -6.0]])
    assert limited(steps) == pytest.approx(np.array([[0.5, -1], [MAX_STEP / 2, -MAX_STEP]]))
    assert limited(steps, np.array([0.0, 100]))[1] == pytest.approx([MAX_STEP, -2 * MAX_STEP])
