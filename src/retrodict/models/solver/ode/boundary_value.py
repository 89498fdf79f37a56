"""Collocation, by SciPy's `solve_bvp`, for boundary-value ODEs of any order with conditions at any points."""

from collections.abc import Sequence

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import Node
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import Interpreted, Request
from retrodict.models.solver.shared.batch import SolveBatch, Staged, interleave
from retrodict.models.solver.shared.branch import GUESS, guess_at
from retrodict.models.solver.shared.form import Form, Unsolvable, miscounted
from retrodict.models.solver.shared.switches import Switches

_FIRST_NODES, _MAX_NODES = 17, 5000
_MAX_NEAR_NODES = 300  # From a guess, at first. Most guesses in a search lead nowhere, and should cost little.
_FIRST_TOLERANCE, _TIGHTEST_TOLERANCE = 1e-4, 1e-9  # Of the collocation residual.


def point_conditions(form: Form) -> list[tuple[float, Node]]:
    """Each condition's place and residual."""
    system, axis = form.system, str(form.time)
    found: dict[tuple[float, Node], None] = {}
    for condition in system.conditions:
        for face in condition.faces:
            outward = (system.geometry.side(face) or (axis, 0))[1]
            residual = form.reduced(form.on_side(condition, axis, outward))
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


class BoundaryValue(Interpreted):
    """The pieces between steps and conditions are laid over one another on [0, 1], and tied at their ends."""

    def __init__(self, form: Form, conditions: Sequence[tuple[float, Node]], request: Request) -> None:
        super().__init__(form, request)
        self.may_branch = not form.is_linear()
        self.places = np.array([place for place, _ in conditions])
        trees = form.rates, [residual for _, residual in conditions], list(map(form.tree_of, request.uses))
        self._rates, self._conditions, self._uses = (Staged(each, [form.clock, *form.components]) for each in trees)
        self._steps = Switches(form.rates, str(form.time), form, self.prior.inputs, kinks=False)

    def seconds(self, refinement: float) -> float:
        return costs.COLLOCATION

    def describe(self, refinement: float) -> dict[str, Array]:
        return {"tolerance": self._tolerance(refinement)}

    def _tolerance(self, refinement: float) -> float:
        return max(_FIRST_TOLERANCE / refinement**2, _TIGHTEST_TOLERANCE)

    def solve_batch(self, batch: SolveBatch, points: np.ndarray, refinement: float) -> tuple[Floats, np.ndarray]:
        low, high, steps = self._steps.low, self._steps.high, self._steps.places(batch)[0]
        cuts = np.unique([low, high, *self.places, *steps[(steps > low) & (steps < high)]])
        count, mesh = len(self.form.components), np.linspace(0, 1, _FIRST_NODES)
        most = min(_MAX_NEAR_NODES * refinement, _MAX_NODES) if GUESS in batch.values else _MAX_NODES
        for guess in self._guesses(batch, cuts, mesh):
            # The first pass finds the size of each component, since the solver's tolerance is not relative.
            first = self._collocate(batch, cuts, np.ones(count), mesh, guess, 1e-2, len(mesh))
            sizes = np.abs(first.y).reshape(-1, count, len(mesh)).max((0, 2))
            sizes = np.where(sizes > 0, sizes, 1.0)
            guess = first.y / np.tile(sizes, len(cuts) - 1)[:, None]
            solution = self._collocate(batch, cuts, sizes, mesh, guess, self._tolerance(refinement), int(most))
            if solution.success and np.isfinite(solution.y).all():
                return self._read(batch, points, cuts, sizes, solution.sol), np.zeros(1, bool)
        return np.full((1, len(points)), np.nan), np.isfinite(first.y).all()[None]

    def _guesses(self, batch: SolveBatch, cuts: Floats, mesh: Floats) -> list[Floats]:
        """Each (piece * component, node)."""
        places, components = cuts[:-1, None] + np.diff(cuts)[:, None] * mesh, self.form.components
        if GUESS not in batch.values:
            return [np.full((len(places) * len(components), len(mesh)), level) for level in (0.0, 1.0)]
        states, parts = guess_at(batch, self.form.system, [places.reshape(1, -1)]), []
        for component in components:
            part = states.get(component.name, 0 * places).reshape(places.shape)
            for _ in range(sum(component.orders)):
                part = np.gradient(part, mesh, axis=1, edge_order=2) / np.diff(cuts)[:, None]
            parts.append(part)
        return [np.stack(parts, axis=1).reshape(-1, len(mesh))]

    def _collocate(
        self, batch: SolveBatch, cuts: Floats, sizes: Floats, mesh: Floats, guess: Floats, tolerance: float, most: int
    ) -> Array:
        from scipy.integrate import solve_bvp

        count, widths = len(sizes), np.diff(cuts)[:, None]
        compute_rates, compute_conditions = self._rates.bind(batch), self._conditions.bind(batch)
        at = np.searchsorted(cuts, self.places)

        def rates(shares: Floats, scaled: Floats) -> Floats:
            places = cuts[:-1, None] + widths * np.clip(shares, 1e-11, 1 - 1e-11)
            parts = (scaled.reshape(len(widths), count, -1) * sizes[:, None]).swapaxes(0, 1).reshape(count, 1, -1)
            found = interleave(compute_rates([places.reshape(1, -1), *parts]), 1, places.size)
            found = found.reshape(*places.shape, count) * widths[..., None] / sizes
            return found.swapaxes(1, 2).reshape(scaled.shape)

        def residuals(values: Floats) -> Floats:
            found = interleave(compute_conditions([self.places[None], *values.T[:, None]]), 1, count)
            return np.diagonal(found.reshape(count, count))

        changes = [residuals(np.tile(row, (count, 1))) - residuals(np.zeros((count, count))) for row in np.diag(sizes)]
        weights = np.nan_to_num(1 / np.abs(changes).max(0), nan=1.0, posinf=1.0)

        def ends(starts: Floats, finishes: Floats) -> Floats:
            values = np.concatenate([starts, finishes[-count:]]).reshape(-1, count)[at] * sizes
            return np.concatenate([residuals(values) * weights, starts[count:] - finishes[:-count]])

        return solve_bvp(rates, ends, mesh, guess, tol=tolerance, max_nodes=most)

    def _read(self, batch: SolveBatch, points: np.ndarray, cuts: Floats, sizes: Floats, curve: Array) -> Floats:
        places = self.request.points[points, 0]
        piece = np.searchsorted(cuts[1:-1], places, side="right")
        every = curve((places - cuts[piece]) / np.diff(cuts)[piece]).reshape(len(cuts) - 1, len(sizes), len(places))
        parts = (every[piece, :, np.arange(len(places))] * sizes).T[:, None]
        found = interleave(self._uses.bind(batch)([places[None], *parts]), 1, len(places)).reshape(len(places), -1)
        return found[np.arange(len(places)), self.request.use_at[points]][None]
