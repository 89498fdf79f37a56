"""Stationary covariances, by their spectral densities, and what a finite sum of sines leaves out of them."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace, special


@dataclass(frozen=True)
class SquaredExponential:
    """exp(-d²/(2 length²)). Its spectrum falls so fast that one `margin` and `cutoff` meet every tolerance."""

    dimension: int

    def margin(self, tolerance: float) -> float:
        """In lengths: how far the sines must reach beyond the box, for their zero ends not to show."""
        return 2.3

    def cutoff(self, tolerance: float) -> float:
        """In inverse lengths: the frequency above which that share of the variance lies, at most."""
        return 5.0

    def root_density(self, squares: Floats, length: Array, xp: Namespace) -> Array:
        """At unit variance and these squared frequencies."""
        return (2 * np.pi * length**2) ** (self.dimension / 4) * xp.exp(-squares * length**2 / 4)

    def log_slope(self, squares: Floats, length: Floats) -> Floats:
        """Of `root_density`, in the length."""
        return self.dimension / (2 * length) - squares * length / 2


@dataclass(frozen=True)
class Matern:
    """In the distance sqrt(2 nu) d / length (Rasmussen and Williams 2006, section 4.2)."""

    dimension: int
    nu: float

    def margin(self, tolerance: float) -> float:
        r = np.linspace(0.01, 60, 6000)
        log_correlation = self.nu * np.log(r / 2) + np.log(2 * special(np).kv(self.nu, r)) - math.lgamma(self.nu)
        return float(r[np.argmax(log_correlation < np.log(tolerance))] / np.sqrt(2 * self.nu) / 2)

    def cutoff(self, tolerance: float) -> float:
        return float(np.sqrt(2 * self.nu * (1 / special(np).betaincinv(self.nu, self.dimension / 2, tolerance) - 1)))

    def root_density(self, squares: Floats, length: Array, xp: Namespace) -> Array:
        power, scale = self.nu + self.dimension / 2, length**2 / (2 * self.nu)
        constant = math.exp((math.lgamma(power) - math.lgamma(self.nu)) / 2)
        return constant * (4 * np.pi * scale) ** (self.dimension / 4) * (1 + squares * scale) ** (-power / 2)

    def log_slope(self, squares: Floats, length: Floats) -> Floats:
        power = self.nu + self.dimension / 2
        return (power / (1 + squares * length**2 / (2 * self.nu)) - self.nu) / length


Spectrum: TypeAlias = SquaredExponential | Matern
