"""One run of an outside program: its folder, its input decks, and the table that it writes."""

import csv
import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.functions import is_text
from retrodict.models.simulator.files import FileSnapshot
from retrodict.models.simulator.workers.job import STOP_SIGNALS, Call, Code, RunFailure, RunSpec, Stopped, describe_exit
from retrodict.numerics.rows import nearest, number_rows
from retrodict.tables import Table, read_table
from retrodict.tables.write import as_integers

PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)(?::([+ ]?\d{0,2}\.\d{1,2}[eEfgG]))?\}")
PATHS = {"conditions": "retrodict_conditions.csv", "output": "retrodict_output.csv"}
ROUNDING = 0.01
"""How far a condition that is written back may be off, as a share of its size and of its column's range."""


def fill(text: str, known: Mapping[str, Any]) -> str:
    """Write each `{name}` that is known, floats in full unless a format is given. Other braces stay.

    An array is its elements with spaces between, the last index running fastest.
    """

    def written(match: re.Match[str]) -> str:
        name, form = match.groups()
        if name not in known:
            return match[0]
        items = known[name].ravel().tolist() if isinstance(known[name], np.ndarray) else [known[name]]
        return " ".join(format(x, form) if form and not isinstance(x, str) else str(x) for x in items)

    return PLACEHOLDER.sub(written, text)


def decode(content: bytes) -> str:
    """Such that a deck in any 8-bit encoding is written back byte for byte."""
    return content.decode(errors="surrogateescape")


@dataclass(frozen=True)
class ExternalProgram(Code):
    words: tuple[str, ...]
    files: FileSnapshot
    templates: FileSnapshot
    writes_file: bool
    """If not, the table is its standard output."""
    shares_folder = False
    is_always_slow = True

    def start(self, scratch: Path) -> Call:
        return partial(self._call, scratch)

    def _call(self, scratch: Path, numbers: dict[str, float], spec: RunSpec, out: np.ndarray) -> None:
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
            folder = Path(name)
            paths = {key: folder / file for key, file in PATHS.items()}
            known = {**spec.constants, **numbers, **{key: str(path) for key, path in paths.items()}}
            self.files.write(folder)
            decks = {
                deck: (fill(decode(content), known).encode(errors="surrogateescape"), mode)
                for deck, (content, mode) in self.templates.contents.items()
            }
            FileSnapshot(decks).write(folder)
            _write_conditions(paths["conditions"], spec.columns)
            self._execute([fill(word, known) for word in self.words], folder, paths["output"])
            out[:] = _read(paths["output"], spec)

    def _execute(self, words: list[str], folder: Path, output: Path) -> None:
        if (program := words[0].removeprefix("./")) in self.files.contents or program in self.templates.contents:
            words[0] = str(folder / program)
        try:
            if self.writes_file:
                status = subprocess.call(words, cwd=folder)
            else:
                with output.open("wb") as stream:
                    status = subprocess.call(words, cwd=folder, stdout=stream)
        except OSError as error:
            raise RunFailure(
                f"{Path(words[0]).name} could not be started ({error.strerror}). Put it on the PATH, or list it in "
                "`files` and make it executable"
            ) from None
        if status:
            # A shell reports a child that was signalled as 128 plus the signal.
            stopped = -status in STOP_SIGNALS or status - 128 in STOP_SIGNALS
            raise (Stopped if stopped else RunFailure)(describe_exit(status))


def _write_conditions(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Not by `write_csv`, whose guard against spreadsheets would change a label such as +ve."""
    rows = zip(*(as_integers(column, below=2**31).tolist() for column in columns.values()), strict=True)
    with path.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows([columns, *rows])


def _read(path: Path, spec: RunSpec) -> np.ndarray:
    if not path.is_file() or not path.stat().st_size:
        raise RunFailure("it wrote no table. It must write one to the path that {output} gives")
    try:
        table = read_table(path, spec.outputs, reserved=list(spec.columns), label="its output")
        values = np.array([table.numbers(name, finite=False) for name in spec.outputs])
    except ProblemError as error:
        raise RunFailure(f"it wrote a table that cannot be read: {error}") from None
    if len(table) != spec.shape[1]:
        raise RunFailure(f"it wrote {len(table):,} rows for {spec.shape[1]:,} conditions. It must write one for each")
    return values[:, _order(table, spec.columns)]


def _order(table: Table, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """A program that writes the conditions back may have rounded them, and put them in another order."""
    ours, theirs = [np.zeros(len(table))], [np.zeros(len(table))]
    for name in filter(table.has, columns):
        column = columns[name]
        written = table.texts(name) if is_text(column) else table.labels(name)
        if np.array_equal(np.sort(meant := _meant(written, column)), np.sort(column)):
            ours.append(column)
            theirs.append(meant)
        # A header in another case may be something else, as T is beside t.
        elif name in table.headers and not _is_rounded(written, column):
            raise _unmatched(name)
    if np.array_equal(own := np.lexsort(ours), other := np.lexsort(theirs)):
        return np.arange(len(table))
    if len(number_rows(ours, len(table))[1]) < len(table):
        raise _unmatched(", ".join(filter(table.has, columns)))
    return other[np.argsort(own)]


def _meant(written: np.ndarray, column: np.ndarray) -> np.ndarray:
    """The conditions of which the written ones are roundings, if they are."""
    if is_text(written):
        return written
    levels = np.unique(column)
    closest = levels[nearest(levels, written)]
    return closest if np.allclose(written, closest, rtol=ROUNDING, atol=ROUNDING * np.ptp(levels)) else written


def _is_rounded(written: np.ndarray, column: np.ndarray) -> bool:
    """Whether rows are in the order given, as far as a coarse rounding shows."""
    if is_text(written):
        return False
    close = np.allclose(written, column, rtol=ROUNDING, atol=ROUNDING * np.ptp(column))
    return close and bool((np.diff(written[np.argsort(column)]) >= 0).all())


def _unmatched(names: str) -> RunFailure:
    return RunFailure(
        f"it wrote rows that cannot be matched to the conditions by {names}. It must repeat all the columns of the "
        "conditions with their values, or keep their order and give such a column another name"
    )
