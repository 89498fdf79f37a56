"""Tables in text files: finding the separator and the header, and reading the rows."""

import csv
import re
from itertools import islice, repeat
from typing import NamedTuple

from retrodict.errors import ProblemError
from retrodict.tables.alignment import check_alignment, has_row_names
from retrodict.tables.headers import ColumnQuery, MissingColumn, spelling
from retrodict.tables.layout import (
    BATCH_ROWS,
    HEADER_ROWS,
    SAMPLE_ROWS,
    Body,
    header_score,
    headers_of,
    is_data,
)
from retrodict.tables.splitting import SEPARATORS, Splitter, split_lines
from retrodict.tables.table import Table, check_rows

_TAIL = 5  # The last rows of a batch may end the file, and be totals, so they get a closer look.


class Candidate(NamedTuple):
    """A line read as the header. The fields are in the order in which they count."""

    num_held: int
    heads_values: bool
    delimited: bool
    num_values: int
    num_names: int
    line: int
    separator: str


def _candidate(query: ColumnQuery, lines: list[str], index: int) -> Candidate:
    """A line with the separator that best makes it the header."""
    options = []
    for separator in SEPARATORS:
        if separator in lines[index] or separator in "\t " or '"' in lines[index]:
            splitter = Splitter(separator, query.label)
            cells, num_lines = splitter.header(lines, index)
            # Each line alone, so that a stray quote is reported when the rows are read, not here.
            below = (splitter.cells(line) for line in lines[index + num_lines : index + num_lines + 60])
            num_held, num_values, num_names = header_score(query, cells, below)
            delimited = len(cells) > 1 and not splitter.spaced
            options.append(Candidate(num_held, num_values > 0, delimited, num_values, num_names, index, separator))
    return max(options, key=lambda option: option[:5])


def _first_holding(query: ColumnQuery, lines: list[str]) -> Candidate | None:
    """The first line that holds the wanted names. A title may hold them too, so a later, better fit displaces it."""
    words = [word for name in query.wanted for word in re.findall(r"\w+", spelling(name).casefold())]
    found, num_data = None, 0
    for index, line in enumerate(lines):
        if found and found.heads_values and is_data(Splitter(found.separator, query.label).cells(line)):
            num_data += 1
            if found.delimited or num_data > 3:  # A title has numbers below it only by chance, and so few.
                break
        text = spelling(" ".join(lines[index : index + 20]) if line.count('"') % 2 else line).casefold()
        if all(word in text for word in words):
            new = _candidate(query, lines, index)
            better = not found or (new.heads_values and (new[:4] > found[:4] if num_data else new[:4] >= found[:4]))
            if better and new.num_held == len(query.wanted):
                found, num_data = new, 0
    return found


def _find_header(query: ColumnQuery, lines: list[str]) -> Candidate:
    """The header, or else the line that comes closest, for the message."""
    found = _first_holding(query, lines) if query.wanted else None
    if found and (found.heads_values or " " not in found.separator):
        return found
    worded = [index for index, line in enumerate(lines[:500]) if re.search(r"[^\W\deE]", line)] or [0]
    candidates = [_candidate(query, lines, index) for index in worded[:150]]
    closest = max(candidates, key=lambda c: (c.heads_values, c.num_held, c.num_values, c.delimited, c.num_names))
    return found if found and not (closest.heads_values and closest.delimited) else closest


def _regular_columns(batch: list[str], separator: str, body: Body) -> list[list[str]] | None:
    """A batch of lines as columns, if each is plainly a row of data. This is what makes large files quick."""
    if body.ended_at or not body.filled:
        return None
    if " " in separator:
        batch, separator = list(map(" ".join, map(str.split, batch))), " "
    joined = separator.join(batch)
    if '"' in joined:
        try:
            batch = list(map("\0".join, csv.reader(batch, delimiter=separator, skipinitialspace=True, strict=True)))
        except csv.Error:
            return None
        joined, separator = "\0".join(batch), "\0"
    if len(batch) != BATCH_ROWS or set(map(str.count, batch, repeat(separator))) != {body.width - 1}:
        return None
    cells = joined.split(separator)
    columns = [cells[i :: body.width] for i in range(body.width)]
    # Units, totals, repeated headers and blank rows all lack a number in the first column of numbers.
    leading = columns[body.filled[0]]
    if not all(map(str.strip, leading)) or "".join(leading).encode().translate(None, b"0123456789-+.,:/ eET"):
        return None
    starts = "".join(columns[0])
    if body.headers[body.filled[0]] in leading or any(mark in starts for mark in ("#", "%", "!", "//")):
        return None
    return columns


def from_text(query: ColumnQuery, text: str) -> Table:
    check_rows(text.count("\n") - HEADER_ROWS, query.label)
    lines = split_lines(text)
    head = list(islice(lines, HEADER_ROWS + SAMPLE_ROWS))
    if not any(map(str.strip, head)):
        if query.wanted:
            raise MissingColumn(query.wanted[0], [], query.label)
        raise ProblemError(f"{query.label} is empty. It needs a row of names, and rows of data below it.")
    *_, index, separator = _find_header(query, head)
    splitter = Splitter(separator, query.label)
    cells, num_lines = splitter.header(head, index)
    start = index + num_lines
    sample = list(islice(splitter.rows(head[start:], start + 1), SAMPLE_ROWS))
    if has_row_names(cells, sample, head, head[index]):
        cells = ["", *cells]
    body = Body(query, (index + 1, cells), sample, anchored=False)
    if splitter.spaced and any(re.fullmatch(r"[-/|,;]+", name) for name in headers_of(cells)):
        body.refuse(index + 1, "the names do not line up with the columns. Write one name above each column.")

    for row in splitter.rows(head[start:], start + 1, lines):
        body.add(*row)
    number = splitter.next_number
    while batch := list(islice(lines, BATCH_ROWS)):
        if columns := _regular_columns(batch, separator, body):
            body.add_regular(number, [column[:-_TAIL] for column in columns])
            batch, number = batch[-_TAIL:], number + BATCH_ROWS - _TAIL
        for row in splitter.rows(batch, number, lines):
            body.add(*row)
        number = splitter.next_number
    notes = [f"Columns are separated by {SEPARATORS[separator]}."] if len(cells) > 1 else []
    table = body.table(notes, separator)
    check_alignment(body, table, spaced=splitter.spaced)
    return table
