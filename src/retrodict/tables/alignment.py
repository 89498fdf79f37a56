"""Whether the names of a header stand over the right columns."""

from collections.abc import Sequence
from itertools import zip_longest

from retrodict.tables.cells import is_value, is_words
from retrodict.tables.headers import BY_POSITION, COMMENT_MARK, Unsettled
from retrodict.tables.layout import Body, Row
from retrodict.tables.table import Table


def _counts_from(start: int, cells: Sequence[str]) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def has_row_names(header: Sequence[str], sample: Sequence[Row], lines: Sequence[str], header_line: str) -> bool:
    """R's write.table starts each row with a name of its own that has no header. It quotes that, but no numbers."""
    rows = [(lines[number - 1], cells) for number, cells in sample if "".join(cells).strip()]
    names = [cells[0] for _, cells in rows]
    one_more = all(line.startswith('"') and len(cells) == len(header) + 1 for line, cells in rows)
    if not (header_line.startswith('"') and one_more and len(set(names)) == len(rows) > 0):
        return False
    bare_numbers = any(line.count('"') < 2 * sum(map(bool, cells)) for line, cells in rows)
    if any(cells[-1].strip() for _, cells in rows):
        return bare_numbers or _counts_from(1, names)
    return bare_numbers and all(map(str.isdigit, names))  # Otherwise each row may merely end in a separator.


def check_alignment(body: Body, table: Table, *, spaced: bool = False) -> None:
    """Refuse a header that would fit the rows as well if it were moved by a column."""
    if body.query.is_by_position:
        return
    columns = [[cell.strip() for cell in cells] for cells in zip_longest(*body.sample, fillvalue="")]
    if len(columns) > body.num_named and any(columns[body.num_named]):
        _check_too_few_names(body, table, columns)
    elif columns and not body.anchored:
        _check_too_many_names(body, table, columns, spaced)


def _check_too_few_names(body: Body, table: Table, columns: list[list[str]]) -> None:
    """Cells to the right of the last name are either remarks, or a column that has lost its name."""
    unnamed, number = columns[body.num_named], body.num_named + 1
    fault = (
        f"{table.label}, row {body.header_row}: column {number} has no name in the header, so each name may stand "
        "over the wrong column. Give every column a name, the first one too."
    )
    most = len(unnamed) // 2
    is_column = (
        sum(map(is_value, unnamed)) > 1
        or sum(map(bool, unnamed)) > most
        or sum(len(cells) > body.width for cells in body.sample) > most
    )
    if is_column and not body.anchored:
        # Numbers with words to their right are in place, if numbers are what is wanted of them.
        last = max(body.wanted, default=-1)
        if last not in body.numeric or sum(map(is_words, columns[last + 1])) <= sum(map(is_value, columns[last + 1])):
            raise Unsettled.of(fault, BY_POSITION)
        table.refuse_as_text[last] = fault
    table.note(f"Column {number} has no name in the header, and is not read.", is_column)


def _check_too_many_names(body: Body, table: Table, columns: list[list[str]], spaced: bool) -> None:
    """If no row fills the last column, the header may start with a cell that is not a name."""
    first, last = body.headers[0], body.num_named - 1
    if not any(body.wanted) or not any(columns[0]) or (last < len(columns) and any(columns[last])):
        return
    short = last >= len(columns)
    if not first and not short and (_counts_from(0, columns[0]) or _counts_from(1, columns[0])):
        table.note(
            f"Column 1 has no name and is taken for row numbers, which leaves {body.headers[last]!r} empty.", True
        )
    elif not first or (short and (spaced or first.endswith(":") or COMMENT_MARK.fullmatch(first))):
        body.refuse(
            body.header_row,
            f"no row has a cell under {body.headers[last]!r}, so each name may stand over the wrong column. "
            "Give the header one name for each column, nothing before the first, and quotes around any with spaces.",
            BY_POSITION,
        )
