"""posterior.nc: groups that ArviZ reads, beside one archive from which retrodict rebuilds the whole result."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.problem.problem import Problem
from retrodict.results.inference_data import Group, groups
from retrodict.results.result import Result
from retrodict.results.schema import FORMAT_VERSION, dump, load
from retrodict.runtime.serialisation import pack, unpack

POSTERIOR_FILE = "posterior.nc"
_ARCHIVE = "retrodict_archive"
_NO_COORDINATE = "This is a netCDF dimension but not a netCDF variable."


def encode(result: Result, brief: bool = False) -> bytes:
    archive = io.BytesIO()
    pack(dump(result), archive)
    whole = np.frombuffer(archive.getbuffer(), np.uint8)
    root = Group({_ARCHIVE: (["byte"], whole)}, attributes={"retrodict_format_version": FORMAT_VERSION})
    return as_netcdf(root, groups(result, brief))


def as_netcdf(root: Group, children: Mapping[str, Group]) -> bytes:
    """A file's bytes. They are built in memory because HDF5 does not survive a full disk."""
    import h5py

    content = io.BytesIO()
    with h5py.File(content, "w", track_order=True) as file:
        _write(file, root)
        for name, group in children.items():
            _write(file.create_group(name, track_order=True), group)
    return content.getvalue()


def read_result(path: Path, model: Callable[..., Any] | Problem | None = None) -> Result:
    """`model` supplies a function or command, or the folder that a table of runs lies in."""
    import h5py

    path = path / POSTERIOR_FILE if path.is_dir() else path
    if not path.is_file():
        raise ProblemError(f"There is no posterior at {path}. Give the folder that `retrodict fit` wrote.")
    try:
        # Given a path, HDF5 would lock the file, which some network file systems refuse.
        with path.open("rb") as file, h5py.File(file, "r") as root:
            version = int(np.ravel(root.attrs["retrodict_format_version"])[0])
            stored = unpack(io.BytesIO(root[_ARCHIVE][:].tobytes())) if version <= FORMAT_VERSION else None
    except (OSError, KeyError, ValueError):
        raise ProblemError(
            f"{path} is not a posterior, or is damaged. Give the folder that `retrodict fit` wrote."
        ) from None
    if stored is None:
        raise ProblemError(f"{path} has format {version}, from a later retrodict. Upgrade to open it.")
    return load(stored, version, model)


def _write(place: Any, group: Group) -> None:
    """NetCDF-4 is HDF5 with a dimension scale on every axis. h5netcdf takes a millisecond for each variable."""
    place.attrs.update(group.attributes)
    scales = {}
    for name, labels in group.coordinates.items():
        scales[name] = _add(place, name, labels, group.units.get(name))
        scales[name].make_scale(name)
    for name, (dimensions, array) in group.variables.items():
        for dimension, size in zip(dimensions, array.shape, strict=True):
            if dimension not in scales:
                scales[dimension] = place.create_dataset(dimension, (size,), "f4")
                scales[dimension].make_scale(f"{_NO_COORDINATE}{size:10}")
        for axis, dimension in zip(_add(place, name, array, group.units.get(name)).dims, dimensions, strict=True):
            axis.attach_scale(scales[dimension])


def _add(place: Any, name: str, array: np.ndarray, unit: str | None) -> Any:
    import h5py

    # NetCDF has no booleans, so this is how xarray marks them.
    attributes = {"dtype": "bool"} if array.dtype == bool else {}
    kind = h5py.string_dtype() if array.dtype == object else "i1" if array.dtype == bool else array.dtype
    variable = place.create_dataset(name, data=array, dtype=kind)
    # Under `units`, xarray would take "days since 2020" for dates, and decode the numbers.
    variable.attrs.update(attributes | ({"unit": unit} if unit else {}))
    return variable
