"""The precision matrices of the output weights, one for each draw, wherever they are kept."""

from typing import Protocol, Self

from retrodict.language.arrays import Floats
from retrodict.models.equations.pinn.design import Design


class Factor(Protocol):
    """Their Cholesky factors. A matrix that has none gives NaN and spoils no other."""

    @property
    def log_determinant(self) -> Floats: ...

    def solve(self, vectors: Floats) -> Floats:
        """One vector for each matrix, or any number for a batch of one."""

    def colour(self, normals: Floats) -> Floats:
        """Turn standard normals into draws whose precision is the matrix."""


class Curvature(Protocol):
    def repeated(self, count: int) -> Self:
        """A copy that holds each matrix `count` times."""

    def add_points(self, design: Design, slopes: Floats) -> None:
        """Add J'J, where J is the slope in the weights of residuals with these slopes in the design's values."""

    def add_bands(self, bands: Floats) -> None: ...

    def factor(self) -> Factor: ...
