"""Finite differences against derivatives known in closed form."""

import numpy as np
import pytest

from retrodict.numerics.differences import central_jacobian, forward_jacobian, gradient_and_hessian, stencil

X = np.array([[0.3, -1.2, 2.0], [1.0, 0.5, -0.4]])


def function(x):
    return np.stack([x[..., 0] * x[..., 1], np.sin(x[..., 2])], axis=-1)


def jacobian(x):
    return np.array([[x[1], 0], [x[0], 0], [0, np.cos(x[2])]])


@pytest.mark.parametrize("step", [1e-6, np.array([[1e-7, -1e-6], [1e-6, 1e-8]])])
def test_forward_differences_along_some_axes_of_a_batch(step):
    axes = np.array([2, 0])
    value, found = forward_jacobian(function, X, step, axes)
    assert value == pytest.approx(function(X))
    assert found == pytest.approx(np.array([jacobian(x)[axes] for x in X]), abs=1e-6)


def test_halving_a_central_step_quarters_the_error():
    coarse, fine = (
        np.abs(central_jacobian(function(X[0] + step * stencil(3, False)), step) - jacobian(X[0])).max()
        for step in (0.02, 0.01)
    )
    assert coarse / fine == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize("crossed", [True, False])
def test_the_gradient_and_hessian_of_a_quadratic_are_exact(crossed):
    matrix = np.array([[2.0, 0.5, -1], [0.5, -3, 0.2], [-1, 0.2, 1]])
    points = X[:, None] + 0.1 * stencil(3, crossed)
    gradient, hessian = gradient_and_hessian(np.vecdot(points @ matrix, points) / 2, 3, 0.1)
    assert gradient == pytest.approx(X @ matrix)
    assert hessian == pytest.approx(np.stack([matrix if crossed else np.diag(np.diag(matrix))] * 2))
