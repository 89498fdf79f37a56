"""Old and new data as one problem. Fitting that gives their joint posterior, whatever the order of arrival."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from retrodict.core.dataset import Dataset
from retrodict.core.model import Model
from retrodict.core.plain import fingerprint
from retrodict.core.problem import Data
from retrodict.core.setup import Setup, assemble
from retrodict.errors import ProblemError
from retrodict.models.kinds import build_model


def model_for_refit(setup: Setup) -> Model:
    """A program keeps its runs. Any other model is built anew, as a fit settles its mesh or network."""
    return setup.model if setup.model.runs_user_code else build_model(setup.problem)


def with_more_data(setup: Setup, more: Any, block: int | None = None) -> Setup:
    """`more` is a `Data`, or a table like that of `[[data]]` block `block`, counted from 1."""
    old, like = setup.problem.data, None
    if not isinstance(more, Data):
        like = _which_block(setup, block)
        more = replace(old[like], file=more, sheet=None)
    if isinstance(more.file, str | os.PathLike):
        more = replace(more, file=Path(more.file).absolute())
    problem, model = setup.problem.replace(data=(*old, more)), model_for_refit(setup)
    joint = assemble(problem, model, setup.datasets, setup.input_tables)
    added = joint.datasets[-1]
    if len(added.rows) > 1 and fingerprint(added.columns) in [fingerprint(d.columns) for d in setup.datasets]:
        raise ProblemError(f"The posterior already holds the readings of {added.label}. Give only new ones.")
    if like is None or not any(o.lags for o in setup.likelihood.observations if o.block == like):
        return joint
    # Separate blocks are independent, so readings whose noise is correlated must share one.
    datasets = [_joined(dataset, added) if i == like else dataset for i, dataset in enumerate(setup.datasets)]
    return assemble(setup.problem, model, datasets, setup.input_tables)


def _which_block(setup: Setup, block: int | None) -> int:
    blocks = setup.problem.data
    if block is None and len({(str(data.observe), str(data.columns), data.where) for data in blocks}) == 1:
        return len(blocks) - 1
    if block is None or not 1 <= block <= len(blocks):
        raise ProblemError(
            f"The problem has {len(blocks)} [[data]] blocks. Say which the new table is like: `block`, counted from 1."
        )
    return block - 1


def _joined(old: Dataset, new: Dataset) -> Dataset:
    columns = {name: np.concatenate([column, new.columns[name]]) for name, column in old.columns.items()}
    return Dataset(f"{old.label} and {new.label}", columns, np.concatenate([old.rows, new.rows]), old.notes + new.notes)
