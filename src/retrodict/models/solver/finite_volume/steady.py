"""Damped Newton's method for steady equations on a mesh, with a banded finite-difference Jacobian."""

from dataclasses import dataclass, replace

import numpy as np

from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.finite_volume.interpreter import Interpreter
from retrodict.models.solver.finite_volume.mesh import Mesh
from retrodict.models.solver.finite_volume.refinement import Axes, MeshBackend, as_extras
from retrodict.models.solver.finite_volume.scheme import Scheme
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import Interpreted, Request
from retrodict.models.solver.shared.batch import MAX_LANES, SolveBatch, interleave
from retrodict.models.solver.shared.branch import GUESS, guess_at
from retrodict.models.solver.shared.sparsity import Band, banded

_LIMITS, _NEAR_LIMITS = (60, 40), (20, 7)  # Iterations, and halvings of each step.
# As shares of each component's largest value:
_SETTLED = 1e-8  # The step at which a solution is taken.
_UNDAMPED = 1e-4  # A step that is taken whole. Near the solution, rounding hides the fall of the residual.
_DIFFERENCE_STEP = 1e-7
_WORKING_SET = 1_500_000  # Numbers in a batch. More would save little of the interpreter's overhead, and cost memory.
_LARGEST_BAND_MATRIX = 30_000_000


