"""Figures at print size, the numbers that they show, and their captions."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import FillBetweenPolyCollection, LineCollection, PathCollection, QuadMesh
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch

from retrodict.errors import ProblemError, choices
from retrodict.numerics.rows import Columns, size_of
from retrodict.problem.settings import as_tuple, check_type
from retrodict.report.canvas import Panel, draw_on
from retrodict.tables import write_csv

FORMATS = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
"""With the metadata that would make two savings differ."""
_ONE_COLUMN, _TWO_COLUMNS, _PAGE_HEIGHT, _PER_INCH = 85, 170, 225, 25.4  # In mm.
_STYLE: Any = {
    "font.size": 8,
    "axes.linewidth": 0.6,
    "pdf.fonttype": 42,  # TrueType, since many journals refuse Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "retrodict",
}


def check_format(formats: str | Sequence[str], width: float | None) -> None:
    check_type(formats, str | Sequence[str], "The format")
    check_type(width, float | None, "The width")
    for name in as_tuple(formats):
        if name not in FORMATS:
            raise ProblemError(f"There is no format {name!r}.{choices(name, FORMATS)}")
    if width is not None and not 40 <= width <= 1000:
        raise ProblemError(f"The width is {width:g}. Give it in millimetres, from 40 to 1,000.")


def figure_files(
    name: str, panels: Sequence[Panel], formats: str | Sequence[str] = "pdf", width: float | None = None
) -> dict[str, bytes]:
    """By file name: the figure in each format, on as many pages as it takes, and its numbers as CSV."""
    is_wide = len(panels) > 1 or (panels[0].side or 0) > 6
    width = width or (_TWO_COLUMNS if is_wide else _ONE_COLUMN)
    num_columns = max(1, min(len(panels), int(width // (42 if panels[0].is_small else 80))))
    height = width / num_columns * (1 if panels[0].side else 0.85 if panels[0].is_small else 0.72)
    count, files, numbers = num_columns * max(1, int(_PAGE_HEIGHT // height)), {}, list[Columns]()
    is_mixed = len({panel.caption for panel in panels}) > 1  # Then a caption may be all that tells two panels apart.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for start in range(0, len(panels), count):
            some = panels[start : start + count]
            num_rows = math.ceil(len(some) / num_columns)
            figure = Figure((width / _PER_INCH, num_rows * height / _PER_INCH))
            for panel, drawn in zip(some, _lay_out(figure, some, num_rows, num_columns), strict=True):
                title = panel.title or (panel.caption if is_mixed else "")
                numbers += [panel.numbers] if panel.numbers else _numbers(title, drawn)
            stem = f"{name}-{start // count + 1}" if start else name
            for kind in as_tuple(formats):
                file = io.BytesIO()
                figure.savefig(file, format=kind, dpi=600 if kind == "png" else 300, metadata=FORMATS[kind])
                files[f"{stem}.{kind}"] = file.getvalue()
    return files | {f"{name}.csv": as_csv(_stacked(numbers))}


def as_csv(columns: Columns) -> bytes:
    text = io.StringIO()
    write_csv(text, columns)
    return text.getvalue().encode()


def _lay_out(figure: Figure, panels: Sequence[Panel], num_rows: int, num_columns: int) -> list[Any]:
    if panels[0].side:
        return [draw_on(panels[0], figure.add_axes((0, 0, 1, 1)))]
    figure.set_layout_engine("constrained")
    drawn = [draw_on(panel, figure.add_subplot(num_rows, num_columns, i + 1)) for i, panel in enumerate(panels)]
    for mesh in figure.findobj(QuadMesh):  # As vectors, a map's cells would show their seams.
        mesh.set_rasterized(True)
    axes = figure.axes
    for i, ax in enumerate(axes if panels[0].is_small else ()):  # Like panels share the labels at the edges.
        if i % num_columns and ax.get_ylabel() == axes[i - 1].get_ylabel():
            ax.yaxis.label.set_visible(False)
        if i + num_columns < len(axes) and ax.get_xlabel() == axes[i + num_columns].get_xlabel():
            ax.xaxis.label.set_visible(False)
    entries = [dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True)) for ax in figure.axes]
    if len(panels) > 1 and entries[0] and all(list(each) == list(entries[0]) for each in entries):
        for legend in filter(None, [ax.get_legend() for ax in figure.axes]):
            legend.remove()
        figure.legend(entries[0].values(), entries[0], loc="outside upper right", ncols=4, frameon=False)
    return drawn


def _numbers(panel: str, drawn: Any) -> Iterator[Columns]:
    """They are read back from the axes, so that they are those that the figure shows."""
    for ax in filter(None, np.ravel(np.array(drawn, object))):
        names = {"panel": panel, "x_axis": _text(ax.get_xlabel()), "y_axis": _text(ax.get_ylabel())}
        for artist in [*ax.collections, *ax.lines, *ax.patches]:
            if (found := _points(artist, ax)) and (size := size_of(found)):
                label = _text(str(artist.get_label())).lstrip("_")
                labels = names | {"series": "" if label.startswith("child") else label}
                yield {key: np.full(size, text, object) for key, text in labels.items()} | found


def _points(artist: Any, ax: Axes) -> dict[str, np.ndarray]:
    """Nothing for a guide, which spans the axes and not the data."""
    if isinstance(artist, PathCollection):
        shades = {} if artist.get_array() is None else {"value": np.asarray(artist.get_array())}
        return dict(zip("xy", np.asarray(artist.get_offsets()).T, strict=True)) | shades
    if artist.get_transform() != ax.transData:
        return {}
    if isinstance(artist, FillBetweenPolyCollection):
        # Each polygon runs along the low edge and back along the high one, with a vertex to join them at each end.
        edges = [np.split(np.asarray(path.vertices)[1:-1], [len(path) // 2 - 1]) for path in artist.get_paths()]
        rows = np.vstack([np.empty((0, 3)), *(np.c_[low, high[:0:-1, 1]] for low, high in edges)])
        return dict(zip(("x", "low", "high"), rows.T, strict=True))
    if isinstance(artist, LineCollection):
        ends = np.reshape([ends for ends in artist.get_segments() if len(ends) == 2], (-1, 4))
        return {"x": ends[:, 0], "low": ends[:, 1], "high": ends[:, 3]}
    if isinstance(artist, QuadMesh):
        values: np.ndarray = np.ma.asarray(artist.get_array()).filled(np.nan)
        points = np.asarray(artist.get_coordinates())
        return {"x": points[..., 0].ravel(), "y": points[..., 1].ravel(), "value": values.ravel()}
    if isinstance(artist, StepPatch):
        heights, sides, _ = artist.get_data()
        return {"x": (sides[1:] + sides[:-1]) / 2, "y": heights}
    return dict(zip("xy", artist.get_xydata().T, strict=True)) if hasattr(artist, "get_xydata") else {}


def _text(label: str) -> str:
    return label.replace(r"\$", "$")


def _stacked(parts: Sequence[Columns]) -> Columns:
    """End to end, with gaps where a part lacks a column. A column with nothing in it is left out."""
    names = sorted(dict.fromkeys(name for part in parts for name in part), key=lambda name: name in ("low", "high"))
    columns = {
        name: np.concatenate([part.get(name, np.full(size_of(part), np.nan)) for part in parts]) for name in names
    }
    return {name: x for name, x in columns.items() if x.dtype != object or x.any()}
