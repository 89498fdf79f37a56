"""Metropolis within Gibbs (Tierney 1994): every group moves at once, and then what they share.

Proposals are Student's t about each group's own posterior. That is quick where each is nearly normal, and the draws
are given up, for another engine's, at any sign that one is not.
"""

import math

import numpy as np
from numpy.random import Generator

from retrodict.engines.gibbs.groups import Groups
from retrodict.engines.gibbs.search import find_mode
from retrodict.inference.engine import Draws
from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import cholesky, matvec
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

NUM_CHAINS, FREEDOM, LEAST_ACCEPTANCE = 16, 7, 0.45
_WINDOWS, _STRIDE = (30, 40), 100
_FIRST_DRAWS, _MOST_DRAWS = 3.2, 12  # As multiples of the effective size.
_MAX_KEPT_ENTRIES = 50_000_000


def sample_groups(groups: Groups, context: Context) -> Draws | None:
    """Converged draws, or None."""
    target, ess = groups.target, max(context.ess, 1000)  # Fewer would not show that every group has mixed.
    context.progress("Searching for modes", 0, None)
    with np.errstate(all="ignore"):
        if not (mode := context.once("search", lambda rng: find_mode(groups, rng))):
            return None
        context.best.offer_unscored(mode["z"])
        blocks = [axes for axes in (groups.own, groups.shared) if axes.size]
        state: State = {"z": np.tile(mode["z"], (NUM_CHAINS, 1)), "means": [mode["z"][axes] for axes in blocks]}
        state |= {"roots": mode["roots"]}
        for window, length in enumerate(_WINDOWS):
            context.progress("Warming up", window, len(_WINDOWS))
            state = context.once(f"window {window}", lambda rng: _refitted(groups, state, length, rng))  # noqa: B023
            if not all(np.isfinite(root).all() for root in state["roots"]):
                return None
        runs, goal = list[Floats](), math.ceil(_FIRST_DRAWS * ess / NUM_CHAINS)
        while goal * NUM_CHAINS <= min(_MOST_DRAWS * ess, _MAX_KEPT_ENTRIES / target.dimension):
            while (done := sum(run.shape[1] for run in runs)) < goal:
                context.progress("Sampling", done, goal)
                count = min(_STRIDE, goal - done)
                made = context.once(f"draws {done}", lambda rng: _advance(groups, state, count, 10, rng))  # noqa: B023
                if made["acceptance"] < LEAST_ACCEPTANCE:
                    return None
                runs.append(made["draws"])
                state = state | {"z": made["draws"][:, -1]}
            from retrodict.engines.nuts.diagnostics import assess  # Slow to import.

            found = assess(target, np.concatenate(runs, 1), context.ess, lambda z: {}, context.rng("assess", goal))
            if not found.growth:
                return Draws(
                    z=found.z,
                    values=found.values,
                    ess={name: each.ess for name, each in found.reported.items()},
                    r_hat={name: each.r_hat for name, each in found.reported.items()},
                    details={"num_groups": len(groups.own), "least_acceptance": made["acceptance"]},
                )
            goal = math.ceil(1.15 * found.growth * goal)
    return None


def _refitted(groups: Groups, state: State, length: int, rng: Generator) -> State:
    """The joint mode has too little noise, so the proposals are fitted to draws."""
    draws = _advance(groups, state, length, 2, rng)["draws"]
    seen = [np.concatenate(draws[:, length // 3 :])[:, axes] for axes in (groups.own, groups.shared) if axes.size]
    offsets = [x - x.mean(0) for x in seen]
    roots = [cholesky(np.einsum("dbi,dbj->bij", x, x) / len(x)) for x in offsets]
    return {"z": draws[:, -1], "means": [x.mean(0) for x in seen], "roots": roots}


def _advance(groups: Groups, state: State, count: int, walk_every: int, rng: Generator) -> State:
    """The `draws` (chain, draw, axis), and the least `acceptance` of any block. Some turns are random walks."""
    z, draws, accepted = state["z"].copy(), [], []
    log_likelihoods = groups.log_likelihoods(z)
    blocks = list(zip((groups.own, groups.shared), state["means"], state["roots"], strict=False))
    inverses = [np.linalg.inv(root) for root in state["roots"]]
    for turn in range(count):
        is_walk, moves = turn % walk_every == walk_every - 1, []
        for (axes, mean, root), inverse in zip(blocks, inverses, strict=True):
            size, trial, old = axes.shape[1], z.copy(), matvec(inverse, z[:, axes] - mean)
            noise = rng.standard_normal(old.shape)
            if is_walk:
                new, log_ratio = old + 2.38 / size**0.5 * noise, np.zeros(old.shape[:2])
            else:
                new = noise / np.sqrt(rng.chisquare(FREEDOM, (*old.shape[:2], 1)) / FREEDOM)
                spreads = (FREEDOM + np.vecdot(new, new)) / (FREEDOM + np.vecdot(old, old))
                log_ratio = (FREEDOM + size) / 2 * np.log(spreads)
            trial[:, axes] = mean + matvec(root, new)
            tried = groups.log_likelihoods(trial)
            log_ratio += groups.log_densities(trial, axes, tried) - groups.log_densities(z, axes, log_likelihoods)
            moves.append(is_taken := log_ratio > -rng.exponential(size=old.shape[:2]))
            z[:, axes] = np.where(is_taken[..., None], trial[:, axes], z[:, axes])
            log_likelihoods = np.where(is_taken, tried, log_likelihoods)
        draws.append(z.copy())
        accepted += [] if is_walk else [np.hstack(moves)]
    # A few turns say too little of any one block.
    return {"draws": np.stack(draws, 1), "acceptance": float(np.mean(accepted, (0, 1)).min()) if count > 9 else 1.0}
