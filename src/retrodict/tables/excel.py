"""Tables in xlsx workbooks."""

import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.tables.alignment import check_alignment
from retrodict.tables.cells import MERGED, RECALCULATE, UNCOMPUTED, is_value, is_words
from retrodict.tables.files import reading_as
from retrodict.tables.headers import ColumnQuery
from retrodict.tables.layout import HEADER_ROWS, SAMPLE_ROWS, Body, Row, header_score, is_data
from retrodict.tables.table import Table
from retrodict.tables.workbook import Span, Workbook


def _find_header(query: ColumnQuery, head: list[Row]) -> tuple[tuple[int, ...], int]:
    """The score and the index of the first row that holds the wanted names and heads values, or else the closest."""
    best: tuple[tuple[int, ...], int] = ((0, 0, -1), 0)
    for index, (_, cells) in enumerate(head):
        if best[0][0] == len(query.wanted) and best[0][1] and is_data(cells):
            break
        if any(map(is_words, cells)) or query.count(cells):
            below = ((row + [""] * len(cells))[: len(cells)] for _, row in head[index + 1 : index + 61])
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
    for i in body.wanted:
        zeros = [zero for number, zero in book.zeros[sheet, i].items() if number > body.header_row]
        # LibreOffice keeps XlsxWriter's zeros when it saves a workbook, and drops the request to calculate.
        if (zeros and book.awaits_calculation) or (len(zeros) > 1 and all(zeros)):
            yield f"The stored results of the formulas in column {body.headers[i]!r} may be stale. {RECALCULATE}."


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
        found = {name: _find_header(query, head) for name, head in heads.items()}
        name = max(found, key=lambda name: found[name][0])
        # A sheet that only mentions the names, with no values under them, is no rival.
        best = (len(query.wanted), min(found[name][0][1], 1))
        matching = [name for name, (score, _) in found.items() if score >= best]
        if len(matching) > 1:
            raise ProblemError(
                f"In {query.label}, sheets {listing(map(repr, matching))} each hold the columns that are needed. "
                f'Choose one, as in sheet = "{matching[0]}".'
            )
        header, *below = heads[name][found[name][1] :]
        if UNCOMPUTED in header[1] and found[name][0][0] < len(query.wanted):
            raise ProblemError(
                f"{query.label}, row {header[0]}: a name is a formula with no stored result. {RECALCULATE}."
            )
        body = Body(query, header, below[:SAMPLE_ROWS], anchored=True)
        merged, hidden = book.merged_and_hidden(name)
        for columns, numbers in merged:
            if body.header_row in numbers and len(columns) > 1 and columns[0] in body.wanted:
                title = body.headers[columns[0]]
                body.refuse(
                    body.header_row, f"{title!r} is merged over {len(columns)} columns. Give each its own name."
                )
        for row in _unmerged(chain(below, rows[name]), merged, body.wanted):
            body.add(*row)
        table = body.table([f"The sheet is {name!r}."])
        check_alignment(body, table)
        for caution in _formula_cautions(book, name, body):
            table.note(caution, True)
        if unseen := sorted(hidden.intersection(table.rows.tolist())):
            table.note(f"Hidden rows are read too: {listing(map(str, unseen), 6)}. `where` can leave them out.", True)
        return table
