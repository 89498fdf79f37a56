"""Triangular transport map between one part of a posterior and standard coordinates. It can follow a bend or funnel."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.numerics.linalg import inverse, widest_first

NUM_LEADING = 8
"""Only so many axes bend and stretch those after them."""
BEND_REACH, STRETCH_REACH = 8.0, 4.0
"""In sds. Further out, a fitted bend or stretch says nothing and is held constant."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TransportMap:
    """With u = (z - centre) @ whiten, the standard coordinates are (u @ shear - terms(u) @ bend) / exp(u @ stretch).

    Each depends on earlier axes of u alone, so the map is easily undone (Marzouk et al. 2016).
    """

    centre: Floats
    whiten: Floats
    shear: Floats | None = None
    bend: Floats | None = None
    stretch: Floats | None = None

    def to_standard(self, z: Floats) -> tuple[Floats, Floats]:
        """The standard coordinates of `z`, and the log determinant of the map to them."""
        v = u = _times(z - self.centre, self.whiten)
        log_volume = np.full(len(z), np.linalg.slogdet(self.whiten)[1])
        if self.shear is not None and self.bend is not None:
            v = _times(u, self.shear) - _times(_terms(u), self.bend)
            log_volume += np.log(np.diagonal(self.shear)).sum()
        if self.stretch is not None:
            log_scales = _times(_reach(u), self.stretch)
            v, log_volume = v * np.exp(-log_scales), log_volume - log_scales.sum(1)
        return v, log_volume

    def from_standard(self, v: Floats) -> Floats:
        """The inverse of `to_standard`."""
        u, leading = v, _num_leading(v.shape[1])
        if self.shear is not None and self.bend is not None:
            unshear = inverse(self.shear)
            for size in [leading + 1] * leading + [v.shape[1]]:  # Each pass makes one more axis exact.
                scales = 1 if self.stretch is None else np.exp(_times(_reach(u), self.stretch[:, :size]))
                u = _times(v[:, :size] * scales + _times(_terms(u), self.bend[:, :size]), unshear[:size, :size])
        return self.centre + u @ inverse(self.whiten)

    def influence(self) -> Floats:
        """(axis,): how strongly each bends or stretches the others."""
        total = np.zeros(len(self.centre))
        if self.bend is not None:
            for axes in _factors(len(total)):
                np.add.at(total, axes, (self.bend[1:] ** 2).sum(1))
        if self.stretch is not None:
            total[: len(self.stretch)] += (self.stretch**2).sum(1)
        return total


def _times(rows: Floats, matrix: Floats) -> Floats:
    """The product, stored column by column: with so few columns, later steps are several times faster."""
    return (matrix.T @ rows.T).T


def _num_leading(size: int) -> int:
    return min(size - 1, NUM_LEADING)


@cache
def _factors(size: int) -> tuple[np.ndarray, ...]:
    """The later and the earlier axis in each of `_terms` after the first."""
    return tuple(np.concatenate([[0, 0], axes]) for axes in np.tril_indices(_num_leading(size)))


def _reach(u: Floats) -> Floats:
    return np.clip(u[:, : _num_leading(u.shape[1])], -STRETCH_REACH, STRETCH_REACH)


def _terms(u: Floats) -> Floats:
    """(draw, term): one, the first axis to the fourth and the third, and the leading axes multiplied in pairs."""
    leading = np.clip(u[:, : _num_leading(u.shape[1])].T, -BEND_REACH, BEND_REACH)
    terms = np.empty((1 + len(_factors(u.shape[1])[0]), len(u)))
    for axis, row in enumerate(leading):
        start = 3 + axis * (axis + 1) // 2
        np.multiply(row, leading[: axis + 1], out=terms[start : start + axis + 1])
    terms[0], terms[1], terms[2] = 1, terms[3] ** 2, terms[3] * leading[0]
    return terms.T


def draws_needed(size: int) -> int:
    """The effective draws from which a component in so many dimensions is well fitted."""
    return 40 + 8 * size + 2 * len(_factors(size)[0]) + size**2 // 2


def fit_map(z: Floats, weights: Floats, before: TransportMap, first: int | None = None) -> TransportMap:
    """Fit weighted draws, with only as much bend and stretch as they give evidence of. The weights sum to one.

    `first` is an axis that the others may be a function of, even if it is not the widest.
    """
    count, size = 1 / (weights**2).sum(), z.shape[1]
    centre = weights @ z
    root = _root(z - centre, weights, count, before.whiten)
    orders = [widest_first(root)]
    if first is not None and first != orders[0][0]:
        orders.append(np.array([first, *orders[0][orders[0] != first]]))
    if size > NUM_LEADING + 1:
        orders.append(_necks_first(z - centre, weights, root))
    maps = [_fit_in_order(z, centre, weights, root, order) for order in orders]
    return maps[0] if len(maps) == 1 else max(maps, key=lambda each: weights @ each.to_standard(z)[1])


