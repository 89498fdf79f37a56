"""The cells of an xlsx workbook as text, and what the file says about them."""

import io
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from retrodict.errors import ProblemError
from retrodict.tables.arrays import cell_text
from retrodict.tables.cells import UNCOMPUTED
from retrodict.tables.files import MAX_TEXT_BYTES, import_extra, read_bytes
from retrodict.tables.layout import Row
from retrodict.tables.numbers import unambiguous
from retrodict.tables.table import check_rows

Span = tuple[range, range]  # The positions of some columns, and the numbers of some rows.


def _text(value: object) -> str:
    return unambiguous(cell_text(value)) if isinstance(value, float) else cell_text(value)


def _span(reference: str) -> Span:
    from openpyxl.utils import range_boundaries

    left, top, right, bottom = range_boundaries(reference)
    return range(left - 1, right), range(top, bottom + 1)


def _awaits_calculation(archive: zipfile.ZipFile) -> bool:
    """Whether the writer left the formulas to the next reader. openpyxl says so of every workbook, so cannot tell."""
    parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
    return any(
        element.get("fullCalcOnLoad") in ("1", "true") or element.get("calcOnSave") in ("0", "false")
        for part in parts
        for element in ElementTree.fromstring(part).iterfind("{*}calcPr")
    )


def _is_zero(value: object) -> bool:
    """In a cell formatted as a date or a duration, 0 arrives as a time."""
    return cell_text(value) in ("", "0", "False", "00:00:00", "0:00:00.000000")


class Workbook:
    """Rows of text from a workbook, with each formula replaced by its stored result."""

    def __init__(self, path: str | os.PathLike[str], label: str) -> None:
        openpyxl = import_extra("openpyxl", "excel", label)
        self.label, content = label, read_bytes(path)
        archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(part.file_size for part in archive.infolist()) > MAX_TEXT_BYTES:
            raise ProblemError(f"{label} unpacks to over 2 GB, which is the limit. Export the table as CSV.")
        self.formulas, self.results = (
            openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=stored) for stored in (False, True)
        )
        self.awaits_calculation = _awaits_calculation(archive)
        # For each sheet and column read so far, the rows with a formula, and whether its result is zero.
        self.zeros: dict[tuple[str, int], dict[int, bool]] = defaultdict(dict)

    def rows(self, sheet: str) -> Iterator[Row]:
        for book in (self.formulas, self.results):
            book[sheet].reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
        results = enumerate(self.results[sheet].iter_rows(), start=1)  # Parsed only as far as the last formula.
        arrays: list[Span] = []  # An array formula is stored in the first of its cells alone.
        for number, cells in enumerate(self.formulas[sheet].iter_rows(), start=1):
            check_rows(number, self.label)
            texts = [_text(cell.value) for cell in cells]
            formulas = {i for i, cell in enumerate(cells) if cell.data_type == "f"}
            arrays = [span for span in arrays if number in span[1]]
            arrays += [_span(cells[i].value.ref) for i in formulas if hasattr(cells[i].value, "ref")]
            if formulas := formulas.union(*(columns for columns, _ in arrays)):
                stored = next(row for n, row in results if n == number)
                texts += [UNCOMPUTED] * (max(formulas) + 1 - len(cells))
                for i in formulas.intersection(range(len(cells))):
                    texts[i] = self._result(stored[i])
                    self.zeros[sheet, i][number] = texts[i] == "0"
            yield number, texts

    def _result(self, stored: Any) -> str:
        """openpyxl stores no result for a formula, and XlsxWriter stores 0."""
        absent = stored.value is None and stored.data_type == "n"
        return UNCOMPUTED if absent or (self.awaits_calculation and _is_zero(stored.value)) else _text(stored.value)

    def merged_and_hidden(self, sheet: str) -> tuple[list[Span], set[int]]:
        """The merged cells and the hidden rows, which openpyxl gives only if it holds the whole sheet in memory."""
        merged, hidden, number = [], set(), 0
        with self.formulas[sheet]._get_source() as source:
            for _, element in ElementTree.iterparse(source):
                if element.tag.endswith("}mergeCell"):
                    merged.append(_span(element.attrib["ref"]))
                elif element.tag.endswith("}row"):
                    number = int(element.get("r", number + 1))
                    if element.get("hidden") in ("1", "true"):
                        hidden.add(number)
                    element.clear()
        return merged, hidden
