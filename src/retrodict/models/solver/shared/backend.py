"""What each numerical method offers to fits and predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from retrodict.inference.model import Scope
from retrodict.language.arrays import Array
from retrodict.language.tree import is_call, walk
from retrodict.models.solver.shared.batch import SolveBatch, StateQuery
from retrodict.models.solver.shared.form import Form

MAX_REFINEMENT = 512


class Backend(ABC):
    """A method made ready for one scope. Doubling `refinement`, which starts at 1, divides its error by about four."""

    traceable = False
    """Whether `solve` takes a batch of JAX arrays."""
    floor = 0.1
    """Below this share of its size, a state's error is no longer held in proportion to it."""
    extrapolated = False
    """Whether to cancel the leading error by Richardson extrapolation, from half the refinement."""
    meshed = False
    """Whether the error comes from a mesh, so that finer costs much more and coarser is still a fair guess."""

    def __init__(self, form: Form, scope: Scope, typical: SolveBatch) -> None:
        """`typical` lies at the middle of the prior, and serves for estimates."""
        self.form, self.typical = form, typical
        specs = [node for observation in scope.likelihood.observations for node in observation.spec.nodes]
        logs = [node for node in walk(*specs) if is_call(node, "log", "log2", "log10")]
        self.in_logs = bool(form.uses(*logs))

    @abstractmethod
    def solve(self, batch: SolveBatch, queries: Sequence[StateQuery], refinement: float) -> tuple[list[Array], Array]:
        """Each query, (lane, point), NaN for a failed lane; and the lanes that were given up, not found impossible."""

    @abstractmethod
    def seconds(self, refinement: float) -> float:
        """A guess at the time that one lane of many takes, from `costs`."""

    def can_refine_to(self, refinement: float) -> bool:
        return refinement <= MAX_REFINEMENT

    def batch_size(self, refinement: float) -> int:
        return 1

    def describe(self, refinement: float) -> dict[str, Array]:
        """The settings, for the summary."""
        return {}
