"""Fitting a network that `[pinn]` fixes. Only what the user leaves out is chosen."""

from retrodict.models.bpinn.last_layer import architecture, checks, tuning
from retrodict.models.bpinn.last_layer.readings import ties_distant_points
from retrodict.models.bpinn.last_layer.rivals import find_rivals
from retrodict.models.bpinn.last_layer.search import Anchor, anchored
from retrodict.models.bpinn.last_layer.trainer import Fit, Trainer, unsolvable

STEEPNESSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
TIGHTEST_SD = 1e-5


def fit_stated(trainer: Trainer) -> Fit:
    formulation = trainer.task.formulation
    weight_sd = formulation.settings.weight_sd
    found = [_fit(trainer, steepness) for steepness in ([weight_sd] if weight_sd else STEEPNESSES)]
    if not (anchors := [anchor for anchor in found if anchor]):
        raise unsolvable()
    # The evidence cannot judge the physics, since conditioning divides its misfit out.
    residuals = [checks.worst_residual(checks.residuals_at_mode(anchor)) for anchor in anchors]
    allowed = min(residuals) * 2 if formulation.has_enough_conditions else max(min(residuals) * 2, 1e-3)
    able = [anchor for anchor, residual in zip(anchors, residuals, strict=True) if not residual > allowed]
    best = max(able, key=lambda anchor: anchor.log_posterior)
    return Fit(best, None, find_rivals(best, best))


def _fit(trainer: Trainer, steepness: float) -> Anchor | None:
    formulation = trainer.task.formulation
    layer = architecture.stated_layer(formulation, steepness)
    for z in trainer.starts():
        output = trainer.first_output(layer, z, not ties_distant_points(trainer.task))
        if anchor := anchored(output, z, output.collocation.weights):
            break
    else:
        return None
    anchor = trainer.tightened(anchor, TIGHTEST_SD)
    if not (formulation.settings.weight_sd or formulation.laws):
        anchor = tuning.with_best_prior(anchor, 1.5)
    return trainer.climbed(anchor)
