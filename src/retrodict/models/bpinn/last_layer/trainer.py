"""The start of training: a first network and a state for it, with the physics loose at first."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer import architecture, tuning
from retrodict.models.bpinn.last_layer.collocation import Collocation
from retrodict.models.bpinn.last_layer.layer import Layer
from retrodict.models.bpinn.last_layer.network import Network
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.readings import Readings
from retrodict.models.bpinn.last_layer.scales import FirstGuess
from retrodict.models.bpinn.last_layer.search import Anchor, anchored, climb
from retrodict.models.bpinn.last_layer.splines import SplineLayer
from retrodict.models.bpinn.last_layer.task import Task
from retrodict.runtime.context import Progress, silent

LOOSEST_SD = 0.1
DENSE_WEIGHT_SD = 10.0
"""Units that span the domain are nearly alike, so a state needs large weights that cancel."""
NUM_STARTS = 8
ROUGHLY, CLOSELY = 0.5, 0.1
"""How near the mode a climb must come, in posterior sds."""


@dataclass(frozen=True)
class Fit:
    anchor: Anchor
    other: Anchor | None
    """A network one level finer, or failing that coarser, to compare with. None where the user has fixed it."""
    rivals: Sequence[Anchor] = ()
    """Other modes, on the same network."""


@dataclass(frozen=True)
class Trainer:
    task: Task
    z: Floats
    """Where to start, or with `is_fixed` where to stay."""
    is_fixed: bool = False
    progress: Progress = silent
    losses: list[float] = field(default_factory=list)
    """Minus the log posterior after each step, on whichever network was in use."""

    @cached_property
    def guess(self) -> FirstGuess:
        return FirstGuess(self.task, self.z)

    def starts(self) -> list[Floats]:
        if self.is_fixed or not len(self.z):
            return [self.z]
        return [self.z, *self.task.prior.sample(np.random.default_rng(0), NUM_STARTS)]

    def first_output(self, layer: Layer, z: Floats, is_banded: bool) -> OutputLayer:
        """For a constant state."""
        task = self.task
        network = Network(layer, self.guess.offsets, self.guess.scales, task.num_experiments, is_banded)
        num_points = architecture.stated_points(task.formulation, network)
        architecture.check_limits(task, network, num_points)
        cells, amplitude = np.ones(1), task.formulation.settings.weight_sd or DENSE_WEIGHT_SD
        if isinstance(layer, SplineLayer):
            cells, amplitude = np.array(layer.num_cells, float), 1.0
        collocation = Collocation(task, network, z, np.zeros(network.size), num_points)
        return OutputLayer(
            collocation, Readings(task, network), "conditioned", LOOSEST_SD, 1.5 / cells, cells, amplitude
        )

    def climbed(self, anchor: Anchor, tolerance: float = CLOSELY) -> Anchor:
        self.progress(f"Training a network of {len(anchor.weights):,} output weights", len(self.losses), None)
        return climb(anchor, self.losses, tolerance, 0 if self.is_fixed else 12 if tolerance == ROUGHLY else 40)

    def tightened(self, anchor: Anchor, tightest: float) -> Anchor:
        """Loose physics lets the state follow the readings, which then lead the parameters (Ramsay et al. 2007)."""
        while True:
            anchor = self.climbed(anchor, ROUGHLY)
            sd = anchor.output.residual_sd / 4
            if not anchor.output.collocation.terms or sd < tightest:
                return anchor
            if sd < tuning.shortfall(anchor).residual_sd:
                return anchor
            if (tighter := anchored(replace(anchor.output, residual_sd=sd), anchor.z, anchor.weights)) is None:
                return anchor
            anchor = tighter


def unsolvable() -> ProblemError:
    return ProblemError(
        "The B-PINN finds no state at which the equations and the readings' noise have values. Check them for logs "
        "or roots of negative numbers, and give the parameters a `start` near values that work."
    )
