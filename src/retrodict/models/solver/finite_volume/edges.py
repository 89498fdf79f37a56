"""Boundary and interface closures: each state on a layer's edges, from the conditions and the two nearest cells."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from retrodict.language.algebra import call, differentiate, isolate, plug_in, sum_of
from retrodict.language.arrays import Array
from retrodict.language.tree import ZERO, Name, Node, Number, symbols_in, walk
from retrodict.models.solver.shared.batch import SolveBatch, Staged
from retrodict.models.solver.shared.form import Form, Unsolvable, miscounted

_MAX_ITERATIONS, _SETTLED = 60, 1e-9  # Newton's method on an edge, and the relative change at which it stops.


class _End:
    """The end of a layer: its place, the width of its cells, and each state's nearest and second nearest cell."""

    def __init__(self, form: Form, axis: str, states: Sequence[str], outward: int) -> None:
        self.form, self.axis, self.states, self.outward = form, axis, states, outward
        self.fixed = [Name(f"place:{outward}"), Name(f"width:{outward}")]
        self.cells = {state: [Name(f"cell:{outward}:{state}:{depth}") for depth in (0, 1)] for state in states}

    def extrapolated(self, state: str) -> Node:
        return _combine([1.5, -0.5], self.cells[state])

    def seen(self, root: Node, edges: dict[str, Node]) -> Node:
        """The tree at the edge, with derivatives from the parabola through the edge and the two cells."""
        form, (place, width) = self.form, self.fixed
        replacements: dict[Node, Node] = {Name(self.axis): place}
        for state in self.states:
            difference = _combine([self.outward * w for w in (8 / 3, -3, 1 / 3)], [edges[state], *self.cells[state]])
            replacements[form.system.state(state)] = edges[state]
            replacements[form.derivative(state, self.axis)] = call("/", difference, width)
        return plug_in(root, replacements)


class EdgeRule:
    """Gives the states on one kind of edge: by formula where the conditions allow, otherwise by Newton's method."""

    def __init__(self, sides: Sequence[_End], edges: dict[str, Node], residuals: Sequence[Node], where: str) -> None:
        form, axis = sides[0].form, sides[0].axis
        if form.uses(*residuals) or set(form.divergences) & set(walk(*residuals)):
            raise Unsolvable(f"what holds {where} depends on derivatives along that edge, or on second derivatives")
        unknowns = [node for state, node in edges.items() if node is _unknown(state)]
        solved = isolate(residuals, unknowns)
        self.iterated, guesses = solved is None, {}
        if solved is None:
            guesses = {_unknown(state): Name(f"guess:{state}") for state in edges}
            solved = isolate([_linearised(residual, unknowns, guesses) for residual in residuals], unknowns)
        if solved is None:
            raise Unsolvable(f"the conditions {where} do not determine {', '.join(edges)} there")
        cells = [cell for side in sides for pair in side.cells.values() for cell in pair]
        fixed = [*(Name(other) for other in form.axes if other != axis), *(n for side in sides for n in side.fixed)]
        varying = [form.clock, *cells, *guesses.values()]
        self._staged = Staged([plug_in(node, solved) for node in edges.values()], varying, fixed)

    def bind(self, batch: SolveBatch, fixed: Sequence[Array]) -> Callable[[Array, list[Array]], list[Array]]:
        """From the time and the cells, side by side and state by state, to each state on the edge."""
        compute = self._staged.bind(batch, fixed)
        if not self.iterated:
            return lambda time, cells: compute([time, *cells])

        def iterate(time: Array, cells: list[Array]) -> list[Array]:
            edges = cells[::2][: len(self._staged.roots)]
            for _ in range(_MAX_ITERATIONS):
                before, edges = edges, compute([time, *cells, *edges])
                moving = [np.abs(new - old) > _SETTLED * np.abs(new) for new, old in zip(edges, before, strict=True)]
                if not any(map(np.any, moving)):
                    break
            return [np.where(still, np.nan, edge) for still, edge in zip(moving, edges, strict=True)]

        return iterate


