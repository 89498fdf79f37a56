"""Panels, and the three places that they go: a user's figure, an image file, and the page."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation
from PIL import Image

from retrodict.errors import ProblemError, printable
from retrodict.numerics.rows import Columns
from retrodict.runtime.serialisation import replacing

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#767676"
COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED, "#000000", GREY)
_USUAL, _SMALL, _MARGINS = (4.6, 3.3), (3.0, 2.45), (0.84, 0.53, 0.14, 0.42)  # In inches.
_NARROW = 2.2  # In inches: an axis with room for few ticks and no legend.
_LONGEST_LABEL, _MOST_TICKS = 48, 20
LOG_RATIO = 30  # Of the high end of an axis to the low, past which it may be logarithmic.


@dataclass(frozen=True)
class Panel:
    caption: str
    draw: Callable[[Axes], Any]
    """May return an array of the inset axes that it drew on instead."""
    side: float | None = None
    """In inches, for a square panel that fills its figure."""
    _: KW_ONLY
    title: str = ""
    is_small: bool = False
    """Whether it is one of many."""
    numbers: Columns | None = None
    """What it shows, where that cannot be read back from the axes."""

    @property
    def size(self) -> tuple[float, float]:
        return (self.side, self.side) if self.side else _SMALL if self.is_small else _USUAL


def plain(text: object) -> str:
    """Users' text as Matplotlib must get it to show it unchanged: a `$` would start mathematics."""
    shown = printable(str(text))
    return (shown if len(shown) <= _LONGEST_LABEL else f"{shown[: _LONGEST_LABEL - 1]}…").replace("$", r"\$")


def label_axes(ax: Axes, x: object, y: object) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    for axis, text, inches in zip((ax.xaxis, ax.yaxis), (x, y), np.divide(ax.bbox.size, ax.figure.dpi), strict=True):
        axis.set_label_text(plain(text), fontsize=font_size_to_fit(text, inches + 0.4))
        if axis.get_scale() == "log":
            # Matplotlib's own labels are typeset as mathematics, which is slow to start.
            low, high = axis.get_view_interval()
            axis.set_major_locator(
                LogLocator(
                    subs=(1,) if high > (100 if inches > _NARROW else 20) * low else (1, 2, 5),
                    numticks=6 if inches > _NARROW else 4,
                )
            )
            axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
            axis.set_minor_locator(NullLocator())
        elif not axis.units:
            axis.set_major_locator(MaxNLocator(6 if inches > _NARROW else 4, steps=[1, 2, 5, 10]))
            axis.get_major_formatter().set_powerlimits((-3, 5))  # type: ignore[attr-defined]
            low, high = axis.get_view_interval()
            is_brief = high - low > (1e-3 if axis is ax.xaxis else 0.5) * max(-low, high)
            if is_brief and not 1e-2 <= max(-low, high) < 1e5:
                # A common factor would stand where the label, the title or the legend does.
                axis.set_major_formatter(FuncFormatter(lambda x, _, span=high - low: tick_label(x, span)))


def wants_log(x: np.ndarray) -> bool:
    """Positive values that crowd the low end of a range of decades."""
    low, middle, high = np.quantile(x, [0.02, 0.5, 0.98]) if len(x) else (0, 0, 0)
    return bool(np.min(x, initial=1) > 0 and high > LOG_RATIO * low and middle < 0.15 * high)


def tick_label(x: float, span: float) -> str:
    """`span` is that of the axis, beside which rounding errors count as zero."""
    if abs(x) < 1e-9 * span:
        return "0"
    if 1e-3 <= abs(x) < 1e5:
        return f"{x:.12g}"
    return np.format_float_scientific(float(f"{x:.11e}"), trim="-", exp_digits=1).replace("+", "")


def font_size_to_fit(text: object, inches: float) -> float:
    """The usual size, or down to two thirds of it."""
    usual = rcParams["font.size"]
    return float(np.clip(125 * inches / max(len(plain(text)), 1), usual * 2 / 3, usual))


