"""Dividing a problem's tables among samples. Each is read once, and a fault in it falls on the sample that it is in."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from retrodict.errors import ProblemError, encodable, listing, located
from retrodict.inference.model import Model
from retrodict.inference.setup import read_blocks, read_input
from retrodict.language.resolver import Resolver
from retrodict.likelihood.covariance import read_covariances
from retrodict.priors.earlier import with_earlier_fits
from retrodict.problem.dataset import ColumnKinds, Dataset, as_text, dataset_of, header_of, kept_rows, open_table
from retrodict.problem.problem import Problem, TableSource
from retrodict.tables import Table
from retrodict.tables.many import FILE

MAX_SAMPLES = 100_000
Labels = tuple[str, ...]  # One for each column that tells samples apart.
Shares = dict[Labels, Dataset | str]  # Each sample's rows of a table, or why they cannot be read.


@dataclass(eq=False)
class Sample:
    labels: Labels
    datasets: dict[int, Dataset] = field(default_factory=dict)
    """By `[[data]]` block. One in which it has no row is left out."""
    inputs: dict[str, Dataset] = field(default_factory=dict)
    error: str = ""


def split(problem: Problem, model: Model, columns: Sequence[str], notes: list[str]) -> list[Sample]:
    """In the order of the data. What the user should know about the division is added to `notes`."""
    samples: dict[Labels, Sample] = {}

    def read(
        source: TableSource, problem: Problem, resolver: Resolver, names: Collection[str], kinds: ColumnKinds
    ) -> Shares:
        unread: Shares = {}

        def skip(stem: str, error: ProblemError) -> None:
            unread[tuple(stem if column == FILE else "" for column in columns)] = str(error)

        table = open_table(source, problem, resolver, [*names, *columns], skip if FILE in columns else None)
        return _shares(table, columns, notes, source, problem, resolver, names, kinds) | unread

    shared = with_earlier_fits(problem, {place: table() for place, table in model.own_tables().items()})
    resolver = problem.resolver(model.signature.outputs, model.signature.conditions)
    for block, shares in enumerate(read_blocks(problem, model, shared, read)):
        for labels, share in shares.items():
            sample = samples.setdefault(labels, Sample(labels, inputs=dict(shared)))
            try:
                if not isinstance(share, str):
                    share = model.readings_in(block, share, shared)
                    sample.inputs |= read_covariances(problem, resolver, block, share)
            except ProblemError as error:
                share = str(error).removeprefix(f"[[data]] {block + 1}: ")
            if isinstance(share, str):
                sample.error = sample.error or f"[[data]] {block + 1}: {share}"
            else:
                sample.datasets[block] = share
    if not samples:
        raise ProblemError(f"No row that is kept has a label in {listing(columns)}. Fill them in, or change `where`.")
    for name in problem.inputs:
        _add_input(name, problem, model, columns, samples.values(), notes)
    return list(samples.values())


def _add_input(
    name: str, problem: Problem, model: Model, columns: Sequence[str], samples: Collection[Sample], notes: list[str]
) -> None:
    """An input that has the samples' labels is divided too, unless it is a function of them. Any other is shared."""
    own: list[str] = []

    def read(
        source: TableSource, problem: Problem, resolver: Resolver, names: Collection[str], kinds: ColumnKinds
    ) -> Shares:
        table = open_table(source, problem, resolver, names)
        own.extend(column for column in columns if column not in names and table.has(header_of(column, source)))
        return _shares(table, own, notes, source, problem, resolver, names, kinds)

    with located(f"[inputs.{name}]"):
        shares = read_input(name, problem, problem.resolver(model.signature.outputs, model.signature.conditions), read)
    for sample in samples:
        labels = tuple(sample.labels[columns.index(column)] for column in own)
        share = shares.get(labels, f"It has no rows for {described(own, labels) or 'any sample'}. Add them.")
        if isinstance(share, str):
            sample.error = sample.error or f"[inputs.{name}]: {share}"
        else:
            sample.inputs[name] = share


def _shares(
    table: Table,
    columns: Sequence[str],
    notes: list[str],
    source: TableSource,
    problem: Problem,
    resolver: Resolver,
    names: Collection[str],
    kinds: ColumnKinds,
) -> Shares:
    members: dict[Labels, list[int]] = defaultdict(list)
    cells = [as_text(ColumnKinds(groups=columns).read(table, source, column)).tolist() for column in columns]
    for index, labels in enumerate(zip(*cells, strict=True) if cells else [()] * len(table)):
        members[labels].append(index)
    if len(members) > MAX_SAMPLES:
        raise ProblemError(
            f"{listing(columns)} would make {len(members):,} fits, past the limit of {MAX_SAMPLES:,}. Divide the data."
        )
    if unlabelled := sorted(index for labels in list(members) if "" in labels for index in members.pop(labels)):
        rows = listing(map(str, table.take(unlabelled).row_names()), 6)
        notes.append(f"Rows of {table.label} with no {' or '.join(columns)} are in no fit: {rows}. Fill it in.")
    shares: Shares = {}
    for labels, indices in members.items():
        part = table.take(np.array(indices))
        try:
            if kept_rows(part, source, problem, resolver, kinds).any():
                shares[labels] = dataset_of(part, source, problem, resolver, names, kinds)
        except ProblemError as error:
            shares[labels] = str(error)
    return shares


def described(columns: Sequence[str], labels: Labels) -> str:
    return ", ".join(f"{column} {label}" for column, label in zip(columns, labels, strict=True) if label)


def without_tables(problem: Problem) -> Problem:
    """With tables in memory replaced by their names, so that a worker is sent only its own sample's rows."""
    stated = problem.stated()
    data = [replace(data, file=entry["file"]) for data, entry in zip(problem.data, stated["data"], strict=True)]
    inputs = {name: replace(source, file=stated["inputs"][name]["file"]) for name, source in problem.inputs.items()}
    return problem.replace(data=data, inputs=inputs)


def folder_names(samples: Sequence[Sample]) -> list[str]:
    """The labels, with a digest where they would not be safe or distinct on every file system."""
    plain = ["_".join(sample.labels) for sample in samples]
    counts, names = Counter(name.casefold() for name in plain), []
    for name, sample in zip(plain, samples, strict=True):
        is_safe = re.fullmatch(r"(?!(con|prn|aux|nul|com\d|lpt\d)\b)\w([\w.-]{,60}\w)?", name, re.ASCII | re.IGNORECASE)
        safe = re.sub(r"[^A-Za-z0-9]+", "_", name)[:40]
        names.append(name if is_safe and counts[name.casefold()] == 1 else f"{safe}+{digest(sample.labels)[:10]}")
    return names


def digest(*parts: object) -> str:
    return hashlib.sha256(encodable(repr(parts)).encode()).hexdigest()
