"""The coordinates in which chains move. Which of them makes a ridge straight depends on the ridge.

An axis that the data leave free is normal in `z`. Where they fix only a product or a ratio of rates, the ridge is
straight in the logs, where a loguniform prior is flat. Where they fix only a sum, it is straight in the values.
"""

from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats, special
from retrodict.priors.prior import Prior

_INSIDE = 0.5 - 1e-15


@dataclass(frozen=True, eq=False)
class Coordinates:
    """Along the `bounded` axes, the prior's distribution function less a half, or a power of e that is linear in it."""

    bounded: np.ndarray
    spans: Floats
    """For each of those: the log of the ratio of its ends if it is taken in its own units, and otherwise 0."""

    @classmethod
    def for_prior(cls, prior: Prior) -> "list[Coordinates]":
        """`z`; then with uniform and loguniform priors flat; then in their own units. Repeats are left out."""
        axes, spans = list[int](), list[float]()
        for name, unknown in prior.unknowns.items():
            if unknown.spec and unknown.spec.name in ("uniform", "loguniform"):
                own = np.r_[unknown.axes]
                is_logarithmic = unknown.spec.name == "loguniform" and not unknown.needs
                low, high = prior.marginal(name, {}).support if is_logarithmic else (1.0, 1.0)
                axes += own.tolist()
                spans += np.broadcast_to(np.minimum(np.log(high / low), 200.0), own.shape).tolist()
        found = [cls(np.zeros(0, int), np.zeros(0))]
        found += [cls(np.array(axes), np.zeros(len(axes)))] if axes else []
        return found + ([cls(np.array(axes), np.array(spans))] if np.count_nonzero(spans) > 1 else [])

    def of(self, z: Floats) -> Floats:
        x = z.copy()
        shares = special(np).ndtr(z[:, self.bounded]) - 0.5
        x[:, self.bounded] = (
            np.where(self.spans > 0, np.exp(self.spans * shares), shares) if self.spans.any() else shares
        )
        return x

    def to_z(self, x: Floats) -> Floats:
        z = x.copy()
        z[:, self.bounded] = special(np).ndtri(self._shares(x) + 0.5)
        return z

    def log_prior(self, x: Floats) -> Floats:
        normal, shares = np.delete(x, self.bounded, axis=1), self._shares(x)
        total = -(np.einsum("ij,ij->i", normal, normal) + normal.shape[1] * np.log(2 * np.pi)) / 2
        total -= shares @ self.spans + np.log(self.spans[self.spans > 0]).sum()
        return np.where((np.abs(shares) < _INSIDE).all(1), total, -np.inf)

    def _shares(self, x: Floats) -> Floats:
        own = x[:, self.bounded]
        if not self.spans.any():
            return own
        return np.where(self.spans > 0, np.log(np.maximum(own, 1e-300)) / np.maximum(self.spans, 1e-300), own)
