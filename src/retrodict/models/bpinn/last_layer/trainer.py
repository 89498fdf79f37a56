"""The start of training: a first network and a state for it, with the physics loose at first."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import architecture, tuning
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.network import Layer, Network
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, maximise
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.shared.scales import FirstGuess
from retrodict.models.bpinn.shared.task import Task
from retrodict.numerics.modes import Mode
from retrodict.runtime.best_point import BestPoint
from retrodict.runtime.context import Progress, silent

LOOSEST_SD = 0.1  # Of the residuals at first, as a share of the state's scale.
TIGHTENING = 4  # From one sd to the next: a larger factor saves stages, but may lose the mode.
DENSE_WEIGHT_SD = 10.0  # Units that span the domain are nearly alike, so a state needs large weights that cancel.
NUM_STARTS = 8  # Draws from the prior, tried in turn where the start itself has no solution.
ROUGHLY, CLOSELY = (0.5, 12), (0.1, 40)  # How near the mode a search must come, in posterior sds, and its most steps.


@dataclass(frozen=True)
class Trained:
    point: LinearisationPoint
    other: LinearisationPoint | None
    """A network one level finer, or failing that coarser, to compare with. None where the user has fixed it."""
    other_modes: Sequence[Mode] = ()
    """With densities that compare with that of `point`."""
    has_waves: bool = False
    """Whether the priors allow oscillations, which a search can miss."""


@dataclass(frozen=True)
class Trainer:
    task: Task
    z: Floats
    """Where to start, or with `is_fixed` where to stay."""
    is_fixed: bool = False
    progress: Progress = silent
    best: BestPoint = field(default_factory=BestPoint)
    losses: list[float] = field(default_factory=list)
    """Minus the log posterior after each step, on whichever network was in use."""

    @cached_property
    def guess(self) -> FirstGuess:
        return FirstGuess(self.task, self.z)

    @cached_property
    def scales(self) -> Floats:
        """They are measured again as the state takes shape, so until then a constant state's own size will do."""
        return self.guess.scales(np.where(self.guess.spreads > 0, self.guess.spreads, np.abs(self.guess.offsets)))

    def starts(self) -> list[Floats]:
        if self.is_fixed or not len(self.z):
            return [self.z]
        return [self.z, *self.task.prior.sample(np.random.default_rng(0), NUM_STARTS)]

    def first_output(self, layer: Layer, z: Floats, is_banded: bool) -> OutputLayer:
        """For a constant state."""
        task = self.task
        network = Network(layer, self.guess.offsets, self.scales, task.num_experiments, is_banded)
        num_points = architecture.stated_points(task.formulation, network)
        if not architecture.is_within_limits(task, network, num_points):
            raise ProblemError(
                f"The B-PINN would start with {network.size:,} output weights and {task.likelihood.num_readings:,} "
                "readings, which is past its limit on memory. Use fewer states, experiments, readings, [pinn] points "
                f"or layers.{task.formulation.solver_advice}"
            )
        cells, amplitude = np.ones(1), task.formulation.settings.weight_sd or DENSE_WEIGHT_SD
        if isinstance(layer, SplineLayer):
            cells, amplitude = np.array(layer.num_cells, float), 1.0
        collocation = Collocation(task, network, z, np.zeros(network.size), num_points)
        return OutputLayer(collocation, "conditioned", LOOSEST_SD, 1.5 / cells, cells, amplitude)

    def maximised(self, point: LinearisationPoint, effort: tuple[float, int] = CLOSELY) -> LinearisationPoint:
        self.progress(f"Training a network of {len(point.weights):,} output weights", len(self.losses), None)
        point, path = (point, [point.log_density]) if self.is_fixed else maximise(point, *effort)
        self.losses.extend(np.negative(path))
        self.best.offer_unscored(point.z)  # Densities on different networks cannot be compared.
        return point

    def tightened(self, point: LinearisationPoint, tightest: float) -> LinearisationPoint:
        """Continuation in the residual sd (Ramsay et al. 2007): while it is loose, the readings lead the parameters."""
        while True:
            point = self.maximised(point, ROUGHLY)
            sd = point.output.residual_sd / TIGHTENING
            if not point.output.collocation.terms or sd < max(tightest, tuning.defect_of(point).residual_sd):
                return point
            if (tighter := point.changed(residual_sd=sd)) is None:
                return point
            point = tighter


def unsolvable() -> ProblemError:
    return ProblemError(
        "The B-PINN finds no state at which the equations and the readings' noise have values. Check them for logs "
        "or roots of negative numbers, and give the parameters a `start` near values that work."
    )
