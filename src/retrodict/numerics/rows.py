"""Telling which rows of some columns are alike."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

Columns: TypeAlias = Mapping[str, np.ndarray]
"""Arrays of equal length, of floats or of text."""


def number_rows(columns: Sequence[np.ndarray], size: int) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row, the same where all columns agree, in sorted order; and the first row of each."""
    codes, count = np.zeros(size, np.int64), 1
    for column in columns:
        levels = np.unique(column)
        if count * len(levels) > 2**62:
            codes, count = np.unique(codes, return_inverse=True)[1], size
        codes, count = codes * len(levels) + np.searchsorted(levels, column), count * len(levels)
    _, first, codes = np.unique(codes, return_index=True, return_inverse=True)
    return codes.astype(np.int32), first


def distinct_rows(
    tables: Sequence[tuple[Mapping[str, np.ndarray], int]], names: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The named columns without repeats, in order of first appearance, and where each table's rows lie in them.

    Each table comes with its length, since it may have no columns.
    """
    ends = np.cumsum([size for _, size in tables], dtype=int)
    columns = {name: np.concatenate([table[name] for table, _ in tables] or [np.zeros(0)]) for name in names}
    codes, first = number_rows(list(columns.values()), ends[-1] if tables else 0)
    position = np.argsort(np.argsort(first))[codes]
    return {name: column[np.sort(first)] for name, column in columns.items()}, np.split(position, ends[:-1])


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The index of the nearest of the sorted levels to each value."""
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
