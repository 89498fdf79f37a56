"""One profile likelihood: the others are optimised at each value, which are placed where the curve needs them."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from retrodict.engines.optimise.objective import Objective
from retrodict.engines.optimise.optimiser import Optimiser, searches_from
from retrodict.engines.optimise.point_estimates import cross_entropy
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.rows import members
from retrodict.priors.prior import Values

ROOTS = {68: float(ndtri(0.84)), 95: float(ndtri(0.975))}
"""For each level, the root r = sqrt(2 * drop in log likelihood) at its interval's ends (Wilks 1938)."""
_LAST_ROOT, _ROOT_STEP, _ROOT_TOLERANCE = 2.8, 0.5, 0.003
_TOLERANCE, _MAX_STEPS, NOTABLE = 1e-5, 150, 0.005  # In nats, but for the second.
_NUM_BINS, _MAX_POINTS = 8, 200
REACH = 1e6  # How many times beyond the posterior's own range a flat profile is followed.
_PENALTY_WIDTH, _MOST_PULL = 0.1, 0.3


@dataclass(frozen=True, eq=False)
class _Penalised(Target):
    """A narrow normal penalty ties a quantity to one more axis, as in a validation profile (Kreutz et al. 2012)."""

    quantity: Callable[[Array, Array], Floats] = np.subtract
    """In units of the penalty's sd, from `z` and the predictions."""

    @property
    def dimension(self) -> int:
        return self.prior.dimension + 1

    def pull(self, z: Array, predictions: Array) -> Floats:
        return self.quantity(z, predictions) - z[..., -1]

    def score(self, z: Array, predictions: Array, values: Values | None = None) -> Floats:
        return np.fmax(super().score(z, predictions, values) - self.pull(z, predictions) ** 2 / 2, -np.inf)

    def residuals(self, z: Array, predictions: Array) -> Floats:
        return np.concatenate([super().residuals(z, predictions), self.pull(z, predictions)[..., None]], axis=-1)


def _flat(z: Floats) -> Floats:
    return np.zeros(z.shape[:-1])


def likelihood_alone(target: Target, held: int | None = None) -> Objective:
    objective = Objective(target, _flat, held)
    objective.prior_precision = np.full(target.dimension, 1e-8)
    return objective


def maximise(objective: Objective, starts: Floats, floors: Floats | float = -np.inf) -> Searches:
    """A search is given up when it only creeps, or cannot hope to pass its floor."""

    def is_promising(searches: Searches) -> np.ndarray:
        hoped = searches["log_density"] + 10 * searches["predicted_gain"] + 30 * searches["mean_gain"]
        return ~(hoped < floors + NOTABLE / 2) & ((searches["num_steps"] <= 10) | (searches["mean_gain"] > 1e-5))

    with np.errstate(all="ignore"):
        return Optimiser(objective, _TOLERANCE, _MAX_STEPS, is_promising).run(searches_from(starts, damping=0.1))


