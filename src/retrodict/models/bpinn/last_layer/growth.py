"""Adaptive refinement: train the network's knots and grow it by turns, until a finer one would change nothing."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import architecture, checks, sensitivity, tuning
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.knots import equidistributed
from retrodict.models.bpinn.last_layer.modes import find_other_modes
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.readings import ties_distant_points
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, linearise
from retrodict.models.bpinn.last_layer.survey import Survey
from retrodict.models.bpinn.last_layer.trainer import CLOSELY, ROUGHLY, Trained, Trainer, unsolvable
from retrodict.models.bpinn.shared.scales import FirstGuess
from retrodict.numerics.modes import NEGLIGIBLE, Mode

LOOSE_SD, FIRST_SD, TIGHTEST_SD = 5e-3, 1e-4, 3e-7
"""Residual scales. Past the tightest, the prior's Hessian is lost in the rounding of the physics'."""
LOST_ERROR, COARSE_ERROR = 0.05, 2e-3
"""Errors per cell. Above the first, the equations alone give a state that says little about the parameters."""
CHEAP_ENTRIES = 1_000_000  # The last network below this size is the one that looks for other modes.
FEWEST_CELLS = 12  # Along each axis, when a network is shrunk.
MAX_LEVELS, LOOSE_LEVELS = 16, 10  # Of refinement in all, and at the start while a lost state is not yet pinned.
PATIENT_ENTRIES = 10_000_000  # On a larger network it is pinned at once, since that makes every solve cheaper.
PINNING_MOVE = 0.1
"""Of the state's scale. If the equations alone move it further from the readings, it is too soon to rely on them."""
HIDDEN_SHIFT, WIDEST = 0.1, 1000  # The prior of hidden states is widened while that moves a parameter by so many sds.
HEAVIER = 2.0  # In log mass: for a mode that is so much heavier, the network is refined anew.
LOOSE_UNKNOWNS, LOOSE_ENTRIES = 12, 3_000_000
"""Loose physics guards against false minima, but past these it costs too much where it can be done without."""


def train_automatic(trainer: Trainer) -> Trained:
    first = _first_point(trainer)
    # Along one coordinate a survey costs little. Along more, it waits for a sign that something was missed.
    if len(first.network.splines.axes) == 1 and (survey := Survey(trainer, first)).has_waves:
        return _from_survey(survey) or _refined_at_best(trainer, first)
    trained = _refined_at_best(trainer, first)
    if (
        not (survey := Survey(trainer, trained.point)).has_waves
        or not checks.goodness_of_fit(trained.point).is_doubtful
    ):
        return trained
    return _from_survey(survey, trained.point) or replace(trained, has_waves=True)


def _from_survey(survey: Survey, known: LinearisationPoint | None = None) -> Trained | None:
    """None if it finds nothing better than the `known` mode."""
    if not (modes := survey.modes()):
        return None
    best, *others = modes
    if known and checks.log_likelihood_gain(known, best) < NEGLIGIBLE:
        return None
    trained = _refined_at_best(survey.trainer, best)
    # The final network may be too coarse for the others, so their weights are those of the survey.
    rise, found = trained.point.log_mass - best.log_mass, [trained.point, *trained.other_modes]
    rivals = [Mode(z=mode.z, log_density=mode.log_density + rise, root=mode.root) for mode in others]
    rivals = [rival for rival in rivals if not any(rival.is_near(mode.z) for mode in found)]
    return replace(trained, other_modes=[*trained.other_modes, *rivals], has_waves=True)


def _refined_at_best(trainer: Trainer, point: LinearisationPoint) -> Trained:
    trained = refine(trainer, point)
    best = max([trained.point, *trained.other_modes], key=lambda mode: mode.log_mass)
    is_heavier = isinstance(best, LinearisationPoint) and best.log_mass > trained.point.log_mass + HEAVIER
    return refine(trainer, cast(LinearisationPoint, best)) if is_heavier else trained


