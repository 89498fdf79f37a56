"""What the solver and the B-PINNs have in common as models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError
from retrodict.inference.model import Model
from retrodict.language.arrays import Floats
from retrodict.likelihood.signature import Probe
from retrodict.models.equations.system import System


@dataclass(frozen=True, kw_only=True, eq=False)
class EquationModel(Model):
    system: System

    def contains(self, points: Floats) -> np.ndarray:
        return self.system.geometry.contains(points)

    def check(self, probes: Sequence[Probe]) -> None:
        """Refuse points outside the domain."""
        geometry = self.system.geometry
        for probe in probes:
            if any(probe.orders[len(geometry.domain) :]):
                raise ProblemError(f"{probe.place}: {probe.output} can be differentiated only in its coordinates.")
            if not (inside := geometry.contains(points := self.system.points(probe))).all():
                index = int(np.argmin(inside))
                place = ", ".join(f"{name} = {x:g}" for name, x in zip(geometry.domain, points[index], strict=True))
                ranges = ", ".join(f"{name} from {a:g} to {b:g}" for name, (a, b) in geometry.domain.items())
                raise ProblemError(
                    f"{probe.locate(index)}: {place} is outside the {'region' if geometry.region else 'domain'} "
                    f"({ranges}). Widen [model] domain, or leave the point out."
                )
