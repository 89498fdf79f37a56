"""A finished fit, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from retrodict.errors import Finding, ProblemError, did_you_mean, listing
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.priors.prior import Values, take
from retrodict.runtime.serialisation import State


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    setup: Setup
    state: State
    """What the fit settled of the model, such as a mesh or a network."""
    summary: dict[str, Any]
    """The contents of summary.json."""
    values: Values
    """Equally weighted draws, chain after chain."""
    reported: Mapping[str, Floats]
    """(chain, draw) for each line of the summary."""
    fitted: Floats
    """The likelihood's predictions (draw, term) for a few of the draws, so that checks need no model run."""
    record: State = field(default_factory=dict)
    """What the engine and the model left for plots."""
    next_runs: Mapping[str, np.ndarray] | None = None

    @property
    def num_draws(self) -> int:
        return int(self.summary["num_draws"])

    @property
    def findings(self) -> list[Finding]:
        return [Finding(**finding) for finding in self.summary["findings"]]

    def labels(self, names: Sequence[str]) -> list[str]:
        """The reported quantities that the names stand for: a per-group name stands for all its groups."""
        found = []
        for name in names:
            labels = [label for label in self.reported if name in (label, label.partition("[")[0])]
            if not labels:
                hint = did_you_mean(str(name), self.reported) or f" Choose from {listing(self.reported)}."
                raise ProblemError(f"The fit reports no {name!r}.{hint}")
            found += labels
        return found

    def some_values(self, count: int) -> Values:
        """That many draws, spread evenly over all of them."""
        return take(self.values, thinning_indices(self.num_draws, count))

    def fitted_draws(self, most: int | None = None) -> tuple[Values, Floats]:
        """The values that `fitted` belongs to, and `fitted`."""
        index = thinning_indices(len(self.fitted), most or len(self.fitted))
        return take(self.some_values(len(self.fitted)), index), self.fitted[index]


def thinning_indices(total: int, count: int) -> np.ndarray:
    """Up to `count` evenly spaced indices below `total`."""
    count = min(count, total)
    return np.arange(count) * total // max(count, 1)
