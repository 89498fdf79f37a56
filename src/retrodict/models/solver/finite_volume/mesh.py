"""Choosing the mesh at each refinement level, and the method of lines on it."""

import numpy as np

from retrodict.inference.model import Scope
from retrodict.language.arrays import Array
from retrodict.models.solver.finite_volume.axis import THINNEST_LAYER, MeshAxis
from retrodict.models.solver.finite_volume.volumes import Scheme, Volumes
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import Backend
from retrodict.models.solver.shared.batch import SolveBatch
from retrodict.models.solver.shared.switches import Switches
from retrodict.models.solver.stepping.integration import TimeIntegration

_FIRST_CELLS = {1: 64, 2: 24}  # Along each axis, by the number of axes.
_FEWEST_IN_LAYER = 16  # The error estimate also solves with a quarter as many.
MAX_CELLS_ALONG, _LARGEST_BAND_MATRIX = 16_384, 30_000_000


class MeshBackend(Backend):
    meshed = True

    def __init__(self, scheme: Scheme, scope: Scope, typical: SolveBatch) -> None:
        super().__init__(form := scheme.form, scope, typical)
        self.scheme = scheme
        # In 1D cells are cheap, and a tiny value seen in logs must stay positive.
        self.extrapolated = len(form.axes) == 2 and not self.in_logs
        self._steps = [Switches(form.system.roots, axis, form, scope.prior.inputs, kinks=False) for axis in form.axes]

    def discretise(self, batch: SolveBatch, refinement: float) -> Volumes:
        system, axes = self.form.system, []
        for steps in self._steps:
            places = steps.places(batch)
            if not steps.symbols & {*system.parameters, *system.columns}:
                shares = np.unique(np.round((places[0] - steps.low) / (steps.high - steps.low), 13))
                shares = shares[(shares > THINNEST_LAYER) & (shares < 1 - THINNEST_LAYER)]
                places = steps.low + shares[None] * (steps.high - steps.low)
            first = max(_FEWEST_IN_LAYER, _FIRST_CELLS[len(self._steps)] // (places.shape[1] + 1) // 8 * 8)
            axes.append(MeshAxis.cut_at(steps.low, steps.high, places, max(3, round(first * refinement))))
        return Volumes(self.form, batch, self.scheme, axes)

    def can_refine_to(self, refinement: float) -> bool:
        mesh = self.discretise(self.typical, refinement)
        small = max(mesh.shape) <= MAX_CELLS_ALONG and mesh.size * (3 * mesh.band + 1) <= _LARGEST_BAND_MATRIX
        return small and super().can_refine_to(refinement) and self.seconds(refinement) < costs.FINEST_MESH

    def describe(self, refinement: float) -> dict[str, Array]:
        shape = self.discretise(self.typical, refinement).shape
        return {"cells": dict(zip(self.form.axes, shape, strict=True))} | super().describe(refinement)


class MethodOfLines(MeshBackend, TimeIntegration):
    """The method of lines: finite volumes in space, and the shared time stepper for the ODEs that they leave."""

    rescale_below = 0.1

    def __init__(self, scheme: Scheme, scope: Scope, typical: SolveBatch) -> None:
        super().__init__(scheme, scope, typical)
        self.floor = 1e-6 if self.in_logs else 0.1
