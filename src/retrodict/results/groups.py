"""Groups that the data lack, drawn from their priors at each draw of the other unknowns."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from retrodict.errors import ProblemError, choices, listing, located
from retrodict.numerics.rows import Columns, take
from retrodict.priors.builder import group_columns
from retrodict.priors.earlier import EarlierCopula
from retrodict.priors.prior import Prior, Unknown
from retrodict.problem.dataset import Dataset, as_text
from retrodict.problem.series import find_labels
from retrodict.results.result import Result

MAX_NEW_GROUPS = 1000
_ATTEMPTS = 1000  # Rounds of rejection sampling, to meet `require`.


def columns_of_groups(prior: Prior) -> list[str]:
    """The columns that the priors of per-group parameters use."""
    return [name for unknown in prior.unknowns.values() if unknown.per for name in unknown.group_columns]


def with_groups(result: Result, columns: Columns, allow_new: bool, rng: Generator) -> Result:
    """The result with a value for every group that the columns name. A new label is more often a slip than meant."""
    fitted = result.setup.prior
    prior, known = replace(fitted, unknowns={}), {}
    for name, unknown in fitted.unknowns.items():
        widened = _widened(unknown, columns, allow_new)
        prior = prior.extended(widened)
        if widened is not unknown:
            known[name] = find_labels(np.asarray(widened.groups), unknown.groups, name)
    if not known:
        return result
    if result.setup.model.traits.is_trained:  # Its stored draws are tied to the axes of the fitted prior.
        raise ProblemError('A B-PINN holds only the groups that it was fitted to. Fit with method = "solver".')
    groups = {prior.unknowns[name].per: np.asarray(prior.unknowns[name].groups) for name in known}
    requirements = [(test, {per: groups.get(per, old) for per, old in at.items()}) for test, at in fitted.requirements]
    prior = replace(prior, requirements=requirements)
    values = result.values | {name: np.empty((result.num_draws, len(prior.unknowns[name].labels))) for name in known}
    pending = np.arange(result.num_draws)
    for _ in range(_ATTEMPTS):
        for name, places in known.items():
            z = rng.standard_normal((len(pending), values[name].shape[1]))
            with np.errstate(all="ignore"):
                drawn = np.array(prior.distribution(name, take(values, pending)).from_normal(z))
            drawn[:, places] = result.values[name][pending]
            values[name][pending] = drawn
        pending = pending[~np.broadcast_to(prior.allowed(take(values, pending)), len(pending))]
        if not len(pending):
            return replace(result, setup=replace(result.setup, prior=prior), values=values)
    raise ProblemError("The new groups seldom meet `require` all at once. Predict fewer of them at a time.")


def _widened(unknown: Unknown, columns: Columns, allow_new: bool) -> Unknown:
    per = unknown.per
    if not per or unknown.groups is None or per not in columns:
        return unknown
    labels, asked = as_text(unknown.groups).tolist(), as_text(columns[per])
    is_new = ~np.isin(asked, labels)
    new = np.unique(asked[is_new]).tolist()
    if not new:
        return unknown
    if allow_new and isinstance(unknown.copula, EarlierCopula):
        raise ProblemError(f"The fit in {unknown.copula.folder} gives no prior for a new {per}. Use an old one.")
    if not allow_new:
        raise ProblemError(
            f"{unknown.name} has no value for {new[0]!r}.{choices(new[0], labels)} If this {per} is new, ask for "
            "--new-groups (new_groups=True in Python)."
        )
    if len(new) > MAX_NEW_GROUPS:
        raise ProblemError(f"{len(new):,} new groups are past the limit of {MAX_NEW_GROUPS:,}. Give fewer at a time.")
    if lacking := [name for name in unknown.group_columns if name not in columns]:
        raise ProblemError(f"The prior of {unknown.name} needs {listing(lacking)} for a new {per}. Give that too.")
    parts = [unknown.group_columns, take({name: columns[name] for name in unknown.group_columns}, is_new)]
    with located(f"[parameters] {unknown.name}"):
        joint = group_columns([Dataset("", part, np.arange(len(part[per]))) for part in parts], per, list(parts[0]))
    return replace(unknown, groups=joint[per], group_columns=joint)
