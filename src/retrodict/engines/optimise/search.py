"""The search for modes, and the evidence that it was enough.

Optimisers climb from more and more random starts, for as long as new maxima turn up. About each best mode, the model
is surveyed for narrow peaks that no random start would meet, and its mirror images are tried.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.blocks import block_starts, combinations, separate_blocks
from retrodict.engines.optimise.counts import neighbours, with_widths
from retrodict.engines.optimise.maxima import RARE, SAME_LEVEL, LocalMaxima, squared_distance
from retrodict.engines.optimise.mirrors import find_symmetries, folded, mirror_starts
from retrodict.engines.optimise.objective import Objective, affordable
from retrodict.engines.optimise.optimiser import Optimiser, full_root, runs_per_step, searches_from
from retrodict.engines.optimise.starts import hinted_starts, random_starts
from retrodict.engines.optimise.survey import AGREED, FEW_PEAKS, Survey
from retrodict.engines.optimise.symmetry import Group, Symmetry
from retrodict.errors import ProblemError, listing
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.modes import NEGLIGIBLE, NEGLIGIBLE_ESTIMATE, Mode
from retrodict.numerics.rows import joined, take
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

TOLERANCE = 1e-3  # In nats, which is within a twentieth of an sd of the mode.
MIN_STEPS, TYPICAL_STEPS, MAX_STEPS = 12, 25, 150
"""Of one search: before it may be abandoned, for planning the runs, and at most."""
UNSEEN_LIMIT = 0.02  # The share of the posterior that may lie in modes not found.
MAX_MODES, MAX_STARTS, THOROUGH_STARTS = 128, 2048, 192
SLOPPY_LEVEL = 3.0  # In nats.
MAX_SURVEYS, MAX_MIRRORINGS = 12, 8  # Each survey can add one peak or period to the fit.
MAX_FULL_HESSIAN, MAX_IF_GROUPED = 200, 30
"""With more axes, second differences cost too much, and the Gauss-Newton Hessian serves. With `per` groups each run
grows with the axes too."""
SEARCH_SECONDS, THOROUGH_SECONDS, MISFIT_SECONDS = 8.0, 1.0, 2.0
"""By `affordable`: the most effort, the least unless all searches agree, and the least if the best fit is poor."""
MIRROR_SECONDS = 0.5  # For one round of climbs from mirror images, of which a plateau has no end.


@dataclass(frozen=True)
class ModeSearch:
    modes: list[Mode]
    """Heaviest first. Each stands for its mirror images under the `group` too."""
    group: Group
    num_starts: int = 0
    doubt: str | None = None
    """Why modes may have been missed, with a remedy."""
    is_smooth: bool = True
    """Whether no axis is rugged. Tempering can then find what the search left in doubt."""
    flat_axes: list[int] = field(default_factory=list)
    """Those that the model uses, but along which the likelihood has no gradient at all at the heaviest mode."""
    lines: list[State] = field(default_factory=list)
    """Points `z` along an `axis` over which the mass is spread too widely to list as modes."""
    peaks: list[State] = field(default_factory=list)
    """For each block of `axes` with several of its own, their `centres` and `precisions`."""
    margin: float = 0.0
    """In nats, from the highest maximum to the next."""

    @property
    def every_mode(self) -> list[Mode]:
        """With mirror images, as far as they can be listed."""
        group = self.group
        return [
            group.image(mode, index)
            for mode in self.modes[: max(MAX_MODES // len(group), 1)]
            for index in range(min(len(group), MAX_MODES))
        ]


def find_modes(target: Target, context: Context) -> ModeSearch:
    """Spends at most a third of the runs that are left. Raises ProblemError if the model fails everywhere."""
    objective, context = Objective(target), context.within("modes")
    if known := target.start:
        located = context.once("located", lambda rng: {"log_density": float(objective.log_density(known.z[None])[0])})
        context.best.offer(known.z[None], np.array([located["log_density"]]))
        return ModeSearch([replace(known, **located)], Group.of(target.dimension), margin=np.inf)
    search = _Search(objective, context)
    found = context.iterate("search", search.begin, search.step)
    modes = sorted((Mode(**mode) for mode in found["modes"]), key=lambda mode: -mode.log_mass)
    doubt, is_smooth = _doubt(found, target, context), not (found["rugged"] or found["doubts"])
    group, kept = search.group(found), {name: found[name] for name in ("flat_axes", "lines", "peaks")}
    margin = 0.0 if doubt or found["lines"] or len(group) > 1 else found["margin"]
    return ModeSearch(modes, group, found["tried"], doubt, is_smooth, margin=margin, **kept)


class _Search:
    """Each step is one round of climbs: from random starts, from the peaks of a survey, or from mirror images."""

    def __init__(self, objective: Objective, context: Context) -> None:
        self.objective, self.context, target = objective, context, objective.target
        self.each = TYPICAL_STEPS * runs_per_step(objective)
        self.most = affordable(target, SEARCH_SECONDS / self.each, 8, MAX_STARTS)
        self.mirrored = affordable(target, MIRROR_SECONDS / self.each, 16, MAX_STARTS)
        self.first = min(32 if target.dimension <= 4 else 48, self.most)
        self.thorough, self.if_poor = (
            min(affordable(target, seconds / self.each, self.first + self.first // 2, count), self.most)
            for seconds, count in [(THOROUGH_SECONDS, THOROUGH_STARTS), (MISFIT_SECONDS, MAX_STARTS // 2)]
        )
        self._groups: dict[tuple[Symmetry, ...], Group] = {}

    def begin(self, rng: Generator) -> State:
        none = np.empty((0, self.objective.target.dimension))
        counts = {"tried": 0, "round": 0, "mirrorings": 0, "unlisted": 0, "reserve": self.context.runs_left * 2 // 3}
        lists: State = {"symmetries": [], "rugged": [], "lines": [], "doubts": [], "parts": [], "peaks": []}
        lists |= {"counts": none[:, : self.objective.target.prior.dimension], "is_counted": False, "counts_left": 0}
        ends = searches_from(none) | {"weight": np.zeros(0), "is_independent": np.zeros(0, bool)}
        done = {"is_settled": False, "is_mirrored": False, "is_split": False}
        return counts | lists | done | {"ends": ends, "surveyed": none}

    def group(self, state: State) -> Group:
        found = tuple(Symmetry(tuple(order), tuple(signs)) for order, signs in state["symmetries"])
        if found not in self._groups:
            self._groups[found] = Group.of(self.objective.target.dimension, found)
        return self._groups[found]

    def step(self, state: State, rng: Generator) -> State:
        state, maxima = state | {"round": state["round"] + 1}, self._maxima(state)
        context, spare = self.context.within(f"round {state['round']}"), self.context.runs_left - state["reserve"]
        if not state["tried"] or spare >= self.each:
            # A stand-in for the model is smooth by construction, and has no exact symmetry.
            if maxima.hits.size and not self.objective.target.predictor.is_local:
                is_unsurveyed = len(state["surveyed"]) < MAX_SURVEYS and self._is_unsurveyed(state, maxima)
                # Swaps of a poor fit's values lead to ever more poor fits, so a survey does not wait for them all.
                most = len(state["surveyed"]) + (1 if is_unsurveyed else MAX_MIRRORINGS)
                if not state["is_mirrored"] and state["mirrorings"] < most:
                    return self._mirrored(state, maxima, context, spare)
                if is_unsurveyed:
                    return self._surveyed(state, maxima, context, spare)
            if not state["is_settled"]:
                return self._from_random(state, maxima, context, spare)
            if self.objective.target.prior.discrete and maxima.hits.size and not state["is_counted"]:
                return self._from_neighbours(state, maxima, context, spare)
            if maxima.hits.size and not (state["is_split"] or (maxima.unanimous() and len(maxima.heavy()) == 1)):
                return self._from_blocks(state, maxima, context, spare)
            if state["parts"]:
                return self._scanned_jointly(state, maxima, context, spare)
        names = ("tried", "symmetries", "doubts", "rugged", "counts_left", "unlisted", "peaks")
        kept = {name: state[name] for name in names}
        lines = [line | {"about": maxima.along(line["axis"])} for line in _spread(state, maxima)]
        return {"done": True, "lines": lines} | kept | _describe(maxima, spare, lines)

    def _maxima(self, state: State) -> LocalMaxima:
        return LocalMaxima(self.objective, folded(state["ends"], self.group(state)))

    def _climbed(
        self, state: State, known: LocalMaxima, context: Context, starts: Floats, weight: int, num_independent: int = 0
    ) -> State:
        """The last `num_independent` starts owe nothing to earlier ones."""
        marks = {
            "weight": np.full(len(starts), weight * 1.0),
            "is_independent": np.arange(len(starts))[::-1] < num_independent,
        }
        ends = _optimise(known, context, searches_from(starts) | marks, state["reserve"])
        state = state | {"ends": joined([state["ends"], ends])}
        has_news = len(ends["z"]) and len(self._maxima(state).heavy()) != len(known.heavy())
        has_news = has_news or ends["log_density"].max(initial=-np.inf) > known.log_density.max(initial=-np.inf) + 0.1
        return state | {"is_mirrored": False} if has_news else state

    def _from_random(self, state: State, before: LocalMaxima, context: Context, spare: int) -> State:
        tried, utmost = state["tried"], min(4 * self.most, MAX_STARTS)  # Spent only where the rest is to give up.
        wanted = self.first if not tried else min(3 * tried, self.thorough - tried) if tried < self.thorough else tried
        count = max(min(wanted, (self.most if tried < self.most else utmost) - tried, spare // self.each), 1)

        def choose(rng: Generator) -> State:
            is_hinted = self.objective.target.prior.starts and not tried
            hinted = [hinted_starts(self.objective, rng, count)] if is_hinted else []
            return {"z": np.vstack([*hinted, random_starts(before, state["rugged"], rng, count, spare)])}

        starts = context.once("starts", choose)["z"]
        state = self._climbed(state, before, context, starts, 1, count // 2 if tried else count)
        maxima, tried = self._maxima(state), tried + count
        enough = maxima.settled(before) if tried >= self.thorough else maxima.unanimous()
        if enough and tried < self.if_poor:
            enough = not context.once("misfit", lambda _: {"is_poor": maxima.fits_poorly()})["is_poor"]
        if not state["rugged"] and tried > self.thorough and maxima.hits_near_top(SLOPPY_LEVEL) > AGREED:
            enough = True  # What is left to find on a smooth plateau is for tempering to weigh.
        elif tried >= self.most:
            enough = tried >= utmost or maxima.unseen() <= UNSEEN_LIMIT
        return state | {
            "tried": tried,
            "is_settled": enough or (_is_swept(_spread(state, maxima)) and tried >= self.thorough),
        }

    def _from_blocks(self, state: State, maxima: LocalMaxima, context: Context, spare: int) -> State:
        state, most = state | {"is_split": True}, max(min(self.most, spare // self.each), 0)
        if not (blocks := separate_blocks(maxima)):
            return state
        starts = context.once("starts", lambda rng: {"z": block_starts(maxima, blocks, most, rng)})["z"]
        after = self._maxima(state := self._climbed(state, maxima, context, starts, 1))
        found = context.once("combinations", lambda _: combinations(maxima, after, blocks, MAX_MODES))
        state |= {name: found[name] for name in ("unlisted", "peaks")}
        return self._climbed(state, after, context.within("combined"), found["z"], RARE + 1)

    def _from_neighbours(self, state: State, maxima: LocalMaxima, context: Context, spare: int) -> State:
        starts, wholes = neighbours(maxima, state["counts"])
        most = min(self.most - len(state["counts"]), spare // self.each)
        state = state | {
            "counts": np.vstack([state["counts"], wholes[:most]]),
            "is_counted": not 0 < len(starts) <= most,
        }
        return self._climbed(state | {"counts_left": len(starts[most:])}, maxima, context, starts[:most], RARE + 1)

    def _mirrored(self, state: State, maxima: LocalMaxima, context: Context, spare: int) -> State:
        most = min(affordable(self.objective.target, 0.2, 8, 2000), spare // 4)

        def find(rng: Generator) -> State:
            found = [*self.group(state).generators, *find_symmetries(maxima, rng, most)]
            group = Group.of(self.objective.target.dimension, found)
            starts = mirror_starts(maxima, group, most)[: max(min(self.mirrored, spare // self.each), 0)]
            return {"symmetries": [[list(s.order), list(s.signs)] for s in group.generators], "z": starts}

        found = context.once("mirrors", find)
        state = state | {"symmetries": found["symmetries"], "is_mirrored": True, "mirrorings": state["mirrorings"] + 1}
        return self._climbed(state, self._maxima(state), context, found["z"], RARE + 1)

    def _is_unsurveyed(self, state: State, maxima: LocalMaxima) -> bool:
        """Whether the best maximum is a new one, and clearly higher than the last that was surveyed."""
        if not len(state["surveyed"]):
            return True
        z = self.group(state).folded(state["surveyed"], maxima.z[0])
        is_known = (squared_distance(z - maxima.z[0], maxima.roots[0]) < 9).any()
        return bool(not is_known and maxima.log_density[0] > state["surveyed_height"] + SAME_LEVEL)

    def _surveyed(self, state: State, maxima: LocalMaxima, context: Context, spare: int) -> State:
        base = maxima.z[0]
        found = context.once("survey", lambda rng: Survey(self.objective, base, context, rng, spare).run())
        state = state | {name: found[name] for name in ("lines", "doubts", "parts")}
        state |= {"surveyed": np.vstack([state["surveyed"], base]), "surveyed_height": float(maxima.log_density[0])}
        return self._from_peaks(
            state | {"rugged": sorted({*state["rugged"], *found["rugged"]})}, maxima, context, found["starts"]
        )

    def _scanned_jointly(self, state: State, maxima: LocalMaxima, context: Context, spare: int) -> State:
        def scan(rng: Generator) -> State:
            num_hits = maxima.hits_near_top(SAME_LEVEL)
            return Survey(self.objective, maxima.z[0], context, rng, spare).scan_jointly(state["parts"], num_hits)

        found = context.once("joint scan", scan)
        return self._from_peaks(
            state | {"parts": [], "doubts": state["doubts"] + found["doubts"]}, maxima, context, found["starts"]
        )

    def _from_peaks(self, state: State, maxima: LocalMaxima, context: Context, starts: Floats) -> State:
        starts = starts[squared_distance(starts - maxima.z[0], maxima.roots[0]) > 1]
        starts = starts[: max((self.context.runs_left - state["reserve"]) // self.each, 0)]
        state = self._climbed(state, maxima, context, starts, RARE + 1)
        is_better = state["ends"]["log_density"].max() > maxima.log_density[0] + SAME_LEVEL
        # A peak that the random starts missed has kin of its own to be sought.
        return state | {"is_settled": False, "tried": min(state["tried"], self.first)} if is_better else state


def _spread(state: State, maxima: LocalMaxima) -> list[State]:
    """The survey's lines, if along any the mass is spread too widely to list as modes. Their peaks then multiply."""
    is_many = len(maxima.heavy()) > FEW_PEAKS  # Many peaks may prove light once they are climbed.
    is_wide = [line["has_floor"] or (line["has_many"] and is_many) for line in state["lines"]]
    # A companion's few peaks lie within the cells of the line that it goes with.
    swept = {axis for line, wide in zip(state["lines"], is_wide, strict=True) if wide for axis in line["companions"]}
    kept = [line for line, wide in zip(state["lines"], is_wide, strict=True) if wide or line["axis"] not in swept]
    return kept if any(is_wide) else []


