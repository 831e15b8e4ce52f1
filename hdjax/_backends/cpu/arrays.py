"""Control flow and data-dependent indexing as sequential loops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends.cpu.single_call import compile_as_single_call
from hdjax._backends.reference.arrays import ArrayOperations
from hdjax._numerics.control_flow import apply_if
from hdjax._numerics.indexing import get_at, set_at


class CpuArrayOperations(ArrayOperations):
    def map_batch(self, function: Callable[[Any], Any], stacked: Any, chunk_size: int) -> Any:
        # A vectorised solver leaves the cache and waits for its slowest member: 10x slower.
        return lax.map(function, stacked)

    def get_loop_start(self, first_needed: jax.Array | int) -> jax.Array | int:
        return first_needed

    def apply_fallback[State](
        self, condition: jax.Array, function: Callable[[State], State], state: State
    ) -> State:
        return apply_if(condition, function, state)

    def compile_as_single_call[Result](self, function: Callable[[], Result]) -> Result:
        return compile_as_single_call(function)

    def switch_on_length[Result](
        self, length: jax.Array, lengths: list[int], function: Callable[[int], Result]
    ) -> Result:
        branch = sum((length > size for size in lengths[:-1]), jnp.int32(0))
        return lax.switch(branch, [partial(function, size) for size in lengths])

    def find_nonzero(self, mask: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        def append_index(i: jax.Array, carry: Any) -> tuple[jax.Array, jax.Array]:
            (indices, count), is_set = carry, get_at(mask, i)
            return set_at(indices, count, jnp.where(is_set, i, len(mask))), count + is_set

        # Every step writes, so an extra entry receives the indices beyond size.
        empty = jnp.full(size + 1, len(mask), jnp.int32), jnp.int32(0)
        indices, count = lax.fori_loop(jnp.int32(0), jnp.int32(len(mask)), append_index, empty)
        return indices[:size], count

    def scatter_to_dense(
        self, values: jax.Array, indices: jax.Array, length: int, count: jax.Array | None = None
    ) -> jax.Array:
        # An index past the end is clamped to an extra entry.
        def write_value(i: jax.Array, dense: jax.Array) -> jax.Array:
            return set_at(dense, get_at(indices, i), get_at(values, i))

        zeros = jnp.zeros(length + 1, values.dtype)
        end = jnp.uint32(len(indices) if count is None else count)
        return lax.fori_loop(jnp.uint32(0), end, write_value, zeros)[:length]

    def segment_sum(
        self, values: jax.Array, labels: jax.Array, count: jax.Array | None = None
    ) -> jax.Array:
        def add_value(i: jax.Array, totals: jax.Array) -> jax.Array:
            label = get_at(labels, i)
            return set_at(totals, label, get_at(totals, label) + get_at(values, i))

        end = len(labels) if count is None else count
        return lax.fori_loop(0, end, add_value, jnp.zeros_like(values))
