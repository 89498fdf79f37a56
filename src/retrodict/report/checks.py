"""Whether the model could have given the readings: residuals, and the posterior predictive check."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from retrodict.inference.setup import Setup
from retrodict.language.functions import is_text
from retrodict.language.tree import names_in
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import thinned
from retrodict.report.axes import (
    BLUE,
    COLOURS,
    GREY,
    colour_bar,
    dots,
    label_axes,
    label_ticks,
    legend_above,
    plain,
    wants_log,
)
from retrodict.report.canvas import Panel
from retrodict.report.curves import BAND
from retrodict.report.facets import MOST_POINTS, facets_of
from retrodict.report.fit import is_logarithmic, observations_named, replicates
from retrodict.results.findings.residuals import Residuals, residuals
from retrodict.results.result import Result
from retrodict.results.units import with_unit

_MOST_PANELS, _MIN_DRAWS, _MIN_READINGS, _NUM_LEVELS = 6, 40, 5, 200
_RESIDUALS = "Residuals, in noise sds. About 95% should lie in the band, with no pattern."
_RESIDUAL_MAP = "Residuals, in noise sds. They should show no pattern."
_FEWEST_MAPPED, _MOST_MAPPED, _LONGEST_LEGEND = 100, 20_000, 100
_THINNEST_BAND = 0.04  # As a share of the axis.


def residual_panels(result: Result, observed: str | Sequence[str] = (), most: int = _MOST_PANELS) -> list[Panel]:
    """Past `most` observed columns, they stand side by side in one panel."""
    wanted = observations_named(result.setup, observed)
    every = [found for found in residuals(result) if found.observation in wanted]
    if len(every) > most:
        return [Panel(_RESIDUALS, partial(_draw_side_by_side, every))]
    panels = []
    for found in every:
        caption, draw = _RESIDUALS, partial(_draw_residuals, result.setup, found)
        if plane := _plane_of(found.observation, result.setup):
            caption, draw = _RESIDUAL_MAP, partial(_draw_over_plane, result.setup, found, plane)
        panels.append(Panel(caption, draw, is_small=len(every) > 4))
    return panels


def _plane_of(o: Observation, setup: Setup) -> list[str]:
    """The two conditions over which many readings are scattered, as in an image, if there are just two."""
    columns = o.row_set.columns
    names = [name for name in names_in(*o.spec.signal) if name in columns and (columns[name] != columns[name][0]).any()]
    is_plane = len(names) == 2 and all(
        not is_text(columns[name]) and np.isfinite(columns[name]).all() for name in names
    )
    return names if is_plane and o.size >= _FEWEST_MAPPED and not facets_of(o, setup, overlay=True)[0].along else []


def _draw_over_plane(setup: Setup, found: Residuals, plane: Sequence[str], ax: Axes) -> None:
    rows = np.random.default_rng(0).permutation(found.observation.size)[:_MOST_MAPPED]
    x, y = (found.observation.row_set.columns[name][rows] for name in plane)
    area = min(ax.bbox.width * ax.bbox.height * (72 / ax.figure.dpi) ** 2 / len(rows), 40)
    style: Any = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3, "marker": "s", "linewidths": 0, "rasterized": True}
    colour_bar(ax, ax.scatter(x, y, area, found.scores[rows], **style), f"residual of {found.observation.name}")
    label_axes(ax, *(with_unit(setup.problem, name) for name in plane))


def predictive_panels(result: Result, observed: str | Sequence[str] = (), most: int = _MOST_PANELS) -> list[Panel]:
    """The readings' distribution function against those of replicated data. The longest columns come first."""
    every = [o for o in observations_named(result.setup, observed) if o.size >= _MIN_READINGS]
    shown = sorted(every, key=lambda o: -o.size)[:most] if len(result.fitted) >= _MIN_DRAWS else []
    caption = (
        "Predictive check: the share of readings at or below each value, or of their residuals where the noise is too "
        "slight to see. The black line should keep mostly within the band, which holds 95% of data sets simulated from "
        "the posterior."
    )
    caption += f" The {most} longest of {len(every)} observed columns are shown." if len(every) > most else ""
    return [Panel(caption, partial(_draw_predictive, result, o), is_small=len(shown) > 4) for o in every if o in shown]


