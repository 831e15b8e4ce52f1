"""Dynamic indexing without the negative-index handling that ``array[index]`` compiles."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def get_at(array: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    """Return ``array[index]`` along ``axis``. An unsigned ``index`` is fastest."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def set_at(array: jax.Array, index: jax.Array, value: Any, axis: int = 0) -> jax.Array:
    """Return ``array`` with ``value`` at ``index`` along ``axis``."""
    value = jnp.asarray(value, array.dtype)
    return lax.dynamic_update_index_in_dim(array, value, index, axis, allow_negative_indices=False)


def get_slice(array: jax.Array, starts: tuple[Any, ...], shape: tuple[int, ...]) -> jax.Array:
    """Return a dynamic slice. ``starts`` are clamped so that it lies inside ``array``."""
    starts = tuple(jnp.asarray(start, jnp.int32) for start in starts)
    return lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)


def update_slice(array: jax.Array, update: jax.Array, starts: tuple[Any, ...]) -> jax.Array:
    """Return ``array`` with ``update`` written at ``starts``."""
    starts = tuple(jnp.asarray(start, jnp.int32) for start in starts)
    return lax.dynamic_update_slice(array, update, starts, allow_negative_indices=False)


def take_columns(array: jax.Array, indices: jax.Array | None) -> jax.Array:
    """Return ``array[..., indices]``, or ``array`` for None. Indices are clipped to the last."""
    if indices is None:
        return array
    return jnp.asarray(array).at[..., indices].get(mode="clip", wrap_negative_indices=False)


def take_rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Return ``array[indices]``. Indices are clipped to the last."""
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def take_submatrix(matrix: jax.Array, indices: jax.Array | None) -> jax.Array:
    """Apply ``take_columns`` along both axes."""
    if indices is None:
        return matrix
    return matrix.at[indices[:, None], indices].get(mode="clip", wrap_negative_indices=False)


def count_blocks(length: Any, block_size: int) -> jax.Array:
    """Return ``ceil(length / block_size)`` for a traced, non-negative ``length``."""
    return lax.div(jnp.int32(length + block_size - 1), jnp.int32(block_size))


def round_up(length: int, multiple: int) -> int:
    """Return the smallest multiple of ``multiple`` that is at least ``length``."""
    return -(-length // multiple) * multiple
