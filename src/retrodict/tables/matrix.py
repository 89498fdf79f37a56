"""Grids of numbers, such as images."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retrodict.errors import ProblemError, choices
from retrodict.tables.arrays import frame_number
from retrodict.tables.cells import is_words
from retrodict.tables.files import reading_as
from retrodict.tables.headers import ColumnQuery
from retrodict.tables.table import MOST_NAMED_ROWS, Table, check_rows

IMAGE_STARTS = (b"\x89PNG", b"II*\0", b"MM\0*", b"II+\0", b"\xff\xd8\xff")
_CHANNELS = ("red", "green", "blue")


class _Cells(Table):
    def row_names(self) -> NDArray[Any]:
        if not 0 < len(self) <= MOST_NAMED_ROWS:
            return self.rows
        pairs = zip(self.rows.tolist(), self.numbers(2).tolist(), strict=True)
        return np.array([f"{row} at {self.headers[1]} = {column:.0f}" for row, column in pairs])


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """Each cell becomes a row, with its place under `rows` and `columns`, counted from 0 at the top left."""

    rows: str
    columns: str
    values: str
    channel: str | None = None
    """Of a colour image."""

    @property
    def made(self) -> tuple[str, ...]:
        return self.rows, self.columns, self.values

    def query(self, query: ColumnQuery) -> ColumnQuery:
        if query.places:
            raise ProblemError("The columns of a matrix have no positions. Use the names that `matrix` gives them.")
        return replace(query, wanted=(), shape="matrix")

    def reshape(self, query: ColumnQuery, table: Table) -> Table:
        columns = [table.load(i) for i in range(len(table.all_headers))]
        used = [i for i, column in enumerate(columns) if isinstance(column, np.ndarray) or any(column)]
        if not used or not len(table):
            raise ProblemError(f"{table.label} holds no numbers. Check that it is the file that you meant.")
        used = list(range(used[0] if table.is_sheet else 0, used[-1] + 1))
        if not isinstance(columns[used[0]], np.ndarray):
            corner, *below = Table.as_cells(columns[used[0]])
            if below and (
                all(map(is_words, below)) or (not re.search(r"\d|^nan?$", corner, re.IGNORECASE) and all(below))
            ):
                raise ProblemError(
                    f"In {table.label}, column {used[0] + 1} seems to name the rows, but a matrix has only numbers. "
                    f'In place of `matrix`, give wide = {{ names = "{self.columns}", values = "{self.values}" }} and '
                    f"columns = {{ {self.rows} = {used[0] + 1} }}. If the first cell is a missing reading, write NaN."
                )
        grid, rows = np.column_stack([table.numbers(i + 1) for i in used]), table.rows
        steps = np.diff(grid[:2], axis=1)
        if len(grid) > 2 < steps.shape[1] and grid[0, 0] in (0, 1) and (steps[0] == 1).all() and np.ptp(steps[1]):
            table.note(f"Row {rows[0]} counts the columns, and is taken for a header.", True)
            grid, rows = grid[1:], rows[1:]
        notes = [note for note in table.notes if note not in table.cautions]
        return self._of(query, grid, rows, notes, table.cautions)

    def from_image(self, query: ColumnQuery, path: str | os.PathLike[str]) -> Table:
        """The numbers as they are stored, with no correction for gamma."""
        from PIL import Image

        with reading_as("an image", query.label), warnings.catch_warnings(), open(path, "rb") as stream:
            warnings.simplefilter("ignore")  # Of sizes, which have a limit here, and of tags that are not read.
            image = Image.open(stream, formats=["PNG", "TIFF", "JPEG"])
            image.seek(frame_number(query, getattr(image, "n_frames", 1)))
            check_rows(image.width * image.height, query.label)
            kind, is_colour = image.format, image.mode == "P" or len(image.getbands()) > 1
            if is_colour and any(";16" in str(tile.args) for tile in image.tile):
                raise ProblemError(f"{query.label} has 16-bit colours, of which 8 would be lost. Save it in grey.")
            pixels = np.asarray(image.convert("RGBA") if is_colour else image)
        grid = self._one_channel(pixels, query.label) if is_colour else pixels.astype(float)
        cautions = ["JPEG changes the values of pixels, so their noise is not the camera's."] if kind == "JPEG" else []
        most = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else np.nan
        if (count := (grid == most).sum()) > 1:
            cautions.append(f"{count:,} pixels are saturated. Give the noise censored_above={most}.")
        return self._of(query, grid, np.arange(1, len(grid) + 1), [f"The format is {kind}."], cautions)

    def _one_channel(self, pixels: NDArray[Any], label: str) -> NDArray[np.float64]:
        if self.channel is None and np.ptp(pixels[..., :3], axis=-1).any():
            raise ProblemError(f'{label} is in colour. Add a channel to `matrix`, as in channel = "green".')
        if (channel := self.channel or _CHANNELS[0]) not in _CHANNELS:
            raise ProblemError(f"An image has no channel {channel!r}.{choices(channel, _CHANNELS)}")
        return np.where(pixels[..., 3] > 0, pixels[..., _CHANNELS.index(channel)], np.nan)

    def _of(
        self, query: ColumnQuery, grid: NDArray[Any], rows: NDArray[Any], notes: Sequence[str], cautions: Sequence[str]
    ) -> Table:
        check_rows(grid.size, query.label)
        columns = [*np.indices(grid.shape, float).reshape(2, -1), grid.ravel()]
        notes = [*notes, f"The matrix has {len(grid):,} rows and {grid.shape[1]:,} columns."]
        return _Cells(query, self.made, np.repeat(rows, grid.shape[1]), columns.__getitem__, notes, None, cautions)
