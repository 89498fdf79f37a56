"""The automatic network: train its knots and grow it by turns, until a finer one would change nothing."""

from dataclasses import replace
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import architecture, checks, tuning
from retrodict.models.bpinn.last_layer.collocation import Collocation, state_design
from retrodict.models.bpinn.last_layer.knots import trained
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.readings import Readings, ties_distant_points
from retrodict.models.bpinn.last_layer.rivals import find_rivals
from retrodict.models.bpinn.last_layer.search import Anchor, anchored
from retrodict.models.bpinn.last_layer.trainer import CLOSELY, ROUGHLY, Fit, Trainer, unsolvable

LOOSE_SD, FIRST_SD, TIGHTEST_SD = 5e-3, 1e-4, 3e-7
"""Residual scales. Past the tightest, the prior's curvature is lost in the rounding of the physics'."""
PINNED_SD, PINNED_SD_WITH_SHAPES = 1e-10, 1e-6
"""Units that an outline leaves with next to no points need the prior to count for something."""
LOST_ERROR, COARSE_ERROR = 0.05, 2e-3
"""Errors per cell. Above the first, the equations alone give a state that says little about the parameters."""
SCOUT_ENTRIES = 1_000_000
FEWEST_CELLS = 12
MAX_LEVELS, LOOSE_LEVELS = 16, 2
LOOSE_UNKNOWNS, LOOSE_ENTRIES = 12, 3_000_000
"""Loose physics guards against false minima, but past these it costs too much where it can be done without."""


def fit_automatic(trainer: Trainer) -> Fit:
    fit = refine(trainer, _first_anchor(trainer))
    best = max([fit.anchor, *fit.rivals], key=lambda anchor: anchor.log_mass)
    return refine(trainer, best) if best.log_mass > fit.anchor.log_mass + 2 else fit


def refine(trainer: Trainer, anchor: Anchor) -> Fit:
    scout, has_shrunk = None, False
    for level in range(MAX_LEVELS):
        anchor = _settled(trainer, anchor, is_patient=level < LOOSE_LEVELS)
        scout = anchor if scout is None or anchor.output.num_entries < SCOUT_ENTRIES else scout
        if (finer := _finer(anchor)) is None:
            break
        if anchor.output.trust == 1 and checks.is_enough(anchor, finer, trainer.is_fixed):
            if trainer.is_fixed or not len(anchor.z):
                return Fit(finer, anchor)  # With nothing to sample, the better of the two costs no more.
            return Fit(anchor, finer, find_rivals(scout, anchor))
        if tighter := _tighter(anchor, trainer.is_fixed):
            anchor, has_shrunk = tighter if has_shrunk else _shrunk(tighter), True
        else:
            anchor = finer
    if anchor.output.trust < 1:
        anchor = anchored(replace(anchor.output, trust=1.0), anchor.z, anchor.weights) or anchor
    anchor = trainer.climbed(anchor)
    return Fit(anchor, _coarser(anchor), find_rivals(scout or anchor, anchor))


def _first_anchor(trainer: Trainer) -> Anchor:
    task, may_be_pinned = trainer.task, trainer.task.formulation.may_settle_state
    layer, is_tied = architecture.first_layer(task), ties_distant_points(task)
    for z in trainer.starts():
        output = trainer.first_output(layer, z, is_banded=may_be_pinned or not is_tied)
        start = output.collocation.weights
        is_costly = is_tied or len(z) > LOOSE_UNKNOWNS or output.num_entries > LOOSE_ENTRIES
        is_direct = may_be_pinned and (is_costly or not task.likelihood.observations)
        if is_direct and tuning.is_pinned(output, z, start) and (anchor := anchored(_pinned(output), z, start)):
            return anchor
        if anchor := anchored(trainer.first_output(layer, z, is_banded=False) if is_tied else output, z, start):
            return trainer.tightened(anchor, LOOSE_SD)
        if may_be_pinned and task.likelihood.observations and (anchor := _from_equations_alone(trainer, z)):
            return anchor
    raise unsolvable()


def _from_equations_alone(trainer: Trainer, z: Floats) -> Anchor | None:
    """For readings that mean nothing until the state is about right, such as logs of small values."""
    try:
        alone = fit_automatic(Trainer(trainer.task.without_readings(), z, is_fixed=True)).anchor
    except ProblemError:
        return None
    collocation = replace(alone.output.collocation, task=trainer.task)
    output = replace(alone.output, collocation=collocation, readings=Readings(trainer.task, collocation.network))
    return anchored(output, z, alone.weights) if output.rule == "pinned" else None


