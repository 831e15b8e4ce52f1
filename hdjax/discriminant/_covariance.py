"""A shrunk covariance, factored in the smaller of the two dimensions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from hdjax._backends import matmul
from hdjax._core.matrices import get_factor_log_determinant, invert_factor
from hdjax._numerics.arithmetic import get_epsilon, safe_divide, safe_sqrt
from hdjax.discriminant._rank import compute_cholesky_factor, estimate_clipped_rank, estimate_rank

SINGULAR_MESSAGE = "the covariance is singular; increase shrinkage, or pass shrinkage=None"


class Covariance(NamedTuple):
    """``weight * Z.T @ Z + ridge * I`` on the non-constant columns."""

    Z: jax.Array  # (n, p)
    weight: jax.Array
    ridge: jax.Array
    cholesky_factor: jax.Array  # of this matrix or, if p > n, of weight * Z @ Z.T + ridge * I
    column_count: jax.Array  # of the non-constant columns
    shrinkage: jax.Array
    rank: jax.Array
    is_invertible: jax.Array

    @property
    def is_wide(self) -> bool:
        return len(self.cholesky_factor) < self.Z.shape[1]

    def apply_inverse(self, rows: jax.Array) -> jax.Array:
        """Return ``rows`` times the inverse, by Woodbury's identity if ``p > n``."""
        if not self.is_wide:
            return cho_solve((self.cholesky_factor, True), rows.T).T
        dual = cho_solve((self.cholesky_factor, True), matmul(self.Z, rows.T))
        return (rows - self.weight * matmul(dual.T, self.Z)) / self.ridge

    def factor_inverse(self) -> tuple[jax.Array, jax.Array]:
        """Return the ``factor`` and the ``diagonal`` of ``QDAResult``, the latter as a scalar."""
        if not self.is_wide:
            return invert_factor(self.cholesky_factor), jnp.zeros_like(self.ridge)
        factor = solve_triangular(self.cholesky_factor, self.Z, lower=True)
        return safe_sqrt(self.weight / self.ridge) * factor, 1 / self.ridge

    def compute_log_determinant(self) -> jax.Array:
        factor_term = get_factor_log_determinant(self.cholesky_factor)
        if not self.is_wide:
            return factor_term
        return factor_term + (self.column_count - len(self.cholesky_factor)) * jnp.log(self.ridge)


def estimate_covariance(
    Z: jax.Array,
    indicator: jax.Array,
    squared_norms: jax.Array,
    gram: jax.Array,
    dof: jax.Array,
    is_varying: jax.Array,
    shrinkage: jax.Array | None,
    use_ledoit_wolf: bool,
) -> Covariance:
    """Shrink ``gram / dof`` towards its mean variance times the identity.

    ``indicator`` selects rows of ``Z``, ``gram`` is their smaller Gram matrix, and ``dof`` their
    degrees of freedom. ``squared_norms`` are those of all rows. ``shrinkage=None`` selects Ledoit
    and Wolf's estimate if ``use_ledoit_wolf`` or if the matrix is singular, and otherwise 0.
    """
    is_wide, column_count = len(Z) < Z.shape[1], is_varying.sum(dtype=Z.dtype)
    trace, squared_frobenius = jnp.trace(gram), (gram**2).sum()
    rank = jnp.minimum(estimate_rank(lax.stop_gradient(gram)), dof.astype(jnp.int32))
    if not is_wide:
        # Roundoff from an outlier can make a matrix of full rank appear singular.
        needs_check = (rank < column_count) & (dof >= column_count)
        clipped_rank = estimate_clipped_rank(needs_check, Z, indicator)
        is_underestimated = needs_check & (clipped_rank == column_count)
        rank = jnp.where(is_underestimated, column_count.astype(jnp.int32), rank)
    # Woodbury's identity needs a ridge, even if few of the columns vary.
    is_singular = is_wide | (rank < column_count)
    # A class of zero variance gets the unit variance that Z was scaled to.
    mean_variance = jnp.where(trace > 0, safe_divide(trace, dof * column_count), 1)
    # Less shrinkage than this is below the roundoff error of a singular matrix.
    min_shrinkage = lax.stop_gradient(
        16 * get_epsilon(Z) * safe_divide(safe_sqrt(squared_frobenius) * column_count, trace)
    )

    if shrinkage is None:
        estimate = estimate_shrinkage(
            gram, indicator * squared_norms, indicator.sum(), column_count
        )
        # Two rows have opposite residuals, for which the estimated sampling variance is 0.
        estimate = jnp.where(dof > 1, estimate, 1)
        shrinkage = jnp.where(
            is_singular, jnp.clip(estimate, 2 * min_shrinkage, 1), estimate * use_ledoit_wolf
        )

    weight, ridge = safe_divide(1 - shrinkage, dof), shrinkage * mean_variance
    diagonal = jnp.full(len(Z), ridge) if is_wide else jnp.where(is_varying, ridge, 1)
    matrix = weight * gram + jnp.diag(diagonal)
    if is_wide:
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    else:
        factor = compute_cholesky_factor(matrix, Z, weight * indicator, diagonal)
    is_invertible = (factor[-1, -1] > 0) & (
        ~is_singular | (shrinkage > min_shrinkage) | (shrinkage == 1)
    )
    return Covariance(
        indicator[:, None] * Z, weight, ridge, factor, column_count, shrinkage, rank, is_invertible
    )


def estimate_shrinkage(
    gram: jax.Array, squared_norms: jax.Array, row_count: jax.Array, column_count: jax.Array
) -> jax.Array:
    """Return Ledoit and Wolf's estimate, from either Gram matrix of the residuals."""
    squared_frobenius = (gram**2).sum()
    sampling_variance = (squared_norms**2).sum() - safe_divide(squared_frobenius, row_count)
    target_distance = squared_frobenius - safe_divide(jnp.trace(gram) ** 2, column_count)
    is_below_one = sampling_variance < target_distance
    ratio = safe_divide(sampling_variance, jnp.where(is_below_one, target_distance, 0))
    return jnp.maximum(jnp.where(is_below_one, ratio, 1), 0)
