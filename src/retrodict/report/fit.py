"""Data against the model: the credible band of the curve, and the band of a new reading."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from retrodict.errors import ProblemError, choices
from retrodict.fitting.audit import by_other_method
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.language.tree import names_in
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import take, thinned
from retrodict.priors.distributions.base import Distribution
from retrodict.problem.settings import as_tuple, check_type
from retrodict.report.axes import BLUE, COLOURS, GREY, RED, dots, label_axes, legend_above, plain, wants_log
from retrodict.report.canvas import Panel
from retrodict.report.curves import (
    BAND,
    MOST_PANELS,
    NUM_DRAWS,
    Lines,
    between_rows,
    can_run,
    draw_band,
    finish,
    line_along,
    num_draws_to_plot,
    series_label,
)
from retrodict.report.facets import MOST_POINTS, Facet, chosen, facets_of
from retrodict.results.quantities import Quantity
from retrodict.results.result import Result
from retrodict.results.units import with_unit

_FEWEST_BINNED, _FEWEST_CHECKED, _MOST_CHECKED = 30, 8, 100


def observations_named(setup: Setup, names: str | Sequence[str]) -> list[Observation]:
    """All, if none is named."""
    every = setup.likelihood.observations
    for name in as_tuple(names):
        if all(o.name != name for o in every):
            raise ProblemError(f"Nothing observed is called {name!r}.{choices(str(name), {o.name for o in every})}")
    return [o for o in every if not names or o.name in as_tuple(names)]


def fit_panels(
    result: Result,
    truth: Mapping[str, Any] | None = None,
    fan: int = 0,
    observed: str | Sequence[str] = (),
    groups: Any = (),
    overlay: bool = False,
    most: int = MOST_PANELS,
) -> list[Panel]:
    """`fan` draws that many single curves instead of the bands."""
    check_type(truth, Mapping[str, Any] | None, "truth")
    setup, panels = result.setup, []
    every = {o: facets_of(o, setup, overlay) for o in observations_named(setup, observed) if len(result.fitted)}
    shown, note = chosen(every, groups, most)
    is_small = sum(map(len, shown.values())) > 4
    for o, some in shown.items():
        along = [facet for facet in some if facet.along]
        lines = cache(partial(_model_lines, result, o, along))
        true_lines = cache(partial(_true_lines, result, o, along, truth)) if truth else None
        thinning = " Not every reading is shown." if any(facet.is_thinned for facet in some) else ""
        for facet in some:
            if facet.along:
                caption = "Dots are readings. The dark band holds the model's curve, the pale band a new reading"
                draw = partial(_draw_curves, result, o, facet, lines, true_lines, fan)
            elif o.size < _FEWEST_BINNED and _are_replicates(o):
                caption = "Dots are repeated readings. The dark band holds the model, the pale band a new reading"
                draw = partial(_draw_replicates, result, o)
            elif _are_replicates(o):
                caption = "The line counts readings. The band holds the count of simulated ones in a bin"
                draw = partial(_draw_histogram, result, o)
            else:
                caption = "Readings against the model. Thick bars hold the model, thin bars a new reading"
                draw = partial(_draw_against_model, result, o, facet)
            caption = f"{caption}, at 95%.{thinning}{note}"
            panels.append(Panel(caption, draw, title=_title(setup, o, facet), is_small=is_small))
    return panels


def point_panels(setup: Setup, predicted: Floats) -> list[Panel]:
    """The model at one point, from its prediction (reading,) of every reading."""
    observations = setup.likelihood.observations
    parts = dict(zip(observations, np.split(predicted, np.cumsum([o.size for o in observations])[:-1]), strict=True))
    shown, _ = chosen({o: facets_of(o, setup) for o in observations}, (), MOST_PANELS)
    pairs = [(o, facet) for o, some in shown.items() for facet in some]
    return [
        Panel("", partial(_draw_point, setup, o, f, parts[o]), title=_title(setup, o, f), is_small=len(pairs) > 4)
        for o, f in pairs
    ]


def _title(setup: Setup, o: Observation, facet: Facet) -> str:
    """Where nothing else tells two tables of the same column apart, their numbers do."""
    is_shared = sum(other.name == o.name for other in setup.likelihood.observations) > 1
    return facet.title or (f"[[data]] {o.block + 1}" if is_shared else "")


def _at_readings(result: Result, o: Observation, rows: np.ndarray) -> list[Floats]:
    """The noise's arguments, (draw, reading), from the stored predictions."""
    values, predictions = result.fitted_draws(NUM_DRAWS)
    terms = [predictions[:, part][:, rows] for part in result.setup.likelihood.term_slices[o]]
    arguments = o.arguments(values, terms, take(o.row_set.columns, rows))
    return [np.broadcast_to(x, (len(predictions), len(rows))) for x in arguments]


