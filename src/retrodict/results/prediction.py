"""The posterior predictive distribution at new conditions: the curve, and apart from it a new noisy reading."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.random import Generator

from retrodict.errors import ProblemError
from retrodict.inference.setup import Setup
from retrodict.language.arrays import Floats
from retrodict.language.functions import is_text
from retrodict.language.program import Program
from retrodict.language.tree import Apply, applications, names_in
from retrodict.likelihood.kriging import Kriging
from retrodict.likelihood.observation import Observation
from retrodict.likelihood.signature import Probe, RowSet
from retrodict.numerics.rows import Columns, joined, size_of, take, thinned
from retrodict.priors.prior import Values
from retrodict.problem.settings import check_type
from retrodict.results.conditions import conditions_for
from retrodict.results.groups import columns_of_groups, with_groups
from retrodict.results.quantities import Quantity, possible, quantities
from retrodict.results.result import Result
from retrodict.results.summary import describe
from retrodict.runtime.context import Context

_NUM_DRAWS, _NUM_SLOW_DRAWS = 4000, 100  # By default. Each draw costs a run of the model.
_BATCH_SIZE = 2**23  # Predicted numbers in memory at once.
_MAX_NUMBERS, _MIN_DRAWS = 2**26, 500  # Very many points get fewer draws, as far as the quantiles can bear.


@dataclass(frozen=True)
class Predicted:
    """Draws of one quantity, (draw, point)."""

    curve: Floats
    reading: Floats | None
    """None for an expression, and where the noise needs a column that was not given."""
    arguments: Sequence[Floats] = ()
    """Those of the noise given the old readings, where there is a reading."""


@dataclass(frozen=True, kw_only=True)
class Question:
    """What a user asks of a posterior; `Posterior.predict` explains each part."""

    table: Any
    conditions: Mapping[str, Any] = field(default_factory=dict)
    what: str | Sequence[str] | None = None
    num_draws: int | None = None
    new_groups: bool = False

    def __post_init__(self) -> None:
        check_type(self.num_draws, int | None, "The number of draws")
        if self.num_draws is not None and self.num_draws < 1:
            raise ProblemError(f"The number of draws is {self.num_draws}. Ask for 1 or more.")


def prepare(result: Result, question: Question, context: Context) -> tuple[Result, list[Quantity], Columns]:
    """The result with any new groups, the quantities to predict, and the conditions to predict them at."""
    setup, wanted = result.setup, quantities(result.setup, question.what)
    extra = columns_of_groups(setup.prior) if question.new_groups else []
    extra += [name for q in wanted if q.follows and q.follows.correlation for name in q.follows.correlation.columns]
    extra += [dataset.clock for dataset in setup.datasets[:1] if dataset.clock]
    columns = conditions_for(setup, wanted, question.table, question.conditions, extra)
    wanted = possible(wanted, columns, every=question.what is not None)
    return with_groups(result, columns, question.new_groups, context.rng("new groups")), wanted, columns


def predict_draws(
    result: Result, count: int, wanted: Sequence[Quantity], columns: Columns, context: Context, is_joint: bool = False
) -> dict[str, Predicted]:
    """The quantities at `count` of the result's draws and each row of `columns`. The model runs once for each draw.

    Under correlated noise, `is_joint` draws the new readings together. Otherwise each is right only by itself.
    """
    setup, values, size = result.setup, thinned(result.values, count), size_of(columns)
    row_sets = {quantity: _row_set(quantity, columns, size, setup) for quantity in wanted}
    probes = {q: row_set.probes(q.nodes, setup.signature, setup.prior) for q, row_set in row_sets.items()}
    old_readings = {q: readings for q in wanted if (readings := _old_readings(q, columns, size, setup, is_joint))}
    asked = [*probes.values(), *(old.probes for old in old_readings.values())]
    every_probe = [probe for some in asked for probe in some.values()]
    answers = setup.model.bind(every_probe, setup, result.state, context)(values, np) if every_probe else []
    answer_to = dict(zip(every_probe, answers, strict=True))

    def arguments(quantity: Quantity, row_set: RowSet, asked: Mapping[Apply, Probe]) -> list[Any]:
        program = Program(quantity.nodes, given=asked)
        return setup.prior.evaluate(program, values, row_set.columns, [answer_to[probe] for probe in asked.values()])

    predicted = {}
    for quantity, row_set in row_sets.items():
        arrays, rng = arguments(quantity, row_set, probes[quantity]), context.rng(quantity.name)
        complete = all(name in columns or name in quantity.defaults for name in quantity.columns(setup))
        found = _predicted(quantity, arrays, (count, size), complete, rng)
        if complete and (old := old_readings.get(quantity)):
            found = old.conditioned(found, values, arguments(quantity, old.row_set, old.probes), rng)
        predicted[quantity.name] = found
    return predicted


@dataclass(frozen=True, eq=False)
class _OldReadings:
    """The old readings that tell of the noise in new ones."""

    observation: Observation
    kriging: Kriging
    row_set: RowSet
    probes: Mapping[Apply, Probe]

    def conditioned(self, alone: Predicted, values: Values, at_old: list[Any], rng: Generator) -> Predicted:
        spec, (centre, sd) = self.observation.spec, alone.arguments
        with np.errstate(all="ignore"):
            scores = spec.bind(at_old, np).residual(self.row_set.columns[self.observation.name])
            scores = np.broadcast_to(scores, (len(centre), self.row_set.size))
            scores = scores if self.row_set.size == len(self.kriging.needed) else scores[:, self.kriging.needed]
            noise = self.kriging.given(values, scores, rng.standard_normal(centre.shape))
            reading = spec.bind([centre, sd], np).from_normal(noise.sample)
        return Predicted(alone.curve, reading, [centre + sd * noise.mean, sd * noise.sd])


def _old_readings(quantity: Quantity, columns: Columns, size: int, setup: Setup, is_joint: bool) -> _OldReadings | None:
    """None also where the new readings are not placed, and so count as far from the old."""
    o, known = quantity.follows, {**quantity.defaults, **columns}
    if not o or not o.correlation or not set(o.correlation.columns) <= set(known):
        return None
    places = {name: np.broadcast_to(known[name], size) for name in o.correlation.columns}
    kriging = Kriging(o.correlation, places, size, is_joint)
    if setup.model.traits.runs_user_code:  # It knows the data's own probes by their rows.
        return _OldReadings(o, kriging, o.row_set, o.probes)
    row_set = RowSet(o.row_set.place, take(o.row_set.columns, kriging.needed), len(kriging.needed))
    return _OldReadings(o, kriging, row_set, row_set.probes(quantity.nodes, setup.signature, setup.prior))


def num_prediction_draws(result: Result, asked: int | None) -> int:
    slow = result.setup.model.traits.runs_user_code and result.summary["slow_model"]
    return min(result.num_draws, asked or (_NUM_SLOW_DRAWS if slow else _NUM_DRAWS))


def predict_table(result: Result, question: Question, context: Context) -> dict[str, np.ndarray]:
    """A row for each quantity and point: the conditions, `quantity`, then `curve_*` and `reading_*` summaries."""
    result, wanted, columns = prepare(result, question, context)
    count, size = num_prediction_draws(result, question.num_draws), size_of(columns)
    in_one_piece = result.setup.model.traits.runs_user_code  # Its rows may depend on each other.
    if question.num_draws is None:
        count = min(count, max(_NUM_SLOW_DRAWS if in_one_piece else _MIN_DRAWS, _MAX_NUMBERS // size))
    step = size if in_one_piece else max(1, _BATCH_SIZE // count)
    parts: dict[str, list[dict[str, np.ndarray]]] = {quantity.name: [] for quantity in wanted}
    assumed = assumptions(wanted, columns)
    for start in range(0, size, step):
        context.progress("Predicting", start, size)
        some = take(columns, slice(start, start + step))
        for name, draws in predict_draws(result, count, wanted, some, context.within(f"{start}")).items():
            reading = np.full((1, draws.curve.shape[1]), np.nan) if draws.reading is None else draws.reading
            figures = {f"curve_{key}": x for key, x in describe(draws.curve).items()}
            figures |= {f"reading_{key}": x for key, x in describe(reading).items()}
            labels = {key: np.full(draws.curve.shape[1], x) for key, x in assumed[name].items()}
            parts[name].append(some | labels | figures)
    return joined(map(joined, parts.values()))


def assumptions(wanted: Sequence[Quantity], columns: Columns) -> dict[str, dict[str, Any]]:
    """What each quantity's rows must also say: the conditions that were taken from the data, and its name."""
    taken = {name: q.defaults[name] for q in wanted for name in q.needs if name not in columns}
    key = "predicted" if "quantity" in (*columns, *taken) else "quantity"
    return {
        q.name: {
            name: q.defaults[name] if name in q.needs else "" if is_text(x) else np.nan for name, x in taken.items()
        }
        | {key: q.name}
        for q in wanted
    }


