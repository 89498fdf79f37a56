"""Adaptive refinement: train the network's knots and grow it by turns, until a finer one would change nothing."""

from dataclasses import replace
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import architecture, checks, tuning
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.knots import equidistributed
from retrodict.models.bpinn.last_layer.modes import find_other_modes
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.readings import ties_distant_points
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, linearise
from retrodict.models.bpinn.last_layer.trainer import CLOSELY, ROUGHLY, Trained, Trainer, unsolvable
from retrodict.models.bpinn.shared.scales import FirstGuess

WIDENING = 10.0
LOOSE_SD, FIRST_SD, TIGHTEST_SD = 5e-3, 1e-4, 3e-7
"""Residual scales. Past the tightest, the prior's Hessian is lost in the rounding of the physics'."""
LOST_ERROR, COARSE_ERROR = 0.05, 2e-3
"""Errors per cell. Above the first, the equations alone give a state that says little about the parameters."""
CHEAP_ENTRIES = 1_000_000  # The last network below this size is the one that looks for other modes.
FEWEST_CELLS = 12  # Along each axis, when a network is shrunk.
MAX_LEVELS, LOOSE_LEVELS = 16, 2  # Of refinement in all, and at the start while a lost state is not yet pinned.
HEAVIER = 2.0  # In log mass: for a mode that is so much heavier, the network is refined anew.
LOOSE_UNKNOWNS, LOOSE_ENTRIES = 12, 3_000_000
"""Loose physics guards against false minima, but past these it costs too much where it can be done without."""


def train_automatic(trainer: Trainer) -> Trained:
    trained = refine(trainer, _first_point(trainer))
    best = max([trained.point, *trained.other_modes], key=lambda point: point.log_mass)
    return refine(trainer, best) if best.log_mass > trained.point.log_mass + HEAVIER else trained


def refine(trainer: Trainer, point: LinearisationPoint) -> Trained:
    cheap, has_shrunk = None, False
    for level in range(MAX_LEVELS):
        point = _settled(trainer, point, is_patient=level < LOOSE_LEVELS)
        cheap = point if cheap is None or point.output.num_entries < CHEAP_ENTRIES else cheap
        if (finer := _finer(point)) is None:
            break
        if point.output.inverse_temperature == 1 and checks.is_enough(point, finer, trainer.is_fixed):
            if trainer.is_fixed or not len(point.z):
                return Trained(finer, point)  # With nothing to sample, the better of the two costs no more.
            return Trained(point, finer, find_other_modes(cheap, point))
        if tighter := _tighter(point, trainer.is_fixed):
            point, has_shrunk = tighter if has_shrunk else _shrunk(tighter), True
        else:
            point = finer
    if point.output.inverse_temperature < 1:
        point = point.changed(inverse_temperature=1.0) or point
    point = trainer.maximised(point)
    # With no room for a finer network, a coarser one is compared, which overstates the error.
    coarser = _moved(point, architecture.grown(point.network, -1), residual_sd=3 * point.output.residual_sd)
    return Trained(point, coarser, find_other_modes(cheap or point, point))


def _first_point(trainer: Trainer) -> LinearisationPoint:
    task, may_be_pinned = trainer.task, trainer.task.formulation.may_settle_state
    layer, is_tied = architecture.first_layer(task), ties_distant_points(task)
    for z in trainer.starts():
        output = trainer.first_output(layer, z, is_banded=may_be_pinned or not is_tied)
        start = output.collocation.weights
        is_costly = is_tied or len(z) > LOOSE_UNKNOWNS or output.num_entries > LOOSE_ENTRIES
        is_direct = may_be_pinned and (is_costly or not task.likelihood.observations)
        is_settled = is_direct and tuning.settles_state(output, z, start)
        if is_settled and (point := linearise(tuning.pinned(output), z, start)):
            return point
        if point := linearise(trainer.first_output(layer, z, is_banded=False) if is_tied else output, z, start):
            return trainer.tightened(point, LOOSE_SD)
        if may_be_pinned and task.likelihood.observations and (point := _from_equations_alone(trainer, z)):
            return point
    raise unsolvable()


def _from_equations_alone(trainer: Trainer, z: Floats) -> LinearisationPoint | None:
    """For readings that mean nothing until the state is about right, such as logs of small values."""
    try:
        alone = train_automatic(Trainer(trainer.task.without_readings(), z, is_fixed=True)).point
    except ProblemError:
        return None
    output = replace(alone.output, collocation=replace(alone.output.collocation, task=trainer.task))
    return linearise(output, z, alone.weights) if output.is_pinned else None


def _settled(trainer: Trainer, point: LinearisationPoint, is_patient: bool) -> LinearisationPoint:
    """With the knots, scales, prior and parameters that suit a network of this size."""
    for _ in range(2):
        defect, before = tuning.defect_of(point), point.network.layer
        error = defect.error
        point = _retrained(trainer, point, defect, may_pin=error < LOST_ERROR or not is_patient) or point
        if not point.output.is_pinned:
            point = point if trainer.is_fixed else tuning.with_best_prior(point)
        elif tuning.defect_of(point).error > 2 * LOST_ERROR:
            continue
        point = trainer.maximised(point, ROUGHLY if error > 5 * COARSE_ERROR else CLOSELY)
        if error < COARSE_ERROR or point.network.layer is before:
            break
    return point


def _retrained(
    trainer: Trainer, point: LinearisationPoint, defect: tuning.Defect, may_pin: bool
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
    if may_pin and trainer.task.formulation.may_settle_state and tuning.settles_state(output, point.z, point.weights):
        pinned = _moved(point, replace(network, is_banded=True), rule="pinned")
        if pinned:
            return pinned
    sd = max(defect.residual_sd, min(output.residual_sd, FIRST_SD), 3 * TIGHTEST_SD)
    power, cells = tuning.inverse_temperature_for(point, defect.error), np.array(network.splines.num_cells)
    # A hidden state may be flat, or held flat by its prior, so its own spread is no measure of what it could be.
    is_hidden = trainer.task.is_hidden
    balanced = FirstGuess(trainer.task, point.z).scales(network.scales * ~is_hidden) if is_hidden.any() else 0
    network, widening = (
        replace(network, scales=np.maximum(network.scales, balanced)),
        max(output.hidden_widening, WIDENING),
    )
    return _moved(
        point, network, residual_sd=sd, inverse_temperature=power, tuned_cells=cells, hidden_widening=widening
    )


def _finer(point: LinearisationPoint) -> LinearisationPoint | None:
    """More cells and tighter physics, so that a comparison shows the effect of either."""
    output = point.output
    network = architecture.grown(output.network, 1)
    if not architecture.is_within_limits(output.task, network, output.collocation.num_points):
        return None
    if output.is_pinned:
        return _moved(point, network)
    sd = max(output.residual_sd / (3 if output.inverse_temperature == 1 else 2), TIGHTEST_SD)
    return _moved(point, network, residual_sd=sd) or _moved(point, network)


def _tighter(point: LinearisationPoint, is_fixed: bool) -> LinearisationPoint | None:
    """The same network with tighter physics, if it can afford that and the slack is what moves the posterior."""
    output = point.output
    sd = max(output.residual_sd / 10, 3 * TIGHTEST_SD)
    if output.is_pinned or sd > output.residual_sd / 2 or tuning.defect_of(point).residual_sd > sd / 3:
        return None
    tighter = point.changed(residual_sd=sd)
    if not tighter or tighter.log_density < point.log_density - 1 or checks.is_enough(point, tighter, is_fixed):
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
