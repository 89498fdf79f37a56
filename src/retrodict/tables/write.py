"""Writing tables that spreadsheets and this package both read back unchanged."""

import csv
import os
from collections.abc import Mapping
from typing import TextIO

import numpy as np
from numpy.typing import ArrayLike

from retrodict.tables.cells import escape
from retrodict.tables.layout import BATCH_ROWS


def _cell(value: object) -> object:
    if isinstance(value, str):
        return escape(value)
    return "" if value is None or value != value else value


def write_csv(destination: str | os.PathLike[str] | TextIO, columns: Mapping[str, ArrayLike]) -> None:
    """Write columns as CSV: floats in full, NaN as an empty cell, and text such that no spreadsheet runs it."""
    if isinstance(destination, str | os.PathLike):
        with open(destination, "w", encoding="utf-8", newline="") as stream:
            return write_csv(stream, columns)
    arrays = [np.asarray(column) for column in columns.values()]
    arrays = [array.astype(str) if array.dtype.kind in "MS" else array for array in arrays]
    writer = csv.writer(destination, lineterminator="\n")
    writer.writerow(map(escape, columns))
    for start in range(0, max(map(len, arrays), default=0), BATCH_ROWS):
        batch = [map(_cell, array[start : start + BATCH_ROWS].tolist()) for array in arrays]
        # A row with nothing in it would be read as a blank line, and lost.
        writer.writerows(row if row.count("") < len(row) else ("NaN", *row[1:]) for row in zip(*batch, strict=True))
    return None
