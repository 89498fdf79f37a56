"""Guessed costs of one solve in a large batch, and the budgets that they are held to, in seconds.

Nothing is timed, so that a seed always gives the same numbers.
"""

COLLOCATION = 0.01  # Boundary-value ODEs are solved one at a time.
FINEST_MESH = 5  # No mesh is refined past this.
ERROR_CHECK = 0.4  # For the draws at which a fit's error is estimated, at each refinement.
PREDICTION = 20  # Past this, a prediction is refined only as far as it must be.
WORTH_A_SURROGATE = 2  # For all the draws of a prediction. Below this, each is solved.


def time_stepping(size: int, band: int, num_events: int, meshed: bool) -> float:
    """Steps with a banded solve each, and factorisations. Each event is a restart, however few lanes share it."""
    steps = (300 if meshed else 200) + 20 * num_events
    return size * (steps * (1e-7 + 5e-9 * band) + 2e-8 * band**2) + 1.5e-5 * num_events


def newton(size: int, band: int, num_axes: int, is_linear: bool) -> float:
    """For each iteration, a Jacobian and its factorisation."""
    return size * (3e-7 * num_axes + 3e-10 * band**2) * (1 if is_linear else 6)


def nominal_run(num_coordinates: int) -> float:
    """What engines size their effort by. It stays the same as the solver is refined."""
    return 1e-4 if num_coordinates == 1 else 1e-3


def worth_an_emulator(meshed: bool, num_unknowns: int) -> float:
    """An emulator needs more runs the more unknowns it spans, and so pays only for dearer models."""
    return (4e-4 if meshed else 2e-3) * max(1, num_unknowns / 6) ** 3
