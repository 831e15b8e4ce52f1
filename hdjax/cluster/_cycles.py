"""Iteration of a map on labels that may cycle instead of reaching a fixed point."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class CycleState(NamedTuple):
    labels: jax.Array
    checkpoint: jax.Array  # the labels at the last n_iter that was a power of two
    n_iter: jax.Array
    is_fixed_point: jax.Array
    is_cycle: jax.Array

    @property
    def has_repeated(self) -> jax.Array:
        return self.is_fixed_point | self.is_cycle


def iterate_until_repeat(
    update_labels: Callable[[jax.Array], jax.Array], labels: jax.Array, max_iter: jax.Array
) -> CycleState:
    """Apply ``update_labels`` until the labels repeat, with Brent's cycle detection."""

    def run_iteration(state: CycleState) -> CycleState:
        labels, n_iter = update_labels(state.labels), state.n_iter + 1
        is_fixed_point = (labels == state.labels).all()
        is_cycle = (labels == state.checkpoint).all() & ~is_fixed_point
        checkpoint = jnp.where(n_iter & (n_iter - 1) == 0, labels, state.checkpoint)
        return CycleState(labels, checkpoint, n_iter, is_fixed_point, is_cycle)

    def should_continue(state: CycleState) -> jax.Array:
        return ~state.has_repeated & (state.n_iter < max_iter)

    initial = CycleState(labels, labels, jnp.int32(0), jnp.bool_(False), jnp.bool_(False))
    return lax.while_loop(should_continue, run_iteration, initial)
