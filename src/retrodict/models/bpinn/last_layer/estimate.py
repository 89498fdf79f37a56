"""A quick estimate of the parameters, for another method to start from."""

from retrodict.errors import ProblemError
from retrodict.inference.model import Scope
from retrodict.models.bpinn.last_layer import checks
from retrodict.models.bpinn.last_layer.automatic import first_point
from retrodict.models.bpinn.last_layer.growth import settled
from retrodict.models.bpinn.last_layer.model import LastLayer
from retrodict.models.bpinn.last_layer.survey import Survey
from retrodict.models.bpinn.last_layer.trainer import Trainer
from retrodict.models.bpinn.shared.settings import PinnSettings
from retrodict.models.equations.system import System
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

MAX_EXPERIMENTS = 8  # Each has weights of its own.


def oscillating_estimate(system: System, scope: Scope, context: Context) -> State:
    """Empty unless the equations are nonlinear and can oscillate, and a network takes them."""
    try:
        task = LastLayer.of(system, PinnSettings()).task(scope)
        if task.formulation.is_affine or task.num_experiments > MAX_EXPERIMENTS:
            return {}
        trainer = Trainer(task, scope.prior.start(), progress=context.progress)
        survey = Survey(trainer, first_point(trainer))
        modes = survey.modes() if survey.has_waves else []
        if not modes:
            return {}
        point = settled(trainer, modes[0], is_patient=True)
    except ProblemError:
        return {}
    goodness = checks.goodness_of_fit(point)
    return {
        "mode": {"z": point.z, "log_density": float(point.log_density), "root": point.root},
        "is_only_mode": len(modes) == 1,
        "log_likelihood": checks.log_likelihood(point),
        "fits": not (goodness.exceeds_noise or goodness.has_failed),
    }
