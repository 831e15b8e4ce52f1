"""The leading singular vectors of a data matrix, from the smaller of its two Gram matrices."""

from functools import partial

import jax
import jax.numpy as jnp

from hdjax._backends import get_backend, matmul
from hdjax._numerics.arithmetic import safe_divide, safe_sqrt
from hdjax._operators.moments import compute_column_moments
from hdjax.spectral._deflation import compute_pairs_by_deflation, is_above_roundoff
from hdjax.spectral._derivative import Eigenpairs
from hdjax.spectral._orientation import normalize_signs
from hdjax.spectral._products import multiply_gram, multiply_scatter, multiply_symmetric
from hdjax.spectral._subspace import (
    build_fixed_start,
    find_leading_eigenpairs,
    get_block_size,
)

# Beyond this size, forming a Gram matrix costs more than the products that it would save.
MAX_STORED_GRAM_SIZE = 1024
_MAX_PRODUCTS = 1000


def compute_singular_pairs(
    X: jax.Array, k: int, *, center: bool, left_vectors: bool
) -> tuple[Eigenpairs, jax.Array, jax.Array]:
    """Return the leading eigenpairs of ``Z.T @ Z``, its trace, and the column means of ``X``.

    ``Z`` is ``X``, centred if ``center``. With ``left_vectors`` the pairs are those of ``Z @ Z.T``.
    Call it inside ``per_problem``.
    """
    backend, moments = get_backend(), compute_column_moments(X, center=center)

    def build_panel(rows: jax.Array, weight: jax.Array) -> jax.Array:
        return moments.get_deviations(rows) * weight[:, None]

    Z, is_wide, size = moments.copy(X), len(X) < X.shape[1], min(X.shape)
    use_full_decomposition = 4 * get_block_size(k, size) > size
    if use_full_decomposition or size <= MAX_STORED_GRAM_SIZE:
        if is_wide:
            gram = backend.compute_gram(Z)
        else:
            gram = backend.compute_panel_gram(build_panel, X, jnp.ones_like(X[:, 0]))
        trace, multiply = jnp.trace(gram), partial(multiply_symmetric, gram)
    else:
        trace, multiply = (Z**2).sum(), partial(multiply_gram if is_wide else multiply_scatter, Z)

    if use_full_decomposition:
        values, columns = jnp.linalg.eigh(gram, symmetrize_input=False)
        values, vectors, converged = values[::-1][:k], columns.T[::-1][:k], jnp.bool_(True)
    else:
        zero, start = jnp.zeros_like(trace), build_fixed_start(k, size, X.dtype)
        values, vectors, _, _, converged = find_leading_eigenpairs(
            multiply, start, k, zero, zero, jnp.int32(_MAX_PRODUCTS)
        )
    if is_wide != left_vectors:
        vectors = matmul(vectors, Z) if is_wide else backend.matmul_transposed(vectors, Z)
        vectors = safe_divide(vectors, safe_sqrt(values)[:, None])

    is_accurate = converged & is_above_roundoff(values)[-1] & (values[-1] > 0)
    (values, vectors), mean = backend.apply_fallback(
        ~is_accurate & jnp.isfinite(trace),
        lambda _: compute_pairs_by_deflation(X, k, center=center, left_vectors=left_vectors),
        ((values, vectors), moments.origin + moments.offset),
    )
    return (values, normalize_signs(vectors)), trace, mean
