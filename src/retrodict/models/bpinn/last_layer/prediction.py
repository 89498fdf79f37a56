"""States and their derivatives anywhere, for posterior draws or for any other values of the parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError
from retrodict.inference.model import Scope
from retrodict.language.arrays import Floats, Namespace
from retrodict.likelihood.signature import Forward, Probe, distinct_points
from retrodict.models.bpinn.last_layer import checks, storage
from retrodict.models.bpinn.last_layer.band import BandCholesky
from retrodict.models.bpinn.last_layer.output_layer import BATCH_ENTRIES
from retrodict.models.bpinn.last_layer.readings import Probed
from retrodict.models.bpinn.last_layer.search import LinearisationPoint
from retrodict.models.bpinn.last_layer.trainer import Trainer
from retrodict.models.bpinn.last_layer.training import train
from retrodict.models.bpinn.shared.task import Task
from retrodict.models.equations.prediction_error import NUM_CHECKED
from retrodict.models.solver.surrogate import answer_many
from retrodict.numerics.polynomial import Polynomial
from retrodict.numerics.rows import size_of, take, thinned
from retrodict.priors.prior import Prior, Values
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

Z_KEY, SEED_KEY = "pinn:z", "pinn:seed"
"""What marks values as posterior draws: their `z`, and a seed for what the physics leaves free."""
MAX_NETWORKS = 8
"""For one call with values that are not posterior draws. Draws that none of them can solve count as failed."""
NUM_COMPARED = 3  # Draws at which the two networks are compared. Each costs two solves.
RESIDUAL_MARGIN, SMALL_RESIDUAL = 3, 1e-5
"""A network serves draws whose residuals are within the first factor of its own, or below the second."""


class NetworkForward:
    def __init__(self, task: Task, probes: Sequence[Probe], state: State) -> None:
        self._task, self._probes, self._state = task, probes, state

    @cached_property
    def _point(self) -> LinearisationPoint:
        return storage.load_point(self._state["anchor"], self._task)

    @np.errstate(all="ignore")
    def __call__(self, values: Values, xp: Namespace = np) -> list[Floats]:
        count = size_of(values)
        answers = [np.full((count, probe.size), np.nan) for probe in self._probes]
        is_fitted = Z_KEY in values and self._state and self._task.covers(self._probes)
        for draws, probed, weights in (self._fitted if is_fitted else self._afresh)(values, count):
            for answer, found in zip(answers, probed(take(values, draws), weights), strict=True):
                answer[draws] = found
        return answers

    @np.errstate(all="ignore")
    def errors(self, values: Values) -> list[Floats] | None:
        """(draw, point): a draw of the network's own error, which is about its difference from the other network."""
        state = self._state
        if not (Z_KEY in values and state.get("other") and self._task.covers(self._probes)):
            return None
        some = thinned(values, NUM_COMPARED)
        pair = self._point, storage.load_point(state["other"], self._task)
        own, other = (Probed(self._task, p.network, self._probes)(some, p.solve(some[Z_KEY]).weights) for p in pair)
        normals = np.array([np.random.default_rng([int(seed), 1]).standard_normal() for seed in values[SEED_KEY]])
        shares = normals[:, None] + bool(state["can_grow"])  # Centred on the finer of the two.
        return [shares * np.nan_to_num((b - a).mean(0)) for a, b in zip(own, other, strict=True)]

    def _fitted(self, values: Values, count: int) -> Iterator[tuple[np.ndarray, Probed, Floats]]:
        point, state = self._point, self._state
        # Draws that differ only in what the state does not depend on share one solve.
        is_shared = state.get("interpolant") or not len(state["model_axes"])
        step = max(1, BATCH_ENTRIES // len(point.weights)) if is_shared else point.output.batch_size
        for draws in _batches(count, step):
            z = values[Z_KEY][draws]
            if state.get("interpolant"):
                weights = Polynomial(**state["interpolant"])(z[:, state["model_axes"]])
            else:
                weights = np.tile(point.weights, (len(z), 1)) if is_shared else point.solve(z).weights
            if not point.output.is_pinned:
                cholesky = point.cholesky if is_shared else point.output.cholesky(take(values, draws), weights)
                weights = weights + _scatter(cholesky, values[SEED_KEY][draws], weights)
            yield draws, self._probed, weights

    def _afresh(self, values: Values, count: int) -> Iterator[tuple[np.ndarray, Probed, Floats]]:
        """The equations alone, by a network trained at one draw, then by others for the draws that it fails."""
        table = distinct_points(self._probes, self._task.formulation.system.columns)[0]
        task = replace(self._task.without_readings(), table=table)
        z = values[Z_KEY] if Z_KEY in values else _to_z(task.prior, values, count)
        left = np.arange(count)
        for _ in range(MAX_NETWORKS):
            if not len(left):
                return
            try:
                point = train(Trainer(task, z[left[0]], is_fixed=True)).point
            except ProblemError:
                left = left[1:]
                continue
            weights = point.solve(z[left]).weights
            errors = _residual_sizes(point, z[left], weights)
            kept = (errors <= max(RESIDUAL_MARGIN * errors[0], SMALL_RESIDUAL)) & (not checks.unmet_lines(point))
            if not point.output.is_pinned:
                seeds = values[SEED_KEY][left] if SEED_KEY in values else left
                for some in _batches(len(left), point.output.batch_size):
                    cholesky = point.output.cholesky(task.prior.values(z[left[some]]), weights[some])
                    weights[some] += _scatter(cholesky, seeds[some], weights)
            yield left[kept], Probed(task, point.network, self._probes), weights[kept]
            left = left[1:][~kept[1:]]

    @cached_property
    def _probed(self) -> Probed:
        return Probed(self._task, self._point.network, self._probes)


def bound(task: Task, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
    """The network's answers if the solver confirms them, else the solver's. With no solver, their error is added."""
    predictor, solver = NetworkForward(task, probes, state), None
    # The review has vouched for the readings' own predictions, but a derived quantity may need more digits.
    is_reviewed = state and probes is scope.likelihood.probes and not scope.likelihood.derived_needs_model
    if context.is_for_plot or is_reviewed:
        return predictor
    if state and state["anchor"]["output"]["rule"] == "pinned" and not task.formulation.settings.fixes_network:
        solver = task.formulation.solver

    def forward(values: Values, xp: Namespace) -> list[Floats]:
        if solver:
            refinement, exact, allowed = solver.refined(probes, scope, values, 1.0, context)
            triples = zip(predictor(thinned(values, NUM_CHECKED)), exact, allowed, strict=True)
            if any((np.abs(found - right) > 2 * most).any() for found, right, most in triples):
                return answer_many(solver.bound(probes, scope, context), values, refinement)
        answers, errors = predictor(values), None if solver else predictor.errors(values)
        return list(map(np.add, answers, errors)) if errors else answers

    return forward


def _batches(count: int, most: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), -(-count // most)) if count else []


def _to_z(prior: Prior, values: Values, count: int) -> Floats:
    if not prior.dimension:
        return np.empty((count, 0))
    z = np.clip(prior.to_z(values), -30, 30)
    one_sd_up = prior.values(np.ones_like(z))
    for name, found in prior.values(z).items():
        if not np.allclose(found, values[name], rtol=1e-6, atol=1e-12 * np.abs(one_sd_up[name]).max()):
            raise ProblemError(f"The B-PINN solves only at values that the priors allow. Widen the prior of {name}.")
    return z


def _scatter(cholesky: BandCholesky, seeds: np.ndarray, weights: Floats) -> Floats:
    normals = [np.random.default_rng(int(seed)).standard_normal(weights.shape[1]) for seed in seeds]
    return cholesky.sample(np.array(normals))


def _residual_sizes(point: LinearisationPoint, z: Floats, weights: Floats) -> Floats:
    values, terms = point.task.prior.values(z), point.output.collocation.terms
    squares = [np.mean(term.residuals(values, weights, 1.0) ** 2, axis=1) for term in terms]
    return np.sqrt(sum(squares, np.zeros(len(z))))
