"""States and fields over their whole domain, summarised at the points of a grid or a mesh, for other programs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from retrodict.errors import ProblemError, choices, listing
from retrodict.extras import require
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import Columns, size_of
from retrodict.problem.settings import check_type
from retrodict.results.folder import check_replaceable
from retrodict.results.grids import coordinates_of, grid_over, other_conditions
from retrodict.results.inference_data import Group
from retrodict.results.prediction import predict_draws
from retrodict.results.quantities import Quantity, distributed, quantities
from retrodict.results.result import Result
from retrodict.results.storage import as_netcdf
from retrodict.results.summary import as_json, describe
from retrodict.results.units import unit_of
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import replacing

_POINTS_ALONG = {1: 401, 2: 101, 3: 25, 4: 13}
_MOST_VERTICES = 30_000  # Of a mesh that is refined for the file.
_MOST_DRAWS, _LEAST_DRAWS, _MOST_NUMBERS = 1000, 200, 2**24
_MARK = "retrodict_export"


def export(
    result: Result, path: Path, what: str | Sequence[str] | None, held: Mapping[str, Any], context: Context
) -> list[str]:
    """Write the file, and return remarks on what it holds. `held` gives conditions one value each."""
    setup, suffix = result.setup, path.suffix.lower()
    if suffix not in (".nc", ".vtu"):
        raise ProblemError(f"{path} has no known ending. Use .nc for xarray, or .vtu for ParaView.")
    check_replaceable(path, rb"(?s).{,8192}" + _MARK.encode())
    wanted = quantities(setup, what or [*setup.signature.outputs, *distributed(setup)])
    if not (what or wanted):
        raise ProblemError("This fit has no states or fields. For a formula's curve, use `retrodict predict`.")
    known = {name for quantity in wanted for name in quantity.needs}
    for name, value in held.items():
        if name not in known:
            raise ProblemError(f"Nothing that is exported depends on {name!r}.{choices(name, known) if known else ''}")
        if name in setup.signature.domain:
            check_type(value, float, f"The value of {name}")
    summaries = _Summaries(result, held, context)
    content = _netcdf(summaries, wanted) if suffix == ".nc" else _vtu(summaries, wanted, is_chosen=bool(what))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        if isinstance(content, bytes):
            scratch.write_bytes(content)
        else:
            content.write(scratch, "vtu")
            scratch.write_bytes(scratch.read_bytes().replace(b"<VTKFile", f"<!--{_MARK}-->\n<VTKFile".encode(), 1))
    return summaries.remarks


class _Summaries:
    def __init__(self, result: Result, held: Mapping[str, Any], context: Context) -> None:
        self.result, self.setup, self.held, self._context = result, result.setup, dict(held), context
        self.remarks: list[str] = []

    def hold(self, name: str, value: Any) -> None:
        if name not in self.held:
            self.held[name] = value
            self.remarks.append(f"{name} is held at {value}. To choose, write --set {name}=VALUE.")

    def at(self, wanted: Sequence[Quantity], points: Columns) -> dict[str, Floats]:
        """Each figure of each quantity, (point,)."""
        if not (size := size_of(points)):
            raise ProblemError("No point of the region has the values that are held. Choose others.")
        needed = [name for quantity in wanted for name in quantity.needs if name not in points]
        for name, value in other_conditions(self.setup, needed, self.held).items():
            self.hold(name, value)
        if lacking := sorted(set(needed) - set(self.held)):
            raise ProblemError(f"Give a value of {listing(lacking)}, as in --set {lacking[0]}=1.")
        columns = {name: np.full(size, self.held[name]) for name in needed} | dict(points)
        count = min(self.result.num_draws, int(np.clip(_MOST_NUMBERS // size, _LEAST_DRAWS, _MOST_DRAWS)))
        self._context.progress("Predicting", 0, None)
        try:
            found = predict_draws(self.result, count, wanted, columns, self._context)
        except ProblemError:  # A corner or a front that no mesh resolves should not cost the user the whole map.
            found = predict_draws(self.result, count, wanted, columns, replace(self._context, is_for_plot=True))
            self.remarks.append(
                "Some points, as at a corner or a front, could not be resolved. All are from the fit's own mesh."
            )
        return {f"{name}_{key}": x for name, draws in found.items() for key, x in describe(draws.curve).items()}


def _netcdf(summaries: _Summaries, wanted: Sequence[Quantity]) -> bytes:
    """On an even grid, with NaN outside the region. Quantities that share their coordinates share the solves."""
    setup, by_ranges = summaries.setup, dict[tuple[Any, ...], list[Quantity]]()
    for quantity in wanted:
        box = coordinates_of(setup, quantity)
        by_ranges.setdefault(tuple(item for item in box.items() if item[0] not in summaries.held), []).append(quantity)
    root = Group(attributes={_MARK: 1, "converged": int(summaries.result.summary["converged"])})
    for ranges, own in by_ranges.items():
        grid = grid_over(setup.model, dict(ranges), _POINTS_ALONG.get(len(ranges), 1), summaries.held)
        dimensions = [_dimension(root, setup, name, axis) for name, axis in grid.axes.items()]
        for name, x in summaries.at(own, grid.inside).items():
            key = name.replace("/", " per ")
            root.variables[key] = dimensions, grid.image(x).reshape(grid.mask.shape)
            root.units[key] = unit_of(setup.problem, name.rpartition("_")[0])
    root.attributes |= {f"held_{name}": as_json(value) for name, value in summaries.held.items()}
    return as_netcdf(root, {})


def _dimension(root: Group, setup: Setup, coordinate: str, axis: Floats) -> str:
    """A coordinate that has another range for another quantity gains a `_`."""
    name = coordinate
    while not np.array_equal(root.coordinates.setdefault(name, axis), axis):
        name += "_"
    root.units[name] = unit_of(setup.problem, coordinate)
    return name


def _vtu(summaries: _Summaries, wanted: Sequence[Quantity], is_chosen: bool) -> Any:
    """At the vertices of the model's mesh, or of an even grid, and at one time."""
    require("Writing a .vtu file", "meshio")
    import meshio

    from retrodict.models.fem.meshing import box_mesh
    from retrodict.models.meshes.reading import as_meshio

    setup = summaries.setup
    box = dict(setup.signature.domain) or coordinates_of(setup, wanted[0])
    for name in [name for name in box if name.lower() in ("t", "time") and len(box) > 1]:
        summaries.hold(name, box[name][1])
    space = {name: ends for name, ends in box.items() if name not in summaries.held}
    if not 1 <= len(space) <= 3:
        raise ProblemError(f"A .vtu file needs 1 to 3 coordinates, and there are {len(space)}. Write a .nc file.")
    mesh = setup.model.mesh(_MOST_VERTICES)
    if mesh is None or mesh.dimension != len(space):
        mesh = box_mesh([np.linspace(*ends, _POINTS_ALONG[len(space)]) for ends in space.values()])
    if not is_chosen:
        wanted = [quantity for quantity in wanted if set(coordinates_of(setup, quantity)) <= set(box)]
    points, cells = as_meshio(mesh)
    columns = dict(zip(space, points.T, strict=False))
    whole = np.column_stack(
        [columns[name] if name in space else np.full(len(points), summaries.held[name]) for name in box]
    )
    inside = setup.model.contains(whole)
    arrays = {}
    for name, x in summaries.at(wanted, {name: x[inside] for name, x in columns.items()}).items():
        key = escape(name, {'"': "&quot;"})  # meshio writes names into its XML as they are.
        arrays[key] = np.full(len(points), np.nan)
        arrays[key][inside] = x
    return meshio.Mesh(points, [cells], arrays)
