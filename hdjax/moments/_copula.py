"""The correlation matrix of a Gaussian copula, and its repair."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul
from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.implicit import attach_implicit_derivative
from hdjax._core.inputs import Data, as_flag, as_scalar
from hdjax._core.matrices import (
    as_square,
    check_covariance,
    replace_invalid_matrix,
    scale_to_unit_diagonal,
)
from hdjax._numerics.arithmetic import safe_divide
from hdjax.moments._kendall import as_ordered, compute_kendall_tau

_EIGENVALUE_FLOOR = 1e-3


@name_invalid_columns
def copula_correlation(X: Data, *, repair: bool = True) -> jax.Array:
    """``sin(pi / 2 * kendall_tau(X))``, repaired to be positive definite.

    It estimates the correlations of a Gaussian whose variables were each passed through an unknown
    increasing map. It depends only on ranks, so its derivative is zero and omits its jumps.

    Args:
        X: Data, shape ``(n, p)``.
        repair: Apply ``hdjax.graphs.repair_correlation``. Without it the matrix is usually
            indefinite when ``p`` is near ``n`` or above. Static.

    Example:
        >>> X = np.array([[1.0, 1.0], [2.0, 3.0], [3.0, 2.0]])
        >>> round(float(hdjax.copula_correlation(np.exp(X))[0, 1]), 4)
        0.5
    """
    return check_result(*estimate_copula_correlation(as_ordered(X), as_flag("repair", repair)))


@name_invalid_columns
def repair_correlation(S: Data, *, floor: Data = _EIGENVALUE_FLOOR) -> jax.Array:
    """A positive definite correlation matrix near that of ``S (p, p)``.

    ``S`` is scaled to a unit diagonal, its eigenvalues are raised to ``floor``, and it is scaled
    again. The derivative exists at repeated eigenvalues too.

    Example:
        >>> hdjax.graphs.repair_correlation([[1, 2], [2, 1]], floor=1).round(4).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    S = as_square("S", S)
    return check_result(*_clip_eigenvalues(S, as_scalar("floor", floor, S.dtype)))


@partial(jax.jit, static_argnums=1)
def estimate_copula_correlation(X: jax.Array, repair: bool = True) -> tuple[jax.Array, Checks]:
    taus, checks = compute_kendall_tau(X)
    S = jnp.sin(jnp.pi / 2 * replace_invalid_inputs(checks.ok, taus))
    if repair:
        S = _clip_eigenvalues(S, jnp.asarray(_EIGENVALUE_FLOOR, S.dtype))[0]
    return mask_invalid_result(checks.ok, S), checks


@jax.jit
def _clip_eigenvalues(S: jax.Array, floor: jax.Array) -> tuple[jax.Array, Checks]:
    checks = check_covariance("S", S)
    checks &= build_checks({"floor must be positive and finite": (floor > 0) & (floor < jnp.inf)})
    correlation, _ = scale_to_unit_diagonal(replace_invalid_matrix(checks.ok, S))
    deficit = (
        replace_invalid_inputs(checks.ok, floor) * jnp.eye(len(S), dtype=S.dtype) - correlation
    )
    repaired, _ = scale_to_unit_diagonal(correlation + _project_to_semidefinite(deficit))
    return mask_invalid_result(checks.ok, repaired), checks


class _Eigendecomposition(NamedTuple):
    matrix: jax.Array
    eigenvalues: jax.Array
    eigenvectors: jax.Array


def _project_to_semidefinite(A: jax.Array) -> jax.Array:
    """Return ``A`` with its negative eigenvalues set to 0, which is a root of ``Y (Y - A) = 0``."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(A), symmetrize_input=False)
    projection = matmul(vectors * jnp.maximum(values, 0), vectors.T)
    params = _Eigendecomposition(A, values, vectors)
    projection = attach_implicit_derivative(
        _compute_projection_residual, _solve_in_eigenbasis, projection, params
    )
    return get_backend().symmetrize(projection)


def _compute_projection_residual(Y: jax.Array, params: _Eigendecomposition) -> jax.Array:
    return matmul(Y, Y - params.matrix) + matmul(Y - params.matrix, Y)


def _solve_in_eigenbasis(rhs: jax.Array, _: jax.Array, params: _Eigendecomposition) -> jax.Array:
    """In the eigenbasis the Jacobian is diagonal, and has no differences of eigenvalues."""
    magnitude, vectors = jnp.abs(params.eigenvalues), params.eigenvectors
    rotated = safe_divide(matmul(vectors.T, matmul(rhs, vectors)), magnitude[:, None] + magnitude)
    return matmul(vectors, matmul(rotated, vectors.T))
