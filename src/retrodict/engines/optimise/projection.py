"""Variable projection (Golub and Pereyra 1973): the residuals that are left once some axes are fitted linearly.

That is exact for amplitudes and offsets, and for a phase too, as its derivative and the amplitude's span every phase.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from retrodict.engines.optimise.objective import Objective
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import forward_points
from retrodict.numerics.least_squares import limited
from retrodict.numerics.linalg import finite, matvec, solve
from retrodict.numerics.rows import joined

SKETCH = 32  # Numbers that stand for a vector of residuals. Distances between them are right to about an eighth.
_DIFFERENCE = 1e-5
_FAINTEST, _SOLVER_NOISE = 1e-3, 0.1
"""The least bend that counts, in units of the noise; and the same for a solver, whose steps jolt its answers."""
_RIDGE = 1e-6  # Relative to each column. The prior is left out, since it would hold a faint amplitude where it is.


class Projected(NamedTuple):
    squares: Floats
    """The sum of the squared residuals that are left; infinite where the model fails."""
    raw_squares: Floats
    sketches: Floats
    """(point, 2, number): count sketches (Charikar et al. 2002) of the residuals, clipped, before and after the fit."""
    largest: Floats
    z: Floats
    """After the fit."""


@dataclass(frozen=True, eq=False)
class Projection:
    objective: Objective
    axes: np.ndarray
    """Those that are fitted with a Jacobian from each point."""
    additive: "Additive | None" = None
    bound: float = 1e100
    """Far beyond the size of the readings, how a model blows up is of no interest."""

    @property
    def runs_each(self) -> int:
        return 1 + len(self.axes)

    def __call__(self, z: Floats) -> Projected:
        size = max(self.objective.batch_size(self.runs_each) // 8, 1)
        with np.errstate(all="ignore"):
            return joined(self._batch(z[start : start + size]) for start in range(0, len(z), size))

    def _batch(self, z: Floats) -> Projected:
        raw, own = _linearised(self.objective, z, self.axes)
        is_failed, steps, moved = np.asarray(~(np.abs(raw) < 1e100).all(1)), np.zeros(own.shape[:2]), z.copy()
        raw = np.where(is_failed[:, None], 0.0, raw)
        r, jacobian = (self.additive.whiten(raw), self.additive.whiten(own)) if self.additive else (raw, own)
        left = r
        if len(self.axes):
            gram = jacobian @ jacobian.mT
            gram += (_RIDGE * np.vecdot(own, own) + 1e-8)[..., None] * np.eye(len(self.axes))
            for _ in range(2):  # The second pass takes out the ridge's bias, which precise readings would show.
                steps += finite(-solve(gram, matvec(jacobian, left)))
                left = r + matvec(jacobian.mT, steps)
            moved[:, self.axes] += (steps := limited(steps, z[:, self.axes]))
        if self.additive:
            moved[:, self.additive.axes] += self.additive.steps(raw + matvec(own.mT, steps))
        both = np.stack([raw, left], axis=1)
        clipped = np.where(is_failed[:, None, None], min(self.bound, 1e6), np.clip(both, -self.bound, self.bound))
        sizes = np.where(is_failed, np.inf, [np.vecdot(left, left), np.vecdot(raw, raw), np.abs(raw).max(1, initial=0)])
        return Projected(sizes[0], sizes[1], _sketch(clipped), sizes[2], moved)


class Additive:
    """Axes whose effect only adds to that of the scanned one, as an offset's does. One Jacobian serves every point."""

    def __init__(self, objective: Objective, base: Floats, axes: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            jacobian = _linearised(objective, base[None], axes)[1][0]
        self.axes, (self._left, self._sizes, self._right) = axes, np.linalg.svd(jacobian, full_matrices=False)

    def whiten(self, r: Floats) -> Floats:
        """Their sum of squares is then what is left with these axes integrated over their prior."""
        return r - (r @ self._right.T * (1 - (1 + self._sizes**2) ** -0.5)) @ self._right

    def steps(self, r: Floats) -> Floats:
        return limited(finite(-(r @ self._right.T * (self._sizes / (1 + self._sizes**2))) @ self._left.T))


def _linearised(objective: Objective, z: Floats, axes: np.ndarray) -> tuple[Floats, Floats]:
    points = forward_points(z, np.full((len(z), len(axes)), _DIFFERENCE), axes)
    predictions = objective.predict_around(points) if len(axes) else objective.predict(points)
    r = objective.target.residuals(points, predictions)
    return r[:, 0], finite((r[:, 1:] - r[:, :1]) / _DIFFERENCE)


@lru_cache(maxsize=1)
def _signs(count: int) -> Floats:
    return np.random.default_rng(0).choice([-1.0, 1.0], count)


def _sketch(r: Floats) -> Floats:
    signs = _signs(r.shape[-1])
    return np.pad(r * signs, [(0, 0), (0, 0), (0, -len(signs) % SKETCH)]).reshape(len(r), 2, -1, SKETCH).sum(2)


def is_bent(objective: Objective, sketches: tuple[Floats, Floats, Floats], share: Floats | float) -> np.ndarray:
    """Whether the middle of three points, `share` of the way along, lies well off the line between the others.

    Unrelated points bend by 0.43 of their path. A wave passes once they are under 0.8 radians apart. It must bend both
    before the fit, however faintly, and after it, by a part of the noise.
    """
    first, middle, last = sketches
    bend = np.linalg.norm(middle - first - np.reshape(share, (-1, 1, 1)) * (last - first), axis=-1)
    path = np.linalg.norm(middle - first, axis=-1) + np.linalg.norm(last - middle, axis=-1)
    faintest = _SOLVER_NOISE if objective.target.predictor.linearised else _FAINTEST
    return np.asarray((bend > np.maximum(0.2 * path, [faintest, 0.3])).all(1))
