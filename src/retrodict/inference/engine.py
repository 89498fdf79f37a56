"""What an engine is, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from retrodict.errors import Finding
from retrodict.inference.parts import Gradient
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import thinned
from retrodict.priors.prior import Values
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

_NUMBERS_KEPT, _LEAST_KEPT = 5_000_000, 208


@dataclass(frozen=True, kw_only=True)
class Draws:
    z: Floats
    """Equally weighted draws, (chain, draw, axis). Engines without chains give one chain, in random order."""
    ess: float | Mapping[str, float]
    """The effective size of these draws: one figure for all, or one for each reported quantity."""
    faults: Sequence[str] = ()
    """Each says why the draws cannot be trusted, and what to do. They become findings of the kind "not_converged"."""
    alternatives: Sequence[str] = ()
    """Engines that might mend the faults, best first. The first that would serve, and has not failed, is advised."""
    has_unresolved_modes: bool = False
    """Chains cannot see modes that they have missed, so a second engine is then no remedy."""
    margin: float = 0.0
    """In nats: how far below the one mode of these draws a sufficient search found every other to lie."""
    gradient: Gradient | None = None
    """The target's, if the engine used it."""
    r_hat: Mapping[str, float] = field(default_factory=dict)
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    values: Values | None = None
    """The completed values of `flat`, if the engine has already drawn them."""
    reported: Mapping[str, Floats] | None = None
    """(chain, draw) for each line of the summary, where `z` has only as many of the draws as `num_kept` allows."""
    is_provisional: bool = False
    """Whether the engine stopped early, having found the model too coarse. They serve only to refine it."""
    target: Target | None = None
    """The emulated target that the draws are from, if it is not the one that the engine was given."""
    findings: Sequence[Finding] = ()
    details: State = field(default_factory=dict)
    """A few figures for summary.json, such as Pareto k or the number of divergences. No arrays."""
    record: State = field(default_factory=dict)
    """Plain data for plots, stored with the posterior: cells, runs."""

    @property
    def converged(self) -> bool:
        return not self.faults

    @property
    def flat(self) -> Floats:
        """(draw, axis), chain after chain."""
        return self.z.reshape(self.z.shape[0] * self.z.shape[1], self.z.shape[2])

    def some(self, count: int) -> Floats:
        """Up to so many, evenly spaced. With no unknowns all draws are alike, and one is given."""
        return thinned(self.flat, count if self.z.shape[2] else 1)


class Engine(Protocol):
    """A frozen dataclass whose fields are its options in `[engine]`."""

    def refuses(self, target: Target) -> str | None:
        """Why it cannot serve the target, with a remedy."""

    def run(self, target: Target, context: Context) -> Draws: ...


def num_kept(dimension: int) -> int:
    """How many draws of so many axes an engine should hold at most."""
    return max(_LEAST_KEPT, _NUMBERS_KEPT // dimension)


def only_nuts(engine: str) -> str:
    return f'Only nuts can sample all weights of a network, not {engine}. Leave the engine to "auto".'
