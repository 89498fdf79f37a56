"""Metropolis within Gibbs (Tierney 1994): every group moves at once, and then what they share.

A group is held as its deviation from its approximate posterior given what is shared, so a shared move carries the
groups along (partial non-centring; Papaspiliopoulos, Roberts and Sköld 2007). That is quick where each is nearly
normal, and the draws are given up, for another engine's, at any sign that one is not.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrodict.engines.gibbs.conditionals import Normal, Sites, inverse_root
from retrodict.engines.gibbs.groups import Groups
from retrodict.engines.gibbs.search import find_mode, linearised
from retrodict.engines.mcmc.diagnostics import MAX_KEPT_ENTRIES, assess, mixing
from retrodict.engines.mcmc.proposals import CrankNicolson, Warped
from retrodict.inference.engine import Draws
from retrodict.language.arrays import Floats
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

NUM_CHAINS, NUM_JOINED = 32, 8
"""Many chains fill a batch of runs. They are joined end to end into fewer, as R-hat needs long ones."""
LEAST_ACCEPTANCE = 0.4
_WINDOWS, _STRIDE = (10, 20, 30), 50
_SHARED_ACCEPTANCE, _MOST_SHARED_MOVES = 0.35, 4
_FIRST_DRAWS, _MOST_DRAWS = 3.2, 40  # As multiples of the effective size.


def sample_groups(groups: Groups, context: Context) -> Draws | None:
    """Converged draws, or None."""
    context.progress("Searching for modes", 0, None)
    with np.errstate(all="ignore"):
        mode = context.once("search", partial(find_mode, groups))
        if not mode:
            return None
        context.best.offer_unscored(groups.z(mode["shared"][0], mode["own"][0]))
        state = _first_state(groups, mode)
        for window in range(len(_WINDOWS)):
            context.progress("Warming up", window, len(_WINDOWS))
            state = context.once(f"window {window}", partial(_adapted, groups, mode, state, window))
            if not all(np.isfinite(part).all() for part in (*state["own_move"], *state["shared_move"])):
                return None
        return _until_mixed(groups, state, context)


def _until_mixed(groups: Groups, state: State, context: Context) -> Draws | None:
    target, ess = groups.target, max(context.ess, 1000)  # Fewer would not show that every group has mixed.
    runs, done, goal = list[Floats](), 0, math.ceil(_FIRST_DRAWS * ess / NUM_CHAINS)
    most = int(min(_MOST_DRAWS * ess, MAX_KEPT_ENTRIES / target.dimension)) // NUM_CHAINS
    while goal <= most:
        while done < goal:
            context.progress("Sampling", done, goal)
            count = int(np.clip(goal - done, _STRIDE // 2, _STRIDE))
            made = context.once(f"draws {done}", partial(_sampled, groups, state, count))
            if made["least_acceptance"] < LEAST_ACCEPTANCE:
                return None
            runs.append(made["z"])
            done += count
            # Adaptation that dies away (Roberts and Rosenthal 2007), and leaves out where the chains are now.
            seen = np.concatenate([run[..., groups.shared] for run in runs], 1)[:, :-5]
            state = state | made["last"] | {"shared_move": list(Warped.fitted(np.concatenate(seen)))}
        z = np.concatenate(runs, 1).reshape(NUM_JOINED, -1, target.dimension)
        # What is shared mixes slowest, and is far quicker to judge than every group.
        least = min((mixing(z[..., axis]).ess for axis in groups.shared), default=np.inf)
        if least < context.ess and done * context.ess / least < most:
            goal = min(math.ceil(done * min(1.03 * context.ess / least, 2.5)), most)
            continue
        found = assess(target, z, context.ess, lambda z: {}, context.rng("assess", goal))
        if not found.growth:
            acceptances = {key: made[key] for key in ("least_acceptance", "shared_acceptance")}
            return found.draws({"num_groups": len(groups)} | acceptances)
        if done * found.growth > 3 * most:
            break
        goal = max(min(math.ceil(min(1.08 * found.growth, 2.5) * done), most), done + 1)
    return None


def _first_state(groups: Groups, mode: State) -> State:
    sites = Sites.of(groups, mode["shared"], mode["own"], linearised(groups, mode))
    unit = np.eye(len(groups.own))[..., None] + np.zeros(len(groups))
    return {
        "shared": np.repeat(mode["shared"], NUM_CHAINS, 0),
        "deviations": np.zeros((NUM_CHAINS, *groups.own.shape)),
        "sites": list(sites),
        "own_move": list(CrankNicolson.about(np.zeros(groups.own.shape), unit)),
        "shared_move": list(Warped.about(mode["shared"][0], inverse_root(mode["hessian"][0, ..., None])[..., 0])),
        "prior_shares": np.full(len(groups), 0.25),
        "reach": 0.7,
        "num_shared_moves": min(2 if groups.target.prior.is_pooled else 1, len(groups.shared)),
    }


class _Trace(NamedTuple):
    """Draws (turn, chain, ...), and the acceptance of each kind of move."""

    shared: Floats
    deviations: Floats
    own: Floats
    own_acceptances: Floats
    prior_acceptances: Floats
    shared_acceptance: float

    @property
    def last(self) -> State:
        return {"shared": self.shared[-1], "deviations": self.deviations[-1]}


def _adapted(groups: Groups, mode: State, state: State, window: int, rng: Generator) -> State:
    """After the first window the sites are averaged over the chains; after others, proposals are fitted to draws."""
    length = math.ceil(_WINDOWS[window] * max(len(groups.shared) / 8, 1))
    trace = _advance(groups, state, length, rng)
    state, acceptance = state | trace.last, trace.shared_acceptance
    if not window:
        shared, own = trace.shared[-1], trace.own[-1]
        at = {name: np.repeat(x, NUM_CHAINS, 0) for name, x in mode.items()} | {"shared": shared, "own": own}
        sites = Sites.of(groups, shared, own, linearised(groups, at))
        return state | {"sites": [part.mean(0, keepdims=True) for part in sites]}
    reach = float(np.clip(state["reach"] * (acceptance / _SHARED_ACCEPTANCE) ** 0.7, 0.2, 1))
    # A turn should move what is shared about as surely as it moves a group.
    moves = np.clip(round(1 / max(acceptance * reach**2, 0.01)), 1, _MOST_SHARED_MOVES) * bool(groups.shared.size)
    return state | {
        "own_move": list(CrankNicolson.fitted(np.concatenate(trace.deviations[length // 4 :]))),
        "shared_move": list(Warped.fitted(np.concatenate(trace.shared[length // 4 :]))),
        "prior_shares": np.clip(trace.prior_acceptances, 0.03, 0.4),
        "reach": reach,
        "num_shared_moves": int(moves),
    }


def _sampled(groups: Groups, state: State, count: int, rng: Generator) -> State:
    trace = _advance(groups, state, count, rng)
    return {
        "z": groups.z(trace.shared, trace.own).swapaxes(0, 1),
        "last": trace.last,
        "least_acceptance": float(trace.own_acceptances.min()),
        "shared_acceptance": trace.shared_acceptance,
    }


def _advance(groups: Groups, state: State, count: int, rng: Generator) -> _Trace:
    shared, deviations, sites = state["shared"], state["deviations"], Sites(*state["sites"])
    own_move, shared_move = CrankNicolson(*state["own_move"]), Warped(*state["shared_move"])
    normal = sites.conditional(groups, shared)
    own = normal.at(deviations)
    heights = groups.log_densities(shared, own)
    draws, own_moves, shared_moves = [], [], []

    def taken(log_ratio: Floats) -> np.ndarray:
        return log_ratio > -rng.exponential(size=log_ratio.shape)

    for turn in range(count):
        is_short = turn % 8 == 7  # Short steps cross where the fit has too little weight. They are not counted.
        trial, log_ratio = own_move.propose(deviations, 0.5 if is_short else 1, rng)
        # Where a group's likelihood levels off, its posterior has a tail as wide as the prior.
        is_wide, wide = rng.random(heights.shape) < state["prior_shares"], rng.standard_normal(own.shape)
        trial = np.where(is_wide[:, None], normal.deviations(wide), trial)
        log_ratio = np.where(is_wide, (wide**2 - own**2).sum(1) / 2, log_ratio)
        tried = groups.log_densities(shared, normal.at(trial))
        is_taken = taken(log_ratio + tried - heights)
        deviations, heights = np.where(is_taken[:, None], trial, deviations), np.where(is_taken, tried, heights)
        if not is_short:
            own_moves.append((is_taken, is_wide))
        for _ in range(state["num_shared_moves"]):
            trial, log_ratio = shared_move.propose(shared, state["reach"] * (0.5 if is_short else 1), rng)
            other = sites.conditional(groups, trial)
            tried = groups.log_densities(trial, other.at(deviations))
            log_ratio += (tried - heights + other.log_volumes - normal.log_volumes).sum(1, keepdims=True)
            is_taken = taken(log_ratio - (trial**2 - shared**2).sum(1, keepdims=True) / 2)
            shared, heights = np.where(is_taken, trial, shared), np.where(is_taken, tried, heights)
            normal = Normal(*(np.where(is_taken.T, new.T, old.T).T for new, old in zip(other, normal, strict=True)))
            if not is_short:
                shared_moves.append(is_taken)
        own = normal.at(deviations)
        draws.append((shared, deviations, own))
    is_taken, is_wide = np.concatenate(own_moves, 1)
    fitted, prior = ((is_taken & kind).sum(0) / np.maximum(kind.sum(0), 1) for kind in (~is_wide, is_wide))
    shared, deviations, own = map(np.array, zip(*draws, strict=True))
    return _Trace(shared, deviations, own, fitted, prior, float(np.mean(shared_moves or 1)))
