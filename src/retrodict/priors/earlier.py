"""`posterior('folder')`: an earlier fit as the joint prior of the parameters that name it.

Each gets a normal or lognormal distribution within its earlier bounds, and their normal scores a Gaussian mixture. That
is fitted once, and stored like an input's table, so nothing later needs the folder.
"""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, choices, listing, located
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.parser import parse
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Text, is_call
from retrodict.numerics.gaussian_mixture import GaussianMixture, fit_mixture
from retrodict.numerics.rows import thinned
from retrodict.priors.copula import Evaluate
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.continuous import Logarithmic
from retrodict.priors.distributions.mixture import MixtureChain
from retrodict.priors.distributions.spec import PRIOR_OPTIONS, DistributionSpec
from retrodict.problem.dataset import Dataset
from retrodict.problem.problem import Problem
from retrodict.runtime.serialisation import fingerprint

MAX_NUMBERS = 100
_MOST_DRAWS, _FAR_BOUND, _CLEARLY_BETTER = 20_000, 30, 10.0  # The last two in sds, and in nats.
_READER = "retrodict.results.storage:read_result"
"""A stored fit is a whole problem with its model, which only the layers above can rebuild."""


@dataclass(frozen=True, eq=False)
class EarlierCopula:
    partners: Sequence[str]
    folder: str
    mixture: GaussianMixture
    """Of the partners' scores, and then its own."""
    rival: GaussianMixture

    @cached_property
    def _factors(self) -> Array:
        return np.linalg.cholesky(self.mixture.covariances)

    def conditional(self, scores: Sequence[Array], evaluate: Evaluate, xp: Namespace) -> Distribution:
        known = [score[..., index : index + 1] for score in scores for index in range(score.shape[-1])]
        return MixtureChain(xp, self.mixture.weights, self.mixture.means, self._factors, known)


def folders_named(problem: Problem) -> dict[str, list[str]]:
    """Each earlier fit, with the parameters that name it."""
    found: dict[str, list[str]] = {}
    for name in problem.parameters:
        if is_call(written := problem.prior_of(name), "posterior"):
            if (
                written.keywords
                or len(written.args) != 1
                or not isinstance(written.args[0], Text)
                or "\0" in written.args[0].value
            ):
                raise ProblemError(f"[parameters] {name}: write posterior('folder'). For limits, use `require`.")
            found.setdefault(_folder(written.args[0].value), []).append(name)
    return found


def _folder(written: str) -> str:
    path = PurePosixPath(written.replace("\\", "/"))
    return str(path.parent if path.name == "posterior.nc" else path)


def table_name(folder: str) -> str:
    return f"posterior:{folder}"


