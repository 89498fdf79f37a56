"""Which model a problem's `[model]` describes."""

import pkgutil

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.inference.model import Model
from retrodict.likelihood.signature import Signature
from retrodict.models.formula import Formula
from retrodict.problem.problem import Problem

KINDS = {
    "function": "retrodict.models.simulator.function:function_model",
    "command": "retrodict.models.simulator.command:command_model",
    "url": "retrodict.models.simulator.umbridge:umbridge_model",
    "table": "retrodict.models.table.model:table_model",
    "states": "retrodict.models.method:equation_model",
}
"""The key that marks each kind, and what builds it. Each is imported only when it is used."""
PROGRAMS = {"function", "command", "url"}
"""The kinds that run the user's code, or reach a server, as soon as they are built."""


def build_model(problem: Problem, stored: Signature | None = None) -> Model:
    """`stored` is the signature that a saved fit had, for a model that would otherwise read files to find its own."""
    kinds = [key for key in KINDS if key in problem.model]
    if problem.pinn and kinds != ["states"]:
        raise ProblemError("[pinn] applies only to a [model] with states. Remove it, or state the equations.")
    if not problem.model:
        return Formula(signature=Signature())
    if len(kinds) != 1:
        hint = next(filter(None, (did_you_mean(key, KINDS) for key in problem.model if key not in KINDS)), "")
        raise ProblemError(f"[model] needs exactly one of {listing(KINDS)} (with equations).{hint}")
    return pkgutil.resolve_name(KINDS[kinds[0]])(problem, stored)
