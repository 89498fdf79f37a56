"""Writing tables that spreadsheets and this package both read back unchanged."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TextIO

import numpy as np
from numpy.typing import ArrayLike

from retrodict.errors import encodable
from retrodict.tables.cells import escape
from retrodict.tables.layout import BATCH_ROWS

_PLAIN = re.compile(r"[\w.:\[\]-]*")


def _cell(value: object) -> str:
    if isinstance(value, int | float) or value is None:
        return "" if value is None or value != value else str(value)
    text = escape(encodable(str(value)))
    # `csv` quotes too little. Where commas are decimal marks, the row -1,2+f(x) would be one cell, and a formula.
    return text if _PLAIN.fullmatch(text) else '"' + text.replace('"', '""') + '"'


def _line(cells: Sequence[str]) -> str:
    """A row with nothing in it would be read as a blank line, and lost."""
    return ",".join(cells if any(cells) else ("NaN", *cells[1:])) + "\n"


def as_integers(column: np.ndarray, below: int = 2**53) -> np.ndarray:
    """If all are whole numbers, so that counts read 4, not 4.0, which programs can take as integers or as floats."""
    is_whole = column.dtype.kind == "f" and np.all(np.abs(column) < below) and np.all(column % 1 == 0)
    return column.astype(np.int64) if is_whole else column


def write_csv(destination: str | os.PathLike[str] | TextIO, columns: Mapping[str, ArrayLike]) -> None:
    """Write columns as CSV: floats in full, NaN as an empty cell, and text such that no spreadsheet runs it."""
    if isinstance(destination, str | os.PathLike):
        with open(destination, "w", encoding="utf-8", newline="") as stream:
            return write_csv(stream, columns)
    arrays = [np.asarray(column) for column in columns.values()]
    arrays = [array.astype(str) if array.dtype.kind in "MS" else array for array in arrays]
    destination.write(",".join(map(_cell, columns)) + "\n")
    for start in range(0, max(map(len, arrays), default=0), BATCH_ROWS):
        batch = [map(_cell, array[start : start + BATCH_ROWS].tolist()) for array in arrays]
        destination.writelines(map(_line, zip(*batch, strict=True)))
    return None
