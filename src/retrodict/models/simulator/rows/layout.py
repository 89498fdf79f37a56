"""The tables that a simulator is given, one for each run.

A model may step, convolve or sum along its rows, so it gets the user's tables whole and in order. Repeated and unread
rows are left out only where trial runs show that each output depends on its own row alone.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from retrodict.inference.model import Scope
from retrodict.likelihood.signature import Probe, distinct_points
from retrodict.models.simulator.arguments import Arguments, RunLayout, RunPlan
from retrodict.models.simulator.rows.input_points import InputPoints
from retrodict.models.simulator.rows.placement import CLOCK, Placement, RowSource
from retrodict.models.simulator.rows.trials import TrialRuns
from retrodict.models.simulator.sequence import axis_of, distinct, is_same, sorted_by_time
from retrodict.models.simulator.workers.pool import WorkerPool
from retrodict.numerics.rows import Columns, distinct_rows, joined, members, size_of, take
from retrodict.priors.prior import Values
from retrodict.problem.dataset import Dataset, is_missing

RowPolicy: TypeAlias = Literal["auto", "kept", "all", "distinct"]
"""`[model] rows`."""


class LayoutPlanner:
    """Chooses the tables for some probes, beside those that the scope was fitted to."""

    def __init__(
        self, arguments: Arguments, rows: RowPolicy, scope: Scope, probes: Sequence[Probe], pool: WorkerPool
    ) -> None:
        self.arguments, self.rows, self.probes, self.prior, self.pool = arguments, rows, probes, scope.prior, pool
        self.inputs = InputPoints(arguments.columns.values(), scope.prior.inputs)
        self.sources: list[RowSource] = []
        self._num_ids = 0
        self._ids = [np.zeros(0, int) for _ in probes]
        """For each probe, the id of the row that each of its points is."""
        if arguments.columns and rows != "distinct":
            self._gather(scope)
            self._add_clock()

    def plan(self, layout: RunLayout) -> RunPlan:
        return RunPlan(self.arguments, self.probes, self.prior, layout)

    @cached_property
    def compact(self) -> RunLayout:
        """Each distinct point once, in order of first appearance."""
        points, places = distinct_points(self.probes, self.arguments.conditions)
        _, (group_of,) = distinct_rows([(points, size_of(points))], self.arguments.splitting)
        order = np.argsort(group_of, kind="stable")
        tables = [take(points, own) for own in members(group_of).values()] or [points]
        return RunLayout(tables, [np.argsort(order)[place] for place in places], is_compact=True)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the compact tables are the user's own, so that there is nothing to check."""
        compact = self.compact.tables if self.sources else []
        return len(compact) == len(self._groups) and all(
            len(group) == 1 and self._is_whole(group[0]) and is_same(table, group[0].table)
            for group, table in zip(self._groups, compact, strict=True)
        )

    def _is_whole(self, source: RowSource) -> bool:
        lacks_rows = source.around is not None or source.gap or self.inputs.added_to(source.table) is not source.table
        return not (lacks_rows or source.is_asked)

    def layout(self, values: Values, *, is_posterior: bool) -> tuple[RunLayout, int]:
        """From trial runs at some of the draws, and their cost in model runs. Raises ProblemError if none is right."""
        if self.is_plain or not any(source.is_wanted for source in self.sources):
            return self.compact, 0
        trials = TrialRuns(self.plan(self.compact), self.pool, values, is_posterior)
        return self._choose(trials), -(-trials.num_runs // len(self.compact.tables))

    def _choose(self, trials: TrialRuns) -> RunLayout:
        groups = [group for group in self._groups if any(source.is_wanted for source in group)]
        widest = [list(map(self._widest, group)) for group in groups]
        # Tables end to end, or with replicates, are out of order for a solver that would take one as it should be.
        candidates = [joined(widest[0]), self.compact.tables[0], sorted_by_time(distinct(widest[0][0]))]
        if not trials.choose_draw(candidates) or all(map(trials.is_pointwise, widest)):
            return self.compact
        tables: list[Columns] = []
        places, num_rows = np.zeros(self._num_ids, int), 0
        for group in groups:
            placement, starts = Placement(trials, self.inputs, self.rows == "auto", group), dict[int, int]()
            for source in (source for source in group if source.is_wanted):
                owner, index = placement.places[source]
                if owner not in starts:
                    starts[owner], num_rows = num_rows, num_rows + size_of(placement.tables[owner])
                    tables.append(placement.tables[owner])
                places[source.ids] = starts[owner] + index
        return RunLayout(tables, [places[ids] for ids in self._ids], is_compact=False)

    def _widest(self, source: RowSource) -> Columns:
        table = source.around or source.table
        return self.inputs.added_to(table) or table

    @cached_property
    def _groups(self) -> list[list[RowSource]]:
        """For each group that has a run of its own, its part of each source."""
        tables = [source.table for source in self.sources] + [source.around or source.table for source in self.sources]
        codes = distinct_rows([(table, size_of(table)) for table in tables], self.arguments.splitting)[1]
        groups: dict[int, list[RowSource]] = {}
        for number, source in enumerate(self.sources):
            around = members(codes[len(self.sources) + number])
            for group, own in members(codes[number]).items():
                groups.setdefault(group, []).append(source.part(own, around[group]))
        return [groups[group] for group in sorted(groups)]

    def _gather(self, scope: Scope) -> None:
        """The data's tables first, then the points that are asked for apart from them."""
        numbers = {id(probe): number for number, probe in enumerate(self.probes)}
        for block, dataset in enumerate(scope.datasets):
            at_rows = {
                id(probe): np.asarray(o.row_set.index)
                for o in scope.likelihood.observations
                for probe in o.probes.values()
                if o.block == block and _is_at(probe, o.row_set.columns)
            }
            asking = at_rows.keys() & numbers.keys()
            if at_rows and (sources := list(self._parts(dataset, block, list(at_rows.values()), bool(asking)))):
                for key in asking:
                    self._ids[numbers[key]] = self._num_ids + at_rows[key]
                self.sources += sources
                self._num_ids += len(dataset.rows)
        for number, probe in enumerate(self.probes):
            if len(self._ids[number]) < probe.size:
                ids = self._ids[number] = self._num_ids + np.arange(probe.size)
                table = {name: probe.points[name] for name in self.arguments.conditions}
                clock = next((probe.beside[d.clock] for d in scope.datasets[:1] if d.clock in probe.beside), None)
                is_read = np.ones(probe.size, bool)
                self.sources.append(RowSource(probe.place, table, ids, is_read, is_asked=True, clock=clock))
                self._num_ids += probe.size

    def _add_clock(self) -> None:
        """Where the model takes no column that the rows advance along, one that it does not take can place them."""
        if not self.sources or axis_of(self.sources[0].table) or self.inputs.names:
            return
        if all(source.clock is not None and not source.around for source in self.sources):
            self.sources = [replace(s, table={**s.table, CLOCK: np.asarray(s.clock)}) for s in self.sources]

    def _parts(self, dataset: Dataset, block: int, read: Sequence[np.ndarray], is_wanted: bool) -> Iterator[RowSource]:
        """The dataset's first table and each that `update` added."""
        columns = {name: dataset.columns[name] for name in self.arguments.conditions}
        lacking = {name: is_missing(column) for name, column in columns.items()}
        is_whole = ~np.any(list(lacking.values()), axis=0)
        is_read = np.isin(np.arange(len(is_whole)), np.concatenate(read))
        is_loose = np.any([np.zeros_like(is_whole), *(lacking[name] for name in self.arguments.splitting)], axis=0)
        bounds = sorted({0, *dataset.updates, len(is_whole)})
        for start, end in itertools.pairwise(bounds):
            positions = start + np.flatnonzero(is_whole[start:end])
            if not is_read[positions].any():
                continue
            last = start + np.flatnonzero(is_read[start:end])[-1]
            gaps = start + np.flatnonzero(~(is_whole | is_loose)[start:last])
            empty = (f"{name} is empty in row {dataset.rows[i]}" for i in gaps for name in columns if lacking[name][i])
            source = RowSource(
                f"[[data]] {block + 1} ({dataset.label})",
                take(columns, positions),
                self._num_ids + positions,
                is_read[positions],
                is_wanted=is_wanted,
                gap=next(empty, ""),
                is_update=start in dataset.updates,
                clock=dataset.columns[dataset.clock][positions] if dataset.clock else None,
            )
            if dataset.unfiltered and not start and self.rows != "kept":
                wide, kept = dataset.unfiltered["columns"], dataset.unfiltered["kept"][positions]
                complete = np.flatnonzero(~np.any([is_missing(wide[name]) for name in columns], axis=0))
                around = {name: wide[name][complete] for name in columns}
                source = replace(source, around=around, within=np.searchsorted(complete, kept))
            yield source


def _is_at(probe: Probe, columns: Columns) -> bool:
    """Whether it asks at the rows themselves, unlike `u(t=0)`."""
    return all(name in columns and np.array_equal(x, columns[name]) for name, x in probe.points.items())
