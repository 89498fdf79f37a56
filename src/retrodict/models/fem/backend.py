"""Finite elements as a backend of the solver, made ready for the points of one request."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Threads
from retrodict.errors import ProblemError
from retrodict.language.algebra import JUMPS
from retrodict.language.arrays import Array, Floats
from retrodict.language.printer import show
from retrodict.language.tree import Name, applications, is_call, symbols_in, walk
from retrodict.models.fem.discretisation import Discretisation
from retrodict.models.fem.hierarchy import Hierarchy
from retrodict.models.fem.solution import NUM_STAGES, Experiment, Reading, Solution
from retrodict.models.fem.sparse_lu import MOST_IN_LANES
from retrodict.models.fem.timing import Zone, interpolation, zones
from retrodict.models.fem.variation import Variation, hides_feature, variation
from retrodict.models.fem.weak_form import WeakForm
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import MAX_REFINEMENT, Backend, Request
from retrodict.models.solver.shared.form import Unsolvable
from retrodict.numerics.rows import joined, members, size_of, take
from retrodict.priors.prior import Values

MAX_UNKNOWNS = {1: 400_000, 2: 600_000, 3: 60_000}
"""Nodes times states, by the dimension."""
_REACH = 0.05  # Of the mesh's extent. Points are checked against the true region, which a coarse mesh only approaches.
_FIRST_STEPS, _MOST_FIRST_STEPS, _LEAST_IN_ZONE = 8, 4096, 6
_NEGLIGIBLE = 1e-4  # An error of the steps, as a share of the answers, that is not worth balancing against the mesh's.
_FOR_FILE = "Give a mesh that is coarser where little happens, and finer at corners, sources and sensors."
_IN_CACHE = 500_000  # Entries of the factors.
_WORTH_THREADS = 2e-3  # Seconds for a block of draws.


@dataclass(frozen=True, eq=False)
class Plan:
    """One experiment at one refinement."""

    experiment: Experiment
    zones: list[Zone]
    readings: list[Reading]
    points: np.ndarray
    """Those of the request that belong to it."""


class FiniteElements(Backend):
    meshed = True
    lanes = WIDTH
    largest_jump = 2  # The first estimate of the error comes from a lower degree, and is far too high.

    def __init__(self, form: WeakForm, degree: int, request: Request) -> None:
        self.weak_form, self.request, self.prior, system = form, request, request.scope.prior, form.system
        self.order = min(degree + 1, 4)
        # Stiff steps lose some of their order, and a corner that points into the region costs much of the mesh's.
        self.fastest_fall = min(2**self.order, 3 if system.geometry.region else 6 if form.time else 16)
        self.remedy = _FOR_FILE if system.mesh_file else ""
        self._degree, self._plans = degree, lru_cache(maxsize=4)(self._planned)
        self._experiments = lru_cache(maxsize=4)(self._compiled)
        for use in request.uses:
            in_time = form.orders(use)[0]
            if sum(use.orders) - in_time > 1 or in_time > 2:
                raise ProblemError(
                    f"Finite elements cannot give {show(use)}: only first derivatives in space, and second in time. "
                    "Write it in other terms, by way of the equation."
                )
        moving = {*self.prior.unknowns, *system.states}
        if any(
            is_call(node, *JUMPS) and symbols_in(node) & moving and symbols_in(node) - set(self.prior.unknowns)
            for node in walk(*system.roots)
        ):
            self.why_no_gradient = "an unknown or a state moves a step in the equations"
            self.fastest_fall, self.remedy = 2, "Smooth the step that an unknown or a state moves, as with `logistic`."

    @cached_property
    def hierarchy(self) -> Hierarchy:
        form, unknowns, variations = self.weak_form, self.prior.unknowns, []
        fields = applications(form.system.roots, [name for name, unknown in unknowns.items() if unknown.basis])
        for name in form.space:
            found = [variation(form.system, self.request, name, solve) for solve in range(self.request.num_solves)]
            breaks = np.unique(np.concatenate([each.breaks for each in found]))
            bases = [unknowns[use.name].basis for use in fields if Name(name) in use.args]
            counts = [np.ptp(breaks) / np.sqrt(basis.shortest * basis.longest) for basis in bases if basis]
            variations.append(Variation(breaks, max([*counts, *(each.num_cells for each in found)])))
        return Hierarchy(form, self._degree, variations)

    def solve(self, values: Values, refinement: float, threads: Threads, tied: int = 1) -> tuple[Floats, np.ndarray]:
        answers = self._answers(self.plans(refinement), values, threads, WIDTH * self.seconds(refinement))
        return answers, np.isnan(answers.sum(1)) & (not self.weak_form.is_linear)

    def plans(self, refinement: float) -> list[Plan]:
        return self._plans(refinement, self._num_steps)

    def solved(self, plans: Sequence[Plan], values: Values, keeps_stages: bool) -> list[Solution]:
        """Each experiment, for up to a draw in each lane."""
        with np.errstate(all="ignore"):
            return [Solution(p.experiment, p.zones, p.readings, len(p.points), values, keeps_stages) for p in plans]

    def answers_of(self, plans: Sequence[Plan], solutions: Sequence[Solution]) -> Floats:
        """(lane, point)"""
        answers = np.empty((WIDTH, len(self.request.points)))
        for plan, solution in zip(plans, solutions, strict=True):
            answers[:, plan.points] = solution.answers.T
        return answers

    def seconds(self, refinement: float) -> float:
        form, size = self.weak_form, self.hierarchy.num_nodes(refinement)
        count, dimension, degree = len(form.system.states), len(form.space), self.hierarchy.level(refinement)[1]
        fill, work = [(3, 5), (4 * np.log2(size + 1), 12 * size**0.5), (12 * size ** (1 / 3), 10 * size)][dimension - 1]
        factoring = size * count**2 * (count * work + 4 * (degree + 2) ** (2 * dimension - 1))
        solving = size * count * (3 * count * fill + 20 * dimension * (degree + 1) ** dimension) + 1e5
        num_stages = NUM_STAGES * refinement * (self._num_steps + _LEAST_IN_ZONE) if form.time else 1
        iterations = 1 if form.is_linear else 3 if form.time else 8
        num_factored = min(num_stages, 3) if form.is_linear else num_stages * iterations
        stored = size * count**2 * fill
        slowing = 1 if stored < _IN_CACHE else 2.5 if stored < MOST_IN_LANES else 10
        return 6e-10 * slowing * (num_factored * factoring + num_stages * iterations * solving) / costs.USUAL_LANES

    def can_refine_to(self, refinement: float) -> bool:
        hierarchy, form = self.hierarchy, self.weak_form
        if hierarchy.is_fixed:
            return bool(form.time) and refinement <= MAX_REFINEMENT
        if refinement > MAX_REFINEMENT or self.rounded(refinement) != refinement:
            return False
        size = hierarchy.num_nodes(refinement) * len(form.system.states)
        longest = costs.FINEST_FRONT if self.why_no_gradient else costs.FINEST_MESH
        return size <= MAX_UNKNOWNS[len(form.space)] and self.seconds(refinement) <= longest

    def rounded(self, refinement: float) -> float:
        """A mesh from a file can only be halved."""
        return 2.0 ** math.ceil(math.log2(refinement)) if self.hierarchy.file else refinement

    def hides_feature(self, refinement: float) -> bool:
        points = self.hierarchy.at(refinement).space.interior.points
        with np.errstate(all="ignore"):
            return hides_feature(self.weak_form.system, self.request, points.reshape(-1, points.shape[-1]))

    def describe(self, refinement: float) -> dict[str, Array]:
        grid = self.hierarchy.at(refinement)
        details = {"elements": grid.space.degree, "cells": grid.space.mesh.num_cells, "nodes": grid.space.size}
        if self.weak_form.time and len(self.request.points):
            details["steps"] = max(len(plan.readings) - 1 for plan in self.plans(refinement))
        return details

    def _answers(self, plans: Sequence[Plan], values: Values, threads: Threads, seconds: float) -> Floats:
        def block(start: int) -> Floats:
            if threads.stop[0]:
                raise KeyboardInterrupt
            return self.answers_of(plans, self.solved(plans, take(values, slice(start, start + WIDTH)), False))

        # The first block compiles the code, and is not shared.
        first, starts = block(0), range(WIDTH, size_of(values), WIDTH)
        if threads.count == 1 or len(starts) < 2 or seconds < _WORTH_THREADS:
            return joined([first, *map(block, starts)])[: size_of(values)]
        pool = ThreadPoolExecutor(threads.count)
        try:
            return joined([first, *pool.map(block, starts)])[: size_of(values)]
        finally:
            pool.shutdown(cancel_futures=True)

    @cached_property
    def _in_time(self) -> list[Variation]:
        system, time = self.weak_form.system, str(self.weak_form.time)
        return [variation(system, self.request, time, solve) for solve in range(self.request.num_solves)]

    @cached_property
    def _num_steps(self) -> int:
        """At the first refinement: enough that they err no more than its mesh, about the middle of the prior."""
        if not (self.weak_form.time and len(self.request.points)):
            return 0
        count = int(np.clip(2 * max(each.num_cells for each in self._in_time), _FIRST_STEPS, _MOST_FIRST_STEPS))
        values = self.prior.values(
            self.prior.start() + np.random.default_rng(0).normal(0, 0.5, (4, self.prior.dimension))
        )

        def answers(factor: float, num_steps: int, least: int) -> Floats:
            return self._answers(self._planned(0.5 * factor, num_steps, least), values, Threads(), 0.0)

        def gap(one: Floats, other: Floats) -> float:
            shares = np.abs(one - other).max(1) / (np.ptp(one, axis=1) + 1e-3 * np.abs(one).max(1) + 1e-300)
            return float(np.median(np.nan_to_num(shares)))

        coarse = answers(1, count, _LEAST_IN_ZONE)
        while count < _MOST_FIRST_STEPS:
            fine = answers(1, 2 * count, 2 * _LEAST_IN_ZONE)
            if gap(coarse, fine) < _NEGLIGIBLE or gap(coarse, fine) < gap(fine, answers(2, count, _LEAST_IN_ZONE)):
                break
            count *= 2
            coarse = answers(1, count, _LEAST_IN_ZONE)
        return count

    def _compiled(self, grid: Discretisation) -> list[Experiment]:
        return [Experiment(grid, self.prior, take(self.request.columns, [i])) for i in range(self.request.num_solves)]

    def _planned(self, refinement: float, num_steps: int, least: int = _LEAST_IN_ZONE) -> list[Plan]:
        form, request, plans = self.weak_form, self.request, []
        try:
            grid = self.hierarchy.at(refinement)
        except Unsolvable as error:
            raise ProblemError(f"[model] cannot be solved on a finer mesh: {error}. Change that.") from None
        states = np.array([form.system.states.index(use.name) for use in request.uses])[request.use_at]
        in_time, in_space = np.array(list(map(form.orders, request.uses)))[request.use_at].T
        reading = self._reading(grid, states, in_space)
        for solve, points in members(request.solve_at).items():
            steps, weights = list[Zone](), sparse.csc_array(np.ones((len(points), 1)))
            if form.time:
                times = request.points[points, form.system.coordinates.index(form.time)]
                steps = zones(self._in_time[solve].breaks, times, num_steps, refinement, least)
                is_given = (in_time == 0) & (np.array(form.time_orders)[states] > 0)
                weights = interpolation(steps, times, in_time[points], is_given[points])
            readings, own = [], reading[points]
            for start, end in zip(weights.indptr, weights.indptr[1:], strict=False):
                matrix = sparse.csr_array(own[weights.indices[start:end]] * weights.data[start:end, None])
                readings.append(Reading(weights.indices[start:end], matrix, matrix.T))
            plans.append(Plan(self._experiments(grid)[solve], steps, readings, points))
        return plans

    def _reading(self, grid: Discretisation, states: np.ndarray, indices: np.ndarray) -> sparse.csr_array:
        """(point, row of a vector): each point's state, or its derivative along an axis."""
        space, count = grid.space, len(states)
        places, where = np.unique(
            self.request.points[:, self.weak_form.system.geometry.plane], axis=0, return_inverse=True
        )
        cells, local = space.mesh.place(places, _REACH)
        if (cells < 0).any():
            raise ProblemError(f"The mesh does not reach the point {places[cells.argmin()].tolist()}. Leave it out.")
        shapes = space.shapes(cells, local[:, None])[0][where, 0, indices]
        rows = grid.rows[states[:, None], space.nodes[cells[where]]]
        return sparse.csr_array(
            (shapes.ravel(), rows.ravel(), np.arange(count + 1) * rows.shape[1]), (count, grid.size)
        )
