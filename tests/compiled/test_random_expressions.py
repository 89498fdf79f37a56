"""Compiled values and gradients against NumPy's, on random expressions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from retrodict.compiled.kernel import Threads
from retrodict.compiled.rows import RowKernel
from retrodict.language.algebra import tangents
from retrodict.language.functions import FUNCTIONS
from retrodict.language.program import Program
from retrodict.language.tree import ONE, Call, Name, Number, walk
from retrodict.priors.prior import Prior

NAMES = [Name("a"), Name("b"), Name("c")]
CALLS = [*FUNCTIONS, *["+", "-", "*", "/", "^", "where"] * 8]
EDGES = [0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


def random_tree(rng, depth):
    if not depth or (depth < 3 and rng.random() < 0.2):
        return NAMES[rng.integers(3)] if rng.random() < 0.8 else Number(float(rng.choice([0.5, 2, 3, -1, 1.7])))
    name = str(rng.choice(CALLS))
    return Call(name, tuple(random_tree(rng, depth - 1) for _ in FUNCTIONS[name].partials))


def by_numpy(roots, points, rng=None):
    """With `rng`, the result of every step is off by some units in the last place."""
    found = dict(zip(NAMES, points, strict=True))
    with np.errstate(all="ignore"):
        for node in walk(*roots, stop=NAMES.__contains__):
            if node not in found:
                (exact,) = Program([node], node.children)({}, [found[child] for child in node.children])
                is_rounded = (exact % 1 != 0) | (np.abs(exact) > 1e6)
                found[node] = exact * (1 + 1e-14 * is_rounded * rng.normal(size=len(points.T))) if rng else exact
    return np.array([np.broadcast_to(found[root], len(points.T)) for root in roots])


def well_conditioned(roots, points, rng):
    """Where rounding cannot decide the result, as it does in sin(exp(40)) or floor(log(exp(2)))."""
    expected, *rounded = (by_numpy(roots, points, each) for each in (None, *[rng] * 6))
    return expected, np.isclose(rounded, expected, rtol=1e-10, atol=0, equal_nan=True).all(0)


@pytest.mark.parametrize("seed", range(4))
def test_values_and_gradients_agree(seed):
    rng, num_not_finite, num_slopes = np.random.default_rng(seed), 0, 0
    for _ in range(24):
        root = random_tree(rng, 3)
        points = np.where(rng.random((3, 101)) < 0.15, rng.choice(EDGES, (3, 101)), rng.normal(0.7, 1, (3, 101)))
        kernel = RowKernel([root], NAMES, Prior({}, {}), {}, 101, Threads())
        (expected,), (kept,) = well_conditioned([root], points, rng)
        assert_allclose(kernel.each({}, points, 1)[0, 0, kept], expected[kept], rtol=1e-8, atol=1e-13)

        # The compiled ones are taken in reverse, and may be numbers where forward ones multiply zero by infinity.
        slopes, sure = well_conditioned([tangents([root], {x: ONE}, True)[0] for x in NAMES], points, rng)
        sure &= np.isfinite(slopes) & np.isfinite(expected) & kept
        assert_allclose(np.vstack(kernel.gradient({}, points, 1)[2])[sure], slopes[sure], rtol=1e-7, atol=1e-11)
        num_not_finite, num_slopes = (
            num_not_finite + (~np.isfinite(expected[kept])).sum(),
            num_slopes + (slopes[sure] != 0).sum(),
        )
    assert num_not_finite > 100
    assert num_slopes > 500
