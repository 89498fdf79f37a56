"""What each numerical method offers to fits and predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retrodict.compiled.kernel import Threads
from retrodict.inference.model import Scope
from retrodict.language.arrays import Array, Floats
from retrodict.language.tree import Apply, is_call, walk
from retrodict.likelihood.signature import Probe
from retrodict.models.solver.shared.batch import SolveBatch
from retrodict.models.solver.shared.form import Form
from retrodict.numerics.rows import Columns, size_of
from retrodict.priors.prior import Values

MAX_REFINEMENT = 512
_NUM_TYPICAL = 16  # Experiments from which estimates are made.


@dataclass(frozen=True, eq=False)
class Request:
    """The points at which a solver is asked for states. Each row of `columns` is an experiment, and needs a solve."""

    scope: Scope
    columns: Columns
    num_solves: int
    uses: Sequence[Apply]
    """The states and derivatives, each once."""
    points: Floats
    """(point, coordinate)."""
    use_at: np.ndarray
    solve_at: np.ndarray
    """For each point."""
    probes: Sequence[tuple[slice, Probe]] = ()
    """Those that the points come from, if any, and where each one's lie."""

    @cached_property
    def timed(self) -> list[tuple[slice, Probe]]:
        return [(span, probe) for span, probe in self.probes if probe.timing]

    @cached_property
    def rows(self) -> np.ndarray:
        """The row of the user's table that each point comes from, or 0."""
        rows = np.zeros(len(self.points), int)
        for span, probe in self.probes:
            rows[span] = 0 if probe.rows is None else probe.rows
        return rows

    def may_be_early(self, use: Apply) -> bool:
        """Whether a delay may take it before the start."""
        return any(probe.output == use.name for _, probe in self.timed)

    def batch(self, values: Values) -> SolveBatch:
        """Each draw in each experiment."""
        draws, solves = np.divmod(np.arange(size_of(values) * self.num_solves), self.num_solves)
        return SolveBatch(self.scope.prior, values, self.columns, draws, solves)

    @cached_property
    def middle(self) -> Values:
        """One draw, at the start or the middle of the prior."""
        return self.scope.prior.values(self.scope.prior.start()[None])

    @cached_property
    def typical(self) -> SolveBatch:
        return self.batch(self.middle).select(np.unique(np.linspace(0, self.num_solves - 1, _NUM_TYPICAL).astype(int)))


class Backend(ABC):
    """A method made ready for one request. Doubling `refinement`, which starts at 1, divides its error by 2^`order`."""

    order = 2
    has_derivatives = False
    """Whether draws that are `tied` differ smoothly."""
    why_no_gradient: str | None = None
    """A clause, if separate solves do not differ smoothly either."""
    carries_fronts = False
    """Whether steps or corners travel through the mesh, with nothing to smooth them."""
    fastest_fall = 4
    """The most that halving a mesh's cells is trusted to divide its error by."""
    largest_jump = 8
    """The most that a mesh is refined by at once."""
    remedy = ""
    """For an error that it cannot refine away, if it knows of a better one than the usual."""
    lanes = 1
    """So many solves take no longer than one."""
    floor = 0.1
    """Below this share of its size, a state's error is no longer held in proportion to it."""
    extrapolated = False
    """Whether to cancel the leading error by Richardson extrapolation, from half the refinement."""
    meshed = False
    """Whether the error comes from a mesh, so that finer costs much more and coarser is still a fair guess."""
    has_causes = False
    """Whether `causes` could name any."""
    may_branch = False
    """Whether there may be several solutions, of which a `GUESS` in the values chooses one."""

    def __init__(self, form: Form, request: Request) -> None:
        self.form, self.request, self.prior = form, request, request.scope.prior
        self.in_logs = seen_in_logs(form, request.scope)

    @abstractmethod
    def solve(self, values: Values, refinement: float, threads: Threads, tied: int = 1) -> tuple[Floats, np.ndarray]:
        """(draw, point), NaN where a solve failed; and the draws that were given up, not found impossible.

        Each run of `tied` draws is solved with the steps of its first.
        """

    @abstractmethod
    def seconds(self, refinement: float) -> float:
        """A guess at the time that one solve of many takes on one core, from `costs`."""

    def can_refine_to(self, refinement: float) -> bool:
        return refinement <= MAX_REFINEMENT

    def rounded(self, refinement: float) -> float:
        """The least that it offers, from this one up."""
        return refinement

    def cancellation(self) -> float:
        """How many times the states exceed their variation, which magnifies rounding in differences."""
        return 1.0

    def causes(self, values: Values, refinement: float) -> list[str]:
        """A sentence for each particular reason why solves fail at these draws."""
        return []

    def check_points(self) -> None:
        """Raise ProblemError for any that it cannot answer."""
        return

    def moving_stops(self, values: Values) -> Floats:
        """(draw, any): the times of jumps, switches and readings, if unknowns move them."""
        return np.empty((size_of(values), 0))

    def describe(self, refinement: float) -> dict[str, Array]:
        """The settings, for the summary."""
        return {}


def seen_in_logs(form: Form, scope: Scope) -> set[str]:
    """The states whose tiny values matter as much as their large ones."""
    specs = [node for observation in scope.likelihood.observations for node in observation.spec.nodes]
    return {use.name for use in form.uses(*(node for node in walk(*specs) if is_call(node, "log", "log2", "log10")))}


class Interpreted(Backend):
    """One that runs in NumPy, on some draws of one experiment at a time."""

    def batch_size(self, refinement: float) -> int:
        return 1

    @abstractmethod
    def solve_batch(self, batch: SolveBatch, points: np.ndarray, refinement: float) -> tuple[Floats, np.ndarray]:
        """As `solve`, at those of the request's points that belong to the batch's experiment."""

    def solve(self, values: Values, refinement: float, threads: Threads, tied: int = 1) -> tuple[Floats, np.ndarray]:
        request, count, every = self.request, size_of(values), self.request.batch(values)
        answers, gave_up = np.empty((count, len(request.points))), np.zeros(count, bool)
        for solve in range(request.num_solves):
            points = np.flatnonzero(request.solve_at == solve)
            for draws in np.array_split(np.arange(count), -(-count // self.batch_size(refinement))):
                batch = every.select(draws * request.num_solves + solve)
                answers[np.ix_(draws, points)], stopped = self.solve_batch(batch, points, refinement)
                gave_up[draws] |= stopped
        return answers, gave_up
