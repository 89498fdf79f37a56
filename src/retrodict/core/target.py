"""The posterior as engines see it: a standard normal prior on `z`, times a likelihood."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.core.context import Context
from retrodict.core.devices import Gpu
from retrodict.core.engine import Draws
from retrodict.core.finding import Finding
from retrodict.core.model import Forward
from retrodict.core.plain import State
from retrodict.core.prior import Values, take
from retrodict.core.setup import Setup
from retrodict.language.arrays import Array, Floats, Namespace

LARGE_DRAW = 100_000
"""Numbers that one draw works through."""


@dataclass(frozen=True, kw_only=True)
class Review:
    """A model's own verdict on draws: whether its mesh, tolerance or network moves a quantile by 0.1 sd."""

    converged: bool = True
    refined: "Target | None" = None
    """A finer target to fit instead. The model stops offering one when it reaches its limits."""
    findings: Sequence[Finding] = ()
    details: State = field(default_factory=dict)
    """A few figures for summary.json, such as the settings chosen. No arrays."""
    record: State = field(default_factory=dict)
    """Plain data for plots, stored with the posterior, such as a training loss."""
    num_reused_runs: int = 0
    """How many runs came from an earlier fit's store."""
    log_evidence_error: float = 0.0
    """What the model's own error adds to that of the engine's estimate."""


class Target:
    """`z` is (draw, axis): the prior's axes, then `num_latent` of the model's own, such as weights.

    The log likelihood comes in two stages. `predict` runs the model and depends on `model_axes` alone; `score` is
    cheap. A failed run predicts NaN and scores minus infinity.
    """

    num_latent = 0
    slow = False
    """Whether runs cost so much that engines should spend as few as they can."""
    traceable = False
    """Whether `traced_log_likelihood` works, and so gradients."""
    has_evidence = True
    """Whether the likelihood is normalised, so that the evidence means something."""
    batch_size = 2**22
    """How many predicted numbers to ask the model for at once."""
    threaded = False
    """Whether batches may run side by side in threads."""
    is_emulated = False
    gpu: Gpu = None
    """Where the model's batches run."""

    def __init__(self, setup: Setup, context: Context) -> None:
        self.setup, self.context = setup, context
        self.prior, self.likelihood = setup.prior, setup.likelihood
        self.model_axes = self.prior.axes(setup.model_parameters)

    @property
    def dimension(self) -> int:
        return self.prior.dimension + self.num_latent

    @property
    def is_large(self) -> bool:
        """Whether one draw is work enough for a GPU."""
        return self.likelihood.num_terms >= LARGE_DRAW

    @cached_property
    def forward(self) -> Forward:
        return self.setup.model.at(self.likelihood.probes, self.setup, self.context)

    def run(self, values: Values, count: int, xp: Namespace = np) -> Array:
        """The likelihood's predictions (draw, term) for `count` draws, from the model itself."""
        with np.errstate(all="ignore"):
            return self.likelihood.predictions(values, self.forward(values, xp), count, xp)

    def predict(self, z: Floats) -> Floats:
        """(draw, term). Each row is counted as one model run."""
        predictions = self.run(self.prior.values(z), len(z))
        self.count_runs(np.isnan(predictions).any(-1))
        return predictions

    def count_runs(self, failed: np.ndarray) -> None:
        with self.context.lock:
            self.context.tally.update(runs=len(failed), failed_runs=int(failed.sum()))

    def score(self, z: Array, predictions: Array) -> Floats:
        """The log likelihood. The leading axes of `z` and `predictions` may be any that broadcast."""
        values = self.prior.values(z)
        total = self.likelihood.log_total(values, predictions) - self.prior.log_allowed_mass
        return np.where(self.prior.allowed(values), total, -np.inf) + np.zeros(z.shape[:-1])

    def residuals(self, z: Array, predictions: Array) -> Floats:
        """(..., reading): misses in units of the noise at `z`. With normal noise, least squares of these is exact."""
        return self.likelihood.each("residual", self.prior.values(z), predictions)

    def allowed(self, z: Floats) -> np.ndarray:
        """(draw,): where `require` holds. The model is not to be run elsewhere."""
        holds = self.prior.allowed(self.prior.values(z)) if self.prior.requirements else True
        return np.broadcast_to(holds, len(z))

    def log_likelihood(self, z: Floats) -> Floats:
        """(draw,), for any number of draws, in bounded memory."""
        result, allowed = np.full(len(z), -np.inf), self.allowed(z)
        if allowed.any():
            result[allowed] = self.allowed_log_likelihood(z[allowed])
        return result

    def allowed_log_likelihood(self, z: Floats) -> Floats:
        return self.in_batches(lambda part: self.score(part, self.predict(part)), z)

    def in_batches(self, compute: Callable[[Floats], Array], z: Floats) -> Array:
        """Apply `compute` to so few draws at a time that their predictions fit in memory, and join the results."""
        width = self.likelihood.num_terms + sum(o.lags.size for o in self.likelihood.observations if o.lags)
        step = max(1, self.batch_size // max(width, 1))
        parts = [z[start : start + step] for start in range(0, len(z), step)] or [z]
        if not self.threaded or len(parts) < 4 or self.context.workers == 1:
            return np.concatenate([compute(part) for part in parts])
        with ThreadPoolExecutor(self.context.workers) as pool:
            return np.concatenate(list(pool.map(compute, parts)))

    def traced_log_likelihood(self, z: Array) -> Array:
        """The log likelihood of one point (axis,), in JAX. Call it with 64-bit floats enabled."""
        import jax.numpy as xp

        values = self.prior.values(z[None], xp)
        total = self.likelihood.log_total(values, self.run(values, 1, xp), xp) - self.prior.log_allowed_mass
        return xp.where(self.prior.allowed(values, xp), total, -np.inf)[0]

    def located(self) -> tuple[Floats, Floats] | None:
        """The mode in `z` and the covariance there, if the model has already found them. Engines start there."""
        return None

    def emulated(self, predict: Callable[[Floats], Floats]) -> "Target":
        """The same target with a cheap stand-in for `predict`, whose calls are not counted as runs."""
        twin = copy.copy(self)
        vars(twin).update(predict=predict, is_emulated=True, slow=False, traceable=False, threaded=False)
        return twin

    def complete(self, z: Floats, rng: Generator) -> Values:
        """The values of posterior draws. A model adds what its `at` needs, such as weights drawn given `z`."""
        return self.prior.values(z)

    def fitted(self, z: Floats, values: Values) -> Floats:
        """The likelihood's predictions (draw, term) at completed draws."""
        return self.predict(z)

    def reported(self, z: Floats, values: Values) -> dict[str, Floats]:
        """Each quantity in the summary, (draw,), at completed draws: parameters, then derived quantities."""
        likelihood = self.likelihood
        if not likelihood.derived_needs_model:
            return self.prior.reported(values) | likelihood.derived(values, None, len(z))

        def derive(index: Array) -> Array:
            some = take(values, index)
            return np.column_stack(list(likelihood.derived(some, self.fitted(z[index], some), len(index)).values()))

        table = self.in_batches(derive, np.arange(len(z)))  # type: ignore[arg-type]
        return self.prior.reported(values) | dict(zip(likelihood.derived_names, table.T, strict=True))

    def failure_example(self) -> str:
        """What a run that failed had to say, if any did."""
        return ""

    def review(self, draws: Draws, context: Context) -> Review:
        """Check the model's own error where the posterior lies, and report on failed runs."""
        return Review()
