"""Stable sorts of unsigned keys, faster than XLA:CPU's. Do not use them under ``vmap``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends.cpu.single_call import compile_as_single_call
from hdjax._backends.sort_keys import Sorted
from hdjax._numerics.control_flow import apply_if_batched, for_each_index
from hdjax._numerics.indexing import get_at, set_at

_DIGIT_BITS = 11  # more buckets would not fit in the L1 cache
_MAX_INSERTION_LENGTH = 256  # up to here, insertion's worst case is as fast as the radix sort
_MAX_MOVES_PER_KEY = 12  # at which insertion takes as long as the radix sort


def radix_sort(keys: jax.Array) -> Sorted:
    """Sort in a time that does not depend on the values of ``keys``."""
    return _sort_by_digits(_attach_indices(keys))


def bucket_sort(keys: jax.Array, quantile: jax.Array) -> Sorted:
    """Sort several times faster, given an estimate of the fraction of ``keys`` below each key.

    ``quantile`` must be a function of the key. A poor one costs up to two radix sorts.
    """
    n = len(keys)
    buckets = jnp.clip(quantile * n, 0, n - 1).astype(np.int32).astype(np.uint32)
    order = scatter(_attach_indices(keys).order, compute_destinations(buckets, n)[0])
    bucketed = Sorted(gather(keys, order), order)
    if n <= _MAX_INSERTION_LENGTH:
        return _sort_by_insertion(bucketed, n * n)[0]
    items, is_incomplete = _sort_by_insertion(bucketed, min(_MAX_MOVES_PER_KEY * n, 2**31))
    return apply_if_batched(is_incomplete, _sort_by_digits, items)


def compute_destinations(digits: jax.Array, radix: int) -> tuple[jax.Array, jax.Array]:
    """Return each entry's index in a counting sort of unsigned ``digits``, and each digit's end."""

    def count_digit(
        i: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        i = len(digits) - 1 - i
        digit = get_at(digits, i)
        counts = set_at(carry[0], digit, get_at(carry[0], digit) + 1)
        # Reading the count after the update lets XLA update it in place.
        return counts, set_at(carry[1], i, get_at(counts, digit))

    def accumulate_count(i: jax.Array, counts: jax.Array) -> jax.Array:
        return set_at(counts, i + 1, get_at(counts, i) + get_at(counts, i + 1))

    def run_counting_passes() -> tuple[jax.Array, jax.Array]:
        zeros = jnp.zeros(radix, np.uint32), jnp.zeros_like(digits)
        counts, offsets_from_end = for_each_index(len(digits), count_digit, zeros)
        ends = for_each_index(radix - 1, accumulate_count, counts)
        return gather(ends, digits) - offsets_from_end, ends

    return compile_as_single_call(run_counting_passes)


def gather(values: jax.Array, order: jax.Array) -> jax.Array:
    """Return ``values[order]``. ``order`` must be in bounds."""
    return values.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter[Tree](items: Tree, destinations: jax.Array, padding: int = 0) -> Tree:
    """Write a pytree of vectors at ``destinations``, into zeros that are ``padding`` longer."""

    def write_item(i: jax.Array, outputs: Tree) -> Tree:
        index = get_at(destinations, i)
        return jax.tree.map(
            lambda output, source: set_at(output, index, get_at(source, i)), outputs, items
        )

    zeros = jax.tree.map(lambda source: jnp.zeros(len(source) + padding, source.dtype), items)
    return for_each_index(len(destinations), write_item, zeros)


def _attach_indices(keys: jax.Array) -> Sorted:
    return Sorted(keys, jnp.arange(len(keys), dtype=np.uint32))


def _sort_by_digits(items: Sorted) -> Sorted:
    def sort_by_digit(items: Sorted, shift: jax.Array) -> tuple[Sorted, None]:
        digits = (items.keys >> shift).astype(np.uint32) & ((1 << _DIGIT_BITS) - 1)
        return scatter(items, compute_destinations(digits, 1 << _DIGIT_BITS)[0]), None

    dtype = items.keys.dtype
    return lax.scan(sort_by_digit, items, jnp.arange(0, 8 * dtype.itemsize, _DIGIT_BITS, dtype))[0]


class _InsertionState(NamedTuple):
    """The state holds the item that the next step reads, or XLA would copy ``items`` each step."""

    items: Sorted
    cursor: jax.Array  # the index to write next
    previous: Sorted  # the item at cursor - 1


def _sort_by_insertion(items: Sorted, max_moves: int) -> tuple[Sorted, jax.Array]:
    """Return the items, and whether exceeding ``max_moves`` left them unsorted."""

    def build_state(items: Sorted, cursor: jax.Array) -> _InsertionState:
        return _InsertionState(items, cursor, _get_item(items, cursor - 1))

    def shift_item(state: _InsertionState) -> _InsertionState:
        return build_state(_set_item(state.items, state.cursor, state.previous), state.cursor - 1)

    def insert_item(
        carry: tuple[_InsertionState, Sorted, jax.Array],
    ) -> tuple[_InsertionState, Sorted, jax.Array]:
        start, item, move_count = carry
        end = lax.while_loop(
            lambda state: (state.cursor > 0) & (state.previous.keys > item.keys), shift_item, start
        )
        items, cursor = _set_item(end.items, end.cursor, item), start.cursor + 1
        state, next_item = build_state(items, cursor), _get_item(items, cursor)
        return state, next_item, move_count + (start.cursor - end.cursor)

    def should_continue(carry: tuple[_InsertionState, Sorted, jax.Array]) -> jax.Array:
        state, _, move_count = carry
        return (state.cursor < n) & (move_count <= np.uint32(max_moves))

    n, zero = len(items.keys), jnp.uint32(0)
    initial = build_state(items, zero), _get_item(items, zero), zero
    final = lax.while_loop(should_continue, insert_item, initial)[0]
    return final.items, final.cursor < n


def _get_item(items: Sorted, i: jax.Array) -> Sorted:
    return Sorted(get_at(items.keys, i), get_at(items.order, i))


def _set_item(items: Sorted, i: jax.Array, item: Sorted) -> Sorted:
    return Sorted(set_at(items.keys, i, item.keys), set_at(items.order, i, item.order))
