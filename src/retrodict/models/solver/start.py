"""The state at the start of time: by algebra where the conditions allow, and otherwise by iteration."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from retrodict.errors import ProblemError, listing
from retrodict.language.algebra import differentiate, is_affine
from retrodict.language.arrays import Array, Floats
from retrodict.language.printer import show
from retrodict.language.tree import ONE, ZERO, Apply, Call, Node, symbols_in, walk
from retrodict.models.equations.statements import Statement, solved_for
from retrodict.models.solver.form import Form
from retrodict.models.solver.isolation import Unsolvable, filled, isolate, miscounted
from retrodict.models.solver.lanes import Bound, Lanes, Staged, interleave
from retrodict.models.solver.relaxation import Linearised, is_stable, relax
from retrodict.models.solver.volumes import Volumes

_LEVELS = np.array([1, 1e-20, 1e-9, 1e-6, 1e-3, 0.1, 30, 1e3, 1e6, 1e9])
"""Where iterations begin. Units are unknown, so they span from nearly empty to overfull."""
_NEGATIVE_LEVELS = np.array([-0.1, -3, -100])
"""Membrane potentials rest below zero, in volts or millivolts."""
_NUM_SEARCHED, _MOST_SEARCHED = 4, 128
"""Lanes of a batch that get every beginning: at first, and of those in which the roots of the first lead nowhere."""
_SAME = 1e-5


class Start:
    """A condition such as `d(A, t) = 0` in an equation of first order starts A at rest.

    That is the stable state that it comes to, not just any root. A draw with none fails, and several are refused.
    """

    def __init__(self, form: Form, conditions: Sequence[Statement]) -> None:
        self.form, self.time = form, form.system.geometry.domain[str(form.time)]
        resting = {form.reduced(condition.residual): _resting(form, condition) for condition in conditions}
        if len(resting) != len(form.components):
            raise Unsolvable(miscounted(len(form.components), len(resting), f"at the start of {form.time}"))
        solved = isolate(list(resting), form.components)
        slopes = {name for fluxes in form.fluxes.values() for name in fluxes}
        self.is_algebraic = bool(solved and not form.uses(*solved.values()) and not slopes & {*walk(*solved.values())})
        known, self.free, residuals, self.is_at_rest = _eliminate(form, resting)
        # Algebra would solve growth*X = 0 for X, and find only the extinct state.
        self.is_algebraic &= not self.is_at_rest or all(is_affine(residual, self.free) for residual in residuals)
        if form.axes and not self.is_algebraic:
            wanted = ", ".join(map(show, form.components))
            raise Unsolvable(f"the conditions at the start of {form.time} do not give {wanted} directly")
        if not self.is_algebraic and set(form.uses(*residuals)) != set(self.free):
            raise Unsolvable(f"the conditions at the start of {form.time} do not fix every state")
        self._roots = [(solved if solved and self.is_algebraic else known).get(c, c) for c in form.components]
        slopes_in_free = [differentiate(residual, free) for residual in residuals for free in self.free]
        self._system = Staged([*residuals, *slopes_in_free], [form.clock, *self.free])
        denominators = [n.args[1] for n in walk(*residuals) if isinstance(n, Call) and n.function == "/"]
        poles = [node for node in denominators if form.uses(node) and is_affine(node, self.free)]
        self._poles = Staged([ONE, *poles], [form.clock, *self.free])
        self._state = Staged(self._roots, [form.clock, *self.free])
        self._parameters = sorted(symbols_in(*residuals) & form.system.parameters)
        self._last: tuple[Lanes | None, Floats] = None, np.zeros(0)

    def state(self, volumes: Volumes) -> Array:
        """(lane, size), NaN for a lane that has no such state."""
        lanes, xp = volumes.lanes, volumes.lanes.xp
        if not self.is_algebraic:
            if self._last[0] is not lanes:  # Each solve asks twice.
                self._last = lanes, self._iterated(lanes)
            free = self._last[1]
            return volumes.join(self._state.bind(lanes)([self.time[0], *free.T[..., None]]))
        blank = np.zeros((len(lanes), volumes.num_cells * volumes.num_components))
        state = volumes.join(volumes.evaluator(self._roots, with_slopes=False)(self.time[0], blank))
        if not self.is_at_rest or self.form.axes:
            return state
        free = state[:, np.array([self.form.components.index(component) for component in self.free])]
        jacobian = self._linearised(self._system.bind(lanes), free, lanes)[1]
        return xp.where(is_stable(jacobian, xp)[:, None], state, np.nan)

    def _linearised(self, system: Bound, x: Array, lanes: Lanes) -> tuple[Array, Array]:
        """The residuals and their Jacobian, from the free components (lane, component)."""
        parts = system([self.time[0], *x.T[..., None]])
        both = interleave(parts, len(x), 1, lanes.xp).reshape(len(x), -1, len(self.free))
        return both[:, 0], both[:, 1:]

    def _iterated(self, lanes: Lanes) -> Floats:
        """(lane, free component). A few lanes are searched in full, and the rest begin from what those found."""
        every, beginnings = np.arange(len(lanes)), _beginnings(len(self.free))
        searched = self._roots_from(lanes.select(every[:: len(every) // _NUM_SEARCHED + 1]), beginnings)
        if len(searched) == len(lanes):
            return searched
        known = searched[np.isfinite(searched).all(1)]
        # A population that is absent in one lane may grow in another.
        near = np.where(known == 0, _LEVELS[1], known)[[0, -1] if len(known) else []]
        found = self._roots_from(lanes, np.vstack([near, beginnings[:1]]))
        if len(lost := np.flatnonzero(np.isnan(found).any(1))[:_MOST_SEARCHED]):
            found[lost] = self._roots_from(lanes.select(lost), beginnings)
        return found

    def _roots_from(self, lanes: Lanes, beginnings: Floats) -> Floats:
        """The one root of each lane, or NaN."""
        pairs = lanes.select(np.repeat(np.arange(len(lanes)), len(beginnings)))

        def system_of(index: np.ndarray) -> Linearised:
            some = pairs.select(index)
            return partial(self._linearised, self._system.bind(some), lanes=some)

        duration = self.time[1] - self.time[0] if self.is_at_rest else None
        ends = relax(system_of, np.tile(beginnings, (len(lanes), 1)), duration)
        # Past a pole, such as that of c/(K + c), a formula no longer means what it was written for.
        poles = self._poles.bind(pairs)
        sides = [interleave(poles([self.time[0], *x.T[..., None]]), len(x), 1) for x in (ends, np.abs(ends))]
        ends[(sides[0] * sides[1] < 0).any(1)] = np.nan
        ends = ends.reshape(len(lanes), len(beginnings), -1)
        first = ends[np.arange(len(ends)), np.isfinite(ends).all(2).argmax(1)][:, None]
        sizes = np.abs(ends) + np.abs(first)
        apart = np.abs(ends - first) > _SAME * sizes + 1e-12 * sizes.max(2, keepdims=True) + 1e-100
        for lane, other, component in np.argwhere(apart)[:1]:
            raise self._ambiguous(lanes, lane, component, first[lane, 0, component], ends[lane, other, component])
        return first[:, 0]

    def _ambiguous(self, lanes: Lanes, lane: int, component: int, one: float, other: float) -> ProblemError:
        numbers = [name for name in self._parameters if np.ndim(lanes.values[name]) == 1]
        place = listing(f"{name} = {lanes.values[name][lanes.draws[lane]]:.4g}" for name in numbers)
        name, time = show(self.free[component]), self.form.time
        if self.is_at_rest:
            fault = "the system has several steady states to start from"
            remedy = f"State the initial value, or start the domain earlier at a value from which {name} comes to rest."
        else:
            fault = "the conditions at the start have several solutions"
            remedy = f"State the initial value. For a start at rest, write d({self.free[component].name}, {time}) = 0."
        found = f"{name} = {one:.4g} and {other:.4g}" + (f" where {place}" if place else "")
        return ProblemError(f"[model] equations: {fault}, such as {found}. {remedy}")


def _beginnings(size: int) -> Floats:
    """All components level; then each in turn high, low or negative, as shows a switch or a potential at rest."""
    uneven = np.append(_NEGATIVE_LEVELS, [1e-3, 1e3] if size > 1 else [])
    singled = np.where(np.eye(size, dtype=bool), uneven[:, None, None], 0.1).reshape(-1, size)
    return np.vstack([_LEVELS[:, None] * np.ones(size), singled])


def _resting(form: Form, condition: Statement) -> Apply | None:
    """The highest time derivative of a state, if the condition is that it vanishes."""
    use, *others = form.uses(condition.residual)
    is_rate = not others and use in form.explicit and any(use.orders)
    return use if is_rate and filled(condition.residual, {use: ZERO}) is ZERO else None


def _eliminate(form: Form, resting: dict[Node, Apply | None]) -> tuple[dict[Node, Node], list[Apply], list[Node], bool]:
    """The components that ordinary conditions give, the free ones, the residuals left, and whether those are rates."""
    rates = {use.name: form.explicit[use] for use in resting.values() if use}
    known: dict[Node, Node] = {}
    left: list[Node] = []
    for residual in sorted((node for node, use in resting.items() if not use), key=lambda node: len(form.uses(node))):
        residual = filled(residual, known)
        uses = sorted(form.uses(residual), key=lambda use: (use.name in rates, -sum(use.orders)))
        if found := next(({use: value} for use in uses if (value := solved_for(residual, use))), None):
            known = {use: filled(value, found) for use, value in known.items()} | found  # type: ignore[arg-type,assignment]
        else:
            left.append(residual)
    free = [component for component in form.components if component not in known]
    is_at_rest = bool(free) and not left and sorted(component.name for component in free) == sorted(rates)
    residuals = [rates[component.name] for component in free] if is_at_rest else [*left, *rates.values()]
    return known, free, [filled(residual, known) for residual in residuals], is_at_rest
