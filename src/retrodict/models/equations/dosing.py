"""`doses`: a table of dosing events in the layout of NONMEM (Beal, Sheiner, Boeckmann and Bauer)."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, did_you_mean, listing, located
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.parser import parse
from retrodict.language.tree import ONE, ZERO, Node, Number, symbols_in
from retrodict.numerics.rows import take
from retrodict.problem.dataset import ColumnKinds, Dataset, as_text, is_missing, joined, open_table, read_dataset
from retrodict.problem.problem import Problem, TableSource
from retrodict.problem.settings import as_tuple, from_mapping

DOSES = "[model] doses"
READING, DOSE, OTHER, RESET, RESET_AND_DOSE = range(5)
"""The values of EVID."""
MAX_DOSES = 100_000  # In one experiment.
_OPTIONAL = ("RATE", "CMT", "ADDL", "II", "SS", "EVID", "MDV", "DUR", "TINF")
_IGNORED = "C"  # As the first column's name and cell, it comments a row out.


@dataclass(frozen=True, eq=False, kw_only=True)
class _DoseKeys(TableSource):
    into: str | Sequence[str]
    lag: float | str | Sequence[float | str] | Mapping[str, float | str] = field(default_factory=dict)
    bioavailability: float | str | Sequence[float | str] | Mapping[str, float | str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Dosing:
    problem: Problem
    source: TableSource
    time: str
    into: Sequence[str]
    """The state of each CMT."""
    lags: Sequence[Node]
    shares: Sequence[Node]
    """The bioavailability of each."""

    @classmethod
    def of(
        cls, problem: Problem, stated: Mapping[str, Any], states: Sequence[str], coordinates: Sequence[str]
    ) -> "Dosing":
        keys = from_mapping(_DoseKeys, stated, DOSES)
        if len(coordinates) > 1:
            raise ProblemError(f"{DOSES} serves only ODEs. Write each dose as a jump, 'u += amount at t = time'.")
        if not (into := as_tuple(keys.into)):
            raise ProblemError(f"{DOSES} into is empty. Name the state that the doses go into.")
        for name in set(into) - set(states):
            raise ProblemError(f"{DOSES} into: {name!r} is not a state.{did_you_mean(name, states)}")

        def for_each(key: str, default: Node) -> list[Node]:
            with located(f"{DOSES} {key}"):
                trees = [default if x is None else _tree(problem, x) for x in _by_state(getattr(keys, key), into)]
                for name in symbols_in(*trees) & {*states, *coordinates}:
                    raise ProblemError(f"It cannot depend on {name}. Use parameters, constants and columns.")
                return trees

        source = TableSource(**{key.name: getattr(keys, key.name) for key in fields(TableSource)})
        return cls(problem, source, coordinates[0], into, for_each("lag", ZERO), for_each("bioavailability", ONE))

    @property
    def nodes(self) -> list[Node]:
        return [*self.lags, *self.shares]

    def shares_file(self, block: int) -> bool:
        """Whether a `[[data]]` block reads the same table."""
        one, other = self.source, self.problem.data[block]
        if all(isinstance(each.file, str | os.PathLike) for each in (one, other)):
            paths = {os.path.realpath(self.problem.path(each.file)) for each in (one, other)}
            return len(paths) == 1 and (one.sheet, one.table) == (other.sheet, other.table)
        return one.file is other.file

    def read(self, conditions: Sequence[str]) -> Dataset:
        """Every column is there and has no gaps, with CMT as a position in `into`, counted from 1.

        If the readings are in the same table, their rows are kept too, as those tell which came first.
        So are any of the equations' `conditions`, at the doses, to be checked against the readings'.
        """
        with located(DOSES):
            table = self._events(self.source, conditions, any(map(self.shares_file, range(len(self.problem.data)))))
            if not np.isin(table.columns["EVID"], [DOSE, RESET_AND_DOSE]).any():
                raise ProblemError(f"{table.label} holds no dose. Fill in AMT, or change `where`.")
            return table

    def with_more(self, doses: Dataset, more: TableSource, conditions: Sequence[str]) -> Dataset:
        """For `update`. Where one table holds readings and doses, a new one may hold doses too."""
        columns, label = {**self.source.columns, **more.columns}, self.problem.model.get("experiments")
        source = replace(self.source, file=more.file, sheet=more.sheet, table=more.table, columns=columns)
        if not ((doses.columns["EVID"] == READING).any() and self._has_amounts(source)):
            return replace(doses, updates=[len(doses.rows)])
        with located(DOSES):
            new = self._events(source, conditions, True)
            keys = list(filter(None, [label, self.time, "AMT", "CMT"]))
            before, after = (list(zip(*(as_text(x.columns[key]) for key in keys), strict=True)) for x in (doses, new))
            known = {dose for dose, amount in zip(before, doses.columns["AMT"], strict=True) if amount}
            for row in (row for row, dose in zip(new.rows, after, strict=True) if dose in known):
                raise ProblemError(f"Row {row} of {new.label} is a dose that the fit holds. Give only the new rows.")
        return joined(doses, new)

    def _has_amounts(self, source: TableSource) -> bool:
        try:
            open_table(replace(source, where=None), self.problem, self.problem.reaching([]).resolver(), ["AMT"])
        except ProblemError:  # Any other fault is met again when the readings are read.
            return False
        return True

    def _events(self, source: TableSource, conditions: Sequence[str], has_readings: bool) -> Dataset:
        table = self._read(source, conditions)
        is_kept = np.ones(len(table.rows), bool)
        if source.where and has_readings:
            rows, table = table.rows, self._read(replace(source, where=None), conditions)
            is_kept = np.isin(table.rows, rows)
        return self._completed(table, is_kept, conditions)

    def _read(self, source: TableSource, conditions: Sequence[str]) -> Dataset:
        resolver = self.problem.reaching([source.where or ""]).resolver()
        labels = list(filter(None, [self.problem.model.get("experiments")]))
        needed = [*labels, self.time, "AMT"]
        stated = open_table(source, self.problem, resolver, needed).headers
        headers = {header.upper() for header in stated if header not in source.columns.values()}
        present = [name for name in _OPTIONAL if name in headers or name in source.columns]
        others = [
            x for x in conditions if x not in (*needed, *_OPTIONAL) and (x.upper() in headers or x in source.columns)
        ]
        others += [_IGNORED] if stated[0] == _IGNORED and _IGNORED in headers else []
        if not labels and "ID" in headers:
            labels = present[:0] = ["ID"]
        kinds = ColumnKinds(groups=labels, labels=["CMT", *others], unbounded=[self.time])
        return read_dataset(source, self.problem, resolver, [*needed, *present, *others], kinds)

    def _completed(self, table: Dataset, is_kept: np.ndarray, conditions: Sequence[str]) -> Dataset:
        def refuse(faulty: np.ndarray, message: str) -> None:
            if faulty.any():
                raise ProblemError(f"Row {table.rows[faulty][0]} of {table.label} {message}")

        size, label = len(table.rows), self.problem.model.get("experiments")
        given = {name: table.columns.get(name, np.full(size, np.nan)) for name in ("AMT", *_OPTIONAL)}
        x = {name: np.nan_to_num(column) for name, column in given.items() if name != "CMT"}
        is_given = (x["AMT"] != 0) | (x["RATE"] != 0)
        kind = np.where(np.isnan(given["EVID"]), np.where(is_given, DOSE, READING), given["EVID"])
        refuse(~np.isin(kind, range(5)), "has an EVID that is not 0 to 4. Correct it.")
        kind = np.where((kind == READING) & (x["MDV"] != 0), OTHER, kind)
        kind = np.where(is_kept | (kind == READING), kind, OTHER)
        if _IGNORED in table.columns:
            is_ignored = as_text(table.columns[_IGNORED]) == _IGNORED
            kind, is_kept = np.where(is_ignored, OTHER, kind), is_kept & ~is_ignored
        acts, doses = ~np.isin(kind, [READING, OTHER]), np.isin(kind, [DOSE, RESET_AND_DOSE])
        refuse(is_kept & is_given & ~doses, "has an AMT or a RATE, but its EVID says that it is no dose. Correct one.")
        refuse(doses & np.isnan(given["AMT"]) & (x["RATE"] == 0), "is a dose with no AMT. Fill it in.")
        x = {name: np.where(doses, column, 0.0) for name, column in x.items()}
        for name in filter(None, [label, self.time]):
            refuse(acts & is_missing(table.columns[name]), f"has no {name}. Fill it in.")
        x["DUR"] = np.where(x["DUR"] != 0, x["DUR"], x["TINF"])
        x["RATE"] = np.where((x["RATE"] == -2) & (x["DUR"] > 0), 0.0, x["RATE"])
        refuse(x["RATE"] < 0, "has a negative RATE, for a rate that is modelled. Give the rate itself, or DUR.")
        for name in ("AMT", "ADDL", "II", "DUR"):
            refuse(x[name] < 0, f"has a negative {name}. Correct it.")
        has_both = (x["DUR"] > 0) & (x["RATE"] > 0)
        refuse(
            has_both & ~np.isclose(x["RATE"] * x["DUR"], x["AMT"], 0.01),
            "has a RATE and a DUR that disagree. Keep one.",
        )
        x["DUR"] = np.where(has_both, 0.0, x["DUR"])
        x["RATE"] = np.where(x["DUR"] > 0, x["AMT"] / np.where(x["DUR"] > 0, x["DUR"], 1), x["RATE"])
        refuse(~np.isin(x["SS"], range(3)), "has an SS that is not 0, 1 or 2. Correct it.")
        refuse((x["ADDL"] % 1 != 0) | (x["ADDL"] > MAX_DOSES), f"needs a whole ADDL, up to {MAX_DOSES:,}. Correct it.")
        is_constant = (x["AMT"] == 0) & (x["RATE"] > 0)
        refuse(is_constant & (x["SS"] == 0), "has a RATE but no AMT, so the infusion has no end. Fill it in.")
        refuse(((x["ADDL"] > 0) | ((x["SS"] > 0) & ~is_constant)) & (x["II"] == 0), "repeats with no II. Fill it in.")
        if not label and "ID" in table.columns and len(np.unique(table.columns["ID"][acts])) > 1:
            raise ProblemError(f'{table.label} doses several values of ID. Add experiments = "ID" to [model].')
        subjects = as_text(table.columns[label]) if label else np.full(size, "")
        refuse(
            _restarts(subjects, table.columns[self.time], kind),
            "starts the clock again. Let time run on, or give each occasion a label of its own.",
        )
        columns = {name: table.columns[name] for name in filter(None, [label, self.time])}
        columns |= {name: x[name] for name in ("AMT", "RATE", "DUR", "ADDL", "II", "SS")}
        for name in sorted({*conditions} & {*table.columns} - {*columns, *_OPTIONAL}):
            columns[name] = np.where(doses, table.columns[name], "" if is_text(table.columns[name]) else np.nan)
        places = self._places(given["CMT"], doses)
        refuse(
            doses & (places < 1), f"has a CMT that `into` does not cover. List a state for each: {listing(self.into)}."
        )
        return replace(table, columns=columns | {"CMT": places, "EVID": kind * 1.0})

    def _places(self, compartments: np.ndarray, doses: np.ndarray) -> Floats:
        """Each row's position in `into`, or 0. With no CMT it is the first, and a lone state serves a lone CMT."""
        names = as_text(compartments).tolist()
        known = {"": 1, "0": 1} | {str(index): index for index in range(1, len(self.into) + 1)}
        known |= {name: index for index, name in enumerate(self.into, 1)}
        stated = {name for name, is_dose in zip(names, doses, strict=True) if is_dose} - {"", "0"}
        if len(self.into) == len(stated) == 1 and not is_text(compartments):
            known |= dict.fromkeys(stated, 1)
        return np.array([known.get(name, 0) for name in names], float)

    def readings_in(self, block: int, dataset: Dataset, doses: Dataset) -> Dataset:
        """Rows of doses and other events are no readings, though they often hold a DV of 0."""
        if block >= len(self.problem.data):
            own = slice(doses.updates[-1], None)
        else:
            own = slice(None if self.shares_file(block) else 0)
        if not len(doses.rows[own]):
            self._check_listed(dataset, doses)
            return dataset
        if not (dropped := np.isin(dataset.rows, doses.rows[own][doses.columns["EVID"][own] > 0])).any():
            return dataset
        if dropped.all():
            raise ProblemError(
                f"[[data]] {block + 1}: every row of {dataset.label} is a dose or has MDV = 1. Add readings."
            )
        notes = [*dataset.notes, f"{dropped.sum():,} rows are doses or other events, and no readings."]
        return replace(dataset, columns=take(dataset.columns, ~dropped), rows=dataset.rows[~dropped], notes=notes)

    def _check_listed(self, dataset: Dataset, doses: Dataset) -> None:
        """A subject that the doses do not list is as often a label written in two ways as a placebo."""
        if (label := self.problem.model.get("experiments", "")) not in dataset.columns:
            return
        listed, read = (set(as_text(table.columns[label])) - {""} for table in (doses, dataset))
        if absent := sorted(read - listed):
            raise ProblemError(
                f"{DOSES}: {label} = {listing(absent, 6)} has readings in {dataset.label}, but no row among the doses "
                f"of {doses.label}, which lists {listing(sorted(listed), 6)}. Write each label the same way in both. "
                "For a subject who got no dose, as on placebo, add a row with an AMT of 0."
            )


