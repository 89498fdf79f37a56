"""States, equation residuals and unknown fields over their whole domain."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from retrodict.language.arrays import Floats
from retrodict.language.tree import Apply, Name, Node, names_in, transform
from retrodict.problem.dataset import label_of
from retrodict.report.canvas import BLUE, Panel, label_axes, plain
from retrodict.report.curves import BAND, can_run, draws_to_plot
from retrodict.results.grids import EvaluationGrid, box_grid, domain_grid
from retrodict.results.quantities import Quantity
from retrodict.results.result import Result

_MOST_STATES, _MOST_FIELDS = 12, 4  # The first is for equations too.
_NUM_DRAWS, _NUM_SLOW_DRAWS = 100, 10  # The second is for costly models, and for residuals.


def state_panels(result: Result, hidden_only: bool = False) -> list[Panel]:
    """On a line, `hidden_only` leaves out the states that the fit plot shows."""
    setup = result.setup
    if not setup.signature.domain:
        return []
    states = {name: setup.resolver.resolve(Name(name)) for name in setup.signature.outputs}
    if hidden_only and len(setup.signature.domain) == 1:
        seen = {use for o in setup.likelihood.observations if len(o.probes) == 1 for use in o.probes}
        states = {name: node for name, node in states.items() if node not in seen}
    shown = dict(list(states.items())[:_MOST_STATES])
    count = _NUM_DRAWS if can_run(result) else _NUM_SLOW_DRAWS
    return _panels(result, shown, domain_grid(setup.model, 2), count)


def field_panels(result: Result) -> list[Panel]:
    setup, panels = result.setup, []
    for name, unknown in setup.prior.unknowns.items():
        if unknown.basis:
            grid = box_grid(dict(zip(setup.resolver.functions[name], unknown.basis.box, strict=True)), 2)
            panels += _panels(result, {name: setup.resolver.resolve(Name(name))}, grid, 4 * _NUM_DRAWS)
    return panels[:_MOST_FIELDS]


def equation_panels(result: Result) -> list[Panel]:
    """A solver meets its equations on its mesh by construction, so only a network has a residual to show."""
    model = result.setup.model
    if not model.residuals():
        return []

    def with_every_condition(node: Node) -> Node:
        if not isinstance(node, Apply) or node.name not in model.signature.outputs:
            return node
        more = model.signature.conditions[len(node.args) :]
        return Apply(node.name, (*node.args, *map(Name, more)), (*node.orders, *[0] * len(more)))

    shown = list(model.residuals().items())[:_MOST_STATES]
    nodes = {text: transform(node, with_every_condition) for text, node in shown}
    grid = domain_grid(model, 2)
    draws, note = _draws(result, nodes, grid, _NUM_SLOW_DRAWS)
    caption = "How far the network misses {} (root mean square over draws).{}"
    sizes = {text: np.sqrt(np.mean(x**2, axis=0)) for text, x in draws.items()}
    return [Panel(caption.format(text, note), partial(_draw, grid, "residual", x)) for text, x in sizes.items()]


def _draws(
    result: Result, nodes: Mapping[str, Node], grid: EvaluationGrid, count: int
) -> tuple[dict[str, Floats], str]:
    """Conditions that the grid does not vary are those of the first reading."""
    setup, points = result.setup, grid.inside
    firsts = {name: c[0] for o in reversed(setup.likelihood.observations) for name, c in o.row_set.columns.items()}
    held = {name: firsts[name] for name in names_in(*nodes.values()) if name in firsts and name not in points}
    points |= {name: np.full(int(grid.mask.sum()), x) for name, x in held.items()}
    held |= {name: axis[0] for name, axis in grid.axes.items() if len(axis) == 1}
    wanted = [Quantity(name, [node], (), {}) for name, node in nodes.items()]
    predicted = draws_to_plot(result, count, wanted, points)
    note = f" At {', '.join(f'{name} = {label_of(x)}' for name, x in held.items())}." if held else ""
    return {name: found.curve for name, found in predicted.items()}, note


def _panels(result: Result, nodes: Mapping[str, Node], grid: EvaluationGrid, count: int) -> list[Panel]:
    draws, note = _draws(result, nodes, grid, count)
    panels = []
    for name, x in draws.items():
        if len(grid.axes) == 1:
            band = partial(_draw, grid, name, np.quantile(x, BAND, axis=0))
            panels.append(Panel(f"{name}: the median and the 95% credible band.{note}", band))
        else:
            mean = partial(_draw, grid, name, x.mean(0), colours="viridis")
            sd = partial(_draw, grid, f"sd of {name}", x.std(0, ddof=1))
            panels.append(Panel(f"{name}: the posterior mean.{note}", mean))
            panels.append(Panel(f"{name}: the posterior sd, from {len(x)} draws.{note}", sd))
    return panels


def _draw(grid: EvaluationGrid, label: str, values: Floats, ax: Axes, colours: str = "magma_r") -> None:
    """`values` are at the grid's points. On a line they may be the three rows of a band."""
    (across, x), *others = grid.axes.items()
    if not others:
        rows = np.atleast_2d(values)
        ax.fill_between(x, rows[0], rows[-1], color=BLUE, alpha=0.4, linewidth=0)
        ax.plot(x, rows[len(rows) // 2], color=BLUE, linewidth=1)
        label_axes(ax, across, label)
        return
    up, y = others[0]
    image = ax.pcolormesh(x, y, grid.image(values).T, cmap=colours, shading="nearest")
    label_axes(ax, across, up)
    ax.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))
    inset = ax.inset_axes((0.4, 1.03, 0.55, 0.04))
    bar = ax.figure.colorbar(image, cax=inset, orientation="horizontal", ticks=MaxNLocator(3), format="%.3g")
    bar.ax.tick_params(labelsize=8, top=True, labeltop=True, bottom=False, labelbottom=False)
    ax.text(0, 1.04, plain(label), transform=ax.transAxes)
