"""The search for other solutions of a steady problem, and for the best fit to the readings on each.

Newton's method starts from the readings and from random profiles, at draws from the posterior and the prior. Each new
solution is then followed by continuation, while Levenberg-Marquardt moves the unknowns towards the readings.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Probe
from retrodict.models.solver.bound import BoundSolver
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.branch import GUESS, Branch, grid
from retrodict.numerics.least_squares import LevenbergMarquardt, Searches, damped_steps, limited, new_searches
from retrodict.numerics.linalg import finite
from retrodict.numerics.rows import joined, take

_NUM_GUESSES = 12  # At each draw.
_FEWEST_DRAWS, _MOST_DRAWS = 4, 16
_DISTINCT = 0.02  # Two solutions differ by more than this share of a state's size.
_LEAST_AMPLITUDE, _AMPLITUDE_RANGE = 0.5, 20.0  # Of a random profile, over the size of the state or the readings, or 1.
_SOLVED_STEP, _SCORED_STEP = 1e-3, 1e-6  # For differences in `z`. The first must stand out from a solver's tolerance.
_LEAP = 10  # A change that is so many times that of the step beside it, and of the usual step.
_CLIMB = LevenbergMarquardt(max_steps=30, min_gain=0.2, patience=2, retry_below=1e6, increase=30, increment=1)


@dataclass(frozen=True)
class Branches:
    own: Branch
    rival: Branch
    """The other that fits best."""
    gain: float
    """The rival's peak of log posterior density, less that of the fit's own branch."""


@dataclass(frozen=True, eq=False)
class BranchSearch:
    bind: Callable[[Sequence[Probe]], BoundSolver]
    own: BoundSolver
    """For the likelihood's probes, on the fit's own branch."""
    target: Target
    refinement: float

    def run(self, likely: Floats, rng: Generator) -> Branches | None:
        """Given draws `z` from the posterior, or any first guess. None if no other solution turns up."""
        affordable = costs.BRANCH_SEARCH / (_NUM_GUESSES * self.own.seconds(self.refinement))
        z = likely[np.arange(int(np.clip(affordable, _FEWEST_DRAWS, _MOST_DRAWS))) % len(likely)]
        z[1:, self.target.model_axes] = self.target.prior.sample(rng, len(z) - 1)[:, self.target.model_axes]
        if not len(z := z[self.target.allowed(z)]):
            return None
        with np.errstate(all="ignore"):
            own = self._solved(z)
            if not (starts := self._other_solutions(own, rng)):
                return None
            starts = joined([take(own, [own["log_density"].argmax()]), starts])
            peaks = _CLIMB.run(new_searches(**starts), self._propose)
            # A search may have slid back to the fit's own branch.
            is_other = self._differ(peaks["profiles"], self._solved(peaks["z"])["profiles"])
            is_other &= self._differ(peaks["profiles"], peaks["profiles"][:1]) & np.isfinite(peaks["log_density"])
        if not is_other.any():
            return None
        best = np.where(is_other, peaks["log_density"], -np.inf).argmax()
        first, rival = (Branch(profiles, self.own.request.columns) for profiles in peaks["profiles"][[0, best]])
        return Branches(first, rival, float(peaks["log_density"][best] - peaks["log_density"][0]))

    @cached_property
    def _solver(self) -> BoundSolver:
        """For the likelihood's probes, and then each state on the grid in each experiment."""
        system, request, points = self.own.system, self.own.request, grid(self.own.system)
        columns = dict(zip(system.coordinates, np.tile(points.T, request.num_solves), strict=True))
        columns |= {name: column.repeat(len(points)) for name, column in request.columns.items()}
        size, orders = len(points) * request.num_solves, (0,) * len(columns)
        on_grid = [Probe(state, orders, columns, size, "[model]") for state in system.states]
        return self.bind([*self.target.likelihood.probes, *on_grid]).on_branch(self.own.branch)

    def _solved(self, z: Floats, guesses: Floats | None = None) -> Searches:
        likelihood, values = self.target.likelihood, self.target.prior.values(z)
        answers = self._solver.answer(values | ({} if guesses is None else {GUESS: guesses}), self.refinement)
        count = len(likelihood.probes)
        predictions = likelihood.predictions(values, answers[:count], len(z))
        profiles = np.stack([each.reshape(len(z), self._solver.num_solves, -1) for each in answers[count:]], axis=2)
        log_density = self.target.log_posterior(z, predictions)
        return {"z": z, "predictions": predictions, "profiles": profiles, "log_density": log_density}

    def _other_solutions(self, own: Searches, rng: Generator) -> Searches | None:
        """The most promising few, each unlike the fit's own and the others at its draw."""
        draw = np.arange(len(own["z"])).repeat(_NUM_GUESSES)
        found = self._solved(own["z"][draw], self._guesses(finite(own["profiles"]), rng))
        profiles, kept = found["profiles"], list[int]()
        is_new = np.isfinite(found["log_density"]) & self._differ(profiles, own["profiles"][draw])
        for index in np.argsort(-found["log_density"]):
            beside = [other for other in kept if draw[other] == draw[index]]
            if is_new[index] and self._differ(profiles[beside], profiles[[index]]).all():
                kept.append(index)
        return take(found, kept[: 1 + len(own["z"]) // 3]) if kept else None

    def _guesses(self, own: Floats, rng: Generator) -> Floats:
        """(draw * guess, experiment, state, point): the readings, the mirror image, and then random bumps and waves."""
        shape, shares = (len(own), _NUM_GUESSES, 1, own.shape[2], 1), self._shares(grid(self.own.system))
        observed = max(np.abs(o.observed).max() for o in self.target.likelihood.observations)
        sizes = np.abs(own).max((1, 3), keepdims=True)[:, None]
        sizes = np.choose(rng.choice(3, shape, p=[0.5, 0.3, 0.2]), [sizes, observed, 1.0])
        amplitudes = rng.choice([-1, 1], shape) * _LEAST_AMPLITUDE * _AMPLITUDE_RANGE ** rng.random(shape)
        half_waves = rng.choice(4, (*shape, shares.shape[1]), p=[0.25, 0.5, 0.15, 0.1])
        waves = np.where(half_waves, np.sin(np.pi * half_waves * shares), 1).prod(-1)
        guesses = own[:, None] + sizes * amplitudes * waves
        guesses[:, 0], guesses[:, 1] = np.where(np.isnan(readings := self._from_readings()), own, readings), -own
        return guesses.reshape(-1, *own.shape[1:])

    def _from_readings(self) -> Floats:
        """(experiment, state, point) by Shepard's interpolation, as if each reading were of the state that it uses."""
        solver, request, system = self.own, self.own.request, self.own.system
        observed, spans = np.full(len(request.points), np.nan), solver.by_probe(np.arange(len(request.points)))
        places = dict(zip(self.target.likelihood.probes, spans, strict=True))
        for o in self.target.likelihood.observations:
            for probe in o.probes.values():
                observed[places[probe]] = o.observed
        shares = self._shares(grid(system))
        profiles = np.full((request.num_solves, len(system.states), len(shares)), np.nan)
        for solve, state in np.ndindex(profiles.shape[:2]):
            is_state = np.array([use == system.state(system.states[state]) for use in request.uses])[request.use_at]
            at = np.flatnonzero(is_state & (request.solve_at == solve) & np.isfinite(observed))
            at = at[:: len(at) // len(shares) + 1]
            weights = (((shares[:, None] - self._shares(request.points[at])) ** 2).sum(-1) + 0.05**2) ** -2
            profiles[solve, state] = weights @ observed[at] / weights.sum(1)
        return profiles

    def _shares(self, points: Floats) -> Floats:
        low, high = np.array([self.own.system.geometry.domain[name] for name in self.own.system.coordinates]).T
        return (points - low) / (high - low)

    def _differ(self, profiles: Floats, others: Floats) -> np.ndarray:
        """(draw,). A solution differs from a failure. The readings give a scale to a state that is zero throughout."""
        floor = 1e-6 * min(np.abs(o.observed).max() for o in self.target.likelihood.observations)
        sizes = np.maximum(np.abs(profiles), np.abs(others)).max(-1, keepdims=True)
        return ~(np.abs(profiles - others) <= _DISTINCT * sizes + floor).all((1, 2, 3))

    def _propose(self, searches: Searches) -> Searches:
        z, predictions, profiles = searches["z"], searches["predictions"], searches["profiles"]
        target, unit = self.target, np.eye(z.shape[1])
        near = (z[:, None] + _SOLVED_STEP * unit).reshape(-1, len(unit))
        moved = self._solved(near, profiles.repeat(len(unit), axis=0))["predictions"]
        slopes = finite(moved.reshape(len(z), len(unit), -1) - predictions[:, None]) / _SOLVED_STEP
        near, linearised = z[:, None] + _SCORED_STEP * unit, predictions[:, None] + _SCORED_STEP * slopes
        gradient = finite(target.log_posterior(near, linearised) - searches["log_density"][:, None]) / _SCORED_STEP
        jacobian = finite(target.residuals(near, linearised) - target.residuals(z, predictions)[:, None]) / _SCORED_STEP
        dampings = searches["damping"][:, None].copy()
        step = damped_steps(jacobian @ jacobian.mT + unit, gradient[:, None], dampings)[:, 0]
        trials = self._solved(z + limited(step), profiles)
        return {name: column[:, None] for name, column in trials.items()} | {"damping": dampings}


def ends_beside(solver: BoundSolver, target: Target, z: Floats, refinement: float) -> bool:
    """Whether the solution leaps to another branch between posterior draws and points a little farther out."""
    outward = (z - np.roll(z, 1, axis=0)) / 4
    kept = target.allowed(z + outward) & target.allowed(z + 2 * outward)
    z, outward = z[kept], outward[kept]
    with np.errstate(all="ignore"):
        first, second, third = (
            solver.solve(target.prior.values(z + count * outward), refinement)[0] for count in range(3)
        )
    changes = np.sort(np.linalg.norm([second - first, third - second], axis=-1), axis=0)
    shorter, longer = changes[:, np.isfinite(changes).all(0)]
    return bool(longer.size and (longer > _LEAP * np.maximum(shorter, np.median(longer))).any())
