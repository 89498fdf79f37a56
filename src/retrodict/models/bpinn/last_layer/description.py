"""What the summary says of the network that was chosen."""

from retrodict.models.bpinn.last_layer.dense import DenseLayer
from retrodict.models.bpinn.last_layer.search import Anchor
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.runtime.serialisation import State


def described(anchor: Anchor) -> State:
    output, layer = anchor.output, anchor.output.network.layer
    formulation, prior = output.task.formulation, output.task.prior
    coordinates, states = formulation.geometry.coordinates, formulation.system.states
    hidden: State = {}
    if isinstance(layer, DenseLayer):
        activation = formulation.settings.activation or "tanh"
        hidden = {"layers": list(layer.widths), "activation": activation, "feature_scale": layer.steepness}
    if isinstance(layer, SplineLayer):
        hidden = {
            "layers": [layer.num_units],
            "activation": f"B-spline of degree {layer.axes[0].degree}",
            "cells": dict(zip(coordinates, layer.num_cells, strict=True)),
            "feature_scale": dict(zip(coordinates, output.lengths.tolist(), strict=True)),
        }
    return {
        "weights": "last",
        "physics": formulation.settings.physics,
        **hidden,
        "num_weights": output.network.size,
        "weight_sd": dict(zip(states, (output.amplitude * output.network.scales).tolist(), strict=True)),
        "points": sum(term.design.num_points for term in output.collocation.terms),
        "residual_sd": formulation.settings.residual_sd,
        "relative_residual_sd": output.residual_sd if formulation.laws else None,
        "equations_settle_state": output.rule == "pinned",
        "point_estimate": {name: float(x[0]) for name, x in prior.reported(prior.values(anchor.z[None])).items()},
    }
