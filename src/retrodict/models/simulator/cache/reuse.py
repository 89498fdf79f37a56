"""Before stored runs are served, a few are made again, since anything that the model reads may have changed."""

import itertools
from collections.abc import Collection

from retrodict.errors import ProblemError
from retrodict.models.simulator.cache.shelf import Shelf
from retrodict.models.simulator.workers.pool import Pool
from retrodict.models.simulator.workers.repeats import Change, KnownRun, first_change

TOLERANCE = 1e-7
"""Tight, since a false alarm costs only runs."""
FEWEST, MOST, SECONDS = 3, 32, 0.1
"""How many runs to repeat: as many as take that long, within limits."""
MOST_DONORS = 3


def confirm_stored_runs(shelves: Collection[Shelf], pool: Pool) -> None:
    """Runs that no longer hold are set aside, and stay in the store."""
    while any(shelves) and (change := _change(shelves, pool)):
        if change.fails:
            raise ProblemError(
                f"[model] fails at a stored run that once worked: {change.message}. If the cause lies outside the "
                "model, mend it and repeat the command. If the model has changed, fit with --fresh."
            )
        for shelf in shelves:
            shelf.retire()


def adopt_runs(shelves: Collection[Shelf], pool: Pool, *, of_format_1: bool) -> None:
    """Fill each empty shelf from one with more conditions, if runs at ours alone give the same there."""
    for shelf in shelves:
        for donor, index in [] if shelf else itertools.islice(shelf.donors(of_format_1=of_format_1), MOST_DONORS):
            runs = [KnownRun(shelf.request, run.row, run.outputs[:, index]) for run in donor.samples(FEWEST)]
            if len(donor) > FEWEST and not first_change(pool, runs, TOLERANCE):
                shelf.copy_from(donor, index)
                break


def _change(shelves: Collection[Shelf], pool: Pool) -> Change | None:
    seconds = sum(shelf.seconds() or 0 for shelf in shelves)
    count = int(min(max(SECONDS / max(seconds, 1e-3 * len(shelves)), FEWEST), MOST))
    runs = [run for shelf in shelves for run in shelf.samples(count)]
    return first_change(pool, runs, TOLERANCE)
