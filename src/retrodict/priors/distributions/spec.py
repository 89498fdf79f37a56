"""A distribution as written: a family, with expressions for its arguments."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from retrodict.errors import ProblemError, did_you_mean, listing
from retrodict.language.algebra import call, expand_derivatives, sum_of
from retrodict.language.arrays import Array, Namespace
from retrodict.language.printer import show
from retrodict.language.program import refuse_text
from retrodict.language.resolver import Resolver
from retrodict.language.tree import Call, Name, Node, Number, Text, is_call, symbols_in
from retrodict.priors.distributions import continuous, counts
from retrodict.priors.distributions.base import Distribution
from retrodict.priors.distributions.conditional import VineEntry
from retrodict.priors.distributions.limits import Censored, Truncated
from retrodict.priors.distributions.mixture import CountMixture, Mixture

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
    "cauchy": continuous.Cauchy,
    "laplace": continuous.Laplace,
    "loglaplace": continuous.LogLaplace,
    "weibull": continuous.Weibull,
    "integer": counts.Integer,
    "poisson": counts.Poisson,
    "binomial": counts.Binomial,
    "negative_binomial": counts.NegativeBinomial,
}
PRIOR_OPTIONS = ("lower", "upper")
_LIMITS = (*PRIOR_OPTIONS, "censored_below", "censored_above")
NOISE_OPTIONS = (*_LIMITS, "correlation", "covariance")
KNOWN_VARIANCE = Name("variance:")
"""A column that the likelihood adds: the diagonal of a known covariance matrix."""


@dataclass(frozen=True)
class DistributionSpec:
    name: str
    arguments: Mapping[str, Node]
    """The family's own arguments and any limits, resolved, with derivatives expanded."""
    correlation: Node | None = None
    """An expression in lags, or the name of a file that holds a covariance matrix."""
    parts: tuple["DistributionSpec", ...] = ()
    """The two of a mixture. Their arguments are among its own, after `1:` and `2:`."""

    @classmethod
    def read(cls, written: Node, resolver: Resolver, options: Collection[str]) -> "DistributionSpec":
        if is_call(written, "mixture"):
            return cls._mixture(written, resolver, [option for option in options if option in _LIMITS])
        if not isinstance(written, Call) or written.function not in FAMILIES:
            word = written.function if isinstance(written, Call) else show(written)
            known = [*FAMILIES, "mixture"]
            hint = did_you_mean(word, known) or f" Use one of {listing(known, 20)}, as in normal(0, 1)."
            raise ProblemError(f"{show(written)} is not a distribution.{hint}")
        if "covariance" in written.keywords and "covariance" in options:
            return cls._with_covariance(written, resolver)
        arguments = bind_arguments(written, FAMILIES[written.function].arguments, options, resolver)
        correlation = arguments.pop("correlation", None)
        spec = cls(written.function, arguments, correlation)
        if correlation and not spec.allows_correlation:
            raise ProblemError(
                "Only normal and lognormal noise without limits can be correlated. Drop one or the other."
            )
        return spec

    @classmethod
    def _with_covariance(cls, written: Call, resolver: Resolver) -> "DistributionSpec":
        names = FAMILIES[written.function].arguments
        if written.function not in ("normal", "lognormal") or not set(written.keywords) <= {*names, "covariance"}:
            raise ProblemError(
                "Only normal and lognormal noise takes a covariance, and with no other option. Drop one."
            )
        given = match_arguments(written, names[: max(len(written.args) - 1, 1)], ["covariance"])
        if not isinstance(file := given.pop("covariance"), Text):
            raise ProblemError("covariance is the name of a file. Write it in quotes, as in covariance='cov.csv'.")
        mean, *sd = (expand_derivatives(resolver.resolve(given[name])) for name in names if name in given)
        variance = sum_of([KNOWN_VARIANCE, *(call("^", node, Number(2.0)) for node in sd)])
        return cls(written.function, dict(zip(names, [mean, call("sqrt", variance)], strict=True)), file)

    @property
    def covariance(self) -> str | None:
        return self.correlation.value if isinstance(self.correlation, Text) else None

    @classmethod
    def _mixture(cls, written: Call, resolver: Resolver, options: Collection[str]) -> "DistributionSpec":
        given = match_arguments(written, ("weight", "first", "second"), options)
        parts = tuple(cls.read(given.pop(key), resolver, PRIOR_OPTIONS) for key in ("first", "second"))
        if parts[0].family.discrete != parts[1].family.discrete:
            raise ProblemError(
                f"{show(written)} mixes counts with a density. Mix two of a kind; for extra zeros, use poisson(0)."
            )
        arguments = {key: expand_derivatives(resolver.resolve(node)) for key, node in given.items()}
        arguments |= {f"{i}:{key}": node for i, part in enumerate(parts, 1) for key, node in part.arguments.items()}
        return cls("mixture", arguments, parts=parts)

    @property
    def allows_correlation(self) -> bool:
        return self.name in ("normal", "lognormal") and len(self.arguments) == 2

    @property
    def family(self) -> type[Distribution]:
        if self.parts:
            return CountMixture if self.parts[0].family.discrete else Mixture
        return VineEntry if self.name == "lkj" else FAMILIES[self.name]

    @property
    def signal(self) -> list[Node]:
        """The arguments that predict the reading, such as a normal's mean."""
        return [self.arguments[name] for name in self.family.signal] + [x for part in self.parts for x in part.signal]

    @property
    def nodes(self) -> list[Node]:
        return [*self.arguments.values(), *filter(None, [self.correlation])]

    def bind(self, arrays: Sequence[Array], xp: Namespace) -> Distribution:
        """The distribution, given an array for each of `arguments`. Correlation is the likelihood's to add."""
        refuse_text(self.arguments.values(), arrays)
        given = dict(zip(self.arguments, arrays, strict=True))
        distribution = self._unlimited(given, xp)
        if "lower" in given or "upper" in given:
            distribution = Truncated(distribution, given.get("lower"), given.get("upper"))
        if "censored_below" in given or "censored_above" in given:
            distribution = Censored(distribution, given.get("censored_below"), given.get("censored_above"))
        return distribution

    def _unlimited(self, given: Mapping[str, Array], xp: Namespace) -> Distribution:
        if self.family is VineEntry:  # Its shape stays a plain number, to find its table by.
            return VineEntry(xp, *given.values())
        if not self.parts:
            return self.family(xp, *(xp.asarray(given[name], float) for name in self.family.arguments))
        first, second = (p.bind([given[f"{i}:{key}"] for key in p.arguments], xp) for i, p in enumerate(self.parts, 1))
        # The curve is that of the part which holds the model, as against a background.
        main = second if len(symbols_in(*self.parts[1].signal)) > len(symbols_in(*self.parts[0].signal)) else first
        return (CountMixture if first.discrete else Mixture)(xp.asarray(given["weight"], float), first, second, main)


def bind_arguments(
    written: Call, names: Sequence[str], options: Collection[str], resolver: Resolver
) -> dict[str, Node]:
    """Match a call's arguments to their names, and resolve them."""
    return {key: expand_derivatives(resolver.resolve(x)) for key, x in match_arguments(written, names, options).items()}


def match_arguments(written: Call, names: Sequence[str], options: Collection[str]) -> dict[str, Node]:
    num_plain = len(written.args) - len(written.keywords)
    keys = (*names[:num_plain], *written.keywords)
    for key in written.keywords:
        if key not in (*names, *options):
            hint = did_you_mean(key, (*names, *options)) or f" It takes {listing((*names, *options))}."
            raise ProblemError(f"{written.function} has no argument {key!r}.{hint}")
    if num_plain > len(names) or len(set(keys)) < len(keys) or not set(names) <= set(keys):
        raise ProblemError(f"{show(written)} has the wrong arguments. Write {written.function}({', '.join(names)}).")
    return dict(zip(keys, written.args, strict=True))
