"""The reasons, in words, why a fit's numbers may not be the posterior of the stated problem."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import checks, tuning
from retrodict.models.bpinn.last_layer.search import Anchor
from retrodict.problem.finding import Finding
from retrodict.runtime.serialisation import State

MOST_MOVE = 1.75 * checks.TOLERANCE
"""Looser than what growth aims at, since both are estimates from a few draws."""
PENALTY = Finding(
    "penalty",
    'With physics = "penalty" the posterior favours parameters that make the equations easy for the network, and so '
    "is not that of your priors. Leave physics out unless you are reproducing a published fit.",
)


def network_faults(anchor: Anchor, residuals: checks.Residuals, move: float | None) -> list[str]:
    """Those that a finer network could cure."""
    formulation = anchor.output.task.formulation
    settings = formulation.settings
    remedy = 'Smooth any step or sharp corner in the problem, shorten the domain, or try method = "solver".'
    if formulation.is_stated or settings.points or settings.residual_sd:
        remedy = "Widen [pinn] layers, add points, or leave [pinn] out so that the network is chosen for you."
    faults = [
        f"The network cannot represent the state. At unseen points the residual of {line} is "
        f"{residuals[line]['relative']:.1%} of its terms."
        for line in checks.unmet_lines(anchor, residuals)
    ]
    if move is None and not formulation.is_stated and settings.physics != "penalty":
        faults.append("No finer network could be solved, to check this one against.")
    elif move == np.inf:
        faults.append("The network's equations cannot be solved at some of the posterior's draws.")
    elif move is not None and move >= MOST_MOVE:
        faults.append(f"At the limit of its size, refining the network still moves the posterior by {move:.2g} sd.")
    return [f"{fault} {remedy}" for fault in faults]


def lost_start(anchor: Anchor) -> list[str]:
    """Growth from a tiny start can hide in the residuals' rounding, and then no refinement shows it."""
    formulation = anchor.output.task.formulation
    if formulation.is_stated or not (formulation.may_settle_state and formulation.evolving_states):
        return []
    freedom = tuning.freedom(anchor.output, anchor.z, anchor.weights, max(anchor.output.residual_sd, tuning.FINEST_SD))
    if freedom[formulation.evolving_states].max() < tuning.MOST_FREEDOM:
        return []
    return [
        "The equations magnify a change in the initial state so much that it is lost in the "
        'network\'s rounding. Write them for the log of the state, shorten the domain, or use method = "solver".'
    ]


def missed_modes(anchor: Anchor, rivals: Sequence[State], z: Floats) -> list[str]:
    modes = [anchor, *(replace(anchor, **rival) for rival in rivals)]
    heaviest = max(mode.log_mass for mode in modes)
    if not rivals or all(mode.is_near(z).any() for mode in modes if mode.log_mass > heaviest - 4):
        return []
    return ["The posterior has several modes and the draws miss one. Choose between them with `require` or the priors."]
