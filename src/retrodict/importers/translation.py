"""From a PEtab problem, or an SBML model alone, to a `Problem`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import ProblemError, located
from retrodict.importers.draft import Draft, selected
from retrodict.importers.equations import Equations
from retrodict.importers.petab import Observable, Study, read_petab
from retrodict.importers.sbml import read_sbml
from retrodict.language.algebra import call
from retrodict.language.printer import show
from retrodict.language.tree import Call, Name, Node, Number, names_in, substitute
from retrodict.problem.problem import Data, Problem

_END_OF_MODEL_ALONE = 100.0  # SBML states no length of time.
_MOST_CHOICES = 20_000  # Rows times the parameters that they choose among. With more, each choice gets a block.


def imported(path: Path) -> Problem:
    """Its one table, of the measurements and their conditions, is held in memory."""
    study = read_petab(path) if path.suffix.lower() in (".yaml", ".yml") else Study(read_sbml(path))
    with located(str(path)):
        try:
            return _Translation(study).problem(study.model.title if not study.measurements else path.stem, path.parent)
        except RecursionError:
            raise ProblemError("Its rules refer to one another too deeply. Merge some of them.") from None


class _Translation:
    def __init__(self, study: Study) -> None:
        self.study, self.rows = study, study.measurements
        targets = (
            name for e in study.experiments.values() for c in (e.rest or {}, *(c for _, c in e.periods)) for name in c
        )
        self.draft = draft = Draft({*study.model.initial, *study.estimated, *study.fixed, *targets})
        times = [row.time for row in self.rows if row.time < np.inf]
        self.equations = Equations(study, draft, max(times, default=-np.inf if self.rows else _END_OF_MODEL_ALONE))
        self.table: dict[str, list[Any]] = {}
        self.observable = draft.column("observable", [row.observable for row in self.rows], self.table).name
        labels = [row.experiment or "default" for row in self.rows]
        self.experiment = draft.column("experiment", labels, self.table).name
        self.table[self.equations.time.name] = [row.time for row in self.rows]
        self.measurement = draft.column("measurement", [row.value for row in self.rows], self.table).name
        self._shared: dict[str, Name] = {}

    def problem(self, title: str, folder: Path) -> Problem:
        model, rows_of = self.equations.stated(self.experiment), defaultdict(list)
        for index, row in enumerate(self.rows):
            rows_of[row.observable].append(index)
        blocks: list[dict[str, Any]] = []
        for name, rows in rows_of.items():
            with located(f"Observable {name}"):
                blocks += self._blocks(name, rows)
        position = {name: index for index, name in enumerate(self.study.experiments)}
        places = [position[row.experiment] for row in self.rows]
        table = {name: np.array(cells) for name, cells in self.table.items()}
        table |= {name: np.array(cells)[places] for name, cells in self.equations.columns.items()}
        return Problem(
            title=title,
            parameters=self.study.estimated,
            define=self.draft.definitions(),
            report=(),
            model=model,
            data=[Data(table, **block) for block in blocks],
            folder=folder,
        )

    def _blocks(self, name: str, rows: Sequence[int]) -> Iterator[dict[str, Any]]:
        observable, column = self.study.observables[name], self.draft.fresh(name).name
        choices = defaultdict(list)
        for index in rows:
            cells = self.rows[index].overrides.values()
            choices[";".join(show(cell) for cell in cells if not isinstance(cell, Number)) or "none"].append(index)
        test, parts = f"{self.observable} == {name!r}", {"": list(rows)}
        if len(choices) > 1 and len(choices) * len(rows) > _MOST_CHOICES:
            label_at = {index: label for label, own in choices.items() for index in own}
            labels = self._column("parameters", list(label_at), list(label_at.values()))
            parts = {f" and {labels.name} == {label!r}": own for label, own in choices.items()}
        for also, own in parts.items():
            noise = self._noise(observable, own)
            yield {
                "columns": {column: self.measurement},
                "where": test + also,
                "observe": f"{column} ~ {self.draft.text(noise)}",
            }

    def _column(self, name: str, rows: Sequence[int], cells: Sequence[Any]) -> Name:
        """One that the observables share, each in its own rows."""
        own = self._shared.get(name) or self._shared.setdefault(name, self.draft.fresh(name))
        column = self.table.setdefault(own.name, ["" if isinstance(cells[0], str) else np.nan] * len(self.rows))
        for row, cell in zip(rows, cells, strict=True):
            column[row] = cell
        return own

    def _noise(self, observable: Observable, rows: Sequence[int]) -> Node:
        now, chosen = self.equations.now, dict[Node, Node]()
        for kind, names in (("observable", observable.placeholders), ("noise", observable.noise_placeholders)):
            for index, name in enumerate(names, 1):
                cells = [self.rows[row].overrides[name] for row in rows]
                meanings = {cell: now(cell) for cell in dict.fromkeys(cells)}
                stem = f"{kind}Parameter{index}"
                tree, columns = selected([meanings[cell] for cell in cells], Name(f"{stem}:"), Name(f"{stem}:_is"))
                swaps: dict[Node, Node] = {
                    Name(key): self._column(key.replace(":", ""), rows, x) for key, x in columns.items()
                }
                chosen[Name(name)] = self.draft.defined(name, substitute(tree, swaps))
        mean, scale = (
            substitute(tree, {Name(name): chosen.get(Name(name)) or now(Name(name)) for name in names_in(tree)})
            for tree in (observable.formula, observable.noise)
        )
        if observable.transformation == "lin":
            return Call(observable.distribution, (mean, scale))
        scale = Call("*", (Call("log", (Number(10.0),)), scale)) if observable.transformation == "log10" else scale
        return Call(f"log{observable.distribution}", (call("log", mean), scale))
