"""Tables in Parquet and HDF5 files. Only plain arrays are read, so nothing is ever unpickled."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, listing
from retrodict.tables.arrays import cell_text, from_arrays
from retrodict.tables.files import import_extra, reading_as
from retrodict.tables.headers import Request, tidy
from retrodict.tables.table import Table, check_rows

MAX_STORED_BYTES = 4 * 10**9

Loaders = dict[str, Callable[[], Any]]  # For each column of a table, a function that reads it.


def from_parquet(request: Request, path: str | os.PathLike[str]) -> Table:
    parquet = import_extra("pyarrow.parquet", "parquet", request.label)
    with reading_as("Parquet", request.label), parquet.ParquetFile(path) as file:
        names, num_rows = file.schema_arrow.names, file.metadata.num_rows

    def fetch(position: int) -> Any:
        with reading_as("Parquet", request.label), parquet.ParquetFile(path) as file:
            column = file.read([names[position]]).column(0)
            # NumPy would drop a time zone, and give a missing category the value of another.
            as_objects = getattr(column.type, "tz", None) or hasattr(column.type, "index_type")
            return np.array(column.to_pylist(), dtype=object) if as_objects else column.to_numpy()

    return from_arrays(request, names, num_rows, fetch, ["The format is Parquet."])


def _array(dataset: Any, label: str) -> Any:
    check_rows(len(dataset), label)
    if dataset.nbytes > MAX_STORED_BYTES:
        raise ProblemError(f"{dataset.name} in {label} is over the limit of 4 GB. Keep only the columns you need.")
    if dataset.external or dataset.is_virtual:
        raise ProblemError(f"{dataset.name} in {label} is stored in other files. Copy it into this one.")
    return dataset


def _block_column(values: Any, position: int, name: str, label: str) -> Any:
    """A column of one of the blocks in which pandas stores a DataFrame."""
    if values.ndim != 2 or values.dtype.kind not in "fiub":
        raise ProblemError(
            f"Column {name!r} of {label} is stored as pickled Python objects, which are never opened. "
            "Store it as numbers, or export the table as CSV or Parquet."
        )
    values = _array(values, label)
    column = values[:, position] if values.attrs.get("transposed", True) else values[position]
    return _typed(column, values.attrs.get("value_type", ""))


def _typed(column: Any, stored_type: object) -> Any:
    kind = cell_text(stored_type)
    if kind.startswith(("datetime64", "timedelta64")):
        return column.view(kind.split(",")[0].rstrip("]") + "]" if "[" in kind else kind + "[ns]")
    return column


def _frame(group: Any, label: str) -> Loaders:
    """A DataFrame in pandas' fixed format, which is what bayesim writes."""
    loaders: Loaders = {}
    for key in group:
        if key.startswith("block") and key.endswith("_items"):
            values = group[key.removesuffix("items") + "values"]
            for position, item in enumerate(_array(group[key], label)[()]):
                name = cell_text(item)
                loaders[name] = partial(_block_column, values, position, name, label)
    order = [cell_text(item) for item in _array(group["axis0"], label)[()]]
    loaders = {name: loaders[name] for name in order}
    index = group.get("axis1")
    # PyTables stores an absent name as the pickle of None, "N.".
    if index is not None and (name := cell_text(index.attrs.get("name", "N."))) != "N.":
        loaders.setdefault(name, lambda: _typed(_array(index, label)[()], index.attrs.get("kind", "")))
    return loaders


def _tables(file: Any, label: str) -> dict[str, Loaders]:
    """Every table in an HDF5 file, by its path: DataFrames, compound datasets, and groups of 1D datasets."""
    import h5py

    tables: dict[str, Loaders] = {}

    def read(dataset: Any, *field: str) -> Any:
        return _array(dataset, label)[field]

    def visit(path: str, node: Any) -> None:
        parent, _, name = path.rpartition("/")
        if isinstance(node, h5py.Group) and "block0_items" in node:
            tables[path] = _frame(node, label)
        elif not isinstance(node, h5py.Dataset) or "block0_items" in node.parent or node.shape is None:
            return
        elif "values_block_0" in (node.dtype.names or ()):
            raise ProblemError(f'{label} keeps its column names in pickles. Save it with to_hdf(..., format="fixed").')
        elif node.dtype.names and node.ndim == 1:
            tables[path] = {field: partial(read, node, field) for field in node.dtype.names}
        elif node.ndim == 1 or node.shape[1:] == (1,):
            tables.setdefault(parent, {})[name] = partial(read, node)

    visit("", file)
    file.visititems(visit)  # Links to other files are not followed.
    return tables


def from_hdf5(request: Request, path: str | os.PathLike[str], sheet: str | int | None) -> Table:
    import h5py

    with reading_as("HDF5", request.label), h5py.File(path, "r") as file:
        tables = _tables(file, request.label)
        if not tables:
            raise ProblemError(f"{request.label} holds no table. Store each column as a 1D dataset, or use CSV.")
        counts = {key: request.count([tidy(name) for name in loaders]) for key, loaders in tables.items()}
        matching = [key for key, count in counts.items() if count == len(request.wanted)]
        key = max(counts, key=counts.__getitem__) if sheet is None else str(sheet).strip("/")
        if key not in tables or (sheet is None and len(matching) > 1):
            raise ProblemError(
                f"{request.label} holds the tables {listing(repr('/' + key) for key in tables)}. "
                f'Choose one, as in sheet = "/{(matching or list(tables))[0]}".'
            )
        names = list(tables[key])
        first = next(iter(request.locate([tidy(name) for name in names]).values()), 0)
        num_rows = len(tables[key][names[first]]())

    def fetch(position: int) -> Any:
        with reading_as("HDF5", request.label), h5py.File(path, "r") as file:
            return _tables(file, request.label)[key][names[position]]()

    return from_arrays(request, names, num_rows, fetch, [f"The format is HDF5, and the table is {'/' + key!r}."])
