"""From `correlation=exp(-lag(t)/tau)` to a factor of the readings' correlation matrix."""

import numpy as np

from retrodict.errors import ProblemError
from retrodict.language.algebra import is_affine, simplify
from retrodict.language.arrays import Array, Namespace
from retrodict.language.functions import is_text
from retrodict.language.printer import show
from retrodict.language.program import Program
from retrodict.language.tree import ZERO, Call, Node, is_call, names_in, substitute, symbols_in, walk
from retrodict.likelihood.signature import RowSet
from retrodict.numerics.rows import Columns
from retrodict.priors.distributions.correlated import DenseFactor, MarkovFactor
from retrodict.priors.prior import Prior, Values

MAX_DENSE_READINGS = 3000


def lags_in(*roots: Node) -> list[Node]:
    return [node for node in walk(*roots) if is_call(node, "lag")]


class NoiseCorrelation:
    """`lag(t)` is the distance in t between two readings. Readings of different experiments are independent."""

    def __init__(self, node: Node, row_set: RowSet, prior: Prior, experiments: str | None) -> None:
        lags = lags_in(node)
        self.row_set, self.prior, self.program = row_set, prior, Program([node], given=lags)
        outside = symbols_in(substitute(node, dict.fromkeys(lags, ZERO)))
        numbers = {name for name, unknown in prior.unknowns.items() if unknown.is_number}
        if not lags or not outside <= numbers or not symbols_in(*lags) <= set(row_set.columns):
            raise ProblemError(
                f"correlation={show(node)} must be a function of lag(column) and of single parameters, "
                "such as exp(-lag(t)/tau)."
            )
        self._arguments, self._experiments = Program([lag.children[0] for lag in lags]), experiments or ""
        placing = dict.fromkeys([*names_in(*lags), self._experiments])
        self.columns = [name for name in placing if name in row_set.columns]
        """Those that say where a reading lies."""
        places, experiment = self.places(row_set.columns, row_set.size)
        if not all(np.all(np.abs(place) < 1e300) for place in places):
            raise ProblemError(f"In correlation={show(node)}, a lag is not a finite number. Take it of a plain column.")
        self.is_markov = len(lags) == 1 and _decays_exponentially(node, lags[0])
        if self.is_markov:
            self.order = np.lexsort((places[0], experiment))
            self.previous = np.roll(self.order, 1)[np.argsort(self.order)]
            self.linked = experiment == experiment[self.previous]
            self.linked[self.order[0]] = False
            self.gaps = [np.where(self.linked, places[0] - places[0][self.previous], 1.0)]
            if (ties := np.flatnonzero(self.gaps[0] == 0)).size and row_set.rows is not None:
                first, second = row_set.rows[[self.previous[ties[0]], ties[0]]]
                raise ProblemError(
                    f"Rows {first} and {second} have {show(lags[0])} = 0, so "
                    f"their noise would be identical. Let replicates differ, as in correlation=0.9*{show(node)}."
                )
        elif row_set.size > MAX_DENSE_READINGS:
            raise ProblemError(
                f"{row_set.size:,} readings are past the limit of {MAX_DENSE_READINGS:,} for this correlation. "
                "Use exp(-lag(t)/tau), which has no limit, or split the table into independent [[data]] blocks."
            )
        else:
            self.linked = experiment[:, None] == experiment
            self.gaps = [np.abs(place[:, None] - place).ravel() for place in places]

    def places(self, columns: Columns, size: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Where each row lies along each lag, and its experiment."""
        places = [np.broadcast_to(_numbered(x), size) for x in self.prior.evaluate(self._arguments, {}, columns)]
        return places, _numbered(columns.get(self._experiments, np.zeros(size)))

    @property
    def size(self) -> int:
        """How many numbers one draw needs."""
        return self.linked.size

    def factor(self, values: Values, xp: Namespace) -> MarkovFactor | DenseFactor:
        (between,) = self.prior.evaluate(self.program, values, {}, self.gaps, xp)
        if self.is_markov:
            return MarkovFactor(xp, between * self.linked, self.previous, self.order)
        matrix = between.reshape(*between.shape[:-1], *self.linked.shape) * self.linked
        return DenseFactor(xp, xp.where(np.eye(len(self.linked), dtype=bool), 1.0, matrix))


def _numbered(column: Array) -> np.ndarray:
    return np.unique(column, return_inverse=True)[1] * 1.0 if is_text(column) else column


def _decays_exponentially(node: Node, lag: Node) -> bool:
    match node:
        case Call("exp", (exponent,)):
            pass
        case Call("^", (base, exponent)) if lag not in walk(base):
            pass
        case _:
            return False
    return is_affine(exponent, [lag]) and simplify(substitute(exponent, {lag: ZERO})) is ZERO
