"""What one way of sampling achieved."""

from dataclasses import dataclass

from retrodict.language.arrays import Floats
from retrodict.runtime.serialisation import State


@dataclass(frozen=True, kw_only=True)
class Outcome:
    z: Floats
    """Equally weighted draws, (draw, axis), in random order."""
    ess: float
    fault: str | None
    """Why the draws cannot be trusted, as a clause."""
    details: State
    log_evidence: float | None = None
    log_evidence_error: float | None = None
