"""Tables in text files: splitting lines into cells, finding the separator and the header, and reading the rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import NamedTuple

from retrodict.errors import ProblemError
from retrodict.tables.alignment import check_alignment, has_row_names
from retrodict.tables.cells import is_missing, is_value
from retrodict.tables.headers import BY_POSITION, COMMENT_MARK, ColumnQuery, MissingColumn
from retrodict.tables.layout import (
    BATCH_ROWS,
    HEADER_ROWS,
    LOOKAHEAD_ROWS,
    MAX_DATA_UNDER_TITLE,
    SAMPLE_ROWS,
    Body,
    Row,
    header_score,
    headers_of,
    is_data,
)
from retrodict.tables.sections import Section, named_section, unnamed_section
from retrodict.tables.table import Table, check_rows

SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", "  ": "spaces", " ": "spaces"}
_SPACED_CELL = {
    "  ": re.compile(r'"[^"]*"(?!\S)|[^ \t]+(?: [^ \t]+)*'),
    # A unit in brackets stays with its name, and a clock time with its date.
    " ": re.compile(r'"[^"]*"(?!\S)|\d+[-/.]\d+[-/.]\d+ \d\d?:[^ \t]+|[^ \t]+(?: [(\[][^()\[\]]*[)\]])?'),
}
# Several numbers in one cell, as in "5 2", "10:00 1" and "1.5,2".
_RUN_TOGETHER = re.compile(r"^[^:]*\d\s+[-+.\d][^:]*$|:\S+\s+[-+]?\d[^:]*$|,.*[,.]|\..*,|,$")
_TAIL = 5  # The last rows of a batch may end the file, and be totals, so they get a closer look.
_MAX_HEADER_LINES = 20  # Quoted names may hold line breaks.
_VOTING_LINES, _VOTING_CHARACTERS = 400, 400  # For the separator, where there are no names to go by.


def split_lines(text: str) -> Iterator[str]:
    """The lines of a text, without holding them all at once."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + 2**20) + 1 or len(text)
        chunk = text[start:end].replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        yield from chunk.removesuffix("\n").split("\n")
        start = end


class Splitter:
    """Splits the lines of one file into cells."""

    def __init__(self, separator: str, label: str) -> None:
        self.separator, self.label = separator, label
        self.spaced = separator in _SPACED_CELL
        self.spans: list[tuple[int, int]] = []  # Where the names stand in a header aligned with spaces.
        self.full_line = ""  # The last such row that had every cell.
        self.next_number = 1

    def header(self, lines: list[str], index: int) -> tuple[list[str], int]:
        """The cells of a row read as a header, and the number of lines that they take."""
        line = lines[index]
        mark = COMMENT_MARK.match(line)
        if mark and (self.spaced or line[mark.end() :].startswith('"')):
            line = " " * mark.end() + line[mark.end() :]
        if self.spaced:
            line = line.replace(",", " ") if mark else line  # As in numpy.savetxt(..., header="t, y").
            self.spans = [match.span() for match in _SPACED_CELL[self.separator].finditer(line)]
            return [line[start:end].strip('"') for start, end in self.spans], 1
        return self._quoted(line, iter(lines[index + 1 : index + _MAX_HEADER_LINES]))

    def cells(self, line: str) -> list[str]:
        """The cells of one line."""
        if self.spaced:
            return self._aligned(line)
        return self._quoted(line, iter(()))[0] if '"' in line else line.split(self.separator)

    def rows(self, lines: Iterable[str], first_number: int, rest: Iterable[str] = ()) -> Iterator[Row]:
        """Numbered rows. A quoted cell may run on into `rest`."""
        lines, self.next_number = iter(lines), first_number
        for line in lines:
            if self.spaced or '"' not in line or COMMENT_MARK.match(line):
                cells, num_lines = self.cells(line), 1
            else:
                cells, num_lines = self._quoted(line, chain(lines, rest))
            if num_lines > 1 and self._swallows_rows(cells):
                raise ProblemError(
                    f'{self.label}, row {self.next_number}: a quote (") opens a cell that runs over the rows below. '
                    "Close the quote, or remove it."
                )
            yield self.next_number, cells
            self.next_number += num_lines

    def _quoted(self, line: str, following: Iterator[str]) -> tuple[list[str], int]:
        source = (each + "\n" for each in chain([line], following))
        reader = csv.reader(source, delimiter=self.separator, skipinitialspace=True)
        try:
            return next(reader) or [""], reader.line_num
        except csv.Error:
            raise ProblemError(f'{self.label} has a cell too long to read. Look for an unclosed quote (").') from None

    def _swallows_rows(self, cells: list[str]) -> bool:
        continued = (line.split(self.separator) for cell in cells for line in cell.split("\n")[1:])
        return any(len(parts) >= len(cells) and is_data([part.strip('"') for part in parts]) for parts in continued)

    def _aligned(self, line: str) -> list[str]:
        """Cells between spaces. Where some are left blank, the rest are placed by the cells that they stand under."""
        if '"' not in line and len(cells := line.split()) == len(self.spans):
            self.full_line = self.full_line if COMMENT_MARK.match(line) else line
            return cells
        line = re.sub(r"(?<=\S) +# .*", "", line)
        wide, narrow = (list(pattern.finditer(line)) for pattern in _SPACED_CELL.values())
        matches = wide if len(wide) == len(self.spans) != len(narrow) and re.search("  |\t", line) else narrow
        cells = [match[0].strip('"') for match in matches]
        if len(cells) < len(self.spans) and "  " in line and not COMMENT_MARK.match(line):
            spans = [match.span() for match in re.finditer(r"\S+", self.full_line)] or self.spans
            under = [[i for i, (a, b) in enumerate(spans) if a < m.end() and m.start() < b] for m in matches]
            placed = {names[0]: cell for names, cell in zip(under, cells, strict=True) if len(names) == 1}
            if len(placed) == len(cells):
                return [placed.get(i, "") for i in range(len(self.spans))]
        return cells or [""]


