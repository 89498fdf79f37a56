"""The model at one point, scored against the readings."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.errors import Finding, ProblemError, listing
from retrodict.inference.model import LOG_LIKELIHOOD_TOLERANCE
from retrodict.inference.setup import Setup, assemble
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.tree import names_in
from retrodict.numerics.rows import Columns
from retrodict.posterior import Location, as_options, as_problem, frame
from retrodict.priors.prior import Prior, Values
from retrodict.problem.dataset import as_text
from retrodict.problem.problem import Problem
from retrodict.problem.settings import check_keys
from retrodict.studies.simulation import by_element, check_settable, untrained_model, values_given

if TYPE_CHECKING:
    from pandas import DataFrame

    from retrodict.report.canvas import Panel


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    log_likelihood: float
    """The log density of the readings, in their own units."""
    log_prior: float
    """The log density of the parameters, in their own units."""
    values: Mapping[str, float]
    """The parameters, then the derived quantities."""
    findings: Sequence[Finding]
    columns: Columns = field(repr=False)
    setup: Setup = field(repr=False)

    def table(self) -> "DataFrame":
        """A row for each reading, with its conditions, the prediction, the residual in noise sds and the density."""
        return frame(self.columns)

    def panels(self) -> "list[Panel]":
        from retrodict.report.fit import point_panels

        return point_panels(self.setup, self.columns["predicted"])

    def plot(self, ax: Any = None) -> Any:
        """Draw the predictions beside the readings, and return the Matplotlib axes."""
        from retrodict.report.canvas import draw

        return draw(self.panels(), ax)


def evaluate(problem: Problem | Location, values: Mapping[str, Any] | None = None, **options: Any) -> Evaluation:
    """Run the model once and score it. A parameter that `values` leaves out takes its `start`, else its prior's median.

    `"k[Ann]"` sets one group, and `"k"` all. Equations are solved as finely as three decimals of the log likelihood
    need, or a finding says otherwise. Options: `workers`, `executor`, `scheduler` and `progress`, as for `fit`.

    >>> import retrodict as rd
    >>> data = rd.Data({"y": [1.0]}, observe="y ~ normal(level, 1)")
    >>> found = rd.evaluate(rd.Problem(parameters={"level": "uniform(0, 10)"}, data=data), {"level": 1})
    >>> print(round(found.log_likelihood, 3), round(found.log_prior, 3))
    -0.919 -2.303
    """
    check_keys(options, ["workers", "executor", "scheduler", "progress"], "The call")
    setup, context = set_up_for_scoring(as_problem(problem)), as_options(options).context()
    prior, likelihood = setup.prior, setup.likelihood
    nominal = {name: each.nominal for name, each in setup.problem.parameters.items() if each.nominal is not None}
    point = _point(prior, nominal | by_element(setup.problem, values, "values"))
    with closing(context.workspace):
        predictions, error = setup.model.predict_precisely(setup, point, context)
    if np.isnan(predictions).any():
        raise ProblemError(
            f"The model gives no number at {_shown(prior, point)}. Choose other values.{likelihood.numerical_doubt}"
        )
    log_likelihood = float(likelihood.log_total(point, predictions)[0])
    log_prior = float(np.fmax(np.sum(prior.log_density(point)) - prior.log_allowed_mass, -np.inf))
    known = prior.reported(point) | likelihood.derived(point, predictions, 1)
    return Evaluation(
        log_likelihood=log_likelihood,
        log_prior=log_prior,
        values={name: float(x[0]) for name, x in known.items()},
        findings=[*setup.findings, *_findings(log_likelihood, log_prior, error)],
        columns=_columns(setup, point, predictions),
        setup=setup,
    )


def set_up_for_scoring(problem: Problem) -> Setup:
    if not problem.data:
        raise ProblemError("There is nothing to score. Add a [[data]] block with a file and what to observe.")
    if (model := untrained_model(problem)).traits.is_trained:
        raise ProblemError(
            "These equations need a B-PINN, whose state is known only after a fit, so they have no value at one point. "
            'Use `retrodict fit`, or set method = "solver" to learn why the solver does not apply.'
        )
    return assemble(problem, model)


def _point(prior: Prior, given: Mapping[str, float]) -> Values:
    check_settable(prior, given)
    for name, x in given.items():
        if not np.isfinite(x):
            raise ProblemError(f"The value given for {name} is {x}. Give a finite number.")
    point = values_given(prior, {**prior.starts, **given}, np.zeros((1, prior.dimension)))
    if not np.all(prior.allowed(point)):
        raise ProblemError(f"The values {_shown(prior, point)} do not meet `require`. Set others, or loosen it.")
    return point


def _shown(prior: Prior, point: Values) -> str:
    return listing(f"{name} = {x[0]:.4g}" for name, x in prior.reported(point).items()) or "its stated constants"


def _findings(log_likelihood: float, log_prior: float, error: float | None) -> list[Finding]:
    findings = []
    if error is None:
        message = "Between the table's runs the model is interpolated, with an error that only a fit can judge."
        findings.append(Finding("accuracy", message))
    elif error > LOG_LIKELIHOOD_TOLERANCE:
        size = f"by about {error:.2g}" if np.isfinite(error) else "by an unknown amount"
        message = f"The solver reached its limit, so the log likelihood may be off {size}. Quote fewer decimals."
        findings.append(Finding("accuracy", message))
    if log_likelihood == -np.inf:
        message = "The readings are impossible at these values. See the rows whose log_density is not a finite number."
        findings.append(Finding("impossible", message))
    if log_prior == -np.inf:
        findings.append(Finding("impossible", "A value lies outside its prior, so no fit would reach this point."))
    return findings


def _columns(setup: Setup, point: Values, predictions: Floats) -> Columns:
    likelihood, observations = setup.likelihood, setup.likelihood.observations
    with np.errstate(all="ignore"):
        curves = [np.broadcast_to(x.curve, (1, o.size))[0] for o, x in likelihood.noise(point, predictions).items()]
    labels = {
        "observed": np.concatenate([np.full(o.size, o.name) for o in observations]),
        "row": np.concatenate([np.asarray(o.row_set.rows) for o in observations]),
    }
    scores = {
        "measured": np.concatenate([o.observed for o in observations]),
        "predicted": np.concatenate(curves),
        **{name: likelihood.each(name, point, predictions)[0] for name in ("residual", "log_density")},
    }
    conditions = {}
    for name in dict.fromkeys(name for o in observations for name in names_in(*o.spec.signal)):
        if name not in labels | scores and any(name in o.row_set.columns for o in observations):
            parts = [o.row_set.columns.get(name, np.full(o.size, np.nan)) for o in observations]
            conditions[name] = np.concatenate(list(map(as_text, parts)) if any(map(is_text, parts)) else parts)
    return labels | conditions | scores
