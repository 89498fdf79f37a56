"""From nothing to a network that is fine enough: loose physics first, then training and growing by turns."""

from dataclasses import dataclass, field, replace

import numpy as np

from retrodict.core.context import Progress, silent
from retrodict.errors import ProblemError
from retrodict.language.arrays import Floats
from retrodict.models.equations.pinn import architecture, checks, tuning
from retrodict.models.equations.pinn.collocation import Collocation, state_design
from retrodict.models.equations.pinn.design import Network
from retrodict.models.equations.pinn.knots import trained
from retrodict.models.equations.pinn.layer import Layer
from retrodict.models.equations.pinn.output_layer import OutputLayer
from retrodict.models.equations.pinn.readings import Readings, ties_distant_points
from retrodict.models.equations.pinn.scales import FirstGuess
from retrodict.models.equations.pinn.search import Anchor, anchored, climb
from retrodict.models.equations.pinn.splines import SplineLayer
from retrodict.models.equations.pinn.task import Task

TOLERANCE = 0.04
"""How far a finer network may move a quantile, in sds. What is left after all refinement is under twice that."""
LOOSEST_SD, FIRST_SD, TIGHTEST_SD = 0.1, 1e-4, 3e-7
"""Residual scales. Past the tightest, the prior's curvature is lost in the rounding of the physics'."""
COARSE_ERROR = 2e-3
MAX_LEVELS = 16
NUM_STARTS = 8


@dataclass(frozen=True)
class Fit:
    anchor: Anchor
    other: Anchor | None
    """A network one level finer, or failing that coarser, to compare with. None where the user has fixed it."""


