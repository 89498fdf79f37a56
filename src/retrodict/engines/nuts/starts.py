"""Where the chains begin, and which modes they must be seen to visit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.metric import MAX_DENSE, Metric
from retrodict.engines.optimise.search import find_modes
from retrodict.inference.costs import MANY_GROUPS
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats
from retrodict.numerics.differences import forward_jacobian
from retrodict.numerics.modes import LEAST_SHARE, NEGLIGIBLE_DENSITY, Mode, log_standard_normal
from retrodict.numerics.points import spread_out
from retrodict.numerics.weights import normalised
from retrodict.runtime.compilation import Compiled
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

STARTS_PER_CHAIN, MAX_STEPS = 3, 300  # Of L-BFGS. More would find more modes, at a gradient a step.
NUM_EQUILIBRATIONS, NUM_PROBES = 6, 8  # Rough sds are enough, since the warm-up corrects them.
_SPREAD = "The posterior is spread over many peaks, which chains cannot weigh."

Potential: TypeAlias = Callable[[Floats], tuple[float, Floats]]
"""Minus the log density, and its gradient."""


@dataclass(frozen=True)
class ChainStarts:
    positions: Floats
    metric: Metric
    modes: Sequence[Mode] = ()
    """Those with real mass."""
    doubt: str | None = None
    """Why there may be others."""

    def memberships(self, z: Floats) -> dict[str, Floats]:
        """For each of several modes, 1 for the draws that belong to it. Chains that stay apart disagree on these."""
        if len(self.modes) < 2:
            return {}
        nearest = np.argmax([_log_component(mode, z) for mode in self.modes], axis=0)
        return {f"the share of mode {index + 1}": 1.0 * (nearest == index) for index in range(len(self.modes))}

    def unvisited(self, z: Floats) -> list[str]:
        """A fault if some chain of (chain, draw, axis) has kept away from a mode, and so cannot weigh it."""
        if self.doubt:
            return [self.doubt]
        visits = np.array([[member.mean() for member in self.memberships(chain).values()] for chain in z])
        if len(self.modes) < 2 or np.all(visits > _shares(self.modes) / 20):
            return []
        return [
            f"The posterior has {len(self.modes)} separate modes, and the chains do not pass between them, so their "
            "weights are unknown. Keep one mode with `require`."
        ]


def find_start(target: Target, count: int, context: Context) -> ChainStarts:
    num_dense = min(target.prior.dimension, MAX_DENSE)
    if latent := target.latent:

        def ask(rng: Generator) -> State:
            return dict(zip(("positions", "covariance"), latent.starts(count, rng), strict=True))

        found = context.once("starts", ask)
        context.best.offer_unscored(found["positions"].mean(axis=0))
        factor, scales = Metric.of(found["covariance"], num_dense)
        return ChainStarts(found["positions"], Metric(factor, np.concatenate([scales, np.ones(len(latent.groups))])))
    grouped = [unknown.axes for unknown in target.prior.unknowns.values() if unknown.groups is not None]
    if sum(axes.stop - axes.start for axes in grouped) > MANY_GROUPS and not context.max_runs:
        found = context.once("ascent", partial(_ascend, target, count, context))
        if found:
            # Where some groups must do without a dense metric, it would gain nothing for the others.
            num_dense = num_dense if target.dimension <= MAX_DENSE else min(grouped[0].start, num_dense) or 1
            return ChainStarts(found["positions"], Metric.diagonal(found["sds"], num_dense))
    search = find_modes(target, context)
    modes = search.every_mode
    heavy = [mode for mode, share in zip(modes, _shares(modes), strict=True) if share >= LEAST_SHARE] or modes[:1]
    doubt = search.doubt or (_SPREAD if search.lines else None)

    def scatter(rng: Generator) -> State:
        return {"positions": np.array([_near(heavy[chain % len(heavy)], target, rng) for chain in range(count)])}

    return ChainStarts(
        context.once("starts", scatter)["positions"], Metric.of(heavy[0].covariance, num_dense), heavy, doubt
    )


def _near(mode: Mode, target: Target, rng: Generator) -> Floats:
    """A draw from the mode's normal approximation, pulled in as far as it takes to be plausible."""
    offset = Metric.of(mode.covariance, len(mode.z)).unwhiten(rng.standard_normal(len(mode.z)))
    z = mode.z + np.append(0.5 ** np.arange(8), 0)[:, None] * offset
    log_density = target.log_posterior(z)
    return z[np.argmax(log_density >= log_density[-1] - len(mode.z) - 5)]