def _restarts(subjects: np.ndarray, times: Floats, kind: Floats) -> np.ndarray:
    """The rows at which a subject's time steps back, for a reset or for a second course of doses and readings."""
    order, found = np.argsort(subjects, kind="stable"), np.zeros(len(times), bool)
    subjects, times, kind = subjects[order], times[order], kind[order]
    is_first = np.r_[True, subjects[1:] != subjects[:-1]]
    steps_back = np.r_[False, times[1:] < times[:-1]] & ~is_first
    starts = np.flatnonzero(is_first | steps_back)
    has_dose, has_reading = (
        np.logical_or.reduceat(np.isin(kind, x), starts) for x in ([DOSE, RESET_AND_DOSE], READING)
    )
    courses = starts[has_dose & has_reading]
    found[order] = steps_back & np.isin(kind, [RESET, RESET_AND_DOSE])
    found[order[courses[1:][subjects[courses[1:]] == subjects[courses[:-1]]]]] = True
    return found


def _by_state(given: Any, into: Sequence[str]) -> list[float | str | None]:
    if isinstance(given, Mapping):
        for name in set(given) - set(into):
            raise ProblemError(f"{name!r} gets no doses.{did_you_mean(name, into)} Name a state of `into`.")
        return [given.get(name) for name in into]
    if len(listed := as_tuple(given)) != len(into):
        raise ProblemError(f"`into` has {len(into)} entries. Say which state it is for, as in {{ {into[0]} = ... }}.")
    return list(listed)


def _tree(problem: Problem, stated: float | str) -> Node:
    if not isinstance(stated, str):
        return Number(float(stated))
    return problem.reaching([stated]).resolver().resolve(parse(stated))
