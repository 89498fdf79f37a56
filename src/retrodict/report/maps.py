"""States, equation residuals and unknown fields over their whole domain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.language.tree import Name, Node, names_in, symbols_in
from retrodict.numerics.rows import Columns, distinct_rows
from retrodict.problem.dataset import label_of
from retrodict.report.axes import BLUE, COLOURS, colour_bar, label_axes, legend_above, plain
from retrodict.report.canvas import Panel
from retrodict.report.curves import BAND, draws_to_plot, num_draws_to_plot, series_label
from retrodict.report.facets import natural_order
from retrodict.results.grids import EvaluationGrid, coordinates_of, grid_over, other_conditions
from retrodict.results.quantities import Quantity, distributed, quantities
from retrodict.results.result import Result
from retrodict.results.units import with_unit

_MOST_STATES, _MOST_FIELDS, _MOST_EXPERIMENTS = 12, 4, 6  # The first is for equations too.
_NUM_MAP_DRAWS, _NUM_RESIDUAL_DRAWS = 100, 10
_NUM_FIELD_DRAWS, _PRIOR_NUMBERS = 1000, 20_000_000
_ON_A_LINE, _ON_A_FIELD_MAP = 301, 81
_MOST_SENSORS = 300  # More would hide the map.
_MOST_STRETCH = 12  # A longer and thinner region is not drawn in its true proportions.


def state_panels(result: Result, hidden_only: bool = False) -> list[Panel]:
    """On a line, `hidden_only` leaves out the states that the fit plot shows."""
    setup, domain, count = result.setup, result.setup.signature.domain, num_draws_to_plot(result)
    if not domain:
        return []
    states = {name: setup.resolver.resolve(Name(name)) for name in setup.signature.outputs}
    if hidden_only and len(domain) == 1:
        seen = {use for o in setup.likelihood.observations if len(o.probes) == 1 for use in o.probes}
        states = {name: node for name, node in states.items() if node not in seen}
    if not (shown := dict(list(states.items())[:_MOST_STATES])):
        return []
    view = _View.of(setup, domain, list(shown.values()), _points_across(len(shown)))
    if len(domain) > 1:
        draws = view.draws(result, shown, min(count, _NUM_MAP_DRAWS))
        return [panel for name, x in draws.items() for panel in view.panels(name, x)]
    views = view.by_experiment()
    bands = {
        label: {name: np.quantile(x, BAND, axis=0) for name, x in each.draws(result, shown, count).items()}
        for label, each in views.items()
    }
    caption = (
        f"States: the median and the 95% credible band, from {count:,} draws.{'' if len(views) > 1 else view.note}"
    )
    return [
        Panel(
            caption,
            partial(view.draw_bands, with_unit(setup.problem, name), {key: x[name] for key, x in bands.items()}),
            is_small=len(shown) > 4,
        )
        for name in shown
    ]


def _points_across(num_maps: int) -> int:
    return 161 if num_maps <= 3 else 101


def field_panels(result: Result) -> list[Panel]:
    """A map of the reduction from the prior shows where the readings have told something."""
    setup, panels = result.setup, []
    for quantity in quantities(setup, distributed(setup)[:_MOST_FIELDS]):
        name, (node,) = quantity.name, quantity.nodes
        view = _View.of(setup, coordinates_of(setup, quantity), [node], _ON_A_FIELD_MAP)
        x = view.draws(result, {name: node}, _NUM_FIELD_DRAWS)[name]
        if len(view.grid.axes) == 1 or symbols_in(node) & set(setup.signature.outputs):
            panels += view.panels(name, x)
            continue
        count = min(_NUM_FIELD_DRAWS, _PRIOR_NUMBERS // setup.prior.dimension)
        values = setup.prior.values(setup.prior.sample(np.random.default_rng(0), count))
        from_prior = replace(result, values=values, summary=result.summary | {"num_draws": count})
        before = view.draws(from_prior, {name: node}, count)[name]
        is_field = name in setup.prior.unknowns
        if not is_field and (before > 0).all() and (x > 0).all() and np.log(before).std() > 0.5:
            name, x, before = f"log10({name})", np.log10(x), np.log10(before)
        # A field's prior is the same everywhere, so all the points measure one sd.
        share = 1 - x.std(0) / (before.std() if is_field else before.std(0))
        caption = f"{name}: the share by which the readings have reduced the prior's sd.{view.note}"
        reduction = partial(view.draw, "reduction in sd", share, cmap="Blues", vmin=0, vmax=1)
        panels += [*view.panels(name, x), Panel(caption, reduction)]
    return panels


def equation_panels(result: Result) -> list[Panel]:
    """A solver meets its equations on its mesh by construction, so only a network has a residual to show."""
    setup = result.setup
    if not (shown := list(setup.model.residuals().items())[:_MOST_STATES]):
        return []
    nodes = {text: setup.signature.with_every_condition(node) for text, node in shown}
    view = _View.of(setup, setup.signature.domain, list(nodes.values()), _points_across(len(nodes)))
    caption = "How far the network misses {} (root mean square over draws).{}"
    sizes = {text: np.sqrt(np.mean(x**2, axis=0)) for text, x in view.draws(result, nodes, _NUM_RESIDUAL_DRAWS).items()}
    return [Panel(caption.format(text, view.note), partial(view.draw, "residual", x)) for text, x in sizes.items()]


@dataclass(frozen=True)
class _View:
    """A line or a plane through the domain."""

    setup: Setup
    grid: EvaluationGrid
    held: Mapping[str, Any]
    """Further coordinates at their middle, and other conditions as at the first reading."""

    @classmethod
    def of(cls, setup: Setup, box: Mapping[str, tuple[float, float]], nodes: Sequence[Node], count: int) -> "_View":
        varied = dict(list(box.items())[:2])
        held = other_conditions(setup, [name for name in names_in(*nodes) if name not in box])
        held |= {name: np.mean(ends) for name, ends in box.items() if name not in varied}
        return cls(setup, grid_over(setup.model, varied, count if len(varied) > 1 else _ON_A_LINE, held), held)

    @property
    def note(self) -> str:
        return f" At {', '.join(f'{name} = {label_of(x)}' for name, x in self.held.items())}." if self.held else ""

    def by_experiment(self) -> dict[str, "_View"]:
        """A view for each, as at its first reading. If there are many, this one alone."""
        column, views = self.setup.signature.experiments or "", dict[str, _View]()
        for columns in [o.row_set.columns for o in self.setup.likelihood.observations]:
            if column in self.held and set(self.held) <= set(columns):
                for row in np.unique(columns[column], return_index=True)[1]:
                    held = {name: columns[name][row] for name in self.held}
                    label = held[column] if isinstance(held[column], str) else f"{column} = {label_of(held[column])}"
                    views.setdefault(str(label), replace(self, held=held))
        is_few = 1 < len(views) <= _MOST_EXPERIMENTS
        return {label: views[label] for label in sorted(views, key=natural_order)} if is_few else {"": self}

    def draws(self, result: Result, nodes: Mapping[str, Node], count: int) -> dict[str, Floats]:
        points = self.grid.inside | {name: np.full(int(self.grid.mask.sum()), x) for name, x in self.held.items()}
        predicted = draws_to_plot(
            result, count, [Quantity(name, [node], (), {}) for name, node in nodes.items()], points
        )
        return {name: found.curve for name, found in predicted.items()}

    def panels(self, name: str, draws: Floats) -> list[Panel]:
        label = with_unit(self.setup.problem, name)
        if len(self.grid.axes) == 1:
            band = partial(self.draw_bands, label, {"": np.quantile(draws, BAND, axis=0)})
            return [Panel(f"{name}: the median and the 95% credible band.{self.note}", band)]
        mean = partial(self.draw, label, draws.mean(0), cmap="viridis")
        sd = partial(self.draw, f"sd of {label}", draws.std(0, ddof=1), vmin=0)
        marks = " Dots mark the readings." if self._sensors() else ""
        return [
            Panel(f"{name}: the posterior mean.{self.note}{marks}", mean),
            Panel(f"{name}: the posterior sd, from {len(draws):,} draws.{self.note}", sd),
        ]

    def draw_bands(self, label: str, bands: Mapping[str, Floats], ax: Axes) -> None:
        ((across, x),), several = self.grid.axes.items(), len(bands) > 1
        for colour, (series, band) in zip(COLOURS, bands.items(), strict=False):
            low, median, high = map(self.grid.image, band)
            part = f"_{series_label(series, '95% band', several)}"
            ax.fill_between(x, low, high, color=colour, alpha=0.35, linewidth=0, label=part)
            ax.plot(x, median, color=colour, linewidth=1, label=plain(series) if several else "_median")
        label_axes(ax, with_unit(self.setup.problem, across), label)
        legend_above(ax, is_needed=several)

    def draw(self, label: str, values: Floats, ax: Axes, cmap: str = "magma_r", **limits: Any) -> None:
        """`values` are at the grid's points."""
        problem, ((across, x), *others) = self.setup.problem, self.grid.axes.items()
        if not others:
            ax.plot(x, self.grid.image(values), color=BLUE, linewidth=1)
            label_axes(ax, with_unit(problem, across), label)
            return
        up, y = others[0]
        image = ax.pcolormesh(x, y, self.grid.image(values).T, cmap=cmap, shading="gouraud", **limits)
        if sensors := self._sensors():
            size = 12 if len(sensors[up]) < 60 else 5
            ax.scatter(
                sensors[across], sensors[up], size, "white", edgecolors="black", linewidths=0.5, label="_readings"
            )
        label_axes(ax, with_unit(problem, across), with_unit(problem, up))
        ax.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))
        if {across, up} <= set("xyzr") and 1 / _MOST_STRETCH <= np.ptp(x) / np.ptp(y) <= _MOST_STRETCH:
            ax.set_aspect("equal", anchor="W")
        colour_bar(ax, image, label)

    def _sensors(self) -> Columns:
        """Where the readings lie in the plane, unless they are many."""
        observations, names = self.setup.likelihood.observations, list(self.grid.axes)
        tables = [probe.points for o in observations for probe in o.probes.values()]
        tables += [o.row_set.columns for o in observations if not o.probes]
        placed = [(table, len(table[names[0]])) for table in tables if set(names) <= set(table)]
        places = distinct_rows(placed, names)[0] if placed else {}
        return places if places and len(places[names[0]]) <= _MOST_SENSORS else {}