class Edges:
    """The rules along one axis: at the `low` and `high` sides of the box, and at each `joint` between layers."""

    def __init__(self, form: Form, axis: str, has_joints: bool) -> None:
        self.form, self.axis = form, axis
        geometry, fluxes = form.system.geometry, list(form.fluxes[axis].values())
        self.periodic = axis in geometry.periodic
        self.conditions = {outward: self._conditions(outward) for outward in (-1, 1)}
        uses = form.uses(*fluxes, *self.conditions[-1], *self.conditions[1])
        self.states = [state for state in form.system.states if any(use.name == state for use in uses)]
        self.diffusing = [state for state in self.states if form.derivative(state, axis) in form.uses(*fluxes)]
        """The states with second derivatives along the axis."""
        carried = {outward: self._carried(outward) for outward in (-1, 1)}
        self._check_count(len(carried[-1]) + len(carried[1]))
        self.upwind = dict.fromkeys(self._advected(fluxes), 0)
        """The states that get the wider stencil of `MeshAxis.values`. One that does not diffuse is upwinded."""
        self.upwind |= {state: side for side in (-1, 1) for state in carried[side] if state not in carried[-side]}
        self.low, self.high = (None if self.periodic else self._side(side, carried[side]) for side in (-1, 1))
        self.joint = self._joint() if has_joints or self.periodic else None

    def _conditions(self, outward: int) -> list[Node]:
        found: dict[Node, None] = {}
        for condition in self.form.system.conditions_on(self.axis, outward):
            if self.periodic:
                raise Unsolvable(f"{condition.line} puts a condition on a side of {self.axis}, which is periodic")
            found[residual := self.form.on_side(condition, self.axis, outward)] = None
            self.form.check_fits_mesh([residual], condition.line)
        return list(found)

    def _advected(self, fluxes: Sequence[Node]) -> list[str]:
        """Not those that set a diffusivity, which an undershoot could make negative; nor in 2D, for the cost."""
        form = self.form
        uses = [form.uses(flux) for flux in fluxes]
        setting = {use for held in uses if any(any(use.orders) for use in held) for use in held}
        return [use.name for held in uses for use in held if use not in setting and len(form.axes) == 1]

    def _where(self, outward: int) -> str:
        return f"at {self.axis} = {self.form.system.geometry.domain[self.axis][outward > 0]:g}"

    def _carried(self, outward: int) -> list[str]:
        """The states that do not diffuse but are set on this side."""
        conditions = self.conditions[outward]
        spare = len(conditions) - len(self.diffusing) * (not self.periodic)
        others = list(dict.fromkeys(use.name for use in self.form.uses(*conditions) if use.name not in self.diffusing))
        if spare < 0 or spare not in (0, len(others)):
            raise Unsolvable(miscounted(len(self.diffusing), len(conditions), self._where(outward)))
        return others[:spare]

    def _check_count(self, given: int) -> None:
        """A state that is only carried along needs one condition, at the side where it enters."""
        form, still = self.form, set(self.states) - set(self.diffusing)
        moving = {name for name, flux in form.fluxes[self.axis].items() if symbols_in(flux) & still}
        pairs = zip(form.components, form.rates, strict=True)
        moved = {component.name for component, rate in pairs if moving & set(walk(rate))}
        if given != (needed := len(moved - set(self.diffusing))) and not self.periodic:
            raise Unsolvable(miscounted(needed, given, f"where the flow along {self.axis} enters"))

    def _side(self, outward: int, carried: Sequence[str]) -> EdgeRule:
        side = _End(self.form, self.axis, self.states, outward)
        edges = {s: _unknown(s) if s in (*self.diffusing, *carried) else side.extrapolated(s) for s in self.states}
        residuals = [side.seen(condition, edges) for condition in self.conditions[outward]]
        return EdgeRule([side], edges, residuals, self._where(outward))

    def _joint(self) -> EdgeRule:
        """States that diffuse are continuous, and so are their fluxes."""
        form = self.form
        below, above = (_End(form, self.axis, self.states, outward) for outward in (1, -1))
        edges = {}
        for state in self.states:
            if state in self.diffusing:
                edges[state] = _unknown(state)
            elif upwind := self.upwind.get(state):
                edges[state] = (below if upwind < 0 else above).extrapolated(state)
            else:
                edges[state] = _combine([0.5, 0.5], [below.cells[state][0], above.cells[state][0]])
        fluxes = [flux for rate in form.rates if (flux := self._flux_through(rate)) is not ZERO]
        residuals = [call("-", below.seen(flux, edges), above.seen(flux, edges)) for flux in fluxes]
        return EdgeRule([below, above], edges, residuals, f"at a step or periodic side in {self.axis}")

    def _flux_through(self, rate: Node) -> Node:
        """What must not jump at a layer's edge for `rate` to stay finite there; zero if it has no such fluxes."""
        form, axis, held = self.form, self.axis, set(walk(rate))
        parts = {
            name: flux
            for name, flux in form.fluxes[axis].items()
            if name in held
            if any(form.order(use, axis) for use in form.uses(flux)) or form.system.steps([flux], axis)
        }
        if len(parts) == 1:
            return next(iter(parts.values()))
        return sum_of(call("*", differentiate(rate, name), flux) for name, flux in parts.items())


def _unknown(state: str) -> Node:
    return Name(f"edge:{state}")


def _combine(weights: Sequence[float], nodes: Sequence[Node]) -> Node:
    return sum_of(call("*", Number(float(weight)), node) for weight, node in zip(weights, nodes, strict=True))


def _linearised(residual: Node, unknowns: Sequence[Node], guesses: Mapping[Node, Node]) -> Node:
    terms = [call("*", plug_in(differentiate(residual, u), guesses), call("-", u, guesses[u])) for u in unknowns]
    return sum_of([plug_in(residual, guesses), *terms])