def label_ticks(ax: Axes, labels: Sequence[str] | np.ndarray) -> None:
    """Name the places 0, 1, 2 along the horizontal axis, or as many as fit."""
    prefix = labels[0].partition("_")[0] + "_"
    if len(labels) > 1 and all(label.startswith(prefix) for label in labels):  # As observable_a and observable_b do.
        labels = [label.removeprefix(prefix) for label in labels]
    longest = max(map(len, labels))
    places = range(0, len(labels), -(-len(labels) // (_MOST_TICKS if longest > 5 else 36 // (longest + 1))))
    names = [plain(labels[i] if len(labels[i]) <= 11 else f"{labels[i][:6]}…{labels[i][-4:]}") for i in places]
    slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "fontsize": "x-small"}
    ax.set_xticks(places, names, **slant if (is_slanted := len(places) * (longest + 1) > 36) else {})
    ax.set_xlim(-0.7, len(labels) - 0.3)
    ax.xaxis.label.set_visible(not is_slanted)  # There is no room for it.


def dots(count: int, colour: str) -> dict[str, Any]:
    size = (0.35 if count < 200 else 0.15) * rcParams["font.size"]
    return {"linestyle": "", "marker": "o", "markersize": size, "markeredgewidth": 0, "color": colour}


def colour_bar(ax: Axes, image: Any, label: str) -> None:
    """Above the axes, beside the label. It is placed in inches, so that a map's proportions do not change it."""
    half = 0.48 * ax.get_position(original=True).width * ax.figure.bbox.width / ax.figure.dpi
    corner = ax.figure.dpi_scale_trans + ScaledTranslation(0, 1, ax.transAxes)  # type: ignore[arg-type]
    inset = ax.inset_axes((half, 0.07, half, 0.09), transform=corner)
    bar = ax.figure.colorbar(image, cax=inset, location="top", ticks=MaxNLocator(3), format="%.3g")
    bar.ax.tick_params(labelsize="small")
    ax.text(0, 0.08, plain(label), transform=corner, fontsize=font_size_to_fit(label, half - 0.1))
    image.set_label(f"_{plain(label)}")


def legend_above(ax: Axes, is_needed: bool = False) -> None:
    """Where a title or a small panel leaves no room, one that `is_needed` to tell curves apart lies inside."""
    labels, inches = ax.get_legend_handles_labels()[1], ax.bbox.width / ax.figure.dpi
    options: Any = {"frameon": False, "borderaxespad": 0.1, "columnspacing": 1, "handlelength": 1.3}
    num_columns = min(len(labels), int(17 * inches / (max(map(len, labels), default=0) + 5)))
    if labels and inches > _NARROW and 2 * num_columns >= len(labels) and not ax.get_title(loc="left"):
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=num_columns, fontsize="small", **options)
    elif is_needed:
        ax.legend(fontsize="x-small", ncols=1 + len(labels) // 7, **options)


def draw(panels: Sequence[Panel], ax: Axes | Sequence[Axes] | None = None) -> Any:
    """Draw on the user's axes, or on a new pyplot figure. Returns one axes, or an array of them."""
    if not panels:
        raise ProblemError("This fit has nothing for that plot. See docs/report.md for which plots go with which fits.")
    if ax is None:
        from matplotlib import pyplot

        return _fill(pyplot.figure, panels)[1]
    return _drawn([draw_on(panel, one) for panel, one in zip(panels, np.ravel(np.array(ax, object)), strict=False)])


def save(panels: Sequence[Panel], path: Path) -> None:
    with replacing(path) as scratch:
        _fill(Figure, panels)[0].savefig(scratch, format="png", dpi=150)


def as_png(panel: Panel) -> bytes:
    """With a palette, a plot takes a third of the bytes and half the time to compress."""
    figure, _ = _fill(Figure, [panel])
    figure.set_dpi(min(130 if panel.is_small else 160, 1300 / panel.size[0]))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image, file = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), io.BytesIO()
    is_map = any(isinstance(drawn, QuadMesh) for drawn in figure.axes[0].collections)  # A palette would band it.
    (image if is_map else image.quantize(256, Image.Quantize.FASTOCTREE)).save(file, "png", compress_level=4)
    return file.getvalue()


def _fill(new_figure: Callable[..., Figure], panels: Sequence[Panel]) -> tuple[Figure, Any]:
    """Margins are fixed: a layout engine would draw everything twice."""
    num_columns = min(len(panels), 2 if len(panels) <= 4 else 4 if panels[0].is_small and len(panels) > 6 else 3)
    num_rows, (width, height) = math.ceil(len(panels) / num_columns), panels[0].size
    figure, drawn = new_figure(figsize=(width * num_columns, height * num_rows), facecolor="white"), []
    for index, panel in enumerate(panels):
        row, column = divmod(index, num_columns)
        left, bottom, right, top = (0, 0, 0, 0) if panel.side else np.divide(_MARGINS, (width, height) * 2)
        across, up = 1 - left - right, 1 - bottom - top
        corner = (column + left) / num_columns, (num_rows - 1 - row + bottom) / num_rows
        drawn.append(draw_on(panel, figure.add_axes((*corner, across / num_columns, up / num_rows))))
    return figure, _drawn(drawn)


def draw_on(panel: Panel, ax: Axes) -> Any:
    if panel.title:
        size = font_size_to_fit(panel.title, ax.bbox.width / ax.figure.dpi)
        ax.set_title(plain(panel.title), loc="left", fontsize=size, pad=4, y=1)  # With `y`, it is placed unmeasured.
    with np.errstate(all="ignore"):
        insets = panel.draw(ax)
    return ax if insets is None else insets


def _drawn(axes: list[Any]) -> Any:
    return axes[0] if len(axes) == 1 else np.array(axes, object)
