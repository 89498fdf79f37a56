"""The adaptive grid from start to finish, and its verdict."""

from collections.abc import Mapping

import numpy as np

from retrodict.engines.grid.axes import Axes
from retrodict.engines.grid.cells import MAX_CELLS, NOTHING_FITS, record
from retrodict.engines.grid.evaluation import CellEvaluator
from retrodict.engines.grid.refine import CellRefinement
from retrodict.engines.grid.runs import KeptRuns
from retrodict.engines.grid.sampling import CellSampler
from retrodict.errors import ProblemError
from retrodict.inference.engine import Draws
from retrodict.numerics.weights import (
    PARETO_K_LIMIT,
    log_mean,
    log_mean_error,
    normalised,
    pareto_k,
    resample,
    resampled_size,
)
from retrodict.problem.finding import Finding
from retrodict.runtime.context import Context

DIVISIONS = {1: 243, 2: 9, 3: 7, 4: 5}
DIVISIONS_IF_SLOW = {1: 9, 2: 3, 3: 3, 4: 2}
_OTHER_ENGINE = 'Narrow the priors, or set name = "smc" in [engine].'
_STOPPED = {
    "cells": f"The grid reached its limit of {MAX_CELLS:,} cells before it resolved the posterior. {_OTHER_ENGINE}",
    "runs": 'max_runs ran out before the grid resolved the posterior. Raise it, or set name = "emulator" in [engine].',
    "width": "Cells that may not be split further are too coarse for the posterior. Lower or remove min_width; if "
    'there is none, the model is not smooth there: set name = "smc" in [engine].',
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
    fault = _STOPPED.get(stopped_by or ("runs" if interpolation_error is None else ""))
    tail = pareto_k(draws.log_weight)
    if not fault and (ess < context.ess or tail > PARETO_K_LIMIT):
        fault = f"The cells describe the posterior poorly (effective size {ess:.0f}, Pareto k {tail:.2f}). "
        fault += "Lower or remove min_width." if min_width else _OTHER_ENGINE

    probability = np.bincount(draws.cell, weights, len(cells.centre)).astype(float)
    held, target = probability > 0, axes.target
    return Draws(
        z=draws.z[None, chosen],
        ess=ess,
        converged=not fault,
        log_evidence=log_mean(draws.log_weight),
        log_evidence_error=log_mean_error(draws.log_weight),
        target=target.emulated(sampler.predict) if target.predictor.is_slow or context.max_runs else None,
        findings=[Finding("not_converged", fault)] if fault else [],
        details={"cells": len(held), "interpolation_error": interpolation_error, "pareto_k": tail},
        record=record(axes.names, *axes.bounds(cells.centre[held], cells.half[held]), probability[held]),
    )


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
