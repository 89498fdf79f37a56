"""Whether numerical error moves the posterior, from two approximations at the same posterior draws.

Reweighting by exp(d) shifts no standardised mean by more than the sd of d (Cauchy-Schwarz), so the change d in the log
likelihood bounds the shift of every parameter. Quantities taken from the model also carry its error directly.
"""

from dataclasses import dataclass

import numpy as np

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.likelihood.likelihood import Likelihood


@dataclass(frozen=True)
class Discrepancy:
    log_likelihood: Floats
    """(draw,): the change from one approximation to the other."""
    quantities: Floats
    """(draw, quantity): the change in each, over its posterior sd."""

    @classmethod
    def between(
        cls, target: Target, z: Floats, predictions: Floats, others: Floats, sds: Floats | None = None
    ) -> "Discrepancy":
        """`sds` are those of the derived quantities; by default, over these draws."""
        with np.errstate(all="ignore"):
            sds = derived(target.likelihood, z, predictions).std(0) if sds is None else sds
            first, second = target.score(z, predictions), target.score(z, others)
            changes = (derived(target.likelihood, z, others) - derived(target.likelihood, z, predictions)) / sds
            return cls(np.where(first == second, 0, second - first), np.nan_to_num(changes, posinf=0, neginf=0))

    def each(self) -> Floats:
        """(draw,): the largest change of either kind."""
        return np.fmin(np.abs(np.column_stack([self.log_likelihood, self.quantities])).max(1), 1e50)

    def shift(self, weights: Floats | None = None) -> float:
        """The most that a mean moves, in posterior sds."""
        weights = np.full(len(self.log_likelihood), 1 / len(self.log_likelihood)) if weights is None else weights
        of_parameters = float(weighted_sd(self.log_likelihood, weights))
        return float(np.sqrt(weights @ self.quantities**2).max(initial=of_parameters))

    def shift_of(self, watched: Floats) -> float:
        """As `shift`, but for the means of these (draw, quantity) alone: their covariance with the change."""
        change, sds = self.log_likelihood - self.log_likelihood.mean(), watched.std(0)
        shifts = np.abs(change @ watched[:, sds > 0] / sds[sds > 0]) / len(change)
        return float(np.sqrt(np.mean(self.quantities**2, axis=0)).max(initial=shifts.max(initial=0)))

    def log_evidence_change(self, weights: Floats | None = None) -> float:
        return abs(float(np.average(self.log_likelihood, weights=weights)))


def derived(likelihood: Likelihood, z: Floats, predictions: Floats) -> Floats:
    """(draw, quantity): what is reported of the model's outputs."""
    if not likelihood.derived_needs_model:
        return np.empty((len(z), 0))
    return np.column_stack(list(likelihood.derived(likelihood.prior.values(z), predictions, len(z)).values()))


def weighted_sd(draws: Floats, weights: Floats) -> Floats:
    """Over the first axis, with Bessel's correction for weights that sum to one."""
    deviations = draws - np.tensordot(weights, draws, 1)
    return np.sqrt(np.tensordot(weights, deviations**2, 1) / max(1 - float(weights @ weights), 0.1))
