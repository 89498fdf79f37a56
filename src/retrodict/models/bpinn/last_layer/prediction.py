"""States and their derivatives anywhere, for posterior draws or for any other values of the parameters."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError
from retrodict.inference.model import Scope
from retrodict.language.arrays import Floats, Namespace
from retrodict.likelihood.signature import Forward, Probe, distinct_points
from retrodict.models.bpinn.last_layer import checks, storage
from retrodict.models.bpinn.last_layer.band import BandCholesky
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.readings import Probed
from retrodict.models.bpinn.last_layer.search import Anchor
from retrodict.models.bpinn.last_layer.shortcut import interpolate
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.last_layer.task import Task
from retrodict.models.bpinn.last_layer.trainer import Trainer
from retrodict.models.bpinn.last_layer.training import train
from retrodict.models.equations.prediction_error import few_draws
from retrodict.models.solver.model import Solver
from retrodict.models.solver.shared.form import Unsolvable
from retrodict.models.solver.surrogate import answer_many
from retrodict.priors.prior import Prior, Values, num_draws, take
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

Z_KEY, SEED_KEY = "pinn:z", "pinn:seed"
"""What marks values as posterior draws: their `z`, and a seed for what the physics leaves free."""
BATCH_WEIGHTS = 2_000_000
MAX_NETWORKS = 8
"""For one call with values that are not posterior draws. Draws that none of them can solve count as failed."""


class NetworkForward:
    def __init__(self, task: Task, probes: Sequence[Probe], state: State) -> None:
        self._task, self._probes, self._state = task, probes, state

    @cached_property
    def _anchor(self) -> Anchor:
        return storage.from_plain(self._state["anchor"], self._task)

    def __call__(self, values: Values, xp: Namespace = np) -> list[Floats]:
        count = num_draws(values)
        answers = [np.full((count, probe.size), np.nan) for probe in self._probes]
        is_fitted = Z_KEY in values and self._state and self._task.covers(self._probes)
        with np.errstate(all="ignore"):
            for draws, probed, weights in (self._fitted if is_fitted else self._afresh)(values, count):
                for answer, found in zip(answers, probed(take(values, draws), weights), strict=True):
                    answer[draws] = found
        return answers

    def errors(self, values: Values) -> list[Floats] | None:
        """(draw, point): a draw of the network's own error, which is about its difference from the other network."""
        state = self._state
        if not (Z_KEY in values and state.get("other") and self._task.covers(self._probes)):
            return None
        some = take(few_draws(values), slice(None, None, 3))
        pair = self._anchor, storage.from_plain(state["other"], self._task)
        with np.errstate(all="ignore"):
            own, other = (
                self._probed_on(self._task, anchor.output.network)(some, anchor.solve(some[Z_KEY]).weights)
                for anchor in pair
            )
        normals = np.array([np.random.default_rng([int(seed), 1]).standard_normal() for seed in values[SEED_KEY]])
        shares = normals[:, None] + bool(state["can_grow"])  # Centred on the finer of the two.
        return [shares * np.nan_to_num((b - a).mean(0)) for a, b in zip(own, other, strict=True)]

    def _fitted(self, values: Values, count: int) -> Iterator[tuple[np.ndarray, Probed, Floats]]:
        anchor, state = self._anchor, self._state
        # Draws that differ only in what the state does not depend on share one solve.
        is_shared = state.get("interpolant") or not len(state["model_axes"])
        step = max(1, BATCH_WEIGHTS // len(anchor.weights)) if is_shared else anchor.output.batch_size
        for draws in _batches(count, step):
            z = values[Z_KEY][draws]
            if state.get("interpolant"):
                weights = interpolate(state["interpolant"], z[:, state["model_axes"]])
            else:
                weights = np.tile(anchor.weights, (len(z), 1)) if is_shared else anchor.solve(z).weights
            if anchor.output.rule != "pinned":
                spread = anchor.spread if is_shared else anchor.output.spread(take(values, draws), weights)
                weights = weights + _scatter(spread, values[SEED_KEY][draws], weights)
            yield draws, self._probed, weights

    def _afresh(self, values: Values, count: int) -> Iterator[tuple[np.ndarray, Probed, Floats]]:
        """The equations alone, by a network trained at one draw, then by others for the draws that it fails."""
        task = replace(
            self._task.without_readings(), table=distinct_points(self._probes, self._task.formulation.system.columns)[0]
        )
        z = values[Z_KEY] if Z_KEY in values else _to_z(task.prior, values, count)
        left = np.arange(count)
        for _ in range(MAX_NETWORKS):
            if not len(left):
                return
            try:
                anchor = train(Trainer(task, z[left[0]], is_fixed=True)).anchor
            except ProblemError:
                left = left[1:]
                continue
            weights = anchor.solve(z[left]).weights
            errors = _residual_sizes(anchor, z[left], weights)
            kept = (errors <= max(3 * errors[0], 1e-5)) & (
                not checks.unmet_lines(anchor, checks.residuals_at_mode(anchor))
            )
            if anchor.output.rule != "pinned":
                seeds = values[SEED_KEY][left] if SEED_KEY in values else left
                for some in _batches(len(left), anchor.output.batch_size):
                    spread = anchor.output.spread(task.prior.values(z[left[some]]), weights[some])
                    weights[some] += _scatter(spread, seeds[some], weights)
            yield left[kept], self._probed_on(task, anchor.output.network), weights[kept]
            left = left[1:][~kept[1:]]

    def _probed_on(self, task: Task, network: Network) -> Probed:
        highest = network.layer.axes[0].degree - 1 if isinstance(network.layer, SplineLayer) else np.inf
        for probe in self._probes:
            if max(probe.orders) > highest:
                raise ProblemError(
                    f"{probe.place}: the network gives derivatives up to order {highest}. Ask for a lower one."
                )
        return Probed(task, network, self._probes)

    @cached_property
    def _probed(self) -> Probed:
        return self._probed_on(self._task, self._anchor.output.network)


def bound(task: Task, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
    """The network's answers if the solver confirms them, else the solver's. With no solver, their error is added."""
    predictor, solver = NetworkForward(task, probes, state), None
    if context.is_for_plot:
        return predictor
    if state and state["anchor"]["output"]["rule"] == "pinned" and not task.formulation.is_stated:
        with suppress(Unsolvable):
            solver = Solver.of(task.formulation.system)

    def forward(values: Values, xp: Namespace) -> list[Floats]:
        if solver:
            refinement, exact, allowed = solver.refined(probes, scope, values, 1.0)
            triples = zip(predictor(few_draws(values)), exact, allowed, strict=True)
            if any((np.abs(found - right) > 2 * most).any() for found, right, most in triples):
                return answer_many(solver.bound(probes, scope), values, refinement)
        answers, errors = predictor(values), None if solver else predictor.errors(values)
        return list(map(np.add, answers, errors)) if errors else answers

    return forward


def _batches(count: int, most: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), -(-count // most))


def _to_z(prior: Prior, values: Values, count: int) -> Floats:
    if not prior.dimension:
        return np.empty((count, 0))
    z = np.clip(prior.to_z(values), -30, 30)
    one_sd_up = prior.values(np.ones_like(z))
    for name, found in prior.values(z).items():
        if not np.allclose(found, values[name], rtol=1e-6, atol=1e-12 * np.abs(one_sd_up[name]).max()):
            raise ProblemError(f"The B-PINN solves only at values that the priors allow. Widen the prior of {name}.")
    return z


def _scatter(spread: BandCholesky, seeds: np.ndarray, weights: Floats) -> Floats:
    return spread.colour(
        np.array([np.random.default_rng(int(seed)).standard_normal(weights.shape[1]) for seed in seeds])
    )


def _residual_sizes(anchor: Anchor, z: Floats, weights: Floats) -> Floats:
    values, terms = anchor.output.task.prior.values(z), anchor.output.collocation.terms
    return np.sqrt(
        sum((np.mean(term.residuals(values, weights, 1.0) ** 2, axis=1) for term in terms), np.zeros(len(z)))
    )
