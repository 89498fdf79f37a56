"""Cell-centred finite volumes of second order: from values in the cells to the rates there, and to values anywhere."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.language.printer import show
from retrodict.language.tree import ZERO, Apply, Name, Node, walk
from retrodict.models.solver.finite_volume.axis import MeshAxis, extrapolated
from retrodict.models.solver.finite_volume.edges import EdgeRule, Edges
from retrodict.models.solver.shared.batch import Staged, StateQuery, interleave
from retrodict.models.solver.shared.form import Form, Unsolvable
from retrodict.models.solver.stepping.initial_conditions import InitialConditions
from retrodict.models.solver.stepping.semi_discrete import SemiDiscrete

Pair: TypeAlias = tuple[Floats, Floats]


class Scheme:
    """What does not depend on the values or on the number of cells."""

    def __init__(self, form: Form) -> None:
        self.form, system = form, form.system
        self.edges = [Edges(form, axis, bool(system.steps(system.roots, axis))) for axis in form.axes]
        self.initial_values = _initial_values(form) if form.time else [ZERO] * len(form.components)
        self.flux_uses = [form.uses(*fluxes.values()) for fluxes in form.fluxes.values()]
        self.fluxes = [
            Staged(list(fluxes.values()), [form.clock, *uses], list(map(Name, form.axes)))
            for fluxes, uses in zip(form.fluxes.values(), self.flux_uses, strict=True)
        ]
        self.mixed = any(self.across(index, use) for index, uses in enumerate(self.flux_uses) for use in uses)

    def across(self, index: int, use: Apply) -> bool:
        """Whether the use is a derivative along the other axis."""
        return any(use.orders) and not self.form.order(use, self.form.axes[index])


def _initial_values(form: Form) -> list[Node]:
    initial = InitialConditions(form)
    if not initial.is_explicit:
        wanted = ", ".join(map(show, form.components))
        raise Unsolvable(f"the conditions at the start of {form.time} do not give {wanted} directly")
    return initial.values


@dataclass(frozen=True, eq=False)
class Volumes(SemiDiscrete):
    """A scheme on a mesh, for a batch. The state runs cell after cell, and within each, component after component."""

    scheme: Scheme
    axes: Sequence[MeshAxis]

    def select(self, index: Array) -> "Volumes":
        return replace(self, batch=self.batch.select(index), axes=[axis.select(index) for axis in self.axes])

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @cached_property
    def num_cells(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.num_cells * len(self.form.components)

    @property
    def reach(self) -> list[int]:
        """How many cells away along each axis a value can affect a rate."""
        return [1 + bool(edges.joint) + bool(edges.upwind) for edges in self.scheme.edges]

    @cached_property
    def position(self) -> np.ndarray:
        """Where each cell lies in the state. A periodic axis is folded in two, so that its ends are neighbours."""
        along = []
        for size, edges in zip(self.shape, self.scheme.edges, strict=True):
            cell = np.arange(size)
            along.append(np.minimum(2 * cell, 2 * (size - cell) - 1) if edges.periodic else cell)
        return np.ravel_multi_index(np.ix_(*along), self.shape).ravel()

    @property
    def band(self) -> int:
        spans = [
            reach * (1 + edges.periodic) * math.prod(self.shape[index + 1 :])
            for index, (reach, edges) in enumerate(zip(self.reach, self.scheme.edges, strict=True))
        ]
        return len(self.form.components) * (1 + (sum(spans) if self.scheme.mixed else max(spans))) - 1

    @cached_property
    def _cell_at(self) -> np.ndarray | None:
        return np.argsort(self.position) if any(edges.periodic for edges in self.scheme.edges) else None

    @cached_property
    def first_state(self) -> Floats:
        blank = np.zeros((len(self.batch), self.size))
        return self._join(self._evaluator(self.scheme.initial_values)(self.form.start, blank))

    def read(self, times: Floats, states: Floats, queries: Sequence[StateQuery]) -> list[Floats]:
        form, (num_lanes, num_times, _) = self.form, states.shape
        each = self.select(np.repeat(np.arange(num_lanes), num_times))
        clock, states = np.tile(times, num_lanes)[:, None], states.reshape(num_lanes * num_times, -1)
        trees = [form.tree_of(query.use) for query in queries]
        edges, answers = each.edge_values(clock, states), []
        for query, tree, cells in zip(queries, trees, each._evaluator(trees)(clock, states), strict=True):
            is_state = tree is form.system.state(query.use.name)
            nodes = each._padded(cells, [along.get(query.use.name) if is_state else None for along in edges])
            rows = np.arange(num_lanes)[:, None] * num_times + np.searchsorted(times, form.time_at(query.points))
            answers.append(self._interpolate(nodes, query, rows))
        return answers

    def edge_values(self, time: Array, state: Floats) -> list[dict[str, Pair]]:
        """For each axis and each state that has a rule there, its values on the layers' low and high edges."""
        parts = self._split(state)
        return [self._edges(index, time, self._cells(index, parts)) for index in range(len(self.axes))]

    def _split(self, state: Floats) -> list[Floats]:
        """Each component, (lane, cell)."""
        table = state.reshape(len(state), self.num_cells, -1)
        return list((table if self._cell_at is None else table[:, self.position]).transpose(2, 0, 1))

    def _join(self, parts: Sequence[Array]) -> Floats:
        state = interleave(parts, len(self.batch), self.num_cells)
        if self._cell_at is None:
            return state
        return state.reshape(len(state), self.num_cells, -1)[:, self._cell_at].reshape(state.shape)

    def _evaluator(self, roots: Sequence[Node]) -> Callable[[Array, Array], list[Array]]:
        compute, names = self.form.staged(*roots).bind(self.batch, self._places()), self.form.divergences
        needs_fluxes = bool(set(names) & set(walk(*roots)))

        def evaluate(time: Array, state: Array) -> list[Array]:
            parts = self._split(state)
            return compute([time, *parts, *(self._divergences(time, parts) if needs_fluxes else [None] * len(names))])

        return evaluate

    def _interpolate(self, nodes: Floats, query: StateQuery, rows: np.ndarray) -> Floats:
        """Tensor-product interpolation of padded cells. `rows` (lane, point) says which row of them each takes."""
        form = self.form
        index, weight = rows[..., None], np.ones((1, len(query.points), 1))
        for name, axis, size in zip(form.axes, self.axes, nodes.shape[1:], strict=True):
            at, by = axis.stencil(query.points[:, form.system.coordinates.index(name)], form.order(query.use, name))
            index = (index[..., None] * size + at[:, :, None]).reshape(*rows.shape, index.shape[2] * at.shape[2])
            weight = weight[..., None] * by[:, :, None]
            weight = weight.reshape(*weight.shape[:2], index.shape[2])
        return (nodes.ravel()[index] * weight).sum(-1)

    def _padded(self, cells: Floats, edges: Sequence[Pair | None]) -> Floats:
        """(lane, node, ...): each layer's cells between its two edges, which are extrapolated if not given."""
        nodes = np.broadcast_to(cells, (len(self.batch), self.num_cells)).reshape(-1, *self.shape)
        for index, axis in enumerate(self.axes):
            before = math.prod(nodes.shape[1 : index + 1])
            inner = nodes.reshape(len(nodes), before, axis.num_layers, axis.num_cells, -1)
            given = edges[index]
            ends = [self._cornered(end) if index else end for end in given] if given else extrapolated(inner)
            whole = np.concatenate([ends[0], inner, ends[1]], axis=-2)
            nodes = whole.reshape(*nodes.shape[: index + 1], -1, *nodes.shape[index + 2 :])
        return nodes

    def _cornered(self, edge: Floats) -> Floats:
        """Values on an edge of the second axis, continued to the edges of the first."""
        first = self.axes[0]
        inner = edge.reshape(len(edge), 1, first.num_layers, first.num_cells, -1)
        low, high = extrapolated(inner)
        return np.concatenate([low, inner, high], axis=-2).reshape(len(edge), -1, *edge.shape[2:])

    def _along(self, index: int, array: Floats, num_layers: int | None = None) -> Floats:
        """(lane, point) as (lane, before, layer, any, after)."""
        before, after = self._around[index]
        return array.reshape(len(array), before, num_layers or self.axes[index].num_layers, -1, after)

    @cached_property
    def _around(self) -> list[tuple[int, int]]:
        return [(math.prod(self.shape[:i]), math.prod(self.shape[i + 1 :])) for i in range(len(self.axes))]

    def _places(self, index: int | None = None, instead: Floats | None = None) -> list[Floats]:
        """Each coordinate at the cells' centres, or with other places along one axis. Shared ones are flat."""
        along = [instead if i == index and instead is not None else axis.centres for i, axis in enumerate(self.axes)]
        along = [places.reshape(len(places), -1) for places in along]
        if len(along) == 2:
            along = [np.repeat(along[0], along[1].shape[1], axis=1), np.tile(along[1], along[0].shape[1])]
        return [places[0] if len(places) == 1 else places for places in along]

    def _cells(self, index: int, parts: Sequence[Floats]) -> dict[str, Floats]:
        plain = {use.name: part for use, part in zip(self.form.components, parts, strict=True) if not any(use.orders)}
        return {state: self._along(index, plain[state]) for state in self.scheme.edges[index].states}

    def _rule(self, index: int, rule: EdgeRule | None, sides: Sequence[tuple[np.ndarray, int]]) -> Callable | None:
        """Bind a rule to its sides, each given as some layers and which end of them: 0 or -1."""
        if rule is None or not len(sides[0][0]):
            return None
        axis, count = self.axes[index], len(sides[0][0])
        fixed = [places for i, places in enumerate(self._places(index, axis.faces[:, sides[0][0], 0])) if i != index]
        for layers, end in sides:
            along = (axis.faces[:, layers, end], axis.width[:, 0, layers, 0, 0])
            fixed += [self._places(index, values)[index] for values in along]
        compute, num_lanes = rule.bind(self.batch, fixed), len(self.batch)
        size = count * self.num_cells // axis.size
        picks = [(layers if count > 1 else layers[0], (0, 1) if end == 0 else (-1, -2)) for layers, end in sides]

        def apply(time: Array, cells: dict[str, Floats]) -> list[Floats]:
            near = [
                values[:, :, layers, cell].reshape(num_lanes, size)
                for layers, pair in picks
                for values in cells.values()
                for cell in pair
            ]
            return [self._along(index, edge + zeros, count) for edge in compute(time, near)]

        zeros = np.zeros((num_lanes, size))
        return apply

    @cached_property
    def _rules(self) -> list[list[Callable]]:
        """For each axis, what gives its edges, in order along it."""
        rules = []
        for index, (axis, edges) in enumerate(zip(self.axes, self.scheme.edges, strict=True)):
            layers = np.arange(axis.num_layers)
            below = layers if edges.periodic else layers[:-1]
            bound = [
                self._rule(index, edges.low, [(layers[:1], 0)]),
                self._rule(index, edges.joint, [(below, -1), ((below + 1) % axis.num_layers, 0)]),
                self._rule(index, edges.high, [(layers[-1:], -1)]),
            ]
            rules.append([rule for rule in bound if rule])
        return rules

    def _edges(self, index: int, time: Array, cells: dict[str, Floats]) -> dict[str, Pair]:
        found = {}
        for state, *parts in zip(cells, *(rule(time, cells) for rule in self._rules[index]), strict=True):
            if self.scheme.edges[index].periodic:
                found[state] = np.roll(parts[0], 1, axis=2), parts[0]
            else:
                every = np.concatenate(parts, axis=2)
                found[state] = every[:, :, :-1], every[:, :, 1:]
        return found

    @cached_property
    def _fluxes(self) -> list[Callable]:
        pairs = enumerate(zip(self.scheme.fluxes, self.axes, strict=True))
        return [staged.bind(self.batch, self._places(index, axis.faces)) for index, (staged, axis) in pairs]

    def _divergences(self, time: Array, parts: Sequence[Floats]) -> list[Floats]:
        """The derivative of each flux, (lane, cell)."""
        cells = [self._cells(index, parts) for index in range(len(self.axes))]
        edges = [self._edges(index, time, cells[index]) for index in range(len(self.axes))]
        divergences, num_lanes = [], len(self.batch)
        for index, axis in enumerate(self.axes):
            given = [self._on_faces(index, use, cells, edges) for use in self.scheme.flux_uses[index]]
            for flux in self._fluxes[index]([time, *(faces.reshape(num_lanes, -1) for faces in given)]):
                if len(np.shape(flux)) < 2 or len(flux) < num_lanes:
                    flux = np.broadcast_to(flux, (num_lanes, np.shape(flux)[-1]))
                divergences.append(axis.divergence(self._along(index, flux)).reshape(num_lanes, -1))
        return divergences

    def _on_faces(self, index: int, use: Apply, cells: Sequence[dict], edges: Sequence[dict]) -> Floats:
        axis, state = self.axes[index], use.name
        if not any(use.orders):
            low, high = edges[index][state]
            return axis.values(cells[index][state], low, high, self.scheme.edges[index].upwind.get(state))
        if not self.scheme.across(index, use):
            return axis.derivatives(cells[index][state], *edges[index][state])
        other, values = self.axes[1 - index], self._along(1 - index, cells[index][state])
        across = other.divergence(other.values(values, *(edges[1 - index].get(state) or extrapolated(values))))
        across = self._along(index, across)
        low = 1.5 * across[..., :1, :] - 0.5 * across[..., 1:2, :]
        high = 1.5 * across[..., -1:, :] - 0.5 * across[..., -2:-1, :]
        return axis.values(across, low, high)
