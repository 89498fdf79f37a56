"""Splitting text into lines, and lines into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from retrodict.errors import ProblemError
from retrodict.tables.headers import COMMENT_MARK
from retrodict.tables.layout import Row, is_data

SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", "  ": "spaces", " ": "spaces"}
_SPACED_CELL = {
    "  ": re.compile(r'"[^"]*"(?!\S)|[^ \t]+(?: [^ \t]+)*'),
    # A unit in brackets stays with its name, and a clock time with its date.
    " ": re.compile(r'"[^"]*"(?!\S)|\d+[-/.]\d+[-/.]\d+ \d\d?:[^ \t]+|[^ \t]+(?: [(\[][^()\[\]]*[)\]])?'),
}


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
        return self._quoted(line, iter(lines[index + 1 : index + 20]))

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
