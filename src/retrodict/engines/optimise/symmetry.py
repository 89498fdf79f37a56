"""Label switching and sign flips: changes of the unknowns that leave the likelihood as it is."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrodict.errors import Finding, listing
from retrodict.language.arrays import Floats
from retrodict.numerics.modes import Mode
from retrodict.numerics.rows import in_batches
from retrodict.priors.prior import Prior

MAX_ORDER = 50_000  # Of a group. Eight peaks have 40,320 labellings.
_MAX_AXES, _MAX_EXHAUSTIVE = 48, 6  # The axes that are tried; and up to so many, every way of pairing them is.
_TOKEN = re.compile(r"\d+|[A-Z]?[a-z]{2,}|[^\W\d_]")


@dataclass(frozen=True)
class Symmetry:
    """A signed permutation: axis i takes what axis `order[i]` had, times `signs[i]`."""

    order: tuple[int, ...]
    signs: tuple[int, ...]

    @classmethod
    def of(cls, size: int, swaps: Sequence[tuple[int, int]] = (), flips: Sequence[int] = ()) -> "Symmetry":
        partners = dict(swaps) | {second: first for first, second in swaps}
        return cls(tuple(partners.get(i, i) for i in range(size)), tuple(-1 if i in flips else 1 for i in range(size)))

    def apply(self, z: Floats) -> Floats:
        """On `z`, where it always preserves the standard normal prior."""
        return z[..., self.order] * np.array(self.signs)

    def in_values(self, prior: Prior, z: Floats) -> Floats:
        """On the values, for (draw, axis). The result is not finite where it leaves a prior's range."""
        return prior.to_z(prior.from_table(self.apply(prior.as_table(prior.values(z)))))

    def describe(self, labels: Sequence[str]) -> str:
        moved = [(labels[i], labels[j]) for i, j in enumerate(self.order) if i < j or self.order[j] != i]
        flipped = [label for label, sign in zip(labels, self.signs, strict=True) if sign < 0]
        parts = [f"swapping {listing(f'{a} with {b}' for a, b in moved)}"] * bool(moved)
        return " and ".join(parts + [f"reflecting {listing(flipped)}"] * bool(flipped))


def candidates(prior: Prior, any_priors: bool = False) -> list[Symmetry]:
    """The likeliest first. Unless `any_priors`, only unknowns with equal priors are swapped."""
    size, labels = prior.dimension, prior.labels
    quantiles = prior.as_table(prior.values(np.outer([-1.3, 0, 0.4, 1.3], np.ones(size)))).T
    axes = [i for u in prior.unknowns.values() if u.spec and not u.needs for i in np.r_[u.axes].tolist()][:_MAX_AXES]
    classes = defaultdict[bytes, list[int]](list)
    for axis in axes:
        classes[quantiles[axis].tobytes()].append(axis)
    pairings = [*_by_name({labels[axis]: axis for axis in axes}), *_by_position(list(classes.values()))]
    pairings += _every_pairing(axes) if len(axes) <= _MAX_EXHAUSTIVE else [[p] for p in itertools.combinations(axes, 2)]
    found = [
        Symmetry.of(size, pairs)
        for pairs in pairings
        if pairs and (any_priors or all((quantiles[i] == quantiles[j]).all() for i, j in pairs))
    ]
    even = [i for i in axes if np.isclose(quantiles[i, 0] + quantiles[i, 3], 2 * quantiles[i, 1], 1e-9, 0)]
    flips = [*itertools.combinations(even, 1), *itertools.combinations(even[:12], 2), even]
    return list(dict.fromkeys(found + [Symmetry.of(size, flips=each) for each in flips if each]))


def _by_name(axes: dict[str, int]) -> Iterator[list[tuple[int, int]]]:
    """All the pairs whose names differ by the same two tokens, as c1 and c2 do with A1 and A2."""
    stems = defaultdict[tuple[str, str], dict[str, int]](dict)
    for label, axis in axes.items():
        for start, end in {*(token.span() for token in _TOKEN.finditer(label)), (len(label) - 1, len(label))}:
            stems[label[:start], label[end:]][label[start:end]] = axis
    pairs = defaultdict[tuple[str, str], list[tuple[int, int]]](list)
    for _, members in sorted(stems.items()):
        for first, second in itertools.combinations(sorted(members), 2):
            pairs[first, second].append((members[first], members[second]))
    yield from (each for each in pairs.values() if len({*itertools.chain(*each)}) == 2 * len(each) > 2)