def _settled(trainer: Trainer, anchor: Anchor, is_patient: bool) -> Anchor:
    """With the knots, scales, prior and parameters that suit a network of this size."""
    for _ in range(2):
        shortfall, before = tuning.shortfall(anchor), anchor.output.network.layer
        error = shortfall.error
        anchor = _retrained(trainer, anchor, shortfall, may_pin=error < LOST_ERROR or not is_patient) or anchor
        if anchor.output.rule != "pinned":
            anchor = anchor if trainer.is_fixed else tuning.with_best_prior(anchor, 1.5)
        elif tuning.shortfall(anchor).error > 2 * LOST_ERROR:
            continue
        anchor = trainer.climbed(anchor, ROUGHLY if error > 5 * COARSE_ERROR else CLOSELY)
        if error < COARSE_ERROR or anchor.output.network.layer is before:
            break
    return anchor


def _retrained(trainer: Trainer, anchor: Anchor, shortfall: tuning.Shortfall, may_pin: bool) -> Anchor | None:
    output, old = anchor.output, anchor.output.network
    states = state_design(old, output.collocation.sample).values(anchor.weights[None])[0]
    least = np.max([trainer.guess.least_scales, 1e-2 * old.scales, 1e-6 * np.abs(old.offsets)], axis=0)
    network = replace(old, offsets=states.mean(axis=1), scales=np.maximum(states.std(axis=1), least))
    if output.collocation.num_points is None:
        moved = replace(network, layer=trained(output.collocation, anchor.z, shortfall.weights))
        network = moved if architecture.is_within_limits(trainer.task, moved, None) else network
    if output.rule == "pinned":
        is_same = network.layer is old.layer and np.allclose(np.log(network.scales / old.scales), 0, atol=1)
        return anchor if is_same else _moved(anchor, network)
    if may_pin and trainer.task.formulation.may_settle_state and tuning.is_pinned(output, anchor.z, anchor.weights):
        pinned = _moved(anchor, replace(network, is_banded=True), rule="pinned")
        if pinned:
            return pinned
    sd = max(shortfall.residual_sd, min(output.residual_sd, FIRST_SD), 3 * TIGHTEST_SD)
    trust, cells = tuning.trust_for(anchor, shortfall.error), np.array(architecture.splines_of(network).num_cells)
    return _moved(anchor, network, residual_sd=sd, trust=trust, tuned_cells=cells)


def _finer(anchor: Anchor) -> Anchor | None:
    """More cells and tighter physics, so that a comparison shows the effect of either."""
    output = anchor.output
    network = replace(output.network, layer=architecture.grown(output.network, 1))
    if not architecture.is_within_limits(output.task, network, output.collocation.num_points):
        return None
    if output.rule == "pinned":
        return _moved(anchor, network)
    sd = max(output.residual_sd / (3 if output.trust == 1 else 2), TIGHTEST_SD)
    return _moved(anchor, network, residual_sd=sd) or _moved(anchor, network)


def _tighter(anchor: Anchor, is_fixed: bool) -> Anchor | None:
    """The same network with tighter physics, if it can afford that and the slack is what moves the posterior."""
    output = anchor.output
    sd = max(output.residual_sd / 10, 3 * TIGHTEST_SD)
    if output.rule == "pinned" or sd > output.residual_sd / 2 or tuning.shortfall(anchor).residual_sd > sd / 3:
        return None
    tighter = anchored(replace(output, residual_sd=sd), anchor.z, anchor.weights)
    if not tighter or tighter.log_posterior < anchor.log_posterior - 1 or checks.is_enough(anchor, tighter, is_fixed):
        return None
    return None if checks.unmet_lines(tighter, checks.residuals_at_mode(tighter)) else tighter


def _shrunk(anchor: Anchor) -> Anchor:
    """The fewest cells that can afford this residual scale. Each cell adds slack, which adds up along the domain."""
    while min(architecture.splines_of(anchor.output.network).num_cells) > FEWEST_CELLS:
        smaller = _moved(anchor, replace(anchor.output.network, layer=architecture.grown(anchor.output.network, -1)))
        if not smaller or tuning.shortfall(smaller).residual_sd > anchor.output.residual_sd / 10:
            break
        anchor = smaller
    return anchor


def _coarser(anchor: Anchor) -> Anchor | None:
    """Where there is no room for a finer one. The comparison then overstates the error."""
    network = replace(anchor.output.network, layer=architecture.grown(anchor.output.network, -1))
    return _moved(anchor, network, residual_sd=3 * anchor.output.residual_sd)


def _moved(anchor: Anchor, network: Network, **changes: Any) -> Anchor | None:
    output, task = anchor.output, anchor.output.task
    weights = architecture.carried_over(output.network, anchor.weights, network)
    collocation = Collocation(task, network, anchor.z, weights, output.collocation.num_points)
    output = replace(output, collocation=collocation, readings=Readings(task, network), **changes)
    return anchored(_pinned(output) if output.rule == "pinned" else output, anchor.z, weights)


def _pinned(output: OutputLayer) -> OutputLayer:
    return tuning.held_to(output, PINNED_SD_WITH_SHAPES if output.task.formulation.geometry.region else PINNED_SD)
