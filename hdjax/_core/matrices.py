"""Validation, scaling and inversion of symmetric matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from hdjax._backends import get_backend, matmul
from hdjax._core.failure import Checks, build_checks, require_finite
from hdjax._core.frames import check_labels, get_column_labels, get_row_labels
from hdjax._core.implicit import attach_implicit_derivative
from hdjax._core.inputs import Data, as_array, as_float
from hdjax._numerics.arithmetic import get_epsilon, reduce_together

_SYMMETRY_TOLERANCE = 1e-3  # on the correlation scale; admits a matrix with rounded entries


def as_square(name: str, value: Data, dtype: Any = None) -> Any:
    """Return ``value`` as a float matrix of shape ``(p, p)``."""
    array = as_array(name, value)
    if array.ndim == 2 and array.shape[0] != array.shape[1]:
        hint = _get_data_hint(name)
        raise ValueError(f"{name} must be a square matrix, got shape {array.shape}{hint}")
    if array.ndim == 2 and (rows := get_row_labels(value)) is not None:
        labels = {f"the rows of {name}": rows, "its columns": get_column_labels(value) or ()}
        if set(rows) == set(labels["its columns"]):
            check_labels(labels, value)
    return as_float(name, array, dtype, ("p", "p"))


def build_off_diagonal_mask(p: int) -> jax.Array:
    return ~jnp.eye(p, dtype=bool)


def find_edges(matrix: jax.Array) -> jax.Array:
    """Return the mask of the non-zero off-diagonal entries. It is false at NaN."""
    return (jnp.abs(matrix) > 0) & build_off_diagonal_mask(len(matrix))


def scale_to_unit_diagonal(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a symmetric ``matrix`` scaled to a unit diagonal, and the scale of each variable."""
    scale = 1 / jnp.sqrt(jnp.diagonal(matrix))
    is_off_diagonal = build_off_diagonal_mask(len(matrix))
    return jnp.where(is_off_diagonal, matrix * (scale[:, None] * scale), 1), scale


def check_covariance(name: str, matrix: jax.Array) -> Checks:
    """Check that ``matrix`` is finite and symmetric with a positive diagonal; not definiteness."""
    diagonal = jnp.diagonal(matrix)
    std = jnp.sqrt(jnp.abs(lax.stop_gradient(diagonal)))
    tolerance = _SYMMETRY_TOLERANCE * std[:, None] * std
    conditions = require_finite(**{name: matrix})
    is_symmetric = jnp.abs(matrix - matrix.T) <= tolerance
    conditions[f"{name} must be symmetric{_get_data_hint(name)}"] = is_symmetric
    conditions[f"{name} must have a positive diagonal; drop any constant variable"] = diagonal > 0
    return build_checks(conditions)


def replace_invalid_matrix(ok: jax.Array, matrix: jax.Array) -> jax.Array:
    """Return the symmetric part of ``matrix`` if ``ok``, else the identity."""
    return jnp.where(ok, get_backend().symmetrize(matrix), jnp.eye(len(matrix), dtype=matrix.dtype))


def compute_trace(matrix: jax.Array) -> jax.Array:
    """Return the trace in one fusion. ``jnp.trace`` reads the whole matrix, in three."""
    return reduce_together([jnp.diagonal(matrix)])[0]


def compute_log_determinant(matrix: jax.Array) -> jax.Array:
    """Return the log-determinant of a symmetric ``matrix``; NaN unless it is positive definite."""
    return get_factor_log_determinant(lax.linalg.cholesky(matrix, symmetrize_input=False))


def invert_spd(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the exactly symmetric inverse and the log-determinant; NaN unless definite."""
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return invert_from_factor(factor), get_factor_log_determinant(factor)


def get_factor_log_determinant(cholesky_factor: jax.Array) -> jax.Array:
    """Return the log-determinant of the matrix with this lower Cholesky factor."""
    return 2 * jnp.log(jnp.diagonal(cholesky_factor)).sum()


def invert_from_factor(cholesky_factor: jax.Array) -> jax.Array:
    """Return the inverse of the matrix with this lower Cholesky factor."""
    return get_backend().compute_gram(invert_factor(cholesky_factor).T)


def invert_factor(cholesky_factor: jax.Array) -> jax.Array:
    return solve_triangular(
        cholesky_factor, jnp.eye(len(cholesky_factor), dtype=cholesky_factor.dtype), lower=True
    )


def is_nonsingular(unit_inverse: jax.Array) -> jax.Array:
    """Return whether the unit-diagonal matrix with this inverse is definite beyond roundoff."""
    return 8 * get_epsilon(unit_inverse) * compute_trace(unit_inverse) < 1


def attach_inverse_derivative(matrix: jax.Array, inverse: jax.Array) -> jax.Array:
    """Return ``inverse``, however it was computed, with the derivative of inverting ``matrix``."""

    def compute_residual(inverse: jax.Array, matrix: jax.Array) -> jax.Array:
        # Its Jacobian in the inverse is the identity, so there is nothing to solve.
        return matmul(inverse, matmul(matrix, inverse)) - inverse

    return attach_implicit_derivative(compute_residual, lambda rhs, *_: rhs, inverse, matrix)


def _get_data_hint(name: str) -> str:
    hint = "; for a data matrix X, pass hdjax.covariance(X) or hdjax.correlation(X)"
    return hint if name == "S" else ""