def _by_position(classes: Sequence[Sequence[int]]) -> Iterator[list[tuple[int, int]]]:
    """The same two places in each of the equally long lists of unknowns that share a prior."""
    for count in sorted({len(each) for each in classes}):
        for first, second in itertools.combinations(range(count), 2):
            yield [(each[first], each[second]) for each in classes if len(each) == count]


def _every_pairing(axes: Sequence[int]) -> list[list[tuple[int, int]]]:
    if len(axes) < 2:
        return [[]]
    first, *rest = axes
    joined = [[(first, b), *more] for b in rest for more in _every_pairing([a for a in rest if a != b])]
    return sorted(_every_pairing(rest) + joined, key=len)


@dataclass(frozen=True, eq=False)
class Group:
    """Every product of some symmetries, the identity first."""

    generators: Sequence[Symmetry]
    orders: np.ndarray
    signs: np.ndarray

    @classmethod
    def of(cls, size: int, symmetries: Sequence[Symmetry] = ()) -> "Group":
        """Those that the others already give, or that would make it too large, are left out."""
        generators, elements = list[Symmetry](), np.arange(1, size + 1)[None]
        for symmetry in symmetries:
            if not (elements == symmetry.apply(elements[0])).all(1).any():
                larger = _closure(elements, [*generators, symmetry])
                generators, elements = ([*generators, symmetry], larger) if len(larger) else (generators, elements)
        return cls(generators, np.abs(elements) - 1, np.sign(elements))

    def __len__(self) -> int:
        return len(self.orders)

    def apply(self, z: Floats, elements: np.ndarray | int) -> Floats:
        """One element for all the rows, or one for each."""
        orders = np.broadcast_to(self.orders[elements], z.shape)
        return np.take_along_axis(z, orders, -1) * self.signs[elements]

    def image(self, mode: Mode, element: int) -> Mode:
        return replace(mode, z=self.apply(mode.z, element), root=self.apply(mode.root.T, element).T)

    def nearest(self, z: Floats, reference: Floats) -> np.ndarray:
        """For each row, the element that takes it closest to the reference."""
        images = np.empty(self.orders.shape)
        np.put_along_axis(images, self.orders, reference * self.signs, 1)
        return (
            in_batches(lambda some: (some @ images.T).argmax(1), max(2**20 // len(self), 1), z)
            if len(z)
            else np.zeros(0, int)
        )

    def folded(self, z: Floats, reference: Floats) -> Floats:
        return self.apply(z, self.nearest(z, reference))

    def scattered(self, z: Floats, rng: Generator) -> Floats:
        """Draws shared evenly among the mirror images."""
        return self.apply(z, rng.permutation(max(len(z), len(self)))[: len(z)] % len(self)) if len(self) > 1 else z

    def findings(self, prior: Prior) -> list[Finding]:
        if len(self) == 1:
            return []
        changes = [symmetry.describe(prior.labels) for symmetry in self.generators]
        first, labels = self.generators[0], prior.labels
        axis = next(i for i, j in enumerate(first.order) if i != j or first.signs[i] < 0)
        middle = prior.as_table(prior.values(np.zeros((1, prior.dimension))))[0, axis]
        bound = labels[first.order[axis]] if first.order[axis] != axis else f"{middle + 0.0:g}"
        message = (
            f"The fit is the same after {', or '.join(changes[:3])}{', and so on' * (len(changes) > 3)}. So each mode "
            f"has {len(self):,} mirror images of equal weight, itself included, which the draws share. To report one, "
            f'fix the labelling with `require`, as in "{labels[axis]} < {bound}".'
        )
        return [Finding("symmetry", message)]


def _closure(elements: np.ndarray, generators: Sequence[Symmetry]) -> np.ndarray:
    """Elements are the signed numbers of the axes, from one. It is empty if there are too many."""
    known, newest = {row.tobytes(): row for row in elements}, elements
    while len(newest):
        products = {row.tobytes(): row for each in generators for row in each.apply(newest)}
        fresh = {key: row for key, row in products.items() if key not in known}
        known, newest = known | fresh, np.array(list(fresh.values()))
        if len(known) > MAX_ORDER:
            return elements[:0]
    return np.array(list(known.values()))
