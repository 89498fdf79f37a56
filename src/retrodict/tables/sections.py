"""Finding one table among the rows of a file: by the names above it or, where none is asked for, by its numbers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from retrodict.errors import ProblemError, listing
from retrodict.tables.cells import is_missing, is_value, is_words
from retrodict.tables.headers import COMMENT_MARK, ColumnQuery, Unsettled
from retrodict.tables.layout import (
    LOOKAHEAD_ROWS,
    MAX_DATA_UNDER_TITLE,
    NO_READING,
    Row,
    headers_of,
    is_comment,
    is_data,
)

Rows = Sequence[Sequence[str]]
_PATTERN_ROWS = 50  # So many show which columns hold numbers.


class Section(NamedTuple):
    """Where a table lies, by index among the rows, and what to say about that."""

    start: int
    stop: int
    notes: Sequence[str] = ()
    cautions: Sequence[str] = ()


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def named_section(query: ColumnQuery, rows: Rows, first: int) -> Section:
    """The table that `query.table` counts to, from its header. `first` is the first header that holds the names."""
    assert query.table
    starts, has_data = [first], False
    for index in range(first + 1, len(rows)):
        if query.is_mentioned(" ".join(rows[index])) and query.is_held(headers_of(rows[index])):
            if not has_data:  # The last one was a title.
                starts.pop()
            starts.append(index)
            has_data = False
        else:
            has_data = has_data or is_data(rows[index])
    ends = [*starts[1:], len(rows)]
    starts = starts if has_data or len(starts) == 1 else starts[:-1]
    # Users may count every table in the file, or only those that hold their names.
    in_file = [sum(index < start for index in _headers_in(rows[:start])) + 1 for start in starts[:50]]
    if query.table > len(starts) and in_file != [query.table]:
        raise ProblemError(
            f"{query.label} has no table {query.table}: the names {listing(map(repr, query.names))} stand only in "
            f"{'rows' if starts[1:] else 'row'} {listing(str(start + 1) for start in starts)}. Correct `table`. "
            "Tables with no names of their own are counted if every column is given by position."
        )
    number = min(query.table, len(starts))
    start, stop = starts[number - 1], ends[number - 1]
    if stop < len(rows) and len(_filled(rows[start])) > 1:
        while len(_filled(rows[stop - 1])) < 2:  # The next one's title, which may be a number.
            stop -= 1
    said = f"Of {len(starts)} tables that hold these columns, this is number {number}"
    if query.table in in_file and in_file.index(query.table) != number - 1:
        return Section(start, stop, cautions=[f"{said}, headed in row {start + 1}. Other tables are not counted."])
    return Section(start, stop, [f"{said}."] if starts[1:] else [])


def _headers_in(rows: Rows) -> Iterator[int]:
    """Rows of several words over a row with several numbers."""
    for (index, above), (_, below) in pairwise((i, cells) for i, cells in enumerate(rows) if _filled(cells)):
        if not is_data(above) and sum(map(is_words, above)) > 1 and sum(map(is_value, below)) > 1:
            yield index


class _Block:
    """Consecutive rows with numbers, less those at the top that are unlike the rest."""

    def __init__(self, rows: Rows, members: list[int], anchored: bool, shape: str) -> None:
        step = -(-len(members) // _PATTERN_ROWS)
        sample = [rows[i] for i in members[::step]]
        if not anchored:
            weights = Counter[int]()
            for cells in sample:
                weights[len(cells)] += sum(map(is_value, cells)) ** 2  # Rows never read may hold only a time.
            width = weights.most_common(1)[0][0]
            sample = [cells for cells in sample if len(cells) == width]
        columns = list(zip_longest(*sample, fillvalue=""))
        self.width = len(columns)
        self.numeric = [i for i, cells in enumerate(columns) if sum(map(is_value, cells)) > sum(map(is_words, cells))]
        self.num_filled = sum(2 * sum(map(is_value, columns[i])) > len(sample) for i in self.numeric)
        skipped = next((n for n, i in enumerate(members) if self._fits(rows[i], anchored, shape)), len(members))
        self.title, self.members = members[:skipped], members[skipped:]

    def _fits(self, cells: Sequence[str], anchored: bool, shape: str) -> bool:
        """Numbers after a word are a setting or a header. After a damaged number they are data, and must be refused."""
        held = [cells[i] for i in self.numeric if i < len(cells) and (cells[i].strip() or not anchored)]
        if not held or 2 * len(held) <= self.num_filled:
            return False
        is_whole = len(held) == len(self.numeric) and (anchored or len(cells) == self.width)
        is_damaged = re.search(r"\d", held[0]) or NO_READING.match(held[0].strip())
        may_be_data = shape != "wide" and (is_damaged or (shape == "matrix" and len(held) > 2))
        return not is_words(held[0]) or bool(is_whole and may_be_data and not any(map(is_words, held[1:])))


def _blocks(query: ColumnQuery, rows: Rows, anchored: bool) -> list[_Block]:
    groups: list[list[int]] = [[]]
    blanks, num_blank = dict[int, int](), 0
    for index, cells in enumerate(rows):
        if not "".join(cells).strip():
            num_blank += 1
        elif is_data(cells) or all(map(is_missing, cells)):
            if groups[-1]:
                blanks[index] = num_blank
            groups[-1].append(index)
            num_blank = 0
        elif not is_comment(cells):
            groups.append([])
    if query.table or query.shape == "matrix":
        usual = min(blanks.values(), default=0)  # Some files are double spaced.
        cuts = [[0, *(n for n, i in enumerate(group) if blanks.get(i, 0) > usual), len(group)] for group in groups]
        groups = [group[a:b] for group, ends in zip(groups, cuts, strict=True) for a, b in pairwise(ends)]
    return [block for group in groups if group and (block := _Block(rows, group, anchored, query.shape)).members]


def unnamed_section(query: ColumnQuery, rows: Rows, *, anchored: bool) -> tuple[Row, Section]:
    """A table found by its numbers, from its first row of data; and its header, numbered 0 if it has none."""
    found = _blocks(query, rows, anchored)
    # Settings above or below the data are a few rows long, or have a single column of numbers.
    blocks = [block for block in found if block.width >= max(query.places, default=0)] or found
    blocks = [block for block in blocks if len(block.numeric) > 1] or blocks
    if not blocks:
        raise ProblemError(f"{query.label} has no rows of numbers. Check that it is the file that you meant.")
    longest = max(blocks, key=lambda block: len(block.members))
    least = MAX_DATA_UNDER_TITLE if len(longest.members) > MAX_DATA_UNDER_TITLE else 0
    blocks = [b for b in blocks if len(b.members) > (min(least, 1) if b.numeric == longest.numeric else least)]
    spans = listing(f"{block.members[0] + 1} to {block.members[-1] + 1}" for block in blocks)
    if query.table is None and len(blocks) > 1:
        message = f"{query.label} holds {len(blocks)} tables of numbers, in rows {spans}."
        raise Unsettled.of(message, "Choose one, as in table = 1.")
    if (query.table or 1) > len(blocks):
        raise ProblemError(f"{query.label} has no table {query.table}. Its numbers are in rows {spans}.")
    block = blocks[(query.table or 1) - 1]
    start, stop = block.members[0], block.members[-1] + 1 if query.table else len(rows)
    header, cautions = _names_above(rows, start, block), []
    if query.shape == "wide" and not header[0]:
        if is_value(rows[start][block.numeric[0]]) and not block.numeric[0]:
            cautions.append(f"Row {start + 1} holds only numbers, and is taken for the header.")
        header, start = (start + 1, list(rows[start])), start + 1
    above = [i for b in found if b.numeric == block.numeric and b not in blocks for i in b.members] + block.title[-1:]
    if unread := [i + 1 for i in above if i < start and (i + 1 != header[0] or query.shape != "wide")]:
        cautions.append(f"The numbers in row {listing(map(str, unread), 6)} are taken for part of the title.")
    notes = [f"Of {len(blocks)} tables, this is number {query.table}."] if blocks[1:] else []
    return header, Section(start, stop, notes, cautions)


def _names_above(rows: Rows, start: int, block: _Block) -> Row:
    """The topmost of the rows just above that have a name for each column. Those below it are units."""
    header: Row = (0, [""] * block.width)
    for index in [i for i in range(start - 1, max(start - LOOKAHEAD_ROWS, -1), -1) if _filled(rows[i])][:3]:
        cells = list(rows[index])
        cells = cells[1:] if len(cells) > block.width and COMMENT_MARK.fullmatch(cells[0]) else cells
        names = [cells[i] for i in block.numeric if i < len(cells) and cells[i].strip()]
        is_full = len(names) >= max(len(block.numeric) - 1, 1) and len(cells) > block.numeric[-1]
        is_worded = any(map(is_words, cells)) and (index in block.title or not all(map(is_value, names[-2:])))
        if not (is_full and is_worded) or _filled(cells[block.width :]) or re.search("[:=]$", cells[0]):
            break
        header = (index + 1, (cells + [""] * block.width)[: block.width])
    return header
