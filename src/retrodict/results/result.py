"""A finished fit, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from retrodict.errors import Finding, ProblemError, choices
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import thinned
from retrodict.priors.prior import Values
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
                raise ProblemError(f"The fit reports no {name!r}.{choices(str(name), self.reported)}")
            found += labels
        return found

    def fitted_draws(self, most: int | None = None) -> tuple[Values, Floats]:
        """The values that `fitted` belongs to, and `fitted`."""
        count = most or len(self.fitted)
        return thinned(thinned(self.values, len(self.fitted)), count), thinned(self.fitted, count)
