"""The parts of which a model composes its target. Engines ask for these, and never what kind of model it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import numpy as np
from numpy.random import Generator

from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.likelihood.likelihood import Likelihood
from retrodict.likelihood.signature import Forward
from retrodict.numerics.least_squares import NormalEquations
from retrodict.priors.prior import Prior, Values
from retrodict.runtime.context import Context
from retrodict.runtime.devices import Gpu, gpu_for

LARGE_DRAW = 100_000
"""A draw that works through so many numbers is worth compiling, or sending to a GPU."""


class Linearised(Protocol):
    """A model's answers at some draws, with their Jacobian in the values."""

    @property
    def answers(self) -> list[Floats]:
        """(draw, point) for each probe."""

    def near(self, values: Values) -> list[Floats]:
        """The answers (draw, neighbour, point) to first order, at values (draw, neighbour, ...)."""

    def pull_back(self, cotangents: Sequence[Floats]) -> Values:
        """From a function's derivatives in the answers to those in the unknowns that the model uses."""


class LeastSquares(Protocol):
    """Sums over a table that is too long for its Jacobian to be worth storing. Derivatives are in the values."""

    def log_total(self, values: Values) -> Floats:
        """The log likelihood, with no run counted."""

    def normal_equations(self, values: Values) -> NormalEquations: ...

    def pull(self, values: Values, other: Values) -> Floats:
        """J r, with the Jacobian at `values` and the residuals at `other`."""


@dataclass(frozen=True)
class Predictor:
    """The costly stage of the likelihood."""

    function: Callable[[Floats], Floats]
    """From `z` to predictions (draw, term)."""
    count: Callable[[np.ndarray], None] = lambda failed: None
    _: KW_ONLY
    seconds: float = 0.0
    """A guess at one run of a large batch. It is not timed, so that a seed always gives the same numbers."""
    is_slow: bool = False
    """Whether engines should spend as few runs as they can."""
    batch_size: int = 2**22
    """How many predicted numbers to ask for at once."""
    num_threads: int = 1
    has_correction: bool = False
    """Whether a last column, which may depend on any axis, is added to the log likelihood."""
    is_local: bool = False
    """Whether it is an approximation that is checked only where the posterior lies."""
    shows_failures: bool = True
    """Whether it gives NaN where the model would fail, which a mere interpolation does not."""
    log_likelihood: Callable[[Floats], Floats] | None = None
    """Both stages in one, where that is quicker or the only way."""
    forward: Forward | None = None
    """The model as bound to the likelihood's probes, for values that come from no `z`."""
    linearised: Callable[[Values], Linearised] | None = None
    """Where differences between separate runs would be dearer, or would show a solver's changing steps."""
    has_adjoint: bool = False
    """Whether its `pull_back` costs a solve however many the unknowns, and takes several cotangents for one draw."""
    why_no_gradient: str | None = None
    """A clause, where even differences between separate runs would be wrong."""
    is_hopeless: Callable[[Floats], bool] | None = None
    """From rough draws, whether the review will reject the fit, so that a slow model's budget need not be spent."""
    least_squares: LeastSquares | None = None
    gpu: Gpu = None

    @classmethod
    def of(cls, forward: Forward, likelihood: Likelihood, context: Context, **options: Any) -> "Predictor":
        """From a model that is bound to the likelihood's probes."""

        def function(z: Floats) -> Floats:
            return likelihood.run(forward, likelihood.prior.values(z), count=len(z))

        return cls(function, context.count_runs, forward=forward, **options)


