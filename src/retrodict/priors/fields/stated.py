"""A field as written: `field(x, y, mean=0, sd=1, length=0.2, smoothness=1.5, range=[0, 1], terms=1000)`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError, listing
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.resolver import Resolver
from retrodict.language.tree import ZERO, Call, Node, Number, is_call
from retrodict.priors.distributions.spec import bind_arguments
from retrodict.priors.fields.basis import MAX_TERMS, FieldBasis
from retrodict.problem.dataset import Dataset

MAX_COORDINATES = 4
_LEAST_SMOOTHNESS, _MOST_SMOOTHNESS = 0.5, 20
_LENGTH_QUANTILES = [0.002, 0.998]  # Of its prior, between which a field is accurate. Wider needs more terms.


@dataclass(frozen=True)
class StatedField:
    coordinates: tuple[str, ...]
    nodes: list[Node]
    """The mean, sd and length, which may use unknowns."""
    smoothness: float | None
    ranges: list[tuple[float, float]]
    least_terms: int

    @classmethod
    def read(cls, written: Call, coordinates: tuple[str, ...], resolver: Resolver) -> "StatedField":
        num_plain = len(written.args) - len(written.keywords)
        if not 0 < num_plain == len(coordinates) <= MAX_COORDINATES:
            raise ProblemError(
                f"Write a field as field(x, mean=0, sd=1, length=0.25), with 1 to {MAX_COORDINATES} coordinates first."
            )
        options = dict(zip(written.keywords, written.args[num_plain:], strict=True))
        ranges = _ranges(options["range"], resolver) if "range" in options else []
        args = tuple(ZERO if is_call(arg, "ranges") else arg for arg in written.args[num_plain:])
        given = bind_arguments(
            Call("field", args, written.keywords), ("sd", "length"), ("mean", "smoothness", "range", "terms"), resolver
        )
        smoothness = _number(given, "smoothness", _LEAST_SMOOTHNESS, _MOST_SMOOTHNESS)
        nodes = [given.get("mean", ZERO), given["sd"], given["length"]]
        return cls(coordinates, nodes, smoothness, ranges, int(_number(given, "terms", 1, MAX_TERMS) or 0))

    def basis(
        self, lengths: Floats, datasets: Sequence[Dataset], domain: Mapping[str, tuple[float, float]]
    ) -> FieldBasis:
        """`lengths` are draws from the prior. The ranges are for every coordinate, or for those outside the domain."""
        ranged = [name for name in self.coordinates if name not in domain or len(self.ranges) == len(self.coordinates)]
        if self.ranges and len(self.ranges) != len(ranged):
            raise ProblemError(f"range needs one [low, high] for each of {listing(ranged or self.coordinates)}.")
        known = {**domain, **dict(zip(ranged, self.ranges, strict=False))}
        box = [known.get(name) or _extent(datasets, name) for name in self.coordinates]
        shortest, longest = np.quantile(lengths, _LENGTH_QUANTILES).tolist()
        return FieldBasis(box, shortest, longest, self.smoothness, self.least_terms)


def _number(given: Mapping[str, Node], key: str, least: float, most: float) -> float | None:
    if (node := given.get(key)) is None:
        return None
    if not (isinstance(node, Number) and least <= node.value <= most):
        raise ProblemError(f"A field's {key} must be a number or a constant, from {least:,} to {most:,}.")
    return node.value


def _ranges(written: Node, resolver: Resolver) -> list[tuple[float, float]]:
    ends = [end.value if isinstance(end, Number) else np.nan for end in map(resolver.resolve, written.children)]
    pairs = list(zip(ends[::2], ends[1::2], strict=True))
    if not all(-np.inf < low < high < np.inf for low, high in pairs):
        raise ProblemError("Write a field's range as range=[low, high], in numbers, the lower first.")
    return pairs


def _extent(datasets: Sequence[Dataset], name: str) -> tuple[float, float]:
    seen = np.concatenate([dataset.columns[name] for dataset in datasets if name in dataset.columns] or [np.zeros(0)])
    if is_text(seen) or np.isnan(seen).all():
        raise ProblemError(
            f"The field's coordinate {name!r} is in neither the domain nor the data. Use one that is, or say what "
            "values it takes, as in range=[0, 1]."
        )
    return float(np.nanmin(seen)), float(np.nanmax(seen))
