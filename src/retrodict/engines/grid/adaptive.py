"""The adaptive grid: split cells until none could hide a part of the posterior that matters, then draw from them."""

from collections.abc import Mapping

import numpy as np

from retrodict.engines.grid.axes import Axes, divide
from retrodict.engines.grid.cells import MAX_CELLS, NOTHING_FITS, Boxes, Cells, divisible, fresh, record, split
from retrodict.engines.grid.evaluation import CellEvaluator
from retrodict.engines.grid.runs import KeptRuns
from retrodict.engines.grid.sampling import CellSampler
from retrodict.errors import ProblemError
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import joined, take
from retrodict.numerics.weights import (
    PARETO_K_LIMIT,
    log_mean,
    log_mean_error,
    normalised,
    pareto_k,
    resample,
    resampled_size,
)
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

DIVISIONS = {1: 243, 2: 9, 3: 7, 4: 5}  # By the number of axes. More see narrower features, and take more runs.
DIVISIONS_IF_SLOW = {1: 9, 2: 3, 3: 3, 4: 2}
MAX_SHARE, MAX_SHARE_IF_SLOW = 0.1, 0.5
"""A cell with this share of the posterior is split however simple the model is in it."""
AT_THE_RIM = 1e-4
"""With this share of the posterior at an end of the grid, the grid is extended."""
MAX_WASTE, WASTE_LEFT = 0.5, 0.3
"""Bounds of cells that are not linear, as a share of the posterior: what starts more splits, and what they leave."""
TOO_COARSE = 20  # Cells that cannot be split, and could hold so many times the known mass, leave it unresolved.
_STOPPED = {
    "cells": f"The grid reached its limit of {MAX_CELLS:,} cells before it resolved the posterior.",
    "runs": "max_runs ran out before the grid resolved the posterior.",
    "width": "Cells that may not be split further are too coarse for the posterior.",
}


def fit_adaptive(axes: Axes, context: Context, divisions: Mapping[str, int], min_width: Mapping[str, float]) -> Draws:
    evaluator = CellEvaluator(KeptRuns(axes, context))
    cells, stopped_by = CellRefinement(evaluator, context, _first_divisions(evaluator, divisions), min_width).run()
    if not np.isfinite(cells.log_high).any():
        raise ProblemError(NOTHING_FITS)
    sampler = CellSampler(evaluator, cells, context, settled=not stopped_by)
    draws, interpolation_error = sampler.run()
    if not np.isfinite(draws.log_weight).any():
        raise ProblemError(NOTHING_FITS)

    weights = normalised(draws.log_weight)
    chosen = resample(weights, int(2.5 * context.ess), context.rng("resample"))
    ess = resampled_size(draws.z, chosen)
    stopped_by = stopped_by or ("runs" if interpolation_error is None else "")
    fault, tail = _STOPPED.get(stopped_by), pareto_k(draws.log_weight)
    if not fault and (ess < context.ess or tail > PARETO_K_LIMIT):
        fault = f"The cells describe the posterior poorly (effective size {ess:.0f}, Pareto k {tail:.2f})."

    probability = np.bincount(draws.cell, weights, len(cells.centre)).astype(float)
    held, target = probability > 0, axes.target
    return Draws(
        z=draws.z[None, chosen],
        ess=ess,
        faults=[f"{fault} {_remedy(stopped_by, bool(min_width))}"] if fault else [],
        alternatives=_alternatives(target, stopped_by),
        log_evidence=log_mean(draws.log_weight),
        log_evidence_error=log_mean_error(draws.log_weight),
        target=target.emulated(sampler.predict) if target.predictor.is_slow or context.max_runs else None,
        details={"cells": len(held), "interpolation_error": interpolation_error, "pareto_k": tail},
        record=record(axes.names, *axes.bounds(cells.centre[held], cells.half[held]), probability[held]),
    )


