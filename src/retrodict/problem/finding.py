"""Something the user should know about a fit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    """One word for programs, such as "misfit" or "failed_runs"."""
    message: str
    """Plain sentences: what was found, and the remedy."""
