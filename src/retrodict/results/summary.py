"""From draws to the figures that a paper quotes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from retrodict.language.arrays import Floats

QUANTILES = {"q025": 0.025, "q05": 0.05, "q16": 0.16, "q50": 0.5, "q84": 0.84, "q95": 0.95, "q975": 0.975}
"""Together the median and the central 68%, 90% and 95% intervals."""
SETTLED = 0.1
"""The Monte Carlo error that a moment may have: as a share of the sd itself, or for a mean of half the 68% interval."""
_MOST_LISTED = 100


def describe(draws: Floats, ess: float | None = None) -> dict[str, Floats]:
    """Mean, sd and quantiles over the first axis. A moment that a few far draws decide is NaN.

    Along a curve, an error that is nothing beside the curve's largest value does not count.
    """
    with np.errstate(all="ignore"):
        figures = dict(zip(QUANTILES, np.quantile(draws, list(QUANTILES.values()), axis=0), strict=True))
        size, mean, sd = min(ess or len(draws), len(draws)), draws.mean(0), draws.std(0)
        squares = np.square((draws - mean) / sd)
        relative_error = np.sqrt((np.square(squares, out=squares).mean(0) - 1) / (4 * size))
        negligible = (1e-3 if draws.ndim > 1 else 1e-12) * np.fmax.reduce(np.abs(np.ravel(figures["q50"])))
        is_wild = (relative_error > max(SETTLED, 3 / math.sqrt(size))) & ~(relative_error * sd <= negligible)
        mean_is_wild = is_wild & (sd / math.sqrt(size) > np.fmax(SETTLED * half_width(figures), negligible))
        return {"mean": np.where(mean_is_wild, np.nan, mean), "sd": np.where(is_wild, np.nan, sd), **figures}


def half_width(line: Mapping[str, Any]) -> Any:
    """Of the 68% interval: the sd of a normal posterior, and a scale for any other."""
    return (line["q84"] - line["q16"]) / 2


def summarise(
    draws: Floats, ess: float | None, r_hat: float | None, peaks: Mapping[str, float | None], unit: str
) -> dict[str, Any]:
    """One line of the summary, with Monte Carlo errors."""
    ordered = np.sort(draws, axis=None)
    size = ess if ess and ess > 0 else math.nan
    line: dict[str, Any] = describe(ordered, size if size > 0 else None) | {**peaks, "ess": ess, "r_hat": r_hat}
    line["mcse_mean"] = line["sd"] / math.sqrt(size)
    for key in ("q05", "q50", "q95"):
        # The share of draws below a quantile is binomial; half the span of one sd of it is the quantile's error.
        p = QUANTILES[key]
        ranks = (p + np.array([-1, 1]) * math.sqrt(p * (1 - p) / size)) * (len(ordered) - 1)
        with np.errstate(all="ignore"):
            line[f"mcse_{key}"] = np.ptp(np.interp(ranks, np.arange(len(ordered)), ordered)) / 2
    return {**as_json(line), "unit": unit}


def summarise_counts(draws: Floats) -> dict[str, Any]:
    """What changes in the line of a whole number: its quantiles are whole, and its likeliest values are listed."""
    values, counts = np.unique(draws, return_counts=True)
    likeliest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LISTED])
    line = dict(zip(QUANTILES, np.quantile(draws, list(QUANTILES.values()), method="inverted_cdf"), strict=True))
    line |= {"mean": draws.mean(), "sd": draws.std()} if len(values) <= _MOST_LISTED else {}
    return as_json(line | {"probabilities": {f"{values[i]:.0f}": counts[i] / draws.size for i in likeliest}})


def as_json(value: Any) -> Any:
    """Python's own types throughout, with null for what is not finite, which JSON cannot hold."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rounded(value: float | None, uncertainty: float | None, beside: float | None = None) -> str:
    """The value, to the place of the uncertainty's second digit. It has an exponent if that `beside` it has."""
    if value is None:
        return "-"
    if not uncertainty or uncertainty < abs(value) * 1e-14:
        return f"{value:.6g}"
    place = math.floor(math.log10(float(f"{uncertainty:.1e}"))) - 1
    value = round(value, -place) + 0.0
    magnitude = math.floor(math.log10(max(abs(value), uncertainty)))
    is_plain = "e" not in rounded(beside, uncertainty) if beside else -4 < magnitude < 6
    if is_plain:
        return f"{value:.{max(0, -place)}f}"
    return f"{value / 10.0**magnitude:.{max(0, magnitude - place)}f}e{magnitude}"


def quoted(line: Mapping[str, Any]) -> dict[str, str]:
    """The mean, the sd, the median and the ends of the 68% and 95% intervals, each with the digits that it deserves."""
    keys = ("q025", "q16", "q50", "q84", "q975")
    points = [line[key] for key in keys]
    if None in points:
        return dict.fromkeys(("mean", "sd", *keys), "-")
    usual = min(line["sd"] or math.inf, 2 * half_width(line)) or line["sd"]
    shown = {"mean": rounded(line["mean"], line["sd"] or usual), "sd": rounded(line["sd"], line["sd"], line["mean"])}
    if "probabilities" in line:
        return shown | {key: f"{value:.0f}" for key, value in zip(keys, points, strict=True)}
    gaps = np.diff(points)
    for key, value, gap in zip(keys, points, np.fmin([gaps[0], *gaps], [*gaps, gaps[-1]]), strict=True):
        # Where the posterior spans decades or is lopsided, one place cannot serve both ends of an interval.
        own = min(gap, abs(value)) if points[0] * points[-1] > 0 else gap
        shown[key] = rounded(value, own if own and usual and not usual / 4 < own < 4 * usual else usual)
    return shown
