"""What the text of a single cell means, and how columns of text are stored."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

LONG_INTEGER = 1e15  # From here on, a float may lose a whole number's last digits.

_MISSING = frozenset(
    {"", "n/a", "n.a.", "#n/a", "#na", "#nv", "<na>", "-nan", "+nan", "nan(ind)", "-nan(ind)", ".", "?"}
)
# Among labels these may be meant: North America or sodium, an untreated group, a negative control.
_MISSING_NUMBER = _MISSING | {"na", "nan", "nat", "null", "none", "missing", "-", "--", "---", "\u2013", "\u2014"}

RECALCULATE = "Open the file in a spreadsheet, recalculate it (in LibreOffice, Ctrl+Shift+F9) and save it"
# These stand for cells of a workbook whose value is unknown, and are refused only if they are used.
UNCOMPUTED, MERGED = "=\u2026", "\u2191\u2026"
UNKNOWN = {
    UNCOMPUTED: f"is a formula with no stored result. {RECALCULATE}",
    MERGED: "is merged with the cell above. Unmerge them, and repeat the value in each row that it holds for",
}

# Where a formula could start: first in the text, or after anything that some spreadsheet takes for a separator.
_FORMULA = r"""(?:[^\S\t]|['"])*+[=+\-@\uff1d\uff0b\uff0d\uff20]"""
_GUARDED = rf"(?:^(?={_FORMULA}|'*(?:[\s#%!]|//))|(?<=[,;|\t])(?={_FORMULA}))"
_GUARD_NEEDED, _GUARD = re.compile(_GUARDED), re.compile(_GUARDED + "'")
# A spreadsheet that expects another separator also overlooks the quotes, and would start a row at a line break.
_BREAKS, _PICTURES = "\r\n", "\u240d\u240a"
_SHOW_BREAKS, _RESTORE_BREAKS = str.maketrans(_BREAKS, _PICTURES), str.maketrans(_PICTURES, _BREAKS)
_VALUE = re.compile(
    r"[-+\u2212]?(?:[.,]?\d[\d.,'\u2019\s]*+(?:[ed][-+\u2212]?\d+)?\s?%?|inf(?:inity)?)"  # A number,
    r"|\d{1,4}[-/.:]\d\d?[-/.:,\d\st+z]*+(?:[ap]m|utc)?"  # a date or time in digits,
    r"|(?:\w+,?\s)?(?:\d\d?\.?[-\s])?(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*\.?[-\s]\d.*",  # or words.
    re.IGNORECASE,
)


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING_NUMBER


def as_label(cell: str) -> str:
    """Empty if the cell can only mean that the label is missing."""
    missing = cell.lower() in _MISSING or cell in ("nan", "NaN", "NaT")
    return "" if missing else unicodedata.normalize("NFC", unescape(cell))


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a date or a time, however it is punctuated."""
    return _VALUE.fullmatch(cell.strip()) is not None or cell in UNKNOWN


def is_words(cell: str) -> bool:
    return not is_missing(cell) and not is_value(cell)


def escape(text: str) -> str:
    """Text that a spreadsheet will not run as a formula, nor this package skip as a comment."""
    return _GUARD_NEEDED.sub("'", text.translate(_SHOW_BREAKS))


def unescape(text: str) -> str:
    return _GUARD.sub("", text).translate(_RESTORE_BREAKS)


class TextColumn:
    """Cells joined into a few long strings, which take a quarter of the memory of a string for each."""

    def __init__(self) -> None:
        self._packed: list[str] = []

    def extend(self, cells: Sequence[str]) -> None:
        if cells:
            self._packed.append("\0".join(cells))

    def batches(self) -> Iterator[list[str]]:
        return (packed.split("\0") for packed in self._packed)

    def contains(self, text: str) -> bool:
        return any(text in packed for packed in self._packed)

    def __iter__(self) -> Iterator[str]:
        return (cell.strip() for batch in self.batches() for cell in batch)
