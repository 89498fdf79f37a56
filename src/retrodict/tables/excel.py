"""Tables in xlsx workbooks."""

import io
import os
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.tables.arrays import cell_text
from retrodict.tables.cells import is_words
from retrodict.tables.files import MAX_TEXT_BYTES, import_extra, read_bytes, reading_as
from retrodict.tables.headers import Request
from retrodict.tables.layout import HEADER_ROWS, SAMPLE_ROWS, Body, Row, header_score, is_data
from retrodict.tables.numbers import unambiguous
from retrodict.tables.table import Table, check_rows


def _text(value: object) -> str:
    return unambiguous(cell_text(value)) if isinstance(value, float) else cell_text(value)


class _Workbook:
    """Rows of text from a workbook, with each formula replaced by its stored result."""

    def __init__(self, path: str | os.PathLike[str], label: str) -> None:
        openpyxl = import_extra("openpyxl", "excel", label)
        self.label, content = label, read_bytes(path)
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_TEXT_BYTES:
            raise ProblemError(f"{label} unpacks to over 2 GB, which is the limit. Export the table as CSV.")
        self.formulas, self.results = (
            openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=stored) for stored in (False, True)
        )

    def rows(self, sheet: str) -> Iterator[Row]:
        for book in (self.formulas, self.results):
            book[sheet].reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
        results = enumerate(self.results[sheet].iter_rows(), start=1)  # Parsed only as far as the last formula.
        for number, cells in enumerate(self.formulas[sheet].iter_rows(), start=1):
            check_rows(number, self.label)
            if any(cell.data_type == "f" for cell in cells):
                stored = next(row for n, row in results if n == number)
                yield number, [self._result(*pair) for pair in zip(cells, stored, strict=True)]
            else:
                yield number, [_text(cell.value) for cell in cells]

    @staticmethod
    def _result(formula: Any, stored: Any) -> str:
        never_computed = formula.data_type == "f" and stored.value is None and stored.data_type == "n"
        return _text(formula.value if never_computed else stored.value)


def _find_header(request: Request, head: list[Row]) -> tuple[tuple[int, ...], int]:
    """The score and the index of the first row that holds the wanted names and heads values, or else the closest."""
    best: tuple[tuple[int, ...], int] = ((0, 0, -1), 0)
    for index, (_, cells) in enumerate(head):
        if best[0][0] == len(request.wanted) and best[0][1] and is_data(cells):
            break
        if any(map(is_words, cells)) or request.count(cells):
            below = ((row + [""] * len(cells))[: len(cells)] for _, row in head[index + 1 : index + 61])
            score = header_score(request, cells, below)
            best = (score, index) if score > best[0] else best
    return best


def _sheet_named(sheet: str | int, names: list[str], label: str) -> str:
    close = [name for name in names if name.strip().casefold() == str(sheet).strip().casefold()]
    if isinstance(sheet, int) and 1 <= sheet <= len(names):
        return names[sheet - 1]
    if close:
        return str(sheet) if sheet in close else close[0]
    raise ProblemError(
        f"{label} has no sheet {sheet!r}.{did_you_mean(str(sheet), names)} Its sheets are {listing(map(repr, names))}. "
        "Give one of those names, or its position counting from 1."
    )


def from_excel(request: Request, path: str | os.PathLike[str], sheet: str | int | None) -> Table:
    with reading_as("an xlsx workbook", request.label), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of styles and extensions that it drops.
        book = _Workbook(path, request.label)
        sheets = book.formulas.worksheets
        if sheet is None:
            names = [each.title for each in sheets if each.sheet_state == "visible"]
        else:
            names = [_sheet_named(sheet, [each.title for each in sheets], request.label)]
        rows = {name: book.rows(name) for name in names}
        heads = {name: list(islice(rows[name], HEADER_ROWS + SAMPLE_ROWS)) or [(1, [])] for name in names}
        found = {name: _find_header(request, head) for name, head in heads.items()}
        name = max(found, key=lambda name: found[name][0])
        # A sheet that only mentions the names, with no values under them, is no rival.
        best = (len(request.wanted), min(found[name][0][1], 1))
        matching = [name for name, (score, _) in found.items() if score >= best]
        if len(matching) > 1:
            raise ProblemError(
                f"In {request.label}, sheets {listing(map(repr, matching))} each hold the columns that are needed. "
                f'Choose one, as in sheet = "{matching[0]}".'
            )
        header, *below = heads[name][found[name][1] :]
        body = Body(request, header, below[:SAMPLE_ROWS], anchored=True)
        for row in chain(below, rows[name]):
            body.add(*row)
        return body.table([f"The sheet is {name!r}."])
