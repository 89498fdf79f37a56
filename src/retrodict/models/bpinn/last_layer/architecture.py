"""The first network, the limits on its size, and carrying a state from one network to the next."""

import math

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.language.tree import Call, Name
from retrodict.models.bpinn.last_layer.dense import DenseLayer
from retrodict.models.bpinn.last_layer.design import LARGE_BLOCK
from retrodict.models.bpinn.last_layer.formulation import Formulation
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.points import points_per_cell
from retrodict.models.bpinn.last_layer.splines import Axis, SplineLayer
from retrodict.models.bpinn.last_layer.task import Task

# By the number of coordinates.
DEGREE = {1: 7, 2: 5, 3: 4, 4: 4}
FIRST_CELLS = {1: 10, 2: 8, 3: 4, 4: 2}
GROWTH = {1: 1.6, 2: 1.4, 3: 1.33, 4: 1.25}

MAX_ENTRIES = 90_000_000
"""Of the arrays in one linearisation, which then needs about 2 GB."""
MAX_FACTOR_WORK = 1e11
MAX_CELLS_ALONG = 1500


def first_layer(task: Task) -> SplineLayer:
    formulation, geometry = task.formulation, task.formulation.geometry
    orders = [channel.orders for law in formulation.laws.values() for channel in law.channels]
    highest = max(map(max, [*orders, *(probe.orders for probe in task.likelihood.probes), (0,)]))
    count = len(geometry.domain)
    # Without equations the prior does all the smoothing, and a higher degree gives a smoother prior.
    degree = max(7 if count == 2 and not formulation.laws else DEGREE[count], highest + 2)
    num_cells = FIRST_CELLS[count]
    if count == 1:
        # Enough to follow the readings, so that they can lead the parameters out of a false minimum.
        places = [np.unique(probe.points[geometry.coordinates[0]]) for probe in task.likelihood.probes]
        num_cells = min(max([num_cells, *map(len, places)]), 48)
    axes = []
    for name, (low, high) in geometry.domain.items():
        periodic = name in geometry.periodic
        axes.append(Axis(np.linspace(low, high, max(num_cells, (degree + 1) * periodic) + 1), degree, periodic))
    return SplineLayer(tuple(axes))


def splines_of(network: Network) -> SplineLayer:
    assert isinstance(network.layer, SplineLayer), "only the automatic layer is trained and grown"
    return network.layer


def grown(network: Network, levels: int) -> SplineLayer:
    layer = splines_of(network)
    return layer.divided(GROWTH[len(layer.axes)] ** levels)


def stated_layer(formulation: Formulation, steepness: float) -> DenseLayer:
    settings, geometry = formulation.settings, formulation.geometry
    activation = Call("sin" if settings.activation in ("sin", "sine") else "tanh", (Name("a"),))
    widths = tuple(settings.layers or [100 * len(geometry.domain) ** 2])
    return DenseLayer(widths, activation, np.column_stack([geometry.low, geometry.high]), steepness)


def stated_points(formulation: Formulation, network: Network) -> int | None:
    """A stated residual sd is that of each point, so it needs a number of points that stays the same."""
    settings = formulation.settings
    if settings.points or not (settings.residual_sd or isinstance(network.layer, DenseLayer)):
        return settings.points
    return max(3 * network.layer.num_units, 100 * len(formulation.geometry.domain) ** 3)


def is_within_limits(task: Task, network: Network, num_points: int | None) -> bool:
    layer, entries = network.layer, 3 * network.size * network.band_width
    num_cells, per_point = 1, layer.num_units
    if isinstance(layer, SplineLayer):
        if max(layer.num_cells) > MAX_CELLS_ALONG:
            return False
        num_cells, per_point = math.prod(layer.num_cells), math.prod(axis.degree + 1 for axis in layer.axes)
        num_points = num_points or num_cells * math.prod(points_per_cell(axis, len(layer.axes)) for axis in layer.axes)
    for statement, law in task.formulation.laws.items():
        if not statement.faces:
            block = per_point * len({channel.state for channel in law.channels})
            entries += task.num_experiments * (
                2 * (num_points or 0) * per_point * len(law.channels) + num_cells * min(block, LARGE_BLOCK) ** 2
            )
    entries += (
        2 * sum(probe.size for probe in task.likelihood.probes) * (per_point if network.is_banded else network.size)
    )
    return entries <= MAX_ENTRIES and network.size * network.band_width**2 <= MAX_FACTOR_WORK


def check_limits(task: Task, network: Network, num_points: int | None) -> None:
    if not is_within_limits(task, network, num_points):
        raise ProblemError(
            f"The B-PINN would start with {network.size:,} output weights and {task.likelihood.num_readings:,} "
            "readings, which is past its limit on memory. Use fewer states, experiments, readings, [pinn] points or "
            'layers, or method = "solver".'
        )


def carried_over(old: Network, weights: Floats, new: Network) -> Floats:
    """The weights with which a spline network comes closest to the state of another, over the whole box."""
    source, target = splines_of(old), splines_of(new)
    maps = [to.projection(of) for to, of in zip(target.axes, source.axes, strict=True)]
    table = weights.reshape(old.num_experiments, -1, len(old.scales))[:, source.numbering] + old.offsets
    for index, matrix in enumerate(maps, 1):
        table = np.moveaxis(np.tensordot(matrix, table, (1, index)), 0, index)
    carried = np.empty((new.num_experiments, target.num_units, len(new.scales)))
    carried[:, target.numbering] = table - new.offsets
    return carried.ravel()