def _header(splitter: Splitter, lines: list[str], index: int) -> tuple[list[str], int]:
    """As `Splitter.header`, but for names that fit the rows below only once they are split in another way."""
    cells, num_lines = splitter.header(lines, index)
    is_labelled = len(cells) > 2 and [cell.endswith(":") for cell in cells] == [True] + [False] * (len(cells) - 1)
    is_whole = len(cells) == 1 and not splitter.spaced and num_lines == 1
    if not is_whole and not (is_labelled and splitter.separator in "\t  "):
        return cells, num_lines
    below = list(filter(is_data, map(Splitter(splitter.separator, splitter.label).cells, lines[index + 1 : index + 9])))
    widths = set(map(len, below))
    if is_labelled and widths == {len(cells) - 1}:  # As in "Data:  y  x".
        line = lines[index].replace(cells[0], " " * len(cells[0]), 1)
        return splitter.header([line], 0) if splitter.spaced else (cells[1:], 1)
    # Names between spaces, over rows with another separator. Not if that could be a decimal comma.
    may_be_spaced = any(re.search(r"\S\s+\S", cell) for row in below for cell in row)
    may_be_one = splitter.separator == "," and all(re.fullmatch(r"\s*-?\d+,\d+\s*", ",".join(row)) for row in below)
    if is_whole and widths != {1} and not may_be_spaced and not may_be_one:
        for spaces in _SPACED_CELL:
            if widths == {len(names := Splitter(spaces, "").header(cells, 0)[0])}:
                return names, 1
    return cells, num_lines


def _separator_of(line: str) -> str:
    """Commas and spaces also occur within numbers and labels, so each is judged by the cells that it leaves."""
    if plain := next((separator for separator in "\t;|" if separator in re.sub('"[^"]*"', "", line.strip())), None):
        return plain
    by_commas, by_spaces = Splitter(",", "").cells(line), Splitter(" ", "").cells(line)

    def share(cells: list[str]) -> float:
        return sum(is_missing(c) or (is_value(c) and not _RUN_TOGETHER.search(c)) for c in cells) / len(cells)

    return "," if "," in line and share(by_commas) >= share(by_spaces) else " "


