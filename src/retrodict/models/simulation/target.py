"""The posterior of a simulator: how slow it is, the runs already made, and what failed."""

import copy
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from retrodict.core import plain
from retrodict.core.context import Context
from retrodict.core.engine import Draws
from retrodict.core.finding import Finding
from retrodict.core.model import Forward
from retrodict.core.prior import Values, take
from retrodict.core.runs import Runs
from retrodict.core.setup import Setup
from retrodict.core.target import Review, Target
from retrodict.errors import ProblemError
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.models.simulation.arguments import Layout, Plan
from retrodict.models.simulation.outages import outage_error
from retrodict.models.simulation.repeats import Change, first_change
from retrodict.models.simulation.store import SLOW_SECONDS
from retrodict.models.simulation.witness import TOLERANCE, witness_of

if TYPE_CHECKING:
    from retrodict.models.simulation.model import Simulator

MAX_OFFERED = 4000
MAX_OFFERED_NUMBERS = 2**24
WARM_UP_SECONDS = 2.0
"""A first run that takes less may owe its time to imports and caches, so a second is timed too."""
MAX_TIMED = 8
MAX_REFITS = 2
REVIEWED_DRAWS = 4000


class SimulatorTarget(Target):
    def __init__(self, model: "Simulator", setup: Setup, context: Context) -> None:
        super().__init__(setup, context)
        if not self.likelihood.probes:
            raise ProblemError(
                f"Nothing uses the model's output {model.outputs[0]}. Observe it, as in "
                f"'y ~ normal({model.outputs[0]}, sd)', or list the names that you use in [model] outputs."
            )
        self.model, self._pool, self._store = model, model.pool(context), model.store(context)
        self._arrangement = model.arrangement(self.likelihood.probes, setup)
        self._unknowns = [self.prior.unknowns[name] for name in sorted(model.parameters)]
        self._width = sum(len(unknown.labels) for unknown in self._unknowns)
        self._num_noted = self._num_refits = 0
        self._timed = np.empty((0, self.dimension))
        self._use(self._first_layout())
        self._horizon = self._store.horizon(context.checkpoint.key, fresh=context.fresh)
        if context.checkpoint.resumed and not any(self.bench.shelves.values()):
            # What the checkpoint holds rests on runs that the model no longer gives.
            context.checkpoint.stages.clear()
            context.tally.clear()
            self._use(self._first_layout())
        elif context.checkpoint.resumed:
            self.bench.recall_failures(since=self._horizon)

    def _use(self, layout: Layout) -> None:
        self.plan = Plan(self.model.arguments, self.likelihood.probes, self.prior, layout)
        self.bench = self.model.bench(self.plan, self._pool, is_for_fit=True)

    def _central_draws(self) -> Floats:
        """Near the middle of the prior, where a run is most likely to work and to be of use later."""
        candidates = self.prior.sample(np.random.default_rng(0), 4 * MAX_TIMED)
        return candidates[np.argsort(np.linalg.norm(candidates[:, self.model_axes], axis=1), kind="stable")[::4]]

    def _first_layout(self) -> Layout:
        if self._arrangement.is_plain:
            return self._arrangement.compact()
        return self._layout_at(self._central_draws(), self.context, is_posterior=False)

    def _layout_at(self, z: Floats, context: Context, *, is_posterior: bool) -> Layout:
        def settle(_: Generator) -> plain.State:
            probes, values = self.likelihood.probes, self.prior.values(z)
            comparison = self.model.comparison(probes, self.prior, self._pool, values, is_posterior=is_posterior)
            layout = self._arrangement.settle(comparison)
            count = -(-comparison.num_runs // len(self._arrangement.compact().tables))
            context.tally.update(runs=count, trial_runs=count)
            return vars(layout)

        return Layout(**context.once("layout", settle))

    @property
    def forward(self) -> Forward:  # type: ignore[override]
        return self._run

    def _run(self, values: Values, xp: Namespace) -> list[Array]:
        if self._num_noted < MAX_OFFERED:
            with self.bench.lock:
                points = self._flat(values)[: MAX_OFFERED - self._num_noted]
                self._store.add_points(points)
                self._num_noted += len(points)
        return self.bench.run(values)

    def _flat(self, values: Values) -> Floats:
        count = max(map(len, values.values()), default=1)
        return np.column_stack([np.empty((count, 0)), *(values[unknown.name] for unknown in self._unknowns)])

    def _named(self, points: Floats) -> Values:
        parts = np.split(points, np.cumsum([len(unknown.labels) for unknown in self._unknowns], dtype=int), axis=1)
        return {u.name: part[:, 0] if u.is_number else part for u, part in zip(self._unknowns, parts, strict=False)}

    def stored_runs(self) -> Runs:
        """Those from before this fit, and those that timed the model, but none that this fit went on to make."""
        with self.bench.lock:
            points = np.unique(self._store.points(self._width), axis=0)
        if not self._width:
            return Runs({}, np.empty((0, self.likelihood.num_terms)))
        most = min(MAX_OFFERED, max(1, MAX_OFFERED_NUMBERS // self.plan.needed.size))
        parts = np.array_split(points, len(points) // most + 1)
        known = np.concatenate(
            [part[self.bench.stored(self._named(part), self._horizon)[0]] for part in parts if len(part)] or [points]
        )
        known = known[:: len(known) // (most + 1) + 1]
        values = self._named(np.unique(np.concatenate([known, self._flat(self.prior.values(self._timed))]), axis=0))
        count = max(map(len, values.values()), default=0)
        if not count:
            return Runs(values, np.empty((0, self.likelihood.num_terms)))
        found, probed = self.bench.stored(values, None)
        return Runs(take(values, found), self.likelihood.predictions(values, probed, count)[found])

    def measure_slow(self) -> bool:
        """If no run has been made, time one or two. They count, and their times are stored, so the answer stays."""

        def measure(rng: Generator) -> plain.State:
            if self.context.tally["runs"] > self.context.tally["trial_runs"]:
                return {"slow": self.bench.usual_seconds() > SLOW_SECONDS, "z": self._timed}
            times: list[float] = []
            z = self._central_draws()
            for count in range(1, len(z) + 1):
                worked = not np.isnan(self.predict(z[count - 1 : count])).any()
                if worked or self.bench.seconds > WARM_UP_SECONDS:
                    times.append(self.bench.seconds)
                if times and (len(times) == 2 or not SLOW_SECONDS < times[0] < WARM_UP_SECONDS):
                    break
            return {"slow": min(times, default=self.bench.seconds) > SLOW_SECONDS, "z": z[:count]}

        measured = self.context.once("run time", measure)
        self._timed = measured["z"]
        return bool(measured["slow"])

    def failure_example(self) -> str:
        return self.bench.failures.example()

    def review(self, draws: Draws, context: Context) -> Review:
        """Whether the tables and the failures hold where the posterior lies, and the model has stayed the same."""
        if not all(self.bench.shelves.values()):  # Gradients are followed without making a run.
            self.bench.run(self.prior.values(draws.flat[:1]))
        if context.runs_left > 1 and max(map(len, self.bench.shelves.values())) > 1 and (change := self._change()):
            if change.fails:
                raise outage_error(change.message)
            message = (
                f"The model changed during the fit: {change.message}. Leave its files alone while it runs, and fit "
                "again. If its runs write to the same file, give each its own folder, or use --workers 1."
            )
            return Review(converged=False, findings=[Finding("not_converged", message)])
        if refit := self._refit(draws, context):
            return refit
        self.model.witness = self.model.witness or witness_of(self.bench)
        findings, details = self._failures(draws, context)
        if path := self._pool.sharing.shared_path:
            message = (
                f"Runs were made one at a time, since they all write {path}. To make them side by side, give each its "
                "own folder, as with tempfile.TemporaryDirectory()."
            )
            findings += [Finding("serial_runs", message)] if context.workers > 1 or self._pool.remote else []
        return Review(findings=findings, details=details, num_reused_runs=self.bench.num_reused)

    def _change(self) -> Change | None:
        """The first run shows an edit since. A later one, made beside others, shows runs that disturb each other."""
        self.count_runs(np.zeros(2, bool))
        runs = [run for shelf in self.bench.shelves.values() for run in shelf.samples(2)]
        return first_change(self._pool, runs, TOLERANCE)

    def _refit(self, draws: Draws, context: Context) -> Review | None:
        again = copy.copy(self)
        again._num_refits += 1
        if not self._arrangement.is_plain:
            layout = self._layout_at(draws.some(MAX_TIMED), context, is_posterior=True)
            if not layout.is_compact and plain.fingerprint(layout.tables) != plain.fingerprint(self.plan.layout.tables):
                again._use(layout)
        if again.plan is self.plan and not self.bench.outages.any_recovers(self.bench.failures.seen):
            return None
        if self._num_refits == MAX_REFITS:
            message = "Runs that failed work when repeated, so chance has shaped the posterior. Mend what fails."
            return Review(converged=False, findings=[Finding("not_converged", message)])
        again.bench.failures.seen.clear()
        context.tally["failed_runs"] = 0
        return Review(converged=False, refined=again)

    def _failures(self, draws: Draws, context: Context) -> tuple[list[Finding], plain.State]:
        num_failed, failures = context.tally["failed_runs"], self.bench.failures
        if not num_failed:
            return [], {}
        values = self.prior.values(draws.flat[:: len(draws.flat) // REVIEWED_DRAWS + 1])
        num_near = failures.num_bordering([self.plan.rows(values, group) for group in self.plan.groups])
        consequence = (
            "Failed runs border the posterior, so it may be cut short there. Make the model work in that region, or "
            "rule the region out with the priors or `require` if it is impossible."
            if num_near
            else "They lie far from the posterior; narrower priors would avoid them."
        )
        message = (
            f"{num_failed:,} of {context.tally['runs']:,} model runs failed and were given no probability. "
            f"{consequence} {failures.example()}"
        )
        return [Finding("failed_runs", message)], {
            "failed_runs": num_failed,
            "failures_border_posterior": bool(num_near),
        }
