"""A solver bound to some probes, ready to answer them for any draws at any refinement."""

import copy
import itertools
from collections.abc import Sequence

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.inference.model import Scope
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.signature import Probe, distinct_points, moving_unknowns
from retrodict.models.equations.system import System
from retrodict.models.solver.choice import BackendFactory, is_stepped
from retrodict.models.solver.shared.backend import Request
from retrodict.models.solver.shared.branch import GUESS, Branch
from retrodict.models.solver.stepping.integration import TimeIntegration
from retrodict.numerics.rows import size_of
from retrodict.priors.prior import Values


class BoundSolver:
    def __init__(
        self, system: System, probes: Sequence[Probe], scope: Scope, make_backend: BackendFactory, threads: Threads
    ) -> None:
        self.system, self.prior, self.threads, unknowns = system, scope.prior, threads, scope.prior.unknowns
        used = system.parameters | moving_unknowns(probes)
        fields = [unknowns[name] for name in used if unknowns[name].basis]
        names = sorted(used.union(*(field.needs for field in fields)))
        spans = _spans([len(unknowns[name].labels) for name in names])
        self.places = {
            name: span.start if unknowns[name].is_number else span for name, span in zip(names, spans, strict=True)
        }
        """Where each unknown that the equations use lies in the `table`."""
        columns, solves = distinct_points(probes, system.solve_columns if is_stepped(make_backend) else system.columns)
        self.uses = [system.state(probe.output, probe.orders[: len(system.coordinates)]) for probe in probes]
        """For each probe."""
        distinct, sizes = list(dict.fromkeys(self.uses)), [probe.size for probe in probes]
        self._spans, solve_at = _spans(sizes), np.concatenate(solves)
        self.num_solves = 1 + int(solve_at.max(initial=0))
        points = np.concatenate([np.empty((0, len(system.coordinates))), *map(system.points, probes)])
        use_at = np.repeat(np.array([distinct.index(use) for use in self.uses], int), sizes)
        placed = list(zip(self._spans, probes, strict=True))
        self.request = Request(scope, columns, self.num_solves, distinct, points, use_at, solve_at, placed)
        self.backend = make_backend(self.request)
        if len(points):
            self.backend.check_points()
        self.branch: Branch | None = None

    def on_branch(self, branch: Branch | None) -> "BoundSolver":
        """With None, that which the backend comes to by itself."""
        other = copy.copy(self)
        other.branch = branch
        return other

    def capped(self, most_steps: int | None) -> "BoundSolver":
        """One that gives up on any solve of more steps."""
        other = copy.copy(self)
        other.backend = self.backend.capped(most_steps) if isinstance(self.backend, TimeIntegration) else self.backend
        return other

    def table(self, values: Values, xp: Namespace = np) -> Array:
        """(..., number): the values that the equations use."""
        parts = [values[name][..., None] if isinstance(at, int) else values[name] for name, at in self.places.items()]
        return xp.concatenate(parts, axis=-1) if parts else np.empty((size_of(values), 0))

    def values(self, table: Floats) -> Values:
        return {name: table[:, place] for name, place in self.places.items()}

    def by_probe(self, answers: Array) -> list[Array]:
        return [answers[..., span] for span in self._spans]

    def seconds(self, refinement: float) -> float:
        """A guess at the time of one draw among many."""
        with np.errstate(all="ignore"):
            return self.backend.seconds(refinement) * self.num_solves if len(self.request.points) else 0.0

    def answer(self, values: Values, refinement: float) -> list[Floats]:
        """(draw, point) for each probe. A draw that fails in any experiment is NaN throughout."""
        return self.by_probe(self.solve(values, refinement)[0])

    def causes(self, values: Values, refinement: float) -> str:
        """Why solves fail at these draws, as sentences, where there is a particular reason."""
        with np.errstate(all="ignore"):
            return " ".join(self.backend.causes(values, refinement)) if len(self.request.points) else ""

    def solve(
        self, values: Values, refinement: float, threads: Threads | None = None, tied: int = 1
    ) -> tuple[Floats, np.ndarray]:
        """The answers side by side, and which draws the solver gave up on, as opposed to finding them impossible."""
        count, threads = size_of(values), threads or self.threads
        if not len(self.request.points) or not count:
            return np.empty((count, len(self.request.points))), np.zeros(count, bool)
        if self.branch and GUESS not in values:
            profiles = self.branch.for_experiments(self.request.columns, self.num_solves)
            values = values | {GUESS: np.broadcast_to(profiles, (count, *profiles.shape))}
        with np.errstate(all="ignore"):
            answers, gave_up = self.backend.solve(values, refinement, threads, tied)
            if self.backend.extrapolated:
                coarse, stopped = self.backend.solve(values, refinement / 2, threads, tied)
                answers, gave_up = answers + (answers - coarse) / 3, gave_up | stopped
            answers[~np.isfinite(answers.sum(1))] = np.nan
        return answers, gave_up


def _spans(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
