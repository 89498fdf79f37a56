"""Columns of text to numbers, whichever way they are punctuated."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from retrodict.tables.cells import UNKNOWN, TextColumn, is_missing, is_value

_CELLS_SEARCHED, _NUM_VOTES = 50_000, 25  # For a column's decimal mark. They bound the time, on long tables.
_OTHER = {".": ",", ",": "."}
_EXPONENT = r"(?:[eEdD][-+]?\d+)?"
_PLAIN = {mark: re.compile(rf"[-+]?(?:\d++[{mark}]?\d*|[{mark}]\d+){_EXPONENT}") for mark in _OTHER}
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d?\d?(?:[{_OTHER[mark]}]\d{{3}})+(?:[{mark}]\d*)?") for mark in _OTHER}
_SPACED = re.compile(r"[-+]?[1-9]\d?\d?(?:[ \u00a0\u202f\u2009'\u2019]\d{3})+(?:[.,]\d*)?")
_EITHER = re.compile(r"[-+]?[1-9]\d?\d?[.,]\d{3}")  # 1.234 and 1,234: a decimal, or thousands.
_FORTRAN = re.compile(r"([-+]?\d\.\d{3,})([-+]\d{3})")  # An exponent of three digits displaces its E.
_USUAL_MISSING = frozenset({"", "NA", "#N/A"})
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}


@dataclass(frozen=True)
class NumberStyle:
    """What the rest of a file says about its numbers."""

    marks: frozenset[str] = frozenset()  # The decimal marks that its cells prove.
    separator: str = ","


@dataclass(frozen=True)
class Numbers:
    """A column as floats. `damaged` marks the cells that are neither numbers nor missing."""

    values: NDArray[np.float64]
    damaged: NDArray[np.bool_]
    remarks: list[str] = field(default_factory=list)
    caution: str = ""


def _bare(cell: str) -> str:
    cell = cell.strip().replace("\u2212", "-").replace("\u2013", "-").replace("\uff0e", ".")
    return re.sub(r"[^-+\d.,]", "", cell) if _SPACED.fullmatch(cell) else cell


def proven_mark(cell: str) -> str | None:
    """The decimal mark of a number that can be read only one way."""
    cell = _bare(cell)
    mark = "," if cell.rfind(",") > cell.rfind(".") else "."
    proven = mark in cell and not _EITHER.fullmatch(cell)
    return mark if proven and (_PLAIN[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell)) else None


def unambiguous(number: str) -> str:
    """A stored number, written so that its point cannot be taken to separate thousands."""
    return number + "0" if _EITHER.fullmatch(number) else number


def _first_proven_mark(cells: Iterable[str]) -> str | None:
    """The mark of the majority among the first cells that prove one, so that a slip is blamed on the right cell."""
    proven = list(islice(filter(None, map(proven_mark, islice(cells, _CELLS_SEARCHED))), _NUM_VOTES))
    return max(proven, key=proven.count, default=None)


def _proves_grouping(cell: str, mark: str) -> bool:
    # 1.234.567 proves nothing: it is what a spreadsheet with decimal commas makes of 1.234567.
    return bool(_GROUPED[mark].fullmatch(cell)) and _OTHER[mark] in cell and (mark in cell or cell.count(",") > 1)


def _punctuation(column: TextColumn, style: NumberStyle) -> tuple[str | None, bool]:
    """The column's decimal mark, None if 1.234 or 1,234 cannot be settled, and whether it groups thousands."""
    commas, points = column.contains(","), column.contains(".")
    if not commas and not (points and (style.separator == ";" or "," in style.marks)):
        return ".", False
    mark = _first_proven_mark(column)
    if mark:
        return mark, column.contains(_OTHER[mark]) and any(_proves_grouping(_bare(cell), mark) for cell in column)
    if commas and not points and (style.marks == {"."} or any(_proves_grouping(_bare(cell), ".") for cell in column)):
        return ".", True
    mark = "," if commas else "."
    if commas and points:
        return None, False
    if style.marks == {mark}:
        return mark, False
    # 987 beside 1.234 suggests thousands.
    by_custom = style.separator == ";" and not style.marks and not any(re.fullmatch(r"-?\d\d\d?", c) for c in column)
    return (mark if by_custom else None), False


