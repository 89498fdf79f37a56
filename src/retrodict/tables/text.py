"""Tables in text files: finding the separator and the header, and splitting rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat

from retrodict.errors import ProblemError
from retrodict.tables.cells import is_value
from retrodict.tables.headers import COMMENT_MARK, MissingColumn, Request, spelling
from retrodict.tables.layout import (
    BATCH_ROWS,
    HEADER_ROWS,
    SAMPLE_ROWS,
    Body,
    Row,
    header_score,
    headers_of,
    is_data,
)
from retrodict.tables.numbers import Style, proven_mark
from retrodict.tables.table import Table, check_rows

_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", "  ": "spaces", " ": "spaces"}
_SPACED_CELL = {
    "  ": re.compile(r'"[^"]*"|[^ \t]+(?: [^ \t]+)*'),
    # A unit in brackets stays with its name, and a clock time with its date.
    " ": re.compile(r'"[^"]*"|\d+[-/.]\d+[-/.]\d+ \d\d?:[^ \t]+|[^ \t]+(?: [(\[][^()\[\]]*[)\]])?'),
}


def _lines(text: str) -> Iterator[str]:
    """The lines of a text, without holding them all at once."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + 2**20) + 1 or len(text)
        chunk = text[start:end]
        if "\r" in chunk:
            chunk = re.sub("\r+\n|\r", "\n", chunk) if "\r\r" in chunk else chunk.replace("\r\n", "\n")
        yield from chunk.replace("\r", "\n").removesuffix("\n").split("\n")
        start = end


class Splitter:
    """Splits the lines of one file into cells."""

    def __init__(self, separator: str, label: str) -> None:
        self.separator, self.label = separator, label
        self.spaced = separator in _SPACED_CELL
        self.spans: list[tuple[int, int]] = []  # Where the names stand in a header aligned with spaces.

    def header(self, lines: list[str], index: int) -> tuple[list[str], int]:
        """The cells of a row read as a header, and the number of lines that they take."""
        line = lines[index]
        mark = COMMENT_MARK.match(line)
        if mark and (self.spaced or line[mark.end() :].startswith('"')):
            line = " " * mark.end() + line[mark.end() :]
        if self.spaced:
            self.spans = [match.span() for match in _SPACED_CELL[self.separator].finditer(line)]
            return [line[start:end].strip('"') for start, end in self.spans], 1
        return self._quoted(line, iter(lines[index + 1 : index + 20]))

    def rows(self, lines: Iterable[str], first_number: int, rest: Iterable[str] = ()) -> Iterator[Row]:
        """Numbered rows. A quoted cell may run on into `rest`."""
        lines, self.next_number = iter(lines), first_number
        for line in lines:
            number, num_lines = self.next_number, 1
            if self.spaced:
                cells = self._aligned(line)
            elif '"' not in line or COMMENT_MARK.match(line):
                cells = line.split(self.separator)
            else:
                cells, num_lines = self._quoted(line, chain(lines, rest))
                if num_lines > 1 and self._swallows_rows(cells):
                    raise ProblemError(
                        f'{self.label}, row {number}: a quote (") opens a cell that runs over the rows below. '
                        "Close the quote, or remove it."
                    )
            self.next_number += num_lines
            yield number, cells

    def _quoted(self, line: str, following: Iterator[str]) -> tuple[list[str], int]:
        source = (each + "\n" for each in chain([line], following))
        reader = csv.reader(source, delimiter=self.separator, skipinitialspace=True)
        try:
            return next(reader) or [""], reader.line_num
        except csv.Error:
            raise ProblemError(f'{self.label} has a cell too long to read. Look for an unclosed quote (").') from None

    def _swallows_rows(self, cells: list[str]) -> bool:
        continued = (line.split(self.separator) for cell in cells for line in cell.split("\n")[1:])
        return any(len(parts) >= len(cells) and is_data(parts) for parts in continued)

    def _aligned(self, line: str) -> list[str]:
        """Cells between spaces. Where some are left blank, the rest are placed by the names that they stand under."""
        if '"' not in line and len(cells := line.split()) == len(self.spans):
            return cells
        line = re.sub(r"(?<=\S)\s+#\s.*", "", line)
        wide, narrow = (list(pattern.finditer(line)) for pattern in _SPACED_CELL.values())
        matches = wide if len(wide) == len(self.spans) != len(narrow) else narrow
        cells = [match[0].strip('"') for match in matches]
        if len(cells) < len(self.spans) and "  " in line and not COMMENT_MARK.match(line):
            under = [[i for i, (a, b) in enumerate(self.spans) if a < m.end() and m.start() < b] for m in matches]
            placed = {names[0]: cell for names, cell in zip(under, cells, strict=True) if len(names) == 1}
            if len(placed) == len(cells):
                return [placed.get(i, "") for i in range(len(self.spans))]
        return cells or [""]


