"""From a file that meshio reads to a checked mesh, by way of plain data that a stored posterior keeps."""

import io
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import skfem

from retrodict.errors import ProblemError, listing
from retrodict.extras import require
from retrodict.language.arrays import Floats
from retrodict.models.meshes.elements import lagrange
from retrodict.models.meshes.mesh import Mesh
from retrodict.numerics.rows import members, number_rows
from retrodict.runtime.serialisation import State

if TYPE_CHECKING:
    import meshio

MAX_FILE_BYTES = 100_000_000
MAX_CELLS = {1: 100_000, 2: 500_000, 3: 150_000}
_TOPOLOGIES = {
    **dict.fromkeys(("line", "line3"), skfem.MeshLine1),
    **dict.fromkeys(("triangle", "triangle6"), skfem.MeshTri1),
    **dict.fromkeys(("quad", "quad9"), skfem.MeshQuad1),
    **dict.fromkeys(("tetra", "tetra10"), skfem.MeshTet1),
    **dict.fromkeys(("hexahedron", "hexahedron27"), skfem.MeshHex1),
}
_FEW_CELLS = 64  # Each of so few may be a part of its own.
_AGAIN = "Generate the mesh again."


def read_mesh_file(path: Path) -> State:
    """Its `points`, its `cells` of one `kind`, the cells of each of its `parts`, and its `boundaries` by vertices."""
    require("Reading a mesh file", "meshio")
    import meshio

    if not path.is_file():
        raise ProblemError("There is no such file. A path starts from the problem file's folder.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ProblemError(f"The file is past the limit of {MAX_FILE_BYTES // 10**6} MB. Make a coarser mesh.")
    try:
        # meshio prints its complaints and exits, and its parsers raise whatever a damaged file leads them to.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return _plain(meshio.read(path))
    except ProblemError:
        raise
    except ImportError as error:
        raise ProblemError(f"Reading this format needs the package {error.name}. Install it with pip.") from None
    except (Exception, SystemExit):
        raise ProblemError(
            "The file is damaged, or is not in the format that its ending names. Export it again, as .msh or .vtu."
        ) from None


def _plain(file: "meshio.Mesh") -> State:
    dimension = max((block.dim for block in file.cells if len(block)), default=0)
    blocks = [i for i, block in enumerate(file.cells) if block.dim == dimension and len(block)]
    kinds = sorted({file.cells[i].type for i in blocks})
    if len(kinds) != 1 or kinds[0] not in _TOPOLOGIES:
        raise ProblemError(
            f"The mesh has {'cells of the kind ' + listing(kinds) if dimension else 'no cells'}. "
            f"Make it of just one of {listing(_TOPOLOGIES)}."
        )
    cells = np.concatenate([file.cells[i].data for i in blocks]).astype(np.int64)
    if len(cells) > MAX_CELLS[dimension]:
        raise ProblemError(
            f"The mesh has {len(cells):,} cells, past the limit of {MAX_CELLS[dimension]:,}. Make a coarser one."
        )
    starts = dict(zip(blocks, np.cumsum([0, *(len(file.cells[i]) for i in blocks)]), strict=False))
    parts: dict[str, np.ndarray] = {}
    boundaries: dict[str, np.ndarray] = {}
    refdom = _TOPOLOGIES[kinds[0]].elem.refdom
    for name, index, chosen in _named_cells(file):
        if index in starts:
            parts[name] = np.append(parts.get(name, chosen[:0]), starts[index] + chosen)
        elif file.cells[index].dim == dimension - 1:
            corners = file.cells[index].data[chosen, : refdom.brefdom.nnodes or 1]
            boundaries[name] = np.concatenate([boundaries.get(name, corners[:0]), corners])
    sets = {str(name): np.asarray(nodes, np.int64) for name, nodes in file.point_sets.items()}
    named = {"parts": parts, "boundaries": sets | boundaries}
    return {"points": np.asarray(file.points, float), "cells": cells, "kind": kinds[0]} | named


def _named_cells(file: "meshio.Mesh") -> Iterator[tuple[str, int, np.ndarray]]:
    """Each name, a block of cells, and those of the block that have the name. A bare number n is called tag_n."""
    sets = {name: blocks for name, blocks in file.cell_sets.items() if not name.startswith("gmsh:")}
    for name, blocks in sets.items():
        for index, chosen in enumerate(blocks):
            if chosen is not None and len(chosen):
                yield str(name), index, np.asarray(chosen, np.int64)
    names = {tuple(np.ravel(numbers)[:2].tolist()): name for name, numbers in file.field_data.items()}
    for index, tags in enumerate(
        file.cell_data.get("gmsh:physical") or next(filter(_are_tags, file.cell_data.values()), [])
    ):
        for tag, chosen in members(np.asarray(tags, np.int64)).items():
            if (name := names.get((tag, file.cells[index].dim), f"tag_{tag}")) not in sets:
                yield name, index, chosen


def _are_tags(blocks: list[np.ndarray]) -> bool:
    """Whole numbers that cells share, unlike the number that ParaView gives to each."""
    if not blocks or not all(block.dtype.kind in "iu" and block.ndim == 1 for block in blocks):
        return False
    numbers = np.concatenate(blocks)
    return len(numbers) <= _FEW_CELLS or len(np.unique(numbers)) < len(numbers)


def checked_mesh(plain: State) -> Mesh:
    """From what `read_mesh_file` gives."""
    points, cells, kind = plain["points"], plain["cells"], _TOPOLOGIES[plain["kind"]]
    refdom = kind.elem.refdom
    if cells.min() < 0 or cells.max() >= len(points) or not np.isfinite(points[cells]).all():
        raise ProblemError(f"The mesh is damaged: a cell has a node that is missing, or is not a number. {_AGAIN}")
    spans = np.ptp(points[np.unique(cells)], axis=0)
    if len(spans) < refdom.dim() or (spans[refdom.dim() :] > 1e-9 * spans.max()).any():
        place = ["along x", "in the plane of x and y", "in x, y and z"][refdom.dim() - 1]
        raise ProblemError(f"The cells of this mesh must lie {place}. Turn it, or mesh the volume and not its surface.")
    # Gmsh repeats a cell for each part that it is in.
    codes, first = number_rows(list(np.sort(cells[:, : refdom.nnodes], axis=1).T), len(cells))
    places, cells = np.argsort(np.argsort(first))[codes], cells[np.sort(first)]
    cells = cells[:, np.argsort(_hexahedron_order())[: cells.shape[1]]] if kind is skfem.MeshHex1 else cells
    used, corners = np.unique(cells[:, : refdom.nnodes], return_inverse=True)
    points, corners = points[:, : refdom.dim()], corners.reshape(len(cells), -1)
    topology = kind(np.ascontiguousarray(points[used].T), np.ascontiguousarray(corners.T), sort_t=False)
    facets = used[topology.facets.T]
    boundaries = {name: _facets_of(named, facets, topology) for name, named in plain["boundaries"].items()}
    mesh = Mesh(
        topology,
        {name: np.unique(places[chosen]) for name, chosen in plain["parts"].items()},
        {name: found for name, found in boundaries.items() if len(found)},
        points[cells] if cells.shape[1] > refdom.nnodes else None,
    )
    check_cells(mesh)
    return mesh


def as_meshio(mesh: Mesh) -> tuple[Floats, tuple[str, np.ndarray]]:
    """The vertices in three coordinates, and the kind and the corners of the cells."""
    kind = next(name for name, topology in _TOPOLOGIES.items() if isinstance(mesh.topology, topology))
    points, cells = np.zeros((mesh.topology.p.shape[1], 3)), mesh.topology.t.T
    points[cells, : mesh.dimension] = mesh.nodes[:, : cells.shape[1]]
    return points, (kind, cells[:, _hexahedron_order()[:8]] if kind == "hexahedron" else cells)


def _hexahedron_order() -> list[int]:
    """scikit-fem's index of each of meshio's nodes."""
    require("A mesh of hexahedra", "meshio")
    from skfem.io.meshio import HEX_MAPPING

    return HEX_MAPPING


def _facets_of(named: np.ndarray, facets: np.ndarray, topology: skfem.Mesh) -> np.ndarray:
    """From rows of vertices, or from a set of nodes, which stands for the outer facets that it covers."""
    if named.ndim == 1:
        return np.flatnonzero(np.isin(facets, named).all(1) & (topology.f2t[1] < 0))
    if named.shape[1] != facets.shape[1]:
        return np.zeros(0, int)
    both = np.sort(np.concatenate([facets, named]), axis=1)
    codes = number_rows(list(both.T), len(both))[0]
    return np.flatnonzero(np.isin(codes[: len(facets)], codes[len(facets) :]))


def check_cells(mesh: Mesh) -> None:
    """Cells may be numbered either way round, but must have volume, and meet face to face without overlap."""
    topology, middles = mesh.topology, mesh.nodes.mean(1)
    volumes = np.linalg.det(mesh.mapped(slice(None), lagrange(mesh.refdom, 1 + (mesh.curved is not None)).doflocs)[1])
    least = 1e-10 * np.ptp(mesh.nodes, axis=1).prod(1)
    _refuse((volumes * np.sign(volumes[:, :1])).min(1) <= least, middles, "A cell is inverted or flat")
    every = mesh.facet_middles(np.arange(topology.facets.shape[1]))
    points, normals = every.points[:, 0], every.normals[:, 0]
    _refuse(np.bincount(topology.t2f.ravel()) > 2, points, "More than two cells share a side")
    inner = topology.f2t[1] >= 0
    ahead = ((middles[topology.f2t[1]] - points) * normals).sum(1)
    _refuse(inner & (ahead <= 0), points, "A cell is inverted, and overlaps its neighbour,")
    depths = ((points - middles[every.cells]) * normals).sum(1, keepdims=True)
    is_covered = mesh.locate((points + 1e-3 * depths * normals)[~inner], reach=1e-13).cells >= 0
    fault = "Cells touch or overlap without sharing their nodes"
    _refuse(is_covered, points[~inner], fault, "Merge the nodes, as with Coherence in Gmsh.")


def _refuse(is_faulty: np.ndarray, points: Floats, fault: str, remedy: str = _AGAIN) -> None:
    if is_faulty.any():
        place = ", ".join(f"{name} = {x:.4g}" for name, x in zip("xyz", points[is_faulty.argmax()], strict=False))
        raise ProblemError(f"{fault} near {place}. {remedy}")
