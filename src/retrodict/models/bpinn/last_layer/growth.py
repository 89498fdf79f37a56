"""Adaptive refinement: train the network's knots and grow it by turns, until a finer one would change nothing."""

from dataclasses import replace
from typing import Any

import numpy as np

from retrodict.models.bpinn.last_layer import architecture, checks, sensitivity, tuning
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.knots import equidistributed
from retrodict.models.bpinn.last_layer.modes import find_other_modes
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, linearise
from retrodict.models.bpinn.last_layer.trainer import CLOSELY, ROUGHLY, Trained, Trainer
from retrodict.models.bpinn.shared.scales import FirstGuess

FIRST_SD, TIGHTEST_SD = 1e-4, 3e-7
"""Residual scales. Past the tightest, the prior's Hessian is lost in the rounding of the physics'."""
LOST_ERROR, COARSE_ERROR = 0.05, 2e-3
"""Errors per cell. Above the first, the equations alone give a state that says little about the parameters."""
CHEAP_ENTRIES = 1_000_000  # The last network below this size is the one that looks for other modes.
FAR_EVIDENCE = 10.0  # In nats.
LEVEL_GAIN = 15  # The factor by which a level reduces the shift, once the state is resolved.
TUNED_SD = 3e-3  # A prior that was chosen with physics so tight is kept on a dear network.
FEWEST_CELLS = 12  # Along each axis, when a network is shrunk.
MAX_LEVELS, LOOSE_LEVELS = 16, 10  # Of refinement in all, and at the start while a lost state is not yet pinned.
PATIENT_ENTRIES = 10_000_000  # On a larger network it is pinned at once, since that makes every solve cheaper.
PINNING_MOVE = 0.1
"""Of the state's scale. If the equations alone move it further from the readings, it is too soon to rely on them."""
HIDDEN_SHIFT, WIDEST = 0.1, 1000  # The prior of hidden states is widened while that moves a parameter by so many sds.


def refine(trainer: Trainer, point: LinearisationPoint) -> Trained:
    cheap, has_shrunk, least_excess = None, False, np.inf
    for level in range(MAX_LEVELS):
        point = settled(trainer, point, is_patient=level < LOOSE_LEVELS and point.output.num_entries < PATIENT_ENTRIES)
        cheap = point if cheap is None or point.output.num_entries < CHEAP_ENTRIES else cheap
        # At the limit of size, half a level still shows most of the error.
        if (finer := _finer(point) or _finer(point, 0.5)) is None:
            break
        # Where draws are dear, a large change in the evidence is reason enough to go on.
        is_far = checks.is_dear(finer) and abs(finer.log_density - point.log_density) > FAR_EVIDENCE
        is_sound = not is_far and point.output.inverse_temperature == 1 and not checks.unmet_lines(point)
        draws = checks.LaplaceDraws.of(point, trainer.is_fixed) if is_sound else None
        if draws and _is_decided_by_prior(point, draws):
            return Trained(point, finer)
        excess = checks.posterior_shift(point, finer, *draws)[0] / checks.tolerance(point) if draws else np.inf
        if draws and excess < 1:
            if changed := _pinned(point, point.network) or _wider(point, draws):
                point = changed
            elif trainer.is_fixed or not len(point.z):
                return Trained(finer, point)  # With nothing to sample, the better of the two costs no more.
            else:
                return Trained(point, finer, find_other_modes(cheap, point))
        elif tighter := _tighter(point, draws):
            point = tighter if has_shrunk else _shrunk(tighter)
            has_shrunk = True
        elif draws and _is_tightest(point) and not excess < least_excess:
            break  # More cells only add to the rounding.
        else:
            least_excess = min(excess, least_excess)
            point = _next_level(point, finer, excess)
    return _at_limit(trainer, point, cheap)


