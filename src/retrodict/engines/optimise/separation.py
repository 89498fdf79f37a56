"""Which of the maxima found are separate modes of the draws, and what each weighs."""

import itertools
from collections.abc import Sequence

import numpy as np

from retrodict.engines.optimise.maxima import squared_distance
from retrodict.errors import Finding, listing
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import LEAST_SHARE, Mode
from retrodict.priors.prior import Prior
from retrodict.runtime.serialisation import State

MAX_NAMED = 4  # Modes, and parameters of each, in the finding.
MAX_SEPARATED = 48  # Each pair is tested.
NUM_CLUSTERS, MAX_AXES, MAX_DRAWS = 12, 40, 8000
"""For clustering draws alone. More would see finer structure, but each pair of clusters is tested."""


def separate_modes(prior: Prior, modes: Sequence[Mode], z: Floats) -> tuple[list[State], list[Finding]]:
    """The weight and median values of each mode, heaviest first, and a finding if there are several."""
    distances = [
        squared_distance(z - mode.z, mode.root) + 10 * ((z - mode.z) ** 2).sum(1) for mode in modes[:MAX_SEPARATED]
    ]
    return _describe(prior, [z[members] for members in _groups(np.argmin(distances, axis=0), z)])


def modes_finding(target: Target, z: Floats) -> list[Finding]:
    """The same finding from the draws alone, clustered by k-means++ seeding (Arthur and Vassilvitskii 2007)."""
    z = z[:: 1 + len(z) // MAX_DRAWS, : target.prior.dimension]
    if not z.size or target.prior.discrete:
        return []
    # A field's many terms would drown a split in the parameters that the finding names.
    seen = z[:, axes] if len(axes := target.prior.axes_without_fields) else z
    rng, scaled = np.random.default_rng(0), _most_divided((seen - seen.mean(0)) / (seen.std(0) + 1e-300))
    distances = [((scaled - scaled[0]) ** 2).sum(1)]
    while len(distances) < NUM_CLUSTERS and (nearest := np.min(distances, axis=0)).any():
        distances.append(((scaled - rng.choice(scaled, p=nearest / nearest.sum())) ** 2).sum(1))
    return _describe(target.prior, [z[members] for members in _groups(np.argmin(distances, axis=0), scaled)])[1]


def _most_divided(standard: Floats) -> Floats:
    """The axes on which kurtosis is nearest to its least, skewness squared plus one, which only two points reach."""
    squares = standard * standard
    excess = np.mean(squares * squares, axis=0) - np.mean(squares * standard, axis=0) ** 2
    return standard[:, np.sort(np.argsort(excess, kind="stable")[:MAX_AXES])]


def _describe(prior: Prior, groups: list[Floats]) -> tuple[list[State], list[Finding]]:
    groups, total = sorted(groups, key=len, reverse=True), sum(map(len, groups))
    values = [prior.reported(prior.values(group[:: 1 + len(group) // 1000])) for group in groups]
    table: list[State] = [
        {"weight": len(group) / total, "values": {name: float(np.median(x)) for name, x in own.items()}}
        for group, own in zip(groups, values, strict=True)
    ]
    if len(groups) < 2:
        return table, []
    widths = {name: max(own[name].std() for own in values) or np.inf for name in values[0]}
    apart = {name: np.ptp([mode["values"][name] for mode in table]) / width for name, width in widths.items()}
    names = sorted(apart, key=lambda name: -apart[name])[:MAX_NAMED]
    names = [name for name in apart if name in names[:1] or (name in names and apart[name] > 1)]
    places = [
        f"{mode['weight']:.1%} near " + ", ".join(f"{name} = {mode['values'][name]:.4g}" for name in names)
        for mode in table[:MAX_NAMED]
    ]
    if len(table) > MAX_NAMED:
        places.append(f"and {len(table) - MAX_NAMED} more")
    message = (
        f"The posterior has {len(table)} separate modes: {'; '.join(places)}. The mean and sd of "
        f"{listing(names)} blend them. Rule out those that make no sense with `require` or narrower priors, "
        "or take a measurement on which they disagree."
    )
    return table, [Finding("modes", message)]


def _groups(owners: np.ndarray, z: Floats) -> list[np.ndarray]:
    """The indices of the draws of each owner, joined wherever there is no valley of draws between two."""
    counts = np.bincount(owners)
    labels = np.arange(len(counts))
    for first, second in itertools.combinations(np.flatnonzero(counts >= max(LEAST_SHARE * len(z) / 2, 2)), 2):
        if labels[first] != labels[second] and not _valley(z[owners == first], z[owners == second]):
            labels[labels == labels[second]] = labels[first]
    groups = [np.flatnonzero(labels[owners] == label) for label in np.unique(labels)]
    groups = [group for group in groups if len(group) >= max(LEAST_SHARE * len(z), 10)]
    every = np.arange(len(z))
    heaviest = max(groups, key=len, default=every)
    groups = [group for group in groups if group is heaviest or _valley(z[heaviest], z[group], beyond_chance=True)]
    return groups if len(groups) > 1 else [every]


def _valley(first: Floats, second: Floats, beyond_chance: bool = False) -> bool:
    """Whether the draws thin out between the two groups, along the line that parts them best."""
    gap = np.median(second, 0) - np.median(first, 0)
    spread = np.atleast_2d(np.cov(first.T) + np.cov(second.T))
    direction = np.linalg.solve(spread + np.diag(1e-6 * np.diagonal(spread) + 1e-3 * gap**2 + 1e-300), gap)
    start, end = np.median(first @ direction), np.median(second @ direction)
    if end <= start:
        return False
    along = (np.concatenate([first, second]) @ direction - start) / (end - start)
    # Resampling repeats draws, which in a thin tail would pass for a heap.
    counts = np.histogram(np.unique(along) if beyond_chance else along, 7, (-1 / 12, 13 / 12))[0]
    dip, rim = counts[1:-1].min(), min(counts[0], counts[-1])
    return bool(rim - dip > 3 * (rim + dip) ** 0.5 if beyond_chance else dip + 1 + dip**0.5 < 0.4 * rim)
