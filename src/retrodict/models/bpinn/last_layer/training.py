"""Training from start to end. In a network that `[pinn]` fixes, only what the user leaves out is chosen."""

import numpy as np

from retrodict.models.bpinn.last_layer import architecture, checks, tuning
from retrodict.models.bpinn.last_layer.automatic import train_automatic
from retrodict.models.bpinn.last_layer.modes import find_other_modes
from retrodict.models.bpinn.last_layer.readings import ties_distant_points
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, linearise
from retrodict.models.bpinn.last_layer.trainer import Trained, Trainer, unsolvable

STEEPNESSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)  # Tried for a stated network, from smooth states to steep ones.
TIGHTEST_SD = 1e-5  # Of its residuals, as a share of the state's scale.
GOOD_RESIDUAL = 1e-3  # Of a line's terms. With conditions missing, the evidence chooses among networks this good.


def train(trainer: Trainer) -> Trained:
    settings = trainer.task.formulation.settings
    trained = _train_stated(trainer) if settings.fixes_network else train_automatic(trainer)
    if settings.physics != "penalty":
        return trained
    # Its bias grows with the network, so the one that suits the conditioned form is taken as given.
    if (point := trained.point.changed(rule="penalty")) is None:
        raise unsolvable()
    point = trainer.maximised(point)
    return Trained(point, None, find_other_modes(point, point) if trained.other_modes else ())


def _train_stated(trainer: Trainer) -> Trained:
    formulation = trainer.task.formulation
    weight_sd = formulation.settings.weight_sd
    found = [_with_steepness(trainer, steepness) for steepness in ([weight_sd] if weight_sd else STEEPNESSES)]
    points = [point for point in found if point]
    if not points:
        raise unsolvable()
    # The evidence cannot judge the physics, since conditioning divides its misfit out.
    worst = [np.max([line["relative"] for line in checks.residuals_at_mode(p).values()], initial=0) for p in points]
    allowed = 2 * min(worst) if formulation.has_enough_conditions else max(2 * min(worst), GOOD_RESIDUAL)
    able = [point for point, residual in zip(points, worst, strict=True) if not residual > allowed]
    best = max(able, key=lambda point: point.log_density)
    return Trained(best, None, find_other_modes(best, best))


def _with_steepness(trainer: Trainer, steepness: float) -> LinearisationPoint | None:
    formulation = trainer.task.formulation
    layer = architecture.stated_layer(formulation, steepness)
    for z in trainer.starts():
        output = trainer.first_output(layer, z, not ties_distant_points(trainer.task))
        if point := linearise(output, z, output.collocation.weights):
            point = trainer.tightened(point, TIGHTEST_SD)
            has_free_prior = not (formulation.settings.weight_sd or formulation.residuals)
            return trainer.maximised(tuning.with_best_prior(point) if has_free_prior else point)
    return None
