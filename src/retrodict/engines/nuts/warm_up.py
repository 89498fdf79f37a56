"""Window adaptation of the centring, the metric and the step size, from all chains at once."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrodict.engines.nuts.centring import GaussianFactor
from retrodict.engines.nuts.chains import Chains
from retrodict.engines.nuts.kernel import MAX_DEPTH, Trace, Tuning
from retrodict.engines.nuts.metric import Metric
from retrodict.inference.parts import Latent
from retrodict.language.arrays import Floats
from retrodict.runtime.serialisation import State

FIRST_STEP = 0.1  # In sds of a metric that is still rough.
_HALF_TURN = 2.4  # In sds. A tree this long, somewhat short of pi, moves a normal draw about a quarter of a turn.
_PARAMETER_PATH = 3.3
"""How many sds the longest trajectory should carry the parameters beside latent axes. Twice this only mirrors them."""


class Window(NamedTuple):
    length: int
    learns: str
    """"centring" or "metric", beside the step size; or "step" for that alone."""
    depth: int = MAX_DEPTH
    """Early trees are kept short, since under a poor metric they would be long and teach no more."""
    is_long: bool = False


def schedule(chains: Chains, attempt: int, is_centred: bool) -> list[Window]:
    """Latent axes pool their estimates, and so need fewer draws. A retry takes more care.

    `is_centred` says that a mode has already given a first centring.
    """
    if chains.target.latent:
        windows = [Window(10, "metric", 5), Window(10, "metric", 6), Window(20, "metric", 6), Window(20, "step", 7)]
    else:
        windows = [
            Window(20, "metric", 6),
            Window(30, "metric", 8),
            Window(75, "metric", is_long=True),
            Window(40, "step"),
        ]
    if chains.centring.members:
        first = [] if is_centred and not attempt else [Window(20, "metric", 6), Window(30, "centring", 7)]
        windows = [*first, windows[0]._replace(depth=5), windows[1], Window(60, "centring", is_long=True), *windows]
    return [window._replace(length=window.length * (1 + attempt)) for window in windows]


def tuning_of(state: State, chains: Chains, depth: int = MAX_DEPTH) -> Tuning:
    most = float(min(depth, np.log2(chains.target.latent.longest_path) if chains.target.latent else MAX_DEPTH))
    return Tuning(Metric(*state["metric"]), GaussianFactor(*state["centring"]), float(state["acceptance"]), most)


def warm_up(state: State, window: Window, chains: Chains, rng: Generator) -> State:
    """What one window changes in the state."""
    # Only uncut trees show whether long ones are needed, so the short windows keep their own depth.
    tuning = tuning_of(state, chains, state["depth"] if window.is_long else window.depth)
    # Robbins and Monro's falling gains. A high goal leaves little room to exceed it, so it needs larger ones.
    gains = 0.8 / np.sqrt((1 - tuning.acceptance) * (np.arange(window.length) + 2))
    trace = chains.advance(state, tuning, gains, rng)
    settled = float(trace.log_steps[:, window.length // 3 :].mean())
    changes = {"positions": trace.positions[:, -1], "log_step": settled}
    changes["has_gradients"] = bool(np.isfinite(trace.gradients).all())
    latent = chains.target.latent
    changes["depth"] = MAX_DEPTH if state["attempt"] or latent else _depth(trace, settled)
    if (window.learns == "step" and not (latent and latent.never_turns)) or not changes["has_gradients"]:
        return changes
    # The start of a window still shows where the chains came from.
    kept = slice(window.length // 4, None)
    trace = trace._replace(positions=trace.positions[:, kept], gradients=trace.gradients[:, kept])
    if window.learns == "centring":
        return changes | _recentred(trace, tuning, chains)
    metric = tuning.metric.updated(trace.positions, trace.gradients)
    if latent:
        metric = _with_latent_scales(metric, trace.gradients, latent, np.exp(settled))
    if latent and window.learns == "step":  # A fixed path would overshoot unless its speed suits the final step.
        stiff = slice(latent.num_whitened - len(latent.groups), None)
        metric.scales[stiff] = tuning.metric.scales[stiff]
        return changes | {"metric": list(metric)}
    return changes | {"metric": list(metric), "log_step": max(settled, np.log(0.01))}


def _depth(trace: Trace, log_step: float) -> int:
    """Where the posterior is nearly a standard normal, the last doubling of a tree often only comes full circle."""
    depth = max(int(np.ceil(np.log2(_HALF_TURN) - log_step / np.log(2))), 2)
    return depth if np.mean(trace.num_leapfrogs < 2 ** (depth + 1)) > 0.9 and depth < MAX_DEPTH else MAX_DEPTH


def _with_latent_scales(metric: Metric, gradients: Floats, latent: Latent, step: float) -> Metric:
    """Latent axes move too slowly to show their spread, so the prior's stands in for it."""
    groups, num_own = latent.groups, len(metric.scales) - len(latent.groups)
    squares = np.mean(gradients[..., -len(groups) :] ** 2, axis=(0, 1))
    scales = np.append(
        metric.scales[:num_own],
        latent.inverse_mass_scales * (np.bincount(groups, squares)[groups] / np.bincount(groups)[groups]) ** -0.25,
    )
    # Stiff latent axes set the step. The parameters and the whitened axes can take longer ones, and so still mix.
    speed = float(np.clip(_PARAMETER_PATH / latent.longest_path / step, 1, 30))
    scales[: num_own + latent.num_whitened] *= speed
    return Metric(speed * metric.factor, scales)


def _recentred(trace: Trace, tuning: Tuning, chains: Chains) -> State:
    centring, num_dense = chains.centring, len(tuning.metric.factor)
    factor = centring.updated(np.concatenate(trace.positions), np.concatenate(trace.gradients), tuning.centring)
    positions = centring.from_z(centring.to_z(trace.positions, tuning.centring)[0], factor)
    # The gradients were of the old coordinates, so the draws alone must give the next metric.
    sds = np.clip(positions.std(axis=(0, 1)), 1e-12, 1)
    metric, log_step = Metric.diagonal(sds, num_dense), np.log(FIRST_STEP)
    return {"positions": positions[:, -1], "centring": list(factor), "metric": list(metric), "log_step": log_step}
