"""Solving one experiment for a draw in each lane, and running its discrete adjoint.

A steady problem is one implicit stage. In time the stages are those of Hairer and Wanner's L-stable SDIRK method of
order 4 ("Solving Ordinary Differential Equations II", table 6.5), whose last stage is the end of the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from retrodict.compiled.host import WIDTH
from retrodict.compiled.rows import summed_by_name
from retrodict.language.arrays import Floats
from retrodict.models.fem.assembly import Assembler
from retrodict.models.fem.discretisation import Discretisation
from retrodict.models.fem.sparse_lu import LaneFactors, PivotedFactors, zeros
from retrodict.models.fem.timing import Zone
from retrodict.numerics.rows import Columns, size_of, take
from retrodict.priors.prior import Prior, Values

_DIAGONAL = 1 / 4
_BELOW = (
    (),
    (1 / 2,),
    (17 / 50, -1 / 25),
    (371 / 1360, -137 / 2720, 15 / 544),
    (25 / 24, -49 / 48, 125 / 16, -85 / 12),
)
NUM_STAGES = len(_BELOW)
_TOLERANCE = 1e-7  # Of Newton's last step, as a share of the state. What is left after it is about the square.
_MOST_ITERATIONS, _MOST_HALVINGS = 50, 12
_GUESSES = (1.0, 300.0)  # For a steady state, where zero fails, as with a power of it or a law of radiation.


class Reading(NamedTuple):
    """What the state at the end of one step adds to some of the answers."""

    points: np.ndarray
    matrix: sparse.csr_array
    transposed: sparse.csr_array


class Experiment:
    """The code for one setting of the data's columns."""

    def __init__(self, discretisation: Discretisation, prior: Prior, columns: Columns) -> None:
        self.discretisation = discretisation
        self.residual, self.boundary, self.initial = (
            [Assembler(integral, discretisation, prior, columns) for integral in integrals]
            for integrals in (discretisation.residual, discretisation.boundary_values, discretisation.initial_values)
        )


@dataclass(frozen=True)
class _Stage:
    inputs: Floats
    """(time order, row, lane)"""
    time: float
    rate: float


