"""Cell-centred finite volumes: from values in the cells to the rates there, and to values anywhere.

An ODE is the case of no axes and one cell.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import Apply, Name, Node, walk
from retrodict.models.solver.axis import Axis, extrapolated
from retrodict.models.solver.edges import EdgeRule, Edges
from retrodict.models.solver.form import Form
from retrodict.models.solver.lanes import Lanes, Staged, interleave

Pair: TypeAlias = tuple[Floats, Floats]
_FEWEST_FORCED_STEPS = 50


class Scheme:
    """What does not depend on the values or on the number of cells."""

    def __init__(self, form: Form, roots: Sequence[Node]) -> None:
        self.form, self.roots = form, roots
        """Every tree in which something may switch."""
        self.edges = [Edges(form, axis, bool(form.system.steps(roots, axis))) for axis in form.axes]
        fluxes = [flux for along in form.fluxes.values() for flux in along.values()]
        sides = [condition for edges in self.edges for side in edges.conditions.values() for condition in side]
        forced = form.clock in walk(*form.rates, *fluxes, *sides, stop=lambda n: getattr(n, "name", "") in form.names)
        low, high = form.system.geometry.domain.get(str(form.time), (0, 0))
        self.longest_step = (high - low) / _FEWEST_FORCED_STEPS if forced else 0.0
        """So that smooth forcing is seen even from rest. Zero is no limit."""
        self.places = [Name(axis) for axis in form.axes]
        self.slopes = [name for fluxes in form.fluxes.values() for name in fluxes]
        self.flux_uses = [form.uses(*fluxes.values()) for fluxes in form.fluxes.values()]
        self.fluxes = [
            Staged(list(fluxes.values()), [form.clock, *uses], self.places)
            for fluxes, uses in zip(form.fluxes.values(), self.flux_uses, strict=True)
        ]
        self.mixed = any(self.across(index, use) for index, uses in enumerate(self.flux_uses) for use in uses)
        self.in_cells = cache(self._in_cells)

    def across(self, index: int, use: Apply) -> bool:
        """Whether the use is a derivative along the other axis."""
        return any(use.orders) and not self.form.order(use, self.form.axes[index])

    def _in_cells(self, roots: tuple[Node, ...]) -> Staged:
        return Staged(roots, [self.form.clock, *self.form.components, *self.slopes], self.places)


@dataclass(frozen=True, eq=False)
class Volumes:
    """A scheme on a mesh, for some lanes. Their state is (lane, size): cell after cell, component after component."""

    scheme: Scheme
    lanes: Lanes
    axes: Sequence[Axis]

    def select(self, index: Array) -> "Volumes":
        return replace(self, lanes=self.lanes.select(index), axes=[axis.select(index) for axis in self.axes])

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @cached_property
    def num_cells(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def num_components(self) -> int:
        return len(self.scheme.form.components)

    @property
    def reach(self) -> list[int]:
        """How many cells away along each axis a value can affect a rate."""
        return [1 + bool(edges.joint) + bool(edges.lean) for edges in self.scheme.edges]

    @cached_property
    def position(self) -> np.ndarray:
        """Where each cell lies in the state. A periodic axis is folded in two, so that its ends are neighbours."""
        along = []
        for size, edges in zip(self.shape, self.scheme.edges, strict=True):
            cell = np.arange(size)
            along.append(np.minimum(2 * cell, 2 * (size - cell) - 1) if edges.periodic else cell)
        return np.ravel_multi_index(np.ix_(*along), self.shape).ravel() if along else np.zeros(1, int)

    @property
    def band(self) -> int:
        """The half-width of the Jacobian's band."""
        spans = [
            reach * (1 + edges.periodic) * math.prod(self.shape[index + 1 :])
            for index, (reach, edges) in enumerate(zip(self.reach, self.scheme.edges, strict=True))
        ]
        return self.num_components * (1 + (sum(spans) if self.scheme.mixed else max(spans, default=0))) - 1

    @cached_property
    def _cell_at(self) -> np.ndarray | None:
        return np.argsort(self.position) if any(edges.periodic for edges in self.scheme.edges) else None

    def split(self, state: Array) -> list[Array]:
        """Each component, (lane, cell)."""
        table = state.reshape(len(state), -1, self.num_components)
        table = table if self._cell_at is None else table[:, self.position]
        return [table[..., index] for index in range(self.num_components)]

    def join(self, parts: Sequence[Array]) -> Array:
        state = interleave(parts, len(self.lanes), self.num_cells, self.lanes.xp)
        if self._cell_at is None:
            return state
        return state.reshape(len(state), self.num_cells, -1)[:, self._cell_at].reshape(state.shape)

    def evaluator(self, roots: Sequence[Node], with_slopes: bool = True) -> Callable[[Array, Array], list[Array]]:
        """From the time and the state to the roots in each cell."""
        compute = self.scheme.in_cells(tuple(roots)).bind(self.lanes, self._places())

        def evaluate(time: Array, state: Array) -> list[Array]:
            parts = self.split(state)
            slopes = self._slopes(time, parts) if with_slopes and self.axes else [None] * len(self.scheme.slopes)
            return compute([time, *parts, *slopes])

        return evaluate

    @cached_property
    def rates(self) -> Callable[[Array, Array], Array]:
        evaluate = self.evaluator(self.scheme.form.rates)
        return lambda time, state: self.join(evaluate(time, state))

    def edge_values(self, time: Array, parts: Sequence[Floats]) -> list[dict[str, Pair]]:
        """For each axis and each state that has a rule there, its values on the layers' low and high edges."""
        return [self._edges(index, time, self._cells(index, parts)) for index in range(len(self.axes))]

    def padded(self, cells: Floats, edges: Sequence[Pair | None]) -> Floats:
        """(lane, node, ...): each layer's cells between its two edges, which are extrapolated if not given."""
        nodes = np.broadcast_to(cells, (len(self.lanes), self.num_cells)).reshape(-1, *self.shape)
        for index, axis in enumerate(self.axes):
            inner = nodes.reshape(
                len(nodes), math.prod(nodes.shape[1 : index + 1]), axis.num_layers, axis.num_cells, -1
            )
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
        form = self.scheme.form
        plain = {use.name: part for use, part in zip(form.components, parts, strict=True) if not any(use.orders)}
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
        compute, num_lanes = rule.bind(self.lanes, fixed), len(self.lanes)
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
        return [staged.bind(self.lanes, self._places(index, axis.faces)) for index, (staged, axis) in pairs]

    def _slopes(self, time: Array, parts: Sequence[Floats]) -> list[Floats]:
        """The derivative of each flux, (lane, cell)."""
        cells = [self._cells(index, parts) for index in range(len(self.axes))]
        edges = [self._edges(index, time, cells[index]) for index in range(len(self.axes))]
        slopes, num_lanes = [], len(self.lanes)
        for index, axis in enumerate(self.axes):
            given = [self._on_faces(index, use, cells, edges) for use in self.scheme.flux_uses[index]]
            for flux in self._fluxes[index]([time, *(faces.reshape(num_lanes, -1) for faces in given)]):
                if len(np.shape(flux)) < 2 or len(flux) < num_lanes:
                    flux = np.broadcast_to(flux, (num_lanes, np.shape(flux)[-1]))
                slopes.append(axis.divergence(self._along(index, flux)).reshape(num_lanes, -1))
        return slopes

    def _on_faces(self, index: int, use: Apply, cells: Sequence[dict], edges: Sequence[dict]) -> Floats:
        axis, state = self.axes[index], use.name
        if not any(use.orders):
            low, high = edges[index][state]
            return axis.values(cells[index][state], low, high, self.scheme.edges[index].lean.get(state))
        if not self.scheme.across(index, use):
            return axis.slopes(cells[index][state], *edges[index][state])
        other, values = self.axes[1 - index], self._along(1 - index, cells[index][state])
        slope = other.divergence(other.values(values, *(edges[1 - index].get(state) or extrapolated(values))))
        slope = self._along(index, slope)
        return axis.values(
            slope,
            1.5 * slope[..., :1, :] - 0.5 * slope[..., 1:2, :],
            1.5 * slope[..., -1:, :] - 0.5 * slope[..., -2:-1, :],
        )
