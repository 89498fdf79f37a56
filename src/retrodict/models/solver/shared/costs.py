"""Guessed costs of one solve in a large batch, and the budgets that they are held to, in seconds.

Nothing is timed, so that a seed always gives the same numbers.
"""

from collections.abc import Iterable

from retrodict.language.tree import Call, Node, is_call

COLLOCATION = 0.01  # Boundary-value ODEs are solved one at a time.
FINEST_MESH = 5  # No mesh is refined past this.
FINEST_FRONT = 0.125  # Nor past this at a front, whose error falls so slowly that the limit is often reached.
FIRST_MESH = 2e-3  # Nor past this, before a fit has shown where the posterior lies.
ONE_POINT = 2  # A lone solve, which fills one lane, takes longer only if that should be the last.
WORTH_LOOSENING = 1.2e-5  # For a draw. With less, the solver is not what a fit waits for.
ERROR_CHECK = 0.4  # For the draws at which a fit's error is estimated, at each refinement.
STEP_COUNT = 0.1  # For the draws from the prior whose steps are counted.
BRANCH_SEARCH = 0.1  # For the first guesses at other solutions of a steady problem.
PREDICTION = 20  # Past this, a prediction is refined only as far as it must be.
WORTH_A_SURROGATE = 2  # For all the draws of a prediction. Below this, each is solved.
WITH_HANDOVER = 0.65  # Of a solve's cost: few lanes stand idle, and the implicit method is spared the transient.
USUAL_LANES = 8  # Whatever this processor has, so that the same choices are made on any.
_OPERATION = 3e-10  # One addition or multiplication, in every lane.
_QUICK = ("+", "-", "*", "neg", "where", "<", "<=", ">", ">=", "==", "!=", "and", "or", "not", "min", "max", "abs")


def operations(nodes: Iterable[Node], num_terms: int) -> int:
    """For some trees, and the terms of the stencils that feed them."""
    calls = [node for node in nodes if isinstance(node, Call)]
    return 3 * num_terms + sum(1 if is_call(node, *_QUICK) else 20 for node in calls)


def explicit_step(size: int, rates: int) -> float:
    return _OPERATION * (400 + 6 * rates + 100 * size)


def implicit_step(size: int, rates: int, num_tangents: int, factor: int, solve: int) -> float:
    return _OPERATION * (600 + (8 + 2 * num_tangents) * rates + 160 * size + 2 * factor + 16 * solve)


def newton(size: int, band: int, num_axes: int, is_linear: bool) -> float:
    """For each iteration, a Jacobian and its factorisation."""
    return size * (3e-7 * num_axes + 3e-10 * band**2) * (1 if is_linear else 6)
