"""The log likelihood as a prepared function, for other samplers and optimisers."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from retrodict.compiled.kernel import Threads
from retrodict.errors import ProblemError, choices, listing
from retrodict.inference.differentiation import Differentiable
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Array, Floats
from retrodict.numerics.rows import in_batches, size_of, take
from retrodict.posterior import Location, as_options, as_problem
from retrodict.priors.prior import Unknown, Values
from retrodict.problem.problem import Problem
from retrodict.problem.settings import check_keys
from retrodict.runtime.context import Context
from retrodict.studies.evaluation import set_up_for_scoring

_MUCH_BETTER = 5.0  # In logs, than any point at which the model's error has been checked.


class LogLikelihood:
    """Call it with `{name: number or array of draws}`. The arrays broadcast, and the result has their shape.

    A `per` parameter or a field has one more axis, the last, whose entries `labels` names. Groups may also be given
    one by one, as `"k[Ann]"`. An array ends in the axes of its `shape`. Where the model fails, or `require` does not
    hold, the result is minus infinity.

    Equations are checked, and refined if need be, at each point that fits much better than any checked before.
    """

    def __init__(self, setup: Setup, context: Context) -> None:
        self._prior, self._workspace = setup.prior, context.workspace
        weakref.finalize(self, context.workspace.close)
        prepared, likelihood = setup.model.prepare(setup, {}, context), setup.likelihood
        if not prepared.can_predict:
            raise ProblemError("The table has too few runs to interpolate. Make those that `retrodict fit` asks for.")
        self._predictor = predictor = prepared.target.predictor
        self._why_no_gradient, self._refined_at = predictor.why_no_gradient, prepared.refined_at
        self._best_checked = -np.inf
        forward = predictor.forward or setup.model.bind(likelihood.probes, setup, prepared.state, context)
        self._function = Differentiable(likelihood, forward, predictor.linearised, Threads(context.workers))

    @cached_property
    def labels(self) -> dict[str, list[str]]:
        """Each parameter, with a label for each of its groups or terms."""
        return {name: list(unknown.labels) for name, unknown in self._prior.unknowns.items()}

    def __call__(self, values: Mapping[str, ArrayLike]) -> Array:
        shape, flat = self._flattened(values)
        totals = np.full(size_of(flat), -np.inf)
        allowed, found = self._where_allowed(self._total_table, flat, self._function.batch_size())
        if allowed.any():
            totals[allowed] = found[:, 0]
        return totals.reshape(shape)[()]

    def gradient(self, values: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The derivative in each of the names given, in its own units. NaN where the result is minus infinity."""
        return self.value_and_gradient(values)[1]

    def value_and_gradient(self, values: Mapping[str, ArrayLike]) -> tuple[Array, dict[str, Array]]:
        """Both, for the price of the gradient."""
        if self._why_no_gradient:
            raise ProblemError(f"There is no gradient, since {self._why_no_gradient}. Smooth it with logistic(...).")
        shape, flat = self._flattened(values)
        totals, table = np.full(size_of(flat), -np.inf), np.empty((size_of(flat), self._prior.dimension))
        allowed, found = self._where_allowed(self._gradient_table, flat, self._function.batch_size(with_gradient=True))
        if allowed.any():
            totals[allowed], table[allowed] = found[:, 0], found[:, 1:]
        table[totals == -np.inf] = np.nan
        table = table.reshape(*shape, self._prior.dimension)
        derivatives = {name: table[..., self._places[name]][()] for name in values}
        derivatives |= {
            name: derivatives[name].reshape(*shape, *own) for name, own in self._prior.shapes.items() if name in values
        }
        return totals.reshape(shape)[()], derivatives

    def close(self) -> None:
        """End a simulator's workers, as dropping this object does too. A later call starts them again."""
        self._workspace.close()

    def _total_table(self, values: Values) -> Floats:
        return self._function.log_total(values)[:, None]

    def _gradient_table(self, values: Values) -> Floats:
        totals, derivatives = self._function.gradient(values)
        return np.column_stack([totals, self._prior.as_table(derivatives)])

    def _where_allowed(
        self, compute: Callable[[Values], Floats], values: Values, batch_size: int
    ) -> tuple[Array, Floats]:
        """Which draws are finite and meet `require`, and the results for those."""
        allowed = np.isfinite(self._prior.as_table(values)).all(1) & self._prior.allowed(values)
        if not allowed.any():
            return allowed, np.empty(0)
        values = take(values, allowed)
        found = in_batches(compute, batch_size, values)
        while self._refines_at_best(values, found[:, 0]):
            found = in_batches(compute, batch_size, values)
        return allowed, found

    def _refines_at_best(self, values: Values, totals: Floats) -> bool:
        """Whether the function has changed, after a check of its error at the best of these draws if one is due."""
        best = totals.argmax()
        if not self._refined_at or not totals[best] > self._best_checked + _MUCH_BETTER:
            return False
        point = take(values, [best])
        predictor, is_accurate = self._refined_at(point)
        if not is_accurate:
            message = "Even at its finest, the solver's error may move the posterior. `evaluate` gives its size."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        if predictor is self._predictor or predictor.forward is None:
            self._best_checked = totals[best]
            return False
        self._predictor = predictor
        self._function = replace(self._function, forward=predictor.forward, linearised=predictor.linearised)
        # It rises with each check, so that two draws cannot take turns for ever.
        self._best_checked = max(self._best_checked + _MUCH_BETTER, self._function.log_total(point)[0])
        return True

    @cached_property
    def _places(self) -> dict[str, int | slice]:
        """Where each name that may be given lies in the prior's table."""
        whole = {name: unknown.axes for name, unknown in self._prior.unknowns.items()}
        return whole | {label: axis for axis, label in enumerate(self._prior.labels)}

    def _flattened(self, values: Mapping[str, ArrayLike]) -> tuple[tuple[int, ...], Values]:
        """The shape of the draws, and every unknown with one leading axis."""
        if not isinstance(values, Mapping):
            raise ProblemError(f"Give the values as a dict with the keys {listing(self.labels)}.")
        arrays = {name: self._checked(name, x) for name, x in values.items()}
        shapes = {name: x.shape[:-1] if self._is_array(name) else x.shape for name, x in arrays.items()}
        try:
            shape = np.broadcast_shapes(*set(shapes.values()))
        except ValueError:
            shown = listing(f"{name} {shape}" for name, shape in shapes.items() if shape)
            raise ProblemError(f"The shapes of the draws differ: {shown}. Give each as many, or one.") from None
        if missing := [label for unknown in self._prior.unknowns.values() for label in self._missing(unknown, arrays)]:
            raise ProblemError(f"No value is given for {listing(missing)}. Give one for every parameter.")
        table = np.empty((*shape, self._prior.dimension))
        for name, x in arrays.items():
            table[..., self._places[name]] = x
        return shape, self._prior.from_table(table.reshape(int(np.prod(shape)), self._prior.dimension))

    def _is_array(self, name: str) -> bool:
        return isinstance(self._places[name], slice)

    def _checked(self, name: str, value: ArrayLike) -> Floats:
        if name not in self._places:
            hint = choices(str(name), self._places if "[" in str(name) else self.labels)
            raise ProblemError(f"A value is given for {name!r}, which is not a parameter.{hint}")
        try:
            x = np.asarray(value, float)
        except (TypeError, ValueError):
            raise ProblemError(f"The value given for {name} is not a number or an array of numbers.") from None
        if x.ndim and (own := self._prior.shapes.get(name)):
            if x.shape[-len(own) :] != own:
                raise ProblemError(f"{name} has the shape {x.shape}, but that must end in {own}.")
            return x.reshape(*x.shape[: -len(own)], len(self.labels[name]))
        if self._is_array(name) and x.ndim and x.shape[-1] != len(self.labels[name]):
            labels = self.labels[name]
            raise ProblemError(
                f"{name} has the shape {x.shape}, but its last axis must hold {len(labels)}: {listing(labels)}."
            )
        return x

    def _missing(self, unknown: Unknown, given: Mapping[str, Floats]) -> list[str]:
        absent = [label for label in self.labels[unknown.name] if label not in given]
        if unknown.name not in given:
            return [unknown.name] if absent == self.labels[unknown.name] else absent
        if not unknown.is_number and len(absent) < len(self.labels[unknown.name]):
            raise ProblemError(f"{unknown.name} is given both whole and in part. Keep one or the other.")
        return []


def log_likelihood(problem: Problem | Location, **options: Any) -> LogLikelihood:
    """The log density of the readings as a function of the parameters, at the accuracy with which a fit ends.

    Prepare it once and call it with many draws at a time. Options: `workers`, `executor` and `scheduler`, as for `fit`.

    >>> import retrodict as rd
    >>> data = rd.Data({"y": [1.0]}, observe="y ~ normal(level, 1)")
    >>> function = rd.log_likelihood(rd.Problem(parameters={"level": "uniform(0, 10)"}, data=data))
    >>> print(function({"level": [1, 3]}).round(3), function.gradient({"level": 3})["level"])
    [-0.919 -2.919] -2.0
    """
    check_keys(options, ["workers", "executor", "scheduler"], "The call")
    return LogLikelihood(set_up_for_scoring(as_problem(problem)), as_options(options).context())
