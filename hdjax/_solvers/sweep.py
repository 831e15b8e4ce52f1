"""One cycle of coordinate descent, on the residual of a design or the gradient of a Gram matrix.

XLA copies an array that a step both reads and updates, because it moves the reads past the update.
Each step therefore prefetches the next step's operands into the loop state.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from hdjax._backends import matmul
from hdjax._numerics.arithmetic import get_epsilon
from hdjax._numerics.indexing import get_at, set_at


class IndexList(NamedTuple):
    """A buffer of unsigned indices, of which the first ``length`` are valid."""

    positions: jax.Array
    length: jax.Array


class BlockUpdate(NamedTuple):
    """The update of the block of coefficients that starts at index ``i``."""

    rows: jax.Array  # a step in coef[i] subtracts step * rows[i] from the residual
    gradient_step: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # of (i, old, residual)
    prox: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # of (i, old, gradient_step)
    width: int | None = None  # None for scalars


class SweepResult(NamedTuple):
    coef: jax.Array
    residual: jax.Array  # on a Gram matrix, the negative gradient
    squared_change: jax.Array  # the sum over the steps that exceed roundoff


class _SweepState(NamedTuple):
    result: SweepResult
    cursor: jax.Array  # the next block's index in the IndexList
    i: jax.Array
    old: jax.Array
    prox_input: jax.Array


def get_block(array: jax.Array, i: jax.Array, width: int | None) -> jax.Array:
    """Return ``array[i : i + width]``, or ``array[i]`` if ``width`` is None."""
    if width is None:
        return get_at(array, i)
    return lax.dynamic_slice_in_dim(array, i, width, allow_negative_indices=False)


def run_sweep(
    update: BlockUpdate,
    blocks: IndexList,
    coef: jax.Array,
    residual: jax.Array,
    stride: ArrayLike = 1,
) -> SweepResult:
    """Update each of ``blocks`` once. ``stride`` is coprime to their count, and at most that."""

    def prefetch_block(result: SweepResult, cursor: jax.Array) -> _SweepState:
        i = get_at(blocks.positions, cursor)
        old = get_block(result.coef, i, update.width)
        return _SweepState(result, cursor, i, old, update.gradient_step(i, old, result.residual))

    def update_block(_: jax.Array, state: _SweepState) -> _SweepState:
        (coef, residual, squared_change), cursor, i, old, prox_input = state
        new, rows = update.prox(i, old, prox_input), get_block(update.rows, i, update.width)
        step, cursor = new - old, cursor + stride
        is_roundoff = jnp.abs(step) <= 4 * get_epsilon(step) * jnp.abs(prox_input)
        result = SweepResult(
            set_at(coef, i, new),
            residual - (matmul(step, rows) if step.ndim else step * rows),
            squared_change + jnp.where(is_roundoff, 0, step * step).sum(),
        )
        cursor = jnp.where(cursor < blocks.length, cursor, cursor - blocks.length)
        return prefetch_block(result, cursor)

    initial = prefetch_block(SweepResult(coef, residual, jnp.zeros((), coef.dtype)), jnp.uint32(0))
    return lax.fori_loop(jnp.uint32(0), blocks.length, update_block, initial).result
