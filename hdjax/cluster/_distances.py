"""Distances from points to centres: by a matrix product, or by differences if it is inaccurate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul
from hdjax._core.samples import compute_squared_norms
from hdjax._numerics.arithmetic import get_epsilon, safe_sqrt
from hdjax._numerics.indexing import get_at, get_slice, update_slice
from hdjax.cluster._points import Points

# The largest roundoff error of the matrix product, relative to the distances being compared.
MAX_RELATIVE_ERROR = 1e-3


class _DistanceExpansion(NamedTuple):
    """A squared distance as ``row term + center term - 2 * cross term``."""

    centers: jax.Array
    center_terms: jax.Array
    use_differences: jax.Array  # if true, the cross term holds the whole distance

    def get_row_terms(self, squared_norms: jax.Array) -> jax.Array:
        return jnp.where(self.use_differences, 0, squared_norms)

    def compute_cross_terms(self, rows: jax.Array, allow_shift: bool = False) -> jax.Array:
        """Return shape ``(len(rows), k)``, up to a constant in each row if ``allow_shift``."""
        backend = get_backend()

        def compute_by_differences() -> jax.Array:
            # Write columns, because a transpose here would also set the layout of the product.
            def write_column(j: jax.Array, terms: jax.Array) -> jax.Array:
                column = compute_squared_norms(rows - get_at(self.centers, j)) / -2
                return update_slice(terms, column[:, None], (0, j))

            k = len(self.centers)
            return lax.fori_loop(0, k, write_column, jnp.zeros((len(rows), k), rows.dtype))

        # Subtracting a centre of larger norm would lose the precision of those near the origin.
        base_index = self.center_terms.argmin() if allow_shift else None
        return backend.compute_with_fallback(
            self.use_differences,
            compute_by_differences,
            lambda: backend.multiply_centers(rows, self.centers, base_index),
        )


def compute_center_distances(
    points: Points, centers: jax.Array, use_differences: jax.Array | None = None
) -> jax.Array:
    """Return squared distances, shape ``(k, n)``. ``use_differences`` overrides the error test."""
    backend, expansion = get_backend(), _expand_distances(centers, use_differences)

    def compute_by_differences() -> jax.Array:
        return lax.map(lambda center: compute_squared_norms(points.X - center) / -2, centers)

    def compute_by_product() -> jax.Array:
        if points.columns is None:
            return backend.multiply_centers(points.X, centers).T
        return matmul(centers, points.columns)

    cross_terms = backend.compute_with_fallback(
        expansion.use_differences, compute_by_differences, compute_by_product
    )
    row_terms = expansion.get_row_terms(points.squared_norms)
    return jnp.maximum(row_terms + expansion.center_terms[:, None] - 2 * cross_terms, 0)


def assign_labels(points: Points, centers: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Return, for each point, the first centre that minimises squared distance minus ``bias``."""
    backend, expansion = get_backend(), _expand_distances(centers)
    offsets = (expansion.center_terms if bias is None else expansion.center_terms - bias) / 2

    def write_block(labels: jax.Array, weight: jax.Array, start: Any) -> jax.Array:
        rows = backend.get_row_block(points.X, start, len(weight))
        cross_terms = expansion.compute_cross_terms(rows, allow_shift=True)
        return update_slice(labels, backend.find_two_nearest(offsets, cross_terms)[0], (start,))

    return points.fold_blocks(write_block, jnp.zeros(len(points.X), jnp.int32))


def reassign_labels(
    points: Points, centers: jax.Array, labels: jax.Array, margins: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return ``labels`` and ``margins``, recomputed for the points without a positive margin.

    A margin is at most the distance to the second nearest centre minus that to the nearest.
    """
    backend, expansion = get_backend(), _expand_distances(centers)
    n, block_size = len(labels), points.block_size
    stale_indices, stale_count = backend.find_nonzero(~(margins > 0), n)

    def update_block(i: jax.Array, carry: Any) -> tuple[jax.Array, jax.Array]:
        labels, margins = carry
        indices = jnp.minimum(get_slice(stale_indices, (i * block_size,), (block_size,)), n - 1)
        rows = points.X.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        new_labels, least, second = backend.find_two_nearest(
            expansion.center_terms / 2, expansion.compute_cross_terms(rows)
        )
        row_terms = expansion.get_row_terms(points.squared_norms[indices])
        # The factor 0.9 allows for roundoff.
        new_margins = 0.9 * (safe_sqrt(row_terms + 2 * second) - safe_sqrt(row_terms + 2 * least))
        return labels.at[indices].set(new_labels), margins.at[indices].set(new_margins)

    return lax.fori_loop(0, -(-stale_count // block_size), update_block, (labels, margins))


def _expand_distances(
    centers: jax.Array, use_differences: jax.Array | None = None
) -> _DistanceExpansion:
    squared_norms = compute_squared_norms(centers)
    if use_differences is None:
        norm_sums = squared_norms[:, None] + squared_norms
        distances = norm_sums - 2 * get_backend().multiply_centers(centers, centers)
        is_inaccurate = MAX_RELATIVE_ERROR * distances < get_epsilon(norm_sums) * norm_sums
        use_differences = (is_inaccurate & ~jnp.eye(len(centers), dtype=bool)).any()
    center_terms = jnp.where(use_differences, 0, squared_norms)
    return _DistanceExpansion(centers, center_terms, use_differences)