def _rank(request: Request, lines: list[str], index: int) -> tuple[tuple[int, ...], str]:
    """How well a line serves as the header, and with which separator."""
    scores = {}
    for separator in _SEPARATORS:
        if separator == "\t" or separator in lines[index]:
            splitter = Splitter(separator, request.label)
            try:
                cells, num_lines = splitter.header(lines, index)
                below = [row for _, row in splitter.rows(lines[index + num_lines : index + num_lines + 8], 1)]
            except ProblemError:
                cells, below = splitter.header([lines[index][:10_000]], 0)[0], []
            num_held, num_values, num_names = header_score(request, cells, below)
            scores[separator] = (
                num_held,
                num_values > 0,
                len(cells) > 1 and not splitter.spaced,
                num_values,
                num_names,
            )
    best = max(scores, key=scores.__getitem__)
    return scores[best], best


def _find_header(request: Request, lines: list[str]) -> tuple[int, str]:
    """The first line that holds the wanted names and heads values, or else the closest, with its separator."""
    words = [word for name in request.wanted for word in re.findall(r"\w+", spelling(name).casefold())]
    found: tuple[tuple[int, ...], int, str] | None = None
    for index, line in enumerate(lines if request.wanted else []):
        if found and found[0][1] and is_data(Splitter(found[2], request.label).header([line[:10_000]], 0)[0]):
            if not COMMENT_MARK.match(line):
                break
        text = spelling(" ".join(lines[index : index + 20]) if line.count('"') % 2 else line).casefold()
        if all(word in text for word in words):
            score, separator = _rank(request, lines, index)
            # A title or a comment may hold the names too, so a row that fits the data as well or better wins.
            if score[0] == len(request.wanted) and (not found or (score[1] and score[:4] >= found[0][:4])):
                found = (score, index, separator)
    if found:
        return found[1:]
    candidates = [index for index, line in enumerate(lines[:500]) if re.search(r"[^\W\deE]", line)] or [0]
    ranks = {index: _rank(request, lines, index) for index in candidates[:150]}
    # Of equals, the last before the data is the header and the others are titles.
    best = max(ranks, key=lambda index: (ranks[index][0][:2], ranks[index][0][3], ranks[index][0], -index))
    return best, ranks[best][1]


def _regular_columns(batch: list[str], separator: str, body: Body) -> list[list[str]] | None:
    """A batch of lines as columns, if each is plainly a row of data. This is what makes large files quick."""
    if separator in _SPACED_CELL:
        batch, separator = list(map(" ".join, map(str.split, batch))), " "
    joined = separator.join(batch)
    if set(map(str.count, batch, repeat(separator))) != {body.width - 1} or body.ended_at or not body.filled:
        return None
    cells = joined.split(separator)
    if '"' in joined:
        return None
    columns = [cells[i :: body.width] for i in range(body.width)]
    # Units, totals, repeated headers and blank rows all lack a number in the first column of numbers.
    leading = columns[body.filled[0]]
    if not all(map(str.strip, leading)) or re.search(r"[^-+.,:/\d\seET]", "".join(leading)):
        return None
    return None if body.filled[0] and re.search("[#%!]|//", "".join(columns[0])) else columns


def from_text(request: Request, text: str) -> Table:
    check_rows(text.count("\n") - HEADER_ROWS, request.label)
    lines = _lines(text)
    head = list(islice(lines, HEADER_ROWS + SAMPLE_ROWS))
    if not any(map(str.strip, head)):
        if request.wanted:
            raise MissingColumn(request.wanted[0], [], request.label)
        raise ProblemError(f"{request.label} is empty. It needs a row of names, and rows of data below it.")
    index, separator = _find_header(request, head)
    splitter = Splitter(separator, request.label)
    cells, num_lines = splitter.header(head, index)
    start = index + num_lines
    sample = list(islice(splitter.rows(head[start:], start + 1), SAMPLE_ROWS))
    body = Body(request, (index + 1, cells), sample, anchored=False)
    if splitter.spaced and any(re.fullmatch(r"[-/|,;]+", name) for name in headers_of(cells)):
        body.refuse(index + 1, "the names do not line up with the columns. Write one name above each column.")

    batch, number, regular = head[start:], start + 1, False
    while batch:
        columns = _regular_columns(batch, separator, body) if regular else None
        if columns:
            body.add_regular(number, columns)
            number += len(batch)
        else:
            for row in splitter.rows(batch, number, lines):
                body.add(*row)
            number = splitter.next_number
        batch = list(islice(lines, BATCH_ROWS))
        regular = len(batch) == BATCH_ROWS  # The last rows may be totals.

    values = [cell for _, row in sample for i, cell in enumerate(row) if i in body.numeric and is_value(cell)]
    marks = frozenset(filter(None, map(proven_mark, values)))
    notes = [f"Columns are separated by {_SEPARATORS[separator]}."] if len(cells) > 1 else []
    if "," in marks:
        notes.append("Numbers have decimal commas.")
    return body.table(notes, Style(marks, semicolons=separator == ";"))
