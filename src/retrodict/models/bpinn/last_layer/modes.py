"""Multistart search for secondary modes. Engines start from the network's own mode, so the looking is done here."""

from collections.abc import Sequence

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.models.bpinn.last_layer.architecture import carried_over
from retrodict.models.bpinn.last_layer.output_layer import OutputLayer
from retrodict.models.bpinn.last_layer.search import LinearisationPoint, linearise, maximise
from retrodict.models.bpinn.last_layer.trainer import ROUGHLY
from retrodict.numerics.modes import NEGLIGIBLE, NEGLIGIBLE_ESTIMATE, Mode, valley_between

# Every candidate costs solves, so each of these trades time against the chance of missing a mode.
SCREENED_ENTRIES, FEWEST_SCREENED, MOST_SCREENED = 5_000_000, 6, 128  # Draws from the prior.
NUM_FLIPS = 12  # Mirror images, one for each of the first axes.
NUM_TRACED, CHEAP_COUNT = 4, 100  # The best few get the hill-valley test, or all if so many could be screened.
NUM_MAXIMISED = 2


def find_other_modes(cheap: LinearisationPoint, final: LinearisationPoint) -> list[LinearisationPoint]:
    """Modes of the final network with mass worth counting, looked for with a `cheap` one."""
    found: list[LinearisationPoint] = []
    for z in _beyond_valleys(cheap)[:NUM_MAXIMISED]:
        mode = _mode_from(cheap.output, z, cheap.solve(z[None]).weights[0])
        if mode and cheap is not final:
            if mode.log_mass < cheap.log_mass - NEGLIGIBLE_ESTIMATE or cheap.is_near(mode.z):
                continue
            mode = _mode_from(final.output, mode.z, carried_over(cheap.network, mode.weights, final.network))
        if mode and mode.log_mass > final.log_mass - NEGLIGIBLE and not any(m.is_near(mode.z) for m in (final, *found)):
            found.append(mode)
    return found


def beside(point: LinearisationPoint, modes: Sequence[Mode], rise: float) -> list[Mode]:
    """Those of another network's modes that are not the point's own, with their log densities raised to match."""
    others = [mode for mode in modes if not mode.is_near(point.z)]
    return [Mode(z=mode.z, log_density=mode.log_density + rise, root=mode.root) for mode in others]


def _mode_from(output: OutputLayer, z: Floats, weights: Floats) -> LinearisationPoint | None:
    start = linearise(output, z, weights)
    return start and maximise(start, *ROUGHLY)[0]


def _beyond_valleys(known: LinearisationPoint) -> Floats:
    """The highest of many points from which the way to the known mode leads downhill somewhere."""
    task = known.task
    axes = task.prior.axes(task.signature.parameters) if known.output.is_pinned else np.arange(len(known.z))
    if not (len(axes) and task.likelihood.observations):
        return np.empty((0, len(known.z)))
    count = int(np.clip(SCREENED_ENTRIES // known.output.num_entries, FEWEST_SCREENED, MOST_SCREENED))
    z = np.tile(known.z, (count, 1))
    z[:, axes] = task.prior.sample(np.random.default_rng(0), count)[:, axes]
    # A twin often differs by a sign.
    z = np.concatenate([known.z * (1 - 2 * np.eye(len(known.z))[axes[:NUM_FLIPS]]), z])
    z = z[~known.is_near(z)]
    if not len(z):
        return z
    levels = known.log_densities(z)
    best = np.argsort(-levels, kind="stable")[: count if count > CHEAP_COUNT else NUM_TRACED]
    return z[best][valley_between(known.log_densities, z[best], known.z, levels[best], at=[0.1, 0.5])]
