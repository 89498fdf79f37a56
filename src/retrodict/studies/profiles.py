"""Profile likelihoods and their confidence intervals (Venzon and Moolgavkar 1988; Raue et al. 2009)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from retrodict.engines.optimise.objective import affordable
from retrodict.errors import Finding, ProblemError, listing, located
from retrodict.fitting.audit import by_other_method
from retrodict.fitting.conclusion import MOST_UNKNOWNS, idle_names
from retrodict.inference.model import Prepared
from retrodict.inference.parts import Predictor
from retrodict.inference.target import Target
from retrodict.language.arrays import Floats
from retrodict.numerics.rows import Columns, joined, take, thinned
from retrodict.posterior import Location, Posterior, as_posterior, frame
from retrodict.problem.settings import as_tuple, check_keys, check_type
from retrodict.report.progress import with_notebook_bar
from retrodict.results.findings.parameters import is_bounded
from retrodict.results.folder import write_own
from retrodict.results.result import Result
from retrodict.results.units import unit_of
from retrodict.runtime.context import Context
from retrodict.runtime.threads import one_blas_thread
from retrodict.studies.profile_walk import NOTABLE, REACH, ROOTS, Walk, likelihood_alone, maximise

if TYPE_CHECKING:
    from pandas import DataFrame

    from retrodict.report.canvas import Panel

_MAX_ROUNDS, _MAX_REFINEMENTS, _NUM_STARTS, _MOST_BY_DEFAULT = 80, 3, 6, 60
_NEAR_EDGE, _AT_EDGE = 2.3, 3.0  # In `z`: a hundredth and a thousandth of the prior from its end.
_CAUTIONS = {
    "not_converged": "The profiles did not settle, as where the likelihood is rough. Do not quote these intervals.",
    "accuracy": "Even at its finest, the solver's error may move the intervals. `evaluate` gives its size.",
    "interpolated": "The table's interpolation was checked only within the posterior. Trust no interval beyond that.",
    "pooled": "A profile leaves out the priors, so here each group is fitted freely, with no pooling.",
    "whole_numbers": "Whole numbers take only values that the posterior's draws have, so intervals may be too narrow.",
}


@dataclass(frozen=True, kw_only=True)
class Profiles:
    best_log_likelihood: float
    findings: Sequence[Finding]
    columns: Columns
    """A row for each quantity. An end that the readings do not set is infinite."""
    points: Mapping[str, Columns] = field(repr=False)
    """For each quantity: its `value`, the `log_likelihood`, and each parameter as `at_NAME`."""

    def table(self) -> "DataFrame":
        """Each quantity's best fit, and the ends of its 68% and 95% confidence intervals."""
        return frame(self.columns).set_index("parameter")

    def curves(self) -> "DataFrame":
        """A row for each point of each profile, with the values that the parameters take there."""
        return frame(self._all_points())

    def panels(self) -> "list[Panel]":
        from retrodict.report.studies import profile_panels

        return profile_panels(self.points, self.columns["unit"], self.best_log_likelihood, ROOTS)

    def plot(self, ax: Any = None) -> Any:
        from retrodict.report.canvas import draw

        return draw(self.panels(), ax)

    def save(self, folder: Location, formats: str | Sequence[str] = "pdf", width: float | None = None) -> list[Path]:
        """Write the plot at print size, its points as profile.csv, and the table as intervals.csv."""
        from retrodict.report.paper import as_csv, check_format, figure_files

        check_format(formats, width)
        tables = {"profile.csv": as_csv(self._all_points()), "intervals.csv": as_csv(self.columns)}
        return write_own(Path(folder), figure_files("profile", self.panels(), formats, width) | tables)

    def _all_points(self) -> Columns:
        return joined({"parameter": np.full(len(x["value"]), name), **x} for name, x in self.points.items())


