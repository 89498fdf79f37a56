"""From solved cells to the values that were asked for."""

from collections.abc import Sequence

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Floats
from retrodict.language.printer import show
from retrodict.language.tree import Apply, Node
from retrodict.models.solver.form import Form
from retrodict.models.solver.lanes import Ask
from retrodict.models.solver.volumes import Volumes

MAX_SPACE_ORDER = 2


def tree_of(form: Form, use: Apply) -> Node:
    """The asked quantity before any derivative in space is taken."""
    if any(form.order(use, axis) > MAX_SPACE_ORDER for axis in form.axes):
        raise ProblemError(
            f"The solver gives derivatives in space up to order {MAX_SPACE_ORDER}, so not {show(use)}. "
            'Ask for a lower one, or set method = "pinn".'
        )
    return form.in_time(use.name, form.order(use, form.time))


def read(volumes: Volumes, times: Floats, states: Array, asks: Sequence[Ask], moments: Sequence[Array]) -> list[Array]:
    """Each ask, (lane, point), from `states` (lane, time, size). `moments` says at which time each point lies."""
    form, xp, (num_lanes, num_times, _) = volumes.scheme.form, volumes.lanes.xp, states.shape
    each = volumes.select(np.repeat(np.arange(num_lanes), num_times))
    clock, states = np.tile(times, num_lanes)[:, None], states.reshape(num_lanes * num_times, -1)
    trees = [tree_of(form, ask.use) for ask in asks]
    in_cells = each.evaluator(trees, with_slopes=not set(trees) <= set(form.components))(clock, states)
    if not volumes.axes:
        return [
            xp.broadcast_to(values, (len(states), 1)).reshape(num_lanes, num_times)[:, moment]
            for values, moment in zip(in_cells, moments, strict=True)
        ]
    edges, answers = each.edge_values(clock, each.split(states)), []
    for ask, tree, cells, moment in zip(asks, trees, in_cells, moments, strict=True):
        is_state = tree is form.system.state(ask.use.name)
        nodes = each.padded(cells, [along.get(ask.use.name) if is_state else None for along in edges])
        answers.append(_interpolate(volumes, nodes, ask, np.arange(num_lanes)[:, None] * num_times + moment))
    return answers


def _interpolate(volumes: Volumes, nodes: Floats, ask: Ask, rows: np.ndarray) -> Floats:
    form = volumes.scheme.form
    index, weight = rows[..., None], np.ones((1, len(ask.points), 1))
    for name, axis, size in zip(form.axes, volumes.axes, nodes.shape[1:], strict=True):
        at, by = axis.stencil(ask.points[:, form.system.coordinates.index(name)], form.order(ask.use, name))
        index = (index[..., None] * size + at[:, :, None]).reshape(*rows.shape, index.shape[2] * at.shape[2])
        weight = weight[..., None] * by[:, :, None]
        weight = weight.reshape(*weight.shape[:2], index.shape[2])
    return (nodes.ravel()[index] * weight).sum(-1)
