"""The corner plot: each parameter's posterior against its prior, and each pair's joint posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.patches import StepPatch
from matplotlib.ticker import MaxNLocator, NullLocator
from scipy.special import ndtr

from retrodict.language.arrays import Floats
from retrodict.numerics.rows import thinned
from retrodict.priors.distributions.limits import Wrapper
from retrodict.priors.earlier import EarlierCopula
from retrodict.problem.settings import as_tuple, check_type
from retrodict.report.axes import BLUE, GREEN, GREY, RED, TickLabels, axis_label, font_size_to_fit
from retrodict.report.canvas import Panel
from retrodict.results.result import Result
from retrodict.results.units import with_unit

_MOST_SHOWN, _NUM_BINS, _MOST_DOTS = 8, 36, 3000
Ticks: TypeAlias = tuple[list[float], list[str]]


@dataclass(frozen=True)
class Marginal:
    label: str
    in_logs: bool
    """Then bins are even in logs, and densities are per decade."""
    draws: Floats
    edges: Floats
    prior: Floats | None
    """The prior's density in each bin."""
    marks: Mapping[str, float]

    @property
    def widths(self) -> Floats:
        return np.diff(np.log10(self.edges) if self.in_logs else self.edges)


def corner_panels(result: Result, truth: Mapping[str, float] | None = None, names: Sequence[str] = ()) -> list[Panel]:
    check_type(truth, Mapping[str, float] | None, "truth")
    names = result.labels(as_tuple(names))
    truth = {label: x for name, x in (truth or {}).items() for label in result.labels([name])}
    usable = [name for name in names or _unknowns(result) if np.isfinite(result.reported[name]).all()]
    chosen = usable if names else _population_first(result, usable)
    if not chosen:
        return []
    marginals = [_marginal(result, name, truth) for name in chosen]
    caption = "Posterior draws."
    if any(marginal.prior is not None for marginal in marginals):
        caption += " On the diagonal, the grey line is the prior's density on the posterior's own scale."
    if any(GREEN in marginal.marks for marginal in marginals):
        caption += " The green line is the deterministic fit."
    if len(chosen) < len(usable):
        first = "the population's, then " if result.setup.prior.is_pooled else ""
        caption += f" {len(chosen)} of {len(usable):,} parameters are shown: {first}those that trade off most."
    return [Panel(caption, partial(_draw, marginals), side=min(1.25 * len(chosen) + 2.2, 10))]


def _unknowns(result: Result) -> list[str]:
    unknowns = result.setup.prior.unknowns
    return [name for name in result.reported if name.partition("[")[0] in unknowns] or list(result.reported)


def _population_first(result: Result, names: Sequence[str]) -> list[str]:
    """Those that other priors use, then the model's, then the noise's. Groups and elements have a plot of their own."""
    used = {name for unknown in result.setup.prior.unknowns.values() for name in unknown.needs}
    singles, chosen = [name for name in names if "[" not in name], list[str]()
    for kind in (used, result.setup.likelihood.model_parameters, singles):
        rest = [name for name in singles if name in kind and name not in chosen]
        chosen += most_correlated(result, rest, _MOST_SHOWN - len(chosen))
    if len(names) > _MOST_SHOWN and len(chosen) > 1:
        return chosen
    return chosen + most_correlated(result, [name for name in names if "[" in name], _MOST_SHOWN - len(chosen))


def most_correlated(result: Result, names: Sequence[str], count: int) -> list[str]:
    """Those most correlated with another, in their own order."""
    if len(names) <= count:
        return list(names)
    table = np.array([thinned(result.reported[name].ravel(), 2000) for name in names[:500]])
    with np.errstate(all="ignore"):
        closest = np.nan_to_num(np.abs(np.corrcoef(table)) - np.eye(len(table))).max(1)
    return [names[i] for i in np.sort(np.argsort(-closest, kind="stable")[:count])]


