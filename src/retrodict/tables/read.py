"""Choosing the reader for a source."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from retrodict.errors import ProblemError, listing
from retrodict.tables.arrays import from_frame, from_grid, from_mapping, from_npy, from_parquet
from retrodict.tables.excel import from_excel
from retrodict.tables.files import read_bytes, read_text
from retrodict.tables.hdf5 import from_hdf5
from retrodict.tables.headers import ColumnQuery, Key, MissingColumn, Unsettled
from retrodict.tables.many import from_files, is_pattern, matching
from retrodict.tables.matrix import IMAGE_STARTS, Matrix
from retrodict.tables.table import Table
from retrodict.tables.text import from_text
from retrodict.tables.wide import Wide


def read_table(
    source: Any,
    wanted: Collection[Key],
    *,
    sheet: str | int | None = None,
    table: int | None = None,
    shape: Wide | Matrix | None = None,
    reserved: Collection[str] = (),
    label: str | None = None,
    skip: Callable[[str, ProblemError], None] | None = None,
) -> Table:
    """Read a file, a list or pattern of files, a pandas DataFrame, a mapping of names to columns, or an array.

    A `wanted` column is a name, or a position counted from 1. The header is the first row that holds the names; with
    only positions, none is needed. Failing its exact spelling, a name is served by the one header that differs only in
    case, unless that header is itself wanted or `reserved`. `sheet` picks a sheet of a workbook, by name or counting
    from 1, or a table in an HDF5 file, and `table` one of several in a sheet or file. `shape` turns columns or cells
    into rows. `label` is what messages call the table. `skip` is given the stem and the fault of each of many files
    that cannot be read, which is then left out.
    """
    for number in (table, *(key for key in wanted if not isinstance(key, str))):
        if number is not None and number < 1:
            raise ProblemError(f"Tables and columns are counted from 1, so there is none at {number}. Correct it.")
    if shape and len(set(shape.made)) < len(shape.made):
        raise ProblemError(f"The columns to be made are called {listing(shape.made)}. Give each its own name.")
    query = ColumnQuery(tuple(dict.fromkeys(wanted)), frozenset(reserved), label or _label(source), table)
    read = partial(_shaped, sheet=sheet, shape=shape)
    if not is_many(source):
        return read(query, source)
    given = map(Path, source if isinstance(source, list | tuple) else [source])
    return from_files(query, [file for p in given for file in (matching(p) if is_pattern(p) else [p])], read, skip)


def is_many(source: Any) -> bool:
    """Whether it is a pattern, or a list of files and patterns."""
    if isinstance(source, list | tuple):
        return all(isinstance(each, str | os.PathLike) for each in source)
    return isinstance(source, str | os.PathLike) and is_pattern(Path(source))


def _label(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return str(source)
    if is_many(source):
        return listing(map(str, source), 2)
    return "the DataFrame" if hasattr(source, "iloc") else "the table" if isinstance(source, Mapping) else "the array"


def _shaped(query: ColumnQuery, source: Any, *, sheet: str | int | None, shape: Wide | Matrix | None) -> Table:
    if isinstance(source, str | os.PathLike) and read_bytes(source, 4).startswith(IMAGE_STARTS):
        if not isinstance(shape, Matrix):
            remedy = 'Read it with matrix = { rows = "y", columns = "x", values = "n" }.'
            raise Unsettled.of(f"{query.label} is an image, not a table.", remedy)
        return shape.from_image(query, source)
    if not shape:
        return _from_source(query, source, sheet)
    try:
        table = _from_source(shape.query(query), source, sheet)
    except MissingColumn as error:
        if not set(shape.made) <= set(error.headers):
            raise
    else:
        if not set(shape.made) <= set(table.headers):
            return shape.reshape(query, table)
    return _from_source(query, source, sheet)  # It is long already, as a simulated table is.


def _from_source(query: ColumnQuery, source: Any, sheet: str | int | None) -> Table:
    if isinstance(source, str | os.PathLike):
        return _from_file(query, source, sheet)
    if sheet is not None:
        raise ProblemError("`sheet` applies only to xlsx and HDF5 files. Leave it out.")
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return from_frame(_one_table(query), source)
    if isinstance(source, Mapping):
        return from_mapping(_one_table(query), source)
    if getattr(getattr(source, "dtype", None), "names", None) or (query.is_by_position and hasattr(source, "__len__")):
        return from_grid(query, source)
    raise ProblemError(
        f"A table cannot be read from this {type(source).__name__}. "
        "Give a path, a DataFrame, or a dict of columns such as {'t': times, 'y': readings}."
    )


def _one_table(query: ColumnQuery) -> ColumnQuery:
    if query.table not in (None, 1):
        raise ProblemError(f"`table` counts the tables in text or a sheet, and not in {query.label}. Leave it out.")
    return replace(query, table=None)


def _from_file(query: ColumnQuery, path: str | os.PathLike[str], sheet: str | int | None) -> Table:
    # Instruments call text files .xls or .dat, so the first bytes say more than the name.
    start = read_bytes(path, 8)
    if start.startswith(b"PK\x03\x04"):
        return from_excel(query, path, sheet)
    if start == b"\x89HDF\r\n\x1a\n":
        return from_hdf5(_one_table(query), path, sheet)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise ProblemError(f"{query.label} is an old or password-protected workbook. Save it as plain xlsx or CSV.")
    if start.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        raise ProblemError(f"{query.label} is in NetCDF's classic format. Save it as NetCDF-4 (nccopy -k nc4) or CSV.")
    if sheet is not None:
        raise ProblemError(f"{query.label} has no sheets: `sheet` applies only to xlsx and HDF5 files. Leave it out.")
    if start.startswith(b"PAR1\x15"):
        return from_parquet(_one_table(query), path)
    if start.startswith(b"\x93NUMPY"):
        return from_npy(query, path)
    return from_text(query, read_text(path))
