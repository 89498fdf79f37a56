"""Whether the model could have given the readings: residuals, and the posterior predictive check."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from retrodict.inference.setup import Setup
from retrodict.language.functions import is_text
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import thinned
from retrodict.report.canvas import (
    BLUE,
    COLOURS,
    GREY,
    Panel,
    dots,
    label_axes,
    label_ticks,
    legend_above,
    plain,
    wants_log,
)
from retrodict.report.curves import BAND, at_readings, is_logarithmic, observations_named
from retrodict.report.facets import MOST_POINTS, facets_of
from retrodict.results.findings.residuals import Residuals, residuals
from retrodict.results.result import Result
from retrodict.results.units import with_unit

_MOST_PANELS, _MIN_DRAWS, _MIN_READINGS, _NUM_LEVELS = 6, 40, 5, 200
_RESIDUALS = "Residuals, in noise sds. About 95% should lie in the band, with no pattern."


def residual_panels(result: Result, observed: str | Sequence[str] = (), most: int = _MOST_PANELS) -> list[Panel]:
    """Past `most` observed columns, they stand side by side in one panel."""
    wanted = observations_named(result.setup, observed)
    every = [found for found in residuals(result) if found.observation in wanted]
    if len(every) > most:
        return [Panel(_RESIDUALS, partial(_draw_side_by_side, every))]
    return [Panel(_RESIDUALS, partial(_draw_residuals, result.setup, x), is_small=len(every) > 4) for x in every]


def predictive_panels(result: Result, observed: str | Sequence[str] = (), most: int = _MOST_PANELS) -> list[Panel]:
    """The readings' distribution function against those of replicated data. The longest columns come first."""
    every = [o for o in observations_named(result.setup, observed) if o.size >= _MIN_READINGS]
    shown = sorted(every, key=lambda o: -o.size)[:most] if len(result.fitted) >= _MIN_DRAWS else []
    caption = (
        "Predictive check: the share of readings at or below each value. The black line should keep mostly within the "
        "band, which holds 95% of data sets simulated from the posterior."
    )
    caption += f" The {most} longest of {len(every)} observed columns are shown." if len(every) > most else ""
    return [Panel(caption, partial(_draw_predictive, result, o), is_small=len(shown) > 4) for o in every if o in shown]


def _draw_predictive(result: Result, o: Observation, ax: Axes) -> None:
    rng = np.random.default_rng(0)
    if o.correlation:  # Its replicates are drawn together.
        values, predictions = result.fitted_draws(200)
        noise = o.noise(values, [predictions[:, part] for part in result.setup.likelihood.term_slices[o]])
        y, replicated = o.observed, noise.sample(rng, (len(predictions), o.size))
    else:
        arguments = at_readings(result, o, rows := rng.permutation(o.size)[:MOST_POINTS])
        y, replicated = o.observed[rows], o.spec.bind(arguments, np).sample(rng, arguments[0].shape)
    pooled = np.nanquantile(thinned(replicated.ravel(), 20_000), np.linspace(0.002, 0.998, _NUM_LEVELS), method="lower")
    levels = np.union1d(pooled, np.append(thinned(np.sort(y), _NUM_LEVELS), y.max()))
    shares = np.array([np.searchsorted(np.sort(one), levels, "right") for one in (y, *replicated)]) / len(y)
    low, _, high = np.quantile(shares[1:], BAND, axis=0)
    ax.fill_between(levels, low, high, step="post", color=BLUE, alpha=0.35, linewidth=0, label="simulated")
    ax.step(levels, shares[0], where="post", color="black", linewidth=1, label="measured")
    if is_logarithmic(o):
        ax.set_xscale("log")
    label_axes(ax, with_unit(result.setup.problem, o.name), "share of readings")
    legend_above(ax)


def _draw_band(ax: Axes) -> None:
    ax.axhspan(-1.96, 1.96, color=GREY, alpha=0.13, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.8)


def _draw_residuals(setup: Setup, found: Residuals, ax: Axes) -> None:
    o, (facet, *at_rest) = found.observation, facets_of(found.observation, setup, overlay=True)
    along, series = facet.along, facet.series
    if at_rest:
        along, series = "", {"": thinned(np.arange(o.size), MOST_POINTS)}
    if len(series) > len(COLOURS):
        series = {"": np.concatenate(list(series.values()))}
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
        style = dots(len(scores) * len(names), COLOURS[place % 2])
        ax.plot(place + np.linspace(-0.4, 0.4, len(scores) + 2)[1:-1], scores, **style, label=f"_{plain(name)}")
    label_axes(ax, "observed column", "residual (sd)")
    label_ticks(ax, names)
