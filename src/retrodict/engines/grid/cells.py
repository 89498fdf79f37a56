"""Cells: boxes that tile the prior, and what is known of the posterior in each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retrodict.engines.grid.axes import Axes
from retrodict.engines.grid.runs import NOT_KEPT
from retrodict.engines.grid.stencil import NEIGHBOUR, Stencil
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import joined, take
from retrodict.runtime.serialisation import State

MAX_CELLS = 200_000
MAX_RECORDED = 20_000
NOTHING_FITS = (
    "No point of the grid can give the readings: the model fails there, `require` forbids it, or the noise rules "
    "them out. Check the model and the priors with `retrodict check`, or raise [engine] divisions."
)
UNBOUNDED = 1e100
"""A log density above any real one."""


class Boxes(NamedTuple):
    """Cells that are yet to be evaluated."""

    centre: Floats
    half: Floats
    rows: np.ndarray
    """(cell, node): where `KeptRuns` keeps each run."""
    noise: Floats
    """Where to start looking for the noise parameters."""
    log_top: Floats
    """The most that the log density can be, as far as the parent knew."""


class Cells(NamedTuple):
    """Points within a cell are its offsets, from -1 to 1, followed by the noise parameters' `z`."""

    centre: Floats
    half: Floats
    rows: np.ndarray
    log_top: Floats
    peak: Floats
    root: Floats
    """Lower triangular: `root @ (point - peak)` is about standard normal, or narrower."""
    spread: Floats
    """The sd of each offset under `root`."""
    log_low: Floats
    log_mass: Floats
    log_high: Floats
    """The least, the likeliest and the most that the cell adds to the evidence."""
    complete: np.ndarray
    """Whether all of its runs succeeded."""
    is_linear: np.ndarray
    """Whether the model is so nearly linear in it that `peak` and `root` describe the posterior."""
    interpolable: np.ndarray
    """Whether its polynomial can stand in for the model."""
    priority: Floats
    """(cell, axis): how much a split along each axis would help."""


def fresh(centre: Floats, half: Floats, axes: Axes, stencil: Stencil) -> Boxes:
    """Boxes with no parent."""
    rows = np.full((len(centre), len(stencil.offsets)), NOT_KEPT, np.int32)
    return Boxes(centre, half, rows, np.zeros((len(centre), len(axes.noise))), np.full(len(centre), UNBOUNDED))


def divisible(boxes: Boxes | Cells) -> np.ndarray:
    """(cell, axis): where floats can still tell the parts of a cell apart."""
    return boxes.half > 1e-15 + 1e-13 * np.abs(boxes.centre)


def split(cells: Cells, along: np.ndarray, stencil: Stencil) -> Boxes:
    """Cut each cell in three along each axis marked in `along` (cell, axis). Children take over their parent's runs."""
    size = along.shape[1]
    boxes = Boxes(cells.centre, cells.half, cells.rows, cells.peak[:, size:], cells.log_top)
    for axis, unit in enumerate(np.eye(size)):
        cut = along[:, axis]
        parent = take(boxes, cut)
        children = [
            parent._replace(
                centre=parent.centre + side * NEIGHBOUR * unit * parent.half,
                half=parent.half / (1 + 2 * unit),
                rows=np.where(inherited < 0, NOT_KEPT, parent.rows[:, inherited]),
            )
            for side, inherited in zip((-1, 0, 1), stencil.inherited[axis], strict=True)
        ]
        boxes, along = joined([take(boxes, ~cut), *children]), np.concatenate([along[~cut], *[along[cut]] * 3])
    return boxes


def record(names: Sequence[str], low: Floats, high: Floats, probability: Floats) -> State:
    """The most probable cells first, in the user's units."""
    best = np.argsort(-probability, kind="stable")[:MAX_RECORDED]
    return {"cells": {"names": list(names), "low": low[best], "high": high[best], "probability": probability[best]}}