@with_notebook_bar()
def profile(posterior: Posterior | Location, names: str | Sequence[str] = (), **options: Any) -> Profiles:
    """The highest likelihood at each value of a quantity, with the other parameters free within their priors' support.

    It shows what the readings alone determine. `names` are parameters or derived quantities; by default, the
    parameters that are single numbers. Options: `workers`, `executor`, `scheduler` and `progress`, as for `fit`.

    >>> import retrodict as rd
    >>> data = rd.Data({"y": [1.0]}, observe="y ~ normal(level, 1)")
    >>> posterior = rd.fit(rd.Problem(parameters={"level": "normal(0, 1)"}, data=data))
    >>> print(rd.profile(posterior).table().loc["level", ["low_95", "high_95"]].astype(float).round(2).tolist())
    [-0.96, 2.96]
    """
    check_keys(options, ["workers", "executor", "scheduler", "progress"], "The call")
    check_type(names, str | Sequence[str], "names")
    posterior = as_posterior(posterior)
    result = _by_solver(posterior.result)
    labels = _labels(result, as_tuple(names))
    with posterior.running(**options) as context, one_blas_thread(), np.errstate(all="ignore"):
        return _Profiler(result, labels, context).run()


def _by_solver(result: Result) -> Result:
    if not result.setup.model.traits.is_trained:
        return result
    with located("A network follows the readings, so a profile needs the solver, which cannot take this problem"):
        return replace(result, setup=by_other_method(result.setup), state={}, fitted=result.fitted[:0])


def _labels(result: Result, names: Sequence[str]) -> list[str]:
    prior, idle = result.setup.prior, idle_names(result.setup)
    if not result.setup.likelihood.num_readings or not prior.dimension:
        raise ProblemError("There is nothing to profile. That needs a fit of unknowns to readings.")
    if any(unknown.basis for unknown in prior.unknowns.values()):
        raise ProblemError("Without its prior a field could follow any readings, so there is no profile. Use the fit.")
    if any(o.spec.name in ("uniform", "loguniform") for o in result.setup.likelihood.observations):
        raise ProblemError("Likelihood intervals do not hold for noise with sharp bounds. Quote the posterior's.")
    if prior.dimension > MOST_UNKNOWNS:
        raise ProblemError(f"{prior.dimension:,} unknowns are past the limit of {MOST_UNKNOWNS} for a profile.")

    def fault(label: str) -> str | None:
        x = result.reported[label]
        if label.partition("[")[0] in idle:
            return "it enters only through priors, which a profile leaves out"
        if not np.isfinite(x).all() or not np.ptp(np.quantile(x, [0.1, 0.9])) or not (x % 1).any():
            return "it does not vary continuously over the posterior"
        return None

    for label in result.labels(names):
        if reason := fault(label):
            raise ProblemError(f"{label} has no profile, since {reason}. Quote its posterior.")
    usable = [label for label in prior.labels if not fault(label)]
    labels = (
        list(dict.fromkeys(result.labels(names))) or [x for x in usable if "[" not in x] or usable[:_MOST_BY_DEFAULT]
    )
    if not labels:
        raise ProblemError("No parameter has a profile: none that the readings depend on varies continuously.")
    return labels


