"""Multi-start search for modes: optimise from more and more starts, for as long as new maxima keep turning up."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.maxima import LocalMaxima
from retrodict.engines.optimise.objective import Objective, affordable
from retrodict.engines.optimise.optimiser import Optimiser, full_root, runs_per_step, searches_from
from retrodict.errors import ProblemError
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.modes import NEGLIGIBLE_ESTIMATE, Mode
from retrodict.numerics.rows import joined, take
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

TOLERANCE = 1e-3  # In nats, which is within a twentieth of an sd of the mode.
MIN_STEPS, TYPICAL_STEPS, MAX_STEPS = 12, 25, 150
"""Of one search: before it may be abandoned, for planning the runs, and at most."""
UNSEEN_LIMIT = 0.02  # The share of the posterior that may lie in modes not found.
MAX_MODES, MAX_STARTS = 128, 2048
NUM_PARENTS = 8  # The best maxima, whose mutations are starts.
MAX_FULL_HESSIAN, MAX_IF_GROUPED = 200, 30
"""With more axes, second differences cost too much, and the Gauss-Newton Hessian serves. With `per` groups each run
grows with the axes too."""
SEARCH_SECONDS, THOROUGH_SECONDS = 8.0, 1.0
"""The most effort, and the least unless all searches agree, as `affordable` reckons it."""


@dataclass(frozen=True)
class ModeSearch:
    modes: list[Mode]
    """Heaviest first."""
    num_starts: int = 0
    unseen: float = 0.0
    """An estimate of the share of the posterior in modes that no start reached, or that are too many to list."""
    flat_axes: list[int] = field(default_factory=list)
    """Those that the model uses, but along which the likelihood has no gradient at all at the heaviest mode."""


def find_modes(target: Target, context: Context) -> ModeSearch:
    """Spends at most a third of the runs that are left. Raises ProblemError if the model fails everywhere."""
    objective, context = Objective(target), context.within("modes")
    if known := target.start:
        located = context.once("located", lambda rng: {"log_density": float(objective.log_density(known.z[None])[0])})
        context.best.offer(known.z[None], np.array([located["log_density"]]))
        return ModeSearch([replace(known, **located)])
    each = TYPICAL_STEPS * runs_per_step(objective)
    most = affordable(target, SEARCH_SECONDS / each, 8, MAX_STARTS)
    utmost = min(4 * most, MAX_STARTS)  # Spent only where stopping would mean giving up.
    first = min(32 if target.dimension <= 4 else 48, most)
    thorough = min(affordable(target, THOROUGH_SECONDS / each, first + first // 2, 512), most)

    def start(rng: Generator) -> State:
        none = searches_from(np.empty((0, target.dimension)))
        return {"ends": none, "tried": 0, "reserve": context.runs_left * 2 // 3}

    def search(state: State, rng: Generator) -> State:
        tried, reserve, before = state["tried"], state["reserve"], LocalMaxima(objective, state["ends"])
        spare = context.runs_left - reserve
        wanted = first if not tried else min(3 * tried, thorough - tried) if tried < thorough else tried
        count = max(min(wanted, (most if tried < most else utmost) - tried, spare // each), 1)
        ends = joined([state["ends"], _optimise(before, context.within(f"from {tried}"), count, reserve)])
        maxima, tried, spare = LocalMaxima(objective, ends), tried + count, context.runs_left - reserve
        enough = maxima.settled(before) if tried >= thorough else maxima.unanimous()
        if tried >= most:
            enough = tried >= utmost or maxima.unseen() <= UNSEEN_LIMIT
        if not enough and spare >= each:
            return state | {"ends": ends, "tried": tried}
        return {"done": True, "tried": tried} | _describe(maxima, spare)

    found = context.iterate("search", start, search)
    modes = sorted((Mode(**mode) for mode in found["modes"]), key=lambda mode: -mode.log_mass)
    return ModeSearch(modes, found["tried"], found["unseen"], found["flat_axes"])


def _optimise(known: LocalMaxima, context: Context, count: int, reserve: int) -> Searches:
    """The ends of up to `count` new searches, which leave `reserve` runs unspent."""
    spare = context.runs_left - reserve

    def is_promising(searches: Searches) -> np.ndarray:
        """Whether, at twice its recent gain, it would come near the best in the steps that are left."""
        highest = max(known.log_density.max(initial=-1e300), searches["log_density"].max(initial=-1e300))
        hoped = searches["log_density"] + 2 * searches["mean_gain"] * (MAX_STEPS - searches["num_steps"])
        return (searches["num_steps"] < MIN_STEPS) | (hoped > highest - NEGLIGIBLE_ESTIMATE)

    def step(searches: Searches, rng: Generator) -> Searches:
        searches = Optimiser(known.objective, TOLERANCE, MAX_STEPS, is_promising).step(searches)
        total, active = len(searches["z"]), int(searches["active"].sum())
        context.progress("Searching for modes", total - active, total)
        context.best.offer(searches["z"], searches["log_density"])
        context.expect_runs(active * runs_per_step(known.objective) + context.ess, "at least")
        is_spent = context.runs_left - reserve < active * runs_per_step(known.objective)
        return {"done": True, "ends": searches} if is_spent or not active else searches

    ends = context.iterate("climb", lambda rng: searches_from(_starts(known, rng, count, spare)), step)["ends"]
    return take(ends, np.isfinite(ends["log_density"]))


def _describe(maxima: LocalMaxima, spare: int) -> State:
    if not maxima.hits.size:
        raise ProblemError(
            "The likelihood is zero or not a number at every draw tried from the prior. Check the model at "
            "plausible values with `retrodict check`, then narrow the priors or give each parameter a `start`."
        )
    objective, signal = maxima.objective, maxima.objective.signal
    order = np.argsort(-maxima.log_mass, kind="stable")[:MAX_MODES]
    order = order[maxima.log_mass[order] > maxima.log_mass[order[0]] - NEGLIGIBLE_ESTIMATE]
    modes = [{"z": maxima.z[i], "log_density": float(maxima.log_density[i]), "root": maxima.roots[i]} for i in order]
    is_grouped = any(unknown.groups is not None for unknown in objective.target.prior.unknowns.values())
    if len(signal) <= (MAX_IF_GROUPED if is_grouped else MAX_FULL_HESSIAN):
        each = len(signal) * (len(signal) + 1) + 2
        num_full = max(min(affordable(objective.target, 1.0, each, 32 * each), spare) // each, 0)
        for mode, i in zip(modes[:num_full], order, strict=False):
            mode["root"] = full_root(objective, maxima.z[i], maxima.hessian[i])
    unseen = maxima.unseen() + float(np.delete(maxima.shares * (maxima.hits > 1), order).sum())
    flat = np.diagonal(maxima.hessian[order[0]])[signal] < 1 + 1e-6
    return {"modes": modes, "unseen": unseen, "flat_axes": signal[flat].tolist()}


def _starts(known: LocalMaxima, rng: Generator, count: int, spare_runs: int) -> Floats:
    """Up to `count` points. Once maxima are known, half are mutations of the best."""
    if not known.hits.size or not known.objective.signal.size or count < 2:
        return _from_prior(known.objective, rng, count, spare_runs)
    mutations = _mutations(known, rng, count // 2)
    return np.concatenate([mutations, _from_prior(known.objective, rng, count - len(mutations), spare_runs)])


def _from_prior(objective: Objective, rng: Generator, count: int, spare_runs: int) -> Floats:
    """The user's hint, the best of many draws, and as many at random, for modes that look poor from afar."""
    target, is_hinted = objective.target, bool(objective.target.prior.starts)
    size = max(min(count * affordable(target, 1e-5 * count, 8, 256), spare_runs // 8), 1)
    for attempt, spread in enumerate((1, 1, 3, 10)):  # Further out only if the model has failed everywhere so far.
        z = target.prior.sample(rng, size)
        wider = spread * z * np.where(np.arange(size) % 4 == 3, 2, 1)[:, None]
        if not attempt:  # The same noise for most, so that their fits can be compared.
            wider[count:, objective.noise] = 0
        z = np.where(target.allowed(wider)[:, None], wider, z)
        if is_hinted:
            z[0] = target.prior.start()
        log_density = objective.log_density(z)
        usable = np.flatnonzero(np.isfinite(log_density))
        if usable.size >= (1 if attempt else min(count, size)):
            ranked = usable[np.argsort(-log_density[usable], kind="stable")]
            chosen = [*usable[: int(is_hinted)], *ranked[: (count + 1) // 2], *usable[:count]]
            return z[list(dict.fromkeys(chosen))[:count]]
    return z[:0]


def _mutations(known: LocalMaxima, rng: Generator, count: int) -> Floats:
    """A false maximum is often right in most axes, and a twin of the true one often differs by a swap or a sign."""
    axes, parents = known.objective.signal, np.arange(count) % min(len(known.z), NUM_PARENTS)
    copies, rows = known.z[parents], np.arange(count)
    z, kind = copies[:, axes], rng.random(count)
    first, second = rng.permuted(np.tile(np.arange(len(axes)), (count, 1)), axis=1)[:, [0, -1]].T
    swapped, flipped = rows[kind < 0.2], rows[kind > 0.9]
    z[swapped, first[swapped]], z[swapped, second[swapped]] = z[swapped, second[swapped]], z[swapped, first[swapped]]
    z[flipped, first[flipped]] *= -1
    ignored = np.diagonal(known.hessian[parents], axis1=1, axis2=2)[:, axes] < 4
    redrawn = rng.random(z.shape) < np.where(ignored, 0.7, min(1 / len(axes), 0.25))
    redrawn[rows, first] = True
    redrawn[swapped] = redrawn[flipped] = False
    copies[:, axes] = np.where(redrawn, rng.standard_normal(z.shape) * rng.choice([1, 2], (count, 1)), z)
    return copies[np.isfinite(known.objective.log_density(copies))]
