"""Steady equations on a mesh, by Newton's method with a banded Jacobian."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from retrodict.language.algebra import is_affine
from retrodict.language.arrays import Array, Floats
from retrodict.models.solver.lanes import Ask, Lanes
from retrodict.models.solver.plan import MeshPlan
from retrodict.models.solver.reading import read
from retrodict.models.solver.volumes import Volumes

MAX_ITERATIONS, _MOST_HALVINGS = 60, 40
_SETTLED = 1e-8


class Steady(MeshPlan):
    @cached_property
    def _affine(self) -> bool:
        system = self.form.system
        fluxes = [flux for along in self.form.fluxes.values() for flux in along.values()]
        roots = [*self.form.rates, *fluxes, *(condition.residual for condition in system.conditions)]
        return all(is_affine(root, [*self.form.uses(root), *self.scheme.slopes]) for root in roots)

    def seconds(self, refinement: float) -> float:
        size, band = self.extent(refinement)
        return size * (3e-7 * len(self.form.axes) + 3e-10 * band**2) * (1 if self._affine else 6)

    def lanes_at_once(self, refinement: float) -> int:
        size, band = self.extent(refinement)
        return int(np.clip(1_500_000 // (size * (3 * band + 32)), 1, 1024))

    def solve(self, lanes: Lanes, asks: Sequence[Ask], refinement: float) -> tuple[list[Array], np.ndarray]:
        volumes = self.volumes(lanes, refinement)
        state = np.zeros((len(lanes), volumes.num_cells * volumes.num_components))
        pattern, gave_up = _Pattern(volumes), np.zeros(len(lanes), bool)
        if self._affine:
            # So long a step makes the difference exact, whatever the units.
            residual = volumes.rates(0.0, state)
            state = pattern.newton_step(volumes, state, residual, np.full(state.shape, 2.0**200))[0]
        else:
            state[:] = np.nan
            for guess in (_guess(volumes), np.ones(state.shape)):
                if len(index := np.flatnonzero(np.isnan(state).any(1))):
                    state[index], gave_up[index] = _newton(volumes.select(index), pattern, guess[index])
        return read(
            volumes, np.zeros(1), state[:, None], asks, [np.zeros(len(ask.points), int) for ask in asks]
        ), gave_up


def _guess(volumes: Volumes) -> Floats:
    """Each state level, at the largest value that its conditions give on an edge."""
    blank = np.zeros((len(volumes.lanes), volumes.num_cells))
    edges, levels = volumes.edge_values(0.0, [blank] * volumes.num_components), []
    for state in volumes.scheme.form.system.states:
        values = np.nan_to_num(np.hstack([edge.reshape(len(blank), -1) for along in edges for edge in along[state]]))
        levels.append(np.take_along_axis(values, np.abs(values).argmax(1, keepdims=True), 1))
    return volumes.join(levels)


def _newton(volumes: Volumes, pattern: "_Pattern", state: Floats) -> tuple[Floats, np.ndarray]:
    """The solution, NaN where there is none, and the lanes where that was not because the equations gave NaN."""
    result, index = np.full(state.shape, np.nan), np.arange(len(state))
    residual = volumes.rates(0.0, state)
    defined = np.isfinite(residual).all(1)
    for iteration in range(MAX_ITERATIONS):
        # Early steps follow the state in time, as it were, which leads to a stable solution where there are several.
        inertia = 1e-3 / 30**iteration
        step, weight = pattern.newton_step(volumes, state, residual, 1e-7 * _sizes(volumes, state, 1.0), inertia)
        settled = (np.abs(step) <= _SETTLED * _sizes(volumes, state + step, 0.0)).all(1)
        result[index[settled]] = (state + step)[settled]
        misfit, going = np.linalg.norm(residual * weight, axis=1), ~settled & np.isfinite(step).all(1)
        # Near the solution, rounding hides the fall of the residual.
        worse = going & (np.abs(step) > 1e-4 * _sizes(volumes, state, 0.0)).any(1)
        for _ in range(_MOST_HALVINGS):
            residual = volumes.rates(0.0, state + step)
            worse &= ~(np.linalg.norm(residual * weight, axis=1) < 1.001 * misfit)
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


class _Pattern:
    """Where the Jacobian can be non-zero, with its columns coloured so that few differences give them all.

    The method is that of Curtis, Powell and Reid (1974).
    """

    def __init__(self, volumes: Volumes) -> None:
        shape, count, self.band = volumes.shape, volumes.num_components, volumes.band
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
                pairs.append(
                    volumes.position[[np.flatnonzero(kept), np.ravel_multi_index(near[:, kept], shape, "wrap")]]
                )
        self.rows, self.columns = (
            np.hstack(pairs)[:, :, None] * count + np.indices((count, count)).reshape(2, 1, -1)
        ).reshape(2, -1)

    def newton_step(
        self, volumes: Volumes, state: Floats, residual: Floats, nudge: Floats, inertia: float = 0.0
    ) -> tuple[Floats, Floats]:
        """The step, NaN where the Jacobian is singular, and the weights that give its rows equal sizes."""
        band, rows, columns = self.band, self.rows, self.columns
        rises = [
            volumes.rates(0.0, state + nudge * (self.colours == c)) - residual for c in range(self.colours.max() + 1)
        ]
        stacked = np.stack(rises, axis=1)
        weight = 1 / np.abs(stacked).max(1)
        stacked *= weight[:, None]
        matrix = np.zeros((*state.shape, 3 * band + 1))
        matrix[:, columns, 2 * band + rows - columns] = stacked[:, self.colours[columns], rows]
        matrix[..., 2 * band] *= 1 + inertia
        step, wanted = np.full(state.shape, np.nan), -residual * weight
        for lane in np.flatnonzero(np.isfinite(wanted).all(1)):
            *_, solution, singular = lapack.dgbsv(band, band, matrix[lane].T, wanted[lane], overwrite_ab=True)
            step[lane] = np.nan if singular else solution
        return step * nudge, weight
