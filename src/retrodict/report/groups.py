"""Each group's or element's value of a parameter, side by side."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from retrodict.problem.settings import as_tuple
from retrodict.report.axes import BLUE, dots, label_axes, label_ticks
from retrodict.report.canvas import Panel
from retrodict.report.facets import natural_order
from retrodict.results.result import Result
from retrodict.results.units import with_unit

_MOST_PANELS, _LOG_RATIO, _KEYS = 6, 15, ("q025", "q16", "q50", "q84", "q975")


def group_panels(result: Result, names: str | Sequence[str] = (), most: int = _MOST_PANELS) -> list[Panel]:
    families: dict[str, list[str]] = {}
    for label in result.labels(as_tuple(names)) if names else result.reported:
        if "[" in label:
            families.setdefault(label.partition("[")[0], []).append(label)
    caption, panels = "Each group or element: the median, with the 68% and 95% intervals.", []
    for name, labels in list(families.items())[: None if names else most]:
        if any(label[len(name) + 1].isalpha() for label in labels):  # Numbers are in order already.
            labels.sort(key=natural_order)
        lines = [result.summary["parameters"][label] for label in labels]
        table = {"member": np.array([label[len(name) + 1 : -1] for label in labels])}
        table |= {key: np.array([line[key] for line in lines], float) for key in _KEYS}
        numbers = {"quantity": np.full(len(labels), with_unit(result.setup.problem, name)), **table}
        panels.append(Panel(caption, partial(_draw, result, name, table), numbers=numbers))
    return panels


def _draw(result: Result, name: str, table: dict[str, np.ndarray], ax: Axes) -> None:
    count, unknown = len(table["member"]), result.setup.prior.unknowns.get(name)
    for low, high, width in [("q025", "q975", 1.0), ("q16", "q84", 3.5)]:
        ax.vlines(range(count), table[low], table[high], color=BLUE, linewidth=width * np.clip(40 / count, 0.3, 1))
    ax.plot(table["q50"], **dots(4 * count, "black"))
    if table["q975"].max() > _LOG_RATIO * table["q025"].min() > 0:
        ax.set_yscale("log")
    across = (unknown.per or "index") if unknown else _column_of(result, table["member"])
    label_axes(ax, across, with_unit(result.setup.problem, name))
    label_ticks(ax, table["member"])


def _column_of(result: Result, members: np.ndarray) -> str:
    """A derived quantity has the groups of some parameter, or else the experiments."""
    for unknown in result.setup.prior.unknowns.values():
        if unknown.per and unknown.labels[0] == f"{unknown.name}[{members[0]}]":
            return unknown.per
    return result.setup.signature.experiments or "index"
