"""Exact linear dependences that the number of rows does not force.

One QR factorisation finds them all if ``p < n``. Otherwise the problem is NP-hard. The nodewise
Lassos find the short ones, and this module the long ones that data have: the dummies of a factor,
which are adjacent, and totals, which sparse regression recovers in any order.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends import matmul, per_problem
from hdjax._core.matrices import invert_factor
from hdjax._numerics.arithmetic import get_epsilon
from hdjax._numerics.indexing import get_slice, update_slice
from hdjax.inference._least_squares import factor_gram, select_largest

_PROBE_COUNT = 4
_PURSUIT_COUNT, _PURSUIT_STEPS, _MAX_PURSUIT_SIZE = 8, 8, 100
_RIDGE = 4  # times eps; keeps the factor of dependent columns invertible


def count_distinct_rows(X: jax.Array) -> jax.Array:
    """Return the number of distinct rows of a standardised ``X``, which bounds its rank."""
    direction = _draw_probes(X.shape[1], X)[0] / math.sqrt(X.shape[1])
    projections = jnp.sort(matmul(lax.stop_gradient(X), direction))
    return 1 + (jnp.diff(projections) > 16 * get_epsilon(X)).sum(dtype=jnp.int32)


def find_dependent_columns(
    X: jax.Array, row_count: jax.Array, priority: jax.Array, scores: jax.Array
) -> jax.Array:
    """Return the mask of the columns of a standardised ``X`` that take part in a dependence.

    ``row_count`` is the number of distinct rows. The columns of highest ``priority`` are tested as
    totals, starting from their Lasso residuals, which are the rows of ``scores``.
    """
    (n, p), X = X.shape, X / math.sqrt(len(X))
    mask = per_problem(_scan_windows)(X, row_count)
    if p < n or n < 4:
        return mask
    totals = select_largest(jnp.where(mask, -jnp.inf, priority), min(_PURSUIT_COUNT, p))
    find_parts = jax.vmap(per_problem(_find_parts), (None, 0, 0, None))
    return mask | find_parts(X, totals, scores[totals], row_count).any(0)


def _find_parts(
    X: jax.Array, total: jax.Array, score: jax.Array, row_count: jax.Array
) -> jax.Array:
    """Return the mask of column ``total`` and its parts, if subspace pursuit fits it exactly."""
    (n, p), target = X.shape, X[:, total]
    size, is_total = min(n // 2, _MAX_PURSUIT_SIZE), jnp.arange(p) == total

    def fit_largest(priority: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        columns = select_largest(jnp.where(is_total, -1, priority), count)
        design = X[:, columns]
        cholesky = factor_gram(design)
        coef = cholesky.solve(matmul(target, design))
        coef += cholesky.solve(matmul(target - matmul(design, coef), design))
        return jnp.zeros_like(X[0]).at[columns].set(coef), target - matmul(design, coef)

    def prune_and_extend(_: int, fit: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        coef, residual = fit_largest(jnp.abs(fit[0]), 2 * size // 3)
        return fit_largest(jnp.where(coef == 0, jnp.abs(matmul(residual, X)), jnp.inf), size)

    coef, residual = lax.fori_loop(0, _PURSUIT_STEPS, prune_and_extend, (matmul(score, X), score))
    tolerance = _get_tolerance(X)
    is_exact = (matmul(residual, residual) < tolerance**2) & (size < row_count - 1)
    return is_exact & (is_total | (coef**2 > tolerance))


def _scan_windows(X: jax.Array, row_count: jax.Array) -> jax.Array:
    """Factor sliding windows of columns. Any ``n // 2`` adjacent columns share a window."""
    n, p = X.shape
    width = p if p < n else max(3 * n // 4, 1)
    stride = max(width - n // 2 + 1, 1)

    def scan_window(index: jax.Array, mask: jax.Array) -> jax.Array:
        start = jnp.minimum(index * stride, p - width)
        is_dependent, rank = _find_in_window(X, start, width)
        # Columns that span all the centred rows span every other column, whatever their meaning.
        return mask | is_dependent & ((rank < row_count - 1) | (p <= n // 2))

    return lax.fori_loop(0, 1 + math.ceil((p - width) / stride), scan_window, jnp.zeros(p, bool))


def _find_in_window(X: jax.Array, start: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Return the mask of the columns in a dependence within the window's span, and its rank."""
    (n, p), eps = X.shape, get_epsilon(X)
    window, tolerance = get_slice(X, (0, start), (n, width)), _get_tolerance(X)
    augmented = jnp.concatenate([window, _RIDGE * eps * jnp.eye(width, dtype=X.dtype)])
    if width == p:
        factor = jnp.linalg.qr(augmented, mode="r")
    else:
        basis, factor = jnp.linalg.qr(augmented)
    inverse = invert_factor(factor.T)
    # The norm of a column of inverse is 1 over that column's distance from the span of the others.
    is_dependent = (inverse**2).sum(0) * tolerance**2 > 1
    rank = (jnp.abs(jnp.diagonal(factor)) > tolerance).sum(dtype=jnp.int32)
    if width == p:
        return is_dependent, rank

    basis, normals = basis[:n], _draw_probes(n, X)
    for _ in range(2):  # the second pass removes the roundoff error of the first
        normals -= matmul(matmul(normals, basis), basis.T)
    is_spanned = (jnp.abs(matmul(normals, X)) < tolerance).all(0)
    is_spanned = update_slice(is_spanned, jnp.zeros_like(is_dependent), (start,))
    combinations = matmul(_draw_probes(p, X) * is_spanned, X.T)
    is_part = (matmul(matmul(combinations, basis), inverse) ** 2 > tolerance).any(0)
    return update_slice(is_spanned, is_dependent | is_part, (start,)), rank


def _get_tolerance(X: jax.Array) -> float:
    """Return the distance from a span below which a column of norm 1 lies in it."""
    return get_epsilon(X) ** 0.6


def _draw_probes(length: int, X: jax.Array) -> jax.Array:
    """Return fixed Gaussian vectors, which test a subspace without forming its basis."""
    return jnp.asarray(np.random.default_rng(0).normal(size=(_PROBE_COUNT, length)), X.dtype)