def _usual_separator(query: ColumnQuery, lines: list[str]) -> str:
    """Each line votes with its numbers."""
    numbered = [line for line in lines if re.search(r"\d", line) and not COMMENT_MARK.match(line)]
    votes = Counter[str]()
    voters = [line[:_VOTING_CHARACTERS] for line in numbered[:: len(numbered) // _VOTING_LINES + 1]]
    for line in voters:
        separator = _separator_of(line)
        cells = Splitter(separator, query.label).cells(line)
        votes[separator] += sum(map(is_value, cells)) ** 2 * (len(cells) > 1)
    separator = max(votes, key=votes.__getitem__) if any(votes.values()) else " "
    # A last comma may be a decimal mark, if the columns that are wanted are there without it.
    label = r"(\S*[^\s\d,]\S*\s+)" if query.places != [1] else ""
    rows = [line.strip() for line in voters if "," in line and is_data(line.split(","))]
    if (
        separator == ","
        and rows
        and all(re.fullmatch(rf"{label}-?\d+,\d+", row) and row.count(",") == 1 for row in rows)
    ):
        raise ProblemError(
            f"In {query.label}, {rows[0]!r} could end in one number or two. Give each column a name, and use it."
        )
    return separator


class HeaderCandidate(NamedTuple):
    """A line read as the header. The fields are in the order in which they count."""

    num_held: int
    heads_values: bool
    delimited: bool
    num_values: int
    num_names: int
    line: int
    separator: str


def _candidate(query: ColumnQuery, lines: list[str], index: int) -> HeaderCandidate:
    """A line with the separator that best makes it the header."""
    options = []
    for separator in SEPARATORS:
        if any(separator in line for line in lines[index : index + 3]) or separator in "\t " or '"' in lines[index]:
            splitter = Splitter(separator, query.label)
            cells, num_lines = _header(splitter, lines, index)
            # Each line alone, so that a stray quote is reported when the rows are read, not here.
            below = map(splitter.cells, lines[index + num_lines : index + num_lines + LOOKAHEAD_ROWS])
            num_held, num_values, num_names = header_score(query, cells, below)
            delimited = len(cells) > 1 and not splitter.spaced
            options.append(
                HeaderCandidate(num_held, num_values > 0, delimited, num_values, num_names, index, separator)
            )
    return max(options, key=lambda option: option[:5])


def _first_holding(query: ColumnQuery, lines: list[str]) -> HeaderCandidate | None:
    """The first line that holds the wanted names. A title may hold them too, so a later, better fit displaces it."""
    found, num_data = None, 0
    for index, line in enumerate(lines):
        if found and found.heads_values and is_data(Splitter(found.separator, query.label).cells(line)):
            num_data += 1
            if found.delimited or num_data > MAX_DATA_UNDER_TITLE:
                break
        if query.is_mentioned(" ".join(lines[index : index + _MAX_HEADER_LINES]) if line.count('"') % 2 else line):
            new = _candidate(query, lines, index)
            better = not found or (new.heads_values and (new[:4] > found[:4] if num_data else new[:4] >= found[:4]))
            if better and new.num_held == len(query.names):
                found, num_data = new, 0
    return found


def _find_header(query: ColumnQuery, lines: list[str]) -> HeaderCandidate:
    """The header, or else the line that comes closest, for the message."""
    found = _first_holding(query, lines) if query.names else None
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


def _by_name(query: ColumnQuery, lines: list[str]) -> tuple[Splitter, Row, Section]:
    """How to split the rows, their header, and where they lie."""
    found = _find_header(query, lines[: HEADER_ROWS + SAMPLE_ROWS])
    splitter, section = Splitter(found.separator, query.label), Section(found.line, len(lines))
    if query.table and query.names and found.num_held == len(query.names):
        rows = [
            _header(splitter, lines, i)[0] if query.is_mentioned(line) else splitter.cells(line)
            for i, line in enumerate(lines)
        ]
        splitter, section = Splitter(found.separator, query.label), named_section(query, rows, found.line)
    cells, num_lines = _header(splitter, lines, section.start)
    return splitter, (section.start + 1, cells), section._replace(start=section.start + num_lines)


def _by_position(query: ColumnQuery, lines: list[str]) -> tuple[Splitter, Row, Section]:
    splitter = Splitter(_usual_separator(query, lines), query.label)
    rows = list(map(splitter.cells, lines))
    header, section = unnamed_section(query, rows, anchored=False)
    full = (i for i in range(section.start, section.stop) if len(rows[i]) == len(header[1]) and is_data(rows[i]))
    if splitter.spaced and (index := next(full, None)) is not None:
        splitter.header(lines, index)  # A full row shows where the columns stand.
    return splitter, header, section


def from_text(query: ColumnQuery, text: str) -> Table:
    check_rows(text.count("\n") - HEADER_ROWS, query.label)
    lines = split_lines(text)
    head = list(islice(lines, None if query.table else HEADER_ROWS + SAMPLE_ROWS))
    if not any(map(str.strip, head)):
        if query.names:
            raise MissingColumn(query.names[0], [], query.label)
        raise ProblemError(f"{query.label} is empty. It needs a row of names, and rows of data below it.")
    splitter, header, section = (_by_position if query.is_by_position else _by_name)(query, head)
    separator, start, cells = splitter.separator, section.start, header[1]
    sample = list(islice(splitter.rows(head[start : section.stop], start + 1), SAMPLE_ROWS))
    if not query.is_by_position and has_row_names(cells, sample, head, head[header[0] - 1]):
        cells = ["", *cells]
    body = Body(query, (header[0], cells), sample, anchored=False)
    if splitter.spaced and query.names and any(re.fullmatch(r"[-/|,;]+", name) for name in headers_of(cells)):
        fault = "the names do not line up with the columns. Write one name above each column."
        body.refuse(header[0], fault, BY_POSITION)

    for row in splitter.rows(head[start : section.stop], start + 1, lines):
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
    table = body.table([*notes, *section.notes], separator, section.cautions)
    check_alignment(body, table, spaced=splitter.spaced)
    return table
