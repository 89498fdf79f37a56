"""What a fit says when its steady problem has several solutions."""

import numpy as np

from retrodict.errors import Finding
from retrodict.models.solver.bound import BoundSolver
from retrodict.models.solver.branch_search import Branches
from retrodict.models.solver.shared.branch import Branch

DECISIVE = 5.0
"""In log density. A branch that fits so much better is taken, and one so much worse is passed over."""
_CHOOSE = "State the problem in time, from a start that leads to the one you mean."


def branch_findings(
    solver: BoundSolver, found: Branches | None, *, is_lost: bool, has_runs_left: bool
) -> list[Finding]:
    """For a fit that will move to no other branch."""
    state, said = solver.system.states[0], list[tuple[str, str]]()
    if found and found.gain > DECISIVE:
        advice = _CHOOSE if has_runs_left else "Raise max_runs, or remove it, to fit on that one."
        said.append(("not_converged", f"The one {_extent(state, found.rival)} fits the readings far better. {advice}"))
    elif is_lost:
        message = "The one that the readings lie on ends, or is lost, at the edge of the posterior."
        said.append(("not_converged", f"{message} {_CHOOSE}"))
    else:
        if solver.branch:
            message = (
                f"The readings lie on the one {_extent(state, solver.branch)}, and the posterior, the evidence and "
                "predictions are for that one. Check that it can occur: it may be unstable."
            )
            said.append(("branch", message))
        if found and found.gain > -DECISIVE:
            message = (
                f"The readings do not rule out another, {_extent(state, found.rival)}, which this posterior leaves "
                "out. If it is possible too, take a reading in which the two differ."
            )
            said.append(("branch", message))
    return [Finding(kind, f"The steady equations have several solutions. {message}") for kind, message in said]


def _extent(state: str, branch: Branch) -> str:
    ends = np.quantile(branch.profiles[:, 0], [0, 1])
    low, high = (f"{end:.3g}" for end in np.where(np.abs(ends) < 1e-3 * np.abs(ends).max(), 0, ends))
    return f"where {state} is {low}" if low == high else f"where {state} runs from {low} to {high}"