def _may_be_thousands(column: TextColumn, style: NumberStyle) -> bool:
    """Spreadsheets of every locale write tabs, so there 1.234 beside 987 may be either."""
    if style.separator != "\t" or style.marks or not column.contains(".") or _first_proven_mark(column):
        return False
    return any(re.fullmatch(r"-?\d\d\d", cell) for cell in column)


def _number(cell: str, mark: str | None, grouped: bool) -> float | None:
    """NaN for a missing cell, and None for a damaged one."""
    if is_missing(cell):
        return np.nan
    cell = _bare(cell)
    if mark is None:
        return float(cell) if re.fullmatch(r"[-+]?\d+([eE][-+]?\d+)?", cell) else None
    if _PLAIN[mark].fullmatch(cell) or (grouped and _GROUPED[mark].fullmatch(cell)):
        return float(cell.replace(_OTHER[mark], "").replace(",", ".").lower().replace("d", "e"))
    if fortran := _FORTRAN.fullmatch(cell):
        return float("e".join(fortran.groups()))
    return _WORDS.get(cell.lower())


def _plain_floats(cells: list[str], mark: str) -> list[float] | None:
    """The quick way, if every cell is a plain number or empty."""
    joined = "\0".join(cells)
    if "_" in joined or _OTHER[mark] in joined:  # Python's float would take 1_000, which is a label.
        return None
    cells = joined.replace(",", ".").split("\0") if mark == "," else cells
    try:
        return [float(cell) if cell not in _USUAL_MISSING else np.nan for cell in cells]
    except ValueError:
        return None


def _batch(cells: list[str], mark: str | None, grouped: bool) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    distinct, damaged = list(set(cells)), np.zeros(len(cells), dtype=bool)
    # A table of runs repeats its parameters and conditions, and each value need be parsed only once.
    to_parse = distinct if 2 * len(distinct) < len(cells) else cells
    parsed: Sequence[float | None] | None = _plain_floats(to_parse, mark) if mark else None
    if parsed is None:
        to_parse, parsed = distinct, [_number(cell, mark, grouped) for cell in distinct]
        unread = {cell for cell, number in zip(distinct, parsed, strict=True) if number is None}
        damaged[:] = [cell in unread for cell in cells]
    if to_parse is distinct:
        parsed = list(map(dict(zip(distinct, parsed, strict=True)).get, cells))
    return np.array(parsed, dtype=float), damaged  # NumPy stores None as NaN.


def to_numbers(column: TextColumn, style: NumberStyle) -> Numbers:
    mark, grouped = _punctuation(column, style)
    batches = [_batch(cells, mark, grouped) for cells in column.batches()] or [_batch([], mark, grouped)]
    values, damaged = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    remarks = ["has decimal commas"] if mark == "," and "," not in style.marks else []
    if mark and grouped:
        remarks.append(f"has {_OTHER[mark]!r} between thousands")
    caution = "has points that are read as decimal marks, but could separate thousands"
    return Numbers(values, damaged, remarks, caution if _may_be_thousands(column, style) else "")


def fault(cell: str) -> str:
    """Why a cell is not a number, and the remedy."""
    if cell in UNKNOWN:
        return UNKNOWN[cell]
    bare = _bare(cell)
    if _EITHER.fullmatch(bare):
        return (
            f"could mean {bare.replace(',', '.')} or {re.sub('[.,]', '', bare)}. "
            "Remove the thousands separators; or, if it is a decimal, add a 0 at the end of this cell"
        )
    if proven_mark(cell):
        return "has another decimal mark than the rest of its column. Use one mark throughout"
    if re.fullmatch(r"[-+]?\d+(\.\d{3}){2,}", bare):
        return "is a damaged number: a spreadsheet may have lost its decimal mark. Export the original data again"
    if bare.endswith("%"):
        return "is a percentage. Remove the % signs, and divide by 100 in the model if it needs a fraction"
    if bare.startswith(("<", ">")):
        return "is a limit. Write the limit itself, and give the noise `censored_below` or `censored_above`"
    if bare.startswith("="):
        return "is a formula with no stored result. Open the file in a spreadsheet and save it again"
    if is_value(cell) and re.search(r"\d[-/:]\w|\.\d+\.\d{4}", bare):
        return (
            "is a date or time, not a number. Correct it, or convert the column with "
            'columns = { t = { from = "COLUMN", since = 2024-03-01, unit = "day" } }'
        )
    return "is not a number. Correct it, or empty the cell if the reading is missing"
