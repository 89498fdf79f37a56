"""A semi-discrete system as a pipeline of stages, each of which computes the same trees at each of its points.

A stage's inputs are weighted sums of what came before it. The trees do not depend on the mesh, which is only data, so
one compiled program serves every refinement. An ODE is the case of one point and no sums.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from retrodict.language.tree import Name, Node

Sparse: TypeAlias = Any
"""A SciPy array in compressed rows."""
MAX_ITERATIONS, SETTLED = 60, 1e-9  # Of a stage that iterates, and the relative change at which it stops.
SINCE = Name("jump:since")
"""The time up to which jumps have been made."""


@dataclass(frozen=True, eq=False)
class Stage:
    """Its trees use the time, these inputs and, if its points are the cells, the components there."""

    results: Sequence[Node]
    gathered: Sequence[Node] = ()
    """Sums over the buffer, which holds the state and then the results of each stage, point after point."""
    placed: Sequence[Node] = ()
    """Sums over the lane's extras, which do not change in time: the point's coordinates and the width of its cell."""
    guesses: Mapping[Node, Node] = field(default_factory=dict)
    """For a fixed-point iteration, a name for the last value of each result, and the input that it starts from."""
    residuals: Sequence[Node] = ()
    """What such an iteration makes zero, in those names. Its switches are the equations', unlike the results'."""
    tests: Sequence[Node] = ()
    """Those that trigger jumps. Steps must end wherever one changes."""

    @property
    def trees(self) -> list[Node]:
        return [*self.results, *self.residuals, *self.tests]


@dataclass(frozen=True, eq=False, kw_only=True)
class SemiDiscrete:
    """dy/dt = rates(t, y). The last stage of each pipeline but `read` gives a whole state."""

    first: Stage
    rates: Sequence[Stage]
    jump: Stage | None
    """The state after the jumps that fall after `SINCE`, up to the time."""
    read: Sequence[Stage]
    """It leaves in the buffer what the readings are interpolated from."""
    extras: Sequence[Node] = ()
    """Names for the first of the numbers that NumPy works out for each lane, such as the times of its jumps."""
    trigger: Stage | None = None
    variables: Mapping[str, Sequence[Node]] = field(default_factory=dict)
    """Names for what the stepper sets or reads in each lane, by their role. Those of one role lie side by side."""
    delayed: Mapping[Node, Node] = field(default_factory=dict)
    """The variables that are components at an earlier time, each with that of its rate."""
    delayed_components: Sequence[int] = ()

    @property
    def stages(self) -> list[Stage]:
        return list(dict.fromkeys([self.first, *self.rates, *filter(None, [self.jump, self.trigger]), *self.read]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Wiring:
    """What a mesh makes of the stages."""

    size: int
    """Of the state."""
    num_points: Mapping[Stage, int]
    offsets: Mapping[Stage, int]
    """Where each stage that feeds another has its results in the buffer."""
    stencils: Mapping[Stage, Mapping[Node, Sparse]]
    """For each input, (point, entry of the buffer or of the extras)."""

    @property
    def buffer_size(self) -> int:
        return max([self.size, *(at + self.num_points[s] * len(s.results) for s, at in self.offsets.items())])
