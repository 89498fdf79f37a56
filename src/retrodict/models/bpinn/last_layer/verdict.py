"""What the user is told: the network that was chosen, and why a fit may not be the stated problem's posterior."""

from collections.abc import Sequence

import numpy as np

from retrodict.errors import Finding, listing
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import advice, checks, sensitivity, tuning
from retrodict.models.bpinn.last_layer.network import DenseLayer
from retrodict.models.bpinn.last_layer.search import LinearisationPoint
from retrodict.numerics.modes import LEAST_SHARE, Mode
from retrodict.numerics.weights import normalised
from retrodict.runtime.serialisation import State

MAX_SHARE_ERROR = 0.05  # Of the whole posterior, in any one mode.
PENALTY = Finding(
    "penalty",
    'With physics = "penalty" the posterior favours parameters that make the equations easy for the network, and so '
    "is not that of your priors. Leave physics out unless you are reproducing a published fit.",
)


def described(point: LinearisationPoint) -> State:
    output, layer, formulation = point.output, point.network.layer, point.task.formulation
    coordinates, states = formulation.geometry.coordinates, formulation.system.states
    if isinstance(layer, DenseLayer):
        activation = formulation.settings.activation or "tanh"
        hidden: State = {"layers": list(layer.widths), "activation": activation, "feature_scale": layer.steepness}
    else:
        hidden = {
            "layers": [layer.num_units],
            "activation": f"B-spline of degree {layer.axes[0].degree}",
            "cells": dict(zip(coordinates, layer.num_cells, strict=True)),
            "feature_scale": dict(zip(coordinates, output.lengths.tolist(), strict=True)),
        }
    return hidden | {
        "num_weights": output.network.size,
        "weight_sd": dict(zip(states, output.prior_sds.tolist(), strict=True)),
        "points": sum(term.design.num_points for term in output.collocation.terms),
        "residual_sd": formulation.settings.residual_sd,
        "relative_residual_sd": output.residual_sd if formulation.residuals else None,
        "equations_settle_state": output.is_pinned,
    }


def network_faults(point: LinearisationPoint, residuals: checks.Residuals, shift: float | None) -> list[str]:
    """Those that a finer network could cure."""
    settings = point.task.formulation.settings
    faults = [
        f"The network cannot represent the state. At unseen points the residual of {line} is "
        f"{residuals[line]['relative']:.1%} of its terms."
        for line in checks.unmet_lines(point, residuals)
    ]
    if shift is None and not settings.fixes_network and settings.physics != "penalty":
        faults.append("No finer network could be solved, to check this one against.")
    elif shift == np.inf:
        faults.append("The network's equations cannot be solved at some of the posterior's draws.")
    elif shift is not None and shift >= checks.MAX_SHIFT:
        faults.append(f"Another network, with other cells, moves the posterior by {shift:.2g} sd.")
    return [" ".join([*faults, advice.for_network(point)])] if faults else []


def incurable(point: LinearisationPoint, prior_shifts: Floats) -> list[str]:
    """The faults that neither a finer network nor a longer run of the engine would mend."""
    faults = _prior_faults(point, prior_shifts)
    if not _has_lost_start(point, bool(faults)):
        return faults
    return [
        "The equations magnify a change in the initial state so much that it is lost in the network's rounding, as in "
        "chaos or long growth. Shorten the domain, or write growth for the log of the state."
        + point.task.formulation.solver_advice
    ]


def _prior_faults(point: LinearisationPoint, shifts: Floats) -> list[str]:
    """A network that `[pinn]` fixes has the user's own prior."""
    task = point.task
    is_moved = ~(shifts < sensitivity.allowed_shifts(point))
    if task.formulation.settings.fixes_network or not is_moved.any():
        return []
    hidden = [state for state, is_so in zip(task.formulation.system.states, task.is_hidden, strict=True) if is_so]
    remedy = (
        f"Measure {listing(hidden) if hidden else 'the state at more places'}, or state the missing conditions, with "
        "unknowns in them if need be."
    )
    if np.isnan(shifts).any():
        return [f"The fit fails with a wider prior on the state, so that prior may decide the parameters. {remedy}"]
    names = [name for name, unknown in task.prior.unknowns.items() if is_moved[unknown.axes].any()]
    return [
        f"The readings do not settle {listing(names)}: the automatic prior on what the equations leave free moves the "
        f"posterior by {shifts.max():.2g} sd. {remedy}"
    ]


def missed_waves(point: LinearisationPoint) -> list[str]:
    """For equations that can oscillate, where a wrong frequency looks just like noise."""
    if not (goodness := checks.goodness_of_fit(point)).has_failed:
        return []
    return [
        f"The best fit leaves {goodness.share:.0%} of the readings' variance unexplained. The equations can oscillate, "
        "so the search may have missed a frequency. Narrow the priors of what sets it, give a `start` near it, or "
        "shorten the domain."
    ]


def _has_lost_start(point: LinearisationPoint, is_moved_by_prior: bool) -> bool:
    """Growth from a tiny start can hide in the residuals' rounding, and then no refinement shows it.

    In chaos the equations settle the state, yet cannot be solved alone, so the prior takes up what rounding leaves.
    """
    formulation = point.task.formulation
    if formulation.settings.fixes_network or not (formulation.may_settle_state and formulation.evolving_states):
        return False
    freedom = tuning.freedom(point.output, point.z, point.weights, max(point.output.residual_sd, tuning.FINEST_SD))
    is_held = freedom < tuning.MAX_FREEDOM
    return not is_held[formulation.evolving_states].all() or (is_moved_by_prior and bool(is_held.all()))


def missed_modes(modes: Sequence[Mode], z: Floats) -> list[str]:
    least = max(mode.log_mass for mode in modes) + np.log(LEAST_SHARE)
    if len(modes) == 1 or all(mode.is_near(z).any() for mode in modes if mode.log_mass > least):
        return []
    return ["The posterior has several modes and the draws miss one. Choose between them with `require` or the priors."]


def misweighed_modes(modes: Sequence[Mode], z: Floats) -> list[str]:
    """The prior of a free state favours slow waves, so it can choose among aliases that the survey found alike."""
    distances = [np.linalg.norm(np.linalg.solve(mode.root, (z - mode.z).T), axis=0) for mode in modes]
    shares = np.bincount(np.argmin(distances, axis=0), minlength=len(modes)) / len(z)
    if np.abs(shares - normalised(np.array([mode.log_mass for mode in modes]))).max() < MAX_SHARE_ERROR:
        return []
    return [
        "Several frequencies fit the readings, and their weights depend on the automatic prior of the state. State "
        "the missing conditions, with unknowns in them, or choose a frequency with `require` or the priors."
    ]
