"""Matrix products by blocks that stay in cache, which skip zero rows and symmetric halves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from hdjax._backends.cpu import tiles
from hdjax._backends.cpu.arrays import CpuArrayOperations
from hdjax._backends.reference.products import (
    ColumnTerms,
    PanelBuilder,
    ProductOperations,
)
from hdjax._backends.types import PREFIX_BLOCK_HEIGHT
from hdjax._numerics.arithmetic import reduce_together
from hdjax._numerics.control_flow import fold_rows
from hdjax._numerics.indexing import count_blocks, get_slice, round_up, update_slice

_ROWS_PER_STEP = 4  # the number of streams that a CPU reads at full speed
_SEGMENT_COUNT = 8


class CpuProductOperations(CpuArrayOperations, ProductOperations):
    def matmul(self, a: ArrayLike, b: ArrayLike) -> jax.Array:
        return tiles.matmul(a, b)

    def symmetrize(self, matrix: jax.Array) -> jax.Array:
        return tiles.symmetrize(matrix)

    def compute_gram(self, rows: jax.Array) -> jax.Array:
        return tiles.compute_gram(rows)

    def compute_column_gram(self, X: jax.Array) -> jax.Array:
        ones = jnp.ones_like(X[:, 0])
        return self.compute_panel_gram(lambda rows, weight: rows * weight[:, None], X, ones)

    def compute_panel_gram(
        self, build_panel: PanelBuilder, X: jax.Array, weight: jax.Array
    ) -> jax.Array:
        return tiles.compute_panel_gram(build_panel, X, weight)

    def sum_column_terms(
        self, get_terms: ColumnTerms, X: jax.Array, weight: jax.Array
    ) -> tuple[jax.Array, ...]:
        # XLA would materialise each term before a product, which takes 3 to 10 times as long.
        def add_rows(totals: Any, rows: jax.Array, weight: jax.Array) -> Any:
            terms = [[weight[i] * term for term in get_terms(rows[i])] for i in range(len(rows))]
            return tuple(total + sum(new) for total, *new in zip(totals, *terms, strict=True))

        zeros = tuple(jnp.zeros_like(term) for term in get_terms(X[0]))
        return fold_rows(add_rows, zeros, X, weight, _ROWS_PER_STEP, is_sum=True)

    def centered_matvec(self, X: jax.Array, center: jax.Array, coef: jax.Array) -> jax.Array:
        n, p = X.shape
        if n == 1:
            return reduce_together([(X[0] - center) * coef])[0][None]
        height = min(n, _ROWS_PER_STEP)

        def write_block(k: jax.Array, product: jax.Array) -> jax.Array:
            rows = get_slice(X, (k * height, 0), (height, p))
            return update_slice(product, self.matmul(rows - center, coef), (k * height,))

        # The last slice is clamped inside X, and repeats some rows.
        return lax.fori_loop(0, -(-n // height), write_block, jnp.zeros(n, X.dtype))

    def map_prefix_rows(
        self, reduce_rows: Callable[[jax.Array], jax.Array], rows: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        return _map_blocks(lambda k: reduce_rows(get_block(rows, k)), rows, row_count)

    def prefix_matvec(self, rows: jax.Array, vector: jax.Array, row_count: jax.Array) -> jax.Array:
        length = len(vector)
        width = round_up(-(-length // _SEGMENT_COUNT), PREFIX_BLOCK_HEIGHT)
        if length < 4 * width:
            return super().prefix_matvec(rows, vector, row_count)

        # XLA copies a block before a product, so first add its segments. The last one overlaps.
        starts = [(min(first, length - width), first) for first in range(0, length, width)]
        segments = [
            (start, jnp.pad(vector[first : start + width], (first - start, 0)))
            for start, first in starts
        ]

        def multiply_block(k: jax.Array) -> jax.Array:
            top, shape = k * PREFIX_BLOCK_HEIGHT, (PREFIX_BLOCK_HEIGHT, width)
            total = sum(get_slice(rows, (top, start), shape) * part for start, part in segments)
            return self.matmul(total, jnp.ones(width, rows.dtype))

        return _map_blocks(multiply_block, rows, row_count)

    def prefix_rmatvec(self, rows: jax.Array, vector: jax.Array, row_count: jax.Array) -> jax.Array:
        def add_block(k: jax.Array, total: jax.Array) -> jax.Array:
            pairs = zip(get_block(vector, k), get_block(rows, k), strict=True)
            return total + sum(factor * row for factor, row in pairs)

        return for_each_block(row_count, add_block, jnp.zeros(rows.shape[1], rows.dtype))

    def prefix_add_outer(
        self, rows: jax.Array, left: jax.Array, right: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        def update_block(k: jax.Array, rows: jax.Array) -> jax.Array:
            block = get_block(rows, k) + get_block(left, k)[:, None] * right
            return update_slice(rows, block, (k * PREFIX_BLOCK_HEIGHT, 0))

        return for_each_block(row_count, update_block, rows)


def get_block(array: jax.Array, k: jax.Array) -> jax.Array:
    """Return block ``k`` of ``PREFIX_BLOCK_HEIGHT`` rows."""
    starts = k * PREFIX_BLOCK_HEIGHT, *[0] * (array.ndim - 1)
    return get_slice(array, starts, (PREFIX_BLOCK_HEIGHT, *array.shape[1:]))


def for_each_block(
    row_count: jax.Array, step: Callable[[jax.Array, jax.Array], jax.Array], state: jax.Array
) -> jax.Array:
    """Run ``step(k, state)`` for the blocks that cover ``row_count`` rows."""
    return lax.fori_loop(0, count_blocks(row_count, PREFIX_BLOCK_HEIGHT), step, state)


def _map_blocks(
    reduce_block: Callable[[jax.Array], jax.Array], rows: jax.Array, row_count: jax.Array
) -> jax.Array:
    def write_block(k: jax.Array, values: jax.Array) -> jax.Array:
        return update_slice(values, reduce_block(k), (k * PREFIX_BLOCK_HEIGHT,))

    return for_each_block(row_count, write_block, jnp.zeros(len(rows), rows.dtype))
