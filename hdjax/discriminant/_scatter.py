"""``rows.T @ rows`` over the rows of each class, at the total cost of one such product."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul

_MIN_BLOCK_HEIGHT = 128


def compute_class_scatters(rows: jax.Array, indicators: jax.Array) -> jax.Array:
    """Return shape ``(k, p, p)`` for ``indicators (k, n)``, in a form with a cheap derivative."""
    backend, (k, n), p = get_backend(), indicators.shape, rows.shape[1]
    height = max(_MIN_BLOCK_HEIGHT, 2 * p)
    block_count = n // height + k
    if backend.algorithms.class_scatter == "per_class" or 2 * block_count * height > k * n:
        return lax.map(partial(backend.compute_class_scatter, rows), indicators)
    # Sort the rows into zero-padded blocks of one class each.
    is_member = indicators > 0
    ranks = jnp.cumsum(is_member, 1, dtype=jnp.int32)
    class_block_counts = -(-ranks[:, -1:] // height)
    first_blocks = jnp.cumsum(class_block_counts, 0) - class_block_counts
    indices = jnp.where(is_member, first_blocks * height + ranks - 1, 0).sum(0)
    blocks = jnp.zeros((block_count * height, p), rows.dtype)
    blocks = blocks.at[indices].add(rows, unique_indices=True).reshape(block_count, height, p)
    offsets = jnp.arange(block_count) - first_blocks
    block_indicators = ((offsets >= 0) & (offsets < class_block_counts)).astype(rows.dtype)
    block_scatters = matmul(blocks.mT, blocks).reshape(block_count, -1)
    return matmul(block_indicators, block_scatters).reshape(k, p, p)