def _next_level(point: LinearisationPoint, finer: LinearisationPoint, excess: float) -> LinearisationPoint:
    """`finer`, or only part of the way to it if it is dear and less would do."""
    levels = np.log(2 * excess) / np.log(LEVEL_GAIN)  # So many should leave half the tolerance.
    if levels < 1 and checks.is_dear(finer):
        return _finer(point, max(levels, 0.5)) or finer
    return finer


def _at_limit(trainer: Trainer, point: LinearisationPoint, cheap: LinearisationPoint | None) -> Trained:
    if point.output.inverse_temperature < 1:
        point = point.changed(inverse_temperature=1.0) or point
    point = trainer.maximised(point)
    # With no room for a finer network, a coarser one is compared, which overstates the error.
    coarser = _moved(point, architecture.grown(point.network, -1), residual_sd=3 * point.output.residual_sd)
    return Trained(point, coarser, find_other_modes(cheap or point, point))


def settled(trainer: Trainer, point: LinearisationPoint, is_patient: bool) -> LinearisationPoint:
    """With the knots, scales, prior and parameters that suit a network of this size."""
    for _ in range(2):
        defect, before = tuning.defect_of(point), point.network.layer
        tightest = max(min(point.output.residual_sd, FIRST_SD), 3 * TIGHTEST_SD)
        error, is_tuned = defect.error, checks.is_dear(point) and point.output.residual_sd < TUNED_SD
        point = _retrained(trainer, point, defect, is_patient) or point
        if not point.output.is_pinned:
            if not trainer.is_fixed:
                point = tuning.with_tight_physics(point if is_tuned else tuning.with_best_prior(point), tightest)
        elif tuning.defect_of(point).error > 2 * LOST_ERROR:
            continue
        point = trainer.maximised(point, ROUGHLY if error > 5 * COARSE_ERROR else CLOSELY)
        if error < COARSE_ERROR or point.network.layer is before:
            break
    return point


def _retrained(
    trainer: Trainer, point: LinearisationPoint, defect: tuning.Defect, is_patient: bool
) -> LinearisationPoint | None:
    output, old = point.output, point.network
    states = output.collocation.sample.values(point.weights[None])[0]
    least = np.max([trainer.guess.spreads, 1e-2 * old.scales, 1e-6 * np.abs(old.offsets)], axis=0)
    network = replace(old, offsets=states.mean(axis=1), scales=np.maximum(states.std(axis=1), least))
    if output.collocation.num_points is None:
        moved = replace(network, layer=equidistributed(output.collocation, point.z, defect.weights))
        network = moved if architecture.is_within_limits(trainer.task, moved, None) else network
    if output.is_pinned:
        is_same = network.layer is old.layer and np.allclose(np.log(network.scales / old.scales), 0, atol=1)
        return point if is_same else _moved(point, network)
    is_patient &= bool(trainer.task.likelihood.observations) and output.residual_sd > 3 * TIGHTEST_SD
    pinned = _pinned(point, network) if defect.error < LOST_ERROR or not is_patient else None
    if pinned and not (is_patient and _distance(pinned) > PINNING_MOVE):
        return pinned
    sd = max(defect.residual_sd, min(output.residual_sd, FIRST_SD), 3 * TIGHTEST_SD)
    power, cells = tuning.inverse_temperature_for(point, defect.error), np.array(network.splines.num_cells)
    # A hidden state may be flat, or held flat by its prior, so its own spread is no measure of what it could be.
    is_hidden = trainer.task.is_hidden
    balanced = FirstGuess(trainer.task, point.z).scales(network.scales * ~is_hidden) if is_hidden.any() else 0
    network = replace(network, scales=np.maximum(network.scales, balanced))
    prior = {"tuned_cells": cells, "hidden_widening": max(output.hidden_widening, sensitivity.WIDENING)}
    return _moved(point, network, residual_sd=sd, inverse_temperature=power, **prior)