class Solution:
    """For up to a draw in each lane. `readings` are for the start and then each step, or else for the steady state."""

    def __init__(
        self,
        experiment: Experiment,
        zones: Sequence[Zone],
        readings: Sequence[Reading],
        num_points: int,
        values: Values,
        keeps_stages: bool,
    ) -> None:
        self._experiment, self._zones, self._readings, self._keeps_stages = experiment, zones, readings, keeps_stages
        self._grid, self._count = experiment.discretisation, size_of(values)
        self._values = take(values, np.minimum(np.arange(WIDTH), self._count - 1))
        parts = (*experiment.residual, *experiment.boundary, *experiment.initial)
        self._loaded = {part: part.loaded(self._values) for part in parts}
        self._factors: dict[float, LaneFactors | PivotedFactors] = {}
        """By the rate that they are for."""
        self._stages: list[_Stage] = []
        self._sums: dict[Assembler, dict[str, Floats]] = {}
        self.answers = np.zeros((num_points, WIDTH))
        if zones:
            self._evolve()
        else:
            self._settle()

    def pull_back(self, cotangents: Floats) -> Values:
        """From derivatives in the answers (point, lane) to those in the unknowns. One draw may take several."""
        self._sums = {}
        order = self._grid.form.num_inputs - 1
        later, stages = zeros(1 + order, self._grid.size), iter(reversed(self._stages))
        lengths = [zone.length for zone in self._zones for _ in range(zone.count)]
        for length, reading in zip(reversed(lengths), reversed(self._readings), strict=False):
            later[0] += reading.transposed @ cotangents[reading.points]
            pending, later = [*(np.zeros_like(later) for _ in _BELOW[1:]), later], np.zeros_like(later)
            for weights in reversed(_BELOW):
                in_base = self._stage_adjoint(next(stages), pending.pop())
                later[:order] += in_base
                for earlier, weight in zip(pending, weights, strict=True):
                    earlier[1:] += length * weight * in_base
        later[0] += self._readings[0].transposed @ cotangents[self._readings[0].points]
        for part, adjoint in zip(self._experiment.initial, later, strict=False):
            self._add_pull_back([part], _Stage(later, self._zones[0].start, 0.0), adjoint)
        if not self._zones:
            self._stage_adjoint(self._stages[0], later)
        return summed_by_name([part.in_values(self._values, sums) for part, sums in self._sums.items()])

    def _read(self, index: int, state: Floats) -> None:
        reading = self._readings[index]
        if len(reading.points):
            self.answers[reading.points] += reading.matrix @ state

    def _settle(self) -> None:
        grid, state = self._grid, zeros(self._grid.size)
        if not grid.form.is_linear:
            self._set_boundary_values(state, 0.0)
            for rows in grid.rows:
                fixed = rows[rows >= grid.num_free]
                state[rows] = state[fixed].mean(0) if len(fixed) else 0.0
        no_base = zeros(0, grid.size)
        stage = self._stage(state, no_base, 0.0, 0.0)
        for guess in () if grid.form.is_linear else _GUESSES:
            failed = np.isnan(stage.inputs[0, 0])
            if failed.any():
                stage = self._stage(np.where(failed, guess, stage.inputs[0]), no_base, 0.0, 0.0)
        self._stages = [stage]
        self._read(0, stage.inputs[0])

    def _evolve(self) -> None:
        known, done = zeros(len(self._experiment.initial), self._grid.size), 0
        for part, vector in zip(self._experiment.initial, known, strict=True):
            part.add_vector(self._loaded[part], known, self._zones[0].start, vector)
        state = known[0]
        self._read(0, state)
        for zone in self._zones:
            length = zone.length
            if not self._keeps_stages:
                self._factors.clear()
            for step in range(zone.count):
                slopes: list[Floats] = []
                for weights in _BELOW:
                    base = sum((length * weight * slope for weight, slope in zip(weights, slopes, strict=True)), known)
                    # A hair early, so that a step which ends at a switch sees the side that it has come from.
                    time = min(zone.start + length * (step + _DIAGONAL + sum(weights)), zone.end - 1e-7 * length)
                    stage = self._stage(state, base, time, 1 / (_DIAGONAL * length))
                    state = stage.inputs[0]
                    slopes.append(stage.inputs[1:])
                    if self._keeps_stages:
                        self._stages.append(stage)
                known, done = stage.inputs[:-1], done + 1
                self._read(done, state)

    def _set_boundary_values(self, state: Floats, time: float) -> None:
        state[self._grid.num_free :] = 0.0
        for part in self._experiment.boundary:
            part.add_vector(self._loaded[part], state, time, state)

    def _stage(self, guess: Floats, base: Floats, time: float, rate: float) -> _Stage:
        """The state at which the residual vanishes, if each time derivative is `rate` times the change from `base`."""
        free, stage = self._grid.num_free, _Stage(zeros(1 + len(base), self._grid.size), time, rate)
        state = stage.inputs[0]
        state[:] = guess
        self._set_boundary_values(state, time)

        def with_derivatives() -> _Stage:
            for order, own in enumerate(base):
                stage.inputs[order + 1] = rate * (stage.inputs[order] - own)
            return stage

        if self._grid.form.is_linear:
            step = self._residual(with_derivatives())
            self._factored(stage).solve(step)
            state[:free] -= step[:free]
            return with_derivatives()
        residual, is_done = self._residual(with_derivatives()), np.zeros(WIDTH, bool)
        for _ in range(_MOST_ITERATIONS):
            factors = self._factored(stage)
            factors.solve(residual)
            step, before, shares = residual[:free], state[:free].copy(), np.ones(WIDTH)
            scales = self._scales(state, residual)
            size = np.abs(step / scales).max(0)
            is_done = ~(size > _TOLERANCE)
            if is_done.all():
                state[:free] -= step
                break
            for _ in range(_MOST_HALVINGS):
                # Deuflhard's natural monotonicity test, which no scaling of the equations affects.
                state[:free] = before - shares * step
                residual = self._residual(with_derivatives())
                following = residual.copy()
                factors.solve(following)
                is_worse = ~(np.abs(following[:free] / scales).max(0) < size) & ~is_done
                if not is_worse.any():
                    break
                shares[is_worse] /= 2
        state[:, ~is_done | ~np.isfinite(state).all(0)] = np.nan
        return with_derivatives()

    def _scales(self, state: Floats, step: Floats) -> Floats:
        """For each free row, the size of its state."""
        rows, free = self._grid.rows, self._grid.num_free
        sizes = np.abs(state)
        sizes[:free] += np.abs(step[:free])
        largest = sizes[rows].max(1, keepdims=True)
        sizes[rows] = largest + 1e-6 * largest.max(0) + 1e-300
        return sizes[:free]

    def _residual(self, stage: _Stage) -> Floats:
        residual = zeros(self._grid.size)
        for part in self._experiment.residual:
            part.add_vector(self._loaded[part], stage.inputs, stage.time, residual)
        return residual

    def _factored(self, stage: _Stage) -> LaneFactors | PivotedFactors:
        if not (self._grid.jacobian_is_constant and stage.rate in self._factors):
            entries = zeros(self._grid.pattern.num_entries)
            for part in self._experiment.residual:
                part.add_matrix(self._loaded[part], stage.inputs, stage.time, stage.rate, entries)
            self._factors[stage.rate] = self._grid.pattern.factor(entries, self._count)
        return self._factors[stage.rate]

    def _stage_adjoint(self, stage: _Stage, in_inputs: Floats) -> Floats:
        """From the derivatives in a stage's inputs, which it overwrites, to those in its base."""
        free, boundary, order = self._grid.num_free, self._experiment.boundary, len(in_inputs) - 1

        def in_state() -> Floats:
            return sum((stage.rate**k * in_inputs[k] for k in range(1, order + 1)), in_inputs[0])

        adjoint = zeros(self._grid.size)
        adjoint[:free] = -in_state()[:free]
        (self._factored(stage) if order else self._factors[0.0]).solve(adjoint, transposed=True)
        boundary = [part for part in boundary if part.has_unknowns]
        self._add_pull_back(self._experiment.residual, stage, adjoint, in_inputs if order or boundary else None)
        if boundary:
            self._add_pull_back(boundary, stage, in_state())
        for k in range(order - 1, 0, -1):
            in_inputs[k] += stage.rate * in_inputs[k + 1]
        return -stage.rate * in_inputs[1:]

    def _add_pull_back(
        self, parts: Sequence[Assembler], stage: _Stage, adjoint: Floats, in_inputs: Floats | None = None
    ) -> None:
        for part in parts:
            if part.has_unknowns or in_inputs is not None:
                sums = self._sums.setdefault(part, {})
                part.add_pull_back(self._loaded[part], stage.inputs, stage.time, adjoint, sums, in_inputs)
