from typing import NamedTuple

import numpy as np
import pytest

from retrodict.numerics.rows import in_batches, joined, members, nearest, take, thinned


@pytest.mark.parametrize("num_levels", [1, 2, 30])
def test_the_nearest_level_is_the_one_that_a_full_search_finds(num_levels):
    rng = np.random.default_rng(0)
    levels, values = np.sort(rng.normal(size=num_levels)), 3 * rng.normal(size=200)
    np.testing.assert_array_equal(nearest(levels, values), np.abs(values[:, None] - levels).argmin(1))


class Pair(NamedTuple):
    x: np.ndarray
    y: np.ndarray


X = np.arange(10.0)
Y = np.column_stack([X, -X])


@pytest.mark.parametrize("table", [Y, {"x": X, "y": Y}, Pair(X, Y)])
def test_rows_that_are_taken_apart_join_up_again(table):
    whole = joined([take(table, slice(3)), take(table, X >= 3)])
    assert type(whole) is type(table)
    np.testing.assert_equal(whole, table)


@pytest.mark.parametrize(("count", "expected"), [(0, []), (1, [0]), (4, [0, 2, 5, 7]), (25, X)])
def test_thinning_picks_the_rows_that_stored_predictions_belong_to(count, expected):
    np.testing.assert_array_equal(thinned({"x": X}, count)["x"], expected)


@pytest.mark.parametrize(("size", "lengths"), [(0, [1] * 10), (4, [4, 4, 2]), (25, [10])])
def test_batches_give_what_one_call_would(size, lengths):
    seen = []

    def compute(values, y):
        seen.append(len(y))
        return [values["x"] + y[:, 0], y]

    np.testing.assert_equal(in_batches(compute, size, {"x": X}, Y), [2 * X, Y])
    assert seen == lengths


def test_no_rows_give_a_result_of_the_right_shape():
    assert in_batches(np.square, 4, Y[:0]).shape == (0, 2)


@pytest.mark.parametrize("codes", [[], [7, 2, 7, 7, 0, 2]])
def test_the_members_of_each_code_are_those_that_a_search_finds(codes):
    codes = np.array(codes, int)
    np.testing.assert_equal(members(codes), {code: np.flatnonzero(codes == code) for code in codes.tolist()})
