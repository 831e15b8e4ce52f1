"""The triangular factors along one path of the search for subsets, from the root to a node.

A node's factor has the columns to the left of its own and then ``y``, with its own projected out.
The factors are updated only by Givens rotations, which are stable.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import matmul
from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._numerics.indexing import get_at, get_slice, set_at, update_slice


class FactorStack(NamedTuple):
    """Level 0 holds the data, and a set of ``k`` items is at level ``k + 1``."""

    factors: jax.Array  # (levels, rows * (p + 1)) flat, so that a copy is one long loop
    tail_sums: jax.Array  # (levels, rows + 1) the RSS if all earlier rows were fitted
    squared_norms: jax.Array  # (levels, p + 1) updated incrementally, and so only approximate
    correlations: jax.Array  # (levels, p + 1) each column's inner product with y; also approximate

    @property
    def row_count(self) -> int:
        return self.tail_sums.shape[1] - 1

    @property
    def width(self) -> int:
        return self.squared_norms.shape[1]

    def get_rss(self, level: jax.Array, column_count: jax.Array | int) -> jax.Array:
        """Return the RSS at ``level`` after adding the first ``column_count`` columns."""
        row = jnp.minimum(column_count, self.row_count)
        return get_slice(self.tail_sums, (level, row), (1, 1))[0, 0]

    def get_rows(self, level: jax.Array, first: jax.Array | int, count: int) -> jax.Array:
        flat = get_slice(self.factors, (level, first * self.width), (1, count * self.width))
        return flat.reshape(count, self.width)


def build_factor_stack(factor: jax.Array, min_rows: int) -> FactorStack:
    """Return a stack of level 0 only, padded to at least ``min_rows`` rows."""
    factor = jnp.pad(factor, ((0, max(0, min_rows - len(factor))), (0, 0)))
    tail_sums = jnp.zeros(len(factor) + 1, factor.dtype)
    fields = factor.ravel(), tail_sums, (factor**2).sum(0), matmul(factor[:, -1], factor)
    return FactorStack(*(field[None] for field in fields))


class _RotationState(NamedTuple):
    factors: jax.Array
    tail_sums: jax.Array
    products: jax.Array  # (p + 1,) of the new column with each column, over the rows so far
    squared_norm: jax.Array  # of the new column, over the rows so far
    tail_sum: jax.Array


def add_column(
    stack: FactorStack, rank_tol: jax.Array, source: jax.Array, target: jax.Array, j: jax.Array
) -> FactorStack:
    """Rotate column ``j`` of level ``source`` into one row, and store the others at ``target``."""
    row_count, width = jnp.minimum(j + 1, stack.row_count), stack.width
    # XLA would copy the stack at each row if the loop that writes to it also read from it.
    parent, base_rss = get_at(stack.factors, source), stack.get_rss(source, row_count)
    zero, tol = jnp.zeros_like(base_rss), get_at(rank_tol, j)

    def add_square(i: jax.Array, squared_norm: jax.Array) -> jax.Array:
        return squared_norm + get_at(parent, i * width + j) ** 2

    # Recompute the squared norm only if its estimate is near the tolerance.
    estimate = get_slice(stack.squared_norms, (source, j), (1, 1))[0, 0]
    is_large = estimate > tol + get_epsilon(zero) ** 0.5
    recomputed = lax.fori_loop(0, jnp.where(is_large, 0, row_count), add_square, zero)
    is_independent = is_large | (recomputed > tol)

    def rotate_row(step: jax.Array, state: _RotationState) -> _RotationState:
        i = row_count - 1 - step
        row = get_slice(parent, (i * width,), (width,))
        value = jnp.where(is_independent, get_at(parent, i * width + j), 0)
        squared_norm = state.squared_norm + value**2
        cos = jnp.where(squared_norm > 0, jnp.sqrt(state.squared_norm / squared_norm), 1)
        multiplier = jnp.where(state.squared_norm > 0, value / state.squared_norm, 0)
        rotated = cos * (row - multiplier * state.products)
        tail_sum = state.tail_sum + rotated[-1] ** 2
        return _RotationState(
            update_slice(state.factors, rotated[None], (target, i * width)),
            update_slice(state.tail_sums, tail_sum[None, None], (target, i)),
            state.products + value * row,
            squared_norm,
            tail_sum,
        )

    tail_sums = update_slice(stack.tail_sums, base_rss[None, None], (target, row_count))
    initial = _RotationState(stack.factors, tail_sums, jnp.zeros(width, zero.dtype), zero, base_rss)
    final = lax.fori_loop(0, row_count, rotate_row, initial)
    coef = final.products * jnp.where(is_independent, 1 / final.squared_norm, 0)
    squared_norms = get_at(stack.squared_norms, source) - coef * final.products
    correlations = get_at(stack.correlations, source) - coef * final.products[-1]
    return FactorStack(
        final.factors,
        final.tail_sums,
        set_at(stack.squared_norms, target, squared_norms),
        set_at(stack.correlations, target, correlations),
    )


def may_improve(
    stack: FactorStack, level: jax.Array, j: jax.Array, best_rss: jax.Array
) -> jax.Array:
    """Return whether, within roundoff, a column left of ``j`` may improve on ``best_rss``."""
    roundoff = 32 * get_epsilon(best_rss)
    required_gain = (1 - roundoff) * stack.get_rss(level, 0) - best_rss
    squares = (jnp.abs(get_at(stack.correlations, level)) + roundoff) ** 2
    is_candidate = squares > required_gain * (get_at(stack.squared_norms, level) - roundoff)
    return (required_gain < 0) | (
        is_candidate & (jnp.arange(stack.width, dtype=jnp.int32) < j)
    ).any()


def compute_child_rss(
    stack: FactorStack, rank_tol: jax.Array, level: jax.Array, j: jax.Array
) -> jax.Array:
    """Return the RSS after adding each column, from its residuals; ``inf`` from column ``j`` on."""
    row_count = jnp.minimum(j + 1, stack.row_count)

    def add_products(
        i: jax.Array, sums: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        (row,) = stack.get_rows(level, i, 1)
        return sums[0] + row * row, sums[1] + row * row[-1]

    def add_residual(i: jax.Array, rss: jax.Array) -> jax.Array:
        (row,) = stack.get_rows(level, i, 1)
        return rss + (row[-1] - coef * row) ** 2

    zeros = jnp.zeros_like(stack.squared_norms[0])
    squared_norms, correlations = lax.fori_loop(0, row_count, add_products, (zeros, zeros))
    coef = jnp.where(squared_norms > rank_tol, safe_divide(correlations, squared_norms), 0)
    base_rss = jnp.full_like(coef, stack.get_rss(level, row_count))
    rss = lax.fori_loop(0, row_count, add_residual, base_rss)
    return jnp.where(jnp.arange(stack.width) < j, rss, jnp.inf)
