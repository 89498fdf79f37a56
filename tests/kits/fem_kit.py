"""Meshes, and direct access to the finite elements at a chosen refinement."""

import meshio
import numpy as np
import skfem
from skfem.io.meshio import to_meshio

import retrodict as rd
from retrodict.fitting.run import set_up
from retrodict.likelihood.signature import Probe
from retrodict.runtime.context import Context

KINDS = {"line": skfem.MeshLine1, "triangle": skfem.MeshTri1, "quad": skfem.MeshQuad1}
KINDS |= {"tetra": skfem.MeshTet1, "hexahedron": skfem.MeshHex1}


def unit_mesh(path, kind, count=3, shaken=0.2):
    """The unit box, with its inner nodes moved at random."""
    dimension = KINDS[kind].elem.refdom.dim()
    mesh = to_meshio(KINDS[kind].init_tensor(*[np.linspace(0, 1, count + 1)] * dimension))
    points = mesh.points[:, :dimension]
    points += shaken / count * np.random.default_rng(0).uniform(-1, 1, points.shape) * (points % 1 > 0).all(1)[:, None]
    meshio.write(path, meshio.Mesh(np.pad(points, ((0, 0), (0, 3 - dimension))), mesh.cells))
    return str(path)


def layered_wall(path, change=lambda points, triangles: None):
    """0 < x < 1 is the part `left` and 1 < x < 2 `right`; the boundaries are `hot`, `cold` and `sides`."""
    mesh = skfem.MeshTri1.init_tensor(np.linspace(0, 2, 5), np.linspace(0, 1, 3))
    points, triangles = np.pad(mesh.p.T, ((0, 0), (0, 1))), mesh.t.T.copy()
    lines = mesh.facets.T[mesh.boundary_facets()]
    x, middles = points[lines, 0].mean(1), points[triangles, 0].mean(1)
    tags = [np.select([x == 0, x == 2], [1, 2], 3), np.where(middles < 1, 4, 5)]
    names = {
        name: np.array([tag, 1 + tag // 4]) for tag, name in enumerate(["hot", "cold", "sides", "left", "right"], 1)
    }
    change(points, triangles)
    data = {"gmsh:physical": tags, "gmsh:geometrical": tags}
    mesh = meshio.Mesh(points, [("line", lines), ("triangle", triangles)], cell_data=data, field_data=names)
    meshio.write(path, mesh, "gmsh22", binary=False)
    return str(path)


def solver_for(model, points, orders=None, **sections):
    """Bound to every state at the points, a column for each coordinate."""
    setup = set_up(rd.Problem(model=model, **sections))
    size, orders = len(next(iter(points.values()))), orders or (0,) * len(points)
    probes = [Probe(state, orders, points, size, "test") for state in setup.signature.outputs]
    return setup.model.bound(probes, setup, Context(workers=1))


def scattered(names, count=200, low=0.0, high=1.0):
    return dict(zip(names, np.random.default_rng(1).uniform(low, high, (len(names), count)), strict=True))


def error(solver, exact, refinement):
    """The root mean square, over the states and points."""
    return float(np.sqrt(np.mean((np.array(solver.answer({}, refinement))[:, 0] - exact) ** 2)))
