"""The first state of an ODE: by algebra where the conditions allow, and otherwise by multi-start root finding."""

from functools import partial

import numpy as np

from retrodict.errors import ProblemError, listing
from retrodict.language.algebra import differentiate, is_affine
from retrodict.language.arrays import Array, Floats
from retrodict.language.printer import show
from retrodict.language.tree import ONE, applications, is_call, symbols_in, walk
from retrodict.models.solver.ode.continuation import Linearised, find_roots, is_stable
from retrodict.models.solver.shared.batch import Bound, SolveBatch, Staged, interleave
from retrodict.models.solver.shared.form import Form, Unsolvable
from retrodict.models.solver.stepping.initial_conditions import InitialConditions

_LEVELS = np.array([1, 1e-20, 1e-9, 1e-6, 1e-3, 0.1, 30, 1e3, 1e6, 1e9])  # Units are unknown, so guesses span widely.
_NEGATIVE_LEVELS = np.array([-0.1, -3, -100])  # Membrane potentials rest below zero, in volts or millivolts.
_NUM_SEARCHED = 4  # Lanes of a batch that get every guess at first.
_MOST_SEARCHED = 128  # And afterwards, of those in which the roots of the first lead nowhere.
_SAME_ROOT = 1e-5  # Relative. Far above the error of a root.


class InitialState(InitialConditions):
    """A start at rest is the stable steady state, not just any root. A draw with none fails; several are refused."""

    def __init__(self, form: Form) -> None:
        super().__init__(form)
        self.form, residuals = form, self.residuals
        if not self.is_explicit and set(form.uses(*residuals)) != set(self.free):
            raise Unsolvable(f"the conditions at the start of {form.time} do not fix every state")
        if applications([*self.values, *residuals], {past.name for past in form.system.pasts}):
            raise Unsolvable(
                "a condition at the start depends on a delayed state; for a start at rest, use equilibrate"
            )
        jacobian = [differentiate(residual, free) for residual in residuals for free in self.free]
        self._system = Staged([*residuals, *jacobian], [form.clock, *self.free])
        denominators = [n.args[1] for n in walk(*residuals) if is_call(n, "/")]
        poles = [node for node in denominators if form.uses(node) and is_affine(node, self.free)]
        self._poles = Staged([ONE, *poles], [form.clock, *self.free])
        self._state = Staged(self.values, [form.clock, *self.free])

    def state(self, batch: SolveBatch) -> Array:
        """(lane, component), NaN for a lane that has no such state."""
        free = np.zeros((len(batch), len(self.free))) if self.is_explicit else self._iterated(batch)
        state = self._at(self._state.bind(batch), free)
        if not (self.is_explicit and self.is_at_rest):
            return state
        free = state[:, np.array([self.form.components.index(component) for component in self.free])]
        jacobian = self._linearised(self._system.bind(batch), free)[1]
        return np.where(is_stable(jacobian)[:, None], state, np.nan)

    def _at(self, trees: Bound, x: Array) -> Array:
        """(lane, tree), from the free components (lane, component)."""
        return interleave(trees([self.form.start, *x.T[..., None]]), len(x), 1)

    def _linearised(self, system: Bound, x: Array) -> tuple[Array, Array]:
        """The residuals and their Jacobian."""
        both = self._at(system, x).reshape(len(x), -1, len(self.free))
        return both[:, 0], both[:, 1:]

    def _iterated(self, batch: SolveBatch) -> Floats:
        """(lane, free component). A few lanes are searched in full, and the rest begin from what those found."""
        every, guesses = np.arange(len(batch)), _guesses(len(self.free))
        searched = self._roots_from(batch.select(every[:: len(every) // _NUM_SEARCHED + 1]), guesses)
        if len(searched) == len(batch):
            return searched
        known = searched[np.isfinite(searched).all(1)]
        # A population that is absent in one lane may grow in another.
        near = np.where(known == 0, _LEVELS[1], known)[[0, -1] if len(known) else []]
        found = self._roots_from(batch, np.vstack([near, guesses[:1]]))
        if len(lost := np.flatnonzero(np.isnan(found).any(1))[:_MOST_SEARCHED]):
            found[lost] = self._roots_from(batch.select(lost), guesses)
        return found

    def _roots_from(self, batch: SolveBatch, guesses: Floats) -> Floats:
        """The one root of each lane, or NaN."""
        pairs = batch.select(np.repeat(np.arange(len(batch)), len(guesses)))

        def system_of(index: np.ndarray) -> Linearised:
            return partial(self._linearised, self._system.bind(pairs.select(index)))

        duration = self.form.end - self.form.start if self.is_at_rest else None
        ends = find_roots(system_of, np.tile(guesses, (len(batch), 1)), duration)
        # Past a pole, such as that of c/(K + c), a formula no longer means what it was written for.
        poles = self._poles.bind(pairs)
        sides = [self._at(poles, x) for x in (ends, np.abs(ends))]
        ends[(sides[0] * sides[1] < 0).any(1)] = np.nan
        ends = ends.reshape(len(batch), len(guesses), -1)
        first = ends[np.arange(len(ends)), np.isfinite(ends).all(2).argmax(1)][:, None]
        sizes = np.abs(ends) + np.abs(first)
        apart = np.abs(ends - first) > _SAME_ROOT * sizes + 1e-12 * sizes.max(2, keepdims=True) + 1e-100
        for lane, other, component in np.argwhere(apart)[:1]:
            raise self._ambiguous(batch, lane, component, first[lane, 0, component], ends[lane, other, component])
        return first[:, 0]

    def _ambiguous(self, batch: SolveBatch, lane: int, component: int, one: float, other: float) -> ProblemError:
        used = sorted(symbols_in(*self.residuals) & self.form.system.parameters)
        numbers = [name for name in used if np.ndim(batch.values[name]) == 1]
        place = listing(f"{name} = {batch.values[name][batch.draws[lane]]:.4g}" for name in numbers)
        name, time = show(self.free[component]), self.form.time
        if self.is_at_rest:
            fault = "the system has several steady states to start from"
            remedy = f"State the initial value, or start the domain earlier at a value from which {name} comes to rest."
        else:
            fault = "the conditions at the start have several solutions"
            remedy = f"State the initial value. For a start at rest, write d({self.free[component].name}, {time}) = 0."
        found = f"{name} = {one:.4g} and {other:.4g}" + (f" where {place}" if place else "")
        return ProblemError(f"[model] equations: {fault}, such as {found}. {remedy}")


def _guesses(size: int) -> Floats:
    """All components level; then each in turn high, low or negative, to find bistability or a resting potential."""
    uneven = np.append(_NEGATIVE_LEVELS, [1e-3, 1e3] if size > 1 else [])
    singled = np.where(np.eye(size, dtype=bool), uneven[:, None, None], 0.1).reshape(-1, size)
    return np.vstack([_LEVELS[:, None] * np.ones(size), singled])
