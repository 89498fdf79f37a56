"""What the likelihood knows of a model: named outputs as functions of conditions and parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Array, Namespace
from retrodict.numerics.rows import Columns, distinct_rows
from retrodict.priors.prior import Values

Forward: TypeAlias = Callable[[Values, Namespace], list[Array]]
"""From values with one leading axis of draws to one (draw, point) array per probe. A failed run is NaN throughout."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    outputs: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    """What an output is a function of: coordinates first, then any other columns that the model needs."""
    parameters: frozenset[str] = frozenset()
    """The parameters that a run depends on. Any other is applied afterwards, at no cost."""
    text_conditions: frozenset[str] = frozenset()
    domain: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    experiments: str | None = None


@dataclass(frozen=True, eq=False)
class Probe:
    """A request for one output, or a derivative of it, at some points."""

    output: str
    orders: tuple[int, ...]
    """How often it is differentiated in each of the model's conditions."""
    points: Columns
    """A column for each of the model's conditions."""
    size: int
    place: str
    """Who asks, for messages."""
    rows: np.ndarray | None = None
    """The row of the user's table that each point comes from, for messages."""
    beside: Columns = field(default_factory=dict)
    """The other columns of the table that asks, if it asks at its own rows."""

    def locate(self, index: int) -> str:
        return self.place if self.rows is None else f"{self.place}, row {self.rows[index]}"


def distinct_points(
    probes: Sequence[Probe], conditions: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The probes' points without repeats, in order of first appearance, and where each probe's points lie in them."""
    return distinct_rows([(probe.points, probe.size) for probe in probes], conditions)
