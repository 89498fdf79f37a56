"""One problem, fitted again across the values of one setting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.errors import ProblemError, did_you_mean, listing, located
from retrodict.language.parser import MAX_LENGTH, parse_observation
from retrodict.language.printer import show
from retrodict.language.tree import Call, Name, Number, is_call
from retrodict.posterior import Location, Posterior, as_options, as_problem, fit, frame
from retrodict.priors.distributions.spec import FAMILIES
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, check_type
from retrodict.report.progress import with_notebook_bar
from retrodict.results import quantities
from retrodict.results.grids import domain_grid
from retrodict.studies.simulation import simulate

if TYPE_CHECKING:
    from pandas import DataFrame

_SECTIONS = ("parameters", "define", "model", "pinn", "engine")
_FIGURES = ("mean", "sd", "q05", "q50", "q95", "ess", "r_hat")


@dataclass(frozen=True)
class Sweep:
    setting: str
    values: Sequence[Any]
    posteriors: Sequence[Posterior]
    errors: Sequence[float]
    """The relative L2 error of each fit, if a reference was given."""
    truth: Mapping[str, float]
    """If the data were simulated, the true values that all the fits share."""

    def columns(self) -> dict[str, np.ndarray]:
        rows = []
        for i, (value, posterior) in enumerate(zip(self.values, self.posteriors, strict=True)):
            setting = {self.setting: value if isinstance(value, int | float) else str(value)}
            checks = {"divergences": posterior.info["diagnostics"].get("divergences", math.nan)}
            checks |= {"converged": posterior.converged} | ({"relative_l2": self.errors[i]} if self.errors else {})
            for name, line in posterior.info["parameters"].items():
                figures = {key: math.nan if line[key] is None else line[key] for key in _FIGURES}
                rows.append(setting | {"parameter": name} | figures | checks)
        return {key: np.array([row[key] for row in rows]) for key in rows[0]} if rows else {}

    @property
    def table(self) -> "DataFrame":
        """A row for each value and parameter."""
        return frame(self.columns())

    def plot(self, **options: Any) -> Any:
        """Each estimate with its 90% interval against the setting, as Matplotlib axes."""
        from retrodict.report.canvas import draw

        return draw(self.panels(), **options)

    def panels(self) -> list[Any]:
        from retrodict.report.studies import sweep_panels

        return sweep_panels(self.setting, self.values, [p.info for p in self.posteriors], self.errors, self.truth)

    def __repr__(self) -> str:
        return repr(self.table)


@with_notebook_bar()
def sweep(
    problem: Problem | Location,
    setting: str,
    values: Sequence[Any],
    *,
    truth: Mapping[str, float] | None = None,
    reference: str | None = None,
    **options: Any,
) -> Sweep:
    """Fit once for each value. Options are those of `fit`.

    `setting` is a key of the problem, such as "pinn.residual_sd" or "define.K"; or "where", with row filters as
    values; or "noise", with noise levels at which to simulate and fit. With `truth`, every fit is of data simulated
    there with the same random numbers. "noise" without `truth` simulates at the medians of a fit to the real data.
    `reference`, such as "u = sin(pi*x)", adds the relative L2 error of the posterior mean of `u`.
    """
    problem, seed = as_problem(problem), as_options(options).seed
    values = [values] if np.isscalar(values) else values
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not values:
        raise ProblemError(f"There are no values of {setting} to sweep. Give at least one.")
    variants = [_changed(problem, setting, value) for value in values]
    compared = _reference(reference) if reference else None
    made = []
    if setting == "noise":
        levels = _noise_parameters(problem)
        stated = truth or _medians(fit(problem, **options))
        others = {label: x for label, x in stated.items() if label.partition("[")[0] not in levels}
        for value, variant in zip(values, variants, strict=True):
            with located(f"At noise = {value}"):
                made.append(simulate(variant, others | dict.fromkeys(levels, value), seed=seed))
        variants = [simulation.problem for simulation in made]
    elif truth:
        made = [simulate(problem, truth, seed=seed)]
        variants = [_changed(made[0].problem, setting, value) for value in values]
    posteriors, errors = [], []
    for value, variant in zip(values, variants, strict=True):
        with located(f"At {setting} = {value}"):
            posteriors.append(fit(variant, **options))
        if compared:
            errors.append(_relative_error(posteriors[-1], *compared))
    first = made[0].truth if made else {}
    shared = {name: x for name, x in first.items() if all(simulation.truth[name] == x for simulation in made)}
    return Sweep(setting, values, posteriors, errors, shared)


def _medians(posterior: Posterior) -> dict[str, float]:
    """Of every unknown, the terms of fields included."""
    prior, values = posterior.result.setup.prior, posterior.result.values
    medians = [x for name in prior.unknowns for x in np.ravel(np.median(values[name], axis=0)).tolist()]
    return dict(zip(prior.labels, medians, strict=True))


def _changed(problem: Problem, setting: str, value: Any) -> Problem:
    if setting == "where":
        check_type(value, str, "A row filter")
        filters = {data: f"({data.where}) and ({value})" if data.where else value for data in problem.data}
        return problem.replace(data=[replace(data, where=filters[data]) for data in problem.data])
    if setting == "noise":
        check_type(value, float, "A noise level")
        lines = [[_with_noise(text, value, problem) for text in as_tuple(data.observe)] for data in problem.data]
        return problem.replace(data=[replace(data, observe=new) for data, new in zip(problem.data, lines, strict=True)])
    section, _, key = setting.partition(".")
    if section not in _SECTIONS or not key:
        known = ["where", "noise", *(f"{name}.{key}" for name in _SECTIONS for key in getattr(problem, name))]
        hint = did_you_mean(setting, known) or did_you_mean(f"define.{setting}", known)
        raise ProblemError(f"There is no setting {setting!r}.{hint or f' Use one such as {listing(known)}.'}")
    table = getattr(problem, section)
    if section in ("define", "parameters") and key not in table:
        raise ProblemError(f"[{section}] has no {key!r}.{did_you_mean(key, table) or ' Declare it there first.'}")
    if section == "parameters" and isinstance(value, str):
        value = replace(table[key], prior=value)
    return problem.replace(**{section: {**table, key: value}})


def _level(text: str) -> tuple[str, Call, int]:
    """An `observe` line, and which of its arguments is the noise level."""
    name, noise = parse_observation(text)
    if is_call(noise, "normal", "lognormal", "student_t", "laplace"):
        names = FAMILIES[noise.function].arguments
        keys = [*names[: len(noise.args) - len(noise.keywords)], *noise.keywords]
        if names[-1] in keys:
            return name, noise, keys.index(names[-1])
    raise ProblemError(f"{text!r} has no noise level to vary. Sweep a [define] constant instead.")


def _noise_parameters(problem: Problem) -> set[str]:
    levels = [noise.args[i] for data in problem.data for _, noise, i in map(_level, as_tuple(data.observe))]
    return {level.name for level in levels if isinstance(level, Name) and level.name in problem.parameters}


def _with_noise(text: str, level: float, problem: Problem) -> str:
    """An unknown level stays unknown, and only its true value changes."""
    name, noise, index = _level(text)
    if getattr(noise.args[index], "name", None) in problem.parameters:
        return text
    args = (*noise.args[:index], Number(float(level)), *noise.args[index + 1 :])
    return f"{name} ~ {show(replace(noise, args=args), MAX_LENGTH)}"


def _reference(text: str) -> tuple[str, str]:
    fitted, found, exact = text.partition("=")
    if not found:
        raise ProblemError(f"The reference {text!r} does not say what it is for. Write it as 'u = sin(pi*x)'.")
    return fitted.strip(), exact.strip()


def _relative_error(posterior: Posterior, fitted: str, exact: str) -> float:
    """Over the model's domain or, where there is none, over the rows of the data."""
    setup = posterior.result.setup
    needed = {name for quantity in quantities.quantities(setup, [fitted, exact]) for name in quantity.needs}
    rows = next((o.row_set.columns for o in setup.likelihood.observations if needed <= set(o.row_set.columns)), {})
    points = domain_grid(setup.model).inside if setup.signature.domain else rows
    at: dict[str, Any] = {name: points[name] for name in needed if name in points}
    draws = posterior.predict_draws(what=[fitted, exact], num_draws=1000, **at)
    mean, truth = draws[fitted].curve.mean(0), draws[exact].curve.mean(0)
    return float(np.linalg.norm(mean - truth) / np.linalg.norm(truth))