class _Profiler:
    def __init__(self, result: Result, labels: Sequence[str], context: Context) -> None:
        self.result, self.labels, self.context, self.prior = result, labels, context, result.setup.prior
        self.prepared, self.is_accurate = self._prepared(), True
        self.target = self.prepared.target
        index = thinned(np.arange(result.num_draws), affordable(self.target, 0.5, 48, 1000))
        draws = np.clip(self.prior.to_z(take(result.values, index)), -1e6, 1e6)
        self.least = self.prior.as_table(result.values).min(0)
        self._refine(draws[:1])
        scores = self.target.log_likelihood(draws)
        if not np.isfinite(scores).any():
            raise ProblemError("The model gives no number at the posterior's draws. Fit again.")
        self.best, self.top = draws[scores.argmax()], -np.inf
        self._maximise(draws[np.argsort(-scores)[:_NUM_STARTS]])
        self.walks: list[Walk] = []
        for label in labels:
            context.progress("Starting the profiles", len(self.walks), len(labels))
            self.walks.append(Walk(self.target, label, draws, scores, result.reported[label].ravel()[index]))
            self.walks[-1].include(self.best)

    def _prepared(self) -> Prepared:
        """Equations with several solutions are held to the one that the fit was made on."""
        result, setup = self.result, self.result.setup
        prepared = setup.model.prepare(setup, result.state, self.context)
        if not prepared.can_predict:
            raise ProblemError(
                "The table of runs is not here, or has too few to interpolate. Name its problem: --problem FILE on the "
                "command line, or rd.load(folder, model=...)."
            )
        if not result.state.get("branch"):
            return prepared
        forward = setup.model.bind(
            setup.likelihood.probes, setup, result.state, replace(self.context, is_for_plot=True)
        )
        seconds = prepared.target.predictor.seconds
        return Prepared(
            Target(self.prior, setup.likelihood, Predictor.of(forward, setup.likelihood, self.context, seconds=seconds))
        )

    def _refine(self, points: Floats) -> bool:
        """Whether the solver had to be made finer at one of the points."""
        if not self.prepared.refined_at:
            return False
        before = self.target
        for z in points:
            predictor, is_accurate = self.prepared.refined_at(self.prior.values(z[None]))
            self.is_accurate &= is_accurate
            if predictor.seconds > self.target.predictor.seconds:
                self.target = replace(self.target, predictor=predictor)
        return self.target is not before

    def _maximise(self, starts: Floats) -> None:
        objective = likelihood_alone(self.target)
        ends = maximise(objective, starts)
        best = np.fmax(ends["log_density"], -np.inf).argmax()
        if ends["log_density"][best] > self.top:
            self.best, self.top = ends["z"][best], ends["log_density"][best]
        values = self.prior.as_table(self.prior.values(self.best[None]))
        for axis in [axis for axis in objective.noise if 0 < values[0, axis] < self.least[axis] / REACH]:
            wider = self.prior.from_table(values * np.where(np.arange(values.size) == axis, 100, 1))
            if self.target.log_likelihood(self.prior.to_z(wider))[0] < self.top - 1:
                raise ProblemError(
                    f"The likelihood has no maximum: the model can fit readings exactly, as {self.prior.labels[axis]} "
                    "tends to zero. Fix it in [define], or give it a prior with a lower bound, such as loguniform."
                )

    def run(self) -> Profiles:
        is_settled = self._walk()
        for _ in range(_MAX_REFINEMENTS):
            if not self._refine(np.array([self.best, *(z for walk in self.walks for z in self._outermost(walk))])):
                break
            self.top = -np.inf
            self._maximise(self.best[None])
            for walk in self.walks:
                walk.use(self.target)
                walk.start_again()
            is_settled = self._walk()
        rows, findings = [], self._cautions(is_settled)
        for walk in self.walks:
            row = {
                "parameter": walk.label,
                "best_fit": walk.values(walk.z[[walk.log_likelihood.argmax()], walk.held])[0],
            }
            for level, root in ROOTS.items():
                stretches = _stretches(walk, self.top, root)
                row |= {f"low_{level}": stretches[0][0], f"high_{level}": stretches[-1][1]}
            rows.append(row | {"unit": unit_of(self.result.setup.problem, walk.label)})
            findings += self._findings(walk, stretches)
        return Profiles(
            best_log_likelihood=float(self.top + self.prior.log_allowed_mass),
            findings=findings,
            columns={key: np.array([row[key] for row in rows]) for key in rows[0]},
            points={walk.label: self._points(walk) for walk in self.walks},
        )

    def _walk(self) -> bool:
        """Whether every profile settled. One that passes the maximum has found a better one, for all of them."""
        for _ in range(_MAX_ROUNDS):
            num_moving = sum([walk.step(self.top) for walk in self.walks])
            self.context.progress("Profiling", len(self.walks) - num_moving, len(self.walks))
            highest = max(self.walks, key=lambda walk: walk.log_likelihood.max())
            index = highest.log_likelihood.argmax()
            if highest.log_likelihood[index] > self.top + NOTABLE:
                self.best, self.top = highest.z[index, : self.prior.dimension], highest.log_likelihood[index]
                self._maximise(self.best[None])
                for walk in self.walks:
                    walk.include(self.best)
            elif not num_moving:
                return all(walk.is_complete(self.top) for walk in self.walks)
        return False

    def _outermost(self, walk: Walk) -> Floats:
        """The first and last points within the 95% interval, or at its ends."""
        roots = walk.roots(self.top)
        return walk.z[np.flatnonzero(roots <= max(ROOTS[95] + 0.01, roots.min()))[[0, -1]], : self.prior.dimension]

    def _points(self, walk: Walk) -> Columns:
        z, scores = (x[np.isfinite(walk.log_likelihood)] for x in (walk.z, walk.log_likelihood))
        parameters = {f"at_{name}": x for name, x in self.prior.reported(self.prior.values(z)).items()}
        return {
            "value": walk.values(z[:, walk.held]),
            "log_likelihood": scores + self.prior.log_allowed_mass,
            **parameters,
        }

    def _findings(self, walk: Walk, stretches: list[tuple[float, float]]) -> list[Finding]:
        name, findings, is_open = walk.label, [], np.isinf([stretches[0][0], stretches[-1][1]])
        if is_open.any():
            sides = " or ".join(np.array(["lower", "upper"])[is_open])
            reached = " and ".join(f"{x:.3g}" for x in self._points(walk)["value"][[0, -1]][is_open])
            message = (
                f"The readings set no {sides} limit on {name}: it fits as far as {reached}, where the priors, the "
                "model or the search end. Any such limit in the posterior comes from the priors."
            )
            findings.append(Finding("unidentified", message))
        if edges := sorted({edge for z in self._outermost(walk)[~is_open] for edge in self._held_back(z)} - {name}):
            message = (
                f"At an end of the interval of {name}, {listing(edges)} is held at the edge of its prior, which "
                "narrows the interval. Widen that prior, unless the edge is a physical limit."
            )
            findings.append(Finding("prior_cuts", message))
        if len(stretches) > 1:
            parts = listing(f"{low:.4g} to {high:.4g}" for low, high in stretches)
            findings.append(Finding("modes", f"The 95% region of {name} is in parts: {parts}. Quote each."))
        return findings

    def _held_back(self, z: Floats) -> Iterator[str]:
        """The parameters at a bound that the user set, if the likelihood is still rising towards it."""
        specs = [unknown.spec for unknown in self.prior.unknowns.values() for _ in unknown.labels]
        for axis, spec in enumerate(specs):
            if abs(z[axis]) > _AT_EDGE and spec and is_bounded(spec, "upper" if z[axis] > 0 else "lower"):
                points = np.array([z, z, z])
                points[:2, axis] = np.sign(z[axis]) * np.array([_NEAR_EDGE, abs(z[axis]) + 2])
                within, farther, here = self.target.log_likelihood(points)
                if within < here - 4 * NOTABLE < farther:
                    yield self.prior.labels[axis]

    def _cautions(self, is_settled: bool) -> list[Finding]:
        applies = {
            "not_converged": not is_settled,
            "accuracy": not self.is_accurate,
            "interpolated": self.target.runs and self.target.runs.is_closed,
            "pooled": self.prior.is_pooled,
            "whole_numbers": self.prior.discrete,
        }
        return [Finding(kind, message) for kind, message in _CAUTIONS.items() if applies[kind]]


def _stretches(walk: Walk, top: float, root: float) -> list[tuple[float, float]]:
    """Where the profile lies within the level. An end is infinite if no point beyond it lies outside."""
    along, roots = walk.z[:, walk.held], walk.roots(top)
    is_inside, ends = np.r_[False, roots <= max(root, roots.min()), False], []
    for number, i in enumerate(np.flatnonzero(np.diff(is_inside))):
        inner, outer = (i - 1, i) if number % 2 else (i, i - 1)
        if np.isfinite(roots[outer:] if number % 2 else roots[: outer + 1]).any():
            share = (root - roots[inner]) / (roots[outer] - roots[inner])
            ends.append(float(walk.values(along[[inner]] + share * (along[outer] - along[inner]))[0]))
        else:
            ends.append(np.inf if number % 2 else -np.inf)
    return list(zip(ends[::2], ends[1::2], strict=True))
