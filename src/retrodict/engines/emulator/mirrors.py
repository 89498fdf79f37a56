"""Mirror images of the best run. One that gives the same outputs shows a symmetry, and then stands for a whole mode."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.engines.optimise.symmetry import Symmetry, candidates
from retrodict.language.arrays import Floats
from retrodict.numerics.points import spread_out
from retrodict.surrogate.gaussian_process import squared_distances
from retrodict.surrogate.interpolant import lengths
from retrodict.surrogate.survey import RULED_OUT, Survey

DOUBTFUL = 2 * RULED_OUT
"""An implausibility. A mode is far likelier at a mirror image than at another point, so it takes more to rule out."""
SAME, SAME_SHARE = 0.02, 1e-4
"""Outputs are the same to within so many noise sds, and this share of their distance from the best run's."""
NUM_WITNESSES = 2
"""Remote runs at which a symmetry must hold too. At the best run, a parameter may just happen to have no effect."""


@dataclass(frozen=True, eq=False)
class Mirrors:
    survey: Survey

    def untested(self, count: int) -> tuple[list[Symmetry], Floats]:
        """The likeliest images that are in doubt, or else up to `count` of those that are ruled out."""
        symmetries, z, implausibility = self._images
        order = np.argsort(implausibility, kind="stable")[: max(count, np.count_nonzero(implausibility < DOUBTFUL))]
        return [symmetries[index] for index in order], z[order]

    @property
    def are_in_doubt(self) -> bool:
        return bool((self._images[2] < DOUBTFUL).any())

    def witnesses(self) -> np.ndarray:
        """Which of the emulation's runs are to be mirrored, to confirm a symmetry: those whose outputs differ most."""
        return np.array(spread_out(self.survey.emulation.residuals, [0], NUM_WITNESSES + 1)[1:], int)

    def repeat(self, runs: np.ndarray, predictions: Floats) -> np.ndarray:
        """(run,): whether the predictions are those of these runs of the emulation."""
        emulation = self.survey.emulation
        known = emulation.residuals[runs]
        with np.errstate(invalid="ignore"):
            gaps = lengths(emulation.target.residuals(emulation.z[:1], predictions) - known)
        return gaps < SAME + SAME_SHARE * lengths(known - emulation.residuals[0])

    @cached_property
    def _images(self) -> tuple[list[Symmetry], Floats, Floats]:
        """Those that no run has been made at. Where the priors differ, the values are swapped."""
        emulation = self.survey.emulation
        target, best, exact = emulation.target, emulation.z[:1], set(candidates(emulation.target.prior))
        others = np.setdiff1d(np.arange(target.dimension), target.model_axes)
        symmetries = [
            each
            for each in candidates(target.prior, any_priors=True)
            if all(each.order[axis] == axis and each.signs[axis] > 0 for axis in others)
        ]
        with np.errstate(all="ignore"):
            images = [each.apply(best) if each in exact else each.in_values(target.prior, best) for each in symmetries]
        z = np.vstack([best[:0], *images])
        kept = np.flatnonzero(np.isfinite(z).all(1))
        if len(kept):
            gaps = squared_distances(emulation.transform.of_z(z[kept]), emulation.transform.of_runs).min(1)
            kept = kept[target.allowed(z[kept]) & (gaps > 1e-8)]
        implausibility = self.survey.implausibility(z[kept]) if len(kept) else np.empty(0)
        return [symmetries[index] for index in kept], z[kept], implausibility
