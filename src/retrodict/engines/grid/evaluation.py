"""How much of the posterior a cell could hold, judged from its own runs."""

import numpy as np
from scipy.special import ndtr

from retrodict.engines.grid.cells import Boxes, Cells, divisible
from retrodict.engines.grid.density import GridDensity
from retrodict.engines.grid.peaks import HUGE, LinearModels, find_peaks, steadied
from retrodict.engines.grid.runs import KeptRuns
from retrodict.engines.grid.stencil import Stencil
from retrodict.engines.grid.upper_bound import upper_bound
from retrodict.language.arrays import Floats
from retrodict.numerics.differences import central_jacobian
from retrodict.numerics.least_squares import Searches
from retrodict.numerics.points import NUMBERS_IN_MEMORY
from retrodict.numerics.rows import in_batches, take

MAX_BEND = 0.7
"""How far a model may bend in a cell that counts as linear: in noise sds over all readings, and in log density."""
MAX_LEFT_OUT = 0.1
"""The same for the highest terms of a polynomial that stands in for the model. What it leaves out is smaller still."""
BOX_PRECISION = 0.25
"""Stands for the cell's walls, in a direction that the readings say nothing about."""
BEND_DIFFERENCE = 1e-2  # The share of a bend by which its effect is measured.
MAX_JUMP = 10.0  # In nats above the peak, for a cell that is too narrow to split.


