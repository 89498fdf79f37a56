"""The rows of next_runs.csv: parameters and conditions, with the outputs left empty."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from retrodict.core.points import spread_out
from retrodict.core.prior import Values, take
from retrodict.core.surrogate.design import disputed, first_runs, informative
from retrodict.core.surrogate.planning import Planner
from retrodict.language.arrays import Floats
from retrodict.models.table.rounding import shortened

if TYPE_CHECKING:
    from retrodict.models.table.target import TableTarget


def order_size(target: "TableTarget") -> int:
    """More than the emulator engine asks for at once, since each round here costs the user's attention."""
    return 8 * max(len(target.values), 2)


def first_order(target: "TableTarget", rng: Generator) -> dict[str, np.ndarray]:
    """The rows that would complete runs which the table has, or failing that new runs over the prior."""
    query, rows, count = target.query, target.query.rows, order_size(target)
    partial = np.setdiff1d(np.arange(rows.num_runs), target.complete_runs)
    if len(partial) < 2:
        return _new_runs(target, target.prior.sample(rng, count) if rows.num_runs else first_runs(target, count, rng))
    ranks = np.column_stack([np.unique(column[partial], return_inverse=True)[1] for column in rows.values.values()])
    runs = partial[spread_out(ranks / (ranks.max(0) + 1), [len(partial) // 2], 2 * count)]
    lacking = np.isnan(query.lookup.gather(np.zeros(len(rows.run)), runs))
    return _rows(target, take(dict(rows.values), runs), lacking)


def next_order(
    target: "TableTarget", planner: Planner, z: Floats, crowd: Floats, unexplored: bool
) -> dict[str, np.ndarray]:
    """At the best fit and its rivals, over the posterior `z`, and over the wider `crowd` where it may yet move."""
    emulation, count, values = planner.emulation, order_size(target), target.prior.values(z)
    fixed = [lead.z[None] for lead in (planner.leads[0], *planner.open_rivals[:2])]
    for name, column in target.good_values().items():
        ends = [values[name].argmin(), values[name].argmax()]
        fixed.append(z[ends][(values[name][ends] < column.min()) | (values[name][ends] > column.max())])
    fixed += [disputed(emulation, crowd, count // 2, planner.rng), planner.scout(count // 3 * unexplored)]
    near = informative(emulation, np.concatenate(fixed), z, max(count // 3, sum(map(len, fixed))))
    return _new_runs(target, informative(emulation, near, np.concatenate([crowd, z]), count))


def _new_runs(target: "TableTarget", z: Floats) -> dict[str, np.ndarray]:
    values = target.prior.values(z)
    points = np.unique(np.column_stack([shortened(values[name]) for name in target.values]), axis=0)
    return _rows(
        target, dict(zip(target.values, points.T, strict=True)), np.ones((len(points), target.query.size), bool)
    )


def _rows(target: "TableTarget", values: Values, wanted: np.ndarray) -> dict[str, np.ndarray]:
    """A row wherever `wanted` (run, point) holds, with the table's own headers in its order, ready to append."""
    model, (run, point) = target.model, np.nonzero(wanted)
    columns = (
        take(values, run) | take(target.query.points, point) | dict.fromkeys(model.outputs, np.full(len(run), np.nan))
    )
    columns = {model.settings.header(name): column for name, column in columns.items()}
    spelt = {header.casefold(): header for header in columns}
    ordered = {}
    for header in model.contents.headers:
        name = header if header in columns else spelt.get(header.casefold(), "")
        is_own = name == header or name not in model.contents.headers
        ordered[header] = columns.pop(name) if is_own and name in columns else np.full(len(run), np.nan)
    return ordered | columns
