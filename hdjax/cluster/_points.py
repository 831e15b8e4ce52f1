"""Weighted points, and the reductions over them that the k-means methods share.

Everything here runs inside ``per_problem``, and takes centres relative to ``Points.origin``.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul
from hdjax._core.samples import compute_squared_norms
from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._numerics.control_flow import fold_rows
from hdjax.cluster._origin import shift_origin

type Means = tuple[jax.Array, jax.Array]  # (k, p) centres, and (k,) total weights


class Points(NamedTuple):
    """Data relative to a nearby origin, which avoids cancellation."""

    X: jax.Array  # (n, p) relative to origin
    weight: jax.Array  # (n,)
    origin: jax.Array  # (p,)
    squared_norms: jax.Array  # (n,)
    columns: jax.Array | None = None  # (p, n) a copy of X.T, for faster products with few centres

    @property
    def use_incremental_updates(self) -> bool:
        """Whether updating the labels and means is cheaper than recomputing them."""
        return len(self.X) > get_backend().max_recomputed_points

    @property
    def block_size(self) -> int:
        """The number of rows that one step of a pass reads."""
        backend, n = get_backend(), len(self.X)
        return backend.point_block_size if n > backend.max_unblocked_points else n

    def fold_blocks[Total](
        self, accumulate: Callable[[Total, jax.Array, Any], Total], total: Total
    ) -> Total:
        """Fold ``accumulate(total, weight, start)`` over blocks of ``len(weight)`` rows.

        The last block overlaps its predecessor, and the repeated rows have weight zero.
        """

        def add_block(total: Total, indices: jax.Array, weight: jax.Array) -> Total:
            return accumulate(total, weight, indices[0] if len(indices) < len(self.X) else 0)

        indices = jnp.arange(len(self.X), dtype=jnp.int32)
        return fold_rows(add_block, total, indices, self.weight, self.block_size)


def as_points(X: jax.Array, weight: jax.Array | None = None) -> Points:
    X, origin = shift_origin(X, weight)
    return Points(X, jnp.ones_like(X[:, 0]) if weight is None else weight, origin, (X**2).sum(1))


def compute_means(points: Points, labels: jax.Array, previous_centers: jax.Array) -> Means:
    """Return each cluster's mean and total weight. An empty cluster keeps its previous centre."""
    backend, k = get_backend(), len(previous_centers)
    sum_of_squares = (points.weight * points.squared_norms).sum()
    zeros = jnp.zeros_like(previous_centers), jnp.zeros_like(previous_centers[:, 0])

    def refine_means(carry: tuple[Means, jax.Array]) -> tuple[Means, jax.Array]:
        (centers, _), pass_count = carry

        def add_offsets(totals: Any, weight: jax.Array, start: Any) -> Any:
            block_sums = backend.sum_offsets(points.X, labels, centers, weight, start)
            return jax.tree.map(jnp.add, totals, block_sums)

        sums, sizes = points.fold_blocks(add_offsets, zeros)
        return (centers + safe_divide(sums, sizes[:, None]), sizes), pass_count + 1

    def should_continue(carry: tuple[Means, jax.Array]) -> jax.Array:
        # Clusters that are tiny relative to their norm need a second pass to correct roundoff.
        (centers, sizes), pass_count = carry
        explained = matmul(sizes, compute_squared_norms(centers))
        needs_second_pass = explained > (1 - get_epsilon(sum_of_squares) ** 0.5) * sum_of_squares
        return pass_count < 1 + needs_second_pass

    def add_rows(totals: Any, weight: jax.Array, start: Any) -> Any:
        rows, row_labels = (
            backend.get_row_block(x, start, len(weight)) for x in (points.X, labels)
        )
        return jax.tree.map(jnp.add, totals, backend.sum_by_label(rows, weight, row_labels, k))

    initial = zeros, jnp.int32(0)
    if k <= backend.max_clusters_for_plain_sum:
        sums, sizes = points.fold_blocks(add_rows, zeros)
        initial = (safe_divide(sums, sizes[:, None]), sizes), jnp.int32(1)
    centers, sizes = lax.while_loop(should_continue, refine_means, initial)[0]
    return jnp.where(sizes[:, None] > 0, centers, previous_centers), sizes


def compute_inertia(points: Points, labels: jax.Array, centers: jax.Array) -> jax.Array:
    """Return the weighted sum of squared distances to ``centers[labels]``, free of cancellation."""

    def add_block(total: jax.Array, weight: jax.Array, start: Any) -> jax.Array:
        return total + get_backend().sum_squared_offsets(points.X, labels, centers, weight, start)

    return points.fold_blocks(add_block, jnp.zeros_like(centers[0])).sum()