@dataclass(frozen=True)
class Gradient:
    function: Callable[[Array], tuple[Array, Array]]
    """From one point `z` (axis,) to the log likelihood and its gradient."""
    _: KW_ONLY
    is_traceable: bool = False
    """Whether JAX can compile the function into a sampler. Otherwise it is called back."""
    seconds: float = 0.0
    """A guess at the model's own part of one call."""
    gpu: Gpu = None

    @classmethod
    def by_jax(cls, log_likelihood: Callable[[Array], Array], is_large: bool, seconds: float = 0.0) -> "Gradient":
        def function(z: Array) -> tuple[Array, Array]:
            import jax

            return jax.value_and_grad(log_likelihood)(z)

        return cls(function, is_traceable=True, seconds=seconds, gpu=gpu_for(is_large))

    @classmethod
    def of(cls, forward: Forward, likelihood: Likelihood, is_large: bool, seconds: float = 0.0) -> "Gradient | None":
        """Through a bound model that JAX can trace. A whole-number parameter has none."""
        prior = likelihood.prior

        def log_total(values: Values, xp: Namespace) -> Array:
            return likelihood.log_total(values, likelihood.run(forward, values, xp), xp)

        log_likelihood = traced_in_z(log_total, prior)

        return None if prior.discrete else cls.by_jax(log_likelihood, is_large, seconds)


def traced_in_z(log_total: Callable[[Values, Namespace], Array], prior: Prior) -> Callable[[Array], Array]:
    """From a function of one draw's values to the target's log likelihood at one point, for JAX."""

    def log_likelihood(z: Array) -> Array:
        import jax.numpy as xp

        values = prior.values(z[None], xp)
        return xp.where(prior.allowed(values, xp), log_total(values, xp) - prior.log_allowed_mass, -np.inf)[0]

    return log_likelihood


@dataclass(frozen=True)
class HiddenState:
    """What is integrated out during a fit, such as a network's output weights, and drawn afterwards."""

    draw: Callable[[Floats, Generator], Values]
    """Arrays to add to the values of draws `z`, under keys with a colon in them."""
    predict: Callable[[Values], Floats]


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Axes of the model's own, such as weights. They have too many equivalent modes for a search."""

    groups: np.ndarray
    """A label for each axis. Axes that play the same part share a label, and so a scale."""
    inverse_mass_scales: Floats
    """How fast trajectories should carry each axis: less than 1 where `gibbs_move` does that work."""
    num_whitened: int
    """So many come first that are close to standard normals, whatever the other axes are."""
    longest_path: int
    """In leapfrog steps. For a tree, a power of two."""
    never_turns: bool
    """Whether every tree would grow so long, so that plain HMC goes as far with half of the steps."""
    acceptance: float
    """What the step size should first aim at."""
    gibbs_move: Callable[[Floats, Generator], Floats] | None
    """From one point to another, leaving the posterior as it is. It is made before each of the sampler's own."""
    sweep: Callable[[Floats, Generator], Floats] | None
    """Such a move for (chain, axis), if it renews every axis that is not whitened. Then no gradient is needed."""
    starts: Callable[[int, Generator], tuple[Floats, Floats]]
    """So many independent points near the posterior, and a rough covariance of the prior's axes."""
    watched: Callable[[Floats, Values], dict[str, Floats]]
    """Quantities (draw,) that are not reported, but on which chains must agree."""
    remedy: str
    """What to advise if sampling fails, as a clause."""


@dataclass(frozen=True, kw_only=True)
class RunSource:
    """Runs that are already made."""

    stored: Callable[[], tuple[Values, Floats]] | None = None
    """Their parameters and predictions, in an order that does not depend on when they finished."""
    is_closed: bool = False
    """Whether no new run can be made, so that the predictor interpolates and the review asks for more."""
    levels: Mapping[str, Floats] | None = None
    """The sorted values of each parameter, if the runs fill a grid. There the predictor gives the runs themselves."""
    uncertainty: Callable[[Floats], Floats] | None = None
    """(draw, term): the stated uncertainty of the run nearest to each `z`."""


@dataclass(frozen=True)
class Refinable:
    """A model whose review may ask for the fit again with finer steps or cells, as a costly engine can foresee."""

    is_too_coarse: Callable[[Floats], bool]
    """At some draws from near the posterior."""
    earlier: Floats | None = None
    """Some draws of the fit on a coarser mesh."""


@dataclass(frozen=True)
class Widening:
    """Likelihood tempering: the readings keep a `share` of their weight, as if their noise were wider.

    The rest goes to the best run, so that what is known of the noise stays as it is.
    """

    share: float
    z: Floats
    predictions: Floats
