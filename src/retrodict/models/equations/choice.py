"""Which method serves a problem's equations."""

import importlib

from retrodict.core.problem import Problem
from retrodict.errors import ProblemError
from retrodict.models.equations.base import EquationModel
from retrodict.models.equations.settings import PinnSettings

_NETWORKS = {"last": ("pinn.model", "Pinn"), "all": ("all_weights.model", "AllWeights")}


def equation_model(problem: Problem) -> EquationModel:
    if problem.model.get("method") != "pinn" and not problem.pinn:
        raise ProblemError("The solver is not available yet.")
    module, name = _NETWORKS[PinnSettings.of(problem).weights]
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)(problem)
