"""How the engine got there: cells, the narrowing posterior, traces, training loss and runs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from retrodict.fitting import history
from retrodict.fitting.run import Options
from retrodict.numerics.rows import take, thinned
from retrodict.report.axes import BLUE, COLOURS, GREY, LOG_RATIO, ORANGE, label_axes, legend_above, wants_log
from retrodict.report.canvas import Panel
from retrodict.report.corner import most_correlated
from retrodict.results.result import Result
from retrodict.results.units import with_unit

_MOST_PANELS, _MOST_CELLS, _MOST_ROWS_FOR_HISTORY = 4, 5000, 2000


def cell_panels(result: Result) -> list[Panel]:
    cells = result.record.get("cells")
    if not cells or not cells["names"]:
        return []
    caption = "The grid's most probable cells. Darker cells hold more probability for their size."
    if len(cells["names"]) > 2:
        caption += " They are seen along the other parameters."
    labels = [with_unit(result.setup.problem, name) for name in cells["names"]]
    numbers = {f"{name}_{side}": cells[side][:, i] for i, name in enumerate(cells["names"]) for side in ("low", "high")}
    return [
        Panel(caption, partial(_draw_cells, cells, labels), numbers=numbers | {"probability": cells["probability"]})
    ]


def history_panels(result: Result, counts: Sequence[int] = ()) -> list[Panel]:
    """Each count of rows costs a short fit."""
    counts = list(counts) or history.default_counts(result.setup, 5)
    names = most_correlated(result, list(result.setup.prior.reported(result.values)), _MOST_PANELS)
    engine = None if result.setup.signature.outputs else "smc"  # Few rows leave thin ridges, which cost a grid most.
    table = history.history(result, counts, Options(seed=result.summary["seed"], ess=100, engine=engine))
    panels, gain = list[Panel](), f" In all, the data tell {table['information_bits'][-1]:.1f} bits."
    for name in names:
        caption = f"{name}, as rows arrive: the median with 68% and 95% intervals, from the prior at 0."
        own = take(table, table["parameter"] == name)
        draw = partial(_draw_history, with_unit(result.setup.problem, name), own)
        panels.append(Panel(caption if panels else caption + gain, draw, numbers=own))
    return panels


def history_is_cheap(result: Result) -> bool:
    """It needs several fits, so the page has it only where a grid was fitted to a formula."""
    by_grid = result.summary["engine"] == "grid" and result.summary["converged"]
    return by_grid and not result.setup.signature.outputs and history.num_rows(result.setup) <= _MOST_ROWS_FOR_HISTORY


def trace_panels(result: Result) -> list[Panel]:
    lines = result.summary["parameters"]
    slowest = sorted(lines, key=lambda name: lines[name]["ess"] or 0)[:_MOST_PANELS]
    caption = "The chains that mix most slowly. They should overlap, with no drift."
    return [
        Panel(caption, partial(_draw_trace, result, name), is_small=len(slowest) > 2)
        for name in lines
        if name in slowest and result.summary["num_chains"] > 1
    ]


def loss_panels(result: Result) -> list[Panel]:
    if not len(loss := np.asarray(result.record.get("loss", []), float)):
        return []
    estimate = list(result.summary["model"].get("point_estimate", {}).items())[:6]
    reached = ", ".join(f"{name} = {x:.4g}" for name, x in estimate if x is not None)
    caption = "Training loss of the deterministic fit" + (f", which gives {reached}." if reached else ".")
    caption += " It steps up where the network is refined or the equations are held more tightly."
    return [Panel(caption, partial(_draw_loss, loss))]


def run_panels(result: Result) -> list[Panel]:
    runs = result.record.get("runs")
    if not runs or not len(runs["values"]) or not runs["names"]:
        return []
    caption = f"The {len(runs['values']):,} model runs, later batches darker, and the posterior in orange."
    return [Panel(caption, partial(_draw_runs, result, runs))]


def _draw_cells(cells: Mapping[str, Any], labels: Sequence[str], ax: Axes) -> None:
    best = np.argsort(-cells["probability"])[:_MOST_CELLS]
    low, high, mass = cells["low"][best], cells["high"][best], cells["probability"][best]
    held = np.isfinite(low + high).all(1)
    low, high, mass = low[held], high[held], mass[held]
    main = np.cumsum(mass) - mass <= 0.999 * mass.sum()
    density = mass / np.prod(high - low, axis=1)
    if low.shape[1] == 1:
        widths = (high - low)[main, 0]
        ax.bar(low[main, 0], density[main], widths, align="edge", color=BLUE, edgecolor="white", linewidth=0.3)
        label_axes(ax, labels[0], "probability density")
        return
    corners = np.stack([low[:, :2], np.c_[high[:, 0], low[:, 1]], high[:, :2], np.c_[low[:, 0], high[:, 1]]], axis=1)
    order = np.argsort(density)
    shades = colormaps["Blues"](np.sqrt(density / density.max()))
    ax.add_collection(PolyCollection(list(corners[order]), facecolors=shades[order], edgecolors=GREY, linewidths=0.2))
    for index, axis in enumerate("xy"):
        scale = "log" if wants_log(low[main, index]) else "linear"
        ax.update({f"{axis}scale": scale, f"{axis}lim": (low[main, index].min(), high[main, index].max())})
    label_axes(ax, *labels[:2])


def _draw_history(label: str, table: Mapping[str, np.ndarray], ax: Axes) -> None:
    steps = np.arange(len(table["rows"]))
    colours = [BLUE if converged else GREY for converged in table["converged"]]
    ax.vlines(steps, table["q025"], table["q975"], colors=colours, linewidth=1.2)
    ax.vlines(steps, table["q16"], table["q84"], colors=colours, linewidth=5)
    ax.plot(steps, table["q50"], "o", color="black", markersize=3)
    ax.set_yscale("log" if table["q025"].min() > 0 and wants_log(np.r_[table["q025"], table["q975"]]) else "linear")
    label_axes(ax, "rows of data", label)
    ax.set_xticks(steps, [f"{count:,}" for count in table["rows"]])


def _draw_trace(result: Result, name: str, ax: Axes) -> None:
    chains = result.reported[name]
    shown = thinned(np.arange(chains.shape[1]), 400)
    for number, (chain, colour) in enumerate(zip(chains, COLOURS, strict=False)):
        ax.plot(shown, chain[shown], color=colour, linewidth=0.5, alpha=0.7, label=f"_chain {number}")
    if wants_log(chains.ravel()):
        ax.set_yscale("log")
    label_axes(ax, "draw", with_unit(result.setup.problem, name))


def _scale_for(x: np.ndarray) -> str:
    return "log" if np.nanmax(x) > LOG_RATIO * np.nanmin(x) > 0 else "linear"


def _draw_loss(loss: np.ndarray, ax: Axes) -> None:
    ax.plot(loss, color=BLUE, linewidth=1.2)
    ax.set_yscale(_scale_for(loss))
    label_axes(ax, "step", "loss")
    ax.locator_params("x", integer=True)


def _is_plausible(result: Result, name: str, values: np.ndarray) -> np.ndarray:
    """A mirror image may be run so far out in the prior that all other runs would shrink to a dot."""
    prior = result.setup.prior
    if name not in prior.unknowns or prior.unknowns[name].needs:
        return np.ones(len(values), bool)
    scores, own = (np.abs(prior.distribution(name, {}).to_normal(x)) for x in (values, result.reported[name]))
    return ~np.isfinite(scores) | (scores < own.max() + 6)


def _draw_runs(result: Result, runs: Mapping[str, Any], ax: Axes) -> None:
    values, batches = thinned(runs["values"], _MOST_CELLS), thinned(runs["batch"], _MOST_CELLS)
    names = [name for name in runs["names"] if name in result.reported][:2]
    if not names:
        ax.set_axis_off()
        return
    points = [values[:, list(runs["names"]).index(name)] for name in names]
    is_shown = np.all([_is_plausible(result, name, x) for name, x in zip(names, points, strict=True)], axis=0)
    if is_shown.any():
        points, batches = [x[is_shown] for x in points], batches[is_shown]
    draws = [result.reported[name].ravel()[:1000] for name in names]
    if len(names) == 1:
        ax.axvspan(*np.quantile(draws[0], [0.025, 0.975]), color=ORANGE, alpha=0.4, linewidth=0, label="posterior")
        points.append(batches)
    else:
        ax.plot(*draws, ".", color=ORANGE, markersize=5, markeredgewidth=0, label="posterior")
        ax.plot(*np.median(draws, axis=1), "o", color=ORANGE, markersize=14, fillstyle="none", zorder=4)
    last = batches.max()
    ax.scatter(
        points[0], points[1], c=batches, cmap="Blues", vmin=-last / 2 - 1, vmax=last, s=14, zorder=3, label="runs"
    )
    ax.set(xscale=_scale_for(points[0]), yscale=_scale_for(points[1]))
    label_axes(ax, *[*(with_unit(result.setup.problem, name) for name in names), "batch"][:2])
    if len(names) == 1:
        ax.locator_params("y", integer=True, min_n_ticks=1)
    legend_above(ax)
