"""The files of a PEtab problem (Schmiester et al. 2021), of version 1 or 2, in one form."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from retrodict.errors import ProblemError, did_you_mean, located
from retrodict.extras import require
from retrodict.importers.mathematics import from_formula, number
from retrodict.importers.petab_priors import stated_prior
from retrodict.importers.sbml import SbmlModel, read_sbml
from retrodict.language.tree import Name, Node, names_in, substitute
from retrodict.problem.problem import MAX_FILE_BYTES, Parameter
from retrodict.problem.settings import as_tuple
from retrodict.tables import read_table, read_text

Changes = Mapping[str, Node | None]
"""The new value of each target. None puts a parameter back to the model's own."""


@dataclass(frozen=True)
class Experiment:
    rest: Changes | None = None
    """For its pre-equilibration, if it has one."""
    periods: Sequence[tuple[float, Changes]] = ((0.0, {}),)


@dataclass(frozen=True)
class Observable:
    formula: Node
    noise: Node
    distribution: str
    transformation: str
    placeholders: Sequence[str]
    noise_placeholders: Sequence[str]


@dataclass(frozen=True)
class Measurement:
    observable: str
    experiment: str
    time: float
    value: float
    overrides: Mapping[str, Node]
    """By placeholder."""


@dataclass(frozen=True)
class Study:
    """A model, and what PEtab adds to it."""

    model: SbmlModel
    estimated: dict[str, Parameter] = field(default_factory=dict)
    fixed: dict[str, float] = field(default_factory=dict)
    experiments: dict[str, Experiment] = field(default_factory=lambda: {"": Experiment()})
    observables: dict[str, Observable] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)


class _Row(dict[str, str]):
    """A cell that is absent is empty."""

    def __missing__(self, key: str) -> str:
        return ""

    def number(self, key: str, default: float | None = None) -> float:
        try:
            return default if default is not None and not self[key] else float(self[key])
        except ValueError:
            raise ProblemError(f"Its {key} is {self[key]!r}, not a number. Correct it.") from None


