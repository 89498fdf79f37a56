"""`normal(mean, covariance='file')`: noise with a known covariance matrix, to which any `sd` adds its own."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from retrodict.errors import ProblemError, located
from retrodict.language.arrays import Array, Floats, Namespace
from retrodict.language.parser import parse_observation
from retrodict.language.resolver import Resolver
from retrodict.likelihood.correlation import MAX_DENSE_READINGS
from retrodict.priors.distributions.correlated import DenseFactor, FixedFactor
from retrodict.priors.distributions.spec import NOISE_OPTIONS, DistributionSpec
from retrodict.problem.dataset import ColumnKinds, Dataset, read_dataset
from retrodict.problem.problem import Data, Problem
from retrodict.problem.settings import as_tuple
from retrodict.tables import Matrix, read_table

_ASYMMETRY = 1e-4  # Of a correlation, which rounding in a file may leave.


def covariance_name(file: str, dataset: Dataset) -> str:
    """It stays the same when later rows are left out."""
    return f"covariance:{file}:{dataset.label}:{dataset.rows[0]}"


def read_covariances(
    problem: Problem, resolver: Resolver, block: int, dataset: Dataset, known: Collection[str] = ()
) -> dict[str, Dataset]:
    """Those that a `[[data]]` block names, for these rows of it, unless they are `known`."""
    data, found = problem.data[block], {}
    for noise in (parse_observation(text)[1] for text in as_tuple(data.observe) if "covariance" in text):
        file = DistributionSpec.read(noise, resolver, NOISE_OPTIONS).covariance
        if file and covariance_name(file, dataset) not in known:
            with located(f"[[data]] {block + 1}"):
                found[covariance_name(file, dataset)] = _read(file, data, dataset, problem, resolver)
    return found


def _read(file: str, data: Data, dataset: Dataset, problem: Problem, resolver: Resolver) -> Dataset:
    """The matrix, cut to the dataset's rows. The file has a row for each that `where` keeps, or for all."""
    cells = read_table(problem.path(file), ["i", "j", "x"], shape=Matrix(rows="i", columns="j", values="x"), label=file)
    shape = tuple(int(cells.numbers(axis).max()) + 1 for axis in "ij")
    every = dataset.rows
    if shape[0] > len(every):
        kinds = ColumnKinds(labels=dataset.columns)
        every = read_dataset(replace(data, where=None), problem, resolver, dataset.columns, kinds).rows
    if shape != (len(every), len(every)):
        raise ProblemError(
            f"{file} has {shape[0]:,} rows and {shape[1]:,} columns, but {len(dataset.rows):,} rows of {dataset.label} "
            "are used. Give a square matrix of numbers alone, with a row for each."
        )
    matrix, kept = np.full(shape, np.nan), np.isin(every, dataset.rows)
    matrix[tuple(cells.numbers(axis).astype(int) for axis in "ij")] = cells.numbers("x")
    return Dataset(file, {"matrix": matrix[np.ix_(kept, kept)]}, dataset.rows, cautions=cells.cautions)


class KnownCovariance:
    """Among the readings of some of the rows of a table that `read_covariances` gave."""

    is_markov = False

    def __init__(self, table: Dataset, rows: np.ndarray, has_sd: bool) -> None:
        place = {row: index for index, row in enumerate(table.rows.tolist())}
        if len(rows) > MAX_DENSE_READINGS or len(place) < len(table.rows) or not set(rows.tolist()) <= set(place):
            raise ProblemError(
                f"A covariance serves the rows that it was read for, up to {MAX_DENSE_READINGS:,}. Give further rows "
                "a [[data]] block and a matrix of their own."
            )
        index = [place[row] for row in rows.tolist()]
        matrix = table.columns["matrix"][np.ix_(index, index)]
        self.variances: Floats = np.diag(matrix).copy()
        self._matrix = (matrix + matrix.T) / 2
        self.size = matrix.size if has_sd else len(matrix)
        """How many numbers one draw needs."""
        if not np.isfinite(matrix).all() or (self.variances < 0).any():
            raise ProblemError(f"{table.label} has an empty cell, or a negative variance on its diagonal. Correct it.")
        sds = np.sqrt(np.where(self.variances > 0, self.variances, self.variances.max() or 1))
        if np.abs((matrix - matrix.T) / np.outer(sds, sds)).max() > _ASYMMETRY:
            raise ProblemError(f"{table.label} is not symmetric. Give the whole covariance, not a half or a factor.")
        correlation = self._matrix / np.outer(sds, sds)
        if np.linalg.eigvalsh(correlation)[0] < (-_ASYMMETRY if has_sd else 1e-13 * len(matrix)):
            raise ProblemError(
                f"{table.label} is not positive definite, so some combination of the readings would have no noise. "
                f"Save it with more digits, or add independent noise: normal(mean, sd, covariance={table.label!r})."
            )
        self._fixed = None if has_sd else FixedFactor(correlation)

    def factor(self, sds: Array, xp: Namespace) -> DenseFactor:
        """Of the correlation, given each reading's whole sd."""
        if self._fixed:
            return self._fixed
        matrix = self._matrix / (sds[..., None] * sds[..., None, :])
        return DenseFactor(xp, xp.where(np.eye(len(self._matrix), dtype=bool), 1.0, matrix))
