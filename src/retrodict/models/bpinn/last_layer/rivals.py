"""Other modes of the posterior. Engines start from the network's own mode, so the looking around is done here."""

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.architecture import carried_over
from retrodict.models.bpinn.last_layer.search import Anchor, anchored, climb

SCREENED_ENTRIES = 5_000_000
NUM_FLIPS, NUM_TRACED, NUM_CLIMBED = 12, 4, 2
NEGLIGIBLE = 8.0
"""In log mass."""


def find_rivals(scout: Anchor, final: Anchor) -> list[Anchor]:
    """Modes of the final network with mass worth counting, looked for with the cheaper `scout`."""
    found: list[Anchor] = []
    for z in _beyond_valleys(scout)[:NUM_CLIMBED]:
        rival = anchored(scout.output, z, scout.solve(z[None]).weights[0])
        rival = rival and climb(rival, [], 0.5, 12)
        if (
            rival
            and scout is not final
            and rival.log_mass > scout.log_mass - 3 * NEGLIGIBLE
            and not scout.is_near(rival.z)
        ):
            rival = anchored(
                final.output, rival.z, carried_over(scout.output.network, rival.weights, final.output.network)
            )
            rival = rival and climb(rival, [], 0.5, 12)
        if not rival or rival.output is not final.output or rival.log_mass < final.log_mass - NEGLIGIBLE:
            continue
        if not any(other.is_near(rival.z) for other in (final, *found)):
            found.append(rival)
    return found


def _beyond_valleys(scout: Anchor) -> Floats:
    """The highest of many points from which the way to the known mode leads downhill somewhere."""
    task = scout.output.task
    axes = task.prior.axes(task.signature.parameters) if scout.output.rule == "pinned" else np.arange(len(scout.z))
    if not (len(axes) and task.likelihood.observations):
        return np.empty((0, len(scout.z)))
    count = int(np.clip(SCREENED_ENTRIES // scout.output.num_entries, 6, 128))
    z = np.tile(scout.z, (count, 1))
    z[:, axes] = task.prior.sample(np.random.default_rng(0), count)[:, axes]
    # A twin often differs by a sign.
    flipped = scout.z * (1 - 2 * np.eye(len(scout.z))[axes[:NUM_FLIPS]])
    z = np.concatenate([flipped, z])
    z = z[~scout.is_near(z)]
    if not len(z):
        return z
    heights = scout.log_posteriors(z)
    best = np.argsort(-heights, kind="stable")[: count if count > 100 else NUM_TRACED]
    z, heights = z[best], heights[best]
    shares = np.array([0.1, 0.5])[:, None, None]
    along = scout.log_posteriors((z + shares * (scout.z - z)).reshape(-1, z.shape[1])).reshape(len(shares), -1)
    return z[np.isfinite(heights) & (along.min(axis=0) < heights - 1)]