def _draw_predictive(result: Result, o: Observation, ax: Axes) -> None:
    y, replicated, noise = replicates(result, o)
    in_logs, label = is_logarithmic(o), with_unit(result.setup.problem, o.name)
    edges = (np.log if in_logs else np.positive)(_order_statistics(replicated))
    if np.median(edges[1] - edges[0]) < _THINNEST_BAND * np.ptp(edges):
        in_logs, label = False, f"residual of {o.name} (sd)"
        y, replicated = np.broadcast_to(noise.residual(y), replicated.shape), noise.residual(replicated)
    # The band's edges step where those of the order statistics lie.
    steps = np.vstack([np.median(np.sort(np.atleast_2d(y)), axis=0), _order_statistics(replicated)])
    levels = np.unique(np.c_[thinned(steps.T, _NUM_LEVELS).T, steps[:, -1]])
    levels = levels[np.isfinite(levels)]
    own, *others = (np.searchsorted(x, levels, "right") / len(x) for x in (steps[0], *np.sort(replicated)))
    low, _, high = np.quantile(others, BAND, axis=0)
    ax.fill_between(levels, low, high, step="post", color=BLUE, alpha=0.35, linewidth=0, label="simulated")
    ax.step(levels, own, where="post", color="black", linewidth=1, label="measured")
    if in_logs:
        ax.set_xscale("log")
    label_axes(ax, label, "share of readings")
    legend_above(ax)


def _order_statistics(replicated: np.ndarray) -> np.ndarray:
    """(low or high, rank): the 95% interval of the least reading of a data set, of the next, and so on."""
    return np.quantile(np.sort(replicated), BAND[::2], axis=0, method="nearest")


def _draw_band(ax: Axes) -> None:
    ax.axhspan(-1.96, 1.96, color=GREY, alpha=0.13, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.8)


def _draw_residuals(setup: Setup, found: Residuals, ax: Axes) -> None:
    o, (facet, *at_rest) = found.observation, facets_of(found.observation, setup, overlay=True)
    along, series = facet.along, facet.series
    if at_rest:
        along, series = "", {"": thinned(np.arange(o.size), MOST_POINTS)}
    if len(series) > len(COLOURS) or (len(series) > 1 and sum(map(len, series)) > _LONGEST_LEGEND):
        series = {"": np.random.default_rng(0).permutation(o.size)[:MOST_POINTS]}
    numbers = o.row_set.rows
    x = facet.columns[along] if along else np.arange(o.size) if numbers is None or is_text(numbers) else numbers
    _draw_band(ax)
    for colour, (name, rows) in zip(COLOURS, series.items(), strict=False):
        label = plain(name) if len(series) > 1 else "_residual"
        ax.plot(x[rows], found.scores[rows], **dots(o.size, colour), label=label)
    if along and wants_log(x):
        ax.set_xscale("log")
    label_axes(ax, with_unit(setup.problem, along) if along else "row", f"residual of {o.name} (sd)")
    legend_above(ax, is_needed=len(series) > 1)


def _draw_side_by_side(every: Sequence[Residuals], ax: Axes) -> None:
    """Each column's residuals keep their order from left to right, so that a trend shows."""
    _draw_band(ax)
    names = list(dict.fromkeys(found.observation.name for found in every))
    for place, name in enumerate(names):
        scores = np.concatenate([found.scores for found in every if found.observation.name == name])
        scores = thinned(scores, max(50, 2 * MOST_POINTS // len(names)))
        style = dots(sum(len(found.scores) for found in every) // 2, COLOURS[place % 2])
        ax.plot(place + np.linspace(-0.4, 0.4, len(scores) + 2)[1:-1], scores, **style, label=f"_{plain(name)}")
    label_axes(ax, "observed column", "residual (sd)")
    label_ticks(ax, names)
