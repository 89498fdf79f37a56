"""posterior.nc: groups that ArviZ reads, beside one archive from which retrodict rebuilds the whole result."""

import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.problem.problem import Problem
from retrodict.results.result import Result
from retrodict.results.schema import FORMAT_VERSION, dump, load
from retrodict.runtime.serialisation import pack, unpack

POSTERIOR_FILE = "posterior.nc"
_ARCHIVE = "retrodict_archive"
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


def encode(result: Result) -> bytes:
    """The file's bytes. They are built in memory because HDF5 does not survive a full disk."""
    import h5netcdf

    archive, file = io.BytesIO(), io.BytesIO()
    pack(dump(result), archive)
    with h5netcdf.File(file, "w") as root:
        root.attrs["retrodict_format_version"] = FORMAT_VERSION
        _add(root, _ARCHIVE, ["byte"], np.frombuffer(archive.getbuffer(), np.uint8))
        _add_posterior(root.create_group("posterior"), result)
        _add_observed(root.create_group("observed_data"), result)
    return file.getvalue()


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


def _add_posterior(group: Any, result: Result) -> None:
    shape = (result.summary["num_chains"], result.num_draws // result.summary["num_chains"])
    group.attrs["inference_library"] = "retrodict"
    for name, size in zip(("chain", "draw"), shape, strict=True):
        _add(group, name, [name], np.arange(size))
    variables = {name: draws for name, draws in result.reported.items() if "[" not in name}
    families: dict[str, dict[str, np.ndarray]] = {}
    for label, draws in result.reported.items():
        if label not in variables:
            name, _, member = label.partition("[")
            families.setdefault(name, {})[member[:-1]] = draws
    taken = {"chain", "draw"}
    names = _distinct([*variables, *families], taken)
    for name, draws in zip(names, variables.values(), strict=False):
        _add(group, name, ["chain", "draw"], draws)
    names = names[len(variables) :]
    axes = _distinct([f"{name}_group" for name in names], taken)
    for name, axis, members in zip(names, axes, families.values(), strict=True):
        _add(group, axis, [axis], np.array([_UNSTORABLE.sub("_", member) for member in members], object))
        _add(group, name, ["chain", "draw", axis], np.stack(list(members.values()), axis=-1))


def _add_observed(group: Any, result: Result) -> None:
    observations, names, taken = result.setup.likelihood.observations, list[str](), set[str]()
    for o in observations:
        name = o.name.replace("/", " per ")
        names.append(f"{name}_{len(names)}" if name in names else name)
    names = _distinct(names, taken)
    for o, name, axis in zip(observations, names, _distinct([f"{name}_reading" for name in names], taken), strict=True):
        _add(group, name, [axis], o.observed)


def _distinct(wanted: Sequence[str], taken: set[str]) -> list[str]:
    """Names that NetCDF allows, which join `taken`. Variables and dimensions share them, so a clash adds a `_`."""
    names, asked = [], set(wanted)
    for original in wanted:
        name = _UNSTORABLE.sub("_", original).replace("/", " per ").replace("_nc4_non_coord_", "_nc4_")
        while name in taken or name in ("", ".") or (name != original and name in asked):
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def _add(group: Any, name: str, dimensions: list[str], array: np.ndarray) -> None:
    import h5py

    for dimension, size in zip(dimensions, array.shape, strict=True):
        if dimension not in group.dimensions:
            group.dimensions[dimension] = size
    group.create_variable(name, dimensions, h5py.string_dtype() if array.dtype == object else array.dtype, data=array)
