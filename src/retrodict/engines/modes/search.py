"""Climb from many starts, and from more for as long as new peaks keep turning up."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrodict.core.context import Context
from retrodict.core.plain import State
from retrodict.core.target import Target
from retrodict.engines.modes.climb import advance, climbers, runs_per_step
from retrodict.engines.modes.effort import affordable, run_cost, runs_left
from retrodict.engines.modes.laplace import Mode, full_root, runs_per_root
from retrodict.engines.modes.stencil import inverse_root
from retrodict.engines.modes.surface import Surface
from retrodict.engines.weights import normalised
from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats

TOLERANCE = 1e-3
MAX_STEPS = 150
TYPICAL_STEPS = 25
NEGLIGIBLE = 25.0
"""A peak with this much less log mass than the heaviest is dropped."""
MAX_MODES = 128
MAX_STARTS = 2048
SEARCH_SECONDS = 8.0


@dataclass(frozen=True, kw_only=True)
class Survey:
    modes: list[Mode]
    """Heaviest first."""
    num_starts: int
    unseen: float
    """An estimate of the share of the posterior in modes that no start reached."""


def find_modes(target: Target, context: Context) -> list[Mode]:
    """The posterior's local peaks in `z`, heaviest first. Raises ProblemError if the model fails everywhere."""
    return survey(target, context).modes


def survey(target: Target, context: Context) -> Survey:
    """Spends at most a third of the runs that are left."""
    surface, context = Surface(target), context.within("modes")
    each = TYPICAL_STEPS * runs_per_step(surface)
    most = int(np.clip(SEARCH_SECONDS / (run_cost(target) * each), 8, MAX_STARTS))
    first = min(32 if target.dimension <= 4 else 64, most)

    def start(rng: Generator) -> State:
        return {"ends": climbers(np.empty((0, target.dimension))), "tried": 0, "reserve": runs_left(context) * 2 // 3}

    def search(state: State, rng: Generator) -> State:
        spare = runs_left(context) - state["reserve"]
        count = max(min(max(first, 2 * state["tried"]), most - state["tried"], spare // each), 1)
        known = state["ends"]["height"].max(initial=-np.inf)
        part = context.within(f"from {state['tried']}")
        ends = _climb(surface, part, count, spare, known, state["reserve"], hinted=not state["tried"])
        ends = {name: np.concatenate([state["ends"][name], column]) for name, column in ends.items()}
        tried = state["tried"] + count
        exhausted = tried >= most or runs_left(context) - state["reserve"] < each
        peaks = _Peaks(ends)
        if not (exhausted or peaks.settled):
            return state | {"ends": ends, "tried": tried}
        return {"done": True, "tried": tried} | _describe(surface, peaks, runs_left(context) - state["reserve"])

    found = context.iterate("search", start, search)
    modes = [Mode(**mode) for mode in found["modes"]]
    return Survey(modes=sorted(modes, key=lambda m: -m.log_mass), num_starts=found["tried"], unseen=found["unseen"])


def _climb(
    surface: Surface, context: Context, count: int, spare: int, known: float, reserve: int, hinted: bool
) -> State:
    def start(rng: Generator) -> State:
        return {"climbers": climbers(_starts(surface, rng, count, spare, hinted)), "steps": 0}

    def step(state: State, rng: Generator) -> State:
        now, steps = advance(surface, state["climbers"], TOLERANCE), state["steps"] + 1
        gap = max(known, now["height"].max(initial=-1e300)) - NEGLIGIBLE - now["height"]
        if steps >= 12:  # Give up on those who, at their pace, will not come near the best.
            now["active"] &= now["pace"] * 2 * (MAX_STEPS - steps) > gap
        active = int(now["active"].sum())
        context.progress("Searching for modes", count - active, count)
        done = not active or steps >= MAX_STEPS or runs_left(context) - reserve < active * runs_per_step(surface)
        return {"climbers": now, "steps": steps, "done": done}

    ends = context.iterate("climb", start, step)["climbers"]
    return {name: column[np.isfinite(ends["height"])] for name, column in ends.items()}


def _starts(surface: Surface, rng: Generator, count: int, spare: int, hinted: bool) -> Floats:
    """The best half from many draws of the prior, and half at random, for modes that look poor from afar."""
    target = surface.target
    size = max(min(count * affordable(target, 1e-3 * count / 32, 8, 256), spare // 8), 1)
    for spread in (1, 1, 3, 10):
        z = np.zeros((size, target.dimension))
        z[:, : target.prior.dimension] = target.prior.sample(rng, size)
        z[:, target.prior.dimension :] = rng.standard_normal((size, target.num_latent))
        plain = spread * z * np.where(np.arange(size) % 4 == 3, 2, 1)[:, None]
        plain[:, surface.scatter] = 0  # The same noise for all, so that their fits can be compared.
        z = np.where(target.allowed(plain)[:, None], plain, z)
        if has_hint := hinted and (hint := target.prior.start()) is not None:
            z[0] = np.pad(hint, (0, target.num_latent))  # type: ignore[arg-type]
        heights = surface.height_at(z)
        if (usable := np.flatnonzero(np.isfinite(heights))).size:
            ranked = usable[np.argsort(-heights[usable], kind="stable")]
            chosen = [*usable[: int(has_hint)], *ranked[: (count + 1) // 2], *usable[:count]]
            return z[list(dict.fromkeys(chosen))[:count]]
    return z[:0]


class _Peaks:
    """The distinct places where climbers ended, highest first."""

    def __init__(self, ends: State) -> None:
        z, precision = ends["z"], ends["precision"]
        free, leaders, hits = np.argsort(-ends["height"], kind="stable"), [], []
        while free.size:
            gaps = z[free] - z[free[0]]
            near = np.vecdot(gaps @ precision[free[0]], gaps) < 1
            leaders.append(free[0])
            hits.append(near.sum())
            free = free[~near]
        self.z, self.height, self.precision = z[leaders], ends["height"][leaders], precision[leaders]
        self.hits, self.at_top = np.array(hits, int), ends["gain"][leaders] < 0.05
        self.log_mass = self.height + np.linalg.slogdet(inverse_root(self.precision))[1]

    @property
    def settled(self) -> bool:
        """Whether the peaks that matter were each reached several times, and few climbers found one of their own."""
        if not self.hits.size:
            return False
        rare = normalised(self.log_mass)[self.at_top & (self.hits < 3)].sum()
        return bool(rare < 0.01 and (self.at_top & (self.hits == 1)).sum() <= 0.05 * self.hits.sum())

    @property
    def unseen(self) -> float:
        """Good and Turing's estimate: what was seen only once stands for what was not seen."""
        return float(normalised(self.log_mass)[self.at_top & (self.hits == 1)].sum())


def _describe(surface: Surface, peaks: _Peaks, spare: int) -> State:
    if not peaks.hits.size:
        raise ProblemError(
            "The likelihood is zero or not a number at every draw tried from the prior. Check the model at "
            "plausible values with `retrodict check`, then narrow the priors or give each parameter a `start`."
        )
    order = np.argsort(-peaks.log_mass, kind="stable")[:MAX_MODES]
    order = order[peaks.log_mass[order] > peaks.log_mass[order[0]] - NEGLIGIBLE]
    each = runs_per_root(surface)
    num_full = min(affordable(surface.target, 1.0, each, 32 * each), spare) // each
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
    return {"modes": modes, "unseen": peaks.unseen}
