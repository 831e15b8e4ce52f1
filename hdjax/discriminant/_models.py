"""Construction of the classifiers from means, priors and inverse covariances."""

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import matmul
from hdjax._numerics.arithmetic import get_epsilon, safe_divide, safe_sqrt
from hdjax.discriminant._classes import compute_log_priors
from hdjax.discriminant._result import LDAResult, QDAResult
from hdjax.spectral.internal import attach_eigenpair_derivative, multiply_symmetric, orient_by_first


def build_linear_model(
    means: jax.Array,
    priors: jax.Array,
    coef: jax.Array,
    shrinkage: jax.Array,
    *,
    rank: jax.Array,
    ok: jax.Array,
) -> LDAResult:
    """Build the result from ``coef``, the centred class means times the inverse covariance."""
    center = matmul(priors, means)
    inner_products = matmul(coef, (means - center).T)
    intercept = compute_log_priors(priors) - jnp.diagonal(inner_products) / 2 - matmul(coef, center)

    # The axes lie in the span of coef, so they come from a matrix with one row per class.
    sqrt_priors, axis_count = safe_sqrt(priors), min(len(means) - 1, means.shape[1])
    between = sqrt_priors * sqrt_priors[:, None] * (inner_products + inner_products.T) / 2
    values, columns = jnp.linalg.eigh(lax.stop_gradient(between), symmetrize_input=False)
    values, vectors = values[::-1][:axis_count], columns.T[::-1][:axis_count]
    # The first class that is not at the centre of an axis is on its negative side.
    vectors = -orient_by_first(vectors, jnp.abs(vectors) > get_epsilon(vectors) ** 0.5)
    values, vectors = attach_eigenpair_derivative(
        multiply_symmetric, between, (values, vectors), ok
    )
    values = jnp.where(values > 16 * get_epsilon(values) * values[0], values, 0)
    directions = matmul(safe_divide(vectors * sqrt_priors, safe_sqrt(values)[:, None]), coef)
    return LDAResult(coef, intercept, means, priors, directions, values, shrinkage, rank)


def build_quadratic_model(
    means: jax.Array,
    priors: jax.Array,
    factor: jax.Array,
    diagonal: jax.Array,
    log_determinant: jax.Array,
    shrinkage: jax.Array,
    *,
    rank: jax.Array,
) -> QDAResult:
    intercept = compute_log_priors(priors) - log_determinant / 2
    return QDAResult(means, priors, factor, diagonal, intercept, shrinkage, rank)
