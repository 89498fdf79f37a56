"""The coordinates in which a table is interpolated: each parameter, or its logarithm."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.priors.prior import Prior, Values


@dataclass(frozen=True, eq=False)
class InputScales:
    names: list[str]
    in_logs: np.ndarray
    widths: Floats

    def __call__(self, values: Mapping[str, Floats]) -> Floats:
        x = np.column_stack([values[name] for name in self.names])
        with np.errstate(all="ignore"):
            return np.where(self.in_logs, np.log(np.maximum(x, 1e-300)), x) / self.widths


def choices_of_scales(prior: Prior, runs: Mapping[str, Floats]) -> list[InputScales]:
    """Logarithms where the runs lie more evenly in them; and, if it differs, wherever they are defined."""
    names, drawn = list(runs), prior.values(prior.sample(np.random.default_rng(0), 2000))
    positive = np.array([min(runs[name].min(), drawn[name].min()) > 0 for name in names])
    even = np.array([positive[index] and _is_geometric(runs[name]) for index, name in enumerate(names)])
    choices = []
    for in_logs in [even] if (even == positive).all() else [even, positive]:
        unscaled = InputScales(names, in_logs, np.ones(len(names)))
        tabled = np.ptp(unscaled(runs), axis=0) / 3
        allowed = np.ptp(np.quantile(unscaled(drawn), [0.02, 0.98], 0), 0) / 3
        choices.append(InputScales(names, in_logs, np.where(tabled > 0, tabled, np.where(allowed > 0, allowed, 1))))
    return choices


def outside(runs: Mapping[str, Floats], values: Values) -> dict[str, np.ndarray]:
    """For each parameter, which draws lie beyond the range of the runs by more than rounding."""
    beyond = {}
    for name, column in runs.items():
        low, high = column.min(), column.max()
        slack = 1e-5 * np.minimum(np.abs([low, high]), high - low)
        beyond[name] = (values[name] < low - slack[0]) | (values[name] > high + slack[1])
    return beyond


def inside(runs: Mapping[str, Floats], values: Values) -> np.ndarray:
    """Which draws lie within the range of the runs in every parameter."""
    return ~np.any(list(outside(runs, values).values()), axis=0)


def _is_geometric(column: Floats) -> bool:
    levels = np.unique(column)
    if levels[-1] > 100 * levels[0]:
        return bool(np.median(levels) < (levels[0] + levels[-1]) / 4 or levels[1] < levels[-1] / 100)
    return len(levels) > 2 and np.diff(np.log(levels)).std() < 0.05 * np.diff(np.log(levels)).mean()