class Walk:
    """The points so far, in order along the `held` axis of `z`. For a parameter that is its own axis.

    A derived quantity, or a parameter whose prior uses others, is tied by a penalty to an axis that is added.
    """

    def __init__(self, target: Target, label: str, draws: Floats, scores: Floats, reported: Floats) -> None:
        """`scores` are the log likelihoods of the posterior's `draws`, and `reported` the quantity at them."""
        self.label, self._plain, prior = label, target, target.prior
        self.held, self._scale = prior.dimension, _Scale.of(reported)
        if label in prior.labels:
            axis = prior.labels.index(label)
            alone = draws * (np.arange(prior.dimension) == axis)
            if np.allclose(prior.reported(prior.values(alone))[label], reported, rtol=0, atol=1e-6 * np.ptp(reported)):
                self.held = axis
        self._draws = draws if self.is_own_axis else np.column_stack([draws, self._scale.to_axis(reported)])
        self.use(target)
        along = self._draws[:, self.held]
        self._spread, self._limits = np.ptp(along), (self._limit(-1), self._limit(1))
        # The best draw of each stretch, by mass and by width, so that every mode is started from.
        edges = [
            np.quantile(along, np.arange(1, _NUM_BINS) / _NUM_BINS),
            np.linspace(along.min(), along.max(), _NUM_BINS),
        ]
        stretches = [rows for cuts in edges for rows in members(np.searchsorted(cuts, along)).values()]
        self.z, self.log_likelihood = np.empty((0, self._draws.shape[1])), np.empty(0)
        self._is_fresh = np.empty(0, bool)
        self._absorb(self._draws[np.unique([rows[scores[rows].argmax()] for rows in stretches])])

    @property
    def is_own_axis(self) -> bool:
        return self.held < self._plain.prior.dimension

    def use(self, target: Target) -> None:
        """Take a target that is solved more finely."""
        self._plain = target
        if self.is_own_axis:
            self._objective = likelihood_alone(target, self.held)
            return
        plain = target.predictor
        # Of its shortcuts, none knows of the penalty.
        predictor = replace(
            plain, function=lambda z: plain.function(z[:, :-1]), log_likelihood=None, least_squares=None, is_local=True
        )
        parts: dict[str, Any] = {field.name: getattr(target, field.name) for field in fields(target)}
        parts["predictor"] = predictor
        self._objective = objective = likelihood_alone(_Penalised(**parts, quantity=self._quantity), self.held)
        # Tied to the others, the noise's axes can no longer be stepped by themselves.
        objective.signal, objective.noise = np.union1d(objective.signal, objective.noise), objective.noise[:0]
        objective.costly = np.isin(objective.signal, target.model_axes)

    def _quantity(self, z: Array, predictions: Array) -> Floats:
        shape, prior = np.broadcast_shapes(z.shape[:-1], predictions.shape[:-1]), self._plain.prior
        z, predictions = (np.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, x.shape[-1]) for x in (z, predictions))
        values = prior.values(z)
        known = prior.reported(values) | self._plain.likelihood.derived(values, predictions, len(z))
        return self._scale.to_axis(known[self.label]).reshape(shape)

    def values(self, along: Floats) -> Floats:
        """The quantity itself, at places along the held axis."""
        if not self.is_own_axis:
            return self._scale.from_axis(along)
        z = np.zeros((len(along), self._plain.dimension))
        z[:, self.held] = along
        return self._plain.prior.reported(self._plain.prior.values(z))[self.label]

    def _limit(self, side: int) -> float:
        """Where the prior's support ends, in effect, or else `REACH` does."""
        along = self._draws[:, self.held]
        places = side * ((side * along).max() + np.append(0, np.geomspace(1e-3, 1e12, 300)))
        with np.errstate(all="ignore"):
            x, known = self.values(places), self.values(along)
            derivatives = np.abs(np.append(np.inf, np.diff(x) / np.diff(places)))
            is_new = derivatives > 1e-7 * np.minimum(np.ptp(known), np.abs(x)) * self.is_own_axis
            is_near = np.abs(x - np.median(known)) < REACH * np.ptp(known)
            is_near &= ~((x > 0) & (x < known.min() / REACH)) & np.isfinite(x)
        return float(places[max(np.argmin(np.append(is_new & is_near, False)) - 1, 0)])

    def roots(self, top: float) -> Floats:
        return np.sqrt(2 * np.maximum(top - self.log_likelihood, 0))

    def include(self, z: Floats) -> None:
        """Add a point of the plain target, such as its maximum."""
        if not self.is_own_axis:
            z = np.append(z, self._quantity(z[None], self._plain.predict(z[None])))
        if self._limits[0] <= z[self.held] <= self._limits[1]:
            self._absorb(z[None])

    def start_again(self) -> None:
        self.log_likelihood[:] = -np.inf
        self._absorb(self.z)

    def step(self, top: float) -> bool:
        """Climb at new places, and again beside each point that is new or better. False once nothing is left to do."""
        along, roots, jobs = self.z[:, self.held], self.roots(top), list[tuple[float, list[Any]]]()
        for i in np.flatnonzero(self._is_fresh & np.isfinite(roots)):
            beside = [j for j in (i - 1, i + 1) if 0 <= j < len(along) and min(roots[i], roots[j]) < _LAST_ROOT]
            jobs += [(along[j], [i]) for j in beside]
        for place in self._new_places(roots) if len(along) < _MAX_POINTS else ():
            after = np.searchsorted(along, place)
            jobs.append((place, [i for i in (after - 1, after) if 0 <= i < len(along)]))
        self._is_fresh[:] = False
        if jobs:
            self._absorb(self._starts(jobs))
        return bool(jobs)

    def is_complete(self, top: float) -> bool:
        return not self._new_places(self.roots(top))

    def _new_places(self, roots: Floats) -> list[float]:
        along, places = self.z[:, self.held], []
        for end, inner, limit in [(0, 1, self._limits[0]), (-1, -2, self._limits[1])]:
            if roots[end] < _LAST_ROOT and along[end] != limit:
                gap, rise = (abs(x[end] - x[inner % len(x)]) for x in (along, roots))
                step = max(gap * min(2, 0.9 * _ROOT_STEP / max(rise, 1e-9)), self._spread / 1000)
                step = max(step, self._spread / 20) if rise < _ROOT_STEP / 10 else step
                places.append(float(np.clip(along[end] + np.sign(limit - along[end]) * step, *self._limits)))
        low, high = self._draws[:, self.held].min(), self._draws[:, self.held].max()
        for i in np.flatnonzero(np.minimum(roots[:-1], roots[1:]) < _LAST_ROOT):
            (before, after), gap = roots[i : i + 2], along[i + 1] - along[i]
            if gap < (1e-7 if np.isfinite(before + after) else 1e-3) * self._spread:
                continue
            # Two points of like likelihood may have a valley between them.
            if abs(after - before) > _ROOT_STEP or min(along[i + 1], high) - max(along[i], low) > self._spread / 10:
                places.append(along[i] + gap / 2)
                continue
            for root in ROOTS.values():
                if min(before, after) + _ROOT_TOLERANCE < root < max(before, after) - _ROOT_TOLERANCE:
                    places.append(along[i] + gap * np.clip((root - before) / (after - before), 0.02, 0.98))
        return places

    def _starts(self, jobs: list[tuple[float, list[int]]]) -> Floats:
        """For each place, the best guess from the points named: a copy, or along a line to a point beside it."""
        starts, z, held = [], self.z, self.held
        for place, sources in jobs:
            pairs = [(i, j) for i in sources for j in (i - 1, i + 1) if 0 <= j < len(z) and z[j, held] != place]
            lines = [z[i] + (z[j] - z[i]) * (place - z[i, held]) / (z[j, held] - z[i, held]) for i, j in pairs]
            guesses = np.array([*z[sources], *lines])
            guesses[:, held] = place
            starts.append(guesses)
        with np.errstate(all="ignore"):
            scores = np.split(self._objective.log_density(np.vstack(starts)), np.cumsum(list(map(len, starts))))
        best = np.array([guesses[own.argmax()] for guesses, own in zip(starts, scores, strict=False)])
        # An axis that has run to the edge of its prior has no gradient there to bring it back.
        freed = np.clip(best, np.minimum(self._draws.min(0), -3), np.maximum(self._draws.max(0), 3))
        freed[:, held] = best[:, held]
        return np.vstack([best, freed[(np.abs(freed - best) > 0.5).any(1)]])

    def _absorb(self, starts: Floats) -> None:
        """Climb from the starts, and keep the best point at each place."""
        known = dict(zip(self.z[:, self.held].tolist(), self.log_likelihood, strict=True))
        floors = np.array([known.get(place, -np.inf) for place in starts[:, self.held].tolist()])
        ends = maximise(self._objective, starts, floors)
        z, scores = ends["z"], np.fmax(ends["log_density"], -np.inf)
        is_stuck = (ends["predicted_gain"] > 10 * NOTABLE) & (scores > floors + NOTABLE)
        for i in np.flatnonzero(is_stuck & (ends["num_stalls"] > 0)):  # At a wall or a kink.
            z[i] = cross_entropy(self._objective, z[i], self._draws)
            scores[i] = self._objective.log_density(z[[i]])[0]
        if isinstance(target := self._objective.target, _Penalised):
            with np.errstate(all="ignore"):  # A value that the priors do not allow is only approached.
                scores[~(np.abs(target.pull(z, self._objective.predict(z))) < _MOST_PULL)] = -np.inf
        is_fresh = np.append(self._is_fresh, scores > floors + NOTABLE)
        z, scores = np.vstack([self.z, z]), np.append(self.log_likelihood, scores)
        order = np.lexsort([-scores, z[:, self.held]])
        kept = order[np.unique(z[order, self.held], return_index=True)[1]]
        self.z, self.log_likelihood, self._is_fresh = z[kept], scores[kept], is_fresh[kept]


@dataclass(frozen=True)
class _Scale:
    """An added axis counts the penalty's sds, which are far narrower than any part of the posterior."""

    in_logs: bool
    centre: float
    width: float

    @classmethod
    def of(cls, draws: Floats) -> "_Scale":
        in_logs = bool(draws.max() > 10 * draws.min() > 0)
        deciles = np.quantile(np.log(draws) if in_logs else draws, np.arange(1, 10) / 10)
        return cls(in_logs, deciles[4], _PENALTY_WIDTH * max(np.diff(deciles).min(), 1e-6 * np.ptp(deciles)))

    def to_axis(self, x: Floats) -> Floats:
        return ((np.log(x) if self.in_logs else x) - self.centre) / self.width

    def from_axis(self, along: Floats) -> Floats:
        return (np.exp if self.in_logs else np.positive)(self.centre + self.width * along)
