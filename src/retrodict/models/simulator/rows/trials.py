"""Trial runs that show how a simulator's output at one row depends on the other rows."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.simulator.arguments import RunPlan
from retrodict.models.simulator.sequence import distinct, first_matches, golden_sequence
from retrodict.models.simulator.workers import repeats
from retrodict.models.simulator.workers.pool import WorkerPool
from retrodict.numerics.rows import Columns, joined, size_of, take, thinned
from retrodict.priors.prior import Values
from retrodict.runtime.serialisation import fingerprint

TRIAL_DRAWS = 8
"""To choose from, since the model may fail at some."""
EXACT = 1e-7
"""Rows are merged or dropped only for a model that shows no more dependence than this."""
ROUGH = 2e-3
"""Before there is a posterior, less than this is put down to the tolerance of a solver inside the model."""
NUM_DRAWS, SHARE_OF_RANGE = 3, 0.1
"""In the posterior, a difference matters from this share of the range of so many draws: about 0.15 sd."""
SHARE_OF_ROWS = 0.4
"""That are run by themselves. They are spaced unevenly, so that their mean is not the table's."""


class TrialRuns:
    """At `values`, of which the first is the draw to try first. `used` are the outputs that matter, by number."""

    def __init__(self, plan: RunPlan, pool: WorkerPool, values: Values, is_posterior: bool) -> None:
        self.arguments, self.prior, self.pool = plan.arguments, plan.prior, pool
        self.used = np.flatnonzero(plan.needed.any(1))
        self.values = thinned(values, TRIAL_DRAWS)
        self.draws = list(range(size_of(self.values)))
        self.is_posterior = is_posterior and len(self.draws) >= NUM_DRAWS
        self._runs: dict[tuple[str, int], repeats.ReferenceRun] = {}
        self._repeat_sd = cache(partial(repeats.repeat_sd, pool))

    @property
    def num_runs(self) -> int:
        return len(self._runs)

    def run(self, table: Columns, draw: int = 0) -> repeats.ReferenceRun:
        key = (fingerprint(table), self.draws[draw])
        if key not in self._runs:
            spec, labels = self.arguments.spec(table, self.prior)
            (row,) = self.arguments.rows(take(self.values, [key[1]]), labels, self.prior)
            self._runs[key] = repeats.run_each(self.pool, [(spec, row)])[0]
        return self._runs[key]

    def outputs(self, table: Columns, draw: int = 0) -> Floats:
        return self.run(table, draw).outputs[self.used]

    def works(self, table: Columns, index: np.ndarray | slice = slice(None)) -> bool:
        return bool(np.isfinite(self.outputs(table)[:, index]).any(0).all())

    def choose_draw(self, tables: Sequence[Columns]) -> bool:
        """Move to a draw at which the model gives numbers for one of the tables. False if there is none."""
        for _ in self.draws:
            if any(np.isfinite(self.outputs(table)).any() for table in tables):
                return True
            self.draws = [*self.draws[1:], self.draws[0]]
        return False

    def is_pointwise(self, tables: Sequence[Columns]) -> bool:
        """Whether each output depends on its own row alone: some inner rows give the same by themselves, backwards."""
        table = joined(tables)
        whole, rows = self.outputs(table), distinct(table)
        allowed = repeats.tolerance_of(whole, EXACT)
        if not np.isfinite(whole).any() or not self._same(whole[:, first_matches(table, table)], whole, allowed, table):
            return False
        largest = np.argmax(np.nan_to_num(np.abs(whole[0, first_matches(table, rows)])))  # It may be a normaliser.
        inner = np.setdiff1d(np.arange(1, size_of(rows) - 1), largest)
        inner = inner[golden_sequence(size_of(rows))[inner] < SHARE_OF_ROWS][::-1]
        # The last row of several tables may be the only one with its setting.
        for chosen in [inner, [-1]] if len(inner) and len(tables) > 1 else [inner if len(inner) else [-1]]:
            found = first_matches(some := take(rows, chosen), table)
            if not self._same(self.outputs(some)[:, found], np.where(found >= 0, whole, np.nan), allowed, table):
                return False
        return True

    def agree(
        self, table: Columns, index: np.ndarray, other: Columns, other_index: np.ndarray, floor: float = 10 * EXACT
    ) -> bool:
        """Whether those rows of the other table give what these rows of the table give, as far as it matters."""
        expected, found = self.outputs(table)[:, index], self.outputs(other)[:, other_index]
        allowed = repeats.tolerance_of(self.outputs(table), floor)[:, index]
        if not repeats.differs(found, expected, allowed).any():
            return True
        if self.is_posterior:
            draws = [self.outputs(table, draw)[:, index] for draw in range(NUM_DRAWS)]
            allowed = allowed + SHARE_OF_RANGE * np.nan_to_num(np.ptp(draws, axis=0))
        else:
            allowed = allowed + ROUGH * repeats.output_range(self.outputs(table))
        return self._same(found, expected, allowed, table)

    def is_grid_independent(self, table: Columns) -> bool:
        """Whether leaving out rows after the first changes nothing, as for an adaptive solver."""
        size = size_of(table)
        kept = np.union1d(np.arange(0, size, 2), size - 1)
        return size < 3 or self.agree(table, kept, take(table, kept), np.arange(len(kept)))

    def is_causal(self, table: Columns) -> bool:
        """Whether outputs depend on no later row, unlike those that are centred, normalised or smoothed."""
        early = np.arange(size_of(table) * 2 // 3 or 1)
        return self.agree(table, early, take(table, early), early)

    def uses_step_size(self, table: Columns, axis: str) -> bool:
        """Whether it steps by the axis, not once for each row: then a row just after another changes nothing."""
        size, own = size_of(table), table[axis]
        index = np.sort(np.concatenate([np.arange(size), np.arange(0, size - 1, 2)]))
        is_added = np.append(False, np.diff(index) == 0)
        places = own[index] + 1e-6 * is_added * np.append(np.diff(own), 0)[index]
        refined = {**take(table, index), axis: places}
        return self.agree(table, np.arange(size), refined, np.flatnonzero(~is_added), floor=ROUGH)

    def _same(self, found: Floats, expected: Floats, allowed: Floats, table: Columns) -> bool:
        if not repeats.differs(found, expected, allowed).any():
            return True
        return repeats.is_within_noise(found, expected, self._repeat_sd(self.run(table))[self.used])
