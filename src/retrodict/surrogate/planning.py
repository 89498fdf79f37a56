"""What the next batch of runs is for, and where it goes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from retrodict.inference.error import Discrepancy
from retrodict.language.arrays import Floats
from retrodict.surrogate.accuracy import TOLERANCE, border_error, spreads_of, typical
from retrodict.surrogate.crowd import SIZE, wander
from retrodict.surrogate.design import NUM_CANDIDATES, disputed, informative
from retrodict.surrogate.emulation import Emulation
from retrodict.surrogate.interpolant import lengths, succeeded
from retrodict.surrogate.search import Lead, around, follow, rivals

MAX_SURPRISE = 0.2
"""Outputs foretold this well over the whole prior leave no room for a mode that the emulation does not show."""
CAUTIONS = np.array([1.0, 0.2, 4.0])
WIDENED = 0.6
"""Runs are placed by a posterior with this share of the readings' weight, so that they reach into its tails."""


@dataclass(frozen=True, eq=False)
class Planner:
    emulation: Emulation
    rng: Generator

    @cached_property
    def leads(self) -> list[Lead]:
        """From the best run: a balanced step, a bold one and a timid one."""
        return follow(self.emulation, np.tile(self.emulation.z[0], (len(CAUTIONS), 1)), CAUTIONS)

    @cached_property
    def rivals(self) -> list[Lead]:
        return [] if self.emulation.target.start else rivals(self.emulation, self.leads[1].z)

    @property
    def open_rivals(self) -> list[Lead]:
        return [lead for lead in self.rivals if lead.doubt > 1]

    @property
    def searching(self) -> bool:
        """Whether a much better fit is promised, in a place that the runs do not yet describe."""
        emulation, bold = self.emulation, self.leads[1]
        size = len(emulation.target.model_axes)
        if len(emulation.runs) < size + 2:
            return True
        return bold.doubt > 1 and (bold.gain > min(2 * size + 4, self.misfit**2 / 3) or bold.doubt > 5)

    @property
    def misfit(self) -> float:
        return float(lengths(self.emulation.misses[0]))

    @property
    def fits_poorly(self) -> bool:
        """Whether the best fit misses by more than the noise, or by nearly as much as runs differ from it."""
        count, squares = self.emulation.misses.shape[1], self.misfit**2 - max(self.leads[0].gain, 0)
        return bool(squares > count + 5 * (2 * count) ** 0.5 or squares > (self.emulation.reach / 2) ** 2)

    def search(self, count: int) -> Floats:
        """The steps themselves, and runs about them from which to learn the slope there."""
        emulation, (lead, bold, _) = self.emulation, self.leads
        radius = max(float(lengths(lead.z - emulation.z[0])), 0.2)
        steps = [lead.z, *[bold.z] * bool(lengths(bold.z - lead.z) > radius / 4)]
        fixed = np.array(steps + [rival.z for rival in self.open_rivals[:1]])
        return informative(emulation, fixed, around(emulation, lead, radius, NUM_CANDIDATES, self.rng), count)

    def challenge(self, count: int) -> Floats:
        """Runs at and about the rivals of the best fit."""
        leads = self.open_rivals[: count // 2]
        near = np.concatenate([around(self.emulation, lead, 0.5, NUM_CANDIDATES // 2, self.rng) for lead in leads[:2]])
        return informative(self.emulation, np.array([lead.z for lead in leads]), near, count)

    def scout(self, count: int) -> Floats:
        """Runs over the prior, where least is known."""
        z = self.emulation.target.prior.sample(self.rng, 2 * NUM_CANDIDATES)
        return informative(
            self.emulation, z[:0], z[np.argsort(self.emulation.failures(z).all(0), kind="stable")], count
        )

    def crowd(self, earlier: Floats, share: float = WIDENED) -> Floats:
        """Rough draws from the widened posterior, started from earlier ones and from each settled dip."""
        emulation = self.emulation
        leads = [self.leads[0], *(lead for lead in self.rivals if lead.doubt <= 1)]
        z = np.concatenate([emulation.z[:1], *(around(emulation, lead, 3, SIZE, self.rng) for lead in leads)])
        others = np.setdiff1d(np.arange(z.shape[1]), emulation.target.model_axes)
        z[1:, others] += 0.05 * self.rng.standard_normal((len(z) - 1, len(others)))
        return wander(emulation.stand_in(share, hopeful=True), np.concatenate([z, earlier]), self.rng)

    def narrowed(self, crowd: Floats) -> Floats:
        """The crowd, resampled to the posterior itself."""
        predictions, widened = self.emulation.mean(crowd), self.emulation.stand_in(WIDENED)
        with np.errstate(invalid="ignore"):
            log_weights = np.fmax(
                self.emulation.target.score(crowd, predictions) - widened.score(crowd, predictions), -1e300
            )
        return crowd[self.rng.choice(len(crowd), SIZE, p=softmax(log_weights))]

    @cached_property
    def promise(self) -> float:
        """How much higher the log posterior is expected to be at the first lead than at the best run."""
        z = np.stack([self.emulation.z[0], self.leads[0].z])
        heights = self.emulation.target.score(z, self.emulation.mean(z)) - (z**2).sum(1) / 2
        return float(np.nan_to_num(heights[1] - heights[0], nan=0.0))

    def refine(self, crowd: Floats, count: int) -> Floats:
        """Runs where error times mass is largest, and where it is not clear whether the model fails."""
        emulation = self.emulation
        safe = crowd[~emulation.failures(crowd).any(0)]
        unclear = border_error(emulation, crowd) > TOLERANCE / 2
        num_probes = count if len(safe) < count else count * 3 // 4 * unclear
        leads = self.leads[: int(self.promise > 1)] + self.open_rivals[:1]
        fixed = [lead.z[None] for lead in leads] + [disputed(emulation, crowd, num_probes, self.rng)]
        return informative(emulation, np.concatenate(fixed), safe, count)

    def confirmed_error(self, crowd: Floats, z: Floats, predictions: Floats) -> float:
        """The error over the posterior that fresh runs show, of an emulation that has not seen them."""
        emulation, target = self.emulation, self.emulation.target
        usable = succeeded(predictions) & (z[:, None] == crowd).all(2).any(1)
        # Until some run comes near the best fit, the noise is overrated, and the crowd is not yet the posterior.
        if usable.sum() < 2 or self.promise > max(self.misfit**2 / 4, 1):
            return np.inf
        z, spreads = z[usable], spreads_of(emulation, crowd)
        errors = Discrepancy.between(target, z, emulation.mean(z), predictions[usable], spreads).each()
        # The runs went where the doubt was largest, so their errors are scaled towards the doubt that is typical.
        scales = (typical(emulation.doubt(self.narrowed(crowd))) + 1e-30) / (emulation.doubt(z) + 1e-30)
        return float(np.sqrt(np.mean((errors * np.clip(scales, 0.1, 2)) ** 2)))

    def surprise(self, foretold: Floats, actual: Floats) -> float:
        """The typical error at some runs, as a share of their distance from the best fit."""
        good = succeeded(actual)
        if not good.any():
            return 0.0
        foretold, actual = (self.emulation.target.residuals(self.emulation.z[:1], y[good]) for y in (foretold, actual))
        return float(np.quantile(lengths(actual - foretold) / (lengths(actual - self.emulation.misses[0]) + 1), 0.6))

    def has_contender(self, z: Floats, predictions: Floats) -> bool:
        """Whether a fresh run fits about as well as the best."""
        emulation, axes = self.emulation, self.emulation.target.model_axes
        points = np.tile(emulation.z[0], (len(z) + 1, 1))
        points[1:, axes] = z[:, axes]
        scores = emulation.target.score(points, np.concatenate([emulation.interpolant.outputs[:1], predictions]))
        heights = scores - (points**2).sum(1) / 2
        return bool(heights[1:].max() > heights[0] - len(axes) - 8)
