"""What a solve at the middle of the prior shows: the components' sizes and offsets, and the steps that it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.solver.stepping.records import NUM_STEPS, PEAKS
from retrodict.models.solver.stepping.tableaux import RODAS5P, TSIT5, Tableau
from retrodict.priors.prior import Values

USUAL_STEPS = 60  # Of the implicit method, before a trial has shown how many are needed.
_STILL, _LITTLE = 1e-13, 0.03  # A component has an offset if its range lies between these shares of its size.

Measure: TypeAlias = Callable[[Values, Floats], tuple[Floats, np.ndarray]]
"""From one draw and guessed sizes to the records of the experiments that were solved, and which were explicit."""


@dataclass(frozen=True, eq=False)
class Trial:
    sizes: Floats
    num_steps: float
    explicit_share: float = 0.0
    """Of those steps."""
    spreads: Floats | None = None
    """The range of each component that varies little about an offset, and infinity for the others."""
    offsets: Floats | None = None

    @classmethod
    def of(cls, measure: Measure, middle: Values, aside: Values | None, num_components: int) -> "Trial":
        """`aside` is a second draw, for a component that stands still at the first, as under an amplitude of zero."""
        for guess in (1.0, 1e-15):
            solved, is_explicit = measure(middle, np.full(num_components, guess))
            if (peaks := np.hsplit(solved[:, PEAKS:], 3)[0].max(0, initial=0)).any():
                break
        sizes = np.where(peaks > 0, peaks, peaks[peaks > 0].min(initial=1.0))
        offsets, spreads = _offsets(solved)
        if aside and (spreads < _STILL * np.abs(offsets)).any():
            spreads = np.maximum(spreads, _offsets(measure(aside, sizes)[0])[1])
        has_offset = (spreads > _STILL * np.abs(offsets)) & (spreads < _LITTLE * np.abs(offsets))
        ranges = np.where(has_offset, spreads, np.inf), np.where(has_offset, offsets, 0.0)
        if not len(solved):
            return cls(sizes, USUAL_STEPS, 0.0, *ranges)
        steps = solved[:, NUM_STEPS]
        return cls(sizes, steps.mean(), steps[is_explicit].sum() / steps.sum(), *ranges)

    @property
    def method(self) -> Tableau:
        return TSIT5 if self.explicit_share == 1 else RODAS5P


def _offsets(records: Floats) -> tuple[Floats, Floats]:
    """The middle of each component's values, and their widest range in any experiment."""
    _, lows, highs = np.hsplit(records[:, PEAKS:], 3)
    return ((lows + highs) / 2).sum(0) / max(len(records), 1), (highs - lows).max(0, initial=0)
