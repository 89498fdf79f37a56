"""Using runs that were made at other conditions, where some of those are the same as ours.

That is right only if a condition's outputs do not depend on which others are in the same run. It is wrong, for one,
if the first time is where an integration starts. So stored runs are made again in the new way first, and compared.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from retrodict.core.rows import distinct_rows
from retrodict.models.simulation.job import Outcomes, Request
from retrodict.models.simulation.shelf import Shelf

NUM_CHECKS = 3
TOLERANCE = 1e-6

Make = Callable[[Shelf, np.ndarray], np.ndarray]
"""Gives a shelf's (run, output, condition) for some rows, without any loan."""


class Loan:
    def __init__(self, own: Shelf, lender: Shelf, position: np.ndarray) -> None:
        """`position` is where each of our conditions lies among the lender's, or -1."""
        self.own, self.lender = own, lender
        self.shared, self.rest = np.flatnonzero(position >= 0), np.flatnonzero(position < 0)
        self._position = position[self.shared]
        columns = {name: column[self.rest] for name, column in own.request.columns.items()}
        self.rest_request = replace(own.request, columns=columns)
        """What is left to be run."""
        self._is_sound: bool | None = None

    @classmethod
    def find(cls, own: Shelf) -> "Loan | None":
        """From the shelf that shares most of our conditions."""
        offers = [(request, _positions(own.request, request)) for request in own.siblings()]
        best = max(offers, key=lambda offer: (offer[1] >= 0).sum(), default=None)
        return cls(own, own.sibling(best[0]), best[1]) if best and (best[1] >= 0).any() else None

    def fetch(self, rows: np.ndarray, horizon: int | None = None) -> tuple[np.ndarray, Outcomes]:
        """The rows that the lender has good outputs for, and those outputs at our conditions, NaN at the rest."""
        found, theirs = self.lender.fetch(rows, horizon)
        values = np.full((len(rows), *self.own.request.shape), np.nan)
        values[..., self.shared] = theirs.values[..., self._position]
        return found & np.isfinite(values[..., self.shared]).all((1, 2)), Outcomes(values, {}, theirs.seconds)

    def is_sound(self, make: Make) -> bool:
        """Our own runs are new or confirmed, so this also shows whether the model has changed since the lender's."""
        if self._is_sound is None:
            self._is_sound = self._check(make)
        return self._is_sound

    def _check(self, make: Make) -> bool:
        if len(self.lender) <= NUM_CHECKS:
            return False
        rows = np.array([run.row for run in self.lender.samples(NUM_CHECKS)])
        whole, pieced = make(self.own, rows), self.fetch(rows)[1].values
        if not _agree(whole[..., self.shared], pieced[..., self.shared]):
            return False
        return not len(self.rest) or _agree(whole[..., self.rest], make(self.own.sibling(self.rest_request), rows))


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.isfinite(first).any() and np.allclose(first, second, rtol=TOLERANCE, atol=0, equal_nan=True))


def _positions(ours: Request, theirs: Request) -> np.ndarray:
    kinds = [{name: column.dtype.kind for name, column in request.columns.items()} for request in (ours, theirs)]
    if kinds[0] != kinds[1]:
        return np.full(ours.shape[1], -1)
    tables = [(request.columns, request.shape[1]) for request in (theirs, ours)]
    _, (their_codes, our_codes) = distinct_rows(tables, list(ours.columns))
    position = np.full(max(their_codes.max(), our_codes.max()) + 1, -1)
    position[their_codes] = np.arange(len(their_codes))
    return position[our_codes]
