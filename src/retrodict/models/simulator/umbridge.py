"""A model that a UM-Bridge server runs."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from retrodict.errors import ProblemError, choices, listing
from retrodict.inference.model import Model, Scope, Traits
from retrodict.language.functions import is_text
from retrodict.language.parser import NAME
from retrodict.likelihood.signature import Probe, Signature
from retrodict.models.simulator.arguments import Arguments
from retrodict.models.simulator.function import DEFAULT_OUTPUT
from retrodict.models.simulator.model import SimulatorModel, SimulatorSettings
from retrodict.models.simulator.rows.layout import LayoutPlanner
from retrodict.models.simulator.server import ENTRY, Client, ServedModel
from retrodict.models.simulator.workers.job import RunFailure
from retrodict.numerics.rows import Columns, distinct_rows, members
from retrodict.problem.problem import Problem
from retrodict.problem.settings import as_tuple, from_mapping
from retrodict.runtime.context import Context
from retrodict.runtime.serialisation import State, fingerprint

_VALUE = re.compile(rf"(?>{NAME.pattern})(?!\s*(?:\(|=(?!=)))")  # Not a function, as in gamma(2, 1), or a keyword.
_USE_INDEX = 'Name the column that holds each row\'s entry, counted from 0, as in index = "sensor" under [model].'


@dataclass(frozen=True, kw_only=True)
class UmBridgeSettings(SimulatorSettings):
    url: str
    name: str | None = None
    inputs: str | Sequence[str] | None = None
    outputs: str | Sequence[str] = DEFAULT_OUTPUT
    config: Mapping[str, Any] = field(default_factory=dict)
    index: str | None = None


def umbridge_model(problem: Problem, stored: Signature | None) -> Model:
    """The server is asked for its sizes at once, so that a mismatch costs no run."""
    settings = from_mapping(UmBridgeSettings, problem.model, "[model]")
    outputs, conditions = as_tuple(settings.outputs), as_tuple(settings.conditions)
    settings.check(outputs)
    _check(settings, problem)
    name, input_sizes, vector_sizes = _ask_server(settings, conditions)
    inputs = _default_inputs(problem) if settings.inputs is None else as_tuple(settings.inputs)
    known = [*problem.parameters, *problem.define, *conditions]
    if stray := [word for word in inputs if word not in known]:
        raise ProblemError(
            f"[model] inputs: {stray[0]!r} is not a parameter, a definition or a condition.{choices(stray[0], known)}"
        )
    sizes = _output_sizes(outputs, vector_sizes)
    is_fixed = vector_sizes[0] is not None
    if settings.index and not is_fixed:
        raise ProblemError(
            "[model] index is for outputs of a fixed length, but these follow the conditions. Remove it."
        )
    sent = [ENTRY] if is_fixed else [word for word in conditions if word not in inputs]
    arguments = Arguments(problem, outputs, sent, inputs)
    if (count := sum(math.prod(arguments.shapes.get(word, ())) for word in inputs)) != sum(input_sizes):
        raise ProblemError(
            f"[model]: the server takes {sum(input_sizes):,} numbers, but {listing(inputs) or 'the inputs'} give "
            f'{count:,}. List what it takes in its own order, as in inputs = ["k", "c"].'
        )
    # Not the address: a server may come back on another node, and stored runs are confirmed before they are used.
    digest = fingerprint([name, settings.config, inputs, sizes, str(settings.version)])
    code = ServedModel(
        settings.url, name, settings.config, inputs, input_sizes, sizes, digest=digest, timeout=settings.timeout
    )
    traits = Traits(
        runs_user_code=True, answers_anywhere=False, description=f"The model {name} was run through UM-Bridge."
    )
    if not sizes:
        return SimulatorModel(
            signature=arguments.signature, code=code, arguments=arguments, rows=settings.rows, traits=traits
        )
    placing = tuple(dict.fromkeys([*conditions, *filter(None, [settings.index]), *arguments.splitting]))
    return FixedOutputs(
        signature=replace(arguments.signature, conditions=placing),
        code=code,
        arguments=arguments,
        rows="distinct",
        traits=traits,
        sizes=dict(zip(outputs, sizes, strict=True)),
        index=settings.index,
    )


def _check(settings: UmBridgeSettings, problem: Problem) -> None:
    try:
        parts = urlsplit(settings.url)
        is_plain = parts.hostname and parts.port != 0 and not (parts.username or parts.query or parts.fragment)
        is_valid = parts.scheme in ("http", "https") and is_plain and settings.url.isascii() and " " not in settings.url
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ProblemError('[model] url must be a plain address with no password, such as "http://localhost:4242".')
    if settings.files:
        raise ProblemError("[model] files does not apply to a server. Set `version` anew when its model changes.")
    try:
        json.dumps(settings.config, allow_nan=False)
    except (TypeError, ValueError):
        raise ProblemError("[model] config may hold only text, finite numbers, lists and tables. Correct it.") from None
    for word in filter(None, [*as_tuple(settings.conditions), settings.index]):
        if word in (*problem.parameters, *settings.config):
            raise ProblemError(f"[model]: {word} is named as a column, but is a parameter or in config. Keep one.")


def _ask_server(settings: UmBridgeSettings, conditions: Sequence[str]) -> tuple[str, tuple[int, ...], list[int | None]]:
    """The model's name, and the sizes of its vectors. An output's is None if it follows the conditions."""
    try:
        with closing(Client(settings.url)) as client:
            served = list(map(str, client.ask("Info", "models")))
            if (name := settings.name or (served[0] if len(served) == 1 else "")) not in served:
                raise ProblemError(f"[model] name must be that of a model at {settings.url}.{choices(name, served)}")
            if not client.ask("ModelInfo", "support", {"name": name}).get("Evaluate"):
                raise RunFailure(f"the server cannot evaluate {name}")

            def sizes(side: str, num_rows: int) -> list[int]:
                config = {**settings.config, **dict.fromkeys(conditions, [1.0, 2.0][:num_rows])}
                return list(
                    map(int, client.ask(f"{side.title()}Sizes", f"{side}Sizes", {"name": name, "config": config}))
                )

            inputs, one, two = sizes("input", 2), sizes("output", 1), sizes("output", 2)
    except ProblemError:
        raise
    except (RunFailure, TypeError, ValueError, AttributeError) as error:
        reason = error if isinstance(error, RunFailure) else "its answers do not follow UM-Bridge's protocol"
        raise ProblemError(f"[model] url {settings.url}: {reason}. Start the server, or correct the address.") from None
    if not one or min(one) < 1 or (one != two and (set(one), set(two)) != ({1}, {2})):
        raise ProblemError(
            f"[model]: {name} must give vectors of fixed lengths, or each with an entry for each condition."
        )
    return name, tuple(inputs), [size if one == two else None for size in one]


def _default_inputs(problem: Problem) -> tuple[str, ...]:
    """The parameters in their order, but for those that `observe` or a prior uses, such as a noise level."""
    texts = [text.partition("~")[2] for data in problem.data for text in as_tuple(data.observe)]
    texts += [parameter.prior for parameter in problem.parameters.values()]
    used = {word for text in (*texts, *problem.reaching(texts).define.values()) for word in _VALUE.findall(str(text))}
    return tuple(name for name in problem.parameters if name not in used)


def _output_sizes(outputs: Sequence[str], vector_sizes: Sequence[int | None]) -> tuple[int, ...] | None:
    """A name for each vector, or for each single number."""
    sizes = tuple(filter(None, vector_sizes))
    if len(outputs) == len(vector_sizes):
        return sizes or None
    if len(outputs) == sum(sizes):
        return (1,) * len(outputs)
    raise ProblemError(
        f"[model] outputs has {len(outputs)} names, but the server gives {len(vector_sizes)} vectors"
        f"{f' with {sum(sizes):,} numbers in all. Name each vector, or each number.' if sizes else '. Name each.'}"
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class FixedOutputs(SimulatorModel):
    """The server takes no conditions, so each row that is asked for must be matched to an entry of a vector."""

    sizes: Mapping[str, int]
    index: str | None

    def _planner(self, probes: Sequence[Probe], scope: Scope, state: State, context: Context) -> LayoutPlanner:
        placed = [replace(probe, points={**probe.points, ENTRY: 1.0 * self._entries(probe, scope)}) for probe in probes]
        return super()._planner(placed, scope, state, context)

    def _entries(self, probe: Probe, scope: Scope) -> np.ndarray:
        if (size := self.sizes[probe.output]) == 1:
            return np.zeros(probe.size)
        if not self.index:
            return self._in_order(probe, scope, size)
        entries = probe.points[self.index]
        if len(wrong := np.arange(probe.size) if is_text(entries) else np.flatnonzero(~np.isin(entries, range(size)))):
            raise ProblemError(
                f"{probe.locate(wrong[0])}: {self.index} is {entries[wrong[0]]}, but {probe.output} has the entries 0 "
                f"to {size - 1}. Correct it."
            )
        return entries

    def _in_order(self, probe: Probe, scope: Scope, size: int) -> np.ndarray:
        """Within each run, the entries stand for the tables' distinct conditions in turn, or else for their rows."""
        users = [o for o in scope.likelihood.observations if any(p.output == probe.output for p in o.probes.values())]
        names, blocks = self.signature.conditions, {o.block: scope.datasets[o.block] for o in users}
        tables = [(d.columns, len(d.rows)) for d in blocks.values() if set(names) <= set(d.columns)]
        count = sum(length for _, length in tables)
        distinct, places = distinct_rows([*tables, (probe.points, probe.size)], names)
        own = np.concatenate([np.zeros(0, int), *places[:-1]])
        num_distinct = own.max(initial=-1) + 1
        if (entries := self._within_runs(distinct, np.arange(num_distinct), size)) is not None:
            if (places[-1] < num_distinct).all():
                return entries[places[-1]]
        elif (entries := self._within_runs(distinct, own, size)) is None:
            raise ProblemError(
                f"The server gives {size:,} numbers for {probe.output}, but the tables that use it have {count:,} rows"
                f"{', in all their runs' if self.arguments.splitting else ''}. {_USE_INDEX}"
            )
        elif o := next((o for o in users if probe in o.probes.values()), None):
            rows = sum(len(d.rows) for block, d in blocks.items() if block < o.block) + np.asarray(o.row_set.index)
            if len(tables) == len(blocks) and np.array_equal(own[rows], places[-1]):
                return entries[rows]
        raise ProblemError(f"{probe.place}: the server gives {probe.output} only at the rows of the data. {_USE_INDEX}")

    def _within_runs(self, distinct: Columns, rows: np.ndarray, size: int) -> np.ndarray | None:
        """Each row's place among those of its run, if every run has `size` of them."""
        splitting = self.arguments.splitting
        runs = members(
            distinct_rows([({name: distinct[name][rows] for name in splitting}, len(rows))], splitting)[1][0]
        )
        if {len(own) for own in runs.values()} != {size}:
            return None
        return np.argsort(np.concatenate(list(runs.values()))) % size