def _is_swept(lines: list[State]) -> bool:
    """Whether maxima that no search reached are drawn all the same. A lone line of sharp peaks needs each of them."""
    return len(lines) > 1 or any(not line["is_sharp"] for line in lines)


def _optimise(known: LocalMaxima, context: Context, starts: Searches, reserve: int) -> Searches:
    """The ends of new searches, which leave `reserve` runs unspent."""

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

    ends = context.iterate("climb", lambda rng: starts, step)["ends"] if len(starts["z"]) else starts
    return with_widths(known.objective, take(ends, np.isfinite(ends["log_density"])))


def _doubt(found: State, target: Target, context: Context) -> str | None:
    budget = " A larger max_runs may help." if context.max_runs else ""
    for doubt in found["doubts"]:
        names = listing(target.prior.labels[axis] for axis in doubt["axes"])
        return (
            f"The model changes so fast with {names} that a scan of {doubt['count']:,} points could not cover the "
            f"prior, and a narrow peak may have been missed. Narrow the prior to the values that are plausible.{budget}"
        )
    if found["counts_left"] and len(found["modes"]) > 1:
        return (
            "The whole numbers have more combinations that fit than could be tried, and the other unknowns differ "
            f"between them. Narrow their priors, or fit combinations that the data fix.{budget}"
        )
    if found["unlisted"] > UNSEEN_LIMIT and not found["lines"]:
        return (
            "Several experiments each have more than one peak, and the combinations are too many to list. Keep one "
            "peak of each with `require`, or fit the experiments apart."
        )
    if found["unseen"] > UNSEEN_LIMIT and not target.prior.discrete:
        return (
            f"The search from {found['tried']:,} starts reached some of the highest peaks only once, so it has "
            "probably missed others. Narrow the priors, above all of frequencies, periods and positions, or keep one "
            f"of several equivalent fits with `require`.{budget}"
        )
    return None


