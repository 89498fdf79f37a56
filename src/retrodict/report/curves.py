"""Data against the model: the credible band of the curve, the band of a new reading, and the residuals."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from retrodict.errors import ProblemError
from retrodict.fitting.audit import by_other_method
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.tree import names_in
from retrodict.likelihood.observation import Observation
from retrodict.numerics.rows import Columns, number_rows, take, thinned
from retrodict.problem.dataset import label_of
from retrodict.problem.settings import check_type
from retrodict.report.canvas import COLOURS, GREY, RED, Panel, label_axes, legend_above, plain, wants_log
from retrodict.results.findings.residuals import residuals
from retrodict.results.prediction import Predicted, predict_draws
from retrodict.results.quantities import Quantity
from retrodict.results.result import Result
from retrodict.runtime.context import Context

# These keep the page small and quick to draw.
_MOST_POINTS, _MOST_PANELS, _MOST_CURVES, _NUM_DRAWS, _CURVE_POINTS = 2000, 6, 12, 200, 150
BAND = [0.025, 0.5, 0.975]


@dataclass(frozen=True)
class PlotLayout:
    """How one observation's readings are spread over a plot."""

    observation: Observation
    shown: np.ndarray
    """Which readings, in order along `x`."""
    along: str
    """The condition on the horizontal axis; empty if the readings are scattered over several."""
    groups: Mapping[str, np.ndarray]
    """For each setting of the other conditions, its places in `shown`."""

    @property
    def x(self) -> Floats:
        return self.observation.row_set.columns[self.along][self.shown]

    @property
    def note(self) -> str:
        size = self.observation.size
        return f" {len(self.shown):,} of {size:,} readings are shown." if len(self.shown) < size else ""

    def legend(self, group: str) -> str | None:
        """None where it would not fit."""
        return plain(group) if len(self.groups) <= 6 and len(group) <= 20 else None


def plot_layout(o: Observation, setup: Setup) -> PlotLayout:
    shown = thinned(np.arange(o.size), _MOST_POINTS)
    columns = {name: o.row_set.columns[name][shown] for name in names_in(*o.spec.signal) if name in o.row_set.columns}
    per = {setup.signature.experiments, *(parameter.per for parameter in setup.problem.parameters.values())}
    groups = [name for name in columns if name in per]

    def num_settings(names: list[str]) -> int:
        return len(number_rows([columns[name] for name in names], len(shown))[1])

    # What varies within groups comes before what only tells them apart, such as a subject's number or weight.
    counts = {name: (num_settings([*groups, name]), num_settings([name])) for name in columns}
    along = max((name for name in columns if not is_text(columns[name])), key=counts.__getitem__, default=None)
    scattered = PlotLayout(o, shown, "", {"": np.arange(len(shown))})
    if along is None or counts[along][1] < 2:
        return scattered
    others: list[str] = []
    for name in [name for name in [*groups, *columns] if name != along]:
        if num_settings([*others, name]) > num_settings(others):
            others.append(name)
    order = np.argsort(columns[along], kind="stable")
    keys = np.array([", ".join(f"{name} = {label_of(columns[name][i])}" for name in others) for i in order])
    labels = list(dict.fromkeys(keys[np.lexsort([columns[name][order] for name in others])] if others else keys))
    if len(labels) > _MOST_CURVES or (others and len(labels) > len(shown) / 3):
        return scattered
    return PlotLayout(o, shown[order], along, {label: np.flatnonzero(keys == label) for label in labels})


def can_run(result: Result) -> bool:
    """Whether a plot may run the model at points of its own choosing."""
    traits = result.setup.model.traits
    return traits.answers_anywhere and (traits.is_trained or not result.summary["slow_model"])


def draws_to_plot(result: Result, count: int, wanted: Sequence[Quantity], points: Columns) -> dict[str, Predicted]:
    context = Context(is_for_plot=True)
    with closing(context.workspace):
        return predict_draws(result, min(count, result.num_draws), wanted, points, context)


def fit_panels(result: Result, truth: Mapping[str, Any] | None = None, fan: int = 0) -> list[Panel]:
    """`fan` draws that many single curves instead of the bands."""
    check_type(truth, Mapping[str, Any] | None, "truth")
    panels = []
    for o in result.setup.likelihood.observations[:_MOST_PANELS] if len(result.fitted) else []:
        layout = plot_layout(o, result.setup)
        if layout.along:
            caption = f"{o.name}. The dark band holds the model's curve, the pale band a new reading, each at 95%."
            panels.append(Panel(caption + layout.note, partial(_draw_curves, result, layout, truth, fan)))
        else:
            caption = f"{o.name} against the model. Thick bars hold the model, thin bars a new reading, each at 95%."
            panels.append(Panel(caption + layout.note, partial(_draw_against_model, result, layout)))
    return panels


