"""Conditionals and loops over pytrees."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_MAX_SEQUENTIAL_BLOCKS = 1024  # of one level of a sum


def apply_if[State](
    condition: jax.Array, function: Callable[[State], State], state: State
) -> State:
    """Return ``function(state)`` if ``condition``, else ``state``.

    Uses ``lax.cond``: XLA cannot hoist ``function``, but a batched ``condition`` evaluates it.
    """
    return lax.cond(condition, function, lambda unchanged: unchanged, state)


def apply_if_batched[State](
    condition: jax.Array, function: Callable[[State], State], state: State
) -> State:
    """``apply_if`` by a ``while_loop``, which a batch skips if ``condition`` is false in all."""
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool_(False), function(carry[1])),
        (condition, state),
    )[1]


def select_tree[Tree](condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Apply ``jnp.where`` to the leaves of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def for_each_index[State](
    length: int, step: Callable[[jax.Array, State], State], state: State
) -> State:
    """Run a ``fori_loop`` with an unsigned counter, which indexes without a sign test."""
    return lax.fori_loop(jnp.uint32(0), jnp.uint32(length), step, state)


def fold_rows[State](
    accumulate: Callable[[State, jax.Array, Any], State],
    total: State,
    X: jax.Array,
    weight: jax.Array,
    block_size: int,
    *,
    is_sum: bool = False,
) -> State:
    """Fold ``accumulate(total, X[rows], weight[rows])`` over blocks of rows without copying ``X``.

    The last block overlaps its predecessor, and the repeated rows have weight zero. With
    ``is_sum``, a long sum has two levels, which limits the growth of its roundoff error.
    """
    n = len(X)
    if n <= block_size:
        return accumulate(total, X, weight)
    block_count = -(-n // block_size)
    overlap = block_count * block_size - n
    last_weight = jnp.where(jnp.arange(block_size) < overlap, 0, weight[-block_size:])
    weights = jnp.concatenate([weight[: (block_count - 1) * block_size], last_weight])
    weights = weights.reshape(-1, block_size)

    def add_block(i: jax.Array, total: State) -> State:
        rows = lax.dynamic_slice_in_dim(X, i * block_size, block_size, allow_negative_indices=False)
        return accumulate(total, rows, weights[i])

    if not is_sum or block_count <= _MAX_SEQUENTIAL_BLOCKS:
        return lax.fori_loop(0, block_count, add_block, total)
    run_length, zeros = math.isqrt(block_count), jax.tree.map(jnp.zeros_like, total)

    def add_run(k: jax.Array, total: State) -> State:
        end = jnp.minimum((k + 1) * run_length, block_count)
        return jax.tree.map(jnp.add, total, lax.fori_loop(k * run_length, end, add_block, zeros))

    return lax.fori_loop(0, -(-block_count // run_length), add_run, total)
