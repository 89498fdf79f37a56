"""What a model is: named outputs as functions of conditions and parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from retrodict.core.context import Context
from retrodict.core.finding import Finding
from retrodict.core.plain import State
from retrodict.core.rows import distinct_rows
from retrodict.language.arrays import Array, Namespace
from retrodict.language.tree import Node

if TYPE_CHECKING:
    from retrodict.core.prior import Values
    from retrodict.core.setup import Setup
    from retrodict.core.target import Target

Columns: TypeAlias = Mapping[str, np.ndarray]
"""Arrays of equal length, of floats or of text."""

Forward: TypeAlias = Callable[["Values", Namespace], list[Array]]
"""From values with one leading axis of draws to one (draw, point) array per probe. A failed run is NaN throughout."""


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


class Model(ABC):
    """Built as `Kind(problem)`, which checks `[model]`. Building runs no simulation and reads no data."""

    outputs: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    """What an output is a function of: coordinates first, then any other columns that the model needs."""
    parameters: frozenset[str] = frozenset()
    """The parameters that a run depends on. Any other is applied afterwards, at no cost."""
    text_conditions: frozenset[str] = frozenset()
    """The conditions that the model compares with quoted text."""
    domain: Mapping[str, tuple[float, float]] = {}
    experiments: str | None = None
    method: str | None = None
    """How equations are solved: "solver" or "pinn"."""
    findings: Sequence[Finding] = ()
    """About the model as stated, such as why it needs a B-PINN."""
    runs_user_code = False
    """If so, a stored posterior does not rebuild this model by itself."""

    @abstractmethod
    def at(self, probes: Sequence[Probe], setup: "Setup", context: Context) -> Forward:
        """Prepare to compute the probes. Raises ProblemError for points or derivatives that the model cannot give."""

    def check(self, probes: Sequence[Probe]) -> None:  # noqa: B027
        """Raise ProblemError for probes that the model can never answer, without solving or running anything."""

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Which points (point, coordinate) of the box `domain` belong to the model's region."""
        return np.ones(len(points), bool)

    def residuals(self) -> Mapping[str, Node]:
        """Each interior equation's label, and its left side less its right, with states as functions of `domain`."""
        return {}

    def target(self, setup: "Setup", context: Context) -> "Target":
        """What engines explore. A model with unknowns, checks or a cost of its own returns a subclass."""
        from retrodict.core.target import Target

        return Target(setup, context)

    def identity(self) -> State:
        """What changes the outputs but is not in the problem's text, such as a digest of the model's files."""
        return {}

    def state(self) -> State:
        """What the fit settled and `at` needs again after loading, such as a mesh size or a network."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027
        """Take back what `state` gave."""

    def close(self) -> None:  # noqa: B027
        """Stop workers and close files. The model may be used again afterwards."""


def distinct_points(
    probes: Sequence[Probe], conditions: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The probes' points without repeats, in order of first appearance, and where each probe's points lie in them."""
    return distinct_rows([(probe.points, probe.size) for probe in probes], conditions)