def residual_panels(result: Result) -> list[Panel]:
    return [
        Panel(
            f"Residuals of {found.observation.name}, in noise sds. About 95% should lie in the band, with no pattern.",
            partial(_draw_residuals, plot_layout(found.observation, result.setup), found.scores),
        )
        for found in residuals(result)[:_MOST_PANELS]
    ]


def point_panels(setup: Setup, predicted: Floats) -> list[Panel]:
    """The model at one point, from its prediction (reading,) of every reading."""
    observations = setup.likelihood.observations
    parts = np.split(predicted, np.cumsum([o.size for o in observations])[:-1])
    return [
        Panel(f"{o.name} and the model at one point.", partial(_draw_point, plot_layout(o, setup), part))
        for o, part in zip(observations[:_MOST_CURVES], parts, strict=False)
    ]


def _at_readings(result: Result, layout: PlotLayout) -> list[Floats]:
    """The noise's arguments, (draw, reading), from the stored predictions."""
    o, shown, (values, predictions) = layout.observation, layout.shown, result.fitted_draws(_NUM_DRAWS)
    terms = [predictions[:, part][:, shown] for part in result.setup.likelihood.term_slices[o]]
    arguments = o.arguments(values, terms, take(o.row_set.columns, shown))
    return [np.broadcast_to(x, (len(predictions), len(shown))) for x in arguments]


