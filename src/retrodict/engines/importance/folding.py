"""A symmetric posterior cut down to one labelling: the points that are nearer to a mode than to its mirror images."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from retrodict.engines.optimise.symmetry import Group
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import Mode


@dataclass(frozen=True, eq=False)
class Folding:
    whole: Target
    group: Group
    mode: Floats

    @cached_property
    def _reference(self) -> Floats:
        """Moved a little, since a point that is its own image would leave ties."""
        return self.mode + 1e-6 * np.random.default_rng(0).standard_normal(len(self.mode))

    @cached_property
    def target(self) -> Target:
        """With the same evidence as the whole."""

        def log_likelihood(z: Floats) -> Floats:
            inside, found = self.group.nearest(z, self._reference) == 0, np.full(len(z), -np.inf)
            found[inside] = self.whole.log_likelihood(z[inside]) + np.log(len(self.group))
            return found

        predictor = replace(self.whole.predictor, log_likelihood=log_likelihood)
        return self.whole if len(self.group) == 1 else replace(self.whole, predictor=predictor)

    def fold(self, z: Floats) -> Floats:
        return self.group.folded(z, self._reference)

    def modes(self, modes: list[Mode]) -> list[Mode]:
        elements = self.group.nearest(np.array([mode.z for mode in modes]), self._reference)
        images = map(self.group.image, modes, elements)
        return [replace(image, log_density=image.log_density + np.log(len(self.group))) for image in images]
