"""Adaptive sampling of a function of one coordinate, until no crossing of a level can lie hidden between samples."""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import maximum_filter1d

from retrodict.language.arrays import Floats

_FIRST_SAMPLES = 4097  # More would find narrower lone bumps, at the cost of an evaluation each.
_GOLDEN = (5**0.5 - 1) / 2  # Uneven samples cannot keep in step with a periodic function.
_BEND = 0.05  # A sample may lie off its neighbours' chord by this share of their rise, or of its distance from a level.
_NOISE = 1e-10  # Of a usual value.
_REACH = 3  # Intervals this near to an unresolved one are split too, since a few may look resolved by chance.


def first_samples(low: float, high: float) -> Floats:
    counts = np.arange(1.0, _FIRST_SAMPLES - 1)
    shares = (counts + (counts * counts * _GOLDEN % 1 - 0.5) / 2) / (_FIRST_SAMPLES - 1)
    return np.r_[low, low + (high - low) * shares, high]


def resolved(
    function: Callable[[Floats], Floats],
    distance: Callable[[Floats], Floats],
    samples: Floats,
    narrowest: Callable[[Floats], Floats],
    most: int,
) -> tuple[Floats, Floats] | None:
    """More samples (lane or 1, sample) and the values there, or None if it takes over `most` values.

    `distance` is from a value to the nearest level. Intervals under `narrowest` at their place may hold a jump.
    """
    values = function(samples)
    while values.size <= most:
        widths, rises = np.diff(samples), np.diff(values)
        before, after, is_wide = widths[:, :-1], widths[:, 1:], widths > narrowest(samples[:, 1:])
        bend = np.abs(rises[:, :-1] * after - rises[:, 1:] * before) / (before + after)
        room = np.maximum(np.abs(rises[:, :-1] + rises[:, 1:]), distance(values[:, 1:-1]))
        noise = _NOISE * np.median(np.abs(values[:, :: values.shape[1] // 64]), axis=1, keepdims=True)
        is_rough = ((bend > _BEND * room + noise) & is_wide[:, :-1] & is_wide[:, 1:]).any(0)
        if not is_rough.any():
            return samples, values
        (split,) = np.nonzero(maximum_filter1d(np.r_[is_rough, False], 2 * _REACH + 1))
        added = samples[:, split] + widths[:, split] * (0.4 + 0.2 * (split * split * _GOLDEN % 1))
        samples, values = np.insert(samples, split + 1, added, 1), np.insert(values, split + 1, function(added), 1)
    return None
