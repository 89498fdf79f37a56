"""posterior.nc: groups that ArviZ reads, beside one archive from which retrodict rebuilds the whole result."""

import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.core import plain
from retrodict.core.context import Context
from retrodict.core.dataset import Dataset
from retrodict.core.model import Forward, Model, Probe
from retrodict.core.problem import Problem
from retrodict.core.setup import Setup, assemble
from retrodict.errors import ProblemError
from retrodict.models.kinds import build_model
from retrodict.results.result import Result

FORMAT_VERSION = 2
POSTERIOR_FILE = "posterior.nc"
_ARCHIVE = "retrodict_archive"
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


class AbsentModel(Model):
    """Stands in for a function or command, which opening a posterior must never run."""

    runs_user_code = True

    def __init__(self, signature: dict[str, Any]) -> None:
        self.outputs, self.conditions = tuple(signature["outputs"]), tuple(signature["conditions"])
        self.parameters = frozenset(signature["parameters"])
        self._state = signature["state"]

    def state(self) -> plain.State:
        return self._state

    def at(self, probes: Sequence[Probe], setup: Setup, context: Context) -> Forward:
        if not probes:
            return lambda values, xp: []
        raise ProblemError(
            "This needs the model, which is a program, and a stored posterior runs none by itself. Name it: "
            "--problem FILE on the command line, or rd.load(folder, model=...) with the function or the problem file."
        )


def encode(result: Result) -> bytes:
    """The file's bytes. They are built in memory because HDF5 does not survive a full disk."""
    import h5netcdf

    archive, file = io.BytesIO(), io.BytesIO()
    plain.pack(_contents(result), archive)
    with h5netcdf.File(file, "w") as root:
        root.attrs["retrodict_format_version"] = FORMAT_VERSION
        _add(root, _ARCHIVE, ["byte"], np.frombuffer(archive.getbuffer(), np.uint8))
        _add_posterior(root.create_group("posterior"), result)
        _add_observed(root.create_group("observed_data"), result)
    return file.getvalue()


def read_result(path: Path, model: Callable[..., Any] | Problem | None = None) -> Result:
    """`model` supplies a function or command, or the folder that a table of runs lies in."""
    stored = _read_archive(path / POSTERIOR_FILE if path.is_dir() else path)
    problem = Problem(**stored["problem"])
    if isinstance(model, Problem):
        problem = problem.replace(model=model.model, folder=model.folder)
    elif model:
        problem = problem.replace(model={**problem.model, "function": model})
    signature = stored["model"]
    # The kind is judged from the problem, never from a flag in the file, which anyone could have written.
    is_program = model is None and not {"function", "command"}.isdisjoint(problem.model)
    rebuilt = AbsentModel(signature) if is_program else build_model(problem)
    rebuilt.restore(signature["state"])
    if (set(rebuilt.conditions), rebuilt.parameters) != (set(signature["conditions"]), set(signature["parameters"])):
        raise ProblemError(
            f"The model given is not the one that {path} was fitted with, which took "
            f"{', '.join(signature['parameters'] + signature['conditions'])}. Pass that one."
        )
    datasets = [Dataset(**dataset) for dataset in stored["datasets"]]
    setup = assemble(problem, rebuilt, datasets, {name: Dataset(**table) for name, table in stored["inputs"].items()})
    return Result(setup=setup, **stored["result"])


def problem_contents(setup: Setup) -> plain.State:
    return {
        "problem": setup.problem.stated(),
        "datasets": [vars(dataset) for dataset in setup.datasets],
        "inputs": {name: vars(table) for name, table in setup.input_tables.items()},
    }


def _contents(result: Result) -> plain.State:
    model = result.setup.model
    signature = {"outputs": model.outputs, "conditions": model.conditions, "parameters": sorted(model.parameters)}
    return problem_contents(result.setup) | {
        "model": signature | {"state": model.state()},
        "result": {name: value for name, value in vars(result).items() if name != "setup"},
    }


def _read_archive(path: Path) -> plain.State:
    import h5py

    if not path.is_file():
        raise ProblemError(f"There is no posterior at {path}. Give the folder that `retrodict fit` wrote.")
    try:
        # Given a path, HDF5 would lock the file, which some network file systems refuse.
        with path.open("rb") as file, h5py.File(file, "r") as root:
            version = int(np.ravel(root.attrs["retrodict_format_version"])[0])
            stored = plain.unpack(io.BytesIO(root[_ARCHIVE][:].tobytes())) if version <= FORMAT_VERSION else None
    except (OSError, KeyError, ValueError):
        raise ProblemError(
            f"{path} is not a posterior, or is damaged. Give the folder that `retrodict fit` wrote."
        ) from None
    if stored is None:
        raise ProblemError(f"{path} has format {version}, from a later retrodict. Upgrade to open it.")
    return stored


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
