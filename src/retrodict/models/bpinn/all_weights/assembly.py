"""Assembly of blocks on a network: their residuals, and those residuals as linear functions of the output weights."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.program import Program
from retrodict.models.bpinn.all_weights.blocks import Block, Use
from retrodict.models.bpinn.all_weights.network import Perceptron
from retrodict.models.bpinn.shared.jets import Jet
from retrodict.priors.prior import Prior, Values

Raw: TypeAlias = list[list[Array]]
"""For each block, the value (draw, row) of each of its uses."""
BATCH_ENTRIES = 100_000  # So many stay in the processor's cache.


class Linear(NamedTuple):
    """A block's residual is near `constant + sum(partial * use)`, where the uses are taken without their offsets."""

    constant: Array
    partials: list[Array]


@dataclass(frozen=True, eq=False)
class Assembly:
    network: Perceptron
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
        size = self.network.num_output_weights
        return max(1, BATCH_ENTRIES // ((len(self.inputs[()]) + size) * max(size, *self.network.widths)))

    @cached_property
    def places(self) -> list[list[tuple[Use, slice]]]:
        """For each block, its uses and where their points lie in `inputs`. Uses at the same points share a place."""
        places, end = [], 0
        for block in self.blocks:
            seen: dict[bytes, slice] = {}
            for use in block.uses:
                if use.points.tobytes() not in seen:
                    seen[use.points.tobytes()] = slice(end, end + len(use.points))
                    end += len(use.points)
            places.append([(use, seen[use.points.tobytes()]) for use in block.uses])
        return places

    @cached_property
    def inputs(self) -> Jet:
        by_start = {place.start: use.points for pairs in self.places for use, place in pairs}
        points = np.concatenate([np.empty((0, len(self.network.centre))), *by_start.values()])
        return self.network.inputs(points, [(), *(use.axes for block in self.blocks for use in block.uses)])

    def units(self, hidden: Array, xp: Namespace = np) -> Jet:
        return self.network.units(self.inputs, hidden, xp)

    def offset(self, use: Use) -> Floats:
        return np.zeros(len(use.outputs)) if use.axes else self.network.offsets[use.outputs]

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
        programs = enumerate(block.residual.program for block in self.blocks)
        return [self._in_sds(index, self.evaluate(program, index, values, raw, xp)[0]) for index, program in programs]

    def log_noise(self, values: Values, raw: Raw, xp: Namespace = np) -> Array:
        """The sum of the readings' log sds."""
        return sum(
            xp.log(self.evaluate(block.formulas.program, index, values, raw, xp)[1]).sum(-1)
            for index, block in enumerate(self.readings, len(self.physics))
        )

    def linearise(self, values: Values, raw: Raw, xp: Namespace = np) -> list[Linear]:
        found = []
        for index, block in enumerate(self.blocks):
            unscaled = self.evaluate(block.residual.program_with_partials, index, values, raw, xp)
            constant, *partials = (self._in_sds(index, x) for x in unscaled)
            for partial, value, use in zip(partials, raw[index], block.uses, strict=True):
                constant = constant - partial * (value - self.offset(use))
            found.append(Linear(constant, partials))
        return found

    def matrices(self, linears: Sequence[Linear], units: Jet, xp: Namespace = np) -> list[Array]:
        """[A b] (draw, row, weight + 1) of each block that `linears` covers: its residuals are A @ weights + b."""
        count, _, width = units[()].shape
        num_outputs, found = len(self.network.scales), []
        for (constant, partials), pairs, block in zip(linears, self.places, self.blocks, strict=False):
            of_units, of_biases = [np.zeros((1, 1, width, num_outputs))], [np.zeros((1, 1, num_outputs))]
            for partial, (use, place) in zip(partials, pairs, strict=True):
                weight = partial[..., None] * np.diag(self.network.scales)[use.outputs]
                of_units.append(units[use.axes][:, place, :, None] * weight[:, :, None])
                of_biases += [] if use.axes else [weight]
            lead = (count, block.row_set.size)
            first, second = (reduce(operator.add, terms[1:] or terms) for terms in (of_units, of_biases))
            parts = [first.reshape(*first.shape[:2], -1), second, constant[..., None]]
            found.append(xp.concatenate([xp.broadcast_to(part, (*lead, part.shape[-1])) for part in parts], axis=-1))
        return found

    def _in_sds(self, index: int, x: Array) -> Array:
        return x / self.residual_sds[index : index + 1] if index < len(self.physics) else x
