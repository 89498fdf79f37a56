"""Climb from many starts, and from more for as long as new peaks keep turning up."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.climb import advance, climbers, runs_per_step
from retrodict.engines.optimise.effort import affordable
from retrodict.engines.optimise.laplace import full_root, runs_per_root
from retrodict.engines.optimise.peaks import Peaks
from retrodict.engines.optimise.starts import starts
from retrodict.engines.optimise.surface import Surface
from retrodict.errors import ProblemError
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import inverse_root
from retrodict.numerics.modes import Mode
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

TOLERANCE = 1e-3
MAX_STEPS = 150
TYPICAL_STEPS = 25
NEGLIGIBLE = 25.0
"""A peak with this much less log mass than the heaviest is dropped."""
UNSEEN_LIMIT = 0.02
MAX_MODES = 128
MAX_STARTS = 2048
MAX_FULLY_CURVED = 200
"""With more axes, second differences cost too much, and Gauss and Newton's curvature serves."""
SEARCH_SECONDS, THOROUGH_SECONDS = 8.0, 1.0
"""The most effort, and the least unless all climbers agree, as `run_cost` reckons it."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    modes: list[Mode]
    """Heaviest first."""
    num_starts: int
    unseen: float
    """An estimate of the share of the posterior in modes that no start reached, or that are too many to list."""
    flat_axes: list[int]
    """Those that the model uses, but along which the likelihood has no slope at all at the heaviest mode."""


def find_modes(target: Target, context: Context) -> list[Mode]:
    """The posterior's local peaks in `z`, heaviest first. Raises ProblemError if the model fails everywhere."""
    return survey(target, context).modes


def survey(target: Target, context: Context) -> Survey:
    """Spends at most a third of the runs that are left, and next to none where the model knows its own mode."""
    surface, context = Surface(target), context.within("modes")
    if known := target.start:
        height = context.once("located", lambda rng: {"height": float(surface.height_at(known.z[None])[0])})["height"]
        mode = replace(known, log_density=height)
        return Survey(modes=[mode], num_starts=0, unseen=0.0, flat_axes=[])
    each = TYPICAL_STEPS * runs_per_step(surface)
    most = affordable(target, SEARCH_SECONDS / each, 8, MAX_STARTS)
    utmost = min(4 * most, MAX_STARTS)  # Spent only where stopping would mean giving up.
    first = min(32 if target.dimension <= 4 else 48, most)
    thorough = min(affordable(target, THOROUGH_SECONDS / each, first + first // 2, 512), most)

    def start(rng: Generator) -> State:
        return {"ends": climbers(np.empty((0, target.dimension))), "tried": 0, "reserve": context.runs_left * 2 // 3}

    def search(state: State, rng: Generator) -> State:
        spare, tried, before = context.runs_left - state["reserve"], state["tried"], Peaks(surface, state["ends"])
        wanted = first if not tried else min(3 * tried, thorough - tried) if tried < thorough else tried
        count = max(min(wanted, (most if tried < most else utmost) - tried, spare // each), 1)
        ends = _climb(
            surface,
            context.within(f"from {tried}"),
            lambda rng: starts(surface, rng, count, spare, before),
            before.height.max(initial=-np.inf),
            state["reserve"],
        )
        ends = {name: np.concatenate([state["ends"][name], column]) for name, column in ends.items()}
        peaks, tried, spare = Peaks(surface, ends), tried + count, context.runs_left - state["reserve"]
        enough = peaks.settled(before) if tried >= thorough else peaks.unanimous()
        if tried >= most:
            enough = tried >= utmost or peaks.unseen() <= UNSEEN_LIMIT
        if not enough and spare >= each:
            return state | {"ends": ends, "tried": tried}
        return {"done": True, "tried": tried} | _describe(surface, peaks, spare)

    found = context.iterate("search", start, search)
    modes = [Mode(**mode) for mode in found["modes"]]
    modes.sort(key=lambda mode: -mode.log_mass)
    return Survey(modes=modes, num_starts=found["tried"], unseen=found["unseen"], flat_axes=found["flat_axes"])


def _climb(
    surface: Surface, context: Context, choose: Callable[[Generator], Floats], highest: float, reserve: int
) -> State:
    def step(state: State, rng: Generator) -> State:
        now, steps = advance(surface, state["climbers"], TOLERANCE), state["steps"] + 1
        gap = max(highest, now["height"].max(initial=-1e300)) - NEGLIGIBLE - now["height"]
        if steps >= 12:  # Give up on those who, at their pace, will not come near the best.
            now["active"] &= now["pace"] * 2 * (MAX_STEPS - steps) > gap
        count, active = len(gap), int(now["active"].sum())
        context.progress("Searching for modes", count - active, count)
        done = not active or steps >= MAX_STEPS or context.runs_left - reserve < active * runs_per_step(surface)
        return {"climbers": now, "steps": steps, "done": done}

    ends = context.iterate("climb", lambda rng: {"climbers": climbers(choose(rng)), "steps": 0}, step)["climbers"]
    return {name: column[np.isfinite(ends["height"])] for name, column in ends.items()}


def _describe(surface: Surface, peaks: Peaks, spare: int) -> State:
    if not peaks.hits.size:
        raise ProblemError(
            "The likelihood is zero or not a number at every draw tried from the prior. Check the model at "
            "plausible values with `retrodict check`, then narrow the priors or give each parameter a `start`."
        )
    order = np.argsort(-peaks.log_mass, kind="stable")[:MAX_MODES]
    order = order[peaks.log_mass[order] > peaks.log_mass[order[0]] - NEGLIGIBLE]
    each = runs_per_root(surface)
    num_full = min(affordable(surface.target, 1.0, each, 32 * each), spare) // each
    num_full *= len(surface.signal) <= MAX_FULLY_CURVED
    modes = [
        {
            "z": peaks.z[i],
            "log_density": float(peaks.height[i]),
            "root": full_root(surface, peaks.z[i], peaks.precision[i])
            if rank < num_full
            else inverse_root(peaks.precision[i]),
        }
        for rank, i in enumerate(order)
    ]
    unseen = peaks.unseen() + float(np.delete(peaks.shares * (peaks.hits > 1), order).sum())
    flat = np.diagonal(peaks.precision[order[0]])[surface.signal] < 1 + 1e-6
    return {"modes": modes, "unseen": unseen, "flat_axes": surface.signal[flat].tolist()}
