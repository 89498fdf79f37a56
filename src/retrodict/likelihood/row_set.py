"""Expressions over rows, and what they ask of the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retrodict.errors import ProblemError, located
from retrodict.language.printer import show
from retrodict.language.program import Program, refuse_text
from retrodict.language.tree import Apply, Name, Node, applications, symbols_in
from retrodict.likelihood.signature import Probe, Signature
from retrodict.numerics.rows import Columns
from retrodict.priors.prior import Prior


@dataclass(frozen=True, eq=False)
class RowSet:
    """Rows at which expressions are computed."""

    place: str
    columns: Columns
    size: int
    rows: np.ndarray | None = None
    """As the user numbers them."""
    index: np.ndarray | None = None
    """Where they lie in their dataset."""

    def probes(self, nodes: Sequence[Node], signature: Signature, prior: Prior) -> dict[Apply, Probe]:
        """A probe for each use of a model output, or of a derivative of one, in the expressions."""
        found = {}
        for use in applications(nodes, signature.outputs):
            if unknown := sorted(symbols_in(*use.args) & {*prior.unknowns, *signature.outputs}):
                raise ProblemError(
                    f"{self.place}: {show(use)} is taken at a place that depends on the unknown {unknown[0]}. "
                    "Move that shift or stretch into the model itself."
                )
            places = prior.evaluate(Program(use.args), {}, self.columns)
            with located(self.place):  # Coordinates come first among the conditions.
                refuse_text(use.args[: len(signature.domain)], places[: len(signature.domain)])
            points = {name: np.broadcast_to(x, self.size) for name, x in zip(signature.conditions, places, strict=True)}
            beside = self.columns if use.args == tuple(map(Name, signature.conditions)) else {}
            found[use] = Probe(use.name, use.orders, points, self.size, self.place, self.rows, beside)
        return found
