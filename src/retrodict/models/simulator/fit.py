"""One fit of a simulator: its tables, how slow it is, the runs already made, and the checks afterwards."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from retrodict.errors import ProblemError
from retrodict.inference.engine import Draws
from retrodict.inference.model import Failures, Prepared, Review, Scope
from retrodict.inference.parts import Gradient, Predictor, RunSource
from retrodict.inference.target import Target
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.models.simulator.arguments import Layout, Plan
from retrodict.models.simulator.cache.bench import Bench
from retrodict.models.simulator.cache.outages import outage_error
from retrodict.models.simulator.cache.witness import TOLERANCE, witness_of
from retrodict.models.simulator.rows.layout import Arrangement
from retrodict.models.simulator.simulator import Simulator, store_of
from retrodict.models.simulator.workers.job import SLOW_SECONDS
from retrodict.models.simulator.workers.repeats import first_change
from retrodict.priors.prior import Values, num_draws, take
from retrodict.problem.finding import Finding
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State, fingerprint

MAX_OFFERED, MAX_OFFERED_NUMBERS = 4000, 2**24
"""The most stored runs, and numbers in them, that an engine is offered to start from."""
WARM_UP_SECONDS = 2.0
"""A first run that takes less may owe its time to imports and caches, so a second is timed too."""
MAX_TIMED = 8
MAX_REFITS = 2
RUN_SECONDS = 1e-3
"""A guess for a function that is not slow."""


class SimulatorFit:
    """Raises ProblemError if nothing uses the model, or no table gives the right answer."""

    def __init__(self, simulator: Simulator, scope: Scope, context: Context) -> None:
        self.simulator, self.context, self.prior, self.likelihood = simulator, context, scope.prior, scope.likelihood
        if not self.likelihood.probes:
            output = simulator.arguments.outputs[0]
            raise ProblemError(
                f"Nothing uses the model's output {output}. Observe it, as in 'y ~ normal({output}, sd)', or list "
                "the names that you use in [model] outputs."
            )
        self._arrangement = Arrangement(simulator.arguments, simulator.rows, scope, self.likelihood.probes)
        self._unknowns = [self.prior.unknowns[name] for name in sorted(simulator.arguments.signature.parameters)]
        self._store, self._num_noted, self._num_refits = store_of(context), 0, 0
        self.bench = self._bench(self._first_layout())
        self._horizon = self._store.horizon(context.checkpoint.key, fresh=context.fresh)
        if context.checkpoint.resumed and not any(self.bench.shelves.values()):
            context.start_again()  # What the checkpoint holds rests on runs that the model no longer gives.
            self.bench = self._bench(self._first_layout())
        elif context.checkpoint.resumed:
            self.bench.recall_failures(since=self._horizon)

    def prepared(self) -> Prepared:
        return Prepared(self._target, review=self._review, failures=Failures(example=self.bench.failures.example))

    @cached_property
    def _target(self) -> Target:
        predictor = Predictor.of(self._forward, self.likelihood, self.context, seconds=RUN_SECONDS)
        target, timed = Target(self.prior, self.likelihood, predictor), np.empty((0, self.prior.dimension))
        if (is_slow := self.simulator.is_slow) is None:
            measured = self.context.once("run time", lambda _: self._time(target))
            is_slow, timed = measured["slow"], measured["z"]
        is_traced = all(self.bench.pool.batched(group.request) for group in self.bench.plan.groups)
        gradient = Gradient.of(self._forward, self.likelihood, is_large=True) if is_traced else None
        predictor = replace(predictor, is_slow=bool(is_slow), gpu=gradient and gradient.gpu)
        runs = RunSource(stored=lambda: self._stored_runs(timed))
        return replace(target, predictor=predictor, gradient=gradient, runs=runs)

    def _bench(self, layout: Layout) -> Bench:
        plan = Plan(self.simulator.arguments, self.likelihood.probes, self.prior, layout)
        return self.simulator.bench(plan, self.context, is_for_fit=True)

    def _central_draws(self) -> Floats:
        """Near the middle of the prior, where a run is most likely to work and to be of use later."""
        z = self.prior.sample(np.random.default_rng(0), 4 * MAX_TIMED)
        return z[np.argsort(np.linalg.norm(z[:, self.likelihood.model_axes], axis=1), kind="stable")[::4]]

    def _first_layout(self) -> Layout:
        if self._arrangement.is_plain:
            return self._arrangement.compact()
        return self._layout_at(self._central_draws(), self.context, is_posterior=False)

    def _layout_at(self, z: Floats, context: Context, *, is_posterior: bool) -> Layout:
        def settle(_: Generator) -> State:
            probes, values = self.likelihood.probes, self.prior.values(z)
            comparison = self.simulator.comparison(probes, self.prior, values, self.context, is_posterior=is_posterior)
            layout = self._arrangement.settle(comparison)
            context.tally["runs"] += -(-comparison.num_runs // len(self._arrangement.compact().tables))
            return vars(layout)

        return Layout(**context.once("layout", settle))

    def _forward(self, values: Values, xp: Namespace) -> list[Array]:
        plan = self.bench.plan
        if xp is not np:
            traced = [(self.bench.pool.batched(group.request), plan.rows(values, group, xp)) for group in plan.groups]
            return plan.answers([xp.stack(list(map(function.one, rows))) for function, rows in traced if function], xp)
        if self._num_noted < MAX_OFFERED:
            with self.bench.lock:
                self._store.add_points(points := self._flat(values)[: MAX_OFFERED - self._num_noted])
                self._num_noted += len(points)
        return self.bench.run(values)

    def _flat(self, values: Values) -> Floats:
        return np.column_stack([np.empty((num_draws(values), 0)), *(values[each.name] for each in self._unknowns)])

    def _named(self, points: Floats) -> Values:
        parts = np.split(points, np.cumsum([len(unknown.labels) for unknown in self._unknowns], dtype=int), axis=1)
        return {u.name: part[:, 0] if u.is_number else part for u, part in zip(self._unknowns, parts, strict=False)}

    def _stored_runs(self, timed: Floats) -> tuple[Values, Floats]:
        """Those from before this fit, and those that timed the model, but none that this fit went on to make."""
        own = self._flat(self.prior.values(timed))
        with self.bench.lock:
            points = np.unique(self._store.points(own.shape[1]), axis=0)
        most = min(MAX_OFFERED, max(1, MAX_OFFERED_NUMBERS // self.bench.plan.needed.size))
        parts = [part for part in np.array_split(points, len(points) // most + 1) if part.size]
        known = np.concatenate([own[:0], *(x[self.bench.stored(self._named(x), self._horizon)[0]] for x in parts)])
        if not (points := np.unique(np.concatenate([known[:: len(known) // (most + 1) + 1], own]), axis=0)).size:
            return {}, np.empty((0, self.likelihood.num_terms))
        found, probed = self.bench.stored(values := self._named(points), None)
        return take(values, found), self.likelihood.predictions(values, probed, len(points))[found]

    def _time(self, target: Target) -> State:
        """Time one or two runs. They count, and their times are stored, so the answer stays."""
        times, z = list[float](), self._central_draws()
        if not len(target.model_axes):  # Its one run is counted when an engine asks for it.
            target.predictor.function(z[:1])
            return {"slow": self.bench.seconds > SLOW_SECONDS, "z": z[:1]}
        for count in range(1, len(z) + 1):
            worked = not np.isnan(target.predict(z[count - 1 : count])).any()
            if worked or self.bench.seconds > WARM_UP_SECONDS:
                times.append(self.bench.seconds)
            if times and (len(times) == 2 or not SLOW_SECONDS < times[0] < WARM_UP_SECONDS):
                break
        return {"slow": min(times, default=self.bench.seconds) > SLOW_SECONDS, "z": z[:count]}

    def _review(self, draws: Draws, context: Context) -> Review | Prepared:
        """Whether the model has stayed the same, and the tables and the failures hold where the posterior lies."""
        bench, findings = self.bench, self._changes(context)
        if not findings and (self._is_laid_out_anew(draws, context) or bench.outages.any_recovers(bench.failures.seen)):
            if (num_refits := self._num_refits + 1) <= MAX_REFITS:
                self._num_refits, context.tally["failed_runs"] = num_refits, 0
                bench.failures.seen.clear()
                return self.prepared()
            message = "Runs that failed work when repeated, so chance has shaped the posterior. Mend what fails."
            findings.append(Finding("not_converged", message))
        if (path := bench.pool.sharing.shared_path) and (context.workers > 1 or bench.pool.remote):
            message = (
                f"Runs were made one at a time, since they all write {path}. To make them side by side, give each its "
                "own folder, as with tempfile.TemporaryDirectory()."
            )
            findings.append(Finding("serial_runs", message))
        return Review(findings=findings, state=witness_of(bench), num_reused_runs=bench.num_reused)

    def _changes(self, context: Context) -> list[Finding]:
        """The first run shows an edit since. A later one, made beside others, shows runs that disturb each other."""
        shelves = self.bench.shelves.values()
        if context.runs_left < 2 or max(map(len, shelves)) < 2:
            return []
        context.count_runs(np.zeros(2, bool))
        if not (change := first_change(self.bench.pool, [run for s in shelves for run in s.samples(2)], TOLERANCE)):
            return []
        if change.fails:
            raise outage_error(change.message)
        message = (
            f"The model changed during the fit: {change.message}. Leave its files alone while it runs, and fit "
            "again. If its runs write to the same file, give each its own folder, or use --workers 1."
        )
        return [Finding("not_converged", message)]

    def _is_laid_out_anew(self, draws: Draws, context: Context) -> bool:
        if self._arrangement.is_plain:
            return False
        layout = self._layout_at(draws.some(MAX_TIMED), context, is_posterior=True)
        if layout.is_compact or fingerprint(layout.tables) == fingerprint(self.bench.plan.layout.tables):
            return False
        self.bench = self._bench(layout)
        return True
