"""What the user states: unknowns, definitions, a model and data. Nothing is read or run here."""

import datetime
import itertools
import math
import numbers
import os
import pkgutil
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from retrodict.errors import ProblemError, choices, located
from retrodict.language.complex_numbers import IMAGINARY
from retrodict.language.indexing import Shape, index_names
from retrodict.language.parser import NAME, parse
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Name, Node, Number, is_call
from retrodict.problem.settings import as_tuple, check_keys, check_type, from_mapping
from retrodict.tables import read_text

MAX_FILE_BYTES = 2_000_000
IMPORTED = (".yaml", ".yml", ".xml", ".sbml")
MAX_UNKNOWNS, MAX_AXES, MAX_CORRELATED = 20_000, 8, 12


@dataclass(frozen=True)
class Parameter:
    """An unknown. `unit` is only a label, `start` a hint for the search, and `per` a column of groups.

    With a `shape` it is an array, each of whose elements has that prior. `nominal` is what `evaluate` takes in
    place of `start`, and may lie outside the prior.
    """

    prior: str
    _: KW_ONLY
    unit: str = ""
    start: float | None = None
    nominal: float | None = None
    per: str | None = None
    shape: int | Sequence[int] | None = None


class _Implied(Parameter):
    """An entry of an unknown correlation matrix, which no one declares."""


@dataclass(frozen=True, kw_only=True)
class Correlation:
    """Between the priors of parameters. `value` is an expression for two, or "lkj(eta)" for an unknown matrix."""

    between: Sequence[str]
    value: str | float

    def entries(self) -> dict[frozenset[str], str]:
        """For an unknown matrix, the parameter that holds each pair's correlation."""
        if not isinstance(self.value, str) or not is_call(parse(self.value), "lkj"):
            return {}
        return {frozenset((a, b)): f"corr_{a}_{b}" for a, b in itertools.combinations(self.between, 2)}