def _between_readings(result: Result, layout: PlotLayout) -> list[tuple[Floats, list[Floats]]]:
    """For each group, a fine line of points and the noise's arguments on it. Other columns follow a nearby reading."""
    o, x, num_groups, lines, nearest = layout.observation, layout.x, len(layout.groups), [], []
    for members in layout.groups.values():
        ends = x[members][0], x[members][-1]
        low, high = result.setup.signature.domain.get(layout.along, ends)
        size = max(60, _CURVE_POINTS * 3 // max(3, num_groups), min(600, 10 * len(members) // num_groups))
        lines.append(np.geomspace(*ends, size) if wants_log(x) else np.linspace(low, high, size))
        nearest.append(members[np.minimum(np.searchsorted(x[members], lines[-1]), len(members) - 1)])
    points = take(o.row_set.columns, layout.shown[np.concatenate(nearest)]) | {layout.along: np.concatenate(lines)}
    spec = replace(o.spec, correlation=None)
    predicted = draws_to_plot(result, _NUM_DRAWS, [Quantity(o.name, spec.nodes, (), {}, spec)], points)[o.name]
    parts = pairwise(accumulate(map(len, lines), initial=0))
    return [(line, [arg[:, a:b] for arg in predicted.arguments]) for line, (a, b) in zip(lines, parts, strict=True)]


def _bands(o: Observation, arguments: list[Floats]) -> tuple[Floats, Floats, Floats]:
    """Draws of the curve, its band, and that of a reading. Every point gets the same noise, so the band is smooth."""
    noise, (count, size) = o.spec.bind(arguments, np), arguments[0].shape
    repeats = max(1, (200 if noise.discrete else 1000) // count)
    scores = ndtri((np.random.default_rng(0).permutation(repeats * count) + 0.5) / (repeats * count))
    readings = noise.from_normal(scores.reshape(repeats, count, 1)).reshape(-1, size)
    curves = np.broadcast_to(noise.curve, (count, size))
    return curves, np.quantile(curves, BAND, axis=0), np.quantile(readings, BAND, axis=0)


def _draw_curves(result: Result, layout: PlotLayout, truth: Any, fan: int, ax: Axes) -> None:
    o, x, several = layout.observation, layout.x, len(layout.groups) > 1
    y, lines = o.observed[layout.shown], None
    if can_run(result):
        with suppress(ProblemError):  # The line may cross a hole in the domain.
            lines = _between_readings(result, layout)
    if lines is None:
        arguments = _at_readings(result, layout)
        lines = [(x[members], [argument[:, members] for argument in arguments]) for members in layout.groups.values()]
    for i, ((label, members), (line, arguments)) in enumerate(zip(layout.groups.items(), lines, strict=True)):
        colour, (curves, curve, reading) = COLOURS[i % len(COLOURS)], _bands(o, arguments)
        if fan:
            ax.plot(line, curves[:fan].T, color=colour, linewidth=0.5, alpha=0.4)
        else:
            for band, alpha, meaning in [(reading, 0.16, "new reading"), (curve, 0.5, "curve")]:
                name = None if several else meaning
                ax.fill_between(line, band[0], band[2], color=colour, alpha=alpha, linewidth=0, label=name)
            ax.plot(line, curve[1], color=colour, linewidth=1)
        name = layout.legend(label) if several else "measured"
        ax.plot(x[members], y[members], **_dots(len(x), colour if several else "black"), label=name)
    if truth:
        for i, (line, curve) in enumerate(_true_curves(result, layout, truth)):
            ax.plot(line, curve, "--", color=RED, linewidth=1, label=None if i else "truth")
    _finish_curves(layout, ax)


def _true_curves(result: Result, layout: PlotLayout, truth: Mapping[str, Any]) -> list[tuple[Floats, Floats]]:
    """From a function of the horizontal axis under the observed name, or else from the parameters' true values."""
    o, setup = layout.observation, result.setup
    if callable(known := truth.get(o.name)):
        low, high = setup.signature.domain.get(layout.along, (layout.x[0], layout.x[-1]))
        line = np.linspace(low, high, _CURVE_POINTS)
        return [(line, known(line))]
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
    lines = _between_readings(replace(result, values=values, summary=result.summary | {"num_draws": 1}), layout)
    return [(line, np.ravel(o.spec.bind(arguments, np).curve)) for line, arguments in lines]


def _draw_against_model(result: Result, layout: PlotLayout, ax: Axes) -> None:
    o, y = layout.observation, layout.observation.observed[layout.shown]
    _, curve, reading = _bands(o, _at_readings(result, layout))
    ax.vlines(y, reading[0], reading[2], color=COLOURS[0], alpha=0.3, linewidth=0.8, label="new reading")
    ax.vlines(y, curve[0], curve[2], color=COLOURS[0], linewidth=2.5, label="model")
    ax.plot(y, curve[1], **_dots(len(y), "black"))
    ax.plot(ends := [y.min(), y.max()], ends, color=GREY, linewidth=0.8)
    label_axes(ax, f"measured {o.name}", "model")
    legend_above(ax)


def _draw_point(layout: PlotLayout, predicted: Floats, ax: Axes) -> None:
    o, several = layout.observation, len(layout.groups) > 1
    y, predicted = o.observed[layout.shown], predicted[layout.shown]
    if not layout.along:
        ax.plot(y, predicted, **_dots(len(y), "black"))
        ax.plot(ends := [y.min(), y.max()], ends, color=GREY, linewidth=0.8)
        label_axes(ax, f"measured {o.name}", "model")
        return
    for i, (label, members) in enumerate(layout.groups.items()):
        colour, x = COLOURS[i % len(COLOURS)], layout.x[members]
        ax.plot(x, predicted[members], color=colour, linewidth=1, label=layout.legend(label) if several else "model")
        ax.plot(x, y[members], **_dots(len(y), colour if several else "black"), label=None if several else "measured")
    _finish_curves(layout, ax)


def _finish_curves(layout: PlotLayout, ax: Axes) -> None:
    o = layout.observation
    ax.set_xscale("log" if wants_log(layout.x) else "linear")
    ax.set_yscale("log" if o.spec.name == "lognormal" and wants_log(o.observed[layout.shown]) else "linear")
    label_axes(ax, layout.along, o.name)
    legend_above(ax)


def _draw_residuals(layout: PlotLayout, scores: Floats, ax: Axes) -> None:
    rows = layout.observation.row_set.rows
    x = layout.x if layout.along else (layout.shown if rows is None or rows.dtype.kind == "U" else rows[layout.shown])
    ax.axhspan(-1.96, 1.96, color=GREY, alpha=0.13, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.8)
    for i, members in enumerate(layout.groups.values()):
        ax.plot(x[members], scores[layout.shown[members]], **_dots(len(x), COLOURS[i % len(COLOURS)]))
    ax.set_xscale("log" if wants_log(x) else "linear")
    label_axes(ax, layout.along or "row", f"residual of {layout.observation.name}")


def _dots(count: int, colour: str) -> dict[str, Any]:
    size = 3.5 if count < 200 else 1.5
    return {"linestyle": "", "marker": "o", "markersize": size, "markeredgewidth": 0, "color": colour}