class Steady(MeshBackend, Interpreted):
    def __init__(self, scheme: Scheme, request: Request) -> None:
        super().__init__(scheme, request)
        self.may_branch, self._bands = not scheme.form.is_linear(), dict[Axes, Band]()

    def seconds(self, refinement: float) -> float:
        band = self._band(self.typical_axes(refinement))
        return costs.newton(len(band.rank), band.width, len(self.form.axes), not self.may_branch)

    def can_refine_to(self, refinement: float) -> bool:
        if not super().can_refine_to(refinement):
            return False
        band = self._band(self.typical_axes(refinement))
        return len(band.rank) * (3 * band.width + 1) <= _LARGEST_BAND_MATRIX

    def batch_size(self, refinement: float) -> int:
        band = self._band(self.typical_axes(refinement))
        return int(np.clip(_WORKING_SET // (len(band.rank) * (3 * band.width + 32)), 1, MAX_LANES))

    def solve_batch(self, batch: SolveBatch, points: np.ndarray, refinement: float) -> tuple[Floats, np.ndarray]:
        axes = self.axes(cuts := self.cuts(batch), refinement)
        mesh, gave_up = self.mesh(axes), np.zeros(len(batch), bool)
        interpreter = Interpreter(mesh.wiring, self.form.components, batch, as_extras(cuts))
        equations, zeros = _Equations(mesh, self._band(axes), interpreter), np.zeros((len(batch), mesh.wiring.size))
        if not self.may_branch:
            # So long a step makes the difference exact, whatever the units.
            state = equations.newton_step(zeros, equations.residual(zeros), zeros + 2.0**200)[0]
        elif GUESS in batch.values:
            states = guess_at(batch, self.form.system, [axis.places(own) for axis, own in zip(axes, cuts, strict=True)])
            parts = [states.get(component.name, 0.0) for component in self.form.components]
            state, gave_up = _newton(equations, interleave(parts, len(batch), mesh.num_cells), is_near=True)
        else:
            state = np.full(zeros.shape, np.nan)
            for guess in (equations.guess(zeros), np.ones(state.shape)):
                if len(lost := np.flatnonzero(np.isnan(state).any(1))):
                    state[lost], gave_up[lost] = _newton(equations.select(lost), guess[lost])
        index, weight = mesh.interpolation(self.request, points, [own[:, None].repeat(len(points), 1) for own in cuts])
        buffer = interpreter.run(self.reading.stages, state)
        return (buffer[np.arange(len(batch))[:, None, None], index] * weight).sum(-1), gave_up

    def _band(self, axes: Axes) -> Band:
        if axes not in self._bands:
            self._bands[axes] = banded(self.scheme.rates, self.mesh(axes).wiring, self.form.components)
        return self._bands[axes]


@dataclass(frozen=True, eq=False)
class _Equations:
    """On one mesh, for a batch. A state is (lane, size)."""

    mesh: Mesh
    band: Band
    interpreter: Interpreter

    def select(self, index: Array) -> "_Equations":
        return replace(self, interpreter=self.interpreter.select(index))

    def residual(self, state: Floats) -> Floats:
        return self.interpreter.run(self.mesh.scheme.rates, state)[:, : state.shape[1]]

    def guess(self, zeros: Floats) -> Floats:
        """Each state level, at the largest value that its conditions give on an edge."""
        buffer, levels = self.interpreter.run(self.mesh.scheme.rates, zeros), []
        for state in self.mesh.form.system.states:
            values = np.nan_to_num(np.column_stack([zeros[:, 0], buffer[:, self.mesh.on_edges(state)]]))
            levels.append(np.take_along_axis(values, np.abs(values).argmax(1, keepdims=True), 1))
        return interleave(levels, len(zeros), self.mesh.num_cells)

    def sizes(self, state: Floats, if_zero: float) -> Floats:
        """The largest value of each component, for each of its cells."""
        largest = np.abs(state).reshape(len(state), self.mesh.num_cells, -1).max(1)
        return np.tile(np.where(largest > 0, largest, if_zero), self.mesh.num_cells)

    def newton_step(
        self, state: Floats, residual: Floats, differences: Floats, inertia: float = 0.0
    ) -> tuple[Floats, Floats]:
        """The step, NaN where the Jacobian is singular, and the weights that give its rows equal sizes."""
        from scipy.linalg import lapack

        band, width = self.band, self.band.width
        moved = (state + differences * (band.colours == colour) for colour in range(band.num_colours))
        stacked = np.stack([self.residual(each) - residual for each in moved], axis=1)
        weight = 1 / np.abs(stacked).max(1)
        stacked *= weight[:, None]
        matrix, rows, columns = np.zeros((*state.shape, 3 * width + 1)), band.rank[band.rows], band.rank[band.columns]
        matrix[:, columns, 2 * width + rows - columns] = stacked[:, band.colours[band.columns], band.rows]
        matrix[..., 2 * width] *= 1 + inertia
        step, wanted = np.full(state.shape, np.nan), (-residual * weight)[:, np.argsort(band.rank)]
        for lane in np.flatnonzero(np.isfinite(wanted).all(1)):
            *_, solution, singular = lapack.dgbsv(width, width, matrix[lane].T, wanted[lane], overwrite_ab=True)
            step[lane] = np.nan if singular else solution
        return step[:, band.rank] * differences, weight


def _newton(equations: _Equations, state: Floats, is_near: bool = False) -> tuple[Floats, np.ndarray]:
    """The solution, NaN where there is none, and the lanes where that was not because the equations gave NaN.

    With `is_near` it seeks the solution beside `state`, stable or not, and soon gives up if there is none.
    """
    max_iterations, max_halvings = _NEAR_LIMITS if is_near else _LIMITS
    result, index, sizes = np.full(state.shape, np.nan), np.arange(len(state)), equations.sizes
    residual = equations.residual(state)
    defined = np.isfinite(residual).all(1)
    for iteration in range(max_iterations):
        # Early steps follow the state in time, as it were, which leads to a stable solution where there are several.
        inertia, differences = 0.0 if is_near else 1e-3 / 30**iteration, _DIFFERENCE_STEP * sizes(state, 1.0)
        step, weight = equations.newton_step(state, residual, differences, inertia)
        settled = (np.abs(step) <= _SETTLED * sizes(state + step, 0.0)).all(1)
        result[index[settled]] = (state + step)[settled]
        norm, going = np.linalg.norm(residual * weight, axis=1), ~settled & np.isfinite(step).all(1)
        worse = going & (np.abs(step) > _UNDAMPED * sizes(state, 0.0)).any(1)
        for _ in range(max_halvings):
            residual = equations.residual(state + step)
            worse &= ~(np.linalg.norm(residual * weight, axis=1) < 1.001 * norm)
            if not worse.any():
                break
            step[worse] /= 2
        if not (going := going & ~worse).any():
            break
        index, state, residual = index[going], (state + step)[going], residual[going]
        equations = equations if going.all() else equations.select(going)
    return result, defined & np.isnan(result).any(1)
