"""Polynomial surrogates against known polynomials and against refitting."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from retrodict.numerics.polynomial import Polynomial, fekete_points, num_terms

RNG = np.random.default_rng(0)
X = [1e6, 0] + RNG.standard_normal((200, 2)) * [1, 1e-6]


def cubic(x):
    a, b = x[:, 0] - 1e6, x[:, 1] * 1e6
    return np.column_stack([1 + a * b - 2 * a**3, b**2])


def test_a_cubic_is_recovered_whatever_the_units_and_survives_storing():
    stored = vars(Polynomial.fit(X[:20], cubic(X[:20]), 3))
    assert list(stored) == ["centre", "sd", "coefficients"]
    assert_allclose(Polynomial(**stored)(X), cubic(X), atol=1e-8)


def test_an_axis_that_does_not_vary_does_no_harm():
    x = np.column_stack([X, np.full(len(X), 2.0)])
    assert_allclose(Polynomial.fit(x[:40], cubic(X[:40]), 3)(x), cubic(X), atol=1e-8)


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_leave_one_out_equals_refitting_without_each_point(degree):
    x, y = X[:15], cubic(X[:15])
    refitted = [Polynomial.fit(np.delete(x, i, 0), np.delete(y, i, 0), degree)(x[[i]])[0] for i in range(len(x))]
    assert_allclose(Polynomial.fit(x, y, degree).leave_one_out(x, y), y - refitted, atol=1e-8)


def test_fekete_points_take_the_outermost_that_are_not_held_out():
    x = np.linspace(-1, 1, 101)[:, None]
    nodes = fekete_points(x, 3, held_out=np.array([0, 50]))
    assert len(set(nodes)) == 2 * num_terms(1, 3)
    assert {1, 100} <= set(nodes)
    assert not {0, 50} & set(nodes)