@dataclass
class Trainer:
    task: Task
    z: Floats
    """Where to start, or with `is_fixed` where to stay."""
    is_fixed: bool = False
    progress: Progress = silent
    losses: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._guess = FirstGuess(self.task, self.z)
        formulation, settings = self.task.formulation, self.task.formulation.settings
        is_soft = settings.residual_sd or settings.points or settings.physics == "penalty"
        self._may_be_pinned = formulation.has_enough_conditions and not is_soft

    def first_output(self, layer: Layer, z: Floats, is_banded: bool) -> OutputLayer:
        network = Network(layer, self._guess.offsets, self._guess.scales, self.task.num_experiments, is_banded)
        num_points = architecture.stated_points(self.task.formulation, network)
        architecture.check_limits(self.task, network, num_points)
        collocation = Collocation(self.task, network, z, np.zeros(network.size), num_points)
        cells = layer.num_cells if isinstance(layer, SplineLayer) else [1.5 / tuning.USUAL_LENGTH]
        amplitude = self.task.formulation.settings.weight_sd or 1.0
        return OutputLayer(
            collocation, Readings(self.task, network), "conditioned", LOOSEST_SD, 1.5 / np.array(cells), amplitude
        )

    def starts(self) -> Floats:
        others = (
            self.task.prior.sample(np.random.default_rng(0), NUM_STARTS) if len(self.z) and not self.is_fixed else []
        )
        return np.array([self.z, *others])

    def fit(self) -> Fit:
        return self.refine(self._first_anchor())

    def refine(self, anchor: Anchor) -> Fit:
        """Train and grow until a finer network changes nothing, or there is no room for one."""
        coarser = None
        for _ in range(MAX_LEVELS):
            self.progress(
                f"Training a network of {anchor.output.network.size:,} output weights", len(self.losses), None
            )
            anchor, is_coarse = self._settled(anchor)
            if (finer := self._finer(anchor, is_coarse)) is None:
                break
            if not is_coarse and self._is_enough(anchor, finer):
                return Fit(anchor, finer)
            coarser, anchor = anchor, finer
        trusting = anchored(replace(anchor.output, trust=1.0), anchor.z, anchor.weights)
        return Fit(self.climbed(trusting or anchor), coarser)

    def climbed(self, anchor: Anchor, tolerance: float = 0.05) -> Anchor:
        return climb(anchor, self.losses, tolerance, max_steps=0 if self.is_fixed else 30 if tolerance < 0.5 else 10)

    def tightened(self, anchor: Anchor, tightest: float) -> Anchor:
        """Loose physics lets the state follow the readings, which then lead the parameters (Ramsay et al. 2007)."""
        while True:
            anchor = self.climbed(anchor, 0.5)
            sd = anchor.output.residual_sd / 4
            if not anchor.output.collocation.terms or sd < tightest:
                return anchor
            if sd < tuning.residual_sd_for(anchor, tuning.unavoidable_squares(anchor)):
                return anchor
            if (tighter := anchored(replace(anchor.output, residual_sd=sd), anchor.z, anchor.weights)) is None:
                return anchor
            anchor = tighter

    def _first_anchor(self) -> Anchor:
        layer, is_tied = architecture.first_layer(self.task), ties_distant_points(self.task)
        # Loose physics guards against false minima, at a cost that grows with the number of unknowns.
        is_direct = self._may_be_pinned and (
            self.is_fixed or is_tied or len(self.z) > 12 or not self.task.likelihood.observations
        )
        for z in self.starts():
            output = self.first_output(layer, z, is_direct or not is_tied)
            start = output.collocation.weights
            if is_direct and tuning.is_pinned(output, z, start) and (anchor := anchored(_pinned(output), z, start)):
                return anchor
            output = self.first_output(layer, z, is_banded=False) if is_direct and is_tied else output
            if anchor := anchored(output, z, start):
                return self.tightened(anchor, 5e-3)
            if self._may_be_pinned and (anchor := self._from_equations_alone(z)):
                return anchor
        raise unsolvable()

    def _from_equations_alone(self, z: Floats) -> Anchor | None:
        """For readings that mean nothing until the state is about right, such as logs of small values."""
        if not self.task.likelihood.observations:
            return None
        try:
            alone = Trainer(self.task.without_readings(), z, is_fixed=True).fit().anchor
        except ProblemError:
            return None
        return self._moved(alone, alone.output.network) if alone.output.rule == "pinned" else None

    def _settled(self, anchor: Anchor) -> tuple[Anchor, bool]:
        """With the knots, scales and prior that suit the state; and whether the network is still far too coarse."""
        for _ in range(2):
            squares = tuning.unavoidable_squares(anchor)
            error = tuning.error_per_cell(anchor, squares)
            anchor = self._retrained(anchor, squares, error) or anchor
            if anchor.output.rule != "pinned" and not self.is_fixed:
                anchor = tuning.with_best_prior(anchor, 1.5)
            anchor = self.climbed(anchor, 0.5 if error > COARSE_ERROR else 0.1)
            if error < COARSE_ERROR:
                break
        return anchor, anchor.output.trust < 1

    def _retrained(self, anchor: Anchor, squares: float, error: float) -> Anchor | None:
        output, old = anchor.output, anchor.output.network
        assert isinstance(old.layer, SplineLayer)
        sample = output.collocation.sample
        states = state_design(old, sample).values(anchor.weights[None])[0]
        least = np.max([self._guess.least_scales, 1e-2 * old.scales, 1e-6 * np.abs(old.offsets)], axis=0)
        network = replace(old, offsets=states.mean(axis=1), scales=np.maximum(states.std(axis=1), least))
        if output.collocation.num_points is None:
            moved = replace(network, layer=trained(old, anchor.weights, output.collocation.interior))
            network = moved if architecture.is_within_limits(self.task, moved, None) else network
        if output.rule == "pinned":
            return self._moved(anchor, network)
        if self._may_be_pinned and error < 0.05 and tuning.is_pinned(output, anchor.z, anchor.weights):
            self._may_be_pinned, pinned = False, replace(anchor, output=_pinned(output))
            if found := self._moved(pinned, replace(network, is_banded=True)):
                return found
        sd = max(tuning.residual_sd_for(anchor, squares), min(output.residual_sd, FIRST_SD))
        return self._moved(anchor, network, residual_sd=sd, trust=tuning.trust_for(anchor, error))

    def _finer(self, anchor: Anchor, is_coarse: bool) -> Anchor | None:
        output, layer = anchor.output, anchor.output.network.layer
        assert isinstance(layer, SplineLayer)
        network = replace(output.network, layer=layer.divided(architecture.GROWTH[len(layer.axes)]))
        if not architecture.is_within_limits(self.task, network, output.collocation.num_points):
            return None
        if output.rule == "pinned":
            return self._moved(anchor, network)
        tighter = self._moved(
            anchor, network, residual_sd=max(output.residual_sd / (2 if is_coarse else 3), TIGHTEST_SD)
        )
        return tighter or self._moved(anchor, network)

    def _moved(self, anchor: Anchor, network: Network, **changes: float) -> Anchor | None:
        output = anchor.output
        weights = architecture.carried_over(output.network, anchor.weights, network)
        collocation = Collocation(self.task, network, anchor.z, weights, output.collocation.num_points)
        output = replace(output, collocation=collocation, readings=Readings(self.task, network), **changes)  # type: ignore[arg-type]
        return anchored(_pinned(output) if output.rule == "pinned" else output, anchor.z, weights)

    def _is_enough(self, anchor: Anchor, finer: Anchor) -> bool:
        residuals = checks.unseen_residuals(anchor, anchor.z[None], anchor.weights[None], 400)
        if not checks.worst_residual(residuals) < checks.MAX_RELATIVE_RESIDUAL:
            return False
        count = 0 if self.is_fixed or not len(anchor.z) else 3 if anchor.output.batch_size < 8 else 8
        normals = np.random.default_rng(0).standard_normal((count, len(anchor.z)))
        # Each axis gets a spread of one sd, however few the draws.
        normals = np.concatenate([np.zeros((1, len(anchor.z))), normals, -normals])
        normals /= np.maximum(np.sqrt(np.mean(normals**2, axis=0)), 1e-9)
        z = anchor.z + normals @ anchor.axes
        own = anchor.solve(z)
        # Where the posterior is thinner than its Gaussian likeness, draws count for less.
        log_posteriors = anchor.output.log_likelihood(z, own) - np.sum(z**2, axis=1) / 2
        shares = np.exp(np.minimum(log_posteriors - anchor.log_posterior + np.sum(normals**2, axis=1) / 2, 0))
        kept = shares > 1e-3
        own = own._make(part[kept] for part in own)
        return checks.posterior_move(anchor, finer, z[kept], own, shares[kept] / shares[kept].sum()) < TOLERANCE


def unsolvable() -> ProblemError:
    return ProblemError(
        "The B-PINN finds no state at which the equations and the readings' noise have values. Check them for logs "
        "or roots of negative numbers, and give the parameters a `start` near values that work."
    )


def _pinned(output: OutputLayer) -> OutputLayer:
    """The prior then only holds the units that no point reaches, such as those in a hole."""
    assert isinstance(output.network.layer, SplineLayer)
    sd = 1e-6 if output.task.formulation.geometry.region else 1e-10
    return replace(
        output,
        rule="pinned",
        residual_sd=sd,
        lengths=1 / np.array(output.network.layer.num_cells),
        amplitude=1.0,
        trust=1.0,
    )
