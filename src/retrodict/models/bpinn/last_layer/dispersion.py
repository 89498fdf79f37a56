"""How fast solutions oscillate: freely, by the dispersion relation of the linearised equations, or when driven.

A network that is too coarse for an oscillation shows no residual. It holds the state flat, which meets the equations
too. So the resolution that other values of the parameters need must be read from the equations themselves.
"""

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.evaluator import Evaluator
from retrodict.models.bpinn.last_layer.search import LinearisationPoint

NUM_POINTS = 8  # At which the coefficients are frozen.
MAX_DAMPING = 0.5  # Decay for each radian. With more, a solution is gone within a period.
MAX_TURN = 1e7  # Roots beyond this are the infinite ones of constraints, blurred by rounding.
LINE_POINTS, OFF_CENTRE = 2000, 0.382  # Along each axis, at a share of the others that is unlikely to be a node.
LEAST_STEP = 1e-12  # Of a residual's size. Less may be rounding.
SHIFT = 0.9 + 0.4j  # Any number that is unlikely to be a root.


def phase_changes(point: LinearisationPoint, z: Floats) -> Floats:
    """For each coordinate, the most radians by which a wave turns across the domain, at any of the draws."""
    return np.maximum(_of_free_waves(point, z).max(axis=0), _of_forcing(point, z))


def _of_forcing(point: LinearisationPoint, z: Floats) -> Floats:
    """From the turning points of each residual at a fixed state. Zero unless the parameters set their number."""
    task, geometry = point.task, point.task.formulation.geometry
    values, changes = task.prior.values(z), np.zeros(len(geometry.domain))
    for axis, ends in enumerate(geometry.domain.values()):
        points = np.tile(geometry.low + OFF_CENTRE * (geometry.high - geometry.low), (LINE_POINTS, 1))
        points[:, axis] = np.linspace(ends[0], ends[1], LINE_POINTS)
        columns = {name: x[:LINE_POINTS] for name, x in task.everywhere(points, np.ones_like(points)).columns.items()}
        for formulas in task.formulation.residuals.values():
            channels = list(task.typical(point.network.scales, formulas.channels))
            residuals = task.prior.evaluate(formulas.program, values, columns, channels)[0]
            steps = np.diff(np.broadcast_to(residuals, (len(z), LINE_POINTS)))
            rounding = LEAST_STEP * np.nanmedian(np.abs(residuals))
            turns = np.sum(steps[:, 1:] * steps[:, :-1] < -(rounding**2), axis=1)
            changes[axis] = max(changes[axis], np.pi * turns.max() * (np.ptp(turns) > 2))
    return changes


def _of_free_waves(point: LinearisationPoint, z: Floats) -> Floats:
    """(draw, coordinate), about the point's state.

    With time, the waves are those in time that span the domain once in space. Otherwise they run along each axis.
    """
    task, geometry = point.task, point.task.formulation.geometry
    system, changes = task.formulation.system, np.zeros((len(z), len(geometry.domain)))
    if len(system.equations) != len(system.states):
        return changes
    sites, lengths = task.everywhere(geometry.interior(NUM_POINTS)), geometry.high - geometry.low
    evaluators = [Evaluator(task.formulation.residuals[e], sites, point.network, task.prior) for e in system.equations]
    partials = [each.with_partials(task.prior.values(z), point.weights[None])[1] for each in evaluators]
    size, wavenumber = len(system.states), 1j * np.pi * bool(geometry.time)
    for axis, name in enumerate(geometry.coordinates):
        order = task.formulation.highest_orders[:, axis].max()
        if geometry.time not in (None, name) or not order:
            continue
        symbol = np.zeros((order + 1, len(z), sites.size, size, size), complex)
        for row, (evaluator, own) in enumerate(zip(evaluators, partials, strict=True)):
            for channel, (state, orders) in enumerate(evaluator.design.channels):
                factor = wavenumber ** (sum(orders) - orders[axis]) * point.network.scales[state]
                symbol[min(orders[axis], order), :, :, row, state] += (
                    own[:, channel] * factor / np.prod(lengths**orders)
                )
        roots = _roots(np.nan_to_num(symbol, posinf=0, neginf=0))
        is_wave = (np.abs(roots.real) < MAX_DAMPING * np.abs(roots.imag)) & (np.abs(roots) < MAX_TURN)
        changes[:, axis] = np.where(is_wave, np.abs(roots.imag), 0).max(axis=(1, 2))
    return changes


def _roots(symbol: np.ndarray) -> np.ndarray:
    """Of det(sum of symbol[k] λ^k), by shifting and inverting its companion pencil, which may be singular."""
    order, *batch, size, _ = symbol[1:].shape
    largest = np.abs(symbol).max(axis=(0, -1), keepdims=True)
    symbol = symbol / np.where(largest > 0, largest, 1)
    left, right = (np.tile(np.eye(order * size, k=k, dtype=complex), (*batch, 1, 1)) for k in (size, 0))
    left[..., -size:, :], right[..., -size:, -size:] = -np.concatenate(symbol[:-1], axis=-1), symbol[-1]
    return SHIFT + 1 / np.linalg.eigvals(np.linalg.pinv(left - SHIFT * right) @ right)
