"""One of several solutions of a steady problem, held as profiles from which Newton's method starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.models.equations.system import System
from retrodict.models.solver.shared.batch import SolveBatch
from retrodict.numerics.points import lattice
from retrodict.numerics.rows import Columns
from retrodict.runtime.serialisation import Schema

GUESS = "solver:guess"
"""The key in `values` of profiles (draw, experiment, state, point) to start from."""
_NUM_POINTS = {1: 129, 2: 33}  # Along each coordinate, by the number of coordinates.


@dataclass(frozen=True, eq=False)
class Branch:
    profiles: Floats
    """(experiment, state, point), on the `grid`."""
    columns: Columns
    """A row for each experiment."""

    def for_experiments(self, columns: Columns, count: int) -> Floats:
        """An experiment that the fit did not have takes the profiles of the nearest that it had."""
        distances = np.zeros((count, len(self.profiles)))
        for name, known in self.columns.items():
            asked = columns[name][:, None]
            distances += asked != known if is_text(known) else ((asked - known) / (np.ptp(known) or 1)) ** 2
        return self.profiles[distances.argmin(1)]


BRANCH = Schema(Branch, "profiles", "columns")


def grid(system: System) -> Floats:
    """(point, coordinate), evenly over the domain, with the last coordinate fastest."""
    return lattice(_grid_lines(system))


def guess_at(batch: SolveBatch, system: System, places: Sequence[Floats]) -> dict[str, Floats]:
    """Each state's (lane, point), interpolated to the product of `places`, each (lane or 1, place)."""
    lines = _grid_lines(system)
    found = batch.values[GUESS][batch.draws, batch.solves].reshape(len(batch), -1, *map(len, lines))
    for axis, (line, at) in enumerate(zip(lines, places, strict=True), start=2):
        position = (at - line[0]) / (line[1] - line[0])
        position = position.reshape([len(at), *(-1 if other == axis else 1 for other in range(1, found.ndim))])
        below = np.clip(position.astype(int), 0, len(line) - 2)
        low, high = (np.take_along_axis(found, below + side, axis) for side in (0, 1))
        found = low + (position - below) * (high - low)
    return dict(zip(system.states, found.reshape(*found.shape[:2], -1).swapaxes(0, 1), strict=True))


def _grid_lines(system: System) -> list[Floats]:
    count = _NUM_POINTS[len(system.coordinates)]
    return [np.linspace(*system.geometry.domain[name], count) for name in system.coordinates]
