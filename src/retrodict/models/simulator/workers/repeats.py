"""Making runs again, apart from the store, and telling whether they give the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.simulator.workers.job import Outcomes, Request
from retrodict.models.simulator.workers.pool import Pool

MOST_REPEATS, RANDOM_SDS = 5, 10.0
"""A random model is judged by the scatter of so many runs. A t test then mistakes it for another once in 2,000."""


@dataclass(frozen=True, eq=False)
class KnownRun:
    request: Request
    row: Floats
    outputs: Floats
    """(output, condition)"""

    @property
    def place(self) -> str:
        return ", ".join(f"{name} = {value:.6g}" for name, value in zip(self.request.names, self.row, strict=True))


def run_each(pool: Pool, runs: Sequence[tuple[Request, Floats]]) -> list[Outcomes]:
    """One run for each row, side by side."""
    finished = dict(pool.run((index, request, row[None]) for index, (request, row) in enumerate(runs)))
    return [finished[index] for index in range(len(runs))]


def allowance(expected: Floats, relative: float) -> Floats:
    """A share of each value or, so that a large offset hides nothing, of its output's range; and room for rounding."""
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    extent = extent_of(expected)
    return relative * np.where(extent > 0, np.minimum(sizes, extent), sizes) + 1e-14 * sizes.max(-1, keepdims=True)


def extent_of(outputs: Floats) -> Floats:
    """(output, 1): the range of each over the conditions."""
    known = np.isfinite(outputs)
    highest, lowest = (np.max(way * outputs, -1, keepdims=True, where=known, initial=-np.inf) for way in (1, -1))
    return np.maximum(highest + lowest, 0)


def differs(found: Floats, expected: Floats, allowed: Floats) -> np.ndarray:
    """Where a number was expected, and something else was found."""
    with np.errstate(invalid="ignore"):
        return np.isfinite(expected) & ~(np.abs(found - expected) <= allowed)


def scatter(pool: Pool, run: KnownRun) -> Floats:
    """The sd (output, condition) between repeats of a run that was just made: zero unless the model is random."""
    repeats = [run.outputs, run_each(pool, [(run.request, run.row)])[0].values[0]]
    if not np.isfinite(repeats[1]).any() or np.array_equal(repeats[0], repeats[1], equal_nan=True):
        return np.zeros(run.outputs.shape)
    repeats += [each.values[0] for each in run_each(pool, [(run.request, run.row)] * (MOST_REPEATS - 2))]
    return np.ma.masked_invalid(repeats).std(0, ddof=1).filled(0)


def is_chance(found: Floats, expected: Floats, sds: Floats) -> bool:
    """Whether a random model's scatter explains the differences, each output's taken as a root mean square."""
    with np.errstate(invalid="ignore"):
        squares = np.where(np.isfinite(expected), (found - expected) ** 2, 0)
    return bool(sds.any() and (squares.mean(-1) <= 2 * RANDOM_SDS**2 * (sds**2).mean(-1)).all())


@dataclass(frozen=True)
class Change:
    """How a model no longer gives what it gave."""

    message: str
    fails: bool
    """Whether it gave no number at all, which may be no fault of the model's."""


def first_change(pool: Pool, runs: Sequence[KnownRun], relative: float) -> Change | None:
    """Repeat the runs. A different answer counts before a failure."""
    failure, sds = None, dict[Request, Floats]()
    for run, again in zip(runs, run_each(pool, [(run.request, run.row) for run in runs]), strict=True):
        for _ in range(2):  # Some models fail now and then.
            if not np.isfinite(again.values).any() and not failure:
                (again,) = run_each(pool, [(run.request, run.row)])
        found = again.values[0]
        if not np.isfinite(found).any():
            cause = again.notes.get(0, "").partition("\n")[0] or "it gave no number"
            failure = failure or Change(f"at {run.place}, {cause}", fails=True)
        elif (changed := differs(found, run.outputs, allowance(run.outputs, relative))).any():
            if run.request not in sds or not is_chance(found, run.outputs, sds[run.request]):
                sds[run.request] = scatter(pool, KnownRun(run.request, run.row, found))
            if not is_chance(found, run.outputs, sds[run.request]):
                output, point = np.argwhere(changed)[0]
                now, before = found[output, point], run.outputs[output, point]
                what = f"it gives {now:.9g} for {run.request.outputs[output]} where it gave {before:.9g}"
                return Change(f"at {run.place}, {what}", fails=False)
    return failure
