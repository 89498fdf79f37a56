"""Blocks joined to a network: their residuals, and those residuals as linear functions of the output weights."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.program import Program
from retrodict.models.bpinn.all_weights.blocks import Block, Use
from retrodict.models.bpinn.all_weights.network import Network
from retrodict.models.bpinn.shared.jets import Jet
from retrodict.priors.prior import Prior, Values

Raw: TypeAlias = list[list[Array]]
"""For each block, the value (draw, row) of each of its uses."""
_BATCH_ENTRIES = 100_000


class Linear(NamedTuple):
    """A block's residual is near `constant + sum(slope * use)`, where the uses are taken without their offsets."""

    constant: Array
    slopes: list[Array]


@dataclass(frozen=True, eq=False)
class Rows:
    network: Network
    prior: Prior
    physics: Sequence[Block]
    readings: Sequence[Block]
    residual_sds: Floats
    """One for each block of physics."""

    @property
    def blocks(self) -> list[Block]:
        return [*self.physics, *self.readings]

    @property
    def num_physics_rows(self) -> int:
        return sum(block.row_set.size for block in self.physics)

    @property
    def batch_size(self) -> int:
        """So many draws at a time stay in the processor's cache."""
        size = self.network.num_output_weights
        return max(1, _BATCH_ENTRIES // ((len(self.inputs[()]) + size) * max(size, *self.network.widths)))

    @cached_property
    def inputs(self) -> Jet:
        wanted = [use.axes for block in self.blocks for use in block.uses.values()]
        points = np.concatenate([np.empty((0, len(self.network.centre))), *self._layout[0]])
        return self.network.inputs(points, [(), *wanted])

    @property
    def places(self) -> list[list[tuple[Use, slice]]]:
        """For each block, its uses and where their points lie in `inputs`."""
        return self._layout[1]

    @cached_property
    def _layout(self) -> tuple[list[Floats], list[list[tuple[Use, slice]]]]:
        sets, places, end = [], [], 0
        for block in self.blocks:
            seen: dict[bytes, slice] = {}
            for use in block.uses.values():
                if use.points.tobytes() not in seen:
                    seen[use.points.tobytes()] = slice(end, end := end + len(use.points))
                    sets.append(use.points)
            places.append([(use, seen[use.points.tobytes()]) for use in block.uses.values()])
        return sets, places

    def units(self, hidden: Array, xp: Namespace = np) -> Jet:
        return self.network.units(self.inputs, hidden, xp)

    def offset(self, use: Use) -> Floats:
        return self.network.offsets[use.outputs] * (not use.axes)

    def raw(self, units: Jet, output_weights: Array, xp: Namespace = np) -> Raw:
        """`output_weights` is (draw, weight), unit after unit, with the outputs' biases last."""
        matrix = output_weights.reshape(len(output_weights), -1, len(self.network.scales)) * self.network.scales

        def value(use: Use, place: slice) -> Array:
            own = xp.swapaxes(matrix, 1, 2)
            own = own[:, use.outputs] if np.ptp(use.outputs) else own[:, int(use.outputs[0]), None]
            total = (units[use.axes][:, place] * own[..., :-1]).sum(-1)
            return total if use.axes else total + own[..., -1] + self.offset(use)

        return [[value(*pair) for pair in pairs] for pairs in self.places]

    def evaluate(self, program: Program, index: int, values: Values, raw: Raw, xp: Namespace = np) -> list[Array]:
        """A program of one block. Each result is (draw or 1, row)."""
        row_set = self.blocks[index].row_set
        results = self.prior.evaluate(program, values, row_set.columns, raw[index], xp)
        return [xp.broadcast_to(x, np.broadcast_shapes(np.shape(x), (1, row_set.size))) for x in results]

    def residuals(self, values: Values, raw: Raw, xp: Namespace = np) -> list[Array]:
        return [
            self._in_sds(index, self.evaluate(block.residual_program, index, values, raw, xp)[0])
            for index, block in enumerate(self.blocks)
        ]

    def log_noise(self, values: Values, raw: Raw, xp: Namespace = np) -> Array:
        """The sum of the readings' log sds."""
        return sum(
            xp.log(self.evaluate(block.sd_program, index, values, raw, xp)[0]).sum(-1)
            for index, block in enumerate(self.readings, len(self.physics))
        )

    def linearise(self, values: Values, raw: Raw, xp: Namespace = np) -> list[Linear]:
        found = []
        for index, block in enumerate(self.blocks):
            constant, *slopes = (
                self._in_sds(index, x) for x in self.evaluate(block.slope_program, index, values, raw, xp)
            )
            for slope, value, use in zip(slopes, raw[index], block.uses.values(), strict=True):
                constant = constant - slope * (value - self.offset(use))
            found.append(Linear(constant, slopes))
        return found

    def matrices(self, linears: Sequence[Linear], units: Jet, xp: Namespace = np) -> list[Array]:
        """[A b] (draw, row, weight + 1) of each block that `linears` covers: its residuals are A @ weights + b."""
        count, _, width = units[()].shape
        num_outputs, found = len(self.network.scales), []
        for (constant, slopes), pairs, block in zip(linears, self.places, self.blocks, strict=False):
            of_units, of_biases = [np.zeros((1, 1, width, num_outputs))], [np.zeros((1, 1, num_outputs))]
            for slope, (use, place) in zip(slopes, pairs, strict=True):
                weight = slope[..., None] * np.diag(self.network.scales)[use.outputs]
                of_units.append(units[use.axes][:, place, :, None] * weight[:, :, None])
                of_biases += [] if use.axes else [weight]
            lead = (count, block.row_set.size)
            first, second = (reduce(operator.add, terms[1:] or terms) for terms in (of_units, of_biases))
            parts = [first.reshape(*first.shape[:2], -1), second, constant[..., None]]
            found.append(xp.concatenate([xp.broadcast_to(part, (*lead, part.shape[-1])) for part in parts], axis=-1))
        return found

    def _in_sds(self, index: int, x: Array) -> Array:
        return x / self.residual_sds[index : index + 1] if index < len(self.physics) else x
