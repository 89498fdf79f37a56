"""Panels, and the three places that they go: a user's figure, an image file, and the page."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image

from retrodict.errors import ProblemError, printable
from retrodict.runtime.serialisation import replacing

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#767676"
COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED, "#000000", GREY)
_WIDTH, _HEIGHT, _LONGEST_LABEL = 4.6, 3.3, 40
LOG_RATIO = 30  # Of the high end of an axis to the low, past which it may be logarithmic.


@dataclass(frozen=True)
class Panel:
    caption: str
    draw: Callable[[Axes], Any]
    """May return an array of the inset axes that it drew on instead."""
    side: float | None = None
    """In inches, for a square panel that fills its figure."""

    @property
    def size(self) -> tuple[float, float]:
        return (self.side, self.side) if self.side else (_WIDTH, _HEIGHT)


def plain(text: object) -> str:
    """Users' text as Matplotlib must get it to show it unchanged: a `$` would start mathematics."""
    shown = printable(str(text))
    return (shown if len(shown) <= _LONGEST_LABEL else f"{shown[: _LONGEST_LABEL - 1]}…").replace("$", r"\$")


def label_axes(ax: Axes, x: object, y: object) -> None:
    ax.set(xlabel=plain(x), ylabel=plain(y))
    ax.spines[["top", "right"]].set_visible(False)
    for axis in (ax.xaxis, ax.yaxis):
        if axis.get_scale() == "log":
            # Matplotlib's own labels are typeset as mathematics, which is slow to start.
            axis.set_major_locator(LogLocator(numticks=6))
            axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
            axis.set_minor_locator(NullLocator())
        elif not axis.units:
            axis.set_major_locator(MaxNLocator(5))
            axis.get_major_formatter().set_powerlimits((-3, 5))  # type: ignore[attr-defined]


def wants_log(x: np.ndarray) -> bool:
    """Positive values that crowd the low end of a range of decades."""
    low, middle, high = np.quantile(x, [0.02, 0.5, 0.98]) if len(x) else (0, 0, 0)
    return bool(np.min(x, initial=1) > 0 and high > LOG_RATIO * low and middle < 0.15 * high)


def legend_above(ax: Axes) -> None:
    if ax.get_legend_handles_labels()[0]:
        options = {"frameon": False, "fontsize": 8, "borderaxespad": 0.1, "columnspacing": 1.0, "handlelength": 1.3}
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, **options)


def draw(panels: Sequence[Panel], ax: Axes | Sequence[Axes] | None = None) -> Any:
    """Draw on the user's axes, or on a new pyplot figure. Returns one axes, or an array of them."""
    if not panels:
        raise ProblemError("This fit has nothing for that plot. See docs/report.md for which plots go with which fits.")
    if ax is None:
        from matplotlib import pyplot

        return _fill(pyplot.figure, panels)[1]
    return _drawn([_draw(panel, one) for panel, one in zip(panels, np.ravel(np.array(ax, object)), strict=False)])


def save(panels: Sequence[Panel], path: Path) -> None:
    with replacing(path) as scratch:
        _fill(Figure, panels)[0].savefig(scratch, format="png", dpi=150)


def as_png(panel: Panel) -> bytes:
    """With a palette, a plot takes a third of the bytes and half the time to compress."""
    figure, _ = _fill(Figure, [panel])
    figure.set_dpi(min(160, 1300 / panel.size[0]))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image, file = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), io.BytesIO()
    is_map = any(isinstance(drawn, QuadMesh) for drawn in figure.axes[0].collections)  # A palette would band it.
    (image if is_map else image.quantize(256, Image.Quantize.FASTOCTREE)).save(file, "png", compress_level=4)
    return file.getvalue()


def _fill(new_figure: Callable[..., Figure], panels: Sequence[Panel]) -> tuple[Figure, Any]:
    """Margins are fixed: a layout engine would draw everything twice."""
    num_columns = min(len(panels), 2 if len(panels) <= 4 else 3)
    num_rows, (width, height) = math.ceil(len(panels) / num_columns), panels[0].size
    figure, drawn = new_figure(figsize=(width * num_columns, height * num_rows), facecolor="white"), []
    for index, panel in enumerate(panels):
        row, column = divmod(index, num_columns)
        left, bottom, across, up = (0, 0, 1, 1) if panel.side else (0.17, 0.16, 0.79, 0.7)
        corner = (column + left) / num_columns, (num_rows - 1 - row + bottom) / num_rows
        drawn.append(_draw(panel, figure.add_axes((*corner, across / num_columns, up / num_rows))))
    return figure, _drawn(drawn)


def _draw(panel: Panel, ax: Axes) -> Any:
    with np.errstate(all="ignore"):
        insets = panel.draw(ax)
    return ax if insets is None else insets


def _drawn(axes: list[Any]) -> Any:
    return axes[0] if len(axes) == 1 else np.array(axes, object)
