"""Which model a problem's `[model]` describes."""

import importlib

from retrodict.core.model import Model
from retrodict.core.problem import Problem
from retrodict.errors import ProblemError, did_you_mean
from retrodict.models.formula import Formula

# The key that marks each kind, and what builds it from the problem.
KINDS = {
    "function": ("retrodict.models.function", "Function"),
    "command": ("retrodict.models.command", "Command"),
    "table": ("retrodict.models.table", "RunTable"),
    "states": ("retrodict.models.equations.choice", "equation_model"),
}


def build_model(problem: Problem) -> Model:
    kinds = [key for key in KINDS if key in problem.model]
    if problem.pinn and kinds != ["states"]:
        raise ProblemError("[pinn] applies only to a [model] with states. Remove it, or state the equations.")
    if not problem.model:
        return Formula()
    if len(kinds) != 1:
        hint = next(filter(None, (did_you_mean(key, KINDS) for key in problem.model if key not in KINDS)), "")
        raise ProblemError(f"[model] needs exactly one of function, command, table or states (with equations).{hint}")
    module, builder = KINDS[kinds[0]]
    return getattr(importlib.import_module(module), builder)(problem)
