"""The tables that a simulator is given, one for each run.

A model may step, convolve or sum along its rows, so it gets the user's tables whole and in order. Repeated and unread
rows are left out only where trial runs show that each output depends on its own row alone.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from retrodict.inference.model import Scope
from retrodict.likelihood.signature import Probe, distinct_points
from retrodict.models.simulator.arguments import Arguments, RunLayout, RunPlan
from retrodict.models.simulator.rows.input_points import InputPoints
from retrodict.models.simulator.rows.placement import Placement, RowSource
from retrodict.models.simulator.rows.trials import TrialRuns
from retrodict.models.simulator.sequence import axis_of, distinct, is_same, joined, rows_of, size_of, sorted_by_time
from retrodict.models.simulator.workers.pool import WorkerPool
from retrodict.numerics.rows import Columns, distinct_rows
from retrodict.priors.prior import Values
from retrodict.problem.dataset import Dataset, is_missing

RowPolicy: TypeAlias = Literal["auto", "kept", "all", "distinct"]
"""`[model] rows`."""
CLOCK = ":clock"


@dataclass(frozen=True, eq=False)
class _Claim:
    """Some of a probe's points are some of a source's rows."""

    probe: int
    points: np.ndarray
    source: int
    rows: np.ndarray


@dataclass(frozen=True, eq=False)
class _Part:
    """One group's rows of a source."""

    number: int
    source: RowSource
    members: np.ndarray