@dataclass(frozen=True, eq=False)
class StoredFile(os.PathLike[str]):
    """In place of a path in a stored posterior's problem: what was read from it, since the file may be gone."""

    name: str
    contents: Any

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class TableSource:
    """A table, as a path, a pattern or list of paths, a DataFrame or a mapping of arrays, and how to read it."""

    file: Any
    _: KW_ONLY
    columns: Mapping[str, str | int | Mapping[str, Any]] = field(default_factory=dict)
    where: str | None = None
    sheet: str | int | None = None
    table: int | None = None
    wide: Mapping[str, Any] | None = None
    matrix: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Data(TableSource):
    """Measurements, and how they scatter about the model: `Data(frame, observe="y ~ normal(a*x, 0.1)")`."""

    observe: str | Sequence[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Input(TableSource):
    """A measured series that expressions can call like a function."""

    over: str | Sequence[str]
    value: str
    interpolate: Literal["linear", "step"] = "linear"


@dataclass(frozen=True, eq=False, init=False)
class Problem:
    """An inverse problem, in the words of the problem file. Relative paths start from `folder`."""

    parameters: Mapping[str, Parameter]
    data: tuple[Data, ...]
    define: Mapping[str, str | float]
    model: Mapping[str, Any]
    inputs: Mapping[str, Input]
    require: tuple[str, ...]
    correlations: tuple[Correlation, ...]
    pinn: Mapping[str, Any]
    engine: Mapping[str, Any]
    units: Mapping[str, str]
    report: tuple[str, ...] | None
    """The definitions that results show. With None, all that they can."""
    title: str
    folder: Path

    def __init__(
        self,
        *,
        parameters: Mapping[str, Any] | None = None,
        data: Data | Mapping[str, Any] | Sequence[Data | Mapping[str, Any]] = (),
        define: Mapping[str, str | float] | None = None,
        model: Mapping[str, Any] | Callable[..., Any] | None = None,
        inputs: Mapping[str, Input | Mapping[str, Any]] | None = None,
        require: str | Sequence[str] = (),
        correlations: Correlation | Mapping[str, Any] | Sequence[Correlation | Mapping[str, Any]] = (),
        pinn: Mapping[str, Any] | None = None,
        engine: Mapping[str, Any] | str | None = None,
        units: Mapping[str, str] | None = None,
        report: Sequence[str] | None = None,
        title: str = "",
        folder: str | os.PathLike[str] = ".",
    ) -> None:
        check_type(title, str, "title")
        check_type(report, Sequence[str] | None, "report")
        check_type(units, Mapping[str, str] | None, "[units]")
        check_type(require, str | Sequence[str], "require")
        vars(self).update(
            parameters={name: _parameter(name, x) for name, x in _declared(_table(parameters, "[parameters]")).items()},
            data=tuple(_entry(Data, entry, f"[[data]] {i + 1}") for i, entry in enumerate(as_tuple(data))),
            define=_table(define, "[define]"),
            model=_table({"function": model} if callable(model) else model, "[model]"),
            inputs={
                name: _entry(Input, entry, f"[inputs.{name}]") for name, entry in _table(inputs, "[inputs]").items()
            },
            require=as_tuple(require),
            correlations=tuple(
                _entry(Correlation, entry, f"[[correlations]] {i}") for i, entry in enumerate(as_tuple(correlations), 1)
            ),
            pinn=_table(pinn, "[pinn]"),
            engine=_table({"name": engine} if isinstance(engine, str) else engine, "[engine]"),
            units=dict(units or {}),
            report=None if report is None else tuple(report),
            title=title,
            folder=Path(folder).absolute(),
        )
        for number, correlation in enumerate(self.correlations, 1):
            with located(f"[[correlations]] {number}"):
                vars(self)["parameters"] = {**self.parameters, **self._implied_by(correlation)}
        for name in self.report or ():
            if name not in self.define:
                raise ProblemError(f"report lists {name!r}, which is not under [define].{choices(name, self.define)}")
        self._check_names()
        self.definitions()
        self.functions()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Problem":
        """Read a problem file, a PEtab problem or an SBML model. No text in it is run as code."""
        path = Path(path)
        if path.suffix.lower() in IMPORTED:
            return pkgutil.resolve_name("retrodict.importers.translation:imported")(path)
        if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
            raise ProblemError(f"{path} is past the limit of 2 MB for a problem file. Is it the data, not the problem?")
        # Old line ends, and the no-break spaces that come with text pasted from a web page.
        text = re.sub("\r\n?", "\n", read_text(path)).replace("\xa0", " ")
        with located(str(path)):
            try:
                stated = tomllib.loads(text)
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                raise ProblemError(
                    f"This is not valid TOML: {error}{_line_at_fault(text, str(error))}. Text needs straight quotes, "
                    "decimals a point, and paths forward slashes."
                ) from None
            check_keys(stated, [key.name for key in fields(cls) if key.name != "folder"], "The problem")
            return cls(**stated, folder=path.parent)

    def reaching(self, texts: Sequence[Any]) -> "Problem":
        """With only the definitions that the texts use. Others may take an output at a place, as in u(run=2)."""
        pending, reached = list(texts), dict[str, str | float]()
        while pending:
            for name in set(NAME.findall(str(pending.pop()))) & set(self.define) - set(reached):
                reached[name] = self.define[name]
                pending.append(reached[name])
        return self.replace(define=dict(sorted(reached.items())), report=None)

    def replace(self, **changes: Any) -> "Problem":
        """A copy with whole sections swapped."""
        return replace(self, **changes)

    def stated(self) -> dict[str, Any]:
        """The problem as plain data, in the shape of its file. Functions and tables in memory become their names."""
        sections = {key.name: getattr(self, key.name) for key in fields(self) if key.name != "folder"}
        sections["parameters"] = _declared(self.parameters)
        return {
            key: _plain(section) for key, section in sections.items() if section or (key, section) == ("report", ())
        }

    def path(self, file: Any) -> Any:
        """Where a file that the problem names lies. A table in memory is returned as it is."""
        if not isinstance(file, str | os.PathLike):
            return file
        return self.folder / os.path.expanduser(file.replace("\\", "/") if isinstance(file, str) else file)

    @property
    def reported(self) -> list[str]:
        return [name for name in self.define if self.report is None or name in self.report]

    def definitions(self) -> dict[str, Node]:
        trees: dict[str, Node] = {}
        for name, entry in self.define.items():
            check_type(entry, str | float, f"[define] {name}")
            with located(f"[define] {name}"):
                trees[name] = parse(entry) if isinstance(entry, str) else Number(float(entry))
        return trees

    def prior_of(self, name: str) -> Node:
        with located(f"[parameters] {name}"):
            return parse(self.parameters[name].prior)

    def functions(self) -> dict[str, tuple[str, ...]]:
        """The argument names of each input, field, array and per-group parameter."""
        found = {name: as_tuple(series.over) for name, series in self.inputs.items()}
        found |= {name: index_names(shape) for name, shape in self.shapes().items()}
        for name, parameter in self.parameters.items():
            prior = self.prior_of(name)
            if is_call(prior, "field"):
                plain = prior.args[: len(prior.args) - len(prior.keywords)]
                found[name] = tuple(arg.name for arg in plain if isinstance(arg, Name))
            elif parameter.per:
                found[name] = (parameter.per,)
        return found

    def shapes(self) -> dict[str, Shape]:
        """Those of the arrays."""
        found = {name: tuple(map(int, as_tuple(p.shape))) for name, p in self.parameters.items() if p.shape is not None}
        for name, shape in found.items():
            if not 0 < len(shape) <= MAX_AXES or min(shape) < 1 or math.prod(shape) > MAX_UNKNOWNS:
                raise ProblemError(
                    f"[parameters] {name} has the shape {list(shape)}. Give 1 to {MAX_AXES} sizes, each at least 1, "
                    f"that make at most {MAX_UNKNOWNS:,} elements."
                )
            if self.parameters[name].per or is_call(self.prior_of(name), "field"):
                raise ProblemError(
                    f"[parameters] {name} cannot have a shape and also be a field or `per` a column. Declare each "
                    "element by itself, or number the groups and give them an axis."
                )
        return found

    def resolver(
        self,
        outputs: Sequence[str] = (),
        conditions: Sequence[str] = (),
        more: Mapping[str, tuple[str, ...]] | None = None,
    ) -> Resolver:
        """The meaning of every name, given the model's outputs (or states) and what they are functions of."""
        self._check_names([name for name in outputs if not name.endswith(IMAGINARY)])
        functions = {**(more or {}), **self.functions(), **dict.fromkeys(outputs, tuple(conditions))}
        return Resolver(self.definitions(), functions, self.parameters, self.shapes(), self.inputs)

    def _implied_by(self, correlation: Correlation) -> dict[str, Parameter]:
        names = correlation.between
        for name in names:
            if name not in _declared(self.parameters):
                raise ProblemError(f"{name!r} is not a parameter.{choices(name, _declared(self.parameters))}")
        if not 2 <= len(set(names)) == len(names) <= MAX_CORRELATED:
            raise ProblemError(f"`between` needs 2 to {MAX_CORRELATED} parameters. Name each once.")
        entries = list(correlation.entries().values())
        if not entries and len(names) > 2:
            raise ProblemError('One value serves two parameters. Write a block for each pair, or value = "lkj(2)".')
        if taken := [name for name in entries if name in self.parameters or entries.count(name) > 1]:
            raise ProblemError(
                f"A correlation would be reported as {taken[0]}, but that is taken. Rename or remove one."
            )
        return dict.fromkeys(entries, _Implied(str(correlation.value)))

    def _check_names(self, outputs: Sequence[str] = ()) -> None:
        sections = {
            "[parameters]": self.parameters,
            "[define]": self.define,
            "[inputs]": self.inputs,
            "[model]": outputs,
        }
        homes: dict[str, str] = {}
        for section, names in sections.items():
            for name in names:
                if not NAME.fullmatch(name) or name in ("and", "or", "not"):
                    raise ProblemError(f"{section} {name!r} cannot be used in expressions. Use letters, digits and _.")
                if name in homes:
                    raise ProblemError(f"{name!r} is declared in {homes[name]} and again in {section}. Keep one.")
                homes[name] = section


def _declared(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in parameters.items() if not isinstance(entry, _Implied)}


def _line_at_fault(text: str, complaint: str) -> str:
    found = re.search(r"at line (\d+)", complaint)
    return ", in {!r:.100}".format(text.split("\n")[int(found[1]) - 1]) if found else ""


def _plain(value: Any) -> Any:
    if isinstance(value, Correlation):
        return _plain(vars(value))
    if isinstance(value, TableSource | Parameter):
        given = {key: entry for key, entry in vars(value).items() if entry is not None and key != "file"}
        file = {} if isinstance(value, Parameter) else {"file": _plain(_name_of_table(value.file))}
        return file | {key: _plain(entry) for key, entry in given.items() if entry not in ("", {})}
    if isinstance(value, Mapping):
        return {key: _plain(_name_of_table(entry) if key == "table" else entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return str(value) if isinstance(value, os.PathLike | datetime.date | datetime.time) else _name_of_object(value)


def _name_of_table(table: Any) -> Any:
    return _name_of_object(table) if isinstance(table, Mapping) else table


def _name_of_object(value: Any) -> str:
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _table(given: Any, place: str) -> dict[str, Any]:
    check_type(given, Mapping[str, Any] | None, place)
    return {key: _without_arrays(entry) if key != "table" else entry for key, entry in (given or {}).items()}


def _without_arrays(setting: Any) -> Any:
    """Settings that were computed with NumPy, such as a domain's ends, as Python's own numbers and lists."""
    if isinstance(setting, dict) and "file" not in setting:
        return {key: _without_arrays(entry) for key, entry in setting.items()}
    return setting.tolist() if isinstance(setting, np.ndarray | np.generic) else setting


def _entry(kind: Any, entry: Any, place: str) -> Any:
    return from_mapping(kind, vars(entry) if isinstance(entry, kind) else entry, place)


def _parameter(name: str, entry: Any) -> Parameter:
    if isinstance(entry, int | float):
        raise ProblemError(
            f'[parameters] {name} is a number, not a prior. Give a prior such as "normal({entry}, 1)", '
            "or move it to [define] to fix it."
        )
    if not isinstance(entry, str | Mapping | Parameter):
        raise ProblemError(f'[parameters] {name} is not a prior. Write it as text, such as "normal(0, 1)".')
    return _entry(Parameter, {"prior": entry} if isinstance(entry, str) else entry, f"[parameters] {name}")
