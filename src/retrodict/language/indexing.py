"""Arrays of unknowns. An array is a declared function of its indices, so that bare `a` means any element of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Namespace
from retrodict.language.functions import WHOLE_TOLERANCE
from retrodict.language.printer import show
from retrodict.language.program import Program, refuse_text
from retrodict.language.tree import Node, applications, names_in, symbols_in

Shape: TypeAlias = tuple[int, ...]
_INDEX = "index:"  # No name of a user's has a colon in it.


def index_names(shape: Shape) -> tuple[str, ...]:
    return tuple(f"{_INDEX}{'x'.join(map(str, shape))}:{axis}" for axis in range(len(shape)))


def index_columns(shape: Shape) -> dict[str, np.ndarray]:
    """A row for each element, the last index running fastest."""
    return dict(zip(index_names(shape), np.indices(shape, float).reshape(len(shape), math.prod(shape)), strict=True))


def element_labels(name: str, shape: Shape) -> list[str]:
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


def shape_of(root: Node) -> Shape:
    """That of the arrays which a resolved tree uses whole."""
    sizes = sorted({name.split(":")[1] for name in names_in(root) if name.startswith(_INDEX)})
    if len(sizes) > 1:
        raise ProblemError(f"{show(root)} mixes arrays of the shapes {' and '.join(sizes)}. Give each its indices.")
    return tuple(map(int, sizes[0].split("x"))) if sizes else ()


def flat_index(shape: Shape, indices: Sequence[Array], xp: Namespace = np) -> Array:
    """As a float, and NaN for NaN. Beyond an end it is that end: `check_indices` allows that on a domain's edge."""
    flat: Array = 0.0
    for size, index in zip(shape, indices, strict=True):
        flat = flat * size + xp.clip(xp.floor(index + 0.5), 0, size - 1)
    return flat


def element(flat: Array, shape: Shape, indices: Sequence[Array], xp: Namespace) -> Array:
    """From an array (..., element), at indices that broadcast to (..., point)."""
    place = xp.atleast_1d(flat_index(shape, indices, xp))
    safe = xp.where(xp.isnan(place), 0, place).astype(int)
    if safe.ndim == 1:
        return xp.where(xp.isnan(place), np.nan, flat[..., safe])
    ndim = max(flat.ndim, safe.ndim)
    flat, safe = (x.reshape((1,) * (ndim - x.ndim) + x.shape) for x in (flat, safe))
    return xp.where(xp.isnan(place), np.nan, xp.take_along_axis(flat, safe, axis=-1))


def check_indices(
    roots: Sequence[Node],
    shapes: Mapping[str, Shape],
    columns: Mapping[str, np.ndarray],
    locate: Callable[[int], str] = lambda index: "",
) -> None:
    """Refuse an index that the columns alone put out of range. `locate` says in words where a row is."""
    for use in applications(roots, shapes) if shapes else ():
        for node, size in zip(use.args, shapes[use.name], strict=True):
            if not symbols_in(node) <= set(columns):
                continue
            with np.errstate(all="ignore"):
                refuse_text([node], found := Program([node])(columns))
                index = np.ravel(found[0])
                is_broken = np.abs(index - np.round(index)) > WHOLE_TOLERANCE
            if (faulty := is_broken | (index < -0.5) | (index > size - 0.5)).any():
                row = int(faulty.argmax())
                remedy = "Round it with floor(...)." if is_broken[row] else "Correct it, or enlarge the shape."
                raise ProblemError(
                    f"In {show(use)} an index is {index[row]:.8g}{locate(row) if symbols_in(node) else ''}, but it "
                    f"must be a whole number from 0 to {size - 1}. {remedy}"
                )


def just_inside(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """Coordinates, with those on a domain's edge moved a little way in."""
    margin = 1e-7 * (high - low)
    return np.where((x > low - margin) & (x < high + margin), np.clip(x, low + margin, high - margin), x)