class LayoutPlanner:
    """For some probes, beside the tables that the scope was fitted to."""

    def __init__(
        self, arguments: Arguments, rows: RowPolicy, scope: Scope, probes: Sequence[Probe], pool: WorkerPool
    ) -> None:
        self.arguments, self.rows, self.probes, self.prior, self.pool = arguments, rows, probes, scope.prior, pool
        self.inputs = InputPoints(arguments.columns.values(), scope.prior.inputs)
        self.sources: list[RowSource] = []
        self._claims: list[_Claim] = []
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
        tables = [rows_of(points, members) for members in np.split(order, np.cumsum(np.bincount(group_of))[:-1])]
        return RunLayout(tables, [np.argsort(order)[place] for place in places], is_compact=True)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the compact tables are the user's own, so that there is nothing to check."""
        compact = self.compact.tables if self.sources else []
        return len(compact) == len(self._groups) and all(
            len(parts) == 1 and self._is_whole(parts[0].source) and is_same(table, parts[0].source.table)
            for parts, table in zip(self._groups, compact, strict=True)
        )

    def _is_whole(self, source: RowSource) -> bool:
        lacks_rows = source.around is not None or source.gaps or self.inputs.added_to(source.table) is not source.table
        return not (lacks_rows or source.is_asked)

    def layout(self, values: Values, *, is_posterior: bool) -> tuple[RunLayout, int]:
        """From trial runs at some of the draws, and their cost in model runs. Raises ProblemError if none is right."""
        if self.is_plain:
            return self.compact, 0
        used = sorted({self.arguments.outputs.index(probe.output) for probe in self.probes})
        trials = TrialRuns(self.arguments, self.prior, self.pool, values, used, is_posterior)
        return self._choose(trials), -(-trials.num_runs // len(self.compact.tables))

    def _choose(self, trials: TrialRuns) -> RunLayout:
        wanted = {claim.source for claim in self._claims}
        groups = [parts for parts in self._groups if any(part.number in wanted for part in parts)]
        widest = [[self._widest(part.source) for part in parts] for parts in groups]
        # Tables end to end, or with replicates, are out of order for a solver that would take one as it should be.
        candidates = (
            [joined(*widest[0]), self.compact.tables[0], sorted_by_time(distinct(widest[0][0]))] if groups else []
        )
        if not trials.choose_draw(candidates) or all(map(trials.is_pointwise, widest)):
            return self.compact
        tables: list[Columns] = []
        found, num_rows = [np.zeros(size_of(source.table), int) for source in self.sources], 0
        for parts in groups:
            placement = Placement(trials, self.inputs, self.rows == "auto", [part.source for part in parts])
            starts: dict[int, int] = {}
            for part, owner, index in zip(parts, placement.owners, placement.indices, strict=True):
                if part.number in wanted:
                    if owner not in starts:
                        starts[owner], num_rows = num_rows, num_rows + size_of(placement.tables[owner])
                        tables.append(placement.tables[owner])
                    found[part.number][part.members] = starts[owner] + index
        places = [np.zeros(probe.size, int) for probe in self.probes]
        for claim in self._claims:
            places[claim.probe][claim.points] = found[claim.source][claim.rows]
        return RunLayout(tables, places, is_compact=False)

    def _widest(self, source: RowSource) -> Columns:
        table = source.around or source.table
        return self.inputs.added_to(table) or table

    @cached_property
    def _groups(self) -> list[list[_Part]]:
        """For each group that has a run of its own, its part of each source."""
        tables = [source.table for source in self.sources] + [source.around or source.table for source in self.sources]
        codes = distinct_rows([(table, size_of(table)) for table in tables], self.arguments.splitting)[1]
        groups: dict[int, list[_Part]] = {}
        for number, source in enumerate(self.sources):
            around = _members(codes[len(self.sources) + number])
            for group, members in _members(codes[number]).items():
                groups.setdefault(group, []).append(_Part(number, source.part(members, around[group]), members))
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
            for source, positions in self._parts(dataset, block, list(at_rows.values())) if at_rows else ():
                for key in at_rows.keys() & numbers.keys():
                    points = np.flatnonzero(np.isin(at_rows[key], positions))
                    rows = np.searchsorted(positions, at_rows[key][points])
                    self._claims.append(_Claim(numbers[key], points, len(self.sources), rows))
                self.sources.append(source)
        claimed = {claim.probe for claim in self._claims}
        for number, probe in enumerate(self.probes):
            if number not in claimed and probe.size:
                every, table = np.arange(probe.size), {name: probe.points[name] for name in self.arguments.conditions}
                self._claims.append(_Claim(number, every, len(self.sources), every))
                clock = next((probe.beside[d.clock] for d in scope.datasets[:1] if d.clock in probe.beside), None)
                self.sources.append(
                    RowSource(probe.place, table, np.ones(probe.size, bool), is_asked=True, clock=clock)
                )

    def _add_clock(self) -> None:
        """Where the model takes no column that the rows advance along, one that it does not take can place them."""
        if not self.sources or axis_of(self.sources[0].table) or self.inputs.names:
            return
        clocks = [source.clock for source in self.sources]
        if all(clock is not None for clock in clocks) and not any(source.around for source in self.sources):
            pairs = zip(self.sources, clocks, strict=True)
            self.sources = [
                replace(source, table={**source.table, CLOCK: np.asarray(clock)}) for source, clock in pairs
            ]

    def _parts(
        self, dataset: Dataset, block: int, read: Sequence[np.ndarray]
    ) -> Iterator[tuple[RowSource, np.ndarray]]:
        """The dataset's first table and each that `update` added, with the positions of their rows in the dataset."""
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
            source = RowSource(
                f"[[data]] {block + 1} ({dataset.label})",
                rows_of(columns, positions),
                is_read[positions],
                gaps=[
                    f"{name} is empty in row {dataset.rows[i]}"
                    for i in gaps[:1]
                    for name in columns
                    if lacking[name][i]
                ],
                is_update=start in dataset.updates,
                clock=dataset.columns[dataset.clock][positions] if dataset.clock else None,
            )
            if dataset.unfiltered and not start and self.rows != "kept":
                wide, kept = dataset.unfiltered["columns"], dataset.unfiltered["kept"][positions]
                complete = np.flatnonzero(~np.any([is_missing(wide[name]) for name in columns], axis=0))
                around = {name: wide[name][complete] for name in columns}
                source = replace(source, around=around, within=np.searchsorted(complete, kept))
            yield source, positions


def _is_at(probe: Probe, columns: Columns) -> bool:
    """Whether it asks at the rows themselves, unlike `u(t=0)`."""
    return all(name in columns and np.array_equal(x, columns[name]) for name, x in probe.points.items())


def _members(codes: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(codes, kind="stable")
    groups, starts = np.unique(codes[order], return_index=True)
    return dict(zip(groups.tolist(), np.split(order, starts[1:]), strict=True))