def _remedy(stopped_by: str, has_min_width: bool) -> str:
    if stopped_by == "runs":
        return "Raise it."
    if has_min_width and stopped_by != "cells":
        return "Lower or remove min_width."
    return "The model jumps there: smooth it." if stopped_by == "width" else "Narrow the priors."


def _alternatives(target: Target, stopped_by: str) -> list[str]:
    if stopped_by == "runs" or (target.predictor.is_slow and stopped_by != "width"):
        return ["emulator"]
    return [] if target.predictor.is_slow else ["smc"]


def _first_divisions(evaluator: CellEvaluator, given: Mapping[str, int]) -> np.ndarray:
    """The user's where given, and otherwise no more than leave most of `max_runs` for refinement."""
    axes, budget = evaluator.axes, evaluator.runs.context.max_runs or np.inf
    affordable = budget / len(evaluator.stencil.offsets)
    usual = (DIVISIONS_IF_SLOW if axes.target.predictor.is_slow else DIVISIONS)[len(axes)]
    usual = max(1, int(min(usual, (affordable / 3) ** (1 / len(axes)))))
    divisions = np.array([given.get(name, usual) for name in axes.names])
    if (count := divisions.prod(dtype=float)) > MAX_CELLS:
        raise ProblemError(f"[engine] divisions makes {count:,.0f} cells, but the limit is {MAX_CELLS:,}. Use fewer.")
    if count > affordable:
        raise ProblemError(
            f"[engine] max_runs is {budget:,}, but the first cells may take {count * budget / affordable:,.0f} runs. "
            'Raise it, use fewer divisions, or set name = "emulator".'
        )
    return divisions


