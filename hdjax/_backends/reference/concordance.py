"""The numerator of Kendall's tau: concordant minus discordant pairs of rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_ENTRIES_PER_PRODUCT = 2**20


def count_by_products(
    X: jax.Array, matmul: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """Compare the rows with their cyclic shifts, and sum the products of the signs in float32."""
    n, p = X.shape
    shifts_per_step = max(1, min(n // 2, _ENTRIES_PER_PRODUCT // X.size))
    step_count, X_repeated = -(-(n // 2) // shifts_per_step), jnp.concatenate([X, X])

    def compute_signs(shift: jax.Array) -> jax.Array:
        is_greater, is_less = compare_shifted_rows(X, X_repeated, shift)
        return is_greater.astype(np.float32) - is_less.astype(np.float32)

    def add_shifts(total: jax.Array, shifts: jax.Array) -> tuple[jax.Array, None]:
        signs = jax.vmap(compute_signs)(shifts).reshape(-1, p)
        return total + matmul(signs.T, signs), None

    shifts = 1 + jnp.arange(step_count * shifts_per_step, dtype=np.int32).reshape(
        step_count, shifts_per_step
    )
    return lax.scan(add_shifts, jnp.zeros((p, p), np.float32), shifts)[0].astype(X.dtype)


def compare_shifted_rows(
    X: jax.Array, X_repeated: jax.Array, shift: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the masks ``X[i] > X[i + shift]`` and ``X[i] < X[i + shift]``, with cyclic indices.

    ``X_repeated`` is ``X`` stacked twice. Over all positive shifts, each pair of rows counts once.
    """
    n = len(X)
    shifted = lax.dynamic_slice_in_dim(X_repeated, shift, n)
    is_new_pair = ((2 * shift < n) | ((2 * shift == n) & (jnp.arange(n) < shift)))[:, None]
    return is_new_pair & (shifted < X), is_new_pair & (shifted > X)


def count_by_sorting(X: jax.Array) -> jax.Array:
    """Group the rows by the leading bits of one column's rank, and compare each group's halves.

    That is a rank-sum statistic in the other column, so it takes one sort for each bit.
    """
    n = len(X)
    indices = jnp.arange(n, dtype=np.int32)

    def compute_doubled_midranks(is_boundary: jax.Array) -> jax.Array:
        first = lax.cummax(jnp.where(jnp.append(True, is_boundary), indices, 0))
        last = lax.cummin(jnp.where(jnp.append(is_boundary, True), indices, n), reverse=True)
        return first + last

    def count_at_bit(bit: jax.Array, rank: jax.Array, y: jax.Array) -> jax.Array:
        group, y, is_upper_half = lax.sort((rank >> bit >> 1, y, (rank >> bit) & 1), num_keys=2)
        is_new_group = group[1:] != group[:-1]
        midranks = compute_doubled_midranks(is_new_group | (y[1:] != y[:-1]))
        centered_ranks = midranks - compute_doubled_midranks(is_new_group)
        return (is_upper_half * centered_ranks).astype(X.dtype).sum()

    def count_for_column(x: jax.Array) -> jax.Array:
        rank = jnp.searchsorted(jnp.sort(x), x).astype(np.int32)
        count_all_columns = jax.vmap(count_at_bit, (None, None, 1))
        bits = np.arange(n.bit_length(), dtype=np.int32)
        return lax.map(lambda bit: count_all_columns(bit, rank, X), bits).sum(0)

    return lax.map(count_for_column, X.T)