def _reading(o: Observation) -> Quantity:
    spec = replace(o.spec, correlation=None)
    return Quantity(o.name, spec.nodes, (), {}, spec)


def _model_lines(result: Result, o: Observation, some: Sequence[Facet]) -> Lines:
    if can_run(result) and some[0].is_continuous:
        with suppress(ProblemError):  # The model may have no value between the readings.
            return between_rows(result, some, _reading(o), num_draws_to_plot(result))
    return {f: [(f.columns[f.along][rows], _at_readings(result, o, rows)) for rows in f.series.values()] for f in some}


def _true_lines(result: Result, o: Observation, some: Sequence[Facet], truth: Mapping[str, Any]) -> Lines:
    """From a function of the horizontal axis under the observed name, or else from the parameters' true values."""
    setup = result.setup
    if callable(known := truth.get(o.name)):
        lines = {facet: line_along(setup, facet, next(iter(facet.series.values())), 1) for facet in some}
        return {facet: [(line, [known(line)])] for facet, line in lines.items()}
    values = thinned(result.values, 1)
    for name, unknown in setup.prior.unknowns.items():
        if None not in (given := [truth.get(label, truth.get(name)) for label in unknown.labels]):
            values[name] = np.array(given, float).reshape(values[name].shape)
        elif name in setup.likelihood.model_parameters:
            raise ProblemError(
                f"The true curve needs a value for {name}, or a function under {o.name!r}. Add one to truth."
            )
    if setup.model.traits.is_trained:  # A network's curve follows its weights, not the parameters.
        result = replace(result, setup=by_other_method(setup), state={})
    found = between_rows(replace(result, values=values), some, _reading(o), 1)
    return {f: [(line, [o.spec.bind(arguments, np).curve]) for line, arguments in found[f]] for f in some}


