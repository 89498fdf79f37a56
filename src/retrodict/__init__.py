"""Bayesian inverse problems: from measurements and a model to unknowns with error bars."""

import importlib
from typing import TYPE_CHECKING, Any

from retrodict.errors import ProblemError
from retrodict.version import __version__

if TYPE_CHECKING:
    from retrodict.batch.batch import fit_each
    from retrodict.posterior import Posterior, fit, load
    from retrodict.problem.problem import Data, Input, Parameter, Problem
    from retrodict.studies.calibration import calibrate
    from retrodict.studies.comparison import compare
    from retrodict.studies.design import suggest
    from retrodict.studies.evaluation import evaluate
    from retrodict.studies.log_likelihood import log_likelihood
    from retrodict.studies.profiles import profile
    from retrodict.studies.simulation import simulate
    from retrodict.studies.sweeps import sweep

__all__ = [
    "Data",
    "Input",
    "Parameter",
    "Posterior",
    "Problem",
    "ProblemError",
    "__version__",
    "calibrate",
    "compare",
    "evaluate",
    "fit",
    "fit_each",
    "load",
    "log_likelihood",
    "profile",
    "simulate",
    "suggest",
    "sweep",
]

# Imported on first use, so that `retrodict --help` and worker processes start at once.
_HOMES = {
    **dict.fromkeys(["Data", "Input", "Parameter", "Problem"], "problem.problem"),
    **dict.fromkeys(["Posterior", "fit", "load"], "posterior"),
    "calibrate": "studies.calibration",
    "compare": "studies.comparison",
    "evaluate": "studies.evaluation",
    "fit_each": "batch.batch",
    "log_likelihood": "studies.log_likelihood",
    "profile": "studies.profiles",
    "simulate": "studies.simulation",
    "suggest": "studies.design",
    "sweep": "studies.sweeps",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'retrodict' has no attribute {name!r}")
    return getattr(importlib.import_module(f"retrodict.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
