"""Where the chains begin, and which modes they must be seen to visit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.ascent import ascend
from retrodict.engines.nuts.metric import MAX_DENSE, Metric
from retrodict.engines.optimise.multistart import find_modes
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import LEAST_SHARE, Mode
from retrodict.numerics.weights import normalised
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MANY_GROUPS = 100
"""Per-group unknowns."""


@dataclass(frozen=True)
class Start:
    positions: Floats
    metric: Metric
    modes: Sequence[Mode] = ()
    """Those with real mass."""

    def memberships(self, z: Floats) -> dict[str, Floats]:
        """For each of several modes, 1 for the draws that belong to it. Chains that stay apart disagree on these."""
        if len(self.modes) < 2:
            return {}
        nearest = np.argmax([_log_component(mode, z) for mode in self.modes], axis=0)
        return {f"the share of mode {index + 1}": 1.0 * (nearest == index) for index in range(len(self.modes))}

    def unvisited(self, z: Floats) -> list[str]:
        """A fault if some chain of (chain, draw, axis) has kept away from a mode, and so cannot weigh it."""
        visits = np.array([[member.mean() for member in self.memberships(chain).values()] for chain in z])
        if len(self.modes) < 2 or np.all(visits > _shares(self.modes) / 20):
            return []
        return [
            f"The posterior has {len(self.modes)} separate modes, and the chains do not pass between them, so their "
            'weights are unknown. Use engine = "smc", or keep one mode with `require`.'
        ]


def find_start(target: Target, count: int, context: Context) -> Start:
    num_dense = min(target.prior.dimension, MAX_DENSE)
    if latent := target.latent:

        def ask(rng: Generator) -> State:
            return dict(zip(("positions", "covariance"), latent.starts(count, rng), strict=True))

        found = context.once("starts", ask)
        factor, scales = Metric.of(found["covariance"], num_dense)
        return Start(found["positions"], Metric(factor, np.concatenate([scales, np.ones(len(latent.groups))])))
    grouped = [unknown.axes for unknown in target.prior.unknowns.values() if unknown.groups is not None]
    if sum(axes.stop - axes.start for axes in grouped) > MANY_GROUPS and not context.max_runs:
        found = context.once("ascent", partial(ascend, target, count, context))
        if found:
            # Where some groups must do without a dense metric, it would gain nothing for the others.
            num_dense = num_dense if target.dimension <= MAX_DENSE else min(grouped[0].start, num_dense) or 1
            return Start(found["positions"], Metric(np.diag(found["sds"][:num_dense]), found["sds"][num_dense:]))
    modes = find_modes(target, context).modes
    heavy = [mode for mode, share in zip(modes, _shares(modes), strict=True) if share >= LEAST_SHARE] or modes[:1]

    def scatter(rng: Generator) -> State:
        return {"positions": np.array([_near(heavy[chain % len(heavy)], target, rng) for chain in range(count)])}

    return Start(context.once("starts", scatter)["positions"], Metric.of(heavy[0].covariance, num_dense), heavy)


def _near(mode: Mode, target: Target, rng: Generator) -> Floats:
    """A draw from the mode's normal approximation, pulled in as far as it takes to be plausible."""
    offset = Metric.of(mode.covariance, len(mode.z)).stretch(rng.standard_normal(len(mode.z)))
    z = mode.z + np.append(0.5 ** np.arange(8), 0)[:, None] * offset
    log_density = target.log_likelihood(z) - np.sum(z * z, axis=1) / 2
    return z[np.argmax(log_density >= log_density[-1] - len(mode.z) - 5)]


def _shares(modes: Sequence[Mode]) -> Floats:
    return normalised(np.array([mode.log_mass for mode in modes]))


def _log_component(mode: Mode, z: Floats) -> Floats:
    factor = Metric.of(mode.covariance, len(mode.z)).factor
    return mode.log_density - np.sum(np.linalg.solve(factor, (z - mode.z).T) ** 2, axis=0) / 2