def _bands(o: Observation, arguments: list[Floats]) -> tuple[Floats, Floats, Floats]:
    """Draws of the curve, its band, and that of a reading. Every point gets the same noise, so the band is smooth."""
    (count, size), rng = arguments[0].shape, np.random.default_rng(0)
    noise = o.spec.bind([x[:, :1] if (x == x[:, :1]).all() else x for x in arguments], np)
    repeats = max(1, 1000 // count)
    if noise.discrete or o.spec.name == "mixture":  # Their quantile functions are too slow.
        readings = noise.sample(rng, (4 * repeats, count, size)).reshape(-1, size)
    else:
        scores = ndtri((rng.permutation(repeats * count) + 0.5) / (repeats * count)).reshape(repeats, count, 1)
        readings = np.broadcast_to(noise.from_normal(scores), (repeats, count, size)).reshape(-1, size)
    curves = np.broadcast_to(noise.curve, (count, size))
    return curves, np.quantile(curves, BAND, axis=0), np.quantile(readings, BAND, axis=0)


def _is_aliased(result: Result, o: Observation, x: Floats, rows: np.ndarray, line: Floats, median: Floats) -> bool:
    """Whether the line, as drawn, misses the model's own band at the readings, as it does over hundreds of periods."""
    x, rows, known = thinned(x, _MOST_CHECKED), thinned(rows, _MOST_CHECKED), np.isfinite(line)
    low, middle, high = np.quantile(o.spec.bind(_at_readings(result, o, rows), np).curve, BAND, axis=0)
    miss = np.abs(np.interp(x, line[known], median[known]) - middle) if known.any() else np.inf
    return bool(np.mean(miss > high - low + 0.1 * np.ptp(middle) + 1e-6 * np.abs(middle)) > 0.25)


def _draw_bars(ax: Axes, x: Floats, curve: Floats, reading: Floats, colour: str, series: str | None = None) -> None:
    labels = [series_label(series or "", part, series is not None) for part in ("new reading", "model")]
    ax.vlines(x, reading[0], reading[2], color=colour, alpha=0.3, linewidth=0.8, label=labels[0])
    ax.vlines(x, curve[0], curve[2], color=colour, linewidth=2.5, label=labels[1])


def _draw_curves(
    result: Result,
    o: Observation,
    facet: Facet,
    lines: Callable[[], Lines],
    true_lines: Callable[[], Lines] | None,
    fan: int,
    ax: Axes,
) -> None:
    several, count = len(facet.series) > 1, sum(map(len, facet.series.values()))
    for i, ((name, rows), (line, arguments)) in enumerate(zip(facet.series.items(), lines()[facet], strict=True)):
        colour, (curves, curve, reading) = COLOURS[i % len(COLOURS)], _bands(o, arguments)
        x = facet.columns[facet.along][rows]
        if fan:
            ax.plot(line, curves[:fan].T, color=colour, linewidth=0.5, alpha=0.4, label="_draw")
        elif (
            len(rows) >= _FEWEST_CHECKED
            and not np.array_equal(line, x)
            and _is_aliased(result, o, x, rows, line, curve[1])
        ):
            _draw_bars(ax, x, *_bands(o, _at_readings(result, o, rows))[1:], colour, name if several else None)
        else:
            draw_band(ax, line, reading, colour, 0.16, series_label(name, "new reading", several))
            draw_band(ax, line, curve, colour, 0.5, series_label(name, "curve", several))
            ax.plot(line, curve[1], color=colour, linewidth=1, label=f"_{series_label(name, 'median', several)}")
        style = dots(count, colour if several else "black")
        ax.plot(x, o.observed[rows], **style, label=plain(name) if several else "measured")
    for i, (line, (curve,)) in enumerate(true_lines()[facet] if true_lines else ()):
        ax.plot(line, np.ravel(curve), "--", color=RED, linewidth=1, label="_truth" if i else "truth")
    _finish_readings(result.setup, o, facet, ax)


def _are_replicates(o: Observation) -> bool:
    columns = [o.row_set.columns[name] for name in names_in(*o.spec.nodes) if name in o.row_set.columns]
    return all((column == column[0]).all() for column in columns)


def _draw_replicates(result: Result, o: Observation, ax: Axes) -> None:
    _, curve, reading = _bands(o, _at_readings(result, o, np.zeros(2, int)))
    ends = np.array([0.5, o.size + 0.5])
    draw_band(ax, ends, reading, BLUE, 0.16, "new reading")
    draw_band(ax, ends, curve, BLUE, 0.5, "model")
    ax.plot(np.arange(o.size) + 1, o.observed, **dots(o.size, "black"), label="measured")
    label_axes(ax, "reading", with_unit(result.setup.problem, o.name))
    ax.locator_params("x", integer=True, min_n_ticks=1)
    legend_above(ax)


def _draw_histogram(result: Result, o: Observation, ax: Axes) -> None:
    """Where nothing tells the readings apart, the model is their distribution."""
    y, replicated, _ = replicates(result, o)
    count, whole = min(int(1.5 * len(y) ** 0.5), 50), o.spec.family.discrete
    edges = (np.geomspace if is_logarithmic(o) else np.linspace)(y.min(), y.max() + (y.min() == y.max()), count + 1)
    if whole:
        step = np.ceil(edges[1] - edges[0])
        edges = np.arange(y.min() - 0.5, y.max() + step, step)
    own, *others = (np.pad(np.histogram(x, edges)[0], (0, 1), "edge") for x in (y, *replicated))
    low, _, high = np.quantile(others, BAND, axis=0)
    ax.fill_between(edges, low, high, step="post", color=BLUE, alpha=0.35, linewidth=0, label="simulated")
    ax.step(edges, own, where="post", color="black", linewidth=1, label="measured")
    ax.set_xscale("log" if is_logarithmic(o) else "linear")
    label_axes(ax, with_unit(result.setup.problem, o.name), "readings in a bin")
    legend_above(ax)


def replicates(result: Result, o: Observation) -> tuple[Floats, Floats, Distribution]:
    """The readings, or a random choice of many; new ones (draw, reading) in their place; and their distribution."""
    rng = np.random.default_rng(0)
    if o.correlation or o.covariance:  # They are drawn together.
        values, predictions = result.fitted_draws(NUM_DRAWS)
        noise = o.noise(values, [predictions[:, part] for part in result.setup.likelihood.term_slices[o]])
        return o.observed, noise.sample(rng, (len(predictions), o.size)), noise
    rows = rng.permutation(o.size)[:MOST_POINTS]
    arguments = _at_readings(result, o, rows)
    noise = o.spec.bind(arguments, np)
    return o.observed[rows], noise.sample(rng, arguments[0].shape), noise


def _draw_against_model(result: Result, o: Observation, facet: Facet, ax: Axes) -> None:
    rows = facet.series[""]
    _, curve, reading = _bands(o, _at_readings(result, o, rows))
    _draw_bars(ax, o.observed[rows], curve, reading, BLUE)
    _finish_against_model(result.setup, o, o.observed[rows], curve[1], ax)


def _draw_point(setup: Setup, o: Observation, facet: Facet, predicted: Floats, ax: Axes) -> None:
    if not facet.along:
        _finish_against_model(setup, o, o.observed[facet.series[""]], predicted[facet.series[""]], ax)
        return
    several, count = len(facet.series) > 1, sum(map(len, facet.series.values()))
    for i, (name, rows) in enumerate(facet.series.items()):
        colour, x = COLOURS[i % len(COLOURS)], facet.columns[facet.along][rows]
        ax.plot(x, predicted[rows], color=colour, linewidth=1, label=plain(name) if several else "model")
        ax.plot(
            x,
            o.observed[rows],
            **dots(count, colour if several else "black"),
            label=series_label(name, "measured", several),
        )
    _finish_readings(setup, o, facet, ax)


def is_logarithmic(o: Observation) -> bool:
    return o.spec.name == "lognormal" and wants_log(thinned(o.observed, 2000))


def _finish_against_model(setup: Setup, o: Observation, y: Floats, predicted: Floats, ax: Axes) -> None:
    ax.plot(y, predicted, **dots(len(y), "black"), label="_median")
    ends = [y.min(), y.max()]
    ax.plot(ends, ends, color=GREY, linewidth=0.8, label="_equal")
    if is_logarithmic(o):
        ax.set(xscale="log", yscale="log")
    label_axes(ax, *(f"{side} {with_unit(setup.problem, o.name)}" for side in ("observed", "predicted")))
    legend_above(ax)


def _finish_readings(setup: Setup, o: Observation, facet: Facet, ax: Axes) -> None:
    """Groups share their limits, so that they can be compared, unless that would flatten this one."""
    if ax.dataLim.height > np.ptp(o.observed) / 4:
        ax.update_datalim([(0, o.observed.min()), (0, o.observed.max())], updatex=False)
    finish(setup, facet, o.name, is_logarithmic(o), ax)
