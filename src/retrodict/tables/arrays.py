"""Tables whose columns arrive as arrays: from Python, Parquet and HDF5."""

import datetime as dt
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.extras import require
from retrodict.tables.cells import LONG_INTEGER, TextColumn
from retrodict.tables.files import reading_as
from retrodict.tables.headers import ColumnQuery, tidy
from retrodict.tables.table import Column, Table, check_rows


def cell_text(value: object) -> str:
    """A typed cell as the text that a CSV file would hold, with nothing lost."""
    if value is None or value is np.ma.masked:
        return ""
    if isinstance(value, dt.timedelta):
        size = abs(value)
        minutes, seconds = divmod(size.days * 86400 + size.seconds, 60)
        fraction = f"{size.microseconds:06}{getattr(size, 'nanoseconds', 0):03}".removesuffix("000")
        sign = "-" if value < dt.timedelta() else ""
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}.{fraction}"
    if isinstance(value, dt.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, float) and value.is_integer() and abs(value) < LONG_INTEGER:
        return str(int(value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.replace("\0", "")


def _times(array: Any) -> list[Any]:
    """Python's own dates and durations stop at microseconds, so finer ones become pandas'."""
    array = np.ma.filled(array, array.dtype.type("NaT"))
    if np.datetime_data(array.dtype)[0] != "ns":
        return array.astype(f"{array.dtype.kind}8[us]").tolist()
    import pandas as pd

    return [None if time is pd.NaT else time for time in pd.Index(array)]


def _column(values: Any, name: str, num_rows: int, label: str) -> Column:
    if getattr(getattr(values, "type", None), "tz", None):  # NumPy would drop the zone of an Arrow array.
        values = values.to_pandas()
    try:
        array = np.asanyarray(values)
    except ValueError:
        array = np.empty((0, 0))
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or array.dtype.kind in "cV":
        raise ProblemError(f"Column {name!r} of {label} must hold one real number, date or label in each row.")
    if len(array) != num_rows:
        raise ProblemError(
            f"Column {name!r} of {label} has {len(array)} rows where the table has {num_rows}. "
            "Give every column the same length."
        )
    if array.dtype == np.float32:  # By way of its digits, so that 0.1 stays 0.1.
        array = np.ma.filled(array, np.nan).astype(str).astype(float)
    if array.dtype.kind in "fb" or (array.dtype.kind in "iu" and not np.any(np.abs(array) >= LONG_INTEGER)):
        return np.ma.filled(array.astype(float), np.nan) if hasattr(array, "mask") else array.astype(float)
    cells = array.tolist() if array.dtype.kind not in "mM" else _times(array)
    column = TextColumn()
    column.extend([cell_text(value) for value in cells])
    return column


def from_arrays(
    query: ColumnQuery, names: Sequence[object], num_rows: int, fetch: Callable[[int], Any], notes: Sequence[str] = ()
) -> Table:
    """A table that calls `fetch` with the position of each column it needs. Rows count from 1."""
    check_rows(num_rows, query.label)
    headers = [tidy(cell_text(name)) for name in names]

    def load(position: int) -> Column:
        return _column(fetch(position), headers[position], num_rows, query.label)

    return Table(query, headers, np.arange(1, num_rows + 1), load, notes)


def from_frame(query: ColumnQuery, frame: Any) -> Table:
    """A pandas DataFrame. The named levels of its index count as columns."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [frame.index.get_level_values(name) for name in levels] + [series for _, series in frame.items()]
    return from_arrays(query, [*levels, *frame.columns], len(frame), columns.__getitem__)


def from_mapping(query: ColumnQuery, mapping: Mapping[Any, Any]) -> Table:
    """Columns by name. A single value is repeated in every row."""
    names, columns = list(mapping), list(mapping.values())
    indexes = [column.index for column in columns if hasattr(column, "iloc")]
    if any(len(index) == len(indexes[0]) and not index.equals(indexes[0]) for index in indexes):
        raise ProblemError(f"The Series in {query.label} have different indexes. Join them in one DataFrame first.")
    lengths = {i: len(column) for i, column in enumerate(columns) if _is_sequence(column)}
    wanted = query.locate([tidy(cell_text(name)) for name in names]).values()
    num_rows = next((lengths[i] for i in (*wanted, *lengths) if i in lengths), 1)
    return from_arrays(query, names, num_rows, lambda i: columns[i] if i in lengths else [columns[i]] * num_rows)


def _is_sequence(column: object) -> bool:
    return hasattr(column, "__len__") and not isinstance(column, str | bytes) and getattr(column, "ndim", 1) > 0


def frame_number(query: ColumnQuery, num_frames: int) -> int:
    """Which of a stack of images or matrices is asked for, counted from 0."""
    if not 1 <= (query.table or num_frames) <= (num_frames if query.table else 1):
        raise ProblemError(f"{query.label} holds {num_frames:,} frames. Choose one, from table = 1 to {num_frames}.")
    return (query.table or 1) - 1


def from_grid(query: ColumnQuery, source: Any) -> Table:
    """An array. Its columns have no names unless it is structured."""
    try:
        array = np.asanyarray(source)
    except ValueError:
        raise ProblemError(f"The rows of {query.label} differ in length. Fill them out with NaN.") from None
    if array.dtype.names:
        return from_mapping(query, {name: array[name] for name in array.dtype.names})
    if not query.is_by_position or query.shape == "wide" or not 1 <= array.ndim <= 3:
        raise ProblemError(
            f"{query.label} is an array of shape {array.shape}, with no names. Give it two dimensions, and read it "
            "with `matrix`, or by position, as in columns = { x = 1, y = 2 }."
        )
    frames = array if array.ndim == 3 else array[None] if array.ndim == 2 else array[None, :, None]
    grid = frames[frame_number(query, len(frames))]
    check_rows(max(grid.size if query.shape else 0, grid.shape[1]), query.label)
    return from_arrays(query, [""] * grid.shape[1], len(grid), lambda position: grid[:, position])


def from_npy(query: ColumnQuery, path: str | os.PathLike[str]) -> Table:
    with reading_as("a NumPy array", query.label), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of headers from Python 2.
        array = np.load(path, mmap_mode="r", allow_pickle=False)  # Mapped, so that its size is checked first.
    return from_grid(query, array)


def _range_indexes(indexes: list[Any], fields: list[str], num_rows: int) -> dict[str, range]:
    """pandas keeps an evenly spaced index in the metadata alone. Like pandas, we drop one that no longer fits."""
    ranges = {i["name"]: range(i["start"], i["stop"], i["step"]) for i in indexes if isinstance(i, dict)}
    return {name: steps for name, steps in ranges.items() if name not in (None, *fields) and len(steps) == num_rows}


def from_parquet(query: ColumnQuery, path: str | os.PathLike[str]) -> Table:
    require(f"Reading {query.label}", "pyarrow")
    import pandas as pd
    from pyarrow import parquet

    with reading_as("Parquet", query.label), parquet.ParquetFile(path) as file:
        fields, num_rows = file.schema_arrow.names, file.metadata.num_rows
        indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        ranges = _range_indexes(indexes, fields, num_rows)
    names = [*ranges, *fields]

    def fetch(position: int) -> Any:
        if (name := names[position]) in ranges:
            return pd.RangeIndex(ranges[name])
        # pandas restores zones, categories and periods. It gets a stream, since it would take some paths for URLs.
        with reading_as("Parquet", query.label), open(path, "rb") as stream:
            frame = pd.read_parquet(stream, columns=[name])
            column = frame.index.to_frame().iloc[:, indexes.index(name)] if name in indexes else frame.iloc[:, 0]
            return np.asanyarray(column)  # Text is decoded only now, and may be damaged.

    return from_arrays(query, names, num_rows, fetch, ["The format is Parquet."])
