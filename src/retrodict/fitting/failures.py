"""Whether failed runs border the posterior, for every kind of model."""

from collections.abc import Mapping

import numpy as np

from retrodict.errors import Finding
from retrodict.fitting.exploration import Exploration
from retrodict.inference.engine import Draws
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

NUM_PROBES, NUM_SLOW_PROBES = 200, 24
REACH, REACH_IF_UNSOLVED = 0.3, 0.5
"""A probe is a draw, moved away from another by this share of their distance, which widens the sd by 1.3 or 1.6."""
COMMON = 0.02
"""Failures far from the posterior are worth a word if they are this share of the runs."""


def failure_findings(
    found: Exploration, target: Target, tally: Mapping[str, int], context: Context
) -> tuple[list[Finding], State]:
    """With figures for the summary. `target` is that of the draws, which is probed if it shows failures."""
    failures, stated = found.prepared.failures, found.prepared.target
    num_failed, num_runs = failures.counts or (tally.get("failed_runs", 0), tally.get("runs", 0))
    if not num_failed or not target.dimension:
        return [], {}
    example, target = failures.example(), target if target.predictor.shows_failures else stated
    counted = f"{num_failed:,} of {num_runs:,} model runs failed and were given no probability."
    if failures.gives_up and found.draws.converged:
        probes = _probes(stated, found.draws, REACH_IF_UNSOLVED)
        if failures.gives_up(probes).sum() > COMMON * len(probes):
            advice = (
                f"The solver gives up on draws that border the posterior, which may cut it short. {failures.remedy}"
            )
            return [Finding("not_converged", f"{counted} {advice}")], {}
    if target.likelihood.numerical_doubt and not stated.predictor.is_slow:
        probes = _probes(stated, found.draws, REACH_IF_UNSOLVED)
        if _fail(stated, probes).sum() > COMMON * len(probes):
            message = f"{counted} They border the posterior and may cut it short.{target.likelihood.numerical_doubt}"
            return [Finding("not_converged", message)], {}
    probes = _probes(target, found.draws, REACH)
    if len(probes) > context.runs_left and not target.predictor.is_local:
        message = f"{counted} No runs are left to see whether they border the posterior. {example}"
        return [Finding("failed_runs", message.rstrip())], {}
    borders = bool(_fail(target, probes).any())
    details = {"failed_runs": num_failed, "failures_border_posterior": borders}
    if borders:
        effect = (
            "Failed runs border the posterior, so it may be cut short there. Make the model work in that region, or "
            "rule the region out with the priors or `require` if it is impossible."
        )
    elif example or failures.counts or stated.predictor.is_slow or num_failed >= COMMON * num_runs:
        effect = "They lie far from the posterior; narrower priors would avoid them."
    else:
        return [], details
    return [Finding("failed_runs", f"{counted} {effect} {example}".rstrip())], details


def _fail(target: Target, z: Floats) -> np.ndarray:
    return target.in_batches(lambda part: np.isnan(target.predict(part)).any(1), z) if len(z) else np.zeros(0, bool)


def _probes(target: Target, draws: Draws, reach: float) -> Floats:
    z = draws.some(NUM_SLOW_PROBES if target.predictor.is_slow else NUM_PROBES)
    probes = z + reach * (z - np.roll(z, 1, axis=0))
    return probes[target.allowed(probes)]
