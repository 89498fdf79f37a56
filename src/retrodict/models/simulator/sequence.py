"""Tables of conditions as sequences: the column that they advance along, and where one's rows lie in another."""

import numpy as np

from retrodict.language.functions import is_text
from retrodict.numerics.rows import Columns, distinct_rows, nearest, size_of, take

ROUNDING = 1e-9
"""Conditions closer than this, as a share of their size, were computed in different ways and are the same."""
EVENNESS = 0.01
"""Steps within this share of each other are equal, as times that were rounded for a file show them."""
ADVANCING, TIME_ADVANCING = 0.7, 0.5
"""An axis, or time, moves one way in at least this share of its steps. The rest may be returns to the start."""


def distinct(table: Columns) -> Columns:
    return distinct_rows([(table, size_of(table))], list(table))[0]


def is_same(table: Columns, other: Columns) -> bool:
    return all(np.array_equal(column, other[name]) for name, column in table.items())


def is_time(name: str) -> bool:
    return name.casefold() in ("t", "time")


def sorted_by_time(table: Columns) -> Columns:
    """By time, if it has that."""
    times = [column for name, column in table.items() if is_time(name)]
    return take(table, np.argsort(times[0], kind="stable")) if times else table


def snapped(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """With each value that differs from a known one only by rounding replaced by it."""
    if is_text(values) or is_text(known):
        return values
    levels = np.unique(known)
    closest = levels[nearest(levels, values)]
    allowed = np.minimum(ROUNDING * np.abs(closest), 1e-3 * np.diff(levels).min(initial=np.inf))
    return np.where(np.abs(values - closest) <= allowed, closest, values)


def codes_in(table: Columns, asked: Columns) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row of either, the same for rows that are alike."""
    asked = {name: snapped(column, table[name]) for name, column in asked.items()}
    own, theirs = distinct_rows([(table, size_of(table)), (asked, size_of(asked))], list(table))[1]
    return own, theirs


def first_matches(table: Columns, asked: Columns) -> np.ndarray:
    """For each asked row, the first like it in the table, or -1."""
    own, theirs = codes_in(table, asked)
    first = np.full(max(own.max(), theirs.max()) + 1, -1)
    first[own[::-1]] = np.arange(len(own))[::-1]
    return first[theirs]


def embeddings(table: Columns, asked: Columns) -> list[np.ndarray]:
    """Ways in which the asked rows are rows of the table. Where they are in doubt, the earliest and the latest."""
    own, theirs = codes_in(table, asked)
    if not np.isin(theirs, own).all():
        return []
    if (np.bincount(own)[theirs] == 1).all():
        return [first_matches(table, asked)]
    starts = np.flatnonzero(own[: max(len(own) - len(theirs) + 1, 0)] == theirs[0])
    for offset, code in enumerate(theirs):
        starts = starts[own[starts + offset] == code]
    if len(starts):
        chosen = starts[:1] if starts[0] == 0 and len(theirs) > 1 else np.unique(starts[[0, -1]])
        return [start + np.arange(len(theirs)) for start in chosen]
    earliest, latest = _subsequence(own, theirs), _subsequence(own[::-1], theirs[::-1])
    return [] if earliest is None or latest is None else [earliest, len(own) - 1 - latest[::-1]]


def _subsequence(own: np.ndarray, theirs: np.ndarray) -> np.ndarray | None:
    rest = enumerate(own.tolist())
    found = [next((index for index, code in rest if code == wanted), -1) for wanted in theirs.tolist()]
    return None if found[-1] < 0 else np.array(found)


def axis_of(table: Columns) -> tuple[str, int] | None:
    """The column that the rows advance along, such as time, and whether it rises (1) or falls (-1)."""
    found: list[tuple[bool, float, int, str, int]] = []
    for name, column in table.items():
        steps = np.zeros(0) if is_text(column) else np.sign(np.diff(column))
        steps = steps[steps != 0] if is_time(name) else steps
        way = 1 if steps.sum() >= 0 else -1
        if len(steps) and (share := float(np.mean(steps == way))) >= (TIME_ADVANCING if is_time(name) else ADVANCING):
            found.append((is_time(name), share, -len(found), name, way))
    return max(found)[3:] if found else None


def golden_sequence(count: int, start: float = 0.0) -> np.ndarray:
    """The low-discrepancy sequence (start + i * golden ratio) mod 1, which fills the unit interval without a period."""
    return (np.arange(count) * ((1 + 5**0.5) / 2) + start) % 1


def is_even(steps: np.ndarray) -> bool:
    return not len(steps) or bool(np.ptp(steps) <= EVENNESS * np.abs(steps).max())
