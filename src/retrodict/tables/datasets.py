"""Reading the datasets and attributes of an HDF5 file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.tables.table import check_rows

MAX_STORED_BYTES = 4 * 10**9

Loaders = dict[str, Callable[[], Any]]  # For each column of a table, a function that reads it.


def checked(dataset: Any, label: str) -> Any:
    """A dataset that is safe to read."""
    check_rows(len(dataset), label)
    if dataset.nbytes > MAX_STORED_BYTES:
        raise ProblemError(f"{dataset.name} in {label} is over the limit of 4 GB. Keep only the columns you need.")
    if dataset.external or dataset.is_virtual:
        raise ProblemError(f"{dataset.name} in {label} is stored in other files. Copy it into this one.")
    return dataset


def read_part(dataset: Any, part: Any, label: str) -> Any:
    """A slice or a field of a dataset."""
    import h5py

    checked(dataset, label)
    dtype = dataset.dtype[part].base if isinstance(part, str) else dataset.dtype
    if dtype != np.uint8 or dataset.dtype.hasobject:
        return dataset[part]
    # Bytes may be PyTables' truth values: bit fields, which h5py reads only in their own type.
    whole = np.zeros(dataset.shape, dataset.dtype)
    dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, whole, dataset.id.get_type())
    return whole[part]


def attribute(node: Any, name: str, default: Any = None) -> Any:
    """An attribute's value. An array of one element gives that element."""
    import h5py

    if name not in node.attrs:
        return default
    stored = node.attrs.get_id(name)
    if stored.shape is None:
        return ""
    if h5py.check_vlen_dtype(stored.dtype) == np.dtype(np.uint8):  # As damaged text appears. Reading it crashes HDF5.
        raise ValueError(f"the attribute {name} of {node.name} is damaged")
    if stored.get_type().get_class() == h5py.h5t.BITFIELD:
        value = np.zeros(stored.shape, stored.dtype)
        stored.read(value, mtype=stored.get_type())
    else:
        value = np.asarray(node.attrs[name])
    return value.flat[0] if value.size == 1 else value
