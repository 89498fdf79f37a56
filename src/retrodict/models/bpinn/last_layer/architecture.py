"""The first network, the limits on its size, and carrying a state from one network to the next."""

import math
from dataclasses import replace

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.language.tree import Call, Name
from retrodict.models.bpinn.last_layer.design import LARGE_BLOCK
from retrodict.models.bpinn.last_layer.network import DenseLayer, Network
from retrodict.models.bpinn.last_layer.points import points_per_cell
from retrodict.models.bpinn.last_layer.splines import SplineBasis, SplineLayer
from retrodict.models.bpinn.shared.formulation import Formulation
from retrodict.models.bpinn.shared.task import Task

# By the number of coordinates. Size is a power of these, so they fall as that number rises.
DEGREE = {1: 7, 2: 5, 3: 6, 4: 4}
FIRST_CELLS = {1: 10, 2: 8, 3: 3, 4: 2}
GROWTH = {1: 1.6, 2: 1.4, 3: 1.2, 4: 1.25}
MAX_FIRST_CELLS = 48  # With one coordinate, where there is a cell for each reading up to this.

MAX_ENTRIES = 90_000_000  # Of the arrays in one linearisation, which then needs about 2 GB.
MAX_FACTOR_WORK = 1e11  # Multiplications in one Cholesky factor.
MAX_CELLS_ALONG = 1500  # Projections between layers are dense along each coordinate.


def first_layer(task: Task) -> SplineLayer:
    formulation, geometry = task.formulation, task.formulation.geometry
    orders = [channel.orders for formulas in formulation.residuals.values() for channel in formulas.channels]
    highest = max(map(max, [*orders, *(probe.orders for probe in task.likelihood.probes), (0,)]))
    count = len(geometry.domain)
    # Without equations the prior does all the smoothing, and a higher degree gives a smoother prior.
    degree = max(7 if count == 2 and not formulation.residuals else DEGREE[count], highest + 2)
    num_cells = FIRST_CELLS[count]
    if count == 1:
        # Enough to follow the readings, so that they can lead the parameters out of a false minimum.
        places = [np.unique(probe.points[geometry.coordinates[0]]) for probe in task.likelihood.probes]
        num_cells = min(max([num_cells, *map(len, places)]), MAX_FIRST_CELLS)
    axes = []
    for name, (low, high) in geometry.domain.items():
        periodic = name in geometry.periodic
        edges = np.linspace(low, high, max(num_cells, degree + 1 if periodic else 0) + 1)
        axes.append(SplineBasis(edges, degree, periodic))
    return SplineLayer(tuple(axes))


def grown(network: Network, levels: float) -> Network:
    return replace(network, layer=network.splines.divided(GROWTH[len(network.splines.axes)] ** levels))


def stated_layer(formulation: Formulation, steepness: float) -> DenseLayer:
    settings, geometry = formulation.settings, formulation.geometry
    activation = Call(settings.activation_function, (Name("a"),))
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
    num_cells, per_point, is_lattice = 1, layer.num_units, False
    if isinstance(layer, SplineLayer):
        if max(layer.num_cells) > MAX_CELLS_ALONG:
            return False
        is_lattice = len(layer.axes) > 1 and not (num_points or task.formulation.geometry.region)
        num_cells, per_point = math.prod(layer.num_cells), math.prod(axis.degree + 1 for axis in layer.axes)
        num_points = num_points or num_cells * math.prod(points_per_cell(axis, len(layer.axes)) for axis in layer.axes)
    for statement, formulas in task.formulation.residuals.items():
        if not statement.faces:
            block = per_point * len({channel.state for channel in formulas.channels})
            of_design = 2 * (num_points or 0) * len(formulas.channels) * (4 if is_lattice else per_point)
            of_blocks = 0 if is_lattice else num_cells * min(block, LARGE_BLOCK) ** 2
            entries += task.num_experiments * (of_design + of_blocks)
    per_reading = per_point if network.is_banded else network.size
    entries += 2 * sum(probe.size for probe in task.likelihood.probes) * per_reading
    return entries <= MAX_ENTRIES and network.size * network.band_width**2 <= MAX_FACTOR_WORK


def carried_over(old: Network, weights: Floats, new: Network) -> Floats:
    """Least-squares projection: the weights with which a spline network comes closest to the state of another."""
    source, target = old.splines, new.splines
    maps = [to.projection(of) for to, of in zip(target.axes, source.axes, strict=True)]
    table = weights.reshape(old.num_experiments, -1, len(old.scales))[:, source.numbering] + old.offsets
    for index, matrix in enumerate(maps, 1):
        table = np.moveaxis(np.tensordot(matrix, table, (1, index)), 0, index)
    carried = np.empty((new.num_experiments, target.num_units, len(new.scales)))
    carried[:, target.numbering] = table - new.offsets
    return carried.ravel()
