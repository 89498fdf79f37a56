"""A trained network as plain data, for checkpoints and stored posteriors."""

from collections.abc import Sequence

import numpy as np

from retrodict.models.bpinn.last_layer.architecture import stated_layer
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.network import DenseLayer, Network
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.search import LinearisationPoint
from retrodict.models.bpinn.last_layer.splines import SplineBasis, SplineLayer
from retrodict.models.bpinn.last_layer.trainer import Trained
from retrodict.models.bpinn.shared.task import Task
from retrodict.numerics.modes import Mode
from retrodict.runtime.serialisation import Schema, State

_BASIS = Schema(SplineBasis, "edges", "degree", "periodic")
_NETWORK = Schema(Network, "offsets", "scales", "num_experiments", "is_banded")
_COLLOCATION = Schema(Collocation, "z", "weights", "num_points")
_OUTPUT = Schema(
    OutputLayer,
    "rule",
    "residual_sd",
    "lengths",
    "tuned_cells",
    "amplitude",
    "hidden_widening",
    trust="inverse_temperature",
)
_MODE = Schema(Mode, "z", log_posterior="log_density")
_POINT = Schema(LinearisationPoint, "z", "weights", log_posterior="log_density", slopes="jacobian")


def dump(trained: Trained, losses: Sequence[float]) -> State:
    point, other = trained.point, trained.other
    return {
        "anchor": _dump_point(point),
        "other": other and _dump_point(other),
        "can_grow": bool(other and other.network.size > point.network.size),
        "rivals": [_MODE.dump(mode) | {"axes": mode.root.T} for mode in trained.other_modes],
        "has_waves": trained.has_waves,
        "losses": np.array(losses),
    }


def _dump_point(point: LinearisationPoint) -> State:
    layer = point.network.layer
    return {
        "axes": list(map(_BASIS.dump, layer.axes)) if isinstance(layer, SplineLayer) else [],
        "steepness": layer.steepness if isinstance(layer, DenseLayer) else None,
        "network": _NETWORK.dump(point.network),
        "collocation": _COLLOCATION.dump(point.output.collocation),
        "output": _OUTPUT.dump(point.output),
        "anchor": _POINT.dump(point) | {"axes": point.root.T},
    }


def load_point(plain: State, task: Task) -> LinearisationPoint:
    splines = SplineLayer(tuple(map(_BASIS.load, plain["axes"])))
    layer = stated_layer(task.formulation, plain["steepness"]) if plain["steepness"] else splines
    network = _NETWORK.load(plain["network"], layer=layer)
    collocation = _COLLOCATION.load(plain["collocation"], task=task, network=network)
    output = _OUTPUT.load(plain["output"], collocation=collocation)
    return _POINT.load(plain["anchor"], output=output, root=plain["anchor"]["axes"].T)


def load_mode(plain: State) -> Mode:
    return _MODE.load(plain, root=plain["axes"].T)
