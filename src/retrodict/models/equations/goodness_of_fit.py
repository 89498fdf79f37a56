"""Whether a fit leaves so much of the readings unexplained that a better mode is worth looking for."""

from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.likelihood.likelihood import Likelihood
from retrodict.priors.prior import Values

LARGE_SHARE = 0.25
EXCESS_SCATTER, NUM_ERRORS = 1.3, 4  # Over what the noise allows: by such a factor, and by so many standard errors.
SIGNIFICANT_GAIN = 10.0  # In nats. A search among thousands of curves gains less than this on pure noise.


@dataclass(frozen=True)
class GoodnessOfFit:
    share: float
    """Of the readings' variance that is left in the residuals, 1 - R², for the observation that is best explained."""
    gain: float
    """In log likelihood, over a constant for each observation, if the noise were estimated in both."""
    exceeds_noise: bool

    @classmethod
    def of(cls, likelihood: Likelihood, values: Values, predictions: Floats) -> "GoodnessOfFit":
        """At one draw."""
        scores = np.clip(np.nan_to_num(likelihood.each("to_normal", values, predictions)[0]), -1e6, 1e6)
        sizes = np.array([observation.size for observation in likelihood.observations])
        parts = zip(np.split(scores, np.cumsum(sizes)[:-1]), likelihood.observations, strict=True)
        shares = np.array([_squared_correlation(own, observation.observed) for own, observation in parts])
        # The mean absolute score is sqrt(2 / pi), with a relative sd of 0.76. Outliers sway it less than the rms.
        scatter = np.mean(np.minimum(np.abs(scores), 5)) / np.sqrt(2 / np.pi)
        exceeds_noise = scatter > max(EXCESS_SCATTER, 1 + NUM_ERRORS * 0.76 / np.sqrt(len(scores)))
        return cls(float(shares.min()), float(-sizes @ np.log(shares) / 2), bool(exceeds_noise))

    @property
    def is_doubtful(self) -> bool:
        return self.exceeds_noise or self.share > LARGE_SHARE

    @property
    def has_failed(self) -> bool:
        """Whether most of what the readings show was missed, or nothing at all was found in them."""
        return self.share > LARGE_SHARE and (self.exceeds_noise or self.gain < SIGNIFICANT_GAIN)


def _squared_correlation(first: Floats, second: Floats) -> float:
    if not (np.ptp(first) and np.ptp(second)):
        return 1.0
    return max(float(np.corrcoef(first, second)[0, 1]) ** 2, 1e-12)
