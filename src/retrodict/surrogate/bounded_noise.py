"""Noise with hard bounds, under which nearly every run is impossible and none looks better than another."""

from dataclasses import dataclass, fields

import numpy as np

from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats
from retrodict.priors.prior import Values

BOUNDED = ("uniform", "loguniform")
BOUND = 3**0.5  # In sds of a uniform distribution.


@dataclass(frozen=True, eq=False)
class SoftenedTarget(Target):
    """Scores bounded noise as normal noise of the same sd, whose posterior takes in the true one."""

    wall: float | None = None
    """If given, the density is flat within the bounds as stated, and beyond them falls off over so many sds."""

    def _score(self, z: Array, predictions: Array, values: Values) -> Floats:
        total = np.zeros(np.broadcast_shapes(z.shape[:-1], predictions.shape[:-1])) - self.prior.log_allowed_mass
        with np.errstate(all="ignore"):
            for o, noise in self.likelihood.noise(values, predictions).items():
                if o.spec.name not in BOUNDED:
                    total = total + noise.log_total(o.observed)
                    continue
                sizes = np.abs(noise.residual(o.observed))
                sizes = sizes if self.wall is None else np.maximum(sizes - BOUND, 0) / self.wall
                total = total - (sizes**2 / 2 + np.log(2 * BOUND * noise.scale)).sum(-1)
                total = total - (np.log(o.observed).sum() if o.spec.name == "loguniform" else 0)
        if self.predictor.has_correction:
            total = total + predictions[..., -1]
        return np.where(self.prior.allowed(values) & (total < np.inf), total, -np.inf)


def softened(target: Target, wall: float | None = None) -> Target:
    """The target itself, unless some noise is bounded."""
    if isinstance(target, SoftenedTarget) or not any(o.spec.name in BOUNDED for o in target.likelihood.observations):
        return target
    return SoftenedTarget(**{field.name: getattr(target, field.name) for field in fields(Target)}, wall=wall)
