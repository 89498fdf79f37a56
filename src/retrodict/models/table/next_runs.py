"""The rows of next_runs.csv: parameters and conditions, with the outputs left empty."""

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Floats
from retrodict.models.table.interpolation import MatchedRuns
from retrodict.models.table.rounding import shortened
from retrodict.numerics.points import spread_out
from retrodict.numerics.rows import take
from retrodict.priors.prior import Values
from retrodict.problem.settings import as_tuple
from retrodict.surrogate.acquisition import Planner, informative, initial_design, query_by_committee


def batch_size(matched: MatchedRuns) -> int:
    """More than the emulator engine asks for at once, since each round here costs the user's attention."""
    return 8 * max(len(matched.values), 2)


def first_batch(matched: MatchedRuns, rng: Generator) -> dict[str, np.ndarray]:
    """The rows that would complete runs which the table has, or failing that new runs over the prior."""
    query, rows, count = matched.query, matched.query.rows, batch_size(matched)
    partial = np.setdiff1d(np.arange(rows.num_runs), matched.complete_runs)
    if len(partial) < 2:
        z = matched.prior.sample(rng, count) if rows.num_runs else initial_design(matched.scorer, count, rng)
        return _new_runs(matched, z)
    ranks = np.column_stack([np.unique(column[partial], return_inverse=True)[1] for column in rows.values.values()])
    runs = partial[spread_out(ranks / (ranks.max(0) + 1), [len(partial) // 2], 2 * count)]
    lacking = np.isnan(query.pivot(np.zeros(len(rows.run)), runs))
    return _rows(matched, take(rows.values, runs), lacking)


def next_batch(
    matched: MatchedRuns, planner: Planner, z: Floats, population: Floats, unexplored: bool
) -> dict[str, np.ndarray]:
    """At the modes, over the posterior `z`, and over the wider `population` where it may yet move."""
    emulation, count, values = planner.emulation, batch_size(matched), matched.prior.values(z)
    fixed = [candidate.z[None] for candidate in (planner.candidates[0], *planner.unresolved_modes[:2])]
    for name, column in matched.good_values.items():
        ends = [values[name].argmin(), values[name].argmax()]
        fixed.append(z[ends][(values[name][ends] < column.min()) | (values[name][ends] > column.max())])
    fixed.append(query_by_committee(emulation, population, count // 2, planner.rng))
    fixed.append(planner.explore(count // 2 if unexplored else 0))
    near = informative(emulation, np.concatenate(fixed), z, max(count // 3, sum(map(len, fixed))))
    return _new_runs(matched, informative(emulation, near, np.concatenate([population, z]), count))


def _new_runs(matched: MatchedRuns, z: Floats) -> dict[str, np.ndarray]:
    values = matched.prior.values(z)
    points = np.unique(np.column_stack([shortened(values[name]) for name in matched.values]), axis=0)
    wanted = np.ones((len(points), matched.query.size), bool)
    return _rows(matched, dict(zip(matched.values, points.T, strict=True)), wanted)


def _rows(matched: MatchedRuns, values: Values, wanted: np.ndarray) -> dict[str, np.ndarray]:
    """A row wherever `wanted` (run, point) holds, with the table's own headers in its order, ready to append."""
    settings, headers, (run, point) = matched.settings, matched.contents.headers, np.nonzero(wanted)
    columns = take(values, run) | take(matched.query.points, point)
    columns |= dict.fromkeys(as_tuple(settings.outputs), np.full(len(run), np.nan))
    columns = {settings.header(name): column for name, column in columns.items()}
    spelt = {header.casefold(): header for header in columns}
    ordered = {}
    for header in headers:
        name = header if header in columns else spelt.get(header.casefold(), "")
        is_own = name == header or name not in headers
        ordered[header] = columns.pop(name) if is_own and name in columns else np.full(len(run), np.nan)
    return ordered | columns
