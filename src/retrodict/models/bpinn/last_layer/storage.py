"""A fitted network as plain data, for checkpoints and stored posteriors."""

from retrodict.models.bpinn.last_layer.architecture import stated_layer
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.dense import DenseLayer
from retrodict.models.bpinn.last_layer.layer import Layer
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.readings import Readings
from retrodict.models.bpinn.last_layer.search import Anchor
from retrodict.models.bpinn.last_layer.splines import Axis, SplineLayer
from retrodict.models.bpinn.last_layer.task import Task
from retrodict.runtime.serialisation import Schema, State

_AXIS = Schema(Axis, "edges", "degree", "periodic")
_NETWORK = Schema(Network, "offsets", "scales", "num_experiments", "is_banded")
_COLLOCATION = Schema(Collocation, "z", "weights", "num_points")
_OUTPUT = Schema(OutputLayer, "rule", "residual_sd", "lengths", "tuned_cells", "amplitude", "trust")
_ANCHOR = Schema(Anchor, "z", "weights", "log_posterior", "slopes", "axes")


def to_plain(anchor: Anchor) -> State:
    output, layer = anchor.output, anchor.output.network.layer
    return {
        "axes": list(map(_AXIS.dump, getattr(layer, "axes", ()))),
        "steepness": layer.steepness if isinstance(layer, DenseLayer) else None,
        "network": _NETWORK.dump(output.network),
        "collocation": _COLLOCATION.dump(output.collocation),
        "output": _OUTPUT.dump(output),
        "anchor": _ANCHOR.dump(anchor),
    }


def from_plain(plain: State, task: Task) -> Anchor:
    layer: Layer = SplineLayer(tuple(map(_AXIS.load, plain["axes"])))
    if plain["steepness"]:
        layer = stated_layer(task.formulation, plain["steepness"])
    network = _NETWORK.load(plain["network"], layer=layer)
    collocation = _COLLOCATION.load(plain["collocation"], task=task, network=network)
    output = _OUTPUT.load(plain["output"], collocation=collocation, readings=Readings(task, network))
    return _ANCHOR.load(plain["anchor"], output=output)
