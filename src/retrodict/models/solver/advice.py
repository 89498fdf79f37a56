"""What to change in equations that the solver cannot cope with, given what they hold."""

from retrodict.language.algebra import JUMPS
from retrodict.language.tree import is_call, walk
from retrodict.models.solver.bound import BoundSolver

_SMOOTH = "Smooth the switch that depends on a state, as with `logistic`."


def for_resolution(solver: BoundSolver) -> str:
    if solver.backend.remedy:
        return solver.backend.remedy
    if _switches_on_state(solver):
        return _SMOOTH
    if solver.backend.meshed:
        return "Shrink the domain to where things happen, or stretch a coordinate to widen thin layers."
    return "Small errors grow in these equations: fit a shorter stretch, or allow the readings more noise."


def for_giving_up(solver: BoundSolver) -> str:
    if solver.request.timed:
        return "If a delay takes readings outside the domain, widen that or state the history."
    if solver.system.triggers:
        return "If jumps come ever faster, as when a ball stops bouncing, fit a shorter stretch or state what follows."
    if _switches_on_state(solver):
        return _SMOOTH
    cause = "A steady solution may end there. " if solver.backend.may_branch else ""
    return f"{cause}State with `require` where the equations have a solution."


def _switches_on_state(solver: BoundSolver) -> bool:
    return any(is_call(node, *JUMPS) and solver.system.uses(node) for node in walk(*solver.system.roots))
