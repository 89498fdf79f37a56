import numpy as np
import pytest

from retrodict.numerics.rows import nearest


@pytest.mark.parametrize("num_levels", [1, 2, 30])
def test_the_nearest_level_is_the_one_that_a_full_search_finds(num_levels):
    rng = np.random.default_rng(0)
    levels, values = np.sort(rng.normal(size=num_levels)), 3 * rng.normal(size=200)
    np.testing.assert_array_equal(nearest(levels, values), np.abs(values[:, None] - levels).argmin(1))
