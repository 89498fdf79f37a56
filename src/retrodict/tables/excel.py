"""Tables in xlsx workbooks: their cells as text, and what the file says about them."""

import io
import os
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any
from xml.etree import ElementTree

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.extras import require
from retrodict.tables.alignment import check_alignment
from retrodict.tables.arrays import cell_text
from retrodict.tables.cells import MERGED, RECALCULATE, UNCOMPUTED, is_value, is_words
from retrodict.tables.files import MAX_TEXT_BYTES, read_bytes, reading_as
from retrodict.tables.headers import ColumnQuery
from retrodict.tables.layout import (
    HEADER_ROWS,
    LOOKAHEAD_ROWS,
    SAMPLE_ROWS,
    Body,
    Row,
    header_score,
    headers_of,
    is_data,
)
from retrodict.tables.numbers import unambiguous
from retrodict.tables.sections import Section, named_section, unnamed_section
from retrodict.tables.table import Table, check_rows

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
        require(f"Reading {label}", "openpyxl")
        import openpyxl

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


def _find_header(query: ColumnQuery, head: list[Row]) -> tuple[tuple[int, ...], int]:
    """The score and the index of the first row that holds the wanted names and heads values, or else the closest."""
    best: tuple[tuple[int, ...], int] = ((0, 0, -1), 0)
    for index, (_, cells) in enumerate(head):
        if best[0][0] == len(query.names) and best[0][1] and is_data(cells):
            break
        if any(map(is_words, cells)) or query.count(cells):
            below = ((row + [""] * len(cells))[: len(cells)] for _, row in head[index + 1 : index + 1 + LOOKAHEAD_ROWS])
            score = header_score(query, cells, below)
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


def _unmerged(rows: Iterable[Row], merged: list[Span], wanted: Collection[int]) -> Iterator[Row]:
    """A merged label holds for each of its rows. A merged number may be a shared condition or a single reading."""
    ends = {(numbers[0], columns[0]): numbers[-1] for columns, numbers in merged}
    fills = dict.fromkeys(wanted, (0, ""))
    for number, cells in rows:
        for i, (end, fill) in fills.items():
            if number <= end or (number, i) in ends:
                cells = cells + [""] * (i + 1 - len(cells))
                if number <= end:
                    cells[i] = fill
                else:
                    fills[i] = ends[number, i], MERGED if is_value(cells[i]) else cells[i]
        yield number, cells


def _formula_cautions(book: Workbook, sheet: str, body: Body) -> Iterator[str]:
    for i in range(body.num_named) if body.query.shape else body.wanted:
        zeros = [zero for number, zero in book.zeros[sheet, i].items() if number > body.header_row]
        # LibreOffice keeps XlsxWriter's zeros when it saves a workbook, and drops the request to calculate.
        if (zeros and book.awaits_calculation) or (len(zeros) > 1 and all(zeros)):
            yield f"The stored results of the formulas in column {body.headers[i]!r} may be stale. {RECALCULATE}."


def _choose(query: ColumnQuery, heads: dict[str, list[Row]]) -> tuple[str, int]:
    """The sheet, and the index of its header."""
    if query.is_by_position:
        matching = [name for name, head in heads.items() if sum(is_data(cells) for _, cells in head) > 1]
        name, index = (matching or list(heads))[0], 0
    else:
        found = {name: _find_header(query, head) for name, head in heads.items()}
        name = max(found, key=lambda name: found[name][0])
        # A sheet that only mentions the names, with no values under them, is no rival.
        best = (len(query.names), min(found[name][0][1], 1))
        matching, index = [name for name, (score, _) in found.items() if score >= best], found[name][1]
    if len(matching) > 1:
        raise ProblemError(
            f"In {query.label}, sheets {listing(map(repr, matching))} each hold the columns that are needed. "
            f'Choose one, as in sheet = "{matching[0]}".'
        )
    return name, index


def from_excel(query: ColumnQuery, path: str | os.PathLike[str], sheet: str | int | None) -> Table:
    with reading_as("an xlsx workbook", query.label), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of styles and extensions that it drops.
        book = Workbook(path, query.label)
        sheets = book.formulas.worksheets
        if sheet is None:
            names = [each.title for each in sheets if each.sheet_state == "visible"]
        else:
            names = [_sheet_named(sheet, [each.title for each in sheets], query.label)]
        rows = {name: book.rows(name) for name in names}
        heads = {name: list(islice(rows[name], HEADER_ROWS + SAMPLE_ROWS)) or [(1, [])] for name in names}
        name, index = _choose(query, heads)
        head = heads[name] + (list(rows[name]) if query.table else [])
        header, section, grid = head[index], Section(index + 1, len(head)), [cells for _, cells in head]
        if query.is_by_position:
            header, section = unnamed_section(query, grid, anchored=True)
        elif not query.is_held(headers_of(header[1])):
            if UNCOMPUTED in header[1]:
                raise ProblemError(
                    f"{query.label}, row {header[0]}: a name is a formula with no stored result. {RECALCULATE}."
                )
        elif query.table and query.names:
            section = named_section(query, grid, index)
            header, section = head[section.start], section._replace(start=section.start + 1)
        below = head[section.start : section.stop]
        body = Body(query, header, below[:SAMPLE_ROWS], anchored=True)
        merged, hidden = book.merged_and_hidden(name)
        for columns, numbers in merged:
            if body.header_row in numbers and len(columns) > 1 and columns[0] in body.wanted and query.names:
                title = body.headers[columns[0]]
                body.refuse(
                    body.header_row, f"{title!r} is merged over {len(columns)} columns. Give each its own name."
                )
        for row in _unmerged(chain(below, rows[name]), merged, body.wanted):
            body.add(*row)
        table = body.table([f"The sheet is {name!r}.", *section.notes], cautions=section.cautions)
        table.is_sheet = True
        check_alignment(body, table)
        for caution in _formula_cautions(book, name, body):
            table.note(caution, True)
        if unseen := sorted(hidden.intersection(table.rows.tolist())):
            table.note(f"Hidden rows are read too: {listing(map(str, unseen), 6)}. `where` can leave them out.", True)
        return table
