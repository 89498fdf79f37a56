"""Old and new data as one problem. Fitting that gives their joint posterior, whatever the order of arrival."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from retrodict.errors import ProblemError
from retrodict.inference.input_warnings import cautions_about
from retrodict.inference.model import Model
from retrodict.inference.setup import Setup, assemble
from retrodict.models.kinds import build_model
from retrodict.problem.dataset import Dataset, joined
from retrodict.problem.problem import Data
from retrodict.tables.many import FILE
from retrodict.tables.read import is_many


def model_for_refit(setup: Setup) -> Model:
    """Built anew, since a table may have gained runs. A program is not, as that would run it."""
    return setup.model if setup.model.traits.runs_user_code else build_model(setup.problem)


def with_more_data(setup: Setup, more: Any, block: int | None = None) -> Setup:
    """`more` is a `Data`, or a table like that of `[[data]]` block `block`, counted from 1."""
    old, like = setup.problem.data, None
    if not isinstance(more, Data):
        like = _which_block(setup, block)
        is_file = isinstance(more, str | os.PathLike)
        file = [more] if is_file and _had_many_files(setup, like) else more
        if any(o.covariance for o in setup.likelihood.observations if o.block == like):
            raise ProblemError(
                "The covariance is of the old rows. Give the new ones as rd.Data, with a matrix of their own."
            )
        more = replace(old[like], file=file, sheet=None, table=old[like].table if is_file or is_many(more) else None)
    if isinstance(more.file, str | os.PathLike):
        more = replace(more, file=Path(more.file).absolute())
    elif is_many(more.file):
        more = replace(more, file=[Path(file).absolute() for file in more.file])
    problem, model = setup.problem.replace(data=(*old, more)), model_for_refit(setup)
    tables = model.with_more(setup.input_tables, more)
    joint = assemble(problem, model, setup.datasets, tables)
    added = joint.datasets[-1]
    if like is not None:
        joint = replace(joint, datasets=[*joint.datasets[:-1], replace(added, updates=[0])])
    cautions = [caution for dataset in setup.datasets for caution in _repeats(dataset, added)]
    if added.num_filtered and like is not None:
        cautions.append(f"The block's where = {more.where!r} leaves out {added.num_filtered:,} of the new rows.")
    if like is not None and any(o.correlation for o in setup.likelihood.observations if o.block == like):
        # Separate blocks are independent, so readings whose noise is correlated must share one.
        datasets = [joined(dataset, added) if i == like else dataset for i, dataset in enumerate(setup.datasets)]
        joint = assemble(setup.problem, model, datasets, tables)
    return replace(joint, findings=[*cautions_about(added.label, cautions), *joint.findings])


def _had_many_files(setup: Setup, block: int) -> bool:
    """Then a new file's name is its label too."""
    file = setup.problem.data[block].file
    return is_many(file) and FILE in (*setup.datasets[block].columns, *setup.datasets[block].unused)


def _repeats(old: Dataset, new: Dataset) -> list[str]:
    """Rows that the posterior already holds would count twice. Where readings often coincide, their order tells."""
    if set(old.columns) != set(new.columns):
        return []
    before, after = (
        list(zip(*(table.columns[name].astype(str) for name in old.columns), strict=True)) for table in (old, new)
    )
    shared, fewer = len(set(before) & set(after)), min(len(before), len(after))
    distinct = len(set(before)) > 0.9 * len(before)
    if (distinct and shared == fewer > 1) or (fewer >= 10 and before[:fewer] == after[:fewer]):
        raise ProblemError(
            f"The posterior already holds {fewer:,} rows of {new.label}, which would count twice. Give only the new "
            "rows or, if this is the whole table, fit it afresh."
        )
    return [f"{shared:,} of its rows equal earlier ones, and count again."] if distinct and 4 * shared >= fewer else []


def _which_block(setup: Setup, block: int | None) -> int:
    blocks = setup.problem.data
    if block is None and len({(str(data.observe), str(data.columns), data.where) for data in blocks}) == 1:
        return len(blocks) - 1
    if block is None or not 1 <= block <= len(blocks):
        raise ProblemError(
            f"The problem has {len(blocks)} [[data]] blocks. Say which the new table is like: `block`, counted from 1."
        )
    return block - 1
