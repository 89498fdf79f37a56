"""Data against the model, with the credible band of the curve and the band of a new reading; and defined curves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from retrodict.errors import ProblemError, choices
from retrodict.fitting.audit import by_other_method
from retrodict.inference.setup import Setup
from retrodict.language.algebra import expand_derivatives
from retrodict.language.arrays import Floats
from retrodict.language.tree import Node, is_call, names_in, symbols_in
from retrodict.likelihood.correlation import lags_in
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import Columns, take, thinned
from retrodict.problem.settings import as_tuple, check_type
from retrodict.report.canvas import BLUE, COLOURS, GREY, RED, Panel, dots, label_axes, legend_above, plain, wants_log
from retrodict.report.facets import Facet, chosen, facets, facets_of
from retrodict.results.prediction import Predicted, predict_draws
from retrodict.results.quantities import Quantity
from retrodict.results.result import Result
from retrodict.results.units import with_unit
from retrodict.runtime.context import Context

MOST_PANELS, NUM_DRAWS = 24, 200
_NUM_SLOW_DRAWS, _CURVE_POINTS, _MOST_CURVES = 20, 150, 200
BAND = [0.025, 0.5, 0.975]
Lines: TypeAlias = dict[Facet, list[tuple[Floats, list[Floats]]]]
"""For each curve of each panel: points along the axis, and arrays (draw, point) at them."""


def can_run(result: Result) -> bool:
    """Whether a plot may run the model at points of its own choosing."""
    traits = result.setup.model.traits
    return traits.answers_anywhere and (traits.is_trained or not result.summary["slow_model"])


def draws_to_plot(result: Result, count: int, wanted: Sequence[Quantity], points: Columns) -> dict[str, Predicted]:
    context = Context(is_for_plot=True)
    with closing(context.workspace):
        return predict_draws(result, min(count, result.num_draws), wanted, points, context)


def observations_named(setup: Setup, names: str | Sequence[str]) -> list[Observation]:
    """All, if none is named."""
    every = setup.likelihood.observations
    for name in [name for name in as_tuple(names) if all(o.name != name for o in every)]:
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
                draw = partial(_draw_curves, setup, o, facet, lines, true_lines, fan)
            else:
                caption = "Readings against the model. Thick bars hold the model, thin bars a new reading"
                draw = partial(_draw_against_model, result, o, facet)
            caption = f"{caption}, each at 95%.{thinning}{note}"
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


def curve_panels(
    result: Result, names: str | Sequence[str] = (), groups: Any = (), overlay: bool = False, most: int = MOST_PANELS
) -> list[Panel]:
    """Definitions that vary along a condition, but for those that the fit plot shows. `names` chooses any."""
    setup, known = result.setup, _defined_curves(result, overlay)
    for name in [name for name in as_tuple(names) if name not in known]:
        hint = choices(str(name), known) if known else " Add one to [define]."
        raise ProblemError(f"The problem defines no curve {name!r} that can be drawn.{hint}")
    signals = {node for o in setup.likelihood.observations for node in o.spec.signal}
    signals |= {node.children[0] for node in signals if is_call(node, "log")}
    wanted = as_tuple(names) or [name for name, (node, _) in known.items() if node not in signals]
    shown, note = chosen({name: known[name][1] for name in wanted}, groups, most)
    count, panels, is_small = NUM_DRAWS if can_run(result) else _NUM_SLOW_DRAWS, [], sum(map(len, shown.values())) > 4
    caption = f"Defined curves: the median and the 95% credible band, from {min(count, result.num_draws)} draws.{note}"
    for name, some in shown.items():
        with suppress(*() if names else (ProblemError,)):  # It may have no value between the readings.
            lines = _between_rows(result, some, Quantity(name, [known[name][0]], (), {}), count)
            draws = {facet: partial(_draw_defined, setup, name, facet, lines[facet]) for facet in some}
            is_real = not np.iscomplexobj(lines[some[0]][0][1][0])
            panels += [Panel(caption, draws[f], title=f.title, is_small=is_small) for f in some if is_real]
    return panels


def _defined_curves(result: Result, overlay: bool) -> dict[str, tuple[Node, list[Facet]]]:
    """Each is drawn over the first table that has its conditions, or else over the domain."""
    setup, found = result.setup, {}
    outputs, unknowns = set(setup.signature.outputs), set(setup.prior.unknowns)
    tables = [o.row_set.columns for o in setup.likelihood.observations]
    tables += [{name: np.linspace(*ends, 2)} for name, ends in setup.signature.domain.items()]
    for name in list(setup.resolver.written)[:_MOST_CURVES]:
        with suppress(ProblemError):
            node = expand_derivatives(setup.resolver.definitions[name])
            symbols, free = symbols_in(node), set(names_in(node)) - unknowns
            is_drawable = setup.model.traits.answers_anywhere or not symbols & outputs
            if free and symbols & (unknowns | outputs) and is_drawable and not lags_in(node):
                options = (facets(table, [node], setup, overlay) for table in tables if free <= set(table))
                if some := next(filter(None, ([f for f in option if f.along] for option in options)), None):
                    found[name] = node, some
    return found


def _title(setup: Setup, o: Observation, facet: Facet) -> str:
    """Where nothing else tells two tables of the same column apart, their numbers do."""
    is_shared = sum(other.name == o.name for other in setup.likelihood.observations) > 1
    return facet.title or (f"[[data]] {o.block + 1}" if is_shared else "")


def at_readings(result: Result, o: Observation, rows: np.ndarray) -> list[Floats]:
    """The noise's arguments, (draw, reading), from the stored predictions."""
    values, predictions = result.fitted_draws(NUM_DRAWS)
    terms = [predictions[:, part][:, rows] for part in result.setup.likelihood.term_slices[o]]
    arguments = o.arguments(values, terms, take(o.row_set.columns, rows))
    return [np.broadcast_to(x, (len(predictions), len(rows))) for x in arguments]


