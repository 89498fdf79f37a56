"""The look of every plot: colours, labels, ticks, legends and colour bars."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from retrodict.errors import printable

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#767676"
COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED, "#000000", GREY)
_NARROW = 2.2  # In inches: an axis with room for few ticks and no legend.
_LONGEST_LABEL, _MOST_TICKS = 48, 20
LOG_RATIO = 30  # Of the high end of an axis to the low, past which it may be logarithmic.
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def plain(text: object) -> str:
    """Users' text as Matplotlib must get it to show it unchanged: a `$` would start mathematics."""
    shown = printable(str(text))
    return (shown if len(shown) <= _LONGEST_LABEL else f"{shown[: _LONGEST_LABEL - 1]}…").replace("$", r"\$")


def axis_label(text: object) -> str:
    """With whole powers raised, as in m/s². Matplotlib's mathematics would be slow to start, and would read `_`."""
    return re.sub(r"\^(-?\d+)(?![\d.])", lambda power: power[1].translate(_RAISED), plain(text))


def label_axes(ax: Axes, x: object, y: object) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    for axis, text, inches in zip((ax.xaxis, ax.yaxis), (x, y), np.divide(ax.bbox.size, ax.figure.dpi), strict=True):
        axis.set_label_text(axis_label(text), fontsize=font_size_to_fit(text, inches + 0.4))
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log":
            set_log_ticks(axis, low, high, inches > _NARROW)
        elif not axis.units:
            has_powers = not 1e-3 <= max(-low, high) < 1e5
            is_roomy = inches > _NARROW and not (has_powers and axis is ax.xaxis)
            axis.set_major_locator(MaxNLocator(6 if is_roomy else 4, steps=[1, 2, 5, 10]))
            if has_powers:
                axis.set_tick_params(labelsize="small")
            if high - low > 1e-3 * max(-low, high):  # Else Matplotlib sets a common offset apart.
                axis.set_major_formatter(TickLabels())


def set_log_ticks(axis: Axis, low: float, high: float, is_roomy: bool) -> None:
    has_decades = high > (100 if is_roomy else 20) * low
    axis.set_major_locator(LogLocator(subs=(1,) if has_decades else (1, 2, 5), numticks=6 if is_roomy else 4))
    axis.set_major_formatter(TickLabels(in_logs=True))
    axis.set_minor_locator(NullLocator())


class TickLabels(Formatter):
    """All of an axis alike: as decimals, or each with its power of ten. A common factor would collide with a title."""

    def __init__(self, in_logs: bool = False) -> None:
        self._in_logs = in_logs

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.format_ticks([x])[0]

    def format_ticks(self, values: Sequence[float]) -> list[str]:
        ticks = np.array(values, float)
        low, high = sorted(self.axis.get_view_interval()) if self.axis else (-np.inf, np.inf)
        shown = ticks[(ticks >= low) & (ticks <= high)]
        sizes = np.abs(shown if len(shown) else ticks)
        labels = _log_labels(ticks, sizes) if self._in_logs else _linear_labels(ticks, sizes.max(initial=0))
        return [label.replace("-", "−") for label in labels]


def _log_labels(ticks: np.ndarray, sizes: np.ndarray) -> list[str]:
    if ((sizes > 9e-4) & (sizes < 2e4)).all():
        return [f"{x:g}" for x in ticks]
    parts = [f"{x:.0e}".split("e") for x in ticks]
    return [f"{digit}×{_ten_to(int(power))}".removeprefix("1×") for digit, power in parts]


def _linear_labels(ticks: np.ndarray, largest: float) -> list[str]:
    power = 0 if 1e-3 <= largest < 1e5 or not largest else math.floor(math.log10(largest) + 1e-9)
    scaled = ticks / 10.0**power
    tolerance = 1e-6 * (np.ptp(scaled) or abs(scaled[0])) if len(ticks) else 0
    places = next((n for n in range(15) if (np.abs(scaled.round(n) - scaled) <= tolerance).all()), 15)
    factor = f"×{_ten_to(power)}" if power else ""
    return ["0" if factor and abs(x) <= tolerance else f"{x:z.{places}f}{factor}" for x in scaled]


def _ten_to(power: int) -> str:
    return "10" + str(power).translate(_RAISED)


def wants_log(x: np.ndarray) -> bool:
    """Positive values that crowd the low end of a range of decades."""
    low, middle, high = np.quantile(x, [0.02, 0.5, 0.98]) if len(x) else (0, 0, 0)
    return bool(np.min(x, initial=1) > 0 and high > LOG_RATIO * low and middle < 0.15 * high)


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
    is_slanted = len(places) * (longest + 1) > 36
    slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "fontsize": "x-small"}
    ax.set_xticks(places, names, **(slant if is_slanted else {}))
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
    bar = ax.figure.colorbar(image, cax=inset, location="top", ticks=MaxNLocator(3), format=TickLabels())
    bar.ax.tick_params(labelsize="small")
    ax.text(0, 0.08, axis_label(label), transform=corner, fontsize=font_size_to_fit(label, half - 0.1))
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