def with_earlier_fits(problem: Problem, tables: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """The tables, with one for each earlier fit that they lack."""
    lacking = {folder: names for folder, names in folders_named(problem).items() if table_name(folder) not in tables}
    if len({os.path.realpath(problem.path(folder)) for folder in lacking}) < len(lacking):
        raise ProblemError(f"[parameters] name one fit in two ways, among {listing(lacking)}. Write it the same way.")
    return {**tables, **{table_name(folder): _read(problem, folder, names) for folder, names in lacking.items()}}


def _read(problem: Problem, folder: str, names: Sequence[str]) -> Dataset:
    """Its rows are the labels of the numbers. Its notes are fingerprints of the readings that the fit had."""
    with located(f"[parameters] {names[0]}"):
        result = pkgutil.resolve_name(_READER)(problem.path(folder))
        if not result.summary["converged"]:
            raise ProblemError(f"The fit in {folder} did not converge, so it is no posterior. Mend that fit first.")
    labels, scores, columns = list[str](), list[Floats](), dict[str, np.ndarray]()
    for name in names:
        with located(f"[parameters] {name}"):
            own = [label for label in result.reported if label.partition("[")[0] == name]
            if not own:
                known = dict.fromkeys(label.partition("[")[0] for label in result.reported)
                raise ProblemError(f"The fit in {folder} has no {name}.{choices(name, known)}")
            draws = thinned(np.column_stack([result.reported[label].ravel() for label in own]), _MOST_DRAWS)
            text = _reference(result, name, draws)
            columns[f"prior of {name}"] = np.array([text])
            labels += own
            scores.append(_bound(text).to_normal(draws).clip(-40, 40))
    if len(labels) > MAX_NUMBERS:
        raise ProblemError(f"More than the limit of {MAX_NUMBERS} numbers come from {folder}. Fit all data together.")
    ess = min(result.summary["parameters"][label]["ess"] or np.inf for label in labels)
    try:
        mixtures = fit_mixture(np.hstack(scores), min(ess, len(scores[0])))
    except np.linalg.LinAlgError:
        raise ProblemError(f"In {folder}, some of {', '.join(names)} fix the others. Take only free ones.") from None
    columns |= {f"{key} {i}": x for i, mixture in enumerate(mixtures) for key, x in mixture._asdict().items()}
    readings = [fingerprint(o.observed) for o in result.setup.likelihood.observations if o.size > 2]
    return Dataset(folder, columns, np.array(labels), notes=readings)


def reference(table: Dataset, name: str) -> DistributionSpec:
    """The distribution whose normal scores the mixture describes."""
    return _spec(str(table.columns[f"prior of {name}"][0]))


def earlier_copula(table: Dataset, partners: Mapping[str, Sequence[str]], labels: Sequence[str]) -> EarlierCopula:
    """`partners` come with their labels."""
    known, wanted = table.rows.tolist(), [*(label for some in partners.values() for label in some), *labels]
    for label in wanted:
        if label not in known:
            raise ProblemError(f"The fit in {table.label} has no {label}.{choices(label, known)}")
    axes = np.array([known.index(label) for label in wanted])
    both = [GaussianMixture(*(table.columns[f"{key} {i}"] for key in GaussianMixture._fields)) for i in range(2)]
    return EarlierCopula(list(partners), table.label, *(mixture.marginal(axes) for mixture in both))


def _spec(text: str) -> DistributionSpec:
    return DistributionSpec.read(parse(text), Resolver({}, {}, ()), PRIOR_OPTIONS)


def _bound(text: str) -> Distribution:
    spec = _spec(text)
    with np.errstate(all="ignore"):
        return spec.bind([np.float64(node.value) for node in spec.nodes], np)  # type: ignore[attr-defined]


def _reference(result: Any, name: str, draws: Floats) -> str:
    """On the scale of the earlier prior, unless the other clearly suits the draws better."""
    prior, (low, high), prefers_logs = result.setup.prior, (-np.inf, np.inf), False
    if unknown := prior.unknowns.get(name):
        if unknown.is_count:
            raise ProblemError("A whole number cannot be carried over. Fit all data together, or fix it in [define].")
        ends = prior.marginal(name, thinned(result.values, 1000)).support
        low, high, prefers_logs = np.min(ends[0]), np.max(ends[1]), issubclass(unknown.spec.family, Logarithmic)
    if not np.isfinite(draws).all() or not draws.std() > 0:
        raise ProblemError("In the earlier fit it is constant, or not a number. State it under [define].")
    options, scales = {}, {"normal": np.positive} | ({"lognormal": np.log} if draws.min() > 0 else {})
    for family, scale in scales.items():
        with np.errstate(all="ignore"):
            mean, sd = scale(draws).mean(), scale(draws).std()
            near = {key: x for key, x in (("lower", low), ("upper", high)) if abs(scale(x) - mean) < _FAR_BOUND * sd}
            text = f"{family}({mean:.17g}, {sd:.17g}{''.join(f', {key}={x:.17g}' for key, x in near.items())})"
            is_preferred = prefers_logs == (family == "lognormal")
            options[text] = _bound(text).log_density(draws).sum() + _CLEARLY_BETTER * is_preferred
    return max(options, key=options.__getitem__)
