"""Why a network fell short, and what the user can do about it."""

import numpy as np

from retrodict.models.bpinn.last_layer import architecture
from retrodict.models.bpinn.last_layer.points import reentrant_corners
from retrodict.models.bpinn.last_layer.search import LinearisationPoint

CROWDED = 20  # The widest cell over the narrowest, where knots have gathered at a front.


def for_network(point: LinearisationPoint) -> str:
    formulation = point.task.formulation
    settings = formulation.settings
    if settings.fixes_network or settings.points or settings.residual_sd:
        return "Widen [pinn] layers, add points, or leave [pinn] out so that the network is chosen for you."
    return (_roughness(point) or _limit(point)) + formulation.solver_advice


def _roughness(point: LinearisationPoint) -> str | None:
    """What no smooth network can follow."""
    system, geometry = point.task.formulation.system, point.task.formulation.geometry
    for statement in (*system.equations, *system.conditions):
        for name in geometry.coordinates:
            if system.steps([statement.residual], name):
                return f"{statement.line} has a step along {name}. Smooth it, as with tanh."
    if len(reentrant_corners(geometry)):
        return "The state is singular at a corner that points into the region. Round the corner off."
    return None


def _limit(point: LinearisationPoint) -> str:
    task, layer, output = point.task, point.network.splines, point.output
    if architecture.is_within_limits(task, architecture.grown(point.network, 1), None):
        if output.is_pinned or task.formulation.has_enough_conditions:
            return (
                "Refinement stalled before the limit on size, as it does where the solution is very sensitive to the "
                "parameters or ceases to exist. Narrow their priors, or shorten the domain."
            )
        return (
            "Refinement stalled before the limit on size: with conditions missing, rounding limits how tightly the "
            "equations can be held. State the conditions, with unknowns in them."
        )
    name, axis = max(zip(task.formulation.geometry.coordinates, layer.axes, strict=True), key=lambda x: x[1].num_cells)
    widths, size = np.diff(axis.edges), " by ".join(map(str, layer.num_cells))
    if widths.max() > CROWDED * widths.min():
        return (
            f"The network is at its limit of {size} cells, crowded at a front near {name} = "
            f"{axis.centres[widths.argmin()]:.3g}. Fit a part of the domain that leaves the front out."
        )
    return f"The network is at its limit of {size} cells. Fit a shorter stretch of {name}, which needs the most."
