"""A distribution as written: a family, with expressions for its arguments."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.language.algebra import expand_derivatives
from retrodict.language.arrays import Array, Namespace
from retrodict.language.printer import show
from retrodict.language.program import refuse_text
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Call, Node
from retrodict.priors.distributions import continuous, counts
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.limits import Censored, Truncated

FAMILIES: dict[str, type[Distribution]] = {
    "normal": continuous.Normal,
    "lognormal": continuous.LogNormal,
    "uniform": continuous.Uniform,
    "loguniform": continuous.LogUniform,
    "halfnormal": continuous.HalfNormal,
    "halfcauchy": continuous.HalfCauchy,
    "exponential": continuous.Exponential,
    "gamma": continuous.Gamma,
    "beta": continuous.Beta,
    "student_t": continuous.StudentT,
    "laplace": continuous.Laplace,
    "poisson": counts.Poisson,
    "binomial": counts.Binomial,
    "negative_binomial": counts.NegativeBinomial,
}
PRIOR_OPTIONS = ("lower", "upper")
NOISE_OPTIONS = (*PRIOR_OPTIONS, "censored_below", "censored_above", "correlation")


@dataclass(frozen=True)
class DistributionSpec:
    name: str
    arguments: Mapping[str, Node]
    """The family's own arguments and any limits, resolved, with derivatives expanded."""
    correlation: Node | None = None

    @classmethod
    def read(cls, written: Node, resolver: Resolver, options: Collection[str]) -> "DistributionSpec":
        if not isinstance(written, Call) or written.function not in FAMILIES:
            word = written.function if isinstance(written, Call) else show(written)
            hint = did_you_mean(word, FAMILIES) or f" Use one of {listing(FAMILIES, 20)}, as in normal(0, 1)."
            raise ProblemError(f"{show(written)} is not a distribution.{hint}")
        arguments = bind_arguments(written, FAMILIES[written.function].arguments, options, resolver)
        correlation = arguments.pop("correlation", None)
        spec = cls(written.function, arguments, correlation)
        if correlation and not spec.allows_correlation:
            raise ProblemError(
                "Only normal and lognormal noise without limits can be correlated. Drop one or the other."
            )
        return spec

    @property
    def allows_correlation(self) -> bool:
        return self.name in ("normal", "lognormal") and len(self.arguments) == 2

    @property
    def family(self) -> type[Distribution]:
        return FAMILIES[self.name]

    @property
    def signal(self) -> list[Node]:
        """The arguments that predict the reading, such as a normal's mean."""
        return [self.arguments[name] for name in self.family.signal]

    @property
    def nodes(self) -> list[Node]:
        return [*self.arguments.values(), *filter(None, [self.correlation])]

    def bind(self, arrays: Sequence[Array], xp: Namespace) -> Distribution:
        """The distribution, given an array for each of `arguments`. Correlation is the likelihood's to add."""
        refuse_text(self.arguments.values(), arrays)
        given = dict(zip(self.arguments, arrays, strict=True))
        distribution = self.family(xp, *(xp.asarray(given[name], float) for name in self.family.arguments))
        if "lower" in given or "upper" in given:
            distribution = Truncated(distribution, given.get("lower"), given.get("upper"))
        if "censored_below" in given or "censored_above" in given:
            distribution = Censored(distribution, given.get("censored_below"), given.get("censored_above"))
        return distribution


def bind_arguments(
    written: Call, names: Sequence[str], options: Collection[str], resolver: Resolver
) -> dict[str, Node]:
    """Match a call's arguments to their names, and resolve them."""
    num_plain = len(written.args) - len(written.keywords)
    keys = (*names[:num_plain], *written.keywords)
    for key in written.keywords:
        if key not in (*names, *options):
            hint = did_you_mean(key, (*names, *options)) or f" It takes {listing((*names, *options))}."
            raise ProblemError(f"{written.function} has no argument {key!r}.{hint}")
    if num_plain > len(names) or len(set(keys)) < len(keys) or not set(names) <= set(keys):
        raise ProblemError(f"{show(written)} has the wrong arguments. Write {written.function}({', '.join(names)}).")
    return {key: expand_derivatives(resolver.resolve(arg)) for key, arg in zip(keys, written.args, strict=True)}
