"""Arrays that share their first axis, such as columns or draws: choosing, joining and matching their rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

Columns: TypeAlias = Mapping[str, np.ndarray]
"""Arrays of equal length, of floats or of text."""
Rows = TypeVar("Rows")
"""An array, or several in a mapping or a named tuple."""


def size_of(table: Any) -> int:
    """How many rows an array or a mapping has. With no columns, as with no unknowns or no conditions, there is one."""
    return max(map(len, table.values()), default=1) if isinstance(table, Mapping) else len(table)


def take(table: Any, index: Any) -> Any:
    """Some of the rows, in the same kind of container."""
    if isinstance(table, Mapping):
        return {name: column[index] for name, column in table.items()}
    return type(table)(*(column[index] for column in table)) if isinstance(table, tuple) else table[index]


def thinned(table: Rows, count: int) -> Rows:
    """Up to `count` rows, evenly spaced. A stored fit's predictions belong to the draws that this picks."""
    size = size_of(table)
    count = min(count, size)
    return take(table, np.arange(count) * size // max(count, 1))


def joined(tables: Iterable[Rows], join: Callable[[Any], Any] = np.concatenate) -> Rows:
    """End to end, column by column. The columns may also be in lists."""
    parts: list[Any] = list(tables)
    if isinstance(first := parts[0], Mapping):
        return cast(Rows, {name: join([part[name] for part in parts]) for name in first})
    if not isinstance(first, list | tuple):
        return join(parts)
    columns = map(join, zip(*parts, strict=True))
    return cast(Rows, list(columns) if isinstance(first, list) else type(first)(*columns))


def in_batches(compute: Callable[..., Rows], size: int, *tables: Any, each: Callable[..., Any] = map) -> Rows:
    """`compute` on arrays or mappings, `size` rows at a time or at least one. `each` may be an executor's `map`."""
    size = max(size, 1)
    batches = [slice(start, start + size) for start in range(0, max(size_of(tables[0]), 1), size)]
    return joined(each(lambda batch: compute(*(take(table, batch) for table in tables)), batches))


def members(codes: np.ndarray) -> dict[int, np.ndarray]:
    """The rows that have each code, in order of the codes."""
    order = np.argsort(codes, kind="stable")
    distinct, starts = np.unique(codes[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def number_rows(columns: Sequence[np.ndarray], size: int) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row, the same where all columns agree, in sorted order; and the first row of each."""
    codes, count = np.zeros(size, np.int64), 1
    for column in columns:
        levels = np.unique(column)
        if count * len(levels) > 2**62:
            codes, count = np.unique(codes, return_inverse=True)[1], size
        codes, count = codes * len(levels) + np.searchsorted(levels, column), count * len(levels)
    _, first, codes = np.unique(codes, return_index=True, return_inverse=True)
    return codes.astype(np.int32), first


def distinct_rows(tables: Sequence[tuple[Columns, int]], names: Sequence[str]) -> tuple[Columns, list[np.ndarray]]:
    """The named columns without repeats, in order of first appearance, and where each table's rows lie in them.

    Each table comes with its length, since it may have no columns.
    """
    ends = np.cumsum([size for _, size in tables], dtype=int)
    columns = {name: np.concatenate([table[name] for table, _ in tables] or [np.zeros(0)]) for name in names}
    codes, first = number_rows(list(columns.values()), ends[-1] if tables else 0)
    position = np.argsort(np.argsort(first))[codes]
    return take(columns, np.sort(first)), np.split(position, ends[:-1])


def repeats(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal rows starts, and the run that each row belongs to."""
    is_new = np.append(True, (rows[1:] != rows[:-1]).any(1))
    return np.flatnonzero(is_new), np.cumsum(is_new) - 1


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The index of the nearest of the sorted levels to each value."""
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
