"""How readings are spread over panels: what lies along the horizontal axis, and what parts one curve from another."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import TypeVar

import numpy as np

from retrodict.errors import ProblemError, choices
from retrodict.inference.setup import Setup
from retrodict.language.functions import is_text
from retrodict.language.tree import Node, names_in
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import Columns, members, number_rows, size_of, take, thinned
from retrodict.problem.dataset import label_of
from retrodict.problem.settings import as_tuple
from retrodict.results.units import unit_of

MOST_POINTS = 2000  # In a panel, which keeps it small and quick to draw.
_MOST_ROWS, _MOST_OVERLAID, _MOST_SETTINGS = 50_000, 4, 12
Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Facet:
    """The rows of one panel."""

    columns: Columns
    """Those of the whole table."""
    along: str
    """The condition on the horizontal axis; empty if the rows are scattered over several."""
    series: Mapping[str, np.ndarray]
    """The rows of each curve, in order along that axis."""
    labels: Mapping[str, str]
    """The group or experiment, or any other setting that all its rows share."""
    title: str
    is_thinned: bool
    is_continuous: bool = True
    """Whether the model has values between the rows. It has none between groups, each at a dose of its own."""


def facets(columns: Columns, nodes: Sequence[Node], setup: Setup, overlay: bool = False) -> list[Facet]:
    """One for each group or experiment, unless `overlay`. A few settings of other conditions share a panel."""
    size = size_of(columns)
    rows = np.arange(size) if size <= _MOST_ROWS else np.sort(np.random.default_rng(0).permutation(size)[:_MOST_ROWS])
    used = {name: columns[name][rows] for name in names_in(*nodes) if name in columns}
    per = {setup.signature.experiments, *(parameter.per for parameter in setup.problem.parameters.values())}
    groups = [name for name in used if name in per]

    def num_settings(*names: str) -> int:
        return len(number_rows([used[name] for name in names], len(rows))[1])

    # What varies within groups comes before what only tells them apart, such as a subject's number or weight.
    counts = {name: (num_settings(*groups, name), num_settings(name)) for name in used if not is_text(used[name])}
    along = max(counts, key=counts.__getitem__, default="")
    scattered = [Facet(columns, "", {"": thinned(rows, MOST_POINTS)}, {}, "", size > MOST_POINTS)]
    is_continuous = bool(along) and counts[along][0] > num_settings(*groups)
    if not is_continuous:
        used, groups = {name: x for name, x in used.items() if name not in groups}, []
        along = max((name for name in counts if name in used), key=counts.__getitem__, default="")
    if not along or counts[along][1] < 2 or not np.isfinite(used[along]).any():
        return scattered
    parting: list[str] = []
    for name in [name for name in dict.fromkeys([*groups, *used]) if name != along]:
        # An experiment is named even where this table holds no other.
        if num_settings(*parting, name) > num_settings(*parting) or (name in groups and _has_others(setup, name)):
            parting.append(name)
    groups, others = [name for name in parting if name in groups], [name for name in parting if name not in groups]
    num_curves = -(-num_settings(*parting) // num_settings(*groups))
    if num_curves > _MOST_SETTINGS or (others and num_settings(*parting) > len(rows) / 3):
        return scattered
    outer = [] if overlay else parting if num_curves > _MOST_OVERLAID else groups
    inner, found = [name for name in parting if name not in outer], []
    for panel in _parted(used, outer, np.flatnonzero(np.isfinite(used[along]))):
        curves = _parted(used, inner, panel[np.argsort(used[along][panel], kind="stable")])
        series = {_named(setup, used, inner, x[0]): rows[thinned(x, MOST_POINTS // len(curves) + 1)] for x in curves}
        labels = {name: label_of(used[name][panel[0]]) for name in outer}
        is_thinned = len(rows) < size or sum(map(len, series.values())) < len(panel)
        found.append(
            Facet(columns, along, series, labels, _named(setup, used, outer, panel[0]), is_thinned, is_continuous)
        )
    if len(at_rest := rows[~np.isfinite(used[along])]):
        found.append(Facet(columns, "", {"": thinned(at_rest, MOST_POINTS)}, {}, f"{along} = inf", False))
    return found


def facets_of(o: Observation, setup: Setup, overlay: bool = False) -> list[Facet]:
    return facets(o.row_set.columns, o.spec.signal, setup, overlay)


def _has_others(setup: Setup, name: str) -> bool:
    tables = [dataset.columns[name] for dataset in setup.datasets if name in dataset.columns and len(dataset.rows)]
    return len({label_of(column[0]) for column in tables}) > 1


def _parted(columns: Columns, names: Sequence[str], rows: np.ndarray) -> list[np.ndarray]:
    codes = number_rows([columns[name][rows] for name in names], len(rows))[0]
    parts = [rows[own] for own in members(codes).values()]
    return sorted(parts, key=lambda own: [natural_order(columns[name][own[0]]) for name in names])


def natural_order(label: str | float) -> list[str | float]:
    """A key that puts A2 before A10."""
    if not isinstance(label, str):
        return [label]
    return [float(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", label))]


def _named(setup: Setup, columns: Columns, names: Sequence[str], row: int) -> str:
    """Text names itself, but a number needs its column's name."""
    cells = take({name: columns[name] for name in names}, row).items()
    return ", ".join(
        str(x) if isinstance(x, str) else f"{name} = {x:.6g} {unit_of(setup.problem, name)}".rstrip()
        for name, x in cells
    )


def chosen(every: Mapping[Item, list[Facet]], groups: object, most: int) -> tuple[dict[Item, list[Facet]], str]:
    """Those of the groups named, if any are; up to `most` in all, taken in turn. And a sentence on any left out."""
    if wanted := [label_of(label) for label in as_tuple(groups)]:
        known = {label for some in every.values() for facet in some for label in facet.labels.values()}
        for label in wanted:
            if label not in known:
                hint = choices(label, sorted(known)) if known else " This plot has no groups."
                raise ProblemError(f"There is no group or experiment {label!r}.{hint}")
        every = {key: [f for f in some if set(f.labels.values()) & set(wanted)] for key, some in every.items()}
    kept = set(islice(filter(None, chain.from_iterable(zip_longest(*every.values()))), most))
    total = sum(map(len, every.values()))
    note = f" {most} of {total:,} panels are shown; the figures command draws more." if total > most else ""
    return {key: shown for key, some in every.items() if (shown := [f for f in some if f in kept])}, note
