"""Places that climbing has shown to hold mass. Weights cannot reveal that a proposal never goes there; these can."""

from collections.abc import Sequence

import numpy as np

from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.ridges import Profile
from retrodict.numerics.modes import Mode
from retrodict.runtime.serialisation import State

NOTABLE_SHARE = 0.003
MAX_RESTORED = 4
THIN_WEIGHT = 10.0
UNREACHED_WEIGHT = 300.0
"""Where a draw would weigh this many times the average, a sample may well hold none."""


def landmarks_of(modes: Sequence[Mode], profiles: Sequence[Profile] = ()) -> State:
    return {
        name: np.concatenate([[getattr(mode, name) for mode in modes], *(getattr(p, name) for p in profiles)])
        for name in ("z", "log_density", "log_mass")
    }


def unreached_fault(landmarks: State, mixture: Mixture, log_evidence: float, log_reach: float = 0.0) -> str | None:
    """A clause that says so, if a notable part of the posterior lies where the mixture hardly ever draws.

    Markov chains get further than their mixture, to places of weight up to `log_reach`.
    """
    log_weights = landmarks["log_density"] - mixture.log_density(landmarks["z"]) - log_evidence
    limit = max(np.log(UNREACHED_WEIGHT), log_reach + 2) + landmarks["z"].shape[1] / 8
    missed = landmarks["log_mass"][log_weights > limit]
    mass = np.exp(np.minimum(missed - log_evidence, 50)).sum()
    fault = f"the draws miss a peak or ridge that holds about {mass / (1 + mass):.1%} of the posterior"
    return fault if mass > NOTABLE_SHARE else None


def with_lost_restored(landmarks: State, mixture: Mixture, original: Mixture, log_evidence: float) -> Mixture:
    """A refit can let go of a part that is light and hard to hit. The original shapes there are then put back."""
    log_now, log_parts = mixture.log_density(landmarks["z"]), original.log_parts(landmarks["z"])
    log_weights = landmarks["log_density"] - log_now - log_evidence
    lost = (log_weights > np.log(THIN_WEIGHT) + landmarks["z"].shape[1] / 8) & (log_parts.max(0) > log_now + 1)
    masses = np.exp(np.minimum(landmarks["log_mass"] - log_evidence, 0))
    masses = np.bincount(log_parts.argmax(0), masses * lost, len(original.shapes))
    back = [index for index in np.argsort(-masses, kind="stable")[:MAX_RESTORED] if masses[index] > NOTABLE_SHARE / 10]
    shares = np.concatenate([mixture.shares, np.clip(2 * masses[back], 0.02, 0.1)])
    return Mixture([*mixture.shapes, *(original.shapes[index] for index in back)], shares / shares.sum())
