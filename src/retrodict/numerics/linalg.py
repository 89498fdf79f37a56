"""Linear algebra on many small matrices at once. Cholesky factors and substitution also run in JAX."""

import numpy as np

from retrodict.language.arrays import Array, Floats, Namespace

LARGEST_FACTOR = 1e140  # Sums of products of two are still finite.


def cholesky(matrices: Array, xp: Namespace = np) -> Array:
    """From their lower triangles. NaN for each that is not positive definite, or holds anything but numbers."""
    if xp is not np:
        return xp.linalg.cholesky(matrices, symmetrize_input=False)
    usable = np.isfinite(matrices).all(axis=(-1, -2), keepdims=True)
    try:
        return np.where(usable, np.linalg.cholesky(np.where(usable, matrices, np.eye(matrices.shape[-1]))), np.nan)
    except np.linalg.LinAlgError:  # NumPy does not say which it was.
        return np.array([cholesky(one) for one in matrices]) if matrices.ndim > 2 else np.nan * matrices


def substitute(lower: Array, vectors: Array, xp: Namespace = np, transposed: bool = False) -> Array:
    """Solve `lower` x = `vectors`, or the same with its transpose. Leading axes broadcast."""
    shape = np.broadcast_shapes(vectors.shape, lower.shape[:-1])
    if xp is not np:
        from jax.lax.linalg import triangular_solve

        lower, columns = xp.broadcast_to(lower, (*shape, shape[-1])), xp.broadcast_to(vectors, shape)[..., None]
        return triangular_solve(lower, columns, left_side=True, lower=True, transpose_a=transposed)[..., 0]
    if transposed:  # Read backwards, the transpose is lower triangular too.
        return substitute(lower.mT[..., ::-1, ::-1], vectors[..., ::-1])[..., ::-1]
    x = np.empty(shape)
    for i in range(shape[-1]):  # SciPy would loop over the matrices instead, and there are far more of those.
        x[..., i] = (vectors[..., i] - np.vecdot(lower[..., i, :i], x[..., :i])) / lower[..., i, i]
    return x


def matvec(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[..., None])[..., 0]


def times(matrices: Floats, vectors: Floats) -> Floats:
    """As `matvec`, for many small matrices that lie along the last axis."""
    return np.einsum("...ijg,...jg->...ig", matrices, vectors)


def finite(x: Floats) -> Floats:
    """Zero in place of whatever is not a number or would overflow when squared."""
    return np.where(np.abs(x) < LARGEST_FACTOR, x, 0.0)


def equilibrated(matrix: Floats) -> tuple[Floats, Floats]:
    """A positive definite matrix scaled to a unit diagonal and kept clear of singular, and the scales."""
    scales = np.sqrt(np.diagonal(matrix, axis1=-2, axis2=-1))
    return matrix / scales[..., None] / scales[..., None, :] + 1e-14 * np.eye(matrix.shape[-1]), scales


def solve(matrix: Floats, vector: Floats) -> Floats:
    scaled, scales = equilibrated(matrix)
    return finite(np.linalg.solve(scaled, (vector / scales)[..., None])[..., 0] / scales)


def inverse_root(precision: Floats) -> Floats:
    """R with R Rᵀ the inverse of `precision`."""
    scaled, scales = equilibrated(precision)
    values, vectors = np.linalg.eigh(scaled)
    return vectors / np.sqrt(np.maximum(values, 1e-14))[..., None, :] / scales[..., None]


def inverse(matrix: Floats) -> Floats:
    return np.asarray(np.linalg.inv(matrix), np.float64)


def covariance_root(points: Floats) -> Floats:
    """The Cholesky factor of their covariance, with a little added so that repeated points leave it some width."""
    centre = points.mean(0)
    offsets = points - centre
    covariance = offsets.T @ offsets / max(len(points) - 1, 1)
    return np.linalg.cholesky(covariance + np.diag(1e-9 * np.diag(covariance) + (1e-12 * centre) ** 2 + 1e-200))


def widest_first(root: Floats) -> np.ndarray:
    """The axes in turn, each the widest given those before it, where `root`ᵀ `root` is the covariance."""
    rest = root.copy()
    order: list[int] = []
    for _ in range(len(root)):
        widths = (rest**2).sum(0)
        widths[order] = -1
        order.append(axis := int(widths.argmax()))
        rest -= np.outer(rest[:, axis], rest[:, axis] @ rest) / max(widths[axis], 1e-300)
    return np.array(order)
