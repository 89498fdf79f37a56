"""The mesh at each refinement. Its layers end at the steps in the equations, and so move with the unknowns."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np

from retrodict.language.algebra import tangents
from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import ONE, Name, Node, is_call, symbols_in, walk
from retrodict.models.solver.finite_volume.axis import THINNEST_LAYER, MeshAxis, cuts_at
from retrodict.models.solver.finite_volume.mesh import Mesh
from retrodict.models.solver.finite_volume.reading import Reading
from retrodict.models.solver.finite_volume.scheme import Scheme
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.backend import Backend, Request
from retrodict.models.solver.shared.batch import SolveBatch, Staged, side_by_side
from retrodict.models.solver.shared.stages import Stage
from retrodict.models.solver.shared.switches import Switches

Axes: TypeAlias = tuple[MeshAxis, ...]
_FIRST_CELLS = {1: 64, 2: 24}  # Along each axis, by the number of axes.
_MOST_FIRST_CELLS = {1: 4096, 2: 96}
_WIDEST_CELL = 3  # On the first mesh, in units of w for a bell exp(-(x/w)^2).
_FEWEST_IN_LAYER = 16  # The error estimate also solves with a quarter as many.
MAX_CELLS_ALONG, _MAX_NUMBERS = 16_384, 200_000


class MeshBackend(Backend):
    meshed = True

    def __init__(self, scheme: Scheme, request: Request) -> None:
        super().__init__(form := scheme.form, request)
        self.scheme, self.reading = scheme, Reading(scheme, request.uses)
        # In 1D cells are cheap, and a tiny value seen in logs must stay positive.
        self.extrapolated = len(form.axes) == 2 and not self.in_logs and not scheme.is_high_order
        self.order = min(scheme.orders) + self.extrapolated
        self.steps = [
            Switches(() if axis in form.seamless else form.system.roots, axis, form, self.prior.inputs, kinks=False)
            for axis in form.axes
        ]
        self.further_stages: list[Stage] = []
        self._meshes: dict[Axes, Mesh] = {}

    def cuts(self, batch: SolveBatch) -> list[Floats]:
        """For each axis, (lane or 1, layer + 1)."""
        system, found = self.form.system, []
        for steps in self.steps:
            places = steps.places(batch)
            if not steps.symbols & {*system.parameters, *system.columns}:
                shares = np.unique(np.round((places[0] - steps.low) / (steps.high - steps.low), 13))
                shares = shares[(shares > THINNEST_LAYER) & (shares < 1 - THINNEST_LAYER)]
                places = steps.low + shares[None] * (steps.high - steps.low)
            found.append(cuts_at(steps.low, steps.high, places))
        return found

    def axes(self, cuts: Sequence[Floats], refinement: float) -> Axes:
        found = []
        for name, own, order in zip(self.form.axes, cuts, self.scheme.orders, strict=True):
            first = max(_FEWEST_IN_LAYER, _FIRST_CELLS[len(cuts)] // (num_layers := own.shape[1] - 1) // 8 * 8)
            first = max(first, self._cells_for_bells[name])
            found.append(
                MeshAxis(num_layers, max(order + 1, round(first * refinement)), order, name in self.form.seamless)
            )
        return tuple(found)

    @cached_property
    def _cells_for_bells(self) -> dict[str, int]:
        """Enough that none falls between the first cells, where no error estimate could see it."""
        form, found = self.form, {}
        exponents = [node.args[0] for node in walk(*form.system.roots) if is_call(node, "exp")]
        exponents = [node for node in exponents if not form.uses(node)]
        for axis in form.axes:
            seed: dict[Node, Node] = {Name(axis): ONE}
            bends = tangents(tangents(exponents, seed, or_differences=True), seed, or_differences=True)
            bends = [bend for bend in bends if symbols_in(bend).isdisjoint(form.system.coordinates)]
            sharpest = np.fmax.reduce(-side_by_side(Staged(bends).bind(self.request.typical)([])), None, initial=0.0)
            count = np.ptp(form.system.geometry.domain[axis]) * np.sqrt(sharpest / 2) / _WIDEST_CELL
            found[axis] = int(min(count, _MOST_FIRST_CELLS[len(form.axes)])) // 8 * 8
        return found

    def typical_axes(self, refinement: float) -> Axes:
        return self.axes(self.cuts(self.request.typical), refinement)

    def mesh(self, axes: Axes) -> Mesh:
        if axes not in self._meshes:
            self._meshes[axes] = Mesh(self.scheme, self.reading, axes, self.further_stages)
        return self._meshes[axes]

    def can_refine_to(self, refinement: float) -> bool:
        shape = [axis.size for axis in self.typical_axes(refinement)]
        small = max(shape) <= MAX_CELLS_ALONG and math.prod(shape) * len(self.form.components) <= _MAX_NUMBERS
        budget = costs.FINEST_FRONT if self.carries_fronts else costs.FINEST_MESH
        return small and super().can_refine_to(refinement) and self.seconds(refinement) < budget

    def describe(self, refinement: float) -> dict[str, Array]:
        cells = {name: axis.size for name, axis in zip(self.form.axes, self.typical_axes(refinement), strict=True)}
        return {"cells": cells, "order": min(self.scheme.orders)} | super().describe(refinement)


def as_extras(cuts: Sequence[Floats]) -> Floats:
    return side_by_side([part for own in cuts for part in (own, 1.0)])
