"""Curves with their credible bands, on fine lines between the rows of a table: those that `[define]` names."""

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes

from retrodict.errors import ProblemError, choices
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.tree import Node, is_call, names_in, symbols_in
from retrodict.likelihood.correlation import lags_in
from retrodict.likelihood.likelihood import real_definitions
from retrodict.numerics.rows import Columns, take, thinned
from retrodict.problem.settings import as_tuple
from retrodict.report.axes import COLOURS, label_axes, legend_above, plain, wants_log
from retrodict.report.canvas import Panel
from retrodict.report.facets import Facet, chosen, facets
from retrodict.results.prediction import Predicted, predict_draws
from retrodict.results.quantities import Quantity
from retrodict.results.result import Result
from retrodict.results.units import with_unit
from retrodict.runtime.context import Context

MOST_PANELS, NUM_DRAWS = 24, 200
_NUM_QUICK_DRAWS, _NUM_SLOW_DRAWS, _CURVE_POINTS, _MOST_CURVES = 1000, 20, 150, 200
BAND = [0.025, 0.5, 0.975]
Lines: TypeAlias = dict[Facet, list[tuple[Floats, list[Floats]]]]
"""For each curve of each panel: points along the axis, and arrays (draw, point) at them."""


def can_run(result: Result) -> bool:
    """Whether a plot may run the model at points of its own choosing."""
    traits = result.setup.model.traits
    return traits.answers_anywhere and (traits.is_trained or not result.summary["slow_model"])


def num_draws_to_plot(result: Result) -> int:
    """The edge of a 95% band is off by about 0.2 sd with 200 draws, and by 0.08 sd with 1,000."""
    is_quick = len(result.setup.signature.domain) <= 1 and not result.setup.model.traits.is_trained
    return min(
        result.num_draws, _NUM_SLOW_DRAWS if not can_run(result) else _NUM_QUICK_DRAWS if is_quick else NUM_DRAWS
    )


def draws_to_plot(result: Result, count: int, wanted: Sequence[Quantity], points: Columns) -> dict[str, Predicted]:
    context = Context(is_for_plot=True)
    with closing(context.workspace):
        return predict_draws(result, min(count, result.num_draws), wanted, points, context)


def curve_panels(
    result: Result, names: str | Sequence[str] = (), groups: Any = (), overlay: bool = False, most: int = MOST_PANELS
) -> list[Panel]:
    """Definitions that vary along a condition, but for those that the fit plot shows. `names` chooses any."""
    setup, known = result.setup, _defined_curves(result, overlay, is_asked=bool(names))
    for name in as_tuple(names):
        if name not in known:
            hint = choices(str(name), known) if known else " Add one to [define]."
            raise ProblemError(f"The problem defines no curve {name!r} that can be drawn.{hint}")
    signals = {node for o in setup.likelihood.observations for node in o.spec.signal}
    signals |= {node.children[0] for node in signals if is_call(node, "log")}
    wanted = as_tuple(names) or [name for name, (node, _) in known.items() if node not in signals]
    shown, note = chosen({name: known[name][1] for name in wanted}, groups, most)
    count, panels, is_small = num_draws_to_plot(result), [], sum(map(len, shown.values())) > 4
    caption = f"Defined curves: the median and the 95% credible band, from {count:,} draws.{note}"
    for name, some in shown.items():
        try:
            lines = between_rows(result, some, Quantity(name, [known[name][0]], (), {}), count)
        except ProblemError:  # It may have no value between the readings.
            if names:
                raise
            continue
        for facet in some:
            draw = partial(_draw_defined, setup, name, facet, lines[facet])
            panels.append(Panel(caption, draw, title=facet.title, is_small=is_small))
    return panels


def _defined_curves(result: Result, overlay: bool, is_asked: bool) -> dict[str, tuple[Node, list[Facet]]]:
    """Each is drawn over the first table that has its conditions, or else over the domain."""
    setup, found = result.setup, {}
    outputs, unknowns = set(setup.signature.outputs), set(setup.prior.unknowns)
    tables = [o.row_set.columns for o in setup.likelihood.observations]
    tables += [{name: np.linspace(*ends, 2)} for name, ends in setup.signature.domain.items()]
    names = list(setup.problem.define) if is_asked else setup.problem.reported[:_MOST_CURVES]
    for name, node in real_definitions(names, setup.resolver):
        with suppress(ProblemError):
            symbols, free = symbols_in(node), set(names_in(node)) - unknowns
            is_drawable = setup.model.traits.answers_anywhere or not symbols & outputs
            if free and symbols & (unknowns | outputs) and is_drawable and not lags_in(node):
                for table in [table for table in tables if free <= set(table)]:
                    if some := [f for f in facets(table, [node], setup, overlay) if f.along and f.is_continuous]:
                        found[name] = node, some
                        break
    return found