class CellRefinement:
    """The state holds the cells, the runs, the box that the cells fill, and in the end why refinement stopped."""

    def __init__(
        self, evaluator: CellEvaluator, context: Context, divisions: np.ndarray, min_width: Mapping[str, float]
    ) -> None:
        self.evaluator, self.context, self.divisions = evaluator, context, divisions
        self.axes, self.runs, self.stencil = evaluator.axes, evaluator.runs, evaluator.stencil
        self.min_width = np.array([min_width.get(name, 0.0) for name in self.axes.names])
        self.worth_a_split = self.stencil.size / (2 * context.ess)
        """The share of the posterior at which drawing from a cell by real runs costs more than splitting it."""

    def run(self) -> tuple[Cells, str | None]:
        """The cells, and what stopped them short: "cells", "runs", "width" or None."""
        state = self.context.iterate("cells", lambda _: self._start(), lambda state, _: self._step(state))
        self.runs.restore(state["runs"])
        return Cells(**state["cells"]), state["stopped_by"]

    def _start(self) -> State:
        low, high = self.axes.first_box()
        cells = self.evaluator.evaluate(fresh(*divide(low, high, self.divisions), self.axes, self.stencil))
        return {"cells": cells._asdict(), "runs": self.runs.kept, "ends": np.stack([low, high])}

    def _step(self, state: State) -> State:
        self.runs.restore(state["runs"])
        cells = Cells(**state["cells"])
        self.context.progress("Splitting cells", len(cells.centre), None)
        share = _shares(cells)
        wanted = self._wanted(cells, share)
        along = self._directions(take(cells, wanted))
        stuck = ~along.any(1)
        if stuck.all():
            return self._extend(state, cells, "width" if share[wanted].sum() > TOO_COARSE else None)
        wanted, along = wanted[~stuck], along[~stuck]
        children = np.cumsum(3 ** along.sum(1))
        count = int(np.searchsorted(children, self._room(cells), side="right"))
        if not count:
            return self._stopped(state, cells, children[0])
        # Likely cells go first: what they turn out to hold may spare the others.
        wanted, along = (part[: min(count, max(24, len(share) // 2))] for part in (wanted, along))
        others = take(cells, np.delete(np.arange(len(share)), wanted))
        return self._added(state, others, split(take(cells, wanted), along, self.stencil))

    def _wanted(self, cells: Cells, share: Floats) -> np.ndarray:
        """The cells to split, the likeliest first."""
        heavy = share > (MAX_SHARE_IF_SLOW if self.axes.target.predictor.is_slow else MAX_SHARE)
        wanted = heavy | (~(cells.is_linear & cells.interpolable) & (share > self.worth_a_split))
        # Many small bounds add up, and every one of them would waste draws. Interpolated draws cost little.
        waste = np.where(cells.is_linear | wanted, 0.0, share * np.where(cells.interpolable, 0.03, 1.0))
        order = np.argsort(waste, kind="stable")
        if (total := np.cumsum(waste[order]))[-1] > MAX_WASTE:
            wanted[order[total > WASTE_LEFT]] = True
        index = np.flatnonzero(wanted)
        return index[np.argsort(-cells.log_mass[index], kind="stable")]

    def _directions(self, cells: Cells) -> np.ndarray:
        """(cell, axis): the axis that most needs a split, and the next if it is a close second."""
        free = divisible(cells)
        if self.min_width.any():
            low, high = self.axes.bounds(cells.centre, cells.half)
            free &= high - low >= 3 * self.min_width * (1 - 1e-9)
        priority = cells.priority * free
        second = np.sort(priority, axis=1)[:, -2:][:, :1]
        most = cells.priority.max(1, keepdims=True)
        close = (priority >= second) & (priority > 0.8 * most) & ~(cells.is_linear & cells.interpolable)[:, None]
        return close | ((np.arange(len(self.axes)) == priority.argmax(1)[:, None]) & (priority > 0.05 * most))

    def _extend(self, state: State, cells: Cells, stopped_by: str | None) -> State:
        """Double the grid towards an end that the posterior reaches, or else finish."""
        ends, sides = state["ends"], np.array([-1.0, 1.0])[:, None, None]
        at_end = np.abs(cells.centre + sides * cells.half - ends[:, None]) < cells.half
        falls = np.exp(-0.5 * ((sides - cells.peak[:, : len(self.axes)]) / cells.spread) ** 2)
        pressure = (_shares(cells)[:, None] * at_end * falls).sum(1) * (ends != self.axes.limits)
        if pressure.max() < AT_THE_RIM or stopped_by:
            return state | {"done": True, "stopped_by": stopped_by}
        if self.divisions.prod() > self._room(cells):
            return self._stopped(state, cells, self.divisions.prod())
        side, axis = np.unravel_index(pressure.argmax(), pressure.shape)
        slab, ends = ends.copy(), ends.copy()
        slab[:, axis] += sides[side].item() * (ends[1, axis] - ends[0, axis])
        slab = np.clip(slab, *self.axes.limits)
        ends[side, axis] = slab[side, axis]
        boxes = fresh(*divide(slab[0], slab[1], self.divisions), self.axes, self.stencil)
        return self._added(state, cells, boxes) | {"ends": ends}

    def _room(self, cells: Cells) -> float:
        """How many more cells the limits allow, even if each needs all of its runs."""
        return min(MAX_CELLS - len(cells.centre), self.context.runs_left / len(self.stencil.offsets))

    def _stopped(self, state: State, cells: Cells, more: int) -> State:
        return state | {"done": True, "stopped_by": "cells" if len(cells.centre) + more > MAX_CELLS else "runs"}

    def _added(self, state: State, cells: Cells, boxes: Boxes) -> State:
        return state | {"cells": joined([cells, self.evaluator.evaluate(boxes)])._asdict(), "runs": self.runs.kept}


def _shares(cells: Cells) -> Floats:
    """The most that each cell could hold, as a share of what all are sure to hold."""
    sure = max(np.logaddexp.reduce(cells.log_low), -1e300)
    return np.exp(np.minimum(cells.log_high - sure, 100))
