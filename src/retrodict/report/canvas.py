"""Panels, and the three places that they go: a user's figure, an image file, and the page."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from PIL import Image

from retrodict.errors import ProblemError
from retrodict.numerics.rows import Columns
from retrodict.report.axes import font_size_to_fit, plain
from retrodict.runtime.serialisation import replacing

_USUAL, _SMALL, _MARGINS = (4.6, 3.3), (3.0, 2.45), (0.92, 0.53, 0.2, 0.42)  # In inches.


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
