"""The plots of calibrations, sweeps and profiles."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import bdtrik

from retrodict.language.arrays import Floats
from retrodict.numerics.rows import Columns
from retrodict.report.axes import BLUE, GREY, LOG_RATIO, RED, label_axes, plain
from retrodict.report.canvas import Panel
from retrodict.results.units import labelled

_MOST_PANELS, _NUM_BINS, _LOWEST = 12, 10, -3.8


def rank_panels(ranks: Mapping[str, Floats]) -> list[Panel]:
    """Where there are many, those least like uniform."""
    worst = sorted(ranks, key=lambda name: -_counts(ranks[name]).var())[:_MOST_PANELS]
    caption = "Ranks of the true {}. A calibrated fit keeps each bar in the grey band 99 times in 100."
    return [Panel(caption.format(name), partial(_draw_ranks, name, ranks[name])) for name in ranks if name in worst]


def sweep_panels(
    setting: str,
    values: Sequence[Any],
    summaries: Sequence[Mapping[str, Any]],
    errors: Sequence[float],
    truth: Mapping[str, float],
) -> list[Panel]:
    shared = [name for name in summaries[0]["parameters"] if all(name in s["parameters"] for s in summaries)]
    colours, panels = [BLUE if summary["converged"] else GREY for summary in summaries], []
    for name in shared[: _MOST_PANELS - 1]:
        bars = np.array([[s["parameters"][name][key] for s in summaries] for key in ("q05", "q50", "q95")], float)
        label = labelled(name, summaries[0]["parameters"][name]["unit"])
        draw = partial(_draw_sweep, setting, values, f"{label}, 90% interval", bars, colours, truth.get(name))
        panels.append(Panel(f"{name} against {setting}. Grey fits did not converge.", draw))
    draw = partial(_draw_sweep, setting, values, "relative L2 error", np.array([errors]), colours, None)
    return [*panels, Panel("The error of the posterior mean against the reference.", draw)] if errors else panels


def profile_panels(
    points: Mapping[str, Columns], units: np.ndarray, top: float, roots: Mapping[int, float]
) -> list[Panel]:
    caption = "Profile likelihoods. An interval holds the values at which the curve lies above its level's line."
    labels = [labelled(name, unit) for name, unit in zip(points, units, strict=True)]
    return [
        Panel(
            caption,
            partial(_draw_profile, label, x["value"], x["log_likelihood"] - top, roots),
            is_small=len(points) > 4,
        )
        for label, x in zip(labels, points.values(), strict=True)
    ]


def _draw_profile(label: str, values: Floats, heights: Floats, roots: Mapping[int, float], ax: Axes) -> None:
    for level, root in roots.items():
        ax.axhline(-(root**2) / 2, color=GREY, linestyle="--", linewidth=0.8)
        place = (1, -(root**2) / 2, f"{level}%")
        ax.text(*place, transform=ax.get_yaxis_transform(), ha="right", va="bottom", color=GREY, fontsize="small")
    inside = np.flatnonzero(heights > min(_LOWEST, heights.max() - 1))
    shown = slice(max(inside[0] - 1, 0), inside[-1] + 2)
    values = values[shown]
    ax.plot(values, heights[shown], color=BLUE, linewidth=1.2, marker="o", markersize=2)
    ax.set(xscale="log" if values[-1] > LOG_RATIO * values[0] > 0 else "linear", ylim=(_LOWEST, 0.2))
    label_axes(ax, label, "log likelihood less the best")


def _counts(ranks: Floats) -> np.ndarray:
    return np.histogram(ranks, _NUM_BINS, (0, 1))[0]


def _draw_ranks(name: str, ranks: Floats, ax: Axes) -> None:
    low, high = np.ceil(np.nan_to_num(bdtrik([0.005, 0.995], len(ranks), 1 / _NUM_BINS)))
    ax.axhspan(low, high, color=GREY, alpha=0.2, linewidth=0)
    ax.stairs(_counts(ranks), np.linspace(0, 1, _NUM_BINS + 1), fill=True, color=BLUE, alpha=0.7)
    label_axes(ax, f"rank of the true {name}", "fits")


def _draw_sweep(
    setting: str, values: Sequence[Any], label: str, bars: Floats, colours: list[str], truth: float | None, ax: Axes
) -> None:
    steps = np.arange(len(values))
    ax.vlines(steps, bars[0], bars[-1], colors=colours, linewidth=2)
    ax.scatter(steps, bars[len(bars) // 2], c=colours, s=25)
    if truth is not None:
        ax.axhline(truth, color=RED, linestyle="--", linewidth=1)
    label_axes(ax, setting, label)
    ax.set_xticks(steps, [plain(value) for value in values], fontsize=8)
    ax.set_xlim(-0.5, len(values) - 0.5)
