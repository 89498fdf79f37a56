"""The peaks of a posterior, found from many starts without gradients."""

from retrodict.engines.modes.laplace import Mode
from retrodict.engines.modes.search import find_modes
from retrodict.engines.modes.separation import modes_finding
from retrodict.engines.modes.summit import peak

__all__ = ["Mode", "find_modes", "modes_finding", "peak"]
