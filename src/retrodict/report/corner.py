"""The corner plot: each parameter's posterior against its prior, and each pair's joint posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr

from retrodict.language.arrays import Floats
from retrodict.numerics.rows import thinned
from retrodict.priors.distributions.limits import Wrapper
from retrodict.problem.settings import as_tuple, check_type
from retrodict.report.canvas import BLUE, GREEN, GREY, RED, Panel, plain, wants_log
from retrodict.results.result import Result

_MOST_SHOWN, _NUM_BINS, _MOST_DOTS = 6, 36, 3000


@dataclass(frozen=True)
class Marginal:
    """One quantity on its plotting scale, which is log10 where it spans decades."""

    label: str
    draws: Floats
    edges: Floats
    prior: Floats | None
    """The prior's density in each bin."""
    marks: Mapping[str, float]
    is_count: bool


def corner_panels(result: Result, truth: Mapping[str, float] | None = None, names: Sequence[str] = ()) -> list[Panel]:
    check_type(truth, Mapping[str, float] | None, "truth")
    names = result.labels(as_tuple(names))
    truth = {label: x for name, x in (truth or {}).items() for label in result.labels([name])}
    labels = set(result.setup.prior.labels)
    unknowns = [name for name in result.reported if name in labels] or list(result.reported)
    usable = [name for name in names or unknowns if np.isfinite(result.reported[name]).all()]
    chosen = usable if names else most_correlated(result, usable, _MOST_SHOWN)
    if not chosen:
        return []
    caption = "Posterior draws. On the diagonal, the grey line is the prior's density on the posterior's own scale."
    if "point_estimate" in result.summary["model"]:
        caption += " The green line is the deterministic fit."
    if len(chosen) < len(usable):
        caption += f" Of {len(usable)} parameters, the {len(chosen)} that trade off most are shown."
    marginals = [_marginal(result, name, truth) for name in chosen]
    return [Panel(caption, partial(_draw, marginals), side=min(1.25 * len(chosen) + 2.2, 12))]


def most_correlated(result: Result, names: Sequence[str], count: int) -> list[str]:
    """Those most correlated with another, in their own order."""
    if len(names) <= count:
        return list(names)
    table = np.array([result.reported[name].ravel()[:2000] for name in names[:500]])
    with np.errstate(all="ignore"):
        closest = np.nan_to_num(np.abs(np.corrcoef(table)) - np.eye(len(table))).max(1)
    return [names[i] for i in np.sort(np.argsort(-closest, kind="stable")[:count])]


def with_unit(result: Result, name: str) -> str:
    unit = result.summary["parameters"][name]["unit"]
    return f"{name} ({unit})" if unit else name


def _marginal(result: Result, name: str, truth: Mapping[str, float]) -> Marginal:
    draws = result.reported[name].ravel()
    is_count = "probabilities" in result.summary["parameters"][name] and float(np.ptp(draws)) <= 2 * _NUM_BINS
    in_logs = wants_log(draws) and not is_count
    known = {RED: truth.get(name), GREEN: result.summary["model"].get("point_estimate", {}).get(name)}
    scale = np.log10 if in_logs else np.positive
    marks = {colour: float(scale(x)) for colour, x in known.items() if x is not None and (x > 0 or not in_logs)}
    draws = scale(draws)
    ends = [*np.quantile(draws, [0.001, 0.999]), *marks.values()]
    margin = 0.1 * np.ptp(ends) or 0.1 * abs(ends[0]) or 1.0
    edges = np.linspace(min(ends) - margin, max(ends) + margin, _NUM_BINS + 1)
    if is_count:
        edges = np.arange(draws.min() - 1.5, draws.max() + 2)
    label = f"log10 {with_unit(result, name)}" if in_logs else with_unit(result, name)
    return Marginal(label, draws, edges, _prior_density(result, name, edges, in_logs), marks, is_count)


