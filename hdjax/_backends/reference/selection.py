"""Operations for model selection and for eigensolvers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from hdjax._backends.reference.products import ProductOperations

type IndexedMinimum = tuple[jax.Array, jax.Array]  # values, and their indices in the same dtype


class SelectionOperations(ProductOperations):
    # Segmentation computes the costs of one panel of start points at a time, and passes a part of
    # the panel to each update_min_plus. None stands for all start points.
    segmentation_panel_height: int | None = None
    segmentation_starts_per_step: int | None = None

    def matmul_transposed(self, rows: jax.Array, matrix: jax.Array) -> jax.Array:
        """Return ``rows @ matrix.T`` for a few ``rows``."""
        return self.matmul(rows, matrix.T)

    def project_out(
        self,
        basis: jax.Array,
        vectors: jax.Array,
        rank: jax.Array | None = None,
        length: int | None = None,
    ) -> jax.Array:
        """Return ``vectors`` after one Gram-Schmidt pass against the orthonormal ``basis[:rank]``.

        Inner products use the first ``length`` entries, and the subtraction updates all entries.
        """
        coordinates = self.matmul(vectors[..., :length], basis[:, :length].T)
        if rank is not None:
            coordinates = jnp.where(jnp.arange(len(basis)) < rank, coordinates, 0)
        return vectors - self.matmul(coordinates, basis)

    def orthogonalize(
        self, basis: jax.Array, vector: jax.Array, rank: jax.Array, length: int
    ) -> jax.Array:
        """Repeat ``project_out`` until ``vector`` is orthogonal to ``basis[:rank]`` to roundoff.

        The norm of ``vector[:length]`` must be at most 1.
        """
        for _ in range(2):
            vector = self.project_out(basis, vector, rank, length)
        return vector

    def sum_row_terms(
        self, get_term: Callable[[jax.Array], jax.Array], rows: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        """Return the sum of the vectors ``get_term(row)`` over ``rows[:row_count]``."""
        is_active = jnp.arange(len(rows))[:, None] < row_count
        return jnp.where(is_active, jax.vmap(get_term)(rows), 0).sum(0)

    def update_min_plus(
        self, minimum: IndexedMinimum, left: jax.Array, right: jax.Array, first_index: jax.Array
    ) -> IndexedMinimum:
        """Merge ``left[i, :, None] + right[i]``, with index ``first_index + i``, into ``minimum``.

        A tie keeps the earlier index.
        """
        totals = left[:, :, None] + right[:, None]
        candidate = totals.min(0), (first_index + totals.argmin(0)).astype(right.dtype)
        return merge_minima(minimum, candidate)


def merge_minima(current: IndexedMinimum, candidate: IndexedMinimum) -> IndexedMinimum:
    """Return the elementwise minimum with its index. A tie keeps ``current``."""
    (value, index), (new_value, new_index) = current, candidate
    is_lower = new_value < value
    return jnp.where(is_lower, new_value, value), jnp.where(is_lower, new_index, index)
