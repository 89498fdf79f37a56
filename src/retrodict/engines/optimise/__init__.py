"""The peaks of a posterior, found from many starts without gradients."""

from retrodict.engines.optimise.search import find_modes
from retrodict.engines.optimise.separation import modes_finding
from retrodict.engines.optimise.summit import best_fit, peak
from retrodict.numerics.modes import Mode

__all__ = ["Mode", "best_fit", "find_modes", "modes_finding", "peak"]
