"""Coverage points: modes and ridges known to hold mass. Weights cannot show that a proposal misses them; these can."""

from collections.abc import Callable, Sequence

import numpy as np

from retrodict.engines.importance.mixture import Mixture
from retrodict.engines.importance.ridges import NOTABLE_SHARE, Profile
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import Mode
from retrodict.runtime.serialisation import State

MAX_RESTORED = 4
THIN_WEIGHT = 10.0  # Where a draw would weigh this many times the average, a refit has let go.
UNREACHED_WEIGHT = 300.0
"""Where a draw would weigh this many times the average, a sample may well hold none."""


def coverage_points(modes: Sequence[Mode], profiles: Sequence[Profile] = ()) -> State:
    return {
        name: np.concatenate([[getattr(mode, name) for mode in modes], *(getattr(p, name) for p in profiles)])
        for name in ("z", "log_density", "log_mass")
    }


def unreached_points(
    coverage: State,
    weigh: Callable[[Floats, Floats], Floats],
    log_evidence: float,
    log_reach: float = -np.inf,
    num_images: int = 1,
) -> tuple[Floats, Floats]:
    """Those where the proposal hardly ever draws, with their masses over the evidence. None, unless these are notable.

    `weigh` gives the log weights of points with a known log density. Markov chains get further than their proposal, to
    places of weight up to `log_reach`.
    """
    log_weights = weigh(coverage["z"], coverage["log_density"])
    limit = max(np.log(UNREACHED_WEIGHT) + log_evidence, log_reach + 2) + coverage["z"].shape[1] / 8
    masses = np.exp(np.minimum(coverage["log_mass"] + np.log(num_images) - log_evidence, 50))
    is_missed = log_weights > limit
    is_missed &= masses[is_missed].sum() > NOTABLE_SHARE
    return coverage["z"][is_missed], masses[is_missed]


def unreached_faults(
    coverage: State, weigh: Callable[[Floats, Floats], Floats], log_evidence: float, num_images: int = 1
) -> list[str]:
    mass = unreached_points(coverage, weigh, log_evidence, num_images=num_images)[1].sum()
    return [f"the draws miss a peak or ridge that holds about {mass / (1 + mass):.1%} of the posterior"] if mass else []


def with_lost_restored(coverage: State, mixture: Mixture, original: Mixture, log_evidence: float) -> Mixture:
    """A refit can let go of a part that is light and hard to hit. The original components there are then put back."""
    log_now, log_parts = mixture.log_density(coverage["z"]), original.log_parts(coverage["z"])
    log_weights = coverage["log_density"] - log_now - log_evidence
    lost = (log_weights > np.log(THIN_WEIGHT) + coverage["z"].shape[1] / 8) & (log_parts.max(0) > log_now + 1)
    masses = np.exp(np.minimum(coverage["log_mass"] - log_evidence, 0))
    masses = np.bincount(log_parts.argmax(0), masses * lost, len(original.components))
    back = [index for index in np.argsort(-masses, kind="stable")[:MAX_RESTORED] if masses[index] > NOTABLE_SHARE / 10]
    shares = np.concatenate([mixture.shares, np.clip(2 * masses[back], 0.02, 0.1)])
    return Mixture([*mixture.components, *(original.components[index] for index in back)], shares / shares.sum())
