"""Training the automatic network: a first fit, a survey where the equations can oscillate, then refinement."""

from dataclasses import replace

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import architecture, checks, tuning
from retrodict.models.bpinn.last_layer.growth import refine
from retrodict.models.bpinn.last_layer.modes import beside
from retrodict.models.bpinn.last_layer.readings import ties_distant_points
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, linearise
from retrodict.models.bpinn.last_layer.survey import Survey
from retrodict.models.bpinn.last_layer.trainer import Trained, Trainer, unsolvable
from retrodict.numerics.modes import NEGLIGIBLE

LOOSE_SD = 5e-3  # The residual scale at which the first fit ends.
HEAVIER = 2.0  # In log mass: for a mode that is so much heavier, the network is refined anew.
LOOSE_UNKNOWNS, LOOSE_ENTRIES = 12, 3_000_000
"""Loose physics guards against false minima, but past these it costs too much where it can be done without."""


def train_automatic(trainer: Trainer) -> Trained:
    first = first_point(trainer)
    survey = Survey(trainer, first)
    # Along one coordinate a survey costs little. Along more, it waits for a sign that something was missed.
    if len(first.network.splines.axes) == 1 and survey.has_waves:
        return _from_survey(survey) or _refined_at_best(trainer, first)
    trained = _refined_at_best(trainer, first)
    survey = Survey(trainer, trained.point)
    if not (survey.has_waves and checks.goodness_of_fit(trained.point).is_doubtful):
        return trained
    return _from_survey(survey, trained.point) or replace(trained, has_waves=True)


def _from_survey(survey: Survey, known: LinearisationPoint | None = None) -> Trained | None:
    """None if it finds nothing better than the `known` mode."""
    if not (modes := survey.modes()):
        return None
    best, *others = modes
    if known and checks.log_likelihood(best) < checks.log_likelihood(known) + NEGLIGIBLE:
        return None
    trained = _refined_at_best(survey.trainer, best)
    # The final network may be too coarse for the others, or its prior too smooth, so their weights are the survey's.
    rivals = beside(trained.point, modes, trained.point.log_mass - best.log_mass) if others else []
    unseen = [mode for mode in trained.other_modes if not any(rival.is_near(mode.z) for rival in rivals)]
    return replace(trained, other_modes=[*rivals, *unseen], has_waves=True)


def _refined_at_best(trainer: Trainer, point: LinearisationPoint) -> Trained:
    trained = refine(trainer, point)
    points = [mode for mode in (trained.point, *trained.other_modes) if isinstance(mode, LinearisationPoint)]
    best = max(points, key=lambda mode: mode.log_mass)
    return refine(trainer, best) if best.log_mass > trained.point.log_mass + HEAVIER else trained


def first_point(trainer: Trainer) -> LinearisationPoint:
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
