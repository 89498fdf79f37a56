"""Finding the table in an HDF5 or NetCDF-4 file."""

import os
from functools import partial
from typing import Any

from retrodict.errors import ProblemError, listing
from retrodict.tables.arrays import from_arrays
from retrodict.tables.datasets import Loaders, read_part
from retrodict.tables.files import reading_as
from retrodict.tables.hdfstore import Frame, is_frame
from retrodict.tables.headers import ColumnQuery, tidy
from retrodict.tables.netcdf import check_one_table, dimension, is_column, is_variable, read_variable
from retrodict.tables.table import Table


def _tables(file: Any, label: str) -> tuple[dict[str, Loaders], dict[str, dict[str, Any]]]:
    """By path, every table (DataFrames, compound datasets, and groups of 1D datasets), and each group's variables."""
    import h5py

    tables: dict[str, Loaders] = {}
    variables: dict[str, dict[str, Any]] = {}
    frames: list[str] = []

    def visit(path: str, node: Any) -> None:
        parent, _, name = path.rpartition("/")
        if isinstance(node, h5py.Group) and is_frame(node):
            if not path.startswith(tuple(frame + "meta/" for frame in frames)):  # There a frame keeps its categories.
                tables[path] = Frame(node, label).loaders()
            frames.append(path and path + "/")
        elif path.startswith(tuple(frames)) or not isinstance(node, h5py.Dataset) or not is_variable(node):
            return
        elif node.dtype.names and node.ndim == 1:
            tables[path] = {field: partial(read_part, node, field, label) for field in node.dtype.names}
        elif is_column(node) or dimension(node):
            name = name.removeprefix("_nc4_non_coord_")  # A variable named like a dimension that it does not span.
            variables.setdefault(parent, {})[name] = node
            tables.setdefault(parent, {})[name] = partial(read_variable, node, label)

    visit("", file)
    file.visititems(visit)  # Links to other files are not followed.
    return {path: loaders for path, loaders in tables.items() if loaders}, variables


def _choose(query: ColumnQuery, tables: dict[str, Loaders], sheet: str | int | None) -> str:
    if not tables:
        raise ProblemError(f"{query.label} holds no table. Store each column as a 1D dataset, or use CSV.")
    counts = {key: query.count([tidy(name) for name in loaders]) for key, loaders in tables.items()}
    matching = [key for key, count in counts.items() if count == len(query.names)]
    key = max(counts, key=counts.__getitem__) if sheet is None else str(sheet).strip("/")
    if key not in tables or (sheet is None and len(matching) > 1):
        raise ProblemError(
            f"{query.label} holds the tables {listing(repr('/' + key) for key in tables)}. "
            f'Choose one, as in sheet = "/{(matching or list(tables))[0]}".'
        )
    return key


def from_hdf5(query: ColumnQuery, path: str | os.PathLike[str], sheet: str | int | None) -> Table:
    import h5py

    if query.places or query.shape == "matrix":
        raise ProblemError(f"The columns of {query.label} are in no order. Name them, or save a grid as .npy.")
    # Given a path, HDF5 would lock the file, which some network file systems refuse.
    with reading_as("HDF5", query.label), open(path, "rb") as stream, h5py.File(stream, "r") as file:
        tables, variables = _tables(file, query.label)
        key = _choose(query, tables, sheet)
        names = list(tables[key])
        wanted = [names[i] for i in query.locate([tidy(name) for name in names]).values()] or names[:1]
        if group := variables.get(key):
            check_one_table({name: group[name] for name in wanted}, query.label)
            along = dimension(group[wanted[0]])
            names = [name for name in names if is_column(group[name]) and dimension(group[name]) == along]
        num_rows = len(tables[key][wanted[0]]())

    def fetch(position: int) -> Any:
        with reading_as("HDF5", query.label), open(path, "rb") as stream, h5py.File(stream, "r") as file:
            return _tables(file, query.label)[0][key][names[position]]()

    return from_arrays(query, names, num_rows, fetch, [f"The format is HDF5, and the table is {'/' + key!r}."])
