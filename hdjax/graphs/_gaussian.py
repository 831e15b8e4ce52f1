"""Partial correlations, conditioning and the likelihood of a Gaussian, from its precision."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul, per_problem
from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
    require_finite,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.implicit import attach_derivative_of
from hdjax._core.inputs import Data, as_array, as_float, as_optional, check_columns, check_shape
from hdjax._core.matrices import (
    as_square,
    attach_inverse_derivative,
    build_off_diagonal_mask,
    check_covariance,
    compute_log_determinant,
    invert_spd,
    is_nonsingular,
    replace_invalid_matrix,
    scale_to_unit_diagonal,
)
from hdjax._numerics.indexing import take_submatrix
from hdjax.graphs._results import Conditional

_MIN_SWITCH_SIZE = 64  # the number of variables from which a smaller inverse is also compiled


@name_invalid_columns
def partial_correlation(precision: Data) -> jax.Array:
    """The correlation of each pair given all the other variables, with 1 on the diagonal.

    Example:
        >>> hdjax.graphs.partial_correlation([[4.0, -1.0], [-1.0, 1.0]]).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    return check_result(*_compute_partial_correlation(as_square("precision", precision)))


@track_columns
def conditional(precision: Data, observed: Data, x: Data, *, mean: Data = None) -> Conditional:
    """The distribution of a Gaussian given some of its variables.

    Args:
        precision: Positive definite, shape ``(p, p)``.
        observed: A boolean mask, shape ``(p,)``.
        x: Values, shape ``(p,)``. Those not observed are ignored, and may be NaN.
        mean: Shape ``(p,)``; by default zero.

    Example:
        >>> precision = [[4.0, -1.0], [-1.0, 1.0]]
        >>> result = hdjax.graphs.conditional(precision, [False, True], [np.nan, 2.0])
        >>> result.mean.tolist(), result.covariance.tolist()
        ([0.5, 2.0], [[0.25, 0.0], [0.0, 0.0]])
    """
    check_columns(precision=precision, observed=observed, x=x, mean=mean)
    K, observed = as_square("precision", precision), as_array("observed", observed)
    if observed.dtype != bool:
        raise TypeError(f"observed must be a boolean mask, not indices; got {observed.dtype}")
    shape = (len(K),)
    check_shape("observed", observed, shape)
    x, mean = as_float("x", x, K.dtype, shape), as_optional("mean", mean, K.dtype, shape)
    return check_result(*_compute_conditional(K, observed, x, mean))


@name_invalid_columns
def negative_log_likelihood(S: Data, precision: Data) -> jax.Array:
    """``(<S, precision> - logdet precision + p log(2 pi)) / 2``: the loss per row of a sample.

    With the covariance ``S`` of held-out rows it is a criterion that ``tune`` can minimise.

    Example:
        >>> round(float(hdjax.graphs.negative_log_likelihood([[1.0]], [[1.0]])), 4)
        1.4189
    """
    check_columns(S=S, precision=precision)
    S = as_square("S", S)
    return check_result(
        *compute_likelihood_loss(S, as_float("precision", precision, S.dtype, S.shape))
    )


def invert_with_checks(name: str, matrix: jax.Array, hint: str = "") -> tuple[jax.Array, Checks]:
    """Return the differentiable inverse of ``matrix``, or the identity if it is not definite."""
    checks = check_covariance(name, matrix)
    inverse, _ = per_problem(invert_spd)(replace_invalid_matrix(checks.ok, matrix))
    is_definite = is_nonsingular(inverse * jnp.diagonal(matrix))
    checks &= build_checks({f"{name} must be positive definite{hint}": is_definite})
    matrix = replace_invalid_matrix(checks.ok, matrix)
    inverse = attach_inverse_derivative(matrix, replace_invalid_matrix(checks.ok, inverse))
    return replace_invalid_matrix(checks.ok, inverse), checks


@jax.jit
def compute_likelihood_loss(S: jax.Array, precision: jax.Array) -> tuple[jax.Array, Checks]:
    checks = build_checks(require_finite(S=S)) & check_covariance("precision", precision)
    K = replace_invalid_matrix(checks.ok, precision)
    logdet = compute_log_determinant(lax.stop_gradient(K))
    checks &= build_checks({"precision must be positive definite": jnp.isfinite(logdet)})
    K, S = replace_invalid_matrix(checks.ok, K), replace_invalid_inputs(checks.ok, S)
    logdet = attach_derivative_of(
        compute_log_determinant, replace_invalid_inputs(checks.ok, logdet), K
    )
    loss = ((S * K).sum() - logdet + len(S) * math.log(2 * math.pi)) / 2
    return mask_invalid_result(checks.ok, loss), checks


@jax.jit
def _compute_partial_correlation(precision: jax.Array) -> tuple[jax.Array, Checks]:
    checks = check_covariance("precision", precision)
    scaled, _ = scale_to_unit_diagonal(replace_invalid_matrix(checks.ok, precision))
    result = jnp.where(build_off_diagonal_mask(len(scaled)), 0 - scaled, 1)
    return mask_invalid_result(checks.ok, result), checks


@jax.jit
def _compute_conditional(
    K: jax.Array, observed: jax.Array, x: jax.Array, mean: jax.Array | None
) -> tuple[Conditional, Checks]:
    mean, x = jnp.zeros_like(x) if mean is None else mean, jnp.where(observed, x, 0)
    covariance, is_definite = per_problem(_invert_submatrix)(K, ~observed)
    conditions = {"precision must be positive definite": is_definite}
    checks = check_covariance("precision", K) & build_checks(
        conditions | require_finite(x=x, mean=mean)
    )
    K = replace_invalid_matrix(checks.ok, K)
    x, mean = replace_invalid_inputs(checks.ok, (x, mean))
    # The other entries of K would make reverse-mode second derivatives incorrect.
    block = jnp.where(observed[:, None] | observed, 0, K)
    covariance = attach_inverse_derivative(block, replace_invalid_inputs(checks.ok, covariance))
    shift = matmul(covariance, matmul(K, jnp.where(observed, x - mean, 0)))
    result = Conditional(jnp.where(observed, x, mean - shift), covariance)
    return mask_invalid_result(checks.ok, result), checks


def _invert_submatrix(K: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the inverse of ``K`` on ``mask``, with zeros elsewhere, and whether it exists."""
    backend, p = get_backend(), len(K)
    indices, count = backend.find_nonzero(mask, p)
    block_indices = jnp.cumsum(mask, dtype=jnp.int32) - mask

    def invert_padded_block(length: int) -> tuple[jax.Array, jax.Array]:
        is_used = jnp.arange(length) < count
        block = replace_invalid_matrix(
            is_used[:, None] & is_used, take_submatrix(K, indices[:length])
        )
        inverse, _ = invert_spd(block)
        dense_inverse = jnp.where(mask[:, None] & mask, take_submatrix(inverse, block_indices), 0)
        return dense_inverse, is_nonsingular(inverse * jnp.diagonal(block))

    if p < _MIN_SWITCH_SIZE:
        return invert_padded_block(p)
    return backend.switch_on_length(count, [p // 4, p], invert_padded_block)