def _describe(maxima: LocalMaxima, spare: int, lines: list[State]) -> State:
    if not maxima.hits.size:
        raise ProblemError(
            "The likelihood is zero or not a number at every draw tried from the prior. Check the model at "
            "plausible values with `retrodict check`, then narrow the priors or give each parameter a `start`."
            + maxima.objective.target.likelihood.numerical_doubt
        )
    objective, signal = maxima.objective, maxima.objective.signal
    order = np.argsort(-maxima.log_mass, kind="stable")
    if lines:  # Modes that were found by chance show whether the lines cover everything.
        order = np.r_[order[:1], order[1:][np.argsort(maxima.independent_hits[order[1:]] == 0, kind="stable")]]
        order = order[maxima.log_mass[order] > maxima.log_mass[order[0]] - NEGLIGIBLE]
    order = order[:MAX_MODES]
    order = order[maxima.log_mass[order] > maxima.log_mass[order[0]] - NEGLIGIBLE_ESTIMATE]
    modes = [{"z": maxima.z[i], "log_density": float(maxima.log_density[i]), "root": maxima.roots[i]} for i in order]
    is_grouped = any(unknown.groups is not None for unknown in objective.target.prior.unknowns.values())
    if len(signal) <= (MAX_IF_GROUPED if is_grouped else MAX_FULL_HESSIAN):
        each = len(signal) * (len(signal) + 1) + 2
        num_full = max(min(affordable(objective.target, 1.0, each, 32 * each), spare) // each, 0)
        for mode, i in zip(modes[:num_full], order, strict=False):
            mode["root"] = full_root(objective, maxima.z[i], maxima.hessian[i])
    unseen = 0.0 if _is_swept(lines) else maxima.unseen()
    unseen += 0.0 if lines else float(np.delete(maxima.shares * (maxima.hits > 1), order).sum())
    flat = np.diagonal(maxima.hessian[order[0]])[signal] < 1 + 1e-6
    heights = maxima.log_density[squared_distance(maxima.z - maxima.z[0], maxima.roots[0]) > 25]
    margin = float(maxima.log_density[0] - heights.max(initial=-1e300))
    return {"margin": margin, "modes": modes, "unseen": unseen, "flat_axes": signal[flat].tolist()}
