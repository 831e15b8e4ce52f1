"""The rank and the Cholesky factor of a scatter matrix, robust to roundoff from an outlier."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from hdjax._backends import get_backend, matmul, per_problem
from hdjax._core.implicit import attach_derivative_of
from hdjax._core.matrices import invert_from_factor
from hdjax._core.samples import compute_squared_norms
from hdjax._numerics.arithmetic import get_epsilon, safe_divide, safe_sqrt


def estimate_rank(gram: jax.Array) -> jax.Array:
    """Count the eigenvalues above roundoff, at a fifth of the cost of computing them.

    Each eigenvalue ``w`` adds ``(t / (t + w))**2`` to the count of those below the threshold ``t``.
    """
    scale = safe_divide(1, safe_sqrt(jnp.diagonal(gram)))
    correlation = gram * scale * scale[:, None]
    threshold = 16 * get_epsilon(correlation) * jnp.maximum(jnp.linalg.norm(correlation), 1)
    shifted = correlation / threshold + jnp.eye(len(gram), dtype=gram.dtype)
    inverse = invert_from_factor(lax.linalg.cholesky(shifted, symmetrize_input=False))
    return len(gram) - jnp.round((inverse**2).sum()).astype(jnp.int32)


@per_problem
def estimate_clipped_rank(is_needed: jax.Array, Z: jax.Array, indicator: jax.Array) -> jax.Array:
    """Return the rank of ``Z[indicator == 1]`` with clipped row norms; 0 unless ``is_needed``."""

    def compute_rank(_: jax.Array) -> jax.Array:
        # An outlier shifts the mean, but differences from a central row span the same space.
        rows = Z - Z[jnp.where(indicator > 0, compute_squared_norms(Z), jnp.inf).argmin()]
        squared_norms = indicator * compute_squared_norms(rows)
        is_nonzero = squared_norms > 0
        logs = jnp.log(jnp.where(is_nonzero, squared_norms, 1))
        mean_log = safe_divide(logs.sum(), is_nonzero.sum(dtype=Z.dtype))
        rows *= jnp.where(is_nonzero, jnp.exp(-jnp.maximum(logs, mean_log) / 2), 0)[:, None]
        return estimate_rank(matmul(rows.T, rows))

    return get_backend().apply_fallback(is_needed, compute_rank, jnp.int32(0))


def compute_cholesky_factor(
    matrix: jax.Array, Z: jax.Array, weights: jax.Array, diagonal: jax.Array
) -> jax.Array:
    """Factor ``matrix``, which must equal ``Z.T @ diag(weights) @ Z + diag(diagonal)``."""
    factor = per_problem(_factor_with_qr_fallback)(matrix, Z, weights, diagonal)
    return attach_derivative_of(_perturb_factor, factor, (matrix, factor))


def _factor_with_qr_fallback(
    matrix: jax.Array, Z: jax.Array, weights: jax.Array, diagonal: jax.Array
) -> jax.Array:
    def factor_by_qr(_: jax.Array) -> jax.Array:
        rows = jnp.vstack([Z * jnp.sqrt(weights)[:, None], jnp.diag(jnp.sqrt(diagonal))])
        factor = jnp.linalg.qr(rows, mode="r").T
        return factor * jnp.sign(jnp.diagonal(factor))

    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    # A smaller pivot has lost half its digits to cancellation.
    is_accurate = jnp.diagonal(factor) ** 2 > get_epsilon(factor) ** 0.5 * jnp.diagonal(matrix)
    return get_backend().apply_fallback(~is_accurate.all(), factor_by_qr, factor)


def _perturb_factor(params: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Return the Cholesky factor as a differentiable function of ``matrix``, given its value."""
    matrix, factor = params
    whiten = partial(solve_triangular, factor, lower=True)
    perturbation = whiten(whiten(matrix - lax.stop_gradient(matrix)).T)
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    return matmul(factor, lax.linalg.cholesky(identity + perturbation))
