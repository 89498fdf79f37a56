"""Before stored runs are served, a few are made again, since anything that the model reads may have changed."""

from collections.abc import Collection

from retrodict.errors import ProblemError
from retrodict.models.simulation.pool import Pool
from retrodict.models.simulation.repeats import Change, first_change
from retrodict.models.simulation.shelf import Shelf

TOLERANCE = 1e-7
"""Tight, since a false alarm costs only runs."""
FEWEST, MOST, SECONDS = 3, 32, 0.1
"""How many runs to repeat: as many as take that long, within limits."""


def confirm_stored_runs(shelves: Collection[Shelf], pool: Pool) -> bool:
    """Whether there are stored runs, and they hold. Those that do not are set aside, and stay in the store."""
    while any(shelves):
        if not (change := _change(shelves, pool)):
            return True
        if change.fails:
            raise ProblemError(
                f"[model] fails at a stored run that once worked: {change.message}. If the cause lies outside the "
                "model, mend it and repeat the command. If the model has changed, fit with --fresh."
            )
        for shelf in shelves:
            shelf.retire()
    return False


def adopt_runs_of_format_1(shelves: Collection[Shelf], pool: Pool) -> None:
    """Format 1 filed a callable's runs under a digest of its bytecode, so they are known only by what they give."""
    for shelf in shelves:
        for candidate in [] if shelf else shelf.unclaimed():
            if candidate and not _change([candidate], pool):
                shelf.take_over(candidate)
                break


def _change(shelves: Collection[Shelf], pool: Pool) -> Change | None:
    seconds = sum(shelf.seconds() or 0 for shelf in shelves)
    count = int(min(max(SECONDS / max(seconds, 1e-3 * len(shelves)), FEWEST), MOST))
    runs = [run for shelf in shelves for run in shelf.samples(count)]
    return first_change(pool, runs, TOLERANCE)
