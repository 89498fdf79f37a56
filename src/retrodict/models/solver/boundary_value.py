"""Boundary-value ODEs of any order, with conditions at any points, by SciPy's collocation solver."""

from collections.abc import Sequence

import numpy as np
from scipy.integrate import solve_bvp

from retrodict.inference.model import Scope
from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import Name, Node, Number
from retrodict.models.equations.statements import normal_name
from retrodict.models.solver.form import Form
from retrodict.models.solver.isolation import Unsolvable, filled, miscounted
from retrodict.models.solver.lanes import Ask, Lanes, Staged, interleave
from retrodict.models.solver.plan import Plan
from retrodict.models.solver.reading import tree_of
from retrodict.models.solver.switches import Switches

MAX_NODES = 5000


def point_conditions(form: Form) -> list[tuple[float, Node]]:
    """Each condition's place and residual."""
    system, axis = form.system, str(form.time)
    found: dict[tuple[float, Node], None] = {}
    for condition in system.conditions:
        for face in condition.faces:
            outward = Number(float((system.geometry.side(face) or (axis, 0))[1]))
            residual = form.reduced(filled(condition.residual, {Name(normal_name(axis)): outward}))
            if not set(form.uses(residual)) <= set(form.components):
                raise Unsolvable(f"{condition.line} holds a higher derivative than the equations")
            found[face.fixed[0][1], residual] = None
    if system.jumps or system.geometry.periodic:
        raise Unsolvable(f"jumps need every condition at the start of {axis}, and periodic equations second order")
    if len(found) != len(form.components):
        reason = miscounted(len(form.components), len(found), "in all")
        if len(found) > len(form.components) and system.geometry.time:
            latest = max(system.conditions, key=lambda condition: condition.faces[0].fixed)
            reason += f" (if {latest.text!r} is meant as a dose, write it with +=)"
        raise Unsolvable(reason)
    return list(found)


class BoundaryValue(Plan):
    """The pieces between steps and conditions are laid over one another on [0, 1], and tied at their ends."""

    def __init__(self, form: Form, conditions: Sequence[tuple[float, Node]], scope: Scope) -> None:
        self.form, self.places = form, np.array([place for place, _ in conditions])
        self._varying = [form.clock, *form.components]
        self._rates = Staged(form.rates, self._varying)
        self._conditions = Staged([residual for _, residual in conditions], self._varying)
        self._steps = Switches(form.rates, str(form.time), form, scope.prior.inputs, kinks=False)

    def seconds(self, refinement: float) -> float:
        return 0.01

    def describe(self, refinement: float) -> dict[str, Array]:
        return {"tolerance": self._tolerance(refinement)}

    def _tolerance(self, refinement: float) -> float:
        return max(1e-4 / refinement**2, 1e-9)

    def solve(self, lanes: Lanes, asks: Sequence[Ask], refinement: float) -> tuple[list[Array], np.ndarray]:
        low, high, steps = self._steps.low, self._steps.high, self._steps.places(lanes)[0]
        cuts = np.unique([low, high, *self.places, *steps[(steps > low) & (steps < high)]])
        count, mesh = len(self.form.components), np.linspace(0, 1, 17)
        for level in (0.0, 1.0):
            # The first pass finds the size of each component, since the solver's tolerance is not relative.
            guess = np.full(((len(cuts) - 1) * count, len(mesh)), level)
            first = self._collocate(lanes, cuts, np.ones(count), mesh, guess, 1e-2, len(mesh))
            sizes = np.abs(first.y).reshape(-1, count, len(mesh)).max((0, 2))
            sizes = np.where(sizes > 0, sizes, 1.0)
            guess = first.y / np.tile(sizes, len(cuts) - 1)[:, None]
            solution = self._collocate(lanes, cuts, sizes, mesh, guess, self._tolerance(refinement), MAX_NODES)
            if solution.success and np.isfinite(solution.y).all():
                return [self._read(lanes, ask, cuts, sizes, solution.sol) for ask in asks], np.zeros(1, bool)
        return [np.full((1, len(ask.points)), np.nan) for ask in asks], np.isfinite(first.y).all()[None]

    def _collocate(
        self, lanes: Lanes, cuts: Floats, sizes: Floats, mesh: Floats, guess: Floats, tolerance: float, most: int
    ) -> Array:
        count, widths = len(sizes), np.diff(cuts)[:, None]
        compute_rates, compute_conditions = self._rates.bind(lanes), self._conditions.bind(lanes)
        at = np.searchsorted(cuts, self.places)

        def rates(shares: Floats, scaled: Floats) -> Floats:
            places = cuts[:-1, None] + widths * np.clip(shares, 1e-11, 1 - 1e-11)
            parts = (scaled.reshape(len(widths), count, -1) * sizes[:, None]).swapaxes(0, 1).reshape(count, 1, -1)
            found = interleave(compute_rates([places.reshape(1, -1), *parts]), 1, places.size)
            return (
                (found.reshape(*places.shape, count) * widths[..., None] / sizes).swapaxes(1, 2).reshape(scaled.shape)
            )

        def misses(values: Floats) -> Floats:
            found = interleave(compute_conditions([self.places[None], *values.T[:, None]]), 1, count)
            return np.diagonal(found.reshape(count, count))

        rises = [misses(np.tile(row, (count, 1))) - misses(np.zeros((count, count))) for row in np.diag(sizes)]
        weights = np.nan_to_num(1 / np.abs(rises).max(0), nan=1.0, posinf=1.0)

        def ends(starts: Floats, finishes: Floats) -> Floats:
            values = np.concatenate([starts, finishes[-count:]]).reshape(-1, count)[at] * sizes
            return np.concatenate([misses(values) * weights, starts[count:] - finishes[:-count]])

        return solve_bvp(rates, ends, mesh, guess, tol=tolerance, max_nodes=most)

    def _read(self, lanes: Lanes, ask: Ask, cuts: Floats, sizes: Floats, curve: Array) -> Floats:
        places = ask.points[:, 0]
        piece = np.searchsorted(cuts[1:-1], places, side="right")
        every = curve((places - cuts[piece]) / np.diff(cuts)[piece]).reshape(len(cuts) - 1, len(sizes), len(places))
        parts = (every[piece, :, np.arange(len(places))] * sizes).T[:, None]
        value = Staged([tree_of(self.form, ask.use)], self._varying).bind(lanes)([places[None], *parts])[0]
        return np.broadcast_to(value, (1, len(places)))
