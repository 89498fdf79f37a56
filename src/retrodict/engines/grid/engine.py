"""The grid engine and its options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from retrodict.engines.grid.adaptive import fit_adaptive
from retrodict.engines.grid.axes import Axes
from retrodict.engines.grid.fixed import FixedGrid, check_noise
from retrodict.errors import ProblemError, choices, listing
from retrodict.inference.engine import Draws, only_nuts
from retrodict.inference.target import Target
from retrodict.runtime.context import Context

MAX_MODEL_PARAMETERS = 4


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Bayes' rule over cells that tile the prior, split wherever they could hide a part of the posterior.

    It searches the whole prior and needs no gradients, so choose it for up to four model parameters when there may
    be many modes. The idea is that of bayesim (Kurchin, Romano and Buonassisi 2019).
    """

    divisions: int | Mapping[str, int] = field(default_factory=dict)
    """How many cells the grid starts with along every axis, or along those named."""
    refine: bool = True
    """If false, the first cells are the last, and each is represented by the run at its centre."""
    model_error: Literal["neighbours", "table"] | None = None
    """What a fixed grid adds to each sd: the largest change to an adjacent cell, or a table's own uncertainty."""
    min_width: Mapping[str, float] = field(default_factory=dict)
    """No split makes a cell narrower than this, in the parameter's own units."""

    def refuses(self, target: Target) -> str | None:
        names = [target.prior.labels[axis] for axis in target.model_axes]
        if not 1 <= len(names) <= MAX_MODEL_PARAMETERS and not target.latent:
            return (
                f"The grid engine serves 1 to {MAX_MODEL_PARAMETERS} model parameters, plus any that only the noise "
                f"uses, but this model has {len(names)}{f' ({listing(names)})' if names else ''}. "
                'Set name = "auto" in [engine] to have another engine chosen.'
            )
        return only_nuts("grid") if target.latent else None

    def run(self, target: Target, context: Context) -> Draws:
        axes, context = Axes(target), context.within("grid")
        divisions = self.divisions if isinstance(self.divisions, Mapping) else dict.fromkeys(axes.names, self.divisions)
        _check_option("divisions", divisions, axes)
        _check_option("min_width", self.min_width, axes)
        if not self.refine:
            if self.model_error:
                check_noise(target)
            return FixedGrid(axes, context, divisions).fit(self.model_error)
        if self.model_error == "table":
            raise ProblemError('[engine] model_error = "table" belongs to a fixed grid. Add refine = false.')
        return fit_adaptive(axes, context, divisions, self.min_width)


def _check_option(option: str, given: Mapping[str, float], axes: Axes) -> None:
    for name, value in given.items():
        if name not in axes.names:
            hint = choices(name, axes.names)
            raise ProblemError(f"[engine] {option} names {name!r}, which is not a parameter of the model.{hint}")
        if not value > 0:
            raise ProblemError(f"[engine] {option} is {value} for {name}, but it must be above zero. Raise it.")