class CellEvaluator:
    def __init__(self, runs: KeptRuns) -> None:
        self.runs, self.axes = runs, runs.axes
        self.stencil, self.density = Stencil(len(self.axes)), GridDensity(self.axes)
        self.cells_at_once = max(1, NUMBERS_IN_MEMORY // (len(self.stencil.offsets) * max(runs.width, 1)))

    def evaluate(self, boxes: Boxes) -> Cells:
        def evaluate_some(index: np.ndarray) -> Cells:
            some = take(boxes, index)
            predictions, valid, rows = self.nodes(some)
            with np.errstate(all="ignore"):
                return self._judge(some._replace(rows=rows), predictions, valid)

        return in_batches(evaluate_some, self.cells_at_once, np.arange(len(boxes.centre)))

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
        linear = LinearModels(boxes.centre, boxes.half, coefficients[:, 0], coefficients[:, 1 : size + 1])
        found = find_peaks(self.density, linear, boxes.noise)
        peak = found["point"]
        x, noise, best = linear.at(peak[:, None])
        log_peak = self.density.log_total(x, noise, best)[:, 0]

        shifts, swings = self._effects(x, noise, best, bends)
        shift, swing = np.linalg.norm(shifts.sum(1), axis=-1), swings.sum(1)
        highest = stencil.degree[size + 1 :] > 2
        left_out = np.maximum(np.linalg.norm(shifts[:, highest].sum(1), axis=-1), swings[:, highest].sum(1))
        gentle = (shift < 1) & np.isfinite(log_peak) & ~blind
        top = log_peak + swing
        wild = ~gentle & ~empty
        if wild.any():
            runs = np.where(valid[wild, :, None], predictions[wild], np.nan)
            top[wild] = upper_bound(self.density, take(linear, wild), bends[wild], runs, peak[wild], shift[wild])
        # What still bends in the narrowest of cells is a jump, and no value between its sides is ever predicted.
        top = np.where(~divisible(boxes).all(1) & (top > log_peak + MAX_JUMP), log_peak + MAX_JUMP, top)
        top = np.where(empty, -np.inf, boxes.log_top if blind.all() else top)

        widening = np.where(blind | ~np.isfinite(log_peak), np.inf, 1 + shift**2)
        root = _root(found, widening, size)
        spread = np.linalg.norm(np.linalg.inv(root)[:, :size], axis=-1)
        volume = _log_volume(root, peak[:, :size], spread) + np.log(boxes.half).sum(1)
        sure = complete & self.runs.allowed(x[:, 0])
        is_linear = gentle & sure & (np.maximum(shift, swing) < MAX_BEND)
        # Elsewhere the peak is only a guess, and the run at the centre stands for the cell.
        z = self.axes.z(np.where(is_linear[:, None], x[:, 0], boxes.centre), noise[:, 0])[valid[:, 0]]
        known = np.where(is_linear[:, None], best[:, 0], predictions[:, 0])[valid[:, 0]]
        self.runs.context.best.offer(z, self.axes.target.log_posterior(z, known))
        simple = is_linear | complete & (shift < 1e-6)
        priority = np.where(simple[:, None], 1 / spread, self._priority(boxes.half, shifts, spread, valid, gentle))
        return Cells(
            centre=boxes.centre,
            half=boxes.half,
            rows=boxes.rows,
            log_top=top,
            peak=peak,
            root=root,
            spread=spread,
            log_low=np.where(sure, log_peak - swing - shift**2 + volume, -np.inf),
            log_mass=np.where(blind, -np.inf, np.minimum(log_peak, top) + volume),
            log_high=top + volume,
            complete=complete,
            is_linear=is_linear,
            interpolable=complete & np.isfinite(log_peak) & (left_out < MAX_LEFT_OUT),
            priority=priority,
        )

    def _effects(self, x: Floats, noise: Floats, best: Floats, bends: Floats) -> tuple[Floats, Floats]:
        """What each bend does to each residual (cell, bend, reading), and to the log density (cell, bend)."""
        trials = best + BEND_DIFFERENCE * np.concatenate([np.zeros_like(best), bends, -bends], axis=1)
        (residuals,), totals = self.density.each(x, noise, trials, "residual"), self.density.log_total(x, noise, trials)
        changes = [np.fmin(np.abs(central_jacobian(y, BEND_DIFFERENCE)), HUGE) for y in (residuals, totals[..., None])]
        return changes[0], changes[1][..., 0]

    def _priority(self, half: Floats, shifts: Floats, spread: Floats, valid: np.ndarray, gentle: np.ndarray) -> Floats:
        """(cell, axis): how much a split would straighten the model, or part good runs from failed ones."""
        size = len(self.axes)
        cured = 1 - 3.0 ** -self.stencil.powers[size + 1 :]
        # A split across the posterior is worth more than one along it, since two of the three parts then drop out.
        narrow = 1 / (0.3 + spread)
        # Readings that are wildly uncertain count alike, or the wildest would choose every split.
        capped = shifts / (1 + 0.01 * shifts.sum(1, keepdims=True))
        bent = _relative(np.linalg.norm(capped, axis=-1) @ cured * np.sqrt(narrow))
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
    changes = seen[:, 1 : size + 1] + seen[:, size + 1 :].sum(1, keepdims=True)
    steepest = (changes / half[~blind, :, None]).max(0, initial=0)
    borrowed[:, 0] = predictions[blind].sum(1) / np.maximum(valid[blind].sum(1, keepdims=True), 1)
    borrowed[:, -1] = 2 * half[blind] @ steepest
    return borrowed


def _relative(array: Floats) -> Floats:
    return array / (array.max(1, keepdims=True) + 1e-300)


def _root(found: Searches, widening: Floats, size: int) -> Floats:
    """L, lower triangular, with L'L the precision about each peak. Row i gives coordinate i given those before it."""
    peak, gradient = found["point"], found["gradient"]
    walled = np.arange(peak.shape[1]) < size
    # Against a wall the density falls off at its gradient, however little it curves.
    pressed = np.where(walled & (np.abs(peak) > 1 - 1e-9) & (gradient * peak > 0), gradient, 0.0)
    scale = np.where(walled, widening[:, None] ** -0.5, 1.0)
    diagonal = found["floor"] + BOX_PRECISION * walled + (np.clip(pressed, -1e9, 1e9) / widening[:, None]) ** 2
    information = found["information"] * scale[:, :, None] * scale[:, None, :]
    precision = steadied(information + diagonal[..., None] * np.eye(len(walled)))
    return np.asarray(np.linalg.cholesky(precision[:, ::-1, ::-1]), float)[:, ::-1, ::-1].mT


def _log_volume(root: Floats, offsets: Floats, spread: Floats) -> Floats:
    """About the integral over the cell of a Gaussian of height one, whose peak lies in the cell at `offsets`."""
    inside = ndtr((1 - offsets) / spread) - ndtr((-1 - offsets) / spread)
    return np.log(np.sqrt(2 * np.pi) / np.diagonal(root, axis1=1, axis2=2)).sum(1) + np.log(inside).sum(1)
