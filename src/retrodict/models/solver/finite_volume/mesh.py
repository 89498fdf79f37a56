"""A scheme on a mesh of one size: the sparse stencils that join its stages. Points run with the last axis fastest."""

import math
from collections.abc import Sequence
from functools import cache, reduce

import numpy as np
from scipy import sparse

from retrodict.language.arrays import Floats
from retrodict.language.tree import Apply, Name, Node
from retrodict.models.solver.finite_volume.axis import MeshAxis
from retrodict.models.solver.finite_volume.edges import EdgeRule, End
from retrodict.models.solver.finite_volume.reading import Reading
from retrodict.models.solver.finite_volume.scheme import Scheme, width_along
from retrodict.models.solver.shared.backend import Request
from retrodict.models.solver.shared.stages import Sparse, Stage, Wiring


class Mesh:
    """Its extras are the times of any jumps and then, for each axis, the cuts and the number one."""

    def __init__(self, scheme: Scheme, reading: Reading, axes: Sequence[MeshAxis], in_cells: Sequence[Stage]) -> None:
        """`in_cells` are the further stages that give a whole state."""
        self.scheme, self.form, self.reading, self.axes = scheme, scheme.form, reading, axes
        self.num_cells = math.prod(axis.size for axis in axes)
        whole = [scheme.first, scheme.rates[-1], *in_cells]
        counts = dict.fromkeys([*whole, reading.in_cells], self.num_cells)
        counts[reading.on_nodes] = math.prod(axis.num_layers * len(axis.nodes) for axis in axes)
        for index, (axis, edges) in enumerate(zip(axes, scheme.edges, strict=True)):
            across = self.num_cells // axis.size
            counts[scheme.fluxes[index]] = across * axis.num_layers * len(axis.faces)
            counts |= {rule.stage: across * len(self._layers(index, rule, rule.ends[0])) for rule in edges.rules}
        self._counts, self._offsets = counts, dict[Stage, int]()
        size = self._end = self.num_cells * len(self.form.components)
        for stage in (stage for stage in counts if stage not in whole):
            self._offsets[stage], self._end = self._end, self._end + counts[stage] * len(stage.results)
        self._on_nodes = cache(self._nodes_along)
        stencils = {stage: self._into_cells(stage) for stage in (*whole, reading.in_cells)}
        stencils[reading.on_nodes] = dict(zip(reading.on_nodes.gathered, map(self._padded, reading.trees), strict=True))
        for index, edges in enumerate(scheme.edges):
            stencils[scheme.fluxes[index]] = self._onto_faces(index)
            stencils |= {rule.stage: self._onto_edges(index, rule) for rule in edges.rules}
        for stencil in (stencil for each in stencils.values() for stencil in each.values()):
            stencil.eliminate_zeros()
        self.wiring = Wiring(size=size, num_points=counts, offsets=self._offsets, stencils=stencils)

    def interpolation(self, request: Request, points: np.ndarray, cuts: Sequence[Floats]) -> tuple[np.ndarray, Floats]:
        """Indices into the buffer and weights (draw or 1, point, entry). Each axis has cuts (draw or 1, point, cut)."""
        form, use_at, count = self.form, request.use_at[points], max(map(len, cuts))
        index, weight = np.zeros((count, len(points), 1), int), np.ones((count, len(points), 1))
        for name, axis, own in zip(form.axes, self.axes, cuts, strict=True):
            places = request.points[points, form.system.coordinates.index(name)]
            orders = np.array([form.order(use, name) for use in request.uses], int)[use_at]
            at, by = (np.empty((len(own), len(points), 1, axis.order + 2), kind) for kind in (int, float))
            for order in np.unique(orders).tolist():
                some = orders == order
                at[:, some, 0], by[:, some, 0] = axis.interpolation(own[:, some], places[some], order)
            index = (index[..., None] * axis.num_layers * len(axis.nodes) + at).reshape(count, len(points), -1)
            weight = (weight[..., None] * by).reshape(index.shape)
        first = self._offsets[self.reading.on_nodes] + np.array(self.reading.tree_of_use, int)[use_at, None]
        return first + index * len(self.reading.trees), weight

    def on_edges(self, state: str) -> np.ndarray:
        """Where the buffer holds a state's values on edges."""
        found = [
            self._edge_values(i, rule, state)
            for i, e in enumerate(self.scheme.edges)
            if state in e.states
            for rule in e.rules
        ]
        return np.concatenate([np.zeros(0, int), *(each.indices for each in found)])

    def _along(self, index: int, operator: Sparse) -> Sparse:
        """An operator of one axis, applied in every cell of the other."""
        return _product([operator if i == index else sparse.eye_array(a.size) for i, a in enumerate(self.axes)])

    def _picked(self, start: int, count: int, stride: int) -> Sparse:
        columns = start + stride * np.arange(count)
        return sparse.csr_array((np.ones(count), columns, np.arange(count + 1)), shape=(count, self._end))

    def _result(self, stage: Stage, index: int) -> Sparse:
        return self._picked(self._offsets[stage] + index, self._counts[stage], len(stage.results))

    def _component(self, component: Node) -> Sparse:
        components: Sequence[Node] = self.form.components
        return self._picked(components.index(component), self.num_cells, len(components))

    def _edge_values(self, index: int, rule: EdgeRule, state: str) -> Sparse:
        return self._result(rule.stage, self.scheme.edges[index].states.index(state))

    def _layers(self, index: int, rule: EdgeRule, end: End) -> np.ndarray:
        """Those that have one of a rule's ends, in the order of its points."""
        layers = np.arange(self.axes[index].num_layers)
        if len(rule.ends) == 1:
            return layers[:1] if end.outward < 0 else layers[-1:]
        below = layers if self.scheme.edges[index].periodic else layers[:-1]
        return below if end.outward > 0 else (below + 1) % len(layers)

    def _edge_terms(self, index: int, state: str) -> list[tuple[Sparse, Sparse]]:
        """What puts values on the edges along an axis, and the values; nothing if the state has no rule there."""
        axis, edges = self.axes[index], self.scheme.edges[index]
        return [
            (axis.end_nodes(self._layers(index, rule, end), end.outward), self._edge_values(index, rule, state))
            for rule in (edges.rules if state in edges.states else [])
            for end in rule.ends
        ]

    def _nodes_along(self, index: int, state: str) -> Sparse:
        axis, terms = self.axes[index], self._edge_terms(index, state)
        padded = self._along(index, axis.padded(0 if terms else axis.order + 1))
        cells = padded @ self._component(self.form.system.state(state))
        return sum((self._along(index, put) @ values for put, values in terms), cells)

    def _padded(self, tree: Node) -> Sparse:
        """On the nodes of every axis. Edges that no rule gives, and corners, are extrapolated."""
        in_cells, extrapolated = self.reading.in_cells, [axis.padded(axis.order + 1) for axis in self.axes]
        if tree in self.reading.computed:
            return _product(extrapolated) @ self._result(in_cells, self.reading.computed.index(tree))
        assert isinstance(tree, Apply)
        if any(tree.orders):
            return _product(extrapolated) @ self._component(tree)
        found = self._on_nodes(0, tree.name)
        if len(self.axes) == 1:
            return found
        terms = self._edge_terms(1, tree.name)
        second = self.axes[1].padded() if terms else extrapolated[1]
        found = _product([sparse.eye_array(extrapolated[0].shape[0]), second]) @ found
        return sum((_product([extrapolated[0], put]) @ values for put, values in terms), found)

    def _places(self, index: int | None = None, counts: Floats | None = None) -> dict[Node, Sparse]:
        """The coordinates and the cells' widths at the centres, or at other places in each layer of one axis."""
        along = [counts if i == index and counts is not None else axis.centres for i, axis in enumerate(self.axes)]
        sizes = [axis.num_layers * len(each) for axis, each in zip(self.axes, along, strict=True)]
        starts = np.cumsum([len(self.form.system.jumps), *(axis.num_layers + 2 for axis in self.axes)])
        found: dict[Node, Sparse] = {}
        for i, (name, axis) in enumerate(zip(self.form.axes, self.axes, strict=True)):
            margin = 16 * np.spacing(np.abs(self.form.system.geometry.domain[name]).max())
            spread = _product([sparse.eye_array(n) if j == i else np.ones((n, 1)) for j, n in enumerate(sizes)])
            own = sparse.eye_array(axis.num_layers + 2, starts[-1], k=starts[i], format="csr")
            found[Name(name)] = spread @ axis.coordinates(along[i], margin) @ own
            found[width_along(name)] = spread @ axis.widths(len(along[i])) @ own
        return found

    def _into_cells(self, stage: Stage) -> dict[Node, Sparse]:
        found = self._places()
        for index, (axis, fluxes) in enumerate(zip(self.axes, self.form.fluxes.values(), strict=True)):
            for number, name in enumerate(fluxes):
                if name in stage.gathered:
                    flux = self._result(self.scheme.fluxes[index], number)
                    found[name] = self._along(index, axis.divergence()) @ flux
        return found

    def _onto_faces(self, index: int) -> dict[Node, Sparse]:
        axis, found = self.axes[index], self._places(index, self.axes[index].faces)
        for name in self.scheme.fluxes[index].gathered:
            use = self.scheme.on_faces[name]
            order, upwind = self.form.order(use, self.form.axes[index]), self.scheme.edges[index].upwind.get(use.name)
            if across := sum(use.orders) - order:
                other = 1 - index
                cells = self._along(other, self.axes[other].to_centres(across)) @ self._on_nodes(other, use.name)
                nodes = self._along(index, axis.padded(axis.order)) @ cells
            else:
                nodes = self._on_nodes(index, use.name)
            found[name] = self._along(index, axis.to_faces(order, upwind)) @ nodes
        return found

    def _onto_edges(self, index: int, rule: EdgeRule) -> dict[Node, Sparse]:
        axis, name, found = self.axes[index], self.form.axes[index], dict[Node, Sparse]()
        for end in rule.ends:
            layers = self._layers(index, rule, end)
            chosen = self._along(index, sparse.eye_array(axis.num_layers, format="csr")[layers])
            places = self._places(index, np.array([axis.num_cells * (end.outward > 0)], float))
            found |= {node: chosen @ stencil for node, stencil in places.items()}
            found[end.place], found[end.width] = found[Name(name)], found[width_along(name)]
            for node, (state, weights) in end.sums.items():
                cells = self._component(self.form.system.state(state))
                found[node] = self._along(index, axis.near_ends(layers, end.outward, weights)) @ cells
        return {node: found[node] for node in (*rule.stage.gathered, *rule.stage.placed)}


def _product(operators: Sequence[Sparse]) -> Sparse:
    return sparse.csr_array(reduce(lambda a, b: sparse.kron(a, b, format="coo"), map(sparse.coo_array, operators)))