def _prior_density(result: Result, name: str, edges: Floats, in_logs: bool) -> Floats | None:
    """Where a prior uses other parameters, it is averaged over their priors."""
    prior = result.setup.prior
    unknown = prior.unknowns.get(name.partition("[")[0])
    if unknown is None or unknown.spec is None:
        return None
    values = prior.values(np.random.default_rng(0).standard_normal((200 if unknown.needs else 1, prior.dimension)))
    at = (10**edges if in_logs else edges)[:, None, None]
    with np.errstate(all="ignore"):
        own = prior.distribution(unknown.name, values)
        below = np.exp(Wrapper(own).log_tails(at)[0]) if unknown.is_count else ndtr(own.to_normal(at))
    below = np.broadcast_to(below, (*below.shape[:2], len(unknown.labels)))[..., unknown.labels.index(name)].mean(1)
    return np.diff(below) / np.diff(edges)


def _draw(marginals: Sequence[Marginal], frame: Axes) -> np.ndarray:
    frame.set_axis_off()
    count, inches = len(marginals), frame.get_window_extent().width / frame.figure.dpi
    margin, step = 0.95 / inches, (1 - 1.1 / inches) / count
    axes = np.full((count, count), None, object)
    for row, down in enumerate(marginals):
        for column, across in enumerate(marginals[: row + 1]):
            box = (margin + column * step, margin + (count - 1 - row) * step, 0.94 * step, 0.94 * step)
            ax = axes[row, column] = frame.inset_axes(box)
            _histogram(ax, across) if row == column else _pair(ax, across, down)
            ax.set_xlim(across.edges[0], across.edges[-1])
            _ticks(ax.xaxis, across if row == count - 1 else None, 0.72 / (0.94 * step * inches))
            _ticks(ax.yaxis, down if column == 0 and row else None, 0.72 / (0.94 * step * inches))
    return axes


def _ticks(axis: Any, marginal: Marginal | None, offset: float) -> None:
    """Ticks are the slowest part of a plot, so only the outer axes have them."""
    if marginal is None:
        axis.set_ticks([])
        axis.set_visible(False)
        return
    low, high = marginal.edges[[0, -1]]
    inset = 0.06 * (high - low)  # Labels at the very edge would run into the next panel's.
    ticks = [
        x for x in MaxNLocator(4, integer=marginal.is_count).tick_values(low, high) if low + inset <= x <= high - inset
    ]
    labels = [f"{x:.12g}" if 1e-3 <= abs(x) < 1e5 else _scientific(x) if abs(x) > 1e-9 * inset else "0" for x in ticks]
    horizontal = axis.axis_name == "x"
    axis.set_ticks(ticks, labels, fontsize=9, rotation=40 * horizontal, ha="right", rotation_mode="anchor")
    axis.set_label_text(plain(marginal.label), fontsize=np.clip(165 / len(marginal.label), 6, 10))
    axis.set_label_coords(*((0.5, -0.92 * offset) if horizontal else (-offset, 0.5)))


def _scientific(x: float) -> str:
    return np.format_float_scientific(float(f"{x:.11e}"), trim="-", exp_digits=1).replace("+", "")


def _histogram(ax: Axes, marginal: Marginal) -> None:
    density = np.histogram(marginal.draws, marginal.edges)[0] / len(marginal.draws) / np.diff(marginal.edges)
    ax.fill_between(marginal.edges, np.append(density, 0), step="post", color=BLUE, alpha=0.6, linewidth=0)
    if marginal.prior is not None:
        ax.plot((marginal.edges[1:] + marginal.edges[:-1]) / 2, marginal.prior, color=GREY, linewidth=1.8)
    for colour, x in marginal.marks.items():
        ax.axvline(x, color=colour, linewidth=1.2, linestyle="--")
    ax.set_ylim(-0.02 * density.max(), 1.08 * density.max())
    ax.spines[["top", "right", "left"]].set_visible(False)


def _pair(ax: Axes, across: Marginal, down: Marginal) -> None:
    x, y = thinned(across.draws, _MOST_DOTS), thinned(down.draws, _MOST_DOTS)
    ax.plot(x, y, ".", color=BLUE, markersize=2.5, alpha=0.25, markeredgewidth=0)
    for colour in across.marks.keys() & down.marks.keys():
        ax.plot(across.marks[colour], down.marks[colour], "+", color=colour, markersize=11, markeredgewidth=1.6)
    ax.set_ylim(down.edges[0], down.edges[-1])
