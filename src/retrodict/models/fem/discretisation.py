"""A weak form on one space: where each condition holds, how the unknowns are numbered, and the matrix's pattern."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from retrodict.language.algebra import differentiate
from retrodict.language.program import Program
from retrodict.language.resolver import PART
from retrodict.language.tree import ZERO, Name, Node, Number, names_in
from retrodict.models.equations.mesh_geometry import facets_on, is_at
from retrodict.models.equations.statements import normal_name
from retrodict.models.fem.space import Patch, Space
from retrodict.models.fem.sparse_lu import Pattern
from retrodict.models.fem.weak_form import Condition, Integrands, WeakForm
from retrodict.models.solver.shared.form import Unsolvable
from retrodict.numerics.rows import Columns, members, number_rows


@dataclass(frozen=True, eq=False)
class Integral:
    patch: Patch
    integrands: Integrands


class Discretisation:
    """A vector has a row for each state at each node. The free ones come first, in the order of elimination."""

    def __init__(self, form: WeakForm, space: Space) -> None:
        self.form, self.space, self._mesh = form, space, space.mesh
        self._facets = {condition: self._facets_of(condition) for condition in form.conditions}
        self._on_boundary = list(self._boundary_integrals())
        self._held = {c: self._nodes_of(c) for c in form.conditions if c.state is not None}
        self._is_free = np.ones((len(form.system.states), space.size), bool)
        for condition, nodes in self._held.items():
            self._is_free[condition.state, space.nodes[nodes]] = False
        self.size, self.num_free = self._is_free.size, int(self._is_free.sum())

    @cached_property
    def residual(self) -> list[Integral]:
        return [Integral(self.space.interior, self.form.interior), *self._on_boundary]

    @cached_property
    def boundary_values(self) -> list[Integral]:
        """Where two conditions meet, a node gets their mean."""
        held = self._held
        counts = {c.state: np.sum([nodes for o, nodes in held.items() if o.state == c.state], axis=0) for c in held}
        return [
            Integral(self.space.at_nodes(nodes, counts[c.state]), {(c.state or 0, 0): c.value})
            for c, nodes in held.items()
            if c.value is not ZERO and nodes.any()
        ]

    @cached_property
    def initial_values(self) -> list[Integral]:
        """For each time derivative."""
        every = np.ones(self.space.nodes.shape, bool)
        patch = self.space.at_nodes(every, every)
        return [Integral(patch, {(state, 0): node for state, node in own.items()}) for own in self.form.initial]

    def columns(self, cells: np.ndarray, points: np.ndarray) -> Columns:
        """The coordinates, and the name of the part, at points (piece, point, axis)."""
        found = dict(zip(self.form.space, points.reshape(-1, points.shape[-1]).T, strict=True))
        return found | ({PART: np.repeat(self._mesh.labels[cells], points.shape[1])} if self.form.uses_parts else {})

    def jacobian(self, integrands: Integrands) -> dict[tuple[int, int, int, int, int], Node]:
        """Their derivatives. Each key is an integrand's, then the same for a state, and then its order in time."""
        system, found = self.form.system, {}
        for key, node in integrands.items():
            for use in system.uses(node):
                in_time, index = self.form.orders(use)
                found[*key, system.states.index(use.name), index, in_time] = differentiate(node, use)
        return {key: node for key, node in found.items() if node is not ZERO}

    @cached_property
    def jacobian_is_constant(self) -> bool:
        """Over the steps of a solve, but for their length."""
        nodes = [node for integral in self.residual for node in self.jacobian(integral.integrands).values()]
        return self.form.is_linear and self.form.time not in names_in(*nodes)

    @cached_property
    def pattern(self) -> Pattern:
        jacobians, count = [self.jacobian(integral.integrands) for integral in self.residual], len(self._is_free)
        is_symmetric = all(
            each.get((s, j, e, i, k)) is node for each in jacobians for (e, i, s, j, k), node in each.items()
        )
        coupled = np.eye(count)
        for equation, _, state, *_ in itertools.chain(*jacobians):
            coupled[equation, state] = coupled[state, equation] = 1
        nodes, free = self.space.nodes, np.flatnonzero(self._is_free)
        cells = sparse.csr_array((np.ones(nodes.size), nodes.ravel(), np.arange(len(nodes) + 1) * nodes.shape[1]))
        links = sparse.kron(sparse.csr_array(coupled), cells.T @ cells, format="csr")
        return Pattern(sparse.csc_array(links[free][:, free]), is_symmetric)

    @cached_property
    def rows(self) -> np.ndarray:
        """(state, node)"""
        rows = np.empty(self._is_free.shape, np.int64)
        rows[self._is_free], rows[~self._is_free] = self.pattern.places, np.arange(self.num_free, self.size)
        return rows

    def _facets_of(self, condition: Condition) -> np.ndarray:
        mesh, found = self._mesh, []
        for face in condition.faces:
            facets = facets_on(face, mesh, self.form.space)
            # Of a shape that cuts the region, only the part that bounds it counts.
            is_cut = face.shape and not self.form.system.mesh_file
            found.append(np.intersect1d(facets, mesh.outer_facets) if is_cut else facets)
        facets = np.unique(np.concatenate(found))
        if condition.state is None and not (len(facets) and np.isin(facets, mesh.outer_facets).all()):
            raise Unsolvable(f"{condition.line} gives a flux at a place that is not a side of the region")
        middles = mesh.facet_middles(facets)
        holds = Program([condition.test])(self.columns(middles.cells, middles.points))[0]
        return facets[np.broadcast_to(holds, len(facets)) != 0]

    def _nodes_of(self, condition: Condition) -> np.ndarray:
        nodes = self.space.nodes_of(self._facets[condition])
        for face in [face for face in condition.faces if len(face.fixed) + bool(face.shape) > 1]:
            on_shape = self.space.nodes_of(self._mesh.boundaries.get(face.shape or "", self._mesh.outer_facets))
            nodes |= is_at(face, self.space.node_points, self._mesh, self.form.space) & (on_shape | (not face.shape))
        if not nodes.any() and isinstance(condition.test, Number):
            raise Unsolvable(f"the mesh has no side or node at the place of {condition.line}")
        return nodes

    def _boundary_integrals(self) -> Iterator[Integral]:
        """One for each set of conditions that some outer facets share."""
        outer, conditions = self._mesh.outer_facets, self.form.conditions
        applies = [np.isin(outer, self._facets[condition]) for condition in conditions]
        for chosen in members(number_rows(applies, len(outer))[0]).values():
            patch = self.space.on_facets(outer[chosen])
            assert patch.normals is not None
            normal: dict[Node, Node] = {
                Name(normal_name(name)): Number(round(float(n[0, 0]), 12) + 0.0)
                for name, n in zip(self.form.space, patch.normals.T, strict=True)
                if np.ptp(n) < 1e-12
            }
            own = [condition for condition, holds in zip(conditions, applies, strict=True) if holds[chosen[0]]]
            if integrands := self.form.boundary(own, normal, self._where(outer[chosen[0]])):
                yield Integral(patch, integrands)

    def _where(self, facet: int) -> str:
        point = self._mesh.facet_middles(np.array([facet])).points[0, 0]
        place = ", ".join(f"{name} = {x:.4g}" for name, x in zip(self.form.space, point, strict=True))
        name = next((f" {name!r}" for name, facets in self._mesh.boundaries.items() if facet in facets), "")
        return f"on the boundary{name} near {place}"