def refine(trainer: Trainer, point: LinearisationPoint) -> Trained:
    cheap, has_shrunk = None, False
    for level in range(MAX_LEVELS):
        point = _settled(trainer, point, is_patient=level < LOOSE_LEVELS and point.output.num_entries < PATIENT_ENTRIES)
        cheap = point if cheap is None or point.output.num_entries < CHEAP_ENTRIES else cheap
        if (finer := _finer(point)) is None:
            break
        is_sound = point.output.inverse_temperature == 1 and not checks.unmet_lines(point)
        draws = checks.LaplaceDraws.of(point, trainer.is_fixed) if is_sound else None
        if draws and _is_decided_by_prior(point, draws):
            return Trained(point, finer)
        if draws and checks.posterior_shift(point, finer, *draws)[0] < checks.TOLERANCE:
            if trainer.is_fixed or not len(point.z):
                return Trained(finer, point)  # With nothing to sample, the better of the two costs no more.
            if not (wider := _wider(point, draws)):
                return Trained(point, finer, find_other_modes(cheap, point))
            point = wider
        elif tighter := _tighter(trainer, point, draws):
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
        tightest = max(min(point.output.residual_sd, FIRST_SD), 3 * TIGHTEST_SD)
        error = defect.error
        point = _retrained(trainer, point, defect, is_patient) or point
        if not point.output.is_pinned:
            point = point if trainer.is_fixed else tuning.with_tight_physics(tuning.with_best_prior(point), tightest)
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
    may_pin = trainer.task.formulation.may_settle_state and (defect.error < LOST_ERROR or not is_patient)
    if may_pin and tuning.settles_state(output, point.z, point.weights):
        pinned = _moved(point, replace(network, is_banded=True), rule="pinned")
        if pinned and not (is_patient and _distance(pinned) > PINNING_MOVE):
            return pinned
    sd = max(defect.residual_sd, min(output.residual_sd, FIRST_SD), 3 * TIGHTEST_SD)
    power, cells = tuning.inverse_temperature_for(point, defect.error), np.array(network.splines.num_cells)
    # A hidden state may be flat, or held flat by its prior, so its own spread is no measure of what it could be.
    is_hidden = trainer.task.is_hidden
    balanced = FirstGuess(trainer.task, point.z).scales(network.scales * ~is_hidden) if is_hidden.any() else 0
    network, widening = (
        replace(network, scales=np.maximum(network.scales, balanced)),
        max(output.hidden_widening, sensitivity.WIDENING),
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


def _distance(point: LinearisationPoint) -> float:
    """From the state that was carried over to its network."""
    collocation = point.output.collocation
    return float(collocation.length((point.weights - collocation.weights)[None])[0])


def _is_decided_by_prior(point: LinearisationPoint, draws: checks.LaplaceDraws) -> bool:
    """By such a margin that no refinement would make the fit converge."""
    if point.output.is_pinned or point.output.residual_sd > FIRST_SD or len(draws.z) <= len(point.z):
        return False
    if not (is_vague := sensitivity.is_vague(point)).any():
        return False
    return bool(sensitivity.prior_shifts(point, draws.z, draws.own)[is_vague].max() > 3 * sensitivity.MAX_VAGUE_SHIFT)


def _wider(point: LinearisationPoint, draws: checks.LaplaceDraws) -> LinearisationPoint | None:
    """With a wider prior on the hidden states, if theirs still moves the parameters."""
    output, (z, own, _) = point.output, draws
    if output.is_pinned or not point.task.is_hidden.any() or output.hidden_widening >= WIDEST:
        return None
    if not (wider := point.changed(hidden_widening=sensitivity.WIDENING * output.hidden_widening)):
        return None
    shifts = sensitivity.mean_shifts(point, z, wider.log_densities(z) - output.log_posterior(z, own))
    return wider if shifts.max() > HIDDEN_SHIFT else None


def _tighter(
    trainer: Trainer, point: LinearisationPoint, draws: checks.LaplaceDraws | None
) -> LinearisationPoint | None:
    """The same network with tighter physics, if it can afford that and the slack is what moves the posterior."""
    output = point.output
    sd = max(output.residual_sd / 10, 3 * TIGHTEST_SD)
    if (
        output.is_pinned
        or sd > output.residual_sd / 2
        or tuning.defect_of(point).residual_sd > 1.5 * output.residual_sd
    ):
        return None
    if not (tighter := point.changed(residual_sd=sd)):
        return None
    # In chaos, tighter physics narrows the posterior so much that the old mode falls outside it.
    if tighter.log_density < point.log_density - 1 and output.num_entries < CHEAP_ENTRIES:
        tighter = trainer.maximised(tighter)
    if tighter.log_density < point.log_density - 1:
        return None
    if draws and checks.posterior_shift(point, tighter, *draws)[0] < checks.TOLERANCE:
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
