"""What the solvers for each kind of problem have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from retrodict.inference.model import Scope
from retrodict.language.arrays import Array
from retrodict.language.tree import Call, walk
from retrodict.models.solver.axis import Axis
from retrodict.models.solver.lanes import Ask, Lanes
from retrodict.models.solver.switches import Switches
from retrodict.models.solver.volumes import Scheme, Volumes

_FIRST_CELLS = {1: 64, 2: 24}
_FEWEST_IN_LAYER = 16
MAX_CELLS_ALONG, _LARGEST_BAND_MATRIX = 16_384, 30_000_000


class Plan(ABC):
    """A solver made ready for one scope. Doubling `refinement`, which starts at 1, divides its error by about four."""

    traceable = False
    carries_slopes = False
    """Whether a traced solve is to be differentiated forward, by `with_forward_slopes`."""
    floor = 0.1
    """Below this share of its size, a state's error is no longer held in proportion to it."""
    extrapolated = False
    """Whether to cancel the leading error with a mesh of half as many cells, after Richardson."""
    meshed = False
    """Whether the error comes from a mesh, so that finer costs much more and coarser is still a fair guess."""

    @abstractmethod
    def solve(self, lanes: Lanes, asks: Sequence[Ask], refinement: float) -> tuple[list[Array], np.ndarray]:
        """Each ask as (lane, point), NaN for a failed lane; and the lanes that were given up, not found impossible."""

    @abstractmethod
    def seconds(self, refinement: float) -> float:
        """A rough guess at the time that one lane of many takes. Nothing is timed, so that seeds repeat."""

    def fits(self, refinement: float) -> bool:
        """Whether that is within the limits."""
        return refinement <= 512

    def lanes_at_once(self, refinement: float) -> int:
        return 1

    def describe(self, refinement: float) -> dict[str, Array]:
        """The settings, for the summary."""
        return {}


class MeshPlan(Plan):
    """For a `Scheme`. `typical` are lanes at the middle of the prior, for estimates."""

    def __init__(self, scheme: Scheme, scope: Scope, typical: Lanes) -> None:
        self.scheme, self.form, self.typical = scheme, scheme.form, typical
        specs = [node for observation in scope.likelihood.observations for node in observation.spec.nodes]
        logs = [node for node in walk(*specs) if isinstance(node, Call) and node.function in ("log", "log2", "log10")]
        self.in_logs = bool(self.form.uses(*logs))
        self.meshed = bool(self.form.axes)
        # In 1D cells are cheap, and a tiny value seen in logs must stay positive.
        self.extrapolated = len(self.form.axes) == 2 and not self.in_logs
        self._steps = [
            Switches(scheme.roots, axis, self.form, scope.prior.inputs, kinks=False) for axis in self.form.axes
        ]

    def volumes(self, lanes: Lanes, refinement: float) -> Volumes:
        system, axes = self.form.system, []
        for steps in self._steps:
            places = steps.places(lanes)
            if not steps.symbols & {*system.parameters, *system.columns}:
                shares = np.unique(np.round((places[0] - steps.low) / (steps.high - steps.low), 13))
                places = (steps.low + shares[(shares > 1e-7) & (shares < 1 - 1e-7)] * (steps.high - steps.low))[None]
            first = max(_FEWEST_IN_LAYER, _FIRST_CELLS[len(self._steps)] // (places.shape[1] + 1) // 8 * 8)
            axes.append(Axis.cut_at(steps.low, steps.high, places, max(3, round(first * refinement))))
        return Volumes(self.scheme, lanes, axes)

    def extent(self, refinement: float) -> tuple[int, int]:
        """How many numbers make a lane's state, and the half-width of their Jacobian."""
        volumes = self.volumes(self.typical, refinement)
        return volumes.num_cells * volumes.num_components, volumes.band

    def fits(self, refinement: float) -> bool:
        size, band = self.extent(refinement)
        along = max(self.volumes(self.typical, refinement).shape, default=0)
        small = along <= MAX_CELLS_ALONG and size * (3 * band + 1) <= _LARGEST_BAND_MATRIX
        return small and super().fits(refinement) and (not self.meshed or self.seconds(refinement) < 5)

    def lanes_at_once(self, refinement: float) -> int:
        """Enough to spread the interpreter's overhead, and few enough to stay in the processor's cache."""
        size, band = self.extent(refinement)
        return int(np.clip(100_000 // (size * (band + 8)), 1, 1024))

    def describe(self, refinement: float) -> dict[str, Array]:
        shape = self.volumes(self.typical, refinement).shape
        return {"cells": dict(zip(self.form.axes, shape, strict=True))} if shape else {}
