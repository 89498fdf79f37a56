"""A fitted network as plain data, for checkpoints and stored posteriors."""

from retrodict.core.plain import State
from retrodict.models.equations.pinn.architecture import stated_layer
from retrodict.models.equations.pinn.collocation import Collocation
from retrodict.models.equations.pinn.dense import DenseLayer
from retrodict.models.equations.pinn.layer import Layer
from retrodict.models.equations.pinn.network import Network
from retrodict.models.equations.pinn.output_layer import OutputLayer
from retrodict.models.equations.pinn.readings import Readings
from retrodict.models.equations.pinn.search import Anchor
from retrodict.models.equations.pinn.splines import Axis, SplineLayer
from retrodict.models.equations.pinn.task import Task

_NETWORK = ("offsets", "scales", "num_experiments", "is_banded")
_COLLOCATION = ("z", "weights", "num_points")
_OUTPUT = ("rule", "residual_sd", "lengths", "tuned_cells", "amplitude", "trust")
_ANCHOR = ("z", "weights", "log_posterior", "slopes", "axes")


def to_plain(anchor: Anchor) -> State:
    output, layer = anchor.output, anchor.output.network.layer
    return {
        "axes": [_fields(axis, ("edges", "degree", "periodic")) for axis in getattr(layer, "axes", ())],
        "steepness": layer.steepness if isinstance(layer, DenseLayer) else None,
        "network": _fields(output.network, _NETWORK),
        "collocation": _fields(output.collocation, _COLLOCATION),
        "output": _fields(output, _OUTPUT),
        "anchor": _fields(anchor, _ANCHOR),
    }


def from_plain(plain: State, task: Task) -> Anchor:
    layer: Layer = SplineLayer(tuple(Axis(**axis) for axis in plain["axes"]))
    if plain["steepness"]:
        layer = stated_layer(task.formulation, plain["steepness"])
    network = Network(layer, **plain["network"])
    collocation = Collocation(task, network, **plain["collocation"])
    return Anchor(OutputLayer(collocation, Readings(task, network), **plain["output"]), **plain["anchor"])


def _fields(owner: object, names: tuple[str, ...]) -> State:
    return {name: getattr(owner, name) for name in names}