def _line(setup: Setup, facet: Facet, rows: np.ndarray, num_lines: int) -> Floats:
    """Over the domain, unless the rows cover little of it; else over the rows, or over all if there is but one."""
    every = facet.columns[facet.along]
    x, every = every[rows], every[np.isfinite(every)]
    ends = (x[0], x[-1]) if x[-1] > x[0] else (every.min(), every.max())
    size = max(60, _CURVE_POINTS * 3 // max(3, num_lines), min(600, 10 * len(x)) // max(1, num_lines // 8))
    if wants_log(every):
        return np.geomspace(*ends, size)
    low, high = setup.signature.domain.get(facet.along, ends)
    return np.linspace(low, high if ends[1] > (low + high) / 2 else low + 1.05 * (ends[1] - low), size)


def _between_rows(result: Result, some: Sequence[Facet], quantity: Quantity, count: int) -> Lines:
    """The noise's arguments, or else the curve, on fine lines. Other columns follow a nearby row."""
    columns, along = some[0].columns, some[0].along
    every = [(facet, rows) for facet in some for rows in facet.series.values()]
    lines = [_line(result.setup, facet, rows, len(every)) for facet, rows in every]
    nearest = [
        rows[np.minimum(np.searchsorted(columns[along][rows], line), len(rows) - 1)]
        for (_, rows), line in zip(every, lines, strict=True)
    ]
    points = take(columns, np.concatenate(nearest)) | {along: np.concatenate(lines)}
    predicted = draws_to_plot(result, count, [quantity], points)[quantity.name]
    found: Lines = {facet: [] for facet in some}
    for (facet, _), line, (a, b) in zip(every, lines, pairwise(accumulate(map(len, lines), initial=0)), strict=True):
        found[facet].append((line, [x[:, a:b] for x in predicted.arguments or [predicted.curve]]))
    return found


def _reading(o: Observation) -> Quantity:
    spec = replace(o.spec, correlation=None)
    return Quantity(o.name, spec.nodes, (), {}, spec)


def _model_lines(result: Result, o: Observation, some: Sequence[Facet]) -> Lines:
    if can_run(result):
        with suppress(ProblemError):  # The line may cross a hole in the domain.
            return _between_rows(result, some, _reading(o), NUM_DRAWS)
    return {f: [(f.columns[f.along][rows], at_readings(result, o, rows)) for rows in f.series.values()] for f in some}


def _true_lines(result: Result, o: Observation, some: Sequence[Facet], truth: Mapping[str, Any]) -> Lines:
    """From a function of the horizontal axis under the observed name, or else from the parameters' true values."""
    setup = result.setup
    if callable(known := truth.get(o.name)):
        lines = {facet: _line(setup, facet, next(iter(facet.series.values())), 1) for facet in some}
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
    found = _between_rows(replace(result, values=values), some, _reading(o), 1)
    return {f: [(line, [o.spec.bind(arguments, np).curve]) for line, arguments in found[f]] for f in some}


def _bands(o: Observation, arguments: list[Floats]) -> tuple[Floats, Floats, Floats]:
    """Draws of the curve, its band, and that of a reading. Every point gets the same noise, so the band is smooth."""
    (count, size), rng = arguments[0].shape, np.random.default_rng(0)
    noise = o.spec.bind([x[:, :1] if (x == x[:, :1]).all() else x for x in arguments], np)
    repeats = max(1, 1000 // count)
    if noise.discrete:  # Their quantile functions are too slow.
        readings = noise.sample(rng, (4 * repeats, count, size)).reshape(-1, size)
    else:
        scores = ndtri((rng.permutation(repeats * count) + 0.5) / (repeats * count)).reshape(repeats, count, 1)
        readings = np.broadcast_to(noise.from_normal(scores), (repeats, count, size)).reshape(-1, size)
    curves = np.broadcast_to(noise.curve, (count, size))
    return curves, np.quantile(curves, BAND, axis=0), np.quantile(readings, BAND, axis=0)


def _band(ax: Axes, x: Floats, band: Floats, colour: str, alpha: float, label: str) -> None:
    ax.fill_between(x, band[0], band[-1], color=colour, alpha=alpha, linewidth=0, label=label)


def _label(series: str, part: str, several: bool) -> str:
    """Matplotlib leaves a label that starts with _ out of the legend, where several curves need their own names."""
    return f"_{plain(series)}: {part}" if several else part


def _draw_curves(
    setup: Setup,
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
        if fan:
            ax.plot(line, curves[:fan].T, color=colour, linewidth=0.5, alpha=0.4, label="_draw")
        else:
            _band(ax, line, reading, colour, 0.16, _label(name, "new reading", several))
            _band(ax, line, curve, colour, 0.5, _label(name, "curve", several))
            ax.plot(line, curve[1], color=colour, linewidth=1, label=f"_{_label(name, 'median', several)}")
        style = dots(count, colour if several else "black")
        ax.plot(
            facet.columns[facet.along][rows], o.observed[rows], **style, label=plain(name) if several else "measured"
        )
    for i, (line, (curve,)) in enumerate(true_lines()[facet] if true_lines else ()):
        ax.plot(line, np.ravel(curve), "--", color=RED, linewidth=1, label="_truth" if i else "truth")
    _finish_readings(setup, o, facet, ax)


def _draw_defined(setup: Setup, name: str, facet: Facet, lines: list[tuple[Floats, list[Floats]]], ax: Axes) -> None:
    bands, several = [np.quantile(1.0 * draws, BAND, axis=0) for _, (draws,) in lines], len(lines) > 1
    for i, (series, (line, _), band) in enumerate(zip(facet.series, lines, bands, strict=True)):
        _band(ax, line, band, colour := COLOURS[i % len(COLOURS)], 0.35, _label(series, "95% band", several))
        ax.plot(line, band[1], color=colour, linewidth=1, label=plain(series) if several else "median")
    # A curve that only decays towards zero would show little else on a log axis.
    every = np.hstack(bands)
    _finish(setup, facet, name, wants_log(every.ravel()) and every.max() < 1e8 * every.min(), ax)


def _draw_against_model(result: Result, o: Observation, facet: Facet, ax: Axes) -> None:
    y = o.observed[rows := facet.series[""]]
    _, curve, reading = _bands(o, at_readings(result, o, rows))
    ax.vlines(y, reading[0], reading[2], color=BLUE, alpha=0.3, linewidth=0.8, label="new reading")
    ax.vlines(y, curve[0], curve[2], color=BLUE, linewidth=2.5, label="model")
    _finish_against_model(result.setup, o, y, curve[1], ax)


def _draw_point(setup: Setup, o: Observation, facet: Facet, predicted: Floats, ax: Axes) -> None:
    if not facet.along:
        _finish_against_model(setup, o, o.observed[facet.series[""]], predicted[facet.series[""]], ax)
        return
    several, count = len(facet.series) > 1, sum(map(len, facet.series.values()))
    for i, (name, rows) in enumerate(facet.series.items()):
        colour, x = COLOURS[i % len(COLOURS)], facet.columns[facet.along][rows]
        ax.plot(x, predicted[rows], color=colour, linewidth=1, label=plain(name) if several else "model")
        ax.plot(
            x, o.observed[rows], **dots(count, colour if several else "black"), label=_label(name, "measured", several)
        )
    _finish_readings(setup, o, facet, ax)


def is_logarithmic(o: Observation) -> bool:
    return o.spec.name == "lognormal" and wants_log(thinned(o.observed, 2000))


def _finish_against_model(setup: Setup, o: Observation, y: Floats, predicted: Floats, ax: Axes) -> None:
    ax.plot(y, predicted, **dots(len(y), "black"), label="_median")
    ax.plot(ends := [y.min(), y.max()], ends, color=GREY, linewidth=0.8, label="_equal")
    if is_logarithmic(o):
        ax.set(xscale="log", yscale="log")
    label_axes(ax, *(f"{side} {with_unit(setup.problem, o.name)}" for side in ("measured", "model's")))
    legend_above(ax)


def _finish_readings(setup: Setup, o: Observation, facet: Facet, ax: Axes) -> None:
    """Groups share their limits, so that they can be compared, unless that would flatten this one."""
    if ax.dataLim.height > np.ptp(o.observed) / 4:
        ax.update_datalim([(0, o.observed.min()), (0, o.observed.max())], updatex=False)
    _finish(setup, facet, o.name, is_logarithmic(o), ax)


def _finish(setup: Setup, facet: Facet, name: str, in_logs: bool, ax: Axes) -> None:
    x = thinned(facet.columns[facet.along], 50_000)
    for axis in [axis for axis, is_log in (("x", wants_log(x[np.isfinite(x)])), ("y", in_logs)) if is_log]:
        ax.update({f"{axis}scale": "log"})
    label_axes(ax, with_unit(setup.problem, facet.along), with_unit(setup.problem, name))
    legend_above(ax, is_needed=len(facet.series) > 1)
