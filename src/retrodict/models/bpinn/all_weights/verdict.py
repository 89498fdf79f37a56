"""What to tell the user about the network that was used."""

from retrodict.models.bpinn.all_weights.blueprint import MOST_UNSEEN, Blueprint
from retrodict.models.bpinn.shared.settings import PinnSettings
from retrodict.problem.finding import Finding
from retrodict.runtime.serialisation import State


def faults(blueprint: Blueprint, settings: PinnSettings, unseen: float, rough: bool) -> list[Finding]:
    # A network that the user fixed is the stated problem, however well it stands for the equations.
    kind, findings = "network" if settings.layers else "not_converged", []
    remedy = 'Give [pinn] more `layers` or `points`, or leave weights = "all" out.'
    if unseen > MOST_UNSEEN:
        message = f"Between the collocation points the equations are missed by {unseen:.3g} residual sds. {remedy}"
        findings.append(Finding(kind, message))
    if not blueprint.is_tight:
        message = f"The network cannot meet the equations as closely as these readings call for. {remedy}"
        findings.append(Finding(kind, message))
    if rough:
        message = (
            "The equations are too nonlinear across this posterior for the conditioning to be accurate. "
            'Give narrower priors, or leave weights = "all" out of [pinn].'
        )
        findings.append(Finding("not_converged", message))
    return findings


def described(blueprint: Blueprint, settings: PinnSettings) -> State:
    rows, network = blueprint.fit.rows, blueprint.fit.rows.network
    return {
        "weights": "all",
        "physics": settings.physics,
        "layers": network.widths,
        "activation": network.activation,
        "num_weights": network.num_hidden + network.num_output_weights,
        "points": blueprint.num_points if rows.physics else 0,
        "residual_sd": {
            block.row_set.place: float(sd) for block, sd in zip(rows.physics, rows.residual_sds, strict=True)
        },
    }
