"""Damped Newton's method for steady equations on a mesh, with a banded finite-difference Jacobian."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from retrodict.language.algebra import is_affine
from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.finite_volume.mesh import MeshBackend
from retrodict.models.solver.finite_volume.volumes import Volumes
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.batch import MAX_LANES, SolveBatch, StateQuery, interleave

_MAX_ITERATIONS, _MAX_HALVINGS = 60, 40
# As shares of each component's largest value:
_SETTLED = 1e-8  # The step at which a solution is taken.
_UNDAMPED = 1e-4  # A step that is taken whole. Near the solution, rounding hides the fall of the residual.
_DIFFERENCE_STEP = 1e-7
_WORKING_SET = 1_500_000  # Numbers in a batch. More would save little of the interpreter's overhead, and cost memory.


class Steady(MeshBackend):
    @cached_property
    def _is_linear(self) -> bool:
        form = self.form
        roots = [*form.rates, *form.all_fluxes, *(condition.residual for condition in form.system.conditions)]
        return all(is_affine(root, [*form.uses(root), *form.divergences]) for root in roots)

    def seconds(self, refinement: float) -> float:
        mesh = self.discretise(self.typical, refinement)
        return costs.newton(mesh.size, mesh.band, len(mesh.axes), self._is_linear)

    def batch_size(self, refinement: float) -> int:
        mesh = self.discretise(self.typical, refinement)
        return int(np.clip(_WORKING_SET // (mesh.size * (3 * mesh.band + 32)), 1, MAX_LANES))

    def solve(self, batch: SolveBatch, queries: Sequence[StateQuery], refinement: float) -> tuple[list[Array], Array]:
        volumes = self.discretise(batch, refinement)
        pattern, gave_up, zeros = _Sparsity(volumes), np.zeros(len(batch), bool), volumes.first_state
        if self._is_linear:
            # So long a step makes the difference exact, whatever the units.
            state = pattern.newton_step(volumes, zeros, volumes.rhs(0.0, zeros), zeros + 2.0**200)[0]
        else:
            state = np.full(zeros.shape, np.nan)
            for guess in (_guess(volumes), np.ones(state.shape)):
                if len(index := np.flatnonzero(np.isnan(state).any(1))):
                    state[index], gave_up[index] = _newton(volumes.select(index), pattern, guess[index])
        return volumes.read(np.zeros(1), state[:, None], queries), gave_up


def _guess(volumes: Volumes) -> Floats:
    """Each state level, at the largest value that its conditions give on an edge."""
    edges, levels, num_lanes = volumes.edge_values(0.0, volumes.first_state), [], len(volumes.batch)
    for state in volumes.form.system.states:
        values = np.nan_to_num(np.hstack([edge.reshape(num_lanes, -1) for along in edges for edge in along[state]]))
        levels.append(np.take_along_axis(values, np.abs(values).argmax(1, keepdims=True), 1))
    return interleave(levels, num_lanes, volumes.num_cells)


def _newton(volumes: Volumes, pattern: "_Sparsity", state: Floats) -> tuple[Floats, np.ndarray]:
    """The solution, NaN where there is none, and the lanes where that was not because the equations gave NaN."""
    result, index = np.full(state.shape, np.nan), np.arange(len(state))
    residual = volumes.rhs(0.0, state)
    defined = np.isfinite(residual).all(1)
    for iteration in range(_MAX_ITERATIONS):
        # Early steps follow the state in time, as it were, which leads to a stable solution where there are several.
        inertia, differences = 1e-3 / 30**iteration, _DIFFERENCE_STEP * _sizes(volumes, state, 1.0)
        step, weight = pattern.newton_step(volumes, state, residual, differences, inertia)
        settled = (np.abs(step) <= _SETTLED * _sizes(volumes, state + step, 0.0)).all(1)
        result[index[settled]] = (state + step)[settled]
        norm, going = np.linalg.norm(residual * weight, axis=1), ~settled & np.isfinite(step).all(1)
        worse = going & (np.abs(step) > _UNDAMPED * _sizes(volumes, state, 0.0)).any(1)
        for _ in range(_MAX_HALVINGS):
            residual = volumes.rhs(0.0, state + step)
            worse &= ~(np.linalg.norm(residual * weight, axis=1) < 1.001 * norm)
            if not worse.any():
                break
            step[worse] /= 2
        if not (going := going & ~worse).any():
            break
        index, state, residual = index[going], (state + step)[going], residual[going]
        volumes = volumes if going.all() else volumes.select(going)
    return result, defined & np.isnan(result).any(1)


def _sizes(volumes: Volumes, state: Floats, if_zero: float) -> Floats:
    """The largest value of each component, for each of its cells."""
    largest = np.abs(state).reshape(len(state), volumes.num_cells, -1).max(1)
    return np.tile(np.where(largest > 0, largest, if_zero), volumes.num_cells)


class _Sparsity:
    """Column colouring (Curtis, Powell and Reid 1974), so that a few differences give the whole sparse Jacobian."""

    def __init__(self, volumes: Volumes) -> None:
        shape, count, self.band = volumes.shape, len(volumes.form.components), volumes.band
        cells = np.indices(shape).reshape(len(shape), -1)
        periodic = [edges.periodic for edges in volumes.scheme.edges]
        colour = np.zeros(volumes.num_cells, int)
        for along, size, reach, wraps in zip(cells, shape, volumes.reach, periodic, strict=True):
            period = 2 * reach + 1
            regular = size - size % period if wraps else size
            colour = colour * 2 * period + np.where(along < regular, along % period, period + along - regular)
        colours = np.empty((volumes.num_cells, count), int)
        colours[volumes.position] = np.unique(colour, return_inverse=True)[1][:, None] * count + np.arange(count)
        self.colours = colours.ravel()
        pairs = []
        for offset in itertools.product(*(range(-reach, reach + 1) for reach in volumes.reach)):
            if volumes.scheme.mixed or np.count_nonzero(offset) <= 1:
                near = cells + np.array(offset)[:, None]
                kept = ((near >= 0) & (near < np.array(shape)[:, None]) | np.array(periodic)[:, None]).all(0)
                neighbours = np.ravel_multi_index(near[:, kept], shape, "wrap")
                pairs.append(volumes.position[[np.flatnonzero(kept), neighbours]])
        component_pairs = np.indices((count, count)).reshape(2, 1, -1)
        self.rows, self.columns = (np.hstack(pairs)[:, :, None] * count + component_pairs).reshape(2, -1)

    def newton_step(
        self, volumes: Volumes, state: Floats, residual: Floats, differences: Floats, inertia: float = 0.0
    ) -> tuple[Floats, Floats]:
        """The step, NaN where the Jacobian is singular, and the weights that give its rows equal sizes."""
        from scipy.linalg import lapack

        band, rows, columns = self.band, self.rows, self.columns
        moved = (state + differences * (self.colours == colour) for colour in range(self.colours.max() + 1))
        stacked = np.stack([volumes.rhs(0.0, each) - residual for each in moved], axis=1)
        weight = 1 / np.abs(stacked).max(1)
        stacked *= weight[:, None]
        matrix = np.zeros((*state.shape, 3 * band + 1))
        matrix[:, columns, 2 * band + rows - columns] = stacked[:, self.colours[columns], rows]
        matrix[..., 2 * band] *= 1 + inertia
        step, wanted = np.full(state.shape, np.nan), -residual * weight
        for lane in np.flatnonzero(np.isfinite(wanted).all(1)):
            *_, solution, singular = lapack.dgbsv(band, band, matrix[lane].T, wanted[lane], overwrite_ab=True)
            step[lane] = np.nan if singular else solution
        return step * differences, weight
