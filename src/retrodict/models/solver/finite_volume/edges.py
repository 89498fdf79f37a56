"""Boundary and interface closures: each state on a layer's edges, from the conditions and the nearest cells."""

from collections.abc import Mapping, Sequence

import numpy as np

from retrodict.language.algebra import adjoints, call, differentiate, isolate, plug_in, sum_of
from retrodict.language.arrays import Floats
from retrodict.language.tree import ZERO, Name, Node, Number, is_call, symbols_in, walk
from retrodict.models.solver.finite_volume.axis import MeshAxis, lagrange
from retrodict.models.solver.shared.form import Form, Unsolvable, miscounted
from retrodict.models.solver.shared.stages import Stage

_BESIDE_ZERO = 1e-100


class End:
    """The end of a layer: its place, the width of its cells, and sums over each state's nearest cells."""

    def __init__(self, form: Form, axis: str, states: Sequence[str], outward: int, order: int) -> None:
        self.form, self.axis, self.states, self.outward, self.order = form, axis, states, outward, order
        self.place, self.width = Name(f"place:{outward}"), Name(f"width:{outward}")
        self.sums: dict[Node, tuple[str, Floats]] = {}
        """Each one's state, and its weights from the edge inward."""

    def nearest(self, state: str) -> Node:
        return self._sum("nearest", state, np.ones(1))

    def extrapolated(self, state: str) -> Node:
        return self._sum("extrapolated", state, MeshAxis.extrapolation(self.order))

    def seen(self, root: Node, edges: dict[str, Node]) -> Node:
        """The tree at the edge, with derivatives from the polynomial through the edge and the nearest cells."""
        own, *others = -self.outward * lagrange(np.r_[0, np.arange(self.order) + 0.5], 1)
        replacements: dict[Node, Node] = {Name(self.axis): self.place}
        for state in self.states:
            difference = _combine([own, 1], [edges[state], self._sum("slope", state, np.array(others))])
            replacements[self.form.system.state(state)] = edges[state]
            replacements[self.form.derivative(state, self.axis)] = call("/", difference, self.width)
        return plug_in(root, replacements)

    def _sum(self, kind: str, state: str, weights: Floats) -> Node:
        self.sums[name := Name(f"{kind}:{self.outward}:{state}")] = state, weights
        return name


class EdgeRule:
    """Its `stage` gives the states on one kind of edge: by formula where it can, otherwise by Newton's method."""

    def __init__(self, ends: Sequence[End], edges: dict[str, Node], residuals: Sequence[Node], where: str) -> None:
        self.ends, form, axis = ends, ends[0].form, ends[0].axis
        if form.uses(*residuals) or set(form.divergences) & set(walk(*residuals)):
            raise Unsolvable(f"what holds {where} depends on derivatives along that edge, or on second derivatives")
        unknowns = [node for state, node in edges.items() if node is _unknown(state)]
        solved, starts, left = isolate(residuals, unknowns), dict[Node, Node](), []
        if solved is None:
            guesses = {_unknown(state): Name(f"guess:{state}") for state in edges}
            starts = {guesses[_unknown(state)]: ends[0].nearest(state) for state in edges}
            solved, left = _newton_step(residuals, unknowns, guesses), [plug_in(r, guesses) for r in residuals]
        if solved is None:
            raise Unsolvable(f"the conditions {where} do not determine {', '.join(edges)} there")
        results = [plug_in(node, solved) for node in edges.values()]
        used = set(walk(*results, *starts.values()))
        placed = [
            *(Name(other) for other in form.axes if other != axis),
            *(n for e in ends for n in (e.place, e.width)),
        ]
        gathered = [name for end in ends for name in end.sums if name in used]
        self.stage = Stage(results, gathered, placed, starts, left)


