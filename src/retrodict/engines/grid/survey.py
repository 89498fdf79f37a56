"""How much of the posterior a cell could hold, judged from its own runs."""

import numpy as np

from retrodict.engines.grid.ceiling import ceiling
from retrodict.engines.grid.cells import Boxes, Cells, divisible, join, take
from retrodict.engines.grid.density import Density
from retrodict.engines.grid.peaks import HUGE, Local, Planes, find_peaks
from retrodict.engines.grid.quadratic import log_volume, lower_root, steadied
from retrodict.engines.grid.runs import KeptRuns
from retrodict.engines.grid.stencil import Stencil
from retrodict.language.arrays import Floats

PLAIN = 0.7
"""How far a model may bend in a plain cell: in noise sds over all readings, and in log density."""
TRUSTED = 0.1
"""The same for the highest terms of a trusted cell's polynomial. What the polynomial leaves out is smaller still."""
BOX_PRECISION = 0.25
"""Stands for the cell's walls, in a direction that the readings say nothing about."""
NUMBERS_AT_ONCE = 2**21


class Surveyor:
    def __init__(self, runs: KeptRuns) -> None:
        self.runs, self.axes = runs, runs.axes
        self.stencil, self.density = Stencil(len(self.axes)), Density(self.axes)
        self.cells_at_once = max(1, NUMBERS_AT_ONCE // (len(self.stencil.offsets) * max(runs.width, 1)))

    def survey(self, boxes: Boxes) -> Cells:
        parts = []
        for start in range(0, len(boxes.centre), self.cells_at_once):
            some = take(boxes, slice(start, start + self.cells_at_once))
            predictions, valid, rows = self.nodes(some)
            with np.errstate(all="ignore"):
                parts.append(self._judge(some._replace(rows=rows), predictions, valid))
        return join(parts)

    def nodes(self, boxes: Boxes | Cells) -> tuple[Floats, np.ndarray, np.ndarray]:
        """Predictions (cell, node, term), zero where there are none; where there are some; and the runs' rows."""
        size, rows = self.stencil.size, boxes.rows.copy()
        x = boxes.centre[:, None] + boxes.half[:, None] * self.stencil.offsets
        inner, rows[:, :size] = self.runs.fetch(x[:, :size], rows[:, :size])
        predictions = np.pad(inner, ((0, 0), (0, rows.shape[1] - size), (0, 0)))
        valid = _usable(predictions)
        partial, valid[:, size:] = ~valid.all(1), False
        if partial.any():
            corners, rows[partial, size:] = self.runs.fetch(x[partial, size:], rows[partial, size:])
            predictions[partial, size:], valid[partial, size:] = corners, _usable(corners)
            predictions[~valid] = 0.0
        return predictions, valid, rows

    def _judge(self, boxes: Boxes, predictions: Floats, valid: np.ndarray) -> Cells:
        """A cell is `blind` with too few good runs to fit, and `gentle` if the model bends by less than the noise."""
        size, stencil = len(self.axes), self.stencil
        complete, empty = np.all(valid[:, : stencil.size], axis=1), ~valid.any(1)
        blind = ~complete & (valid.sum(1) < 2 * size + 2)
        coefficients = stencil.fit(predictions, valid)
        if blind.any():
            coefficients[blind] = _borrowed(coefficients, predictions, valid, boxes.half, blind)
        bends = coefficients[:, size + 1 :]
        planes = Planes(boxes.centre, boxes.half, coefficients[:, 0], coefficients[:, 1 : size + 1])
        peak, local = find_peaks(self.density, planes, boxes.noise)
        x, noise, best = planes.at(peak[:, None])
        height = self.density.log_total(x, noise, best)[:, 0]

        shifts, swings = self._effects(x, noise, best, bends)
        shift, swing = np.linalg.norm(shifts.sum(1), axis=-1), swings.sum(1)
        highest = stencil.degree[size + 1 :] > 2
        left_out = np.maximum(np.linalg.norm(shifts[:, highest].sum(1), axis=-1), swings[:, highest].sum(1))
        gentle = (shift < 1) & np.isfinite(height) & ~blind
        top = height + swing
        if (wild := ~gentle & ~empty).any():
            found = (peak[wild], height[wild], shift[wild])
            top[wild] = ceiling(self.density, planes.take(wild), bends[wild], predictions[wild], valid[wild], *found)
        # What still bends in the narrowest of cells is a jump, and no value between its sides is ever predicted.
        top = np.where(~divisible(boxes).all(1) & (top > height + 10), height + 10, top)
        top = np.where(empty, -np.inf, boxes.log_top if blind.all() else top)

        widening = np.where(blind | ~np.isfinite(height), np.inf, 1 + shift**2)
        root = _root(local, peak, widening, size)
        spread = np.linalg.norm(np.linalg.inv(root)[:, :size], axis=-1)
        volume = log_volume(root, peak[:, :size], spread) + np.log(boxes.half).sum(1)
        sure = complete & self.runs.allowed(x[:, 0])
        plain = gentle & sure & (np.maximum(shift, swing) < PLAIN)
        simple = plain | complete & (shift < 1e-6)
        need = np.where(simple[:, None], 1 / spread, self._need(boxes.half, shifts, spread, valid, gentle))
        return Cells(
            centre=boxes.centre,
            half=boxes.half,
            rows=boxes.rows,
            log_top=top,
            peak=peak,
            root=root,
            spread=spread,
            log_low=np.where(sure, height - swing - shift**2 + volume, -np.inf),
            log_mass=np.where(blind, -np.inf, np.minimum(height, top) + volume),
            log_high=top + volume,
            complete=complete,
            plain=plain,
            trusted=complete & np.isfinite(height) & (left_out < TRUSTED),
            need=need,
        )

    def _effects(self, x: Floats, noise: Floats, best: Floats, bends: Floats) -> tuple[Floats, Floats]:
        """What each bend does to each residual (cell, bend, reading), and to the log density (cell, bend)."""
        small = 1e-2
        trials = best + small * np.concatenate([bends, -bends], axis=1)
        values = self.density.prior.values(self.axes.z(x, noise))
        residuals = self.density.likelihood.each("residual", values, trials)
        totals = self.density.likelihood.log_total(values, trials) + self.density.log_rest(x, noise, trials)
        changes = [np.abs(np.subtract(*np.split(both, 2, axis=1))) / (2 * small) for both in (residuals, totals)]
        return np.fmin(changes[0], HUGE), np.fmin(changes[1], HUGE)

    def _need(self, half: Floats, shifts: Floats, spread: Floats, valid: np.ndarray, gentle: np.ndarray) -> Floats:
        """(cell, axis): how much a split would straighten the model, or part good runs from failed ones."""
        size = len(self.axes)
        cured = 1 - 3.0 ** -self.stencil.powers[size + 1 :]
        # A split across the posterior is worth more than one along it, since two of the three parts then drop out.
        narrow = 1 / (0.3 + spread)
        # Readings that are wildly uncertain count alike, or the wildest would choose every split.
        bent = _relative(
            np.linalg.norm(shifts / (1 + 0.01 * shifts.sum(1, keepdims=True)), axis=-1) @ cured * np.sqrt(narrow)
        )
        extent = _relative(half / (self.axes.high - self.axes.low))
        edge = _relative(np.abs(valid @ self.stencil.offsets) + 0.3 * extent)
        complete = valid[:, : self.stencil.size].all(1, keepdims=True)
        return np.where(complete, bent + 1e-3 * extent, edge + bent * ~gentle[:, None])


def _usable(predictions: Floats) -> np.ndarray:
    """A run whose predictions cannot even be squared is no better than a failed one."""
    return np.asarray((np.abs(predictions) < HUGE**2).all(-1))


def _borrowed(coefficients: Floats, predictions: Floats, valid: np.ndarray, half: Floats, blind: np.ndarray) -> Floats:
    """For cells with too few runs to fit: their mean, and one bend as large as the other cells' steepest change."""
    size, borrowed = half.shape[1], np.zeros_like(coefficients[blind])
    seen = np.abs(coefficients[~blind])
    steepest = ((seen[:, 1 : size + 1] + seen[:, size + 1 :].sum(1, keepdims=True)) / half[~blind, :, None]).max(
        0, initial=0
    )
    borrowed[:, 0] = predictions[blind].sum(1) / np.maximum(valid[blind].sum(1, keepdims=True), 1)
    borrowed[:, -1] = 2 * half[blind] @ steepest
    return borrowed


def _relative(array: Floats) -> Floats:
    return array / (array.max(1, keepdims=True) + 1e-300)


def _root(local: Local, peak: Floats, widening: Floats, size: int) -> Floats:
    walled = np.arange(peak.shape[1]) < size
    # Against a wall the density falls off at its slope, however little it curves.
    pressed = np.where(walled & (np.abs(peak) > 1 - 1e-9) & (local.gradient * peak > 0), local.gradient, 0.0)
    scale = np.where(walled, widening[:, None] ** -0.5, 1.0)
    diagonal = local.floor + BOX_PRECISION * walled + (np.clip(pressed, -1e9, 1e9) / widening[:, None]) ** 2
    information = local.information * scale[:, :, None] * scale[:, None, :]
    return lower_root(steadied(information + diagonal[..., None] * np.eye(len(walled))))
