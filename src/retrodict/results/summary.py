"""From draws to the figures that a paper quotes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from retrodict.language.arrays import Floats

QUANTILES = {"q025": 0.025, "q05": 0.05, "q16": 0.16, "q50": 0.5, "q84": 0.84, "q95": 0.95, "q975": 0.975}
"""Together the median and the central 68%, 90% and 95% intervals."""


def describe(draws: Floats) -> dict[str, Floats]:
    """Mean, sd and quantiles over the first axis."""
    with np.errstate(all="ignore"):
        quantiles = np.quantile(draws, list(QUANTILES.values()), axis=0)
        return {"mean": draws.mean(0), "sd": draws.std(0), **dict(zip(QUANTILES, quantiles, strict=True))}


def summarise(draws: Floats, ess: float | None, r_hat: float | None, mode: float | None, unit: str) -> dict[str, Any]:
    """One line of the summary, with Monte Carlo errors."""
    ordered = np.sort(draws, axis=None)
    line: dict[str, Any] = describe(ordered) | {"mode": mode, "ess": ess, "r_hat": r_hat}
    size = ess if ess and ess > 0 else math.nan
    line["mcse_mean"] = line["sd"] / math.sqrt(size)
    for key in ("q05", "q50", "q95"):
        # The share of draws below a quantile is binomial; half the span of one sd of it is the quantile's error.
        p = QUANTILES[key]
        ranks = (p + np.array([-1, 1]) * math.sqrt(p * (1 - p) / size)) * (len(ordered) - 1)
        with np.errstate(all="ignore"):
            line[f"mcse_{key}"] = np.ptp(np.interp(ranks, np.arange(len(ordered)), ordered)) / 2
    return {**as_json(line), "unit": unit}


def as_json(value: Any) -> Any:
    """Python's own types throughout, with null for what is not finite, which JSON cannot hold."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rounded(value: float | None, uncertainty: float | None) -> str:
    """The value, to the place of the uncertainty's second digit."""
    if value is None:
        return "-"
    if not uncertainty or uncertainty < abs(value) * 1e-14:
        return f"{value:.6g}"
    place = math.floor(math.log10(float(f"{uncertainty:.1e}"))) - 1
    value = round(value, -place) + 0.0
    magnitude = math.floor(math.log10(max(abs(value), uncertainty)))
    if -4 < magnitude < 6:
        return f"{value:.{max(0, -place)}f}"
    return f"{value / 10.0**magnitude:.{max(0, magnitude - place)}f}e{magnitude}"


def resolution(line: Mapping[str, Any]) -> float | None:
    """What to round a line by: its sd, unless a heavy tail or a far mode has blown that up."""
    if line["sd"] is None or line["q84"] is None or line["q16"] is None:
        return None
    return min(line["sd"], line["q84"] - line["q16"]) or line["sd"]