def _marginal(result: Result, name: str, truth: Mapping[str, float]) -> Marginal:
    draws = result.reported[name].ravel()
    in_logs = _is_plainer_in_logs(draws)
    known = {RED: truth.get(name), GREEN: result.summary["model"].get("point_estimate", {}).get(name)}
    marks = {colour: float(x) for colour, x in known.items() if x is not None and (x > 0 or not in_logs)}
    ends = (np.log10 if in_logs else np.positive)([*np.quantile(draws, [0.001, 0.999]), *marks.values()])
    margin = 0.1 * np.ptp(ends) or 0.1 * abs(ends[0]) or 1.0
    low = max(min(ends) - margin, 0 if not in_logs and min(*ends, draws.min()) > 0 else -np.inf)
    edges = (np.logspace if in_logs else np.linspace)(low, max(ends) + margin, _NUM_BINS + 1)
    if not in_logs and not (draws % 1).any():  # Each bin holds as many whole numbers.
        step = np.ceil(edges[1] - edges[0])
        edges = np.arange(np.floor(min(ends)) - step - 0.5, max(ends) + 2 * step, step)
    marginal = Marginal(with_unit(result.setup.problem, name), in_logs, draws, edges, None, marks)
    return replace(marginal, prior=_prior_density(result, name, marginal))


def _is_plainer_in_logs(draws: Floats) -> bool:
    """Whether they span a decade, and are less skewed in logs. A few whole numbers get a bin each instead."""
    low, high = np.quantile(draws, [0.02, 0.98])
    if draws.min() <= 0 or high < 10 * low or (np.ptp(draws) <= 2 * _NUM_BINS and not (draws % 1).any()):
        return False
    bulk = np.clip(draws, low, high)
    skew, log_skew = (np.mean(((x - x.mean()) / x.std()) ** 3) for x in (bulk, np.log(bulk)))
    return bool(skew > abs(log_skew) + 0.3)


def _prior_density(result: Result, name: str, marginal: Marginal) -> Floats | None:
    """Where a prior uses other parameters, it is averaged over their priors."""
    prior = result.setup.prior
    unknown = prior.unknowns.get(name.partition("[")[0])
    if unknown is None or unknown.spec is None or (isinstance(unknown.copula, EarlierCopula) and not unknown.is_number):
        return None
    values = prior.values(np.random.default_rng(0).standard_normal((200 if unknown.needs else 1, prior.dimension)))
    at = marginal.edges[:, None, None]
    with np.errstate(all="ignore"):
        own = prior.distribution(unknown.name, values)
        below = np.exp(Wrapper(own).log_tails(at)[0]) if unknown.is_count else ndtr(own.to_normal(at))
    below = np.broadcast_to(below, (*below.shape[:2], len(unknown.labels)))[..., unknown.labels.index(name)].mean(1)
    return np.diff(below) / marginal.widths


def _draw(marginals: Sequence[Marginal], frame: Axes) -> np.ndarray:
    frame.set_axis_off()
    count, inches = len(marginals), frame.get_window_extent().width / frame.figure.dpi
    ticks, em = [_ticks(marginal) for marginal in marginals], rcParams["font.size"] / 72
    x, y = (max((len(label) for _, labels in some for label in labels), default=0) for some in (ticks, ticks[1:]))
    # In inches, the room that tick labels take: slanted under the last row, and level beside the first column.
    room = {"x": em * (1.9 + 0.35 * x), "y": em * (1.4 + 0.55 * y)}
    left, bottom = ((room[side] + 1.6 * em) / inches for side in "yx")
    step = (1 - max(left, bottom) - em / inches) / count
    size = min(font_size_to_fit(marginal.label, 0.88 * step * inches) for marginal in marginals)
    axes = np.full((count, count), None, object)
    for row, down in enumerate(marginals):
        for column, across in enumerate(marginals[: row + 1]):
            box = (left + column * step, bottom + (count - 1 - row) * step, 0.94 * step, 0.94 * step)
            ax = axes[row, column] = frame.inset_axes(box)
            sides = [("x", column, row == count - 1)]
            if row == column:
                _histogram(ax, across)
            else:
                _pair(ax, across, down)
                sides.append(("y", row, column == 0))
            for side, index, is_outer in sides:
                offset = room[side] / (box[2] * inches)
                _axis(ax, side, marginals[index], ticks[index] if is_outer else None, offset, size)
    return axes


