"""Reference runs: made again, apart from the store, to tell whether a model still gives the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.simulator.workers.job import RunSpec
from retrodict.models.simulator.workers.pool import WorkerPool

NUM_REPEATS, RANDOM_SDS = 5, 10.0
"""A random model is judged by the scatter of so many runs. A t test then mistakes it for another once in 2,000."""
NUM_RETRIES = 2
"""Of a reference run that fails, since some models do now and then."""


@dataclass(frozen=True, eq=False)
class ReferenceRun:
    spec: RunSpec
    row: Floats
    outputs: Floats
    """(output, condition)"""
    note: str = ""

    @property
    def failure(self) -> str | None:
        """The cause, if it gave no number at all."""
        return None if np.isfinite(self.outputs).any() else self.note.partition("\n")[0] or "it gave no number"


def run_each(pool: WorkerPool, runs: Sequence[tuple[RunSpec, Floats]]) -> list[ReferenceRun]:
    """One run for each row, side by side."""
    made = {number: results for number, _, results in pool.run([(spec, row[None]) for spec, row in runs])}
    return [ReferenceRun(*run, made[i].values[0], made[i].notes.get(0, "")) for i, run in enumerate(runs)]


def repeat(pool: WorkerPool, *runs: ReferenceRun) -> list[ReferenceRun]:
    return run_each(pool, [(run.spec, run.row) for run in runs])


def tolerance_of(expected: Floats, relative: float) -> Floats:
    """A share of each value or, so that a large offset hides nothing, of its output's range; and room for rounding."""
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    extent = output_range(expected)
    return relative * np.where(extent > 0, np.minimum(sizes, extent), sizes) + 1e-14 * sizes.max(-1, keepdims=True)


def output_range(outputs: Floats) -> Floats:
    """(output, 1): the range of each over the conditions."""
    known = np.isfinite(outputs)
    highest, lowest = (np.max(way * outputs, -1, keepdims=True, where=known, initial=-np.inf) for way in (1, -1))
    return np.maximum(highest + lowest, 0)


def differs(found: Floats, expected: Floats, allowed: Floats) -> np.ndarray:
    """Where a number was expected, and something else was found."""
    with np.errstate(invalid="ignore"):
        return np.isfinite(expected) & ~(np.abs(found - expected) <= allowed)


def repeat_sd(pool: WorkerPool, run: ReferenceRun) -> Floats:
    """The sd (output, condition) between repeats of a run that was just made: zero unless the model is random."""
    (second,) = repeat(pool, run)
    if second.failure or np.array_equal(run.outputs, second.outputs, equal_nan=True):
        return np.zeros(run.outputs.shape)
    repeats = [run, second, *repeat(pool, *[run] * (NUM_REPEATS - 2))]
    return np.ma.masked_invalid([each.outputs for each in repeats]).std(0, ddof=1).filled(0)


def is_within_noise(found: Floats, expected: Floats, sds: Floats) -> bool:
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


def first_change(pool: WorkerPool, runs: Sequence[ReferenceRun], relative: float) -> Change | None:
    """Repeat the runs. A different answer counts before a failure."""
    failure, sds = None, dict[RunSpec, Floats]()
    for run, again in zip(runs, repeat(pool, *runs), strict=True):
        for _ in range(NUM_RETRIES):
            if again.failure and not failure:
                (again,) = repeat(pool, run)
        found, place = again.outputs, ", ".join(run.spec.assignments(run.row))
        if again.failure:
            failure = failure or Change(f"at {place}, {again.failure}", fails=True)
        elif (changed := differs(found, run.outputs, tolerance_of(run.outputs, relative))).any():
            if run.spec not in sds or not is_within_noise(found, run.outputs, sds[run.spec]):
                sds[run.spec] = repeat_sd(pool, again)
            if not is_within_noise(found, run.outputs, sds[run.spec]):
                output, point = np.argwhere(changed)[0]
                now, before = found[output, point], run.outputs[output, point]
                what = f"it gives {now:.9g} for {run.spec.outputs[output]} where it gave {before:.9g}"
                return Change(f"at {place}, {what}", fails=False)
    return failure
