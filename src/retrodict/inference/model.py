"""What a model is. It never changes: whatever a fit settles, such as a mesh or a network, is returned as state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from retrodict.errors import Finding, ProblemError
from retrodict.inference.engine import Draws
from retrodict.inference.parts import Predictor
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.language.tree import Node
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.signature import Forward, Probe, Signature
from retrodict.numerics.rows import Columns
from retrodict.priors.prior import Lookup, Prior, Values
from retrodict.problem.dataset import Dataset
from retrodict.problem.problem import Problem, TableSource
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State

LOG_LIKELIHOOD_TOLERANCE = 5e-4
"""Three decimals, for `Model.predict_precisely`."""


@dataclass(frozen=True, eq=False)
class Scope:
    """What a model is fitted within."""

    prior: Prior
    likelihood: Likelihood
    datasets: Sequence[Dataset]
    """One for each `[[data]]` block."""
    input_tables: Mapping[str, Dataset]
    """Those of `[inputs]`, the model's own, and what was read of covariances and earlier fits."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    runs_user_code: bool = False
    """Then it gets whole tables, and a stored posterior does not rebuild it by itself."""
    answers_anywhere: bool = True
    """Whether checks and plots may run it at points and draws of their own."""
    is_trained: bool = False
    """Whether its state follows the readings, as a network's does, and is known only after a fit."""
    method: str | None = None
    """For the summary, where there are several ways to solve the same problem."""
    description: str = ""
    """A sentence for the methods paragraph."""


@dataclass(frozen=True, kw_only=True)
class Failures:
    """What a model knows of its failed runs, beyond their count."""

    example: Callable[[], str] = lambda: ""
    """What a run that failed had to say, if any did."""
    counts: tuple[int, int] | None = None
    """How many failed, of how many, if the runs were not made in this fit."""
    gives_up: Callable[[Floats], np.ndarray] | None = None
    """Which points `z` fail only for being too hard to solve, and so may deserve probability."""
    remedy: str = ""
    """For those, as sentences."""


@dataclass(frozen=True, kw_only=True)
class Review:
    """A model's verdict on draws. A finding of the kind "not_converged" rejects them."""

    findings: Sequence[Finding] = ()
    state: State = field(default_factory=dict)
    """What the review adds to the prepared state."""
    details: State = field(default_factory=dict)
    """A few figures for summary.json, such as the settings chosen. No arrays."""
    record: State = field(default_factory=dict)
    """Plain data for plots, stored with the posterior, such as a training loss."""
    log_evidence_error: float = 0.0
    """What the model's own error adds to that of the engine's estimate."""
    wants_other_method: bool = False
    """Whether `Model.by_other_method` might mend the first finding. It is advised only if it takes the problem."""
    is_root_cause: bool = False
    """Whether its findings stand however well an engine does, so that the engine's own remedies would mislead."""
    num_reused_runs: int = 0
    next_runs: Columns | None = None
    """The runs that the user should make next."""


@dataclass(frozen=True)
class Prepared:
    """A model made ready for one fit."""

    target: Target
    state: State = field(default_factory=dict)
    """Plain data that `Model.bind` needs afterwards. Its keys are part of the stored format."""
    review: Callable[[Draws, Context], "Review | Prepared"] = lambda draws, context: Review()
    """Checks the model's own error where the draws lie, and gives a verdict or a finer target to fit instead."""
    has_evidence: bool = True
    """Whether the likelihood is that of the stated parameters alone, and normalised."""
    can_predict: bool = True
    """If not, as for a table with no runs yet, no engine runs and the review gets draws from the prior."""
    failures: Failures = Failures()
    refined_at: Callable[[Values], tuple[Predictor, bool]] | None = None
    """With no fit: a predictor as accurate about one point as a review would make it, and whether that was reached."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Model(ABC):
    signature: Signature
    traits: Traits = Traits()
    findings: Sequence[Finding] = ()
    """About the model as stated, such as why it needs a B-PINN."""

    @abstractmethod
    def bind(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> Forward:
        """The probes as a function of values. `state` is a fit's, or empty. Raises ProblemError for what it lacks."""

    @abstractmethod
    def prepare(self, scope: Scope, state: State, context: Context) -> Prepared:
        """`state` is that of the fit which this one updates, or empty."""

    def predict_precisely(self, scope: Scope, values: Values, context: Context) -> tuple[Floats, float | None]:
        """The likelihood's predictions at one point, with no fit; and the error in their log likelihood, if known.

        A model that can refine itself does so until that error is within `LOG_LIKELIHOOD_TOLERANCE`.
        """
        return scope.likelihood.run(self.bind(scope.likelihood.probes, scope, {}, context), values, count=1), 0.0

    def check(self, probes: Sequence[Probe]) -> None:
        """Raise ProblemError for probes that the model can never answer, without solving or running anything."""
        for probe in probes:
            if any(probe.orders):
                raise ProblemError(
                    f"{probe.place}: {probe.output} comes from runs of a model, so d(...) cannot "
                    "differentiate it. Have the model give the derivative as another output."
                )

    def own_tables(self) -> Mapping[str, Callable[[], Dataset]]:
        """What reads each table that it needs, by its place in the problem. A posterior stores them."""
        return {}

    def readings_in(self, block: int, dataset: Dataset, tables: Mapping[str, Dataset]) -> Dataset:
        """A `[[data]]` block's table, without the rows that are no readings but part of the model."""
        return dataset

    def with_more(self, tables: Mapping[str, Dataset], more: TableSource) -> Mapping[str, Dataset]:
        """The stored tables, with whatever the rows of an update add to its own."""
        return tables

    def shares_table(self, block: int) -> bool:
        """Whether a `[[data]]` block reads its own table too."""
        return False

    def with_shared_table(self, problem: Problem, table: Mapping[str, np.ndarray]) -> Problem:
        """The problem with this in place of the table that it shares."""
        return problem

    def identity(self) -> State:
        """What changes the outputs but is not in the problem's text, such as a digest of the model's files."""
        return {}

    def contains(self, points: Floats) -> np.ndarray:
        """Which points (point, coordinate) of the box `domain` belong to the model's region."""
        return np.ones(len(points), bool)

    def terms(self) -> list[Node]:
        """The trees that it evaluates all over its domain."""
        return []

    def lookups(self) -> Mapping[str, Lookup]:
        """Known functions of the coordinates that it adds to the language, such as a mesh's `part`."""
        return {}

    def mesh(self, most_vertices: int) -> Any:
        """A `Mesh` that fills its region, refined up to so many vertices. None for a box."""
        return None

    def residuals(self) -> Mapping[str, Node]:
        """The equations that it meets only approximately: each one's text, and its left side less its right."""
        return {}

    def by_other_method(self, problem: Problem) -> Problem | None:
        """The same problem, to be solved in another way as a check."""
        return None