def _finer(point: LinearisationPoint, levels: float = 1) -> LinearisationPoint | None:
    """More cells and tighter physics, so that a comparison shows the effect of either."""
    output = point.output
    network = architecture.grown(output.network, levels)
    if not architecture.is_within_limits(output.task, network, output.collocation.num_points):
        return None
    if output.is_pinned:
        return _moved(point, network)
    # Less where a level adds few cells, or the finer network's own misfit would be what the comparison shows.
    factor = 3 if output.inverse_temperature == 1 and len(network.splines.axes) < 3 else 2
    sd = max(output.residual_sd / factor**levels, TIGHTEST_SD)
    return _moved(point, network, residual_sd=sd) or _moved(point, network)


def _pinned(point: LinearisationPoint, network: Network) -> LinearisationPoint | None:
    """On another network, by the equations alone, if they settle the state and do not do so already."""
    if point.output.is_pinned or not point.task.formulation.may_settle_state:
        return None
    is_settled = tuning.settles_state(point.output, point.z, point.weights)
    return _moved(point, replace(network, is_banded=True), rule="pinned") if is_settled else None


def _distance(point: LinearisationPoint) -> float:
    """From the state that was carried over to its network."""
    collocation = point.output.collocation
    return float(collocation.length((point.weights - collocation.weights)[None])[0])


def _is_tightest(point: LinearisationPoint) -> bool:
    return not point.output.is_pinned and point.output.residual_sd < 4 * TIGHTEST_SD


def _is_decided_by_prior(point: LinearisationPoint, draws: checks.LaplaceDraws) -> bool:
    """By such a margin that no refinement would make the fit converge."""
    if point.output.is_pinned or point.output.residual_sd > FIRST_SD or len(draws.z) <= len(point.z):
        return False
    is_vague = sensitivity.is_vague(point)
    if not is_vague.any():
        return False
    return bool(sensitivity.prior_shifts(point, draws.z, draws.own)[is_vague].max() > 3 * sensitivity.MAX_VAGUE_SHIFT)


def _wider(point: LinearisationPoint, draws: checks.LaplaceDraws) -> LinearisationPoint | None:
    """With a wider prior on the hidden states, if theirs still moves the parameters."""
    output, (z, own, _) = point.output, draws
    if output.is_pinned or not (len(point.z) and point.task.is_hidden.any()) or output.hidden_widening >= WIDEST:
        return None
    if not (wider := point.changed(hidden_widening=sensitivity.WIDENING * output.hidden_widening)):
        return None
    shifts = sensitivity.mean_shifts(point, z, wider.log_densities(z) - output.log_posterior(z, own))
    return wider if shifts.max() > HIDDEN_SHIFT else None


def _tighter(point: LinearisationPoint, draws: checks.LaplaceDraws | None) -> LinearisationPoint | None:
    """The same network with tighter physics, if it can afford that and the slack is what moves the posterior."""
    output = point.output
    sd = max(output.residual_sd / 10, 3 * TIGHTEST_SD)
    if output.is_pinned or sd > output.residual_sd / 2 or tuning.defect_of(point).residual_sd > sd / 3:
        return None
    tighter = point.changed(residual_sd=sd)
    if not tighter or tighter.log_density < point.log_density - 1:
        return None
    if draws and checks.posterior_shift(point, tighter, *draws)[0] < checks.tolerance(point):
        return None
    return None if checks.unmet_lines(tighter) else tighter


def _shrunk(point: LinearisationPoint) -> LinearisationPoint:
    """The fewest cells that can afford this residual scale. Each cell adds slack, which adds up along the domain."""
    while min(point.network.splines.num_cells) > FEWEST_CELLS:
        smaller = _moved(point, architecture.grown(point.network, -1))
        if not smaller or tuning.defect_of(smaller).residual_sd > point.output.residual_sd / 10:
            break
        point = smaller
    return point


def _moved(point: LinearisationPoint, network: Network, **changes: Any) -> LinearisationPoint | None:
    weights = architecture.carried_over(point.network, point.weights, network)
    collocation = Collocation(point.task, network, point.z, weights, point.output.collocation.num_points)
    output = replace(point.output, collocation=collocation, **changes)
    return linearise(tuning.pinned(output) if output.is_pinned else output, point.z, weights)
