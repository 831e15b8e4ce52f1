"""The sample covariance and correlation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends import get_backend, per_problem
from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.implicit import attach_derivative_of
from hdjax._core.inputs import Data, as_float
from hdjax._core.matrices import build_off_diagonal_mask
from hdjax._numerics.arithmetic import safe_divide, safe_sqrt
from hdjax._operators.moments import ColumnMoments, compute_checked_moments

CONSTANT_COLUMN_MESSAGE = "X must have no constant column, which has no correlation"


@name_invalid_columns
def covariance(X: Data) -> jax.Array:
    """The covariance of the columns of ``X (n, p)`` about their means, with divisor ``n``.

    Example:
        >>> hdjax.covariance([[0, 0], [2, 4]]).tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """
    return check_result(*_compute_covariance(as_float("X", X, shape=("n", "p"))))


@name_invalid_columns
def correlation(X: Data) -> jax.Array:
    """The correlations of the columns of ``X (n, p)``. A constant column raises ``ValueError``.

    Example:
        >>> hdjax.correlation([[0, 4], [2, 0]]).round(4).tolist()
        [[1.0, -1.0], [-1.0, 1.0]]
    """
    X = as_float("X", X, shape=("n", "p"), normalize=_normalize_columns)
    return check_result(*compute_correlation(X))


def _normalize_columns(X: np.ndarray) -> np.ndarray:
    """Return the columns centred and scaled to at most 1, which keeps their correlations."""
    deviations = X.astype(float) - np.median(X, 0)
    scale = np.abs(deviations).max(0)
    return deviations / np.where(scale > 0, scale, 1)


@jax.jit
def compute_correlation(X: jax.Array) -> tuple[jax.Array, Checks]:
    moments, checks = compute_checked_moments("X", X)
    checks &= build_checks({CONSTANT_COLUMN_MESSAGE: moments.unit > 0})
    scale = safe_divide(1, lax.stop_gradient(moments.unit)) * safe_divide(
        1, safe_sqrt(len(X) * moments.variance)
    )
    S = _compute_centered_gram(X, moments, scale, checks.ok)
    S = jnp.where(jnp.abs(S) > 1, jnp.sign(S), S)
    S = jnp.where(build_off_diagonal_mask(len(S)), S, 1)
    return mask_invalid_result(checks.ok, S), checks


@jax.jit
def _compute_covariance(X: jax.Array) -> tuple[jax.Array, Checks]:
    moments, checks = compute_checked_moments("X", X)
    in_range = jnp.isfinite((moments.unit * safe_sqrt(2 * moments.variance)) ** 2)
    checks &= build_checks({f"X has values whose squares overflow {X.dtype}; rescale it": in_range})
    # A power of two near 1 / sqrt(n) keeps the sums in range, and adds no roundoff.
    scale = 0.5 ** ((len(X).bit_length() + 1) // 2)
    gram = _compute_centered_gram(X, moments, jnp.full_like(moments.unit, scale), checks.ok)
    return mask_invalid_result(checks.ok, gram / (len(X) * scale**2)), checks


def _compute_centered_gram(
    X: jax.Array, moments: ColumnMoments, scale: jax.Array, ok: jax.Array
) -> jax.Array:
    """Return the exactly symmetric Gram matrix of the centred columns times ``scale``."""

    def compute_differentiable_gram(
        params: tuple[tuple[jax.Array, ColumnMoments, jax.Array], jax.Array],
    ) -> jax.Array:
        X, moments, scale = replace_invalid_inputs(params[1], params[0])
        return get_backend().compute_gram((moments.get_deviations(X) * scale).T)

    def compute_gram_by_panels(X: jax.Array, moments: ColumnMoments, scale: jax.Array) -> jax.Array:
        def build_panel(rows: jax.Array, weight: jax.Array) -> jax.Array:
            return moments.get_deviations(rows) * scale * weight[:, None]

        return get_backend().compute_panel_gram(build_panel, X, jnp.ones_like(X[:, 0]))

    gram = replace_invalid_inputs(ok, per_problem(compute_gram_by_panels)(X, moments, scale))
    return attach_derivative_of(compute_differentiable_gram, gram, ((X, moments, scale), ok))