class Edges:
    """The `rules` along one axis: at the sides of the box, with one end each, and at the joints between layers."""

    def __init__(self, form: Form, axis: str, order: int) -> None:
        self.form, self.axis, self.order = form, axis, order
        system, fluxes = form.system, list(form.fluxes[axis].values())
        self.periodic = axis in system.geometry.periodic
        self.conditions = {outward: self._conditions(outward) for outward in (-1, 1)}
        uses = form.uses(*fluxes, *self.conditions[-1], *self.conditions[1])
        self.states = [state for state in form.system.states if any(use.name == state for use in uses)]
        steep = {use.name for use in form.uses(*fluxes) if form.order(use, axis)}
        self.diffusing = [state for state in self.states if state in steep]
        """The states with second derivatives along the axis."""
        carried = {outward: self._carried(outward) for outward in (-1, 1)}
        self._check_count(len(carried[-1]) + len(carried[1]))
        self.upwind = dict.fromkeys(advected(form, axis), 0)
        """The states that get the wider stencil of `MeshAxis.to_faces`. One that does not diffuse is upwinded."""
        self.upwind |= {state: side for side in (-1, 1) for state in carried[side] if state not in carried[-side]}
        self.rules = [] if self.periodic else [self._side(side, carried[side]) for side in (-1, 1)]
        self.rules += [self._joint()] if system.steps(system.roots, axis) and axis not in form.seamless else []

    def _conditions(self, outward: int) -> list[Node]:
        found: dict[Node, None] = {}
        for condition in self.form.system.conditions_on(self.axis, outward):
            if self.periodic:
                raise Unsolvable(f"{condition.line} puts a condition on a side of {self.axis}, which is periodic")
            found[residual := self.form.on_side(condition, self.axis, outward)] = None
            self.form.check_fits_mesh([residual], condition.line)
        return list(found)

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
        side = End(self.form, self.axis, self.states, outward, self.order)
        edges = {s: _unknown(s) if s in (*self.diffusing, *carried) else side.extrapolated(s) for s in self.states}
        residuals = [side.seen(condition, edges) for condition in self.conditions[outward]]
        return EdgeRule([side], edges, residuals, self._where(outward))

    def _joint(self) -> EdgeRule:
        """States that diffuse are continuous, and so are their fluxes."""
        form = self.form
        below, above = (End(form, self.axis, self.states, outward, self.order) for outward in (1, -1))
        edges = {}
        for state in self.states:
            if state in self.diffusing:
                edges[state] = _unknown(state)
            elif upwind := self.upwind.get(state):
                edges[state] = (below if upwind < 0 else above).extrapolated(state)
            else:
                edges[state] = _combine([0.5, 0.5], [below.nearest(state), above.nearest(state)])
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


def advected(form: Form, axis: str) -> list[str]:
    """Not the states that set a diffusivity, which an undershoot could make negative; nor in 2D, for the cost."""
    uses = [form.uses(flux) for flux in form.fluxes[axis].values()]
    setting = {use for held in uses if any(any(use.orders) for use in held) for use in held}
    return [use.name for held in uses for use in held if use not in setting and len(form.axes) == 1]


def _unknown(state: str) -> Node:
    return Name(f"edge:{state}")


def _combine(weights: Sequence[float], nodes: Sequence[Node]) -> Node:
    return sum_of(call("*", Number(float(weight)), node) for weight, node in zip(weights, nodes, strict=True))


def _newton_step(
    residuals: Sequence[Node], unknowns: Sequence[Node], guesses: Mapping[Node, Node]
) -> dict[Node, Node] | None:
    """Under a root, an unknown stops at zero before it changes sign, and stays if the steps from both sides lead back.

    Otherwise it would swing about the infinite slope there for ever.
    """
    roots = [
        n for n in walk(*residuals) if is_call(n, "sqrt", "cbrt") or (is_call(n, "^") and not _is_whole(n.args[1]))
    ]
    rooted = [u for u in unknowns if u in walk(*(root.children[0] for root in roots))]

    def step(beside_zero: float) -> dict[Node, Node] | None:
        beside = {**guesses, **{u: call("where", guesses[u], guesses[u], Number(beside_zero)) for u in rooted}}
        return isolate([_linearised(residual, unknowns, guesses, beside) for residual in residuals], unknowns)

    above = step(_BESIDE_ZERO)
    if not rooted or above is None or (below := step(-_BESIDE_ZERO)) is None:
        return above
    for u in rooted:
        from_zero = call("where", call("<", below[u], Number(-_BESIDE_ZERO)), below[u], ZERO)
        from_zero = call("where", call(">", above[u], Number(_BESIDE_ZERO)), above[u], from_zero)
        crosses = call("<", call("*", call("sign", guesses[u]), above[u]), ZERO)
        above[u] = call("where", guesses[u], call("where", crosses, ZERO, above[u]), from_zero)
    return above


def _is_whole(node: Node) -> bool:
    return isinstance(node, Number) and node.value % 1 == 0


def _linearised(
    residual: Node, unknowns: Sequence[Node], guesses: Mapping[Node, Node], slopes_at: Mapping[Node, Node]
) -> Node:
    slopes = adjoints(residual, unknowns)
    terms = [call("*", plug_in(slopes[u], slopes_at), call("-", u, guesses[u])) for u in unknowns]
    return sum_of([plug_in(residual, guesses), *terms])