def _shares(modes: Sequence[Mode]) -> Floats:
    return normalised(np.array([mode.log_mass for mode in modes]))


def _log_component(mode: Mode, z: Floats) -> Floats:
    return mode.log_density - np.sum(np.linalg.solve(mode.root, (z - mode.z).T) ** 2, axis=0) / 2


def _ascend(target: Target, count: int, context: Context, rng: Generator) -> State:
    """L-BFGS from draws of the prior: `count` ends and rough sds there, or nothing if too few had gradients.

    Of the highest ends, those farthest apart are taken, so that chains disagree where there are several modes.
    """
    from scipy.optimize import minimize  # Slow to import, and seldom needed.

    potential, starts, ends = _potential(target, context), target.prior.sample(rng, STARTS_PER_CHAIN * count), []
    if target.prior.starts:
        starts[0] = target.prior.start()
    for done, z in enumerate(starts):
        context.progress("Searching for modes", done, len(starts))
        if np.isfinite(potential(z)[0]):
            options = {"maxfun": MAX_STEPS, "ftol": 1e-7}
            found = minimize(_kept_finite(potential), z, jac=True, method="L-BFGS-B", options=options)
            ends.append((found.fun, found.x))
    if len(ends) < count:
        return {}
    depths, places = map(np.array, zip(*sorted(ends, key=lambda end: end[0]), strict=True))
    highest = places[: max(count, np.count_nonzero(depths < depths[0] + NEGLIGIBLE_DENSITY))]
    positions = highest[np.resize(spread_out(highest, [0], count), count)]
    return {"positions": positions, "sds": _sds(potential, positions[0], rng)}


def _potential(target: Target, context: Context) -> Potential:
    assert target.gradient
    function: Callable[[Floats], Sequence[Array]] = target.gradient.function
    if target.gradient.is_traceable:
        function = Compiled(function, np.zeros(target.dimension), gpu=target.gradient.gpu)

    def potential(z: Floats) -> tuple[float, Floats]:
        context.tally["runs"] += 1
        log_likelihood, gradient = map(np.asarray, function(z))
        context.best.offer(z[None], log_likelihood + log_standard_normal(z[None]))
        return (float(z @ z / 2 - log_likelihood), z - gradient) if np.isfinite(gradient).all() else (np.inf, z)

    return potential


def _kept_finite(potential: Potential) -> Potential:
    """A line search stops at an infinite value, but steps back from a high one."""
    highest = -np.inf

    def finite(z: Floats) -> tuple[float, Floats]:
        nonlocal highest
        value, gradient = potential(z)
        if not np.isfinite(value):
            return highest + 1, gradient
        highest = max(highest, value)
        return value, gradient

    return finite


def _sds(potential: Potential, z: Floats, rng: Generator) -> Floats:
    """Ruiz equilibration (Ruiz 2001): scales that even out the rows of the Hessian, probed along random directions."""
    sds = np.ones(len(z))

    def gradients(points: Floats, directions: Floats) -> Floats:
        return np.array([potential(z + offset)[1] for offset in points @ directions])

    for _ in range(NUM_EQUILIBRATIONS):
        directions = sds * rng.standard_normal((NUM_PROBES, len(z)))
        rows = forward_jacobian(partial(gradients, directions=directions), np.zeros(NUM_PROBES))[1] * sds
        sds = np.minimum(sds * (np.median(rows**2, axis=0) + 1e-300) ** -0.25, 1)
    return sds
