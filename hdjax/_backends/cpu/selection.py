"""CPU operations for model selection and for eigensolvers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends.cpu.products import CpuProductOperations
from hdjax._backends.reference.selection import IndexedMinimum, SelectionOperations, merge_minima
from hdjax._numerics.indexing import get_at, get_slice

_BASIS_BLOCK_HEIGHT = 4
_MAX_RIGHT_OPERAND_WIDTH = 256  # a wider matrix is read faster as the left operand


class CpuSelectionOperations(CpuProductOperations, SelectionOperations):
    segmentation_panel_height = 16
    segmentation_starts_per_step = 8

    def matmul_transposed(self, rows: jax.Array, matrix: jax.Array) -> jax.Array:
        if matrix.shape[1] <= _MAX_RIGHT_OPERAND_WIDTH:
            return super().matmul_transposed(rows, matrix)
        return _materialize_transpose(self.matmul(matrix, _materialize_transpose(rows)))

    def orthogonalize(
        self, basis: jax.Array, vector: jax.Array, rank: jax.Array, length: int
    ) -> jax.Array:
        height = min(len(basis), _BASIS_BLOCK_HEIGHT)
        block_count = -(-rank // height)

        # XLA:CPU vectorises a product with a few rows, but not one with a single row.
        def subtract_block(i: jax.Array, vector: jax.Array) -> jax.Array:
            first = jnp.minimum(i * height, len(basis) - height)
            block = get_slice(basis, (first, 0), (height, length))
            coordinates = self.matmul(block, vector[:length])
            coordinates = jnp.where(first + jnp.arange(height) < rank, coordinates, 0)
            return vector - sum(coordinates[k] * get_at(basis, first + k) for k in range(height))

        vector = lax.fori_loop(0, block_count, subtract_block, vector)
        # A second pass is needed only after cancellation.
        is_accurate = self.matmul(vector[:length], vector[:length]) > 0.5
        return lax.fori_loop(0, jnp.where(is_accurate, 0, block_count), subtract_block, vector)

    def sum_row_terms(
        self, get_term: Callable[[jax.Array], jax.Array], rows: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        def add_term(i: jax.Array, total: jax.Array) -> jax.Array:
            return total + get_term(get_at(rows, i))

        return lax.fori_loop(0, row_count, add_term, jnp.zeros_like(get_term(rows[0])))

    def update_min_plus(
        self, minimum: IndexedMinimum, left: jax.Array, right: jax.Array, first_index: jax.Array
    ) -> IndexedMinimum:
        # Unrolled, the comparisons are elementwise and need no reduction.
        for i in range(len(right)):
            candidate = left[i, :, None] + right[i], (first_index + i).astype(right.dtype)
            minimum = merge_minima(minimum, candidate)
        return minimum


def _materialize_transpose(matrix: jax.Array) -> jax.Array:
    """Return ``matrix.T`` as a buffer. Folded into an adjacent product, it slows the product."""
    return lax.optimization_barrier(lax.optimization_barrier(matrix).T)
