"""Which entries of a pipeline's Jacobian can differ from zero, as a narrow band with few colours."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.language.tree import Node, walk
from retrodict.models.solver.shared.stages import Sparse, Stage, Wiring


@dataclass(frozen=True, eq=False)
class Band:
    rows: np.ndarray
    columns: np.ndarray
    """Of the entries, in the order of the state."""
    rank: np.ndarray
    """Where each number of the state comes in the order that makes the band narrow."""
    width: int
    """On each side of the diagonal."""
    colours: np.ndarray
    """Columns of one colour share no row, so one derivative gives them all (Curtis, Powell and Reid 1974)."""

    @property
    def num_colours(self) -> int:
        return int(self.colours.max()) + 1


def banded(stages: Sequence[Stage], wiring: Wiring, components: Sequence[Node]) -> Band:
    """The state's own order is kept unless the reverse Cuthill-McKee order is narrower, as on a periodic axis."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    pattern = _pattern(stages, wiring, components)
    rows, columns = pattern.nonzero()
    ranks = [np.arange(wiring.size), np.argsort(reverse_cuthill_mckee(pattern))]
    width, rank = min(((int(np.abs(r[rows] - r[columns]).max()), r) for r in ranks), key=lambda pair: pair[0])
    sharing = (pattern.T @ pattern).nonzero()
    colourings = []
    for each in ranks:
        gaps = np.setdiff1d(np.abs(each[sharing[0]] - each[sharing[1]]), [0])
        colourings.append(each % next(count for count in itertools.count(1) if (gaps % count).all()))
    return Band(rows, columns, rank, width, min(colourings, key=np.max))


def _pattern(stages: Sequence[Stage], wiring: Wiring, components: Sequence[Node]) -> Sparse:
    """(rate, number of the state), with the diagonal."""
    from scipy import sparse

    reached = sparse.eye_array(wiring.buffer_size, wiring.size, format="csr")
    for stage in stages:
        count, rows, columns = len(stage.results), [np.zeros(0, int)], [np.zeros(0, int)]
        points = np.arange(wiring.num_points[stage])
        inputs = {node: (points, points * len(components) + index) for index, node in enumerate(components)}
        inputs |= {node: wiring.stencils[stage][node].nonzero() for node in stage.gathered}
        for index, result in enumerate(stage.results):
            for node in walk(*(stage.results if stage.guesses else [result]), stop=inputs.__contains__):
                if node in inputs:
                    rows.append(inputs[node][0] * count + index + wiring.offsets.get(stage, 0))
                    columns.append(inputs[node][1])
        entries = np.concatenate(rows), np.concatenate(columns)
        found = sparse.csr_array((np.ones(len(entries[0])), entries), shape=(wiring.buffer_size,) * 2) @ reached
        reached = reached + found
    return reached[: wiring.size]
