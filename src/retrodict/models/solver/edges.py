"""The value of each state on the edges of a layer of cells, from the conditions there and the two nearest cells."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from retrodict.language.algebra import call, differentiate, simplify
from retrodict.language.arrays import Array
from retrodict.language.tree import ZERO, Name, Node, Number, names_in, symbols_in, walk
from retrodict.models.equations.statements import normal_name
from retrodict.models.solver.form import Form
from retrodict.models.solver.isolation import Unsolvable, filled, isolate, miscounted
from retrodict.models.solver.lanes import Lanes, Staged

_MOST_ITERATIONS = 60


class _Side:
    """The end of a layer: its place, the width of its cells, and each state's nearest and second nearest cell."""

    def __init__(self, form: Form, axis: str, states: Sequence[str], outward: int) -> None:
        self.form, self.axis, self.states, self.outward = form, axis, states, outward
        self.fixed = [Name(f"place:{outward}"), Name(f"width:{outward}")]
        self.cells = {state: [Name(f"cell:{outward}:{state}:{depth}") for depth in (0, 1)] for state in states}

    def extrapolated(self, state: str) -> Node:
        return _combine([1.5, -0.5], self.cells[state])

    def seen(self, root: Node, edges: dict[str, Node]) -> Node:
        """The tree at the edge, with slopes from the parabola through the edge and the two cells."""
        form, (place, width) = self.form, self.fixed
        replacements: dict[Node, Node] = {Name(self.axis): place}
        for state in self.states:
            rise = _combine([self.outward * w for w in (8 / 3, -3, 1 / 3)], [edges[state], *self.cells[state]])
            replacements[form.system.state(state)] = edges[state]
            replacements[form.derivative(state, self.axis)] = call("/", rise, width)
        return filled(root, replacements)


class EdgeRule:
    """Gives the states on one kind of edge: by formula where the conditions allow, otherwise by Newton's method."""

    def __init__(self, sides: Sequence[_Side], edges: dict[str, Node], residuals: Sequence[Node], where: str) -> None:
        form, axis = sides[0].form, sides[0].axis
        if form.uses(*residuals) or any(name.startswith("slope:") for name in names_in(*residuals)):
            raise Unsolvable(f"what holds {where} depends on derivatives along that edge, or on second derivatives")
        unknowns = [node for state, node in edges.items() if node is _unknown(state)]
        solved = isolate(residuals, unknowns)
        self.iterated = solved is None
        guesses = [Name(f"guess:{state}") for state in edges] if self.iterated else []
        if solved is None:
            at: dict[Node, Node] = {_unknown(state): Name(f"guess:{state}") for state in edges}
            solved = isolate([_linearised(residual, unknowns, at) for residual in residuals], unknowns)
        if solved is None:
            raise Unsolvable(f"the conditions {where} do not determine {', '.join(edges)} there")
        cells = [cell for side in sides for pair in side.cells.values() for cell in pair]
        fixed = [*(Name(other) for other in form.axes if other != axis), *(n for side in sides for n in side.fixed)]
        self._staged = Staged([filled(node, solved) for node in edges.values()], [form.clock, *cells, *guesses], fixed)

    def bind(self, lanes: Lanes, fixed: Sequence[Array]) -> Callable[[Array, list[Array]], list[Array]]:
        """From the time and the cells, side by side and state by state, to each state on the edge."""
        compute = self._staged.bind(lanes, fixed)
        if not self.iterated:
            return lambda time, cells: compute([time, *cells])

        def iterate(time: Array, cells: list[Array]) -> list[Array]:
            edges = cells[::2][: len(self._staged.roots)]
            for _ in range(_MOST_ITERATIONS):
                before, edges = edges, compute([time, *cells, *edges])
                moving = [np.abs(new - old) > 1e-9 * np.abs(new) for new, old in zip(edges, before, strict=True)]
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
        self.lean = dict.fromkeys(self._advected(fluxes), 0)
        """The states that get the wider stencil of `Axis.values`. One that does not diffuse leans upstream."""
        self.lean |= {state: side for side in (-1, 1) for state in carried[side] if state not in carried[-side]}
        self.low, self.high = (None if self.periodic else self._side(side, carried[side]) for side in (-1, 1))
        self.joint = self._joint() if has_joints or self.periodic else None

    def _conditions(self, outward: int) -> list[Node]:
        system = self.form.system
        normal: dict[Node, Node] = {
            Name(normal_name(name)): Number(float(outward * (name == self.axis))) for name in system.coordinates
        }
        found: dict[Node, None] = {}
        for condition in system.conditions:
            if (self.axis, outward) in map(system.geometry.side, condition.faces):
                if self.periodic:
                    raise Unsolvable(f"{condition.line} puts a condition on a side of {self.axis}, which is periodic")
                found[residual := filled(condition.residual, normal)] = None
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
        needed = len(
            {state.name for state, rate in pairs if state.name not in self.diffusing and moving & {*walk(rate)}}
        )
        if given != needed and not self.periodic:
            raise Unsolvable(miscounted(needed, given, f"where the flow along {self.axis} enters"))

    def _side(self, outward: int, carried: Sequence[str]) -> EdgeRule:
        side = _Side(self.form, self.axis, self.states, outward)
        edges = {s: _unknown(s) if s in (*self.diffusing, *carried) else side.extrapolated(s) for s in self.states}
        residuals = [side.seen(condition, edges) for condition in self.conditions[outward]]
        return EdgeRule([side], edges, residuals, self._where(outward))

    def _joint(self) -> EdgeRule:
        """States that diffuse are continuous, and so are their fluxes."""
        form = self.form
        below, above = (_Side(form, self.axis, self.states, outward) for outward in (1, -1))
        edges = {}
        for state in self.states:
            upstream = {-1: below, 1: above}.get(self.lean.get(state, 0))
            between = _combine([0.5, 0.5], [below.cells[state][0], above.cells[state][0]])
            edges[state] = (
                _unknown(state) if state in self.diffusing else upstream.extrapolated(state) if upstream else between
            )
        fluxes = [flux for rate in form.rates if (flux := form.flux_through(rate, self.axis)) is not ZERO]
        residuals = [call("-", below.seen(flux, edges), above.seen(flux, edges)) for flux in fluxes]
        return EdgeRule([below, above], edges, residuals, f"at a step or periodic side in {self.axis}")


def _unknown(state: str) -> Node:
    return Name(f"edge:{state}")


def _combine(weights: Sequence[float], nodes: Sequence[Node]) -> Node:
    terms = [call("*", Number(float(weight)), node) for weight, node in zip(weights, nodes, strict=True)]
    return reduce(lambda total, term: call("+", total, term), terms)


def _linearised(residual: Node, unknowns: Sequence[Node], guesses: dict[Node, Node]) -> Node:
    total = filled(residual, guesses)
    for unknown in unknowns:
        slope = filled(differentiate(residual, unknown), guesses)
        total = call("+", total, call("*", slope, call("-", unknown, guesses[unknown])))
    return simplify(total)
