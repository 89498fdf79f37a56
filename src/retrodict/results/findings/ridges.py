"""Curved ridges in the draws: whether some parameters are tied, and by what sum of products."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from retrodict.language.arrays import Floats
from retrodict.numerics.points import monomials
from retrodict.numerics.polynomial import num_terms

MOST_NAMED = 5
"""Parameters. The sums to try grow faster than exponentially."""
_POWERS = (1, -1, 2)
_ODD_POWER = 2.0  # A power other than 1 must make a sum so many times thinner.
_DRAWS_PER_TERM, _MOST_TERMS = 6, 170  # With fewer distinct draws a surface fits by chance; more terms take too long.
_NUM_TRIED = 4  # Of the thinnest surfaces, since one may be thin only for hugging skewed marginals.
_NUM_DRAWS, _NUM_MEASURED, _TAIL = 2000, 500, 0.005


def is_tied(table: Floats, thin: float) -> bool:
    """Whether draws (parameter, draw) lie on a quadric or cubic surface f = 0.

    The candidates minimise var(f) / mean(|grad f|^2) in standardised draws (Taubin 1991). One counts if the draws lie
    sqrt(`thin`) times as far from it as shuffled draws do. For a plane, both tests are of an eigenvalue of the
    correlation matrix.
    """
    x = np.unique(_standardised(_bulk(table)).T, axis=0)
    shuffled = np.random.default_rng(0).permuted(x, axis=0)
    for degree in (2, 3):
        if num_terms(len(table), degree) > min(_MOST_TERMS, len(x) / _DRAWS_PER_TERM):
            break
        terms = monomials(x, degree)
        sizes, axes = np.linalg.eigh(_gradient_gram(terms, len(table), degree))
        whitening = (axes / np.sqrt(np.abs(sizes) + 1e-300))[:, sizes > 1e-10 * sizes[-1]]
        thickness, surfaces = np.linalg.eigh(np.cov(terms @ whitening, rowvar=False))
        if (is_thin := thickness[:_NUM_TRIED] < thin).any():
            surfaces = whitening @ surfaces[:, :_NUM_TRIED][:, is_thin]
            surfaces[0] -= (terms @ surfaces).mean(0)
            if (_distance(x, surfaces, degree) < thin**0.5 * _distance(shuffled, surfaces, degree)).any():
                return True
    return False


def _distance(x: Floats, surfaces: Floats, degree: int) -> Floats:
    """For each surface, that within which most points lie, to first order: |f| / |grad f| (Sampson 1982)."""
    x, step = x[:: len(x) // _NUM_MEASURED + 1], 1e-6
    here, *moved = (monomials(x + shift, degree) @ surfaces for shift in step * np.eye(x.shape[1] + 1, x.shape[1], -1))
    return np.quantile(np.abs(here) / (np.linalg.norm(moved - here, axis=0) / step + 1e-300), 0.8, axis=0)


def _gradient_gram(terms: Floats, num_axes: int, degree: int) -> Floats:
    """mean(grad m . grad n) for each two `monomials`. A monomial's derivative is a multiple of another."""
    products = list(itertools.combinations_with_replacement(range(num_axes + 1), degree))
    place, gram = {product: i for i, product in enumerate(products)}, terms.T @ terms / len(terms)
    total = np.zeros(gram.shape)
    for axis in range(1, num_axes + 1):
        own = [product for product in products if axis in product]
        lower = [place[(0, *each[: each.index(axis)], *each[each.index(axis) + 1 :])] for each in own]
        powers, at = np.array([each.count(axis) for each in own]), [place[each] for each in own]
        total[np.ix_(at, at)] += np.outer(powers, powers) * gram[np.ix_(lower, lower)]
    return total


def thinnest_sum(names: Sequence[str], table: Floats) -> tuple[float, list[str], Floats]:
    """Of sums of products that use each parameter once: the least eigenvalue, the products, and their weights."""
    table = _bulk(table)
    powers = list(itertools.product((0, *_POWERS), repeat=len(names)))[1:]
    with np.errstate(all="ignore"):
        raised = {power: table**power for power in (0, *_POWERS)}
        products = np.array([np.prod([raised[p][i] for i, p in enumerate(each)], axis=0) for each in powers])
        correlation = np.nan_to_num(np.corrcoef(products))
    # A reciprocal that passes through infinity is correlated with nothing, or by one draw alone.
    signed = np.all(table > 0, axis=1) | np.all(table < 0, axis=1)
    choices = list(itertools.product(*([p for p in _POWERS if p > 0 or is_signed] for is_signed in signed)))
    place, penalties = {each: i for i, each in enumerate(powers)}, _ODD_POWER ** (np.array(choices) != 1).sum(1)
    options = []
    for blocks in list(_partitions(len(names)))[1:]:
        at = np.array([[place[tuple(each * block)] for block in blocks] for each in np.array(choices)])
        eigenvalues, vectors = np.linalg.eigh(correlation[at[:, :, None], at[:, None]])
        best = (np.abs(eigenvalues[:, 0]) * penalties).argmin()
        options.append((abs(eigenvalues[best, 0]), penalties[best], at[best], vectors[best, :, 0]))
    eigenvalue, _, chosen, direction = min(options, key=lambda option: option[0] * option[1])
    terms = [product_text(names, powers[index]) for index in chosen]
    return float(eigenvalue), terms, direction / products[chosen].std(axis=1)


def _partitions(count: int) -> Iterator[np.ndarray]:
    """Each way to divide so many items, as rows of ones and zeros in order of their first items. One block is first."""
    for labels in itertools.product(*(range(index + 1) for index in range(count))):
        if list(dict.fromkeys(labels)) == list(range(max(labels) + 1)):
            yield (np.arange(max(labels) + 1)[:, None] == labels).astype(int)


def product_text(names: Sequence[str], powers: Sequence[float] | Floats) -> str:
    pairs = sorted(zip(names, powers, strict=True), key=lambda pair: pair[1] < 0)
    text = "".join(f"{'*' if p > 0 else '/'}{name}{_unless_one('^{}', p)}" for name, p in pairs if p)
    return text[1:] if text[0] == "*" else f"1{text}"


def sum_text(terms: Sequence[str], weights: Floats) -> str:
    """Scaled so that the first term has the weight 1."""
    pairs = zip(terms, weights / weights[0], strict=True)
    text = "".join(f" {'+' if w > 0 else '-'} {_unless_one('{}*', w)}{term}" for term, w in pairs)
    return text.removeprefix(" + ").replace("*1/", "/")


def _unless_one(form: str, weight: float) -> str:
    return "" if abs(abs(weight) - 1) < 0.015 else form.format(f"{abs(weight):.3g}")


def _bulk(table: Floats) -> Floats:
    """Without the outermost draws, which would dominate any power."""
    table = table[:, :: table.shape[1] // _NUM_DRAWS or 1]
    low, high = np.quantile(table, [_TAIL, 1 - _TAIL], axis=1, keepdims=True)
    inner = table[:, ((table >= low) & (table <= high)).all(0)]
    return inner if inner.size and inner.std(axis=1).all() else table


def _standardised(table: Floats) -> Floats:
    return (table - table.mean(1, keepdims=True)) / table.std(1, keepdims=True)
