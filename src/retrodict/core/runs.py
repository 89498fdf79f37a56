"""What a target may offer beyond `Target`: runs that are already made. Engines ask with `isinstance`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from retrodict.core.prior import Values
from retrodict.language.arrays import Floats


@dataclass(frozen=True, eq=False)
class Runs:
    values: Values
    """Each of the model's parameters, (run, ...), in the user's units, since a run may lie outside the prior."""
    predictions: Floats
    """(run, term), as `Target.predict` gives them. A failed run is NaN."""


@runtime_checkable
class StoresRuns(Protocol):
    def stored_runs(self) -> Runs:
        """The runs at hand that cover every probe, in an order that does not depend on when they finished."""
        ...


@runtime_checkable
class Tabulated(StoresRuns, Protocol):
    """A target that can make no new run. `predict` interpolates, and `review` judges that and asks for more."""

    def levels(self) -> Mapping[str, Floats] | None:
        """The sorted values of each parameter, if the runs fill a grid. There `predict` gives the runs themselves."""
        ...

    def uncertainty(self, z: Floats) -> Floats | None:
        """(draw, term): the table's own uncertainty of the nearest run, if it has such a column."""
        ...
