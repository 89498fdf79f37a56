"""A systematic search about one mode: scans of the axes along which the model is rough, alone and together."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from retrodict.engines.optimise.maxima import RARE
from retrodict.engines.optimise.objective import Objective, affordable
from retrodict.engines.optimise.projection import Additive, Projection
from retrodict.engines.optimise.scan import NUM_STRATA, Scan, interactions, rough_axes, scan
from retrodict.inference.parts import LARGE_DRAW
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import NEGLIGIBLE_DENSITY
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

RUGGED = 8.0  # Cells. With fewer along an axis, random starts fall in each.
PROBE_SECONDS, SCAN_SECONDS, FURTHER_SECONDS, JOINT_SECONDS = 0.4, 300.0, 1.0, 20.0  # As `affordable` reckons them.
MAX_POINTS, MAX_AXES, MAX_COMPANIONS = 400_000, 32, 10
MAX_PEAKS, FEW_PEAKS = 256, 12  # Of one scan, that are climbed; and that a mixture of modes can stand for.
MAX_SHARP_PEAKS, _SHARP = 2048, 4.0  # And the nats that a scan's nearest point may lack, for a peak to be sharp.
_REACH = 0.7  # Of a stride, with room for the error of its sketch.
_FEW_POINTS, _MANY_GROUPS = 100, 12
_CONVINCING = 60.0  # In nats. A lesser rise may be noise, beside a peak that other companions would show.
_FLOOR_SHARE = 1e-4  # Of the mass along an axis, away from its few peaks. Its estimate is rough, so the bar is low.
_DRAWS_PER_CELL = 6.0
AGREED = 7  # More independent searches than this, and a rival with as wide a basin is missed once in a thousand.


@dataclass
class Survey:
    objective: Objective
    base: Floats
    context: Context
    rng: Generator
    runs_left: int
    starts: list[Floats] = field(default_factory=list)
    lines: list[State] = field(default_factory=list)
    """The scans that show several peaks."""
    doubts: list[State] = field(default_factory=list)

    def run(self) -> State:
        """Its `parts` are the sets of rugged axes that act together, for `scan_jointly`."""
        axes, rough, mixed = self._axes(), np.zeros(0, int), np.zeros((0, 0), bool)
        count = affordable(self.objective.target, PROBE_SECONDS / (3 * max(len(axes), 1)), 2, 2 * NUM_STRATA)
        if len(axes) and self.runs_left > 10 * count * len(axes):
            rough = rough_axes(self.objective, self.base, axes, count, self.rng)
        if len(rough):
            mixed = interactions(self.objective, self.base, rough, axes, self.rng)
        companions = {int(axis): axes[row] for axis, row in zip(rough, mixed, strict=True)}
        scans = {axis: self._first(axis, others) for axis, others in companions.items()}
        convincing = {axis for axis, found in scans.items() if self._is_convincing(found)}
        for axis, others in companions.items():
            if len(others) and convincing.isdisjoint([axis, *others.tolist()]):
                scans[axis] = self._further(scans[axis], others)
        rugged = {axis: each for axis, each in scans.items() if each.num_cells > RUGGED}
        linked = [{axis, *companions[axis].tolist()} & set(rugged) for axis in rugged]
        parts = [
            self._part([rugged[axis] for axis in part], np.concatenate([companions[axis] for axis in part]))
            for part in sorted(
                {tuple(sorted(own)) for own in linked if len(own) > 1 and not any(own < more for more in linked)}
            )
        ]
        unscanned = self._other_groups(rugged, companions)
        rugged |= {axis: self._first(axis, own) for axis, own in unscanned.items()}
        starts = np.concatenate(
            [np.empty((0, len(self.base))), *(self._together(rugged, companions | unscanned) or self.starts)]
        )
        return {"starts": starts, "rugged": list(rugged), "lines": self.lines, "doubts": self.doubts, "parts": parts}

    def _other_groups(self, rugged: dict[int, Scan], companions: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """The axes that `_axes` left out of an unknown that has proved rugged, each with its group's companions."""
        unknowns, found = self.objective.target.prior.unknowns.values(), dict[int, np.ndarray]()
        for unknown in unknowns:
            own = np.r_[unknown.axes]
            rest, known = np.setdiff1d(own, self._axes()), [axis for axis in own.tolist() if axis in rugged]
            if not (len(rest) and known):
                continue
            alike = [
                axis for u in unknowns if u.per == unknown.per and len(u.labels) == len(own) for axis in np.r_[u.axes]
            ]
            fellows, count = companions[known[0]], len(rugged[known[0]].z)
            runs = len(rest) * count * (len(fellows) + 1)
            if runs > min(affordable(self.objective.target, SCAN_SECONDS, 0, runs), self.runs_left // 2):
                self.doubts.append({"axes": rest.tolist(), "count": count})
            else:
                found |= {axis: fellows + (axis - known[0]) * np.isin(fellows, alike) for axis in rest.tolist()}
        return {axis: np.intersect1d(own, self.objective.signal) for axis, own in found.items()}

    def _together(self, rugged: dict[int, Scan], companions: dict[int, np.ndarray]) -> list[Floats]:
        """One start with the best of every scan, if several that do not act together have found better than the base.

        Taken one at a time, each would cost a survey. The next survey then climbs the lesser peaks.
        """
        z, taken = self.base.copy(), set[int]()
        count = 0
        for axis, found in rugged.items():
            own = [axis, *companions[axis].tolist()]
            if found.base_squares - found.squares.min() > 1 and taken.isdisjoint(own):
                z[own], taken, count = found.z[found.squares.argmin(), own], taken | set(own), count + 1
        before, after = self.objective.log_density(np.array([self.base, z])) if count > 2 else (0, 0)
        return [z[None]] if after > before + 1 else []

    def _part(self, scans: list[Scan], companions: np.ndarray) -> State:
        axes = [each.axis for each in scans]
        return {
            "axes": axes,
            "companions": np.setdiff1d(companions, axes),
            "places": [np.quantile(each.z[:, each.axis], np.linspace(0, 1, 257)) for each in scans],
            "num_cells": math.prod(each.num_cells for each in scans),
            "is_explained": any(each.is_explained for each in scans),
            "is_convincing": any(map(self._is_convincing, scans)),
        }

    def _axes(self) -> np.ndarray:
        """Single numbers first, and two of many groups. A field's terms are many, and each is smooth."""
        unknowns = sorted(self.objective.target.prior.unknowns.values(), key=lambda unknown: not unknown.is_number)
        axes = np.concatenate(
            [np.r_[u.axes][: _MANY_GROUPS if len(u.labels) <= _MANY_GROUPS else 2] for u in unknowns if u.spec]
            or [np.zeros(0, int)]
        )
        return np.sort(axes[np.isin(axes, self.objective.signal)][:MAX_AXES])

    def _projection(self, scanned: list[int], companions: np.ndarray, seconds: float) -> tuple[Projection, int]:
        """And how many points it can take."""
        objective, rest = self.objective, np.setdiff1d(self._axes(), [*scanned, *companions])
        additive = Additive(objective, self.base, rest) if len(rest) else None
        projection = Projection(
            objective, companions[: len(companions) * (len(companions) <= MAX_COMPANIONS)], additive
        )
        most = affordable(objective.target, seconds / projection.runs_each, 100, MAX_POINTS)
        return projection, min(most, self.runs_left // (2 * projection.runs_each))

    def _scan(self, base: Floats, axis: int, companions: np.ndarray, seconds: float) -> Scan:
        self.context.progress(f"Scanning {self.objective.target.prior.labels[axis]}", 0, None)
        projection, most = self._projection([axis], companions, PROBE_SECONDS if self.doubts else seconds)
        found = scan(projection, base, axis, most, self.rng)
        self.runs_left -= len(found.z) * projection.runs_each
        self._take_peaks(found, companions, is_first=base is self.base)
        return found

    def _first(self, axis: int, companions: np.ndarray) -> Scan:
        if (
            self.objective.target.likelihood.num_terms >= LARGE_DRAW
        ):  # Fitting at each point would take most of the time.
            plain = scan(Projection(self.objective, companions[:0]), self.base, axis, _FEW_POINTS, self.rng)
            if plain.is_explained and plain.is_sufficient:
                self._take_peaks(plain, companions[:0], is_first=True)
                return plain
        found = self._scan(self.base, axis, companions, SCAN_SECONDS)
        if not found.is_sufficient:
            self.doubts.append({"axes": [axis], "count": len(found.z)})
        return found

    def _further(self, first: Scan, companions: np.ndarray) -> Scan:
        """With other companions, such as widths, where the base shows nothing but noise. Gives the most rugged."""
        scans = [first]
        while len(scans) < 4 and self._rise(first.base_squares, scans[-1].squares.min()) < _CONVINCING:
            base = self.base.copy()
            base[companions] = self.rng.standard_normal(len(companions))
            scans.append(self._scan(base, first.axis, companions, FURTHER_SECONDS))
            if abs(scans[-1].squares.min() - first.squares.min()) < 0.5:
                break  # They enter linearly.
        return max(scans, key=lambda each: each.num_cells)

    def _is_convincing(self, found: Scan) -> bool:
        # A wave at the wrong period adds as much misfit as the right one removes.
        return (
            found.is_explained
            or float(self._rise(found.typical(found.raw_squares), found.base_squares)) > 2 * _CONVINCING
        )

    def _rise(self, squares: Floats | float, least: float) -> Floats:
        """Of the log likelihood. An unknown noise would shrink to suit, which makes it less."""
        count, gaps = self.objective.target.likelihood.num_readings, np.subtract(squares, min(least, 1e300))
        return count / 2 * np.log1p(gaps / max(least, 1e-300)) if self.objective.noise.size else gaps / 2

    def _take_peaks(self, found: Scan, companions: np.ndarray, is_first: bool) -> None:
        least, peaks = found.squares.min(), found.peaks()
        # A peak lies within half a stride of the nearest point.
        closest = np.maximum(np.sqrt(found.squares - min(least, 1e300)) - _REACH * found.strides, 0)
        is_notable = self._rise(least + closest**2, least) < NEGLIGIBLE_DENSITY
        peaks = peaks[is_notable[peaks]] if found.num_cells > RUGGED else peaks[:3]
        # Low peaks are wider than the scan's cells, so a sweep serves for them. High ones must each be climbed.
        is_sharp = self._rise(least + (found.strides[peaks].max(initial=0) / 2) ** 2, least) > _SHARP
        if is_sharp and len(peaks) > MAX_SHARP_PEAKS:
            self.doubts.append({"axes": [found.axis], "count": len(found.z)})
        peaks = peaks[: MAX_SHARP_PEAKS if is_sharp else MAX_PEAKS]
        # Two roots that lie close together show as one peak, and a climb from each side finds both.
        sides = [-1, 1] if is_sharp and found.num_cells > RUGGED and len(peaks) <= MAX_PEAKS else []
        self.starts += [found.z[np.clip(peaks + side, 0, len(found.z) - 1)] for side in (0, *sides)]
        if found.num_cells > 2 * RUGGED:
            self.starts.append(redrawn(self.objective, found.z[peaks[:3]].repeat(2, 0), companions, self.rng))
        if is_first and is_notable[peaks].sum() > 1:
            masses = found.masses * np.exp(-self._rise(found.squares, least))
            near = np.clip(peaks[:4, None] + np.arange(-2, 3), 0, len(masses) - 1)
            has_floor = len(peaks) > 3 and np.delete(masses, near.ravel()).sum() > _FLOOR_SHARE * masses.sum()
            line = {"axis": found.axis, "z": found.z[np.convolve(is_notable, np.ones(3), "same") > 0]}
            flags = {"has_floor": bool(has_floor), "has_many": len(peaks) > FEW_PEAKS, "is_sharp": bool(is_sharp)}
            self.lines.append(line | flags | {"companions": companions})

    def scan_jointly(self, parts: list[State], num_hits: int) -> State:
        """Random points, as dense along each axis as its own scan, for a peak that lies on none of the lines.

        A convincing fit that `num_hits` independent searches reached needs none, as they would have met a rival.
        """
        for part in parts:
            if num_hits > (RARE if part["is_explained"] else AGREED if part["is_convincing"] else np.inf):
                continue
            projection, most = self._projection(part["axes"], part["companions"], JOINT_SECONDS)
            if (needed := _DRAWS_PER_CELL * part["num_cells"]) > most and not part["is_explained"]:
                self.doubts.append({"axes": part["axes"], "count": most})
            z = np.tile(self.base, (max(int(min(needed, most if needed < 4 * most else most / 10)), 1), 1))
            for axis, places in zip(part["axes"], part["places"], strict=True):
                z[:, axis] = np.interp(self.rng.random(len(z)), np.linspace(0, 1, len(places)), places)
            self.context.progress("Scanning", 0, None)
            found, self.runs_left = projection(z), self.runs_left - len(z) * projection.runs_each
            self.starts.append(found.z[np.argsort(found.squares, kind="stable")[: MAX_PEAKS // 4]])
        return {"starts": np.concatenate([np.empty((0, len(self.base))), *self.starts]), "doubts": self.doubts}


def redrawn(objective: Objective, z: Floats, axes: np.ndarray, rng: Generator, count: int = 8) -> Floats:
    """Each point with the best of `count` draws of some axes from the prior. With no axes there are none."""
    if not len(axes) or not len(z):
        return z[:0]
    tried = z[:, None].repeat(count, 1)
    tried[..., axes] = rng.standard_normal((len(z), count, len(axes)))
    heights = objective.log_density(tried.reshape(-1, z.shape[1])).reshape(len(z), count)
    return tried[np.arange(len(z)), heights.argmax(1)]
