"""What an engine is, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from retrodict.core.context import Context
from retrodict.core.finding import Finding
from retrodict.core.plain import State
from retrodict.language.arrays import Floats

if TYPE_CHECKING:
    from retrodict.core.prior import Values
    from retrodict.core.target import Target


@dataclass(frozen=True, kw_only=True)
class Draws:
    z: Floats
    """Equally weighted draws, (chain, draw, axis). Engines without chains give one chain, in random order."""
    ess: float | Mapping[str, float]
    """The effective size of these draws: one figure for all, or one for each name of `Target.reported`."""
    converged: bool
    """When false, a finding of kind "not_converged" says why and what to do."""
    on_gpu: bool = False
    """Whether the engine itself worked on a GPU."""
    r_hat: Mapping[str, float] = field(default_factory=dict)
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    values: "Values | None" = None
    """`Target.complete` of `flat`, if the engine has already drawn it."""
    target: "Target | None" = None
    """The emulated target that the draws are from, if it is not the one that the engine was given."""
    findings: Sequence[Finding] = ()
    details: State = field(default_factory=dict)
    """A few figures for summary.json, such as Pareto k or the number of divergences. No arrays."""
    record: State = field(default_factory=dict)
    """Plain data for plots, stored with the posterior: cells, runs."""
    next_runs: Mapping[str, np.ndarray] | None = None
    """Columns of the runs that the user should make next."""

    @property
    def flat(self) -> Floats:
        """(draw, axis), chain after chain."""
        return self.z.reshape(self.z.shape[0] * self.z.shape[1], self.z.shape[2])

    def some(self, count: int) -> Floats:
        """(draw, axis), evenly spaced. With no unknowns all draws are alike, and one is given."""
        return self.flat[np.linspace(0, len(self.flat) - 1, count if self.z.shape[2] else 1).astype(int)]


class Engine(Protocol):
    """A frozen dataclass whose fields are its options in `[engine]`."""

    def run(self, target: "Target", context: Context) -> Draws:
        """Explore the posterior. Raises ProblemError, before any work, for a target that it cannot serve."""
        ...
