"""Products of a few rows with a symmetric matrix, stored or in factored form."""

import jax

from hdjax._backends import get_backend, matmul

_MAX_UNTRANSPOSED_SIZE = 256


def multiply_symmetric(matrix: jax.Array, rows: jax.Array) -> jax.Array:
    """Return ``rows @ matrix`` for a symmetric ``matrix``."""
    if len(matrix) > _MAX_UNTRANSPOSED_SIZE:
        return get_backend().matmul_transposed(rows, matrix)
    return matmul(rows, matrix)


def multiply_gram(Z: jax.Array, rows: jax.Array) -> jax.Array:
    """Return ``rows @ Z @ Z.T``."""
    return get_backend().matmul_transposed(matmul(rows, Z), Z)


def multiply_scatter(Z: jax.Array, rows: jax.Array) -> jax.Array:
    """Return ``rows @ Z.T @ Z``."""
    return matmul(get_backend().matmul_transposed(rows, Z), Z)
