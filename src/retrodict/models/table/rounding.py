"""Telling when two files mean the same number, though one of them has rounded it."""

from decimal import Decimal

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.numerics.rows import nearest
from retrodict.problem.dataset import as_text

MIN_DIGITS, MAX_DIGITS = 4, 9
"""A column with fewer digits is taken to be exact, as 0.1 and 300 are. With more, rounding is too small to matter."""
FLOAT32_ROUNDING = 1e-7


def match(levels: np.ndarray, wanted: np.ndarray, *, aliases: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """A code for each of a table's sorted levels, and one for each wanted value, equal where they mean the same.

    With `aliases`, several levels may mean one wanted value. Without, only the nearest does.
    """
    if is_text(levels) or is_text(wanted):
        codes = np.unique(np.concatenate([as_text(levels), as_text(wanted)]), return_inverse=True)[1]
        return codes[: len(levels)], codes[len(levels) :]
    asked, position = np.unique(wanted, return_inverse=True)
    own = np.arange(len(levels))
    if not len(levels) or not len(asked):
        return own, len(levels) + position

    def same(tabled: Floats, other: Floats) -> np.ndarray:
        in_text = 1.001 * np.maximum(_half_unit(levels, tabled), _half_unit(asked, other))
        rounded = np.minimum(np.maximum(in_text, FLOAT32_ROUNDING * np.abs(other)), 0.02 * _spacing(levels))
        return np.abs(tabled - other) <= np.maximum(rounded, 1e-13 * (np.abs(other) + np.ptp(levels)))

    anchors = nearest(levels, asked)
    found = same(levels[anchors], asked)
    codes = np.where(found, anchors, len(levels) + np.arange(len(asked)))
    # Rows that were added later may spell a level with more digits.
    back = nearest(asked, levels)
    is_alias = aliases & same(levels, asked[back]) & ~np.isin(own, anchors[found])
    return np.where(is_alias, codes[back], own), codes[position]


def shortened(values: Floats) -> Floats:
    """With no more digits than their spread calls for, so that they survive being typed into an input deck."""
    sizes = np.abs(values).max() / (np.diff(np.unique(values)).min(initial=np.inf) + 1e-300)
    digits = int(np.clip(np.log10(sizes + 1) + 2, 6, 17))
    return np.array([float(f"{value:.{digits}g}") for value in values])


def _spacing(levels: Floats) -> float:
    return float(np.quantile(np.diff(levels), 0.75)) if len(levels) > 1 else np.inf


def _half_unit(column: Floats, values: Floats) -> Floats:
    """Half a unit in the last place that the column shows, whether it keeps so many digits or so many decimals."""
    sample = column[np.isfinite(column)][:: len(column) // 200 + 1]
    written = [Decimal(repr(value)).normalize().as_tuple() for value in sample.tolist()]
    written = [number for number in written if len(number.digits) <= MAX_DIGITS]
    digits = max((len(number.digits) for number in written), default=0)
    if digits < MIN_DIGITS:
        return np.zeros(len(values))
    last_place = min(int(number.exponent) for number in written)
    return 10.0 ** np.maximum(last_place, np.floor(np.log10(np.abs(values) + 1e-300)) + 1 - digits) / 2
