"""The runs that a fit has made or taken over, and what is learnt from them."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from retrodict.engines.optimise.symmetry import Group, Symmetry
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.runtime.serialisation import State
from retrodict.surrogate.emulation import Emulation, InputTransform, emulate
from retrodict.surrogate.gaussian_process import squared_distances
from retrodict.surrogate.sentinels import find_sentinels, set_aside

MAX_LEARNT = 1000
"""More than of a table, since a region is open again once the runs that ruled it out are thinned away."""
ADOPTED = -1
"""The batch number of runs from an earlier fit."""


@dataclass(frozen=True, eq=False)
class TrainingSet:
    z: Floats
    predictions: Floats
    batch: np.ndarray
    symmetries: list[State] = field(default_factory=list)
    """Those that the runs have shown. Points are folded by them, so that a run stands for all its mirror images."""
    centre: Floats | None = None
    """Of the region that they are folded into."""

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
        return replace(
            self, z=np.concatenate([self.z, z]), predictions=np.concatenate([earlier, predictions]), batch=batches
        )

    def with_symmetry(self, symmetry: Symmetry, best: Floats) -> "TrainingSet":
        stated = {"order": np.array(symmetry.order), "signs": np.array(symmetry.signs)}
        return replace(self, symmetries=[*self.symmetries, stated], centre=best)

    @cached_property
    def group(self) -> Group:
        symmetries = [Symmetry(tuple(each["order"]), tuple(each["signs"])) for each in self.symmetries]
        return Group.of(self.z.shape[1], symmetries)

    def fold(self, z: Floats) -> Floats:
        return z if self.centre is None else self.group.apply(z, self.group.nearest(z, self.centre))

    def emulation(self, target: Target) -> Emulation | None:
        """Its runs and sentinels are numbered as here."""
        if not len(self.z):
            return None
        z, kept = self.fold(self.z), np.arange(len(self.z))
        if self.symmetries:  # A run and its image would each predict the other, and hide the error.
            kept = kept[~np.tril(squared_distances(*[z[:, target.model_axes]] * 2) < 1e-12, -1).any(1)]
        transforms = _transforms(target, z[kept], self.fold)
        if not (found := emulate(target, z[kept], self.predictions[kept], transforms, MAX_LEARNT)):
            return None
        sentinels = {int(kept[run]): value for run, value in found.sentinels.items()}
        return replace(found, runs=kept[found.runs], sentinels=sentinels)

    def usable(self, target: Target) -> Floats:
        """The predictions, failed where a run gave a sentinel."""
        x = _transforms(target, self.z, self.fold)[0].of_runs
        return set_aside(self.predictions, find_sentinels(target, self.z, x, self.predictions))

    @property
    def state(self) -> State:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def record(self, target: Target) -> State:
        """For plots."""
        reported = target.prior.reported(target.prior.values(self.z))
        names = [name for name in reported if name.partition("[")[0] in target.likelihood.model_parameters]
        values = np.array([reported[name] for name in names]).reshape(len(names), len(self.z)).T
        return {"runs": {"names": names, "values": values, "batch": self.batch}}


def _transforms(target: Target, z: Floats, fold: Callable[[Floats], Floats]) -> list[InputTransform]:
    """`z` itself, which stretches the ends of a bounded prior as logarithms do; and `z` with that stretch undone."""
    prior, axes = target.prior, target.model_axes
    bounded, medians = np.zeros(target.dimension, bool), prior.values(np.zeros((1, target.dimension)))
    for name, unknown in prior.unknowns.items():
        if unknown.spec:
            bounded[unknown.axes] = all(np.isfinite(end).all() for end in prior.distribution(name, medians).support)

    def stretched(points: Floats) -> Floats:
        points = fold(points)
        # Every point of a count's step gives the model the same value.
        return (np.clip(prior.to_z(prior.values(points)), -40, 40) if prior.discrete else points)[:, axes]

    def even(points: Floats) -> Floats:
        x = stretched(points)
        return np.where(bounded[axes], 12**0.5 * (ndtr(x) - 0.5), x)

    return [InputTransform(of_z(z), of_z) for of_z in ([even, stretched] if bounded[axes].any() else [stretched])]