def read_petab(path: Path) -> Study:
    return _Reader(path).study()


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, stated = path, _yaml(path)
        version = str(stated.get("format_version", "")).partition(".")[0]
        self.is_first_version = version == "1"
        with located(str(path)):
            if version not in ("1", "2"):
                raise ProblemError("This is no PEtab problem of version 1 or 2. Give it a format_version.")
            extensions = stated.get("extensions") or {}
            for name in extensions if isinstance(extensions, dict) else as_tuple(extensions):
                raise ProblemError(f"The PEtab extension {name!r} is not supported. Remove it.")
            problems = stated.get("problems", [{}])
            if not (isinstance(problems, list) and len(problems) == 1 and isinstance(problems[0], dict)):
                raise ProblemError("Its `problems` must list one problem, with one model. Import each by itself.")
            self.files = {"parameter_files": stated.get("parameter_file"), **stated, **problems[0]}
            self.model_path = self._model_path()
        self.aliases: dict[Node, Node] = {
            Name(row["petabEntityId"]): Name(row["modelEntityId"])
            for _, row in self._rows("mapping_files", "petabEntityId")
            if row["modelEntityId"]
        }
        self.formula = cache(lambda text: substitute(from_formula(text), self.aliases))

    def study(self) -> Study:
        study = Study(read_sbml(self.model_path), experiments={})
        for place, row in self._rows("parameter_files", "parameterId", "estimate"):
            with located(place):
                self._add_parameter(study, row)
        for place, row in self._rows("observable_files", "observableId", "observableFormula", "noiseFormula"):
            with located(place):
                _add_once(study.observables, row["observableId"], self._observable(row))
        conditions = self._conditions(study.model)
        stated = self._experiments(conditions)
        for place, row in self._rows("measurement_files", "observableId", "time", "measurement"):
            with located(place):
                name = self._experiment_of(row, conditions, stated)
                study.experiments[name] = stated[name]
                study.measurements.append(self._measurement(row, name, study))
        if not study.measurements:
            raise ProblemError(f"{self.path} has no measurements. List a table under measurement_files.")
        return study

    def _model_path(self) -> Path:
        models = self.files.get("model_files") or self.files.get("sbml_files") or []
        models = list(models.values()) if isinstance(models, dict) else as_tuple(models)
        if len(models) != 1:
            raise ProblemError(f"It names {len(models)} models, and only problems with one are supported.")
        model = models[0] if isinstance(models[0], dict) else {"language": "sbml", "location": models[0]}
        if model.get("language") != "sbml":
            raise ProblemError(f"Models in {model.get('language')!r} are not supported. Export the model as SBML.")
        return self.path.parent / str(model.get("location"))

    def _rows(self, key: str, *needed: str) -> Iterator[tuple[str, _Row]]:
        for file in as_tuple(self.files.get(key) or ()):
            table = read_table(self.path.parent / str(file), needed)
            headers = list(dict.fromkeys([*needed, *filter(None, table.headers)]))
            columns = [table.texts(header).tolist() for header in headers]
            for row, *cells in zip(table.rows, *columns, strict=True):
                yield f"{table.label}, row {row}", _Row(zip(headers, cells, strict=True))

    def _name(self, identifier: str) -> str:
        return names_in(self.aliases.get(Name(identifier), Name(identifier)))[0]

    def _add_parameter(self, study: Study, row: _Row) -> None:
        name, estimate = self._name(row["parameterId"]), row["estimate"].lower()
        if name in study.model.rules or name in study.model.species or name in (*study.estimated, *study.fixed):
            raise ProblemError(f"{name} is listed twice, or is a species or has a rule in the model. Remove it.")
        if estimate in ("0", "0.0", "false"):
            study.fixed[name] = row.number("nominalValue")
        elif estimate in ("1", "1.0", "true"):
            bounds = row.number("lowerBound", -math.inf), row.number("upperBound", math.inf)
            if self.is_first_version:
                kind, arguments = row["objectivePriorType"], row["objectivePriorParameters"]
            else:
                kind, arguments = row["priorDistribution"], row["priorParameters"]
            scale = row["parameterScale"] if self.is_first_version else ""
            prior, (low, high) = stated_prior(kind, arguments, scale or "lin", *bounds)
            nominal = row.number("nominalValue") if row["nominalValue"] else None
            is_inside = nominal is not None and low <= nominal <= high
            study.estimated[name] = Parameter(prior, start=nominal) if is_inside else Parameter(prior, nominal=nominal)
        else:
            raise ProblemError(f"Its estimate is {row['estimate']!r}. Write true or false, or in version 1, 1 or 0.")

    def _observable(self, row: _Row) -> Observable:
        formula, noise = self.formula(row["observableFormula"]), self.formula(row["noiseFormula"])
        transformation, _, distribution = (row["noiseDistribution"] or "normal").rpartition("-")
        transformation = transformation or (self.is_first_version and row["observableTransformation"]) or "lin"
        if distribution not in ("normal", "laplace") or transformation not in ("lin", "log", "log10"):
            raise ProblemError(f"{distribution} noise on the {transformation} scale is not supported. Correct it.")
        used = names_in(formula, noise)
        placeholders = [self._placeholders(row, kind, used) for kind in ("observable", "noise")]
        noise = substitute(noise, {Name(row["observableId"]): formula})
        return Observable(formula, noise, distribution, transformation, *placeholders)

    def _placeholders(self, row: _Row, kind: str, used: Sequence[str]) -> list[str]:
        """Version 1 does not list them, but numbers them in the formulas."""
        if not self.is_first_version:
            return _listed(row[f"{kind}Placeholders"])
        pattern = re.compile(rf"{kind}Parameter(\d{{1,3}})_{re.escape(row['observableId'])}")
        count = max((int(match[1]) for match in map(pattern.fullmatch, used) if match), default=0)
        return [f"{kind}Parameter{index + 1}_{row['observableId']}" for index in range(count)]

    def _conditions(self, model: SbmlModel) -> dict[str, dict[str, Node | None]]:
        found: dict[str, dict[str, Node | None]] = {}
        needed = ["conditionId"] if self.is_first_version else ["conditionId", "targetId", "targetValue"]
        for place, row in self._rows("condition_files", *needed):
            with located(place):
                changes = found.setdefault(row["conditionId"], {})
                cells = {key: cell for key, cell in row.items() if key not in ("conditionId", "conditionName")}
                for target, cell in cells.items() if self.is_first_version else [(row["targetId"], row["targetValue"])]:
                    if (name := self._name(target)) in model.rules:
                        raise ProblemError(f"{name} has an assignment rule, so no condition can set it. Remove one.")
                    if cell or not self.is_first_version:
                        _add_once(changes, name, self.formula(cell))
                    elif name not in model.species and name not in model.rates:  # A state keeps its value.
                        _add_once(changes, name, None)
        return found

    def _experiments(self, conditions: Mapping[str, Changes]) -> dict[str, Experiment]:
        periods: dict[str, dict[float, dict[str, Node | None]]] = {}
        for place, row in self._rows("experiment_files", "experimentId", "time"):
            with located(place):
                changes = periods.setdefault(row["experimentId"], {}).setdefault(row.number("time"), {})
                if not row.number("time") < math.inf:
                    raise ProblemError("A period cannot start at infinity. Give a time, or -inf.")
                for target, value in _one_of(conditions, row["conditionId"]).items() if row["conditionId"] else ():
                    _add_once(changes, target, value)
        found = {"": Experiment()}
        for name, own in periods.items():
            rest = own.pop(-math.inf, None)
            found[name] = Experiment(rest, sorted(own.items(), key=lambda period: period[0]) or Experiment().periods)
        return found

    def _experiment_of(self, row: _Row, conditions: Mapping[str, Changes], stated: dict[str, Experiment]) -> str:
        """Version 1 has no table of experiments, so they are added here."""
        if not self.is_first_version:
            _one_of(stated, row["experimentId"])
            return row["experimentId"]
        before, during = row["preequilibrationConditionId"], row["simulationConditionId"]
        if (name := f"{during} after {before}" if before else during) not in stated or not name:
            stated[name] = Experiment(
                _one_of(conditions, before) if before else None, [(0.0, _one_of(conditions, during))]
            )
        return name

    def _measurement(self, row: _Row, experiment: str, study: Study) -> Measurement:
        observable, time = _one_of(study.observables, row["observableId"]), row.number("time")
        overrides: dict[str, Node] = {}
        if not time >= (start := study.experiments[experiment].periods[0][0]):
            raise ProblemError(f"Its time, {time:g}, is before its experiment starts, at {start:g}. Correct one.")
        for kind, names in (("observable", observable.placeholders), ("noise", observable.noise_placeholders)):
            if len(cells := _listed(row[f"{kind}Parameters"])) != len(names) and (names or not self.is_first_version):
                raise ProblemError(
                    f"It has {len(cells)} {kind}Parameters for {len(names)} placeholders. Give one for each."
                )
            overrides |= {name: self._override(cell) for name, cell in zip(names, cells, strict=False)}
        return Measurement(row["observableId"], experiment, time, row.number("measurement", math.nan), overrides)

    def _override(self, cell: str) -> Node:
        try:
            return number(float(cell))
        except ValueError:
            return self.formula(cell)


def _yaml(path: Path) -> dict[str, Any]:
    require("Reading PEtab", "yaml")
    import yaml

    if len(text := read_text(path)) > MAX_FILE_BYTES:
        raise ProblemError(f"{path} is past the limit of 2 MB for a problem file. Is it the data, not the problem?")
    try:
        stated = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise ProblemError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    return stated if isinstance(stated, dict) else {}


def _listed(cell: str) -> list[str]:
    return [part.strip() for part in cell.split(";")] if cell else []


def _add_once(table: dict[str, Any], name: str, entry: Any) -> None:
    if name in table or not name:
        raise ProblemError(f"{name!r} is given twice. Keep one." if name else "It has no identifier. Fill it in.")
    table[name] = entry


def _one_of(table: Mapping[str, Any], name: str) -> Any:
    if name not in table:
        raise ProblemError(f"{name!r} is in no other table.{did_you_mean(name, table) or ' Add it.'}")
    return table[name]