def _predicted(
    quantity: Quantity, arrays: list[Any], shape: tuple[int, int], complete: bool, rng: Generator
) -> Predicted:
    if quantity.spec is None:
        return Predicted(np.broadcast_to(arrays[0], shape), None)
    with np.errstate(all="ignore"):
        noise = quantity.spec.bind(arrays, np)
        curve = np.broadcast_to(noise.curve, shape)
        if not complete:
            return Predicted(curve, None)
        return Predicted(curve, noise.sample(rng, shape), [np.broadcast_to(x, shape) for x in arrays])


def _row_set(quantity: Quantity, columns: Columns, size: int, setup: Setup) -> RowSet:
    """Refuses columns at which a field would be taken outside the box of its basis."""
    filled = {name: np.full(size, quantity.defaults.get(name, np.nan)) for name in quantity.columns(setup)}
    filled |= columns
    boxes = {name: unknown.basis.box for name, unknown in setup.prior.unknowns.items() if unknown.basis}
    for use in applications(quantity.nodes, boxes):
        if set(names_in(use)) <= set(filled) and not any(arg.children for arg in use.args):
            places = setup.prior.evaluate(Program(use.args), {}, filled)
            for x, (low, high) in zip(places, boxes[use.name], strict=True):
                if np.any((x < low - 1e-9 * (high - low)) | (x > high + 1e-9 * (high - low))):
                    raise ProblemError(
                        f"The field {use.name} was fitted from {low:g} to {high:g}. Predict within that."
                    )
    return RowSet(f"The prediction of {quantity.name}", filled, size)