def line_along(setup: Setup, facet: Facet, rows: np.ndarray, num_lines: int) -> Floats:
    """Over the domain, unless the rows cover little of it; else over the rows, or over all if there is but one."""
    every = facet.columns[facet.along]
    x, every = every[rows], every[np.isfinite(every)]
    ends = (x[0], x[-1]) if x[-1] > x[0] else (every.min(), every.max())
    size = max(60, _CURVE_POINTS * 3 // max(3, num_lines), min(600, 10 * len(x)) // max(1, num_lines // 8))
    if wants_log(every):
        return np.geomspace(*ends, size)
    low, high = setup.signature.domain.get(facet.along, ends)
    return np.linspace(low, high if ends[1] > (low + high) / 2 else low + 1.05 * (ends[1] - low), size)


def between_rows(result: Result, some: Sequence[Facet], quantity: Quantity, count: int) -> Lines:
    """The noise's arguments, or else the curve, on fine lines. Other columns follow a nearby row.

    Where a line crosses a hole in the domain, its points along the axis are NaN, which leaves a gap.
    """
    columns, along = some[0].columns, some[0].along
    every = [(facet, rows) for facet in some for rows in facet.series.values()]
    lines = [line_along(result.setup, facet, rows, len(every)) for facet, rows in every]
    nearest = [
        rows[np.minimum(np.searchsorted(columns[along][rows], line), len(rows) - 1)]
        for (_, rows), line in zip(every, lines, strict=True)
    ]
    at_rows, x = take(columns, np.concatenate(nearest)), np.concatenate(lines)
    points, domain = at_rows | {along: x}, result.setup.signature.domain
    for name in set(_noise_columns(result.setup, quantity, columns)) - {along}:
        pairs = zip(every, lines, strict=True)
        points[name] = np.concatenate([np.interp(line, columns[along][r], columns[name][r]) for (_, r), line in pairs])
    if len(domain) > 1 and set(domain) <= set(points):
        inside = result.setup.model.contains(np.column_stack([points[name] for name in domain]))
        points[along], x = np.where(inside, x, at_rows[along]), np.where(inside, x, np.nan)
    predicted = draws_to_plot(result, count, [quantity], points)[quantity.name]
    found: Lines = {facet: [] for facet in some}
    for (facet, _), (a, b) in zip(every, pairwise(accumulate(map(len, lines), initial=0)), strict=True):
        found[facet].append((x[a:b], [draws[:, a:b] for draws in predicted.arguments or [predicted.curve]]))
    return found


def _noise_columns(setup: Setup, quantity: Quantity, columns: Columns) -> list[str]:
    """Those that only the noise uses, such as each row's sd, but for labels. Interpolated, they give a smooth band."""
    if not quantity.spec or quantity.spec.family.discrete:
        return []
    fixed = {*names_in(*quantity.spec.signal), *(parameter.per for parameter in setup.problem.parameters.values())}
    used = [name for name in names_in(*quantity.nodes) if name in columns and name not in fixed]
    return [name for name in used if not is_text(columns[name]) and (columns[name] % 1).any()]


def draw_band(ax: Axes, x: Floats, band: Floats, colour: str, alpha: float, label: str) -> None:
    ax.fill_between(x, band[0], band[-1], color=colour, alpha=alpha, linewidth=0, label=label)


def series_label(series: str, part: str, several: bool) -> str:
    """Matplotlib leaves a label that starts with _ out of the legend, where several curves need their own names."""
    return f"_{plain(series)}: {part}" if several else part


def _draw_defined(setup: Setup, name: str, facet: Facet, lines: list[tuple[Floats, list[Floats]]], ax: Axes) -> None:
    bands, several = [np.quantile(1.0 * draws, BAND, axis=0) for _, (draws,) in lines], len(lines) > 1
    for i, (series, (line, _), band) in enumerate(zip(facet.series, lines, bands, strict=True)):
        colour = COLOURS[i % len(COLOURS)]
        draw_band(ax, line, band, colour, 0.35, series_label(series, "95% band", several))
        ax.plot(line, band[1], color=colour, linewidth=1, label=plain(series) if several else "median")
    # A curve that only decays towards zero would show little else on a log axis.
    every = np.hstack(bands)
    finish(setup, facet, name, wants_log(every.ravel()) and every.max() < 1e8 * every.min(), ax)


def finish(setup: Setup, facet: Facet, name: str, in_logs: bool, ax: Axes) -> None:
    x = thinned(facet.columns[facet.along], 50_000)
    if wants_log(x[np.isfinite(x)]):
        ax.set_xscale("log")
    if in_logs:
        ax.set_yscale("log")
    label_axes(ax, with_unit(setup.problem, facet.along), with_unit(setup.problem, name))
    legend_above(ax, is_needed=len(facet.series) > 1)
