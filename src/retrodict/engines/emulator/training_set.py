"""The runs that a fit has made or taken over, and what is learnt from them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.runtime.serialisation import State
from retrodict.surrogate.emulation import Emulation, InputTransform, emulate

ADOPTED = -1
"""The batch number of runs from an earlier fit."""


@dataclass(frozen=True, eq=False)
class TrainingSet:
    z: Floats
    predictions: Floats
    batch: np.ndarray

    @classmethod
    def stored(cls, target: Target) -> "TrainingSet":
        """The runs in the target's store that lie inside the prior."""
        values, predictions = target.runs.stored() if target.runs and target.runs.stored else ({}, np.empty((0, 0)))
        if not len(predictions):
            return cls(np.empty((0, target.dimension)), np.empty((0, 0)), np.empty(0, int))
        z = target.prior.to_z(target.prior.values(np.zeros((len(predictions), target.dimension))) | values)
        inside = np.abs(z).max(1) < np.inf
        inside[inside] = target.allowed(z[inside])
        return cls(z[inside], predictions[inside], np.full(inside.sum(), ADOPTED))

    @property
    def num_made(self) -> int:
        return int((self.batch != ADOPTED).sum())

    def plus(self, z: Floats, predictions: Floats) -> "TrainingSet":
        earlier = self.predictions.reshape(len(self.z), predictions.shape[1])
        batches = np.append(self.batch, np.full(len(z), self.batch.max(initial=ADOPTED) + 1))
        return TrainingSet(np.concatenate([self.z, z]), np.concatenate([earlier, predictions]), batches)

    def emulation(self, target: Target) -> Emulation | None:
        return emulate(target, self.z, self.predictions, _transforms(target, self.z)) if len(self.z) else None

    def record(self, target: Target) -> State:
        """For plots."""
        reported = target.prior.reported(target.prior.values(self.z))
        names = [name for name in reported if name.partition("[")[0] in target.likelihood.model_parameters]
        values = np.array([reported[name] for name in names]).reshape(len(names), len(self.z)).T
        return {"runs": {"names": names, "values": values, "batch": self.batch}}


def _transforms(target: Target, z: Floats) -> list[InputTransform]:
    """`z` itself, which stretches the ends of a bounded prior as logarithms do; and `z` with that stretch undone."""
    prior, axes = target.prior, target.model_axes
    bounded, medians = np.zeros(target.dimension, bool), prior.values(np.zeros((1, target.dimension)))
    for name, unknown in prior.unknowns.items():
        if unknown.spec:
            bounded[unknown.axes] = all(np.isfinite(end).all() for end in prior.distribution(name, medians).support)

    def stretched(points: Floats) -> Floats:
        # Every point of a count's step gives the model the same value.
        return (np.clip(prior.to_z(prior.values(points)), -40, 40) if prior.discrete else points)[:, axes]

    def even(points: Floats) -> Floats:
        x = stretched(points)
        return np.where(bounded[axes], 12**0.5 * (ndtr(x) - 0.5), x)

    return [InputTransform(of_z(z), of_z) for of_z in ([even, stretched] if bounded[axes].any() else [stretched])]