def _root(offsets: Floats, weights: Floats, count: float, whiten: Floats) -> Floats:
    """R with RᵀR the covariance, drawn towards the earlier one as far as the difference may be chance."""
    u, size = offsets @ whiten, offsets.shape[1]
    values, vectors = np.linalg.eigh(u.T * weights @ u)
    logs = np.log(np.maximum(values, 1e-12 * max(values[-1], 1e-6)))
    shrinkage = max(1 - size * (size + 1) / count / max(logs @ logs, 1e-12), 0.0)
    return (vectors * np.exp(shrinkage * logs / 2)).T @ inverse(whiten)


def _necks_first(offsets: Floats, weights: Floats, root: Floats) -> np.ndarray:
    """First the axes along which all the others widen, such as a noise level or the spread of groups."""
    squares = ((offsets @ inverse(root)) ** 2).sum(1)
    widening = (weights * (squares - weights @ squares)) @ offsets / np.linalg.norm(root, axis=0)
    return np.argsort(-np.abs(widening), kind="stable")


def _fit_in_order(z: Floats, centre: Floats, weights: Floats, root: Floats, order: np.ndarray) -> TransportMap:
    count, whiten = 1 / (weights**2).sum(), np.empty_like(root)
    whiten[order] = inverse(np.linalg.qr(root[:, order]).R)
    u = _times(z - centre, whiten)
    if z.shape[1] == 1:
        return TransportMap(centre=centre, whiten=whiten)
    shear, bend, v = _fit_bend(u, weights, count)
    stretch, spread = _fit_stretch(_reach(u), v, weights, count)
    if stretch is not None:
        shear = (np.eye(len(order)) if shear is None else shear) / spread
        bend = (np.zeros((1 + len(_factors(len(order))[0]), len(order))) if bend is None else bend) / spread
    return TransportMap(centre=centre, whiten=whiten, shear=shear, bend=bend, stretch=stretch)


def _fit_bend(u: Floats, weights: Floats, count: float) -> tuple[Floats | None, Floats | None, Floats]:
    """Regress each axis on those before it and their products, all from one Cholesky factor."""
    size, terms = u.shape[1], _terms(u)
    design = np.concatenate([u, terms], axis=1)
    order = np.argsort(np.concatenate([np.arange(size), [-1], _factors(size)[0] + 0.5]), kind="stable")
    gram = (design.T * weights @ design)[np.ix_(order, order)]
    position = np.argsort(order)
    factor = np.linalg.cholesky(gram + 1e-11 * np.diag(np.diagonal(gram) + 1))
    solution = inverse(factor).T[np.ix_(position, position[:size])]
    used = position[:size]
    gain = count * np.log(np.diagonal(gram)[used] * np.diagonal(solution) ** 2)
    bent = (gain > 2.5 * used + 6) & (count > 3 * used + 10)
    if not bent.any():
        return None, None, u
    # A fit leaves less scatter in its own draws than in new ones.
    solution *= np.sqrt(np.maximum(count - used, 1) / (count + used))
    solution = np.where(bent, solution, np.eye(*solution.shape))
    return np.triu(solution[:size]), -solution[size:], design @ solution


def _fit_stretch(leading: Floats, v: Floats, weights: Floats, count: float) -> tuple[Floats | None, Floats]:
    """Let the log sd of each axis be linear in those before it. Also gives the factor that then restores its sd."""
    squares, before = v**2 * weights[:, None], np.triu(np.ones((leading.shape[1], v.shape[1]), bool), 1)
    mean, total = (weights @ leading)[:, None], squares.sum(0) + 1e-300
    tilts = before * (leading.T @ squares / total - mean) * (count / 3) ** 0.5
    # Tilts too slight to show one by one count when those of a whole row agree.
    chosen = before & ((np.abs(tilts) > 3) | (np.abs(tilts.sum(1)) > 4 * before.sum(1) ** 0.5)[:, None])
    stretch, scaled = np.zeros(before.shape), squares
    if not chosen.any():
        return None, np.ones(v.shape[1])
    for _ in range(4):
        stretch = np.clip(stretch + chosen * 0.4 * (leading.T @ scaled / (scaled.sum(0) + 1e-300) - mean), -1.5, 1.5)
        scaled = squares * np.exp(-2 * leading @ stretch)
    return stretch, np.sqrt((scaled.sum(0) + 1e-300) / total)
