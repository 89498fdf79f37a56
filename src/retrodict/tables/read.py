"""Choosing the reader for a source."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from retrodict.errors import ProblemError
from retrodict.tables.arrays import from_frame, from_mapping, from_parquet
from retrodict.tables.excel import from_excel
from retrodict.tables.files import read_bytes, read_text
from retrodict.tables.hdf5 import from_hdf5
from retrodict.tables.headers import ColumnQuery
from retrodict.tables.table import Table
from retrodict.tables.text import from_text


def read_table(
    source: Any,
    wanted: Collection[str],
    *,
    sheet: str | int | None = None,
    reserved: Collection[str] = (),
    label: str | None = None,
) -> Table:
    """Read a file, a pandas DataFrame, a mapping of names to columns, or a structured array.

    The header is the first row that holds the `wanted` names. Failing its exact spelling, a name is served by the one
    header that differs only in case, unless that header is itself wanted or `reserved`. `sheet` picks a sheet of a
    workbook, by name or counting from 1, or a table in an HDF5 file. `label` is what messages call the table.
    """
    asked = partial(ColumnQuery, tuple(dict.fromkeys(wanted)), frozenset(reserved))
    if isinstance(source, str | os.PathLike):
        return _from_file(asked(label or str(source)), source, sheet)
    if sheet is not None:
        raise ProblemError("`sheet` applies only to xlsx and HDF5 files. Leave it out.")
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return from_frame(asked(label or "the DataFrame"), source)
    if isinstance(source, Mapping):
        return from_mapping(asked(label or "the table"), source)
    if names := getattr(getattr(source, "dtype", None), "names", None):
        return from_mapping(asked(label or "the array"), {name: source[name] for name in names})
    raise ProblemError(
        f"A table cannot be read from this {type(source).__name__}. "
        "Give a path, a DataFrame, or a dict of columns such as {'t': times, 'y': readings}."
    )


def _from_file(query: ColumnQuery, path: str | os.PathLike[str], sheet: str | int | None) -> Table:
    # Instruments call text files .xls or .dat, so the first bytes say more than the name.
    start = read_bytes(path, 8)
    if start.startswith(b"PK\x03\x04"):
        return from_excel(query, path, sheet)
    if start == b"\x89HDF\r\n\x1a\n":
        return from_hdf5(query, path, sheet)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise ProblemError(f"{query.label} is an old or password-protected workbook. Save it as plain xlsx or CSV.")
    if start.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        raise ProblemError(f"{query.label} is in NetCDF's classic format. Save it as NetCDF-4 (nccopy -k nc4) or CSV.")
    if sheet is not None:
        raise ProblemError(f"{query.label} has no sheets: `sheet` applies only to xlsx and HDF5 files. Leave it out.")
    if start.startswith(b"PAR1\x15"):
        return from_parquet(query, path)
    return from_text(query, read_text(path))
