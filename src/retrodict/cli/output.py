"""What several commands put out: tables, and the status of work built on a fit."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.cli.main import CONVERGED, NOT_CONVERGED
from retrodict.posterior import Posterior
from retrodict.results.folder import check_replaceable
from retrodict.runtime.serialisation import replacing
from retrodict.tables import write_csv


def status_of(posterior: Posterior) -> int:
    """What is built on a fit that did not converge is no better than that fit."""
    if posterior.converged:
        return CONVERGED
    print("The fit did not converge, so these figures are not from the posterior. See its findings.", file=sys.stderr)
    return NOT_CONVERGED


def refuse_to_overwrite(out: Path | None, mark: str) -> None:
    """Only an earlier output of the same command, which has the cell `mark` in its first line, may be replaced."""
    if out:
        check_replaceable(out, rf"([^\n]*,)?{re.escape(mark)}[,\r\n]|\n\Z".encode())


def write_table(columns: Mapping[str, Any], out: Path | None) -> None:
    columns = {name: _whole(np.asarray(column)) for name, column in columns.items()}
    if out is None:
        write_csv(sys.stdout, columns)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as scratch:
        write_csv(scratch, columns)
    print(f"Wrote {out}", file=sys.stderr)


def _whole(column: np.ndarray) -> np.ndarray:
    """Counts and numbered groups read 4, not 4.0."""
    whole = column.dtype.kind == "f" and np.all(np.abs(column) < 2**53) and np.all(column % 1 == 0)
    return column.astype(np.int64) if whole else column
