"""Blocks of residuals: each equation, condition and observation over its own rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from retrodict.errors import ProblemError
from retrodict.language.algebra import call
from retrodict.language.arrays import Floats
from retrodict.language.tree import ONE, Apply, Name, Node, Number
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.signature import Probe, RowSet
from retrodict.models.bpinn.shared.formulation import Formulas
from retrodict.models.bpinn.shared.jets import Axes, axes_of
from retrodict.models.bpinn.shared.task import Sites, Task, as_normal
from retrodict.models.equations.geometry import Face

ROUNDING = 1e-9  # Of an expression's size in the interior: less than this on a face counts as zero.


class Use(NamedTuple):
    """One derivative of a raw output, at each of a block's rows."""

    axes: Axes
    points: Floats
    outputs: np.ndarray
    """Which of the network's outputs serves each row."""


@dataclass(frozen=True, eq=False)
class Block:
    formulas: Formulas
    """An error that should be zero, its sd and, for readings, what the likelihood asks of the model."""
    row_set: RowSet
    uses: Sequence[Use]
    is_normal: bool = True
    """Whether the residual, error / sd, is exactly a standard normal."""

    @cached_property
    def residual(self) -> Formulas:
        return replace(self.formulas, nodes=[call("/", *self.formulas.nodes[:2])])


def probe_block(task: Task, probe: Probe) -> Block:
    """Its residual is the state itself, ansatz and all."""
    return _local(task, task.formulation.state_of(probe), task.sites_of(probe))


def readings_block(task: Task, observation: Observation) -> Block:
    spec, (row_set, error, sd) = observation.spec, as_normal(observation)
    is_normal = spec.name == "normal" and len(spec.arguments) == 2 and not spec.correlation
    return replace(_nonlocal(task, [error, sd, *observation.probes], row_set), is_normal=is_normal)


def physics_blocks(task: Task, count: int, rng: Generator | None = None) -> Iterator[Block]:
    """`count` interior points for each equation. With `rng`, points that a fit has not seen."""
    system, geometry = task.formulation.system, task.formulation.geometry
    on_a_side = max(1, round(2 * count ** (1 - 1 / len(geometry.domain))))
    inside = geometry.interior(count, rng)
    if len(geometry.domain) == 1 and rng is None:
        inside = np.linspace(geometry.low, geometry.high, count + 2)[1:-1]
    for equation in system.equations:
        yield _local(task, equation.residual, task.everywhere(inside, place=equation.line))
    for condition in system.conditions:
        sites = task.spread_over(condition, on_a_side * len(condition.faces), rng)
        block = _local(task, condition.residual, sites)
        if not (task.formulation.ansatz and _is_built_in(task, block)):
            yield block
    for name in geometry.periodic:
        yield from _periodic(task, name, on_a_side, rng)


def _periodic(task: Task, name: str, count: int, rng: Generator | None) -> Iterator[Block]:
    """Each state meets itself across the seam, in every derivative below the highest that is used."""
    system, geometry = task.formulation.system, task.formulation.geometry
    axis, (low, high) = system.coordinates.index(name), geometry.domain[name]
    sites = task.everywhere(geometry.on([Face(((name, low),))], count, rng)[0], place=f"[model] periodic {name}")
    near = tuple(map(Name, task.signature.conditions))
    far = (*near[:axis], Number(high), *near[axis + 1 :])
    for state, highest in zip(system.states, task.formulation.highest_orders[:, axis], strict=True):
        for order in range(max(highest, 1) if system.equations else 2):
            orders = tuple(order if i == axis else 0 for i in range(len(near)))
            yield _nonlocal(task, [call("-", Apply(state, near, orders), Apply(state, far, orders)), ONE], sites)


def _is_built_in(task: Task, condition: Block) -> bool:
    """Whether an ansatz leaves the network no say at the condition's place, where it has a say inside."""
    geometry, prior, row_set = task.formulation.geometry, task.prior, condition.row_set
    inside = np.resize(geometry.interior(row_set.size), (row_set.size, len(geometry.domain)))
    rng = np.random.default_rng(0)
    values = prior.values(rng.standard_normal((1, prior.dimension)))
    raw = list(rng.uniform(0.5, 1, (len(condition.uses), 1, 1)))
    (residual, *partials), (usual_residual, *usual_partials) = (
        [np.abs(x).max() for x in prior.evaluate(condition.residual.program_with_partials, values, columns, raw)]
        for columns in (row_set.columns, {**row_set.columns, **dict(zip(geometry.domain, inside.T, strict=True))})
    )
    if not max(partials) <= ROUNDING * max(usual_partials):
        return False
    if residual > ROUNDING * usual_residual:
        raise ProblemError(f"{row_set.place} contradicts [pinn] ansatz, which fixes another value. Correct one.")
    return True


def _local(task: Task, residual: Node, sites: Sites) -> Block:
    """For states that are all taken at the sites themselves."""
    formulas = task.formulation.formulas([residual, ONE])
    return Block(formulas, sites, _uses(task, formulas, [sites] * len(formulas.uses)))


def _nonlocal(task: Task, nodes: Sequence[Node], row_set: RowSet) -> Block:
    formulas = task.formulation.formulas(nodes)
    probes = row_set.probes(formulas.nodes, task.signature, task.prior).values()
    return Block(formulas, row_set, _uses(task, formulas, list(map(task.sites_of, probes))))


def _uses(task: Task, formulas: Formulas, sites: Sequence[Sites]) -> list[Use]:
    return [
        Use(axes_of(orders), own.points, own.experiments * len(task.formulation.system.states) + state)
        for (state, orders), own in zip(formulas.channels, sites, strict=True)
    ]
