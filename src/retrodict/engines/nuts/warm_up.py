"""Learning the centring, the metric and the step size, from all chains at once."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.centring import Pull
from retrodict.engines.nuts.chains import Chains, Stretch
from retrodict.engines.nuts.kernel import MAX_DEPTH, Tuning
from retrodict.engines.nuts.metric import Metric
from retrodict.inference.parts import Latent
from retrodict.language.arrays import Floats
from retrodict.runtime.serialisation import State

_QUICK_PATH = 3.3
"""How many sds the longest trajectory should carry a guided target's parameters. Twice this only mirrors them."""


class Window(NamedTuple):
    length: int
    learns: str
    """"centring" or "metric", beside the step size; or "step" for that alone."""
    depth: int = MAX_DEPTH
    """Early trees are kept short, since under a poor metric they would be long and teach no more."""


def schedule(chains: Chains, attempt: int) -> list[Window]:
    """Guided targets pool their estimates over many axes, and so need fewer draws. A retry takes more care."""
    if chains.target.latent:
        windows = [Window(10, "metric", 5), Window(10, "metric", 6), Window(20, "metric", 6), Window(20, "step", 7)]
    else:
        windows = [Window(20, "metric", 6), Window(30, "metric", 8), Window(75, "metric"), Window(40, "step")]
    if chains.centring.members:
        windows = [Window(20, "metric", 6), Window(30, "centring", 7), *windows[:2], Window(60, "centring"), *windows]
    return [window._replace(length=window.length * (1 + attempt)) for window in windows]


def tuning_of(state: State, chains: Chains, depth: int = MAX_DEPTH) -> Tuning:
    depth = min(depth, chains.target.latent.tree_depth if chains.target.latent else MAX_DEPTH)
    return Tuning(Metric(*state["metric"]), Pull(*state["pull"]), float(state["acceptance"]), depth)


def warm_up(state: State, window: Window, chains: Chains, rng: Generator) -> State:
    """What one window changes in the state."""
    tuning = tuning_of(state, chains, window.depth)
    # Robbins and Monro's falling gains. A high goal leaves little room to exceed it, so it needs larger ones.
    gains = 0.8 / np.sqrt((1 - tuning.acceptance) * (np.arange(window.length) + 2))
    stretch = chains.advance(state["positions"], state["log_step"], tuning, gains, rng)
    settled = float(stretch.log_steps[:, window.length // 3 :].mean())
    changes = {"positions": stretch.positions[:, -1], "log_step": settled}
    changes["has_gradients"] = bool(np.isfinite(stretch.gradients).all())
    if window.learns == "step" or not changes["has_gradients"]:
        return changes
    # The start of a window still shows where the chains came from.
    kept = slice(window.length // 4, None)
    stretch = stretch._replace(positions=stretch.positions[:, kept], gradients=stretch.gradients[:, kept])
    if window.learns == "centring":
        return changes | _recentred(stretch, tuning, chains)
    metric = tuning.metric.updated(stretch.positions, stretch.gradients)
    if chains.target.latent:
        metric = _guided(metric, stretch.gradients, chains.target.latent, np.exp(settled))
    return changes | {"metric": list(metric), "log_step": max(settled, np.log(0.01))}


def _guided(metric: Metric, gradients: Floats, latent: Latent, step: float) -> Metric:
    """Latent axes move too slowly to show their spread, so the prior's stands in for it."""
    groups, num_own = latent.groups, len(metric.scales) - len(latent.groups)
    squares = np.mean(gradients[..., -len(groups) :] ** 2, axis=(0, 1))
    scales = np.append(
        metric.scales[:num_own],
        latent.inverse_mass_scales * (np.bincount(groups, squares)[groups] / np.bincount(groups)[groups]) ** -0.25,
    )
    # Stiff latent axes set the step. The parameters and the quick axes can take longer ones, and so still mix.
    speed = float(np.clip(_QUICK_PATH / 2**latent.tree_depth / step, 1, 30))
    scales[: num_own + latent.num_whitened] *= speed
    return Metric(speed * metric.factor, scales)


def _recentred(stretch: Stretch, tuning: Tuning, chains: Chains) -> State:
    centring, num_dense = chains.centring, len(tuning.metric.factor)
    pull = centring.learnt(np.concatenate(stretch.positions), np.concatenate(stretch.gradients), tuning.shape)
    positions = centring.from_z(centring.to_z(stretch.positions, tuning.shape)[0], pull)
    # The gradients were of the old coordinates, so the draws alone must give the next metric.
    sds = np.clip(positions.std(axis=(0, 1)), 1e-12, 1)
    metric = Metric(np.diag(sds[:num_dense]), sds[num_dense:])
    return {"positions": positions[:, -1], "pull": list(pull), "metric": list(metric), "log_step": np.log(0.1)}
