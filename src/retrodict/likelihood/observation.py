"""One `column ~ distribution(...)` line, with its readings."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from retrodict.errors import ProblemError, located
from retrodict.language.arrays import Array, Namespace
from retrodict.language.printer import show
from retrodict.language.program import Program, refuse_text
from retrodict.language.tree import Apply, Name, Node, names_in, symbols_in, walk
from retrodict.likelihood.correlation import NoiseCorrelation
from retrodict.likelihood.covariance import KnownCovariance
from retrodict.likelihood.signature import RowSet, Signature, moving_unknowns
from retrodict.numerics.rows import Columns
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.correlated import Correlated
from retrodict.priors.distributions.spec import KNOWN_VARIANCE, DistributionSpec
from retrodict.priors.prior import Prior, Values
from retrodict.problem.dataset import Dataset


class Observation:
    """The arguments of the noise are computed in two stages.

    `terms` are the costly part, which depends on model parameters alone: the formula, or `log(u)`. The rest is
    computed from them, so that a parameter which only the noise uses never costs a model run.
    """

    def __init__(
        self,
        name: str,
        spec: DistributionSpec,
        row_set: RowSet,
        block: int,
        signature: Signature,
        prior: Prior,
        matrix: Dataset | None = None,
    ) -> None:
        """`matrix` is what was read for `spec.covariance`."""
        self.covariance = None
        if matrix:
            with located(row_set.place):
                has_sd = spec.nodes[1].children != (KNOWN_VARIANCE,)
                self.covariance = KnownCovariance(matrix, np.asarray(row_set.rows), has_sd)
            row_set = replace(row_set, columns={**row_set.columns, KNOWN_VARIANCE.name: self.covariance.variances})
        self.name, self.spec, self.row_set, self.prior = name, spec, row_set, prior
        self.block = block
        """Which `[[data]]` block it comes from."""
        self.probes = row_set.probes(spec.nodes, signature, prior)
        costly = signature.parameters | moving_unknowns(self.probes.values())
        self.terms = _terms(spec, signature.outputs, set(prior.unknowns) - costly)
        with located(row_set.place):
            self._term_program = Program(self.terms, given=self.probes)
            self._argument_program = Program(list(spec.arguments.values()), given=self.terms)
            node = None if matrix else spec.correlation
            self.correlation = NoiseCorrelation(node, row_set, prior, signature.experiments) if node else None

    @property
    def observed(self) -> np.ndarray:
        return self.row_set.columns[self.name]

    @property
    def size(self) -> int:
        return self.row_set.size

    def terms_at(self, values: Values, answers: Sequence[Array], xp: Namespace = np) -> list[Array]:
        """From the model's answers to `probes`."""
        return self.prior.evaluate(self._term_program, values, self.row_set.columns, answers, xp)

    def arguments(self, values: Values, terms: Sequence[Array], columns: Columns, xp: Namespace = np) -> list[Array]:
        """Those of the noise, at any of the rows."""
        return self.prior.evaluate(self._argument_program, values, columns, terms, xp)

    def noise(self, values: Values, terms: Sequence[Array], xp: Namespace = np) -> Distribution:
        """The distribution of the readings, with arguments that broadcast to (..., reading)."""
        with np.errstate(all="ignore"):
            noise = self.spec.bind(self.arguments(values, terms, self.row_set.columns, xp), xp)
            if self.covariance:
                return Correlated(noise, self.covariance.factor(noise.scale, xp))
            return Correlated(noise, self.correlation.factor(values, xp)) if self.correlation else noise

    def check_readings(self, outputs: Collection[str]) -> None:
        """Refuse uncertainties and readings that no value of the unknowns could make possible."""
        unknown = {*self.prior.unknowns, *outputs}
        fixed = {key: node for key, node in self.spec.arguments.items() if not symbols_in(node) & unknown}
        arrays = self.prior.evaluate(Program(list(fixed.values())), {}, self.row_set.columns)
        refuse_text(fixed.values(), arrays)
        known = dict(zip(fixed, arrays, strict=True))
        for key, value in known.items():
            positive = key in self.spec.family.positive
            if (index := self._first(np.isnan(value) | (positive & (value <= 0)))) is not None:
                row = f" in row {self.row_set.row_number(index)}" if names_in(fixed[key]) else ""
                raise ProblemError(
                    f"The {key}, {show(fixed[key])}, is {np.broadcast_to(value, self.size)[index]:g}{row}, "
                    f"but it must be {'positive' if positive else 'a number'}. "
                    "Correct it, or give the noise a prior to have it estimated."
                )
        # An argument that is not yet known is NaN, and so rules nothing out.
        with np.errstate(all="ignore"):
            noise = self.spec.bind([known.get(key, np.nan) for key in self.spec.arguments], np)
            y, (low, high) = self.observed, noise.support
            has_no_log = (self.spec.name in ("lognormal", "loglaplace")) & (y <= 0)
            ruled_out = (y < low) | has_no_log | (y > high) | noise.discrete & (y % 1 != 0)
            for key, beyond in (("censored_below", np.greater), ("censored_above", np.less)):
                ruled_out &= beyond(y, known.get(key, np.nan)) if key in self.spec.arguments else True
        if (index := self._first(ruled_out)) is not None:
            raise ProblemError(
                f"{self.name} is {y[index]:g} in row {self.row_set.row_number(index)}, which {self.spec.name} noise "
                "cannot give. Correct that row, leave it out with `where`, or choose other noise."
            )

    def _first(self, faulty: Array) -> int | None:
        found = np.flatnonzero(np.broadcast_to(faulty, self.size))
        return int(found[0]) if found.size else None


def _terms(spec: DistributionSpec, outputs: Collection[str], cheap: set[str]) -> list[Node]:
    """The largest parts that use the model's outputs and no cheap parameter; for a formula, the formula."""
    if not outputs:
        return list(dict.fromkeys(spec.signal))
    terms: dict[Node, None] = {}
    for roots in (spec.signal, spec.nodes):
        uses_model: dict[Node, bool] = {}
        blocked: dict[Node, bool] = {}
        for node in walk(*roots):
            name = node.name if isinstance(node, Name | Apply) else None
            uses_model[node] = name in outputs or any(uses_model[child] for child in node.children)
            blocked[node] = name in cheap or any(blocked[child] or child in terms for child in node.children)
        whole = {node for node in uses_model if uses_model[node] and not blocked[node]}
        terms |= dict.fromkeys(node for node in walk(*roots, stop=whole.__contains__) if node in whole)
    return list(terms)
