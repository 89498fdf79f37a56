"""How much numerical error a prediction can bear. A fit checks only its readings, so each question is checked anew."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Probe
from retrodict.models.equations.geometry import Geometry
from retrodict.numerics.points import lattice

NUM_CHECKED = 8  # At which a prediction is checked. Each costs a solve at several refinements.


@dataclass(frozen=True)
class Allowance:
    """Shares of a point's posterior sd, and for where that is 0, of its value and of the range of its state."""

    sd: float
    value: float
    range: float

    def of(self, answers: Floats, elsewhere: Floats) -> Floats:
        """(point,), from (draw, point) at the asked points and at those of `range_probes`."""
        both = np.ma.masked_invalid(np.hstack([answers, elsewhere]))
        extent = float(np.ma.filled(np.ma.ptp(both) + 1e-6 * np.abs(both).max(), 0))
        own = np.ma.masked_invalid(answers)
        allowed = self.sd * own.std(0) + self.value * np.minimum(np.abs(own).mean(0), extent) + self.range * extent
        return np.ma.filled(allowed, np.inf) + 1e-300


AIM = Allowance(0.06, 2e-4, 1e-6)
LIMIT = Allowance(0.15, 0.0, 2e-3)
"""Past this a prediction is refused."""


def range_probes(probes: Sequence[Probe], geometry: Geometry) -> list[Probe]:
    """For each probe, one over the whole box up to its last time, which shows the range of its state."""
    found = []
    for probe in probes:
        box = dict(geometry.domain)
        if geometry.time:
            start, end = box[geometry.time]
            box[geometry.time] = (start, float(np.clip(np.max(probe.points[geometry.time]), start, end)))
        places = lattice([np.linspace(*ends, 6) for ends in box.values()])
        places = places[geometry.contains(places)]
        points = {name: np.repeat(column[:1], len(places)) for name, column in probe.points.items()}
        points |= dict(zip(box, places.T, strict=True))
        found.append(replace(probe, points=points, size=len(places), rows=None, timing=None))
    return found
