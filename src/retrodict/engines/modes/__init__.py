"""The peaks of a posterior, found from many starts without gradients."""

from retrodict.engines.modes.laplace import Mode
from retrodict.engines.modes.search import find_modes
from retrodict.engines.modes.separation import modes_finding
from retrodict.engines.modes.summit import best_fit, peak

__all__ = ["Mode", "best_fit", "find_modes", "modes_finding", "peak"]