def _ticks(marginal: Marginal) -> Ticks:
    low, high = np.log10(marginal.edges[[0, -1]]) if marginal.in_logs else marginal.edges[[0, -1]]
    inset = 0.06 * (high - low)  # Labels at the very edge would run into the next panel's.
    is_whole = marginal.in_logs or not (marginal.draws % 1).any()
    for num_bins in (4, 6):
        locator = MaxNLocator(num_bins, steps=[1, 2, 5, 10], integer=is_whole, min_n_ticks=1)
        places = [x for x in locator.tick_values(low, high) if low + inset <= x <= high - inset]
        if len(places) > 1:
            break
    if marginal.in_logs:
        if len(places) < 2:
            places = [np.log10(digit) + power for power in range(int(low) - 1, int(high) + 1) for digit in (1, 3)]
        places = [10.0**x for x in places if low + inset <= x <= high - inset]
    return places, TickLabels(marginal.in_logs).format_ticks(places)


def _axis(ax: Axes, side: str, marginal: Marginal, ticks: Ticks | None, offset: float, size: float) -> None:
    """Ticks are the slowest part of a plot, so only the outer axes have them. `offset` and `size` are the label's."""
    axis = getattr(ax, f"{side}axis")
    if marginal.in_logs:
        ax.update({f"{side}scale": "log"})
    ax.update({f"{side}lim": marginal.edges[[0, -1]]})
    axis.set_label_text(axis_label(marginal.label), fontsize=size)
    axis.set_minor_locator(NullLocator())
    if ticks is None:
        axis.set_ticks([])
        axis.set_visible(False)
        return
    axis.set_ticks(*ticks, fontsize="small", rotation=40 if side == "x" else 0, ha="right", rotation_mode="anchor")
    axis.set_label_coords(*((0.5, -offset) if side == "x" else (-offset, 0.5)))


def _histogram(ax: Axes, marginal: Marginal) -> None:
    density = np.histogram(marginal.draws, marginal.edges)[0] / len(marginal.draws) / marginal.widths
    ax.add_artist(StepPatch(density, marginal.edges, facecolor=BLUE, alpha=0.6, linewidth=0, label="posterior"))
    if marginal.prior is not None:
        ax.plot(
            (marginal.edges[1:] + marginal.edges[:-1]) / 2, marginal.prior, color=GREY, linewidth=1.3, label="prior"
        )
    for colour, x in marginal.marks.items():
        ax.axvline(x, color=colour, linewidth=1.2, linestyle="--")
    ax.set_ylim(-0.02 * density.max(), 1.08 * density.max())
    ax.set(yticks=[], ylabel="density per decade" if marginal.in_logs else "density")
    ax.yaxis.set_visible(False)
    ax.spines[["top", "right", "left"]].set_visible(False)


def _pair(ax: Axes, across: Marginal, down: Marginal) -> None:
    x, y = thinned(across.draws, _MOST_DOTS), thinned(down.draws, _MOST_DOTS)
    # As vectors, so many translucent dots would make a large file that is slow to show.
    ax.plot(x, y, ".", color=BLUE, markersize=2.5, alpha=0.25, markeredgewidth=0, label="draws", rasterized=True)
    for colour in across.marks.keys() & down.marks.keys():
        ax.plot(across.marks[colour], down.marks[colour], "+", color=colour, markersize=11, markeredgewidth=1.6)
