"""The numerator of Kendall's tau by sequential loops: concordant minus discordant pairs of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends.cpu.sort import gather, radix_sort
from hdjax._backends.reference.concordance import compare_shifted_rows
from hdjax._numerics.control_flow import for_each_index
from hdjax._numerics.indexing import get_at, set_at

_ROWS_PER_BLOCK = 2  # rows of X whose packed comparisons are counted in one step
_DIGIT_BITS = 6  # 64 counters is the shortest row that XLA:CPU vectorises
_LIMB_BITS = 24


def count_by_popcount(X: jax.Array) -> jax.Array:
    """Pack the comparisons at 32 shifts into a word, and count the bits common to two columns."""
    p = X.shape[1]

    def add_shifts(group_index: jax.Array, total: jax.Array) -> jax.Array:
        blocks = _pack_comparisons(X, 1 + 32 * group_index)

        def add_block(block_index: jax.Array, total: jax.Array) -> jax.Array:
            def get_words(k: int, offset: jax.Array) -> jax.Array:
                starts = block_index, np.uint32(k), offset
                return lax.dynamic_slice(blocks, starts, (1, 1, p))[0, 0]

            def add_offset(offset: jax.Array, total: jax.Array) -> jax.Array:
                score = get_at(total, offset)
                for k in range(0, 2 * _ROWS_PER_BLOCK, 2):
                    greater, less = get_words(k, jnp.uint32(0)), get_words(k + 1, jnp.uint32(0))
                    other_greater, other_less = get_words(k, offset), get_words(k + 1, offset)
                    score += lax.population_count(greater & other_greater | less & other_less)
                    score -= lax.population_count(greater & other_less | less & other_greater)
                return set_at(total, offset, score)

            return for_each_index(len(total), add_offset, total)

        return for_each_index(len(blocks), add_block, total)

    # total[offset, a] is the score of columns a and (a + offset) % p, so symmetry halves the work.
    zeros = jnp.zeros((p // 2 + 1, p), np.uint32)
    total = lax.fori_loop(0, -(-(len(X) // 2) // 32), add_shifts, zeros).astype(np.int32)
    a, b = jnp.ogrid[:p, :p]
    offset = (b - a) % p
    return total[jnp.minimum(offset, p - offset), jnp.where(2 * offset <= p, a, b)].astype(X.dtype)


def _pack_comparisons(X: jax.Array, first_shift: jax.Array) -> jax.Array:
    """Return blocks of alternating rows of "greater" and "less" words, ``p + p // 2`` wide."""
    (n, p), X_repeated = X.shape, jnp.concatenate([X, X])

    def append_bit(
        bit: jax.Array, words: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        is_greater, is_less = compare_shifted_rows(X, X_repeated, first_shift + bit)
        return 2 * words[0] + is_greater, 2 * words[1] + is_less

    zeros = jnp.zeros((n, p), np.uint32)
    words = jnp.stack(lax.fori_loop(0, 32, append_bit, (zeros, zeros)), axis=1)
    words = jnp.pad(words, ((0, -n % _ROWS_PER_BLOCK), (0, 0), (0, 0)))
    blocks = words.reshape(-1, 2 * _ROWS_PER_BLOCK, p)
    return jnp.concatenate([blocks, blocks[..., : p // 2]], axis=2)


class _TreeState(NamedTuple):
    tables: tuple[jax.Array, ...]
    inserted_count: jax.Array
    high: jax.Array  # the score is high * 2**_LIMB_BITS + low, since it overflows 32 bits
    low: jax.Array


def count_by_radix_tree(X: jax.Array) -> jax.Array:
    """Count from the ranks, in ``O(n log n)`` time for each pair of columns."""
    p = X.shape[1]
    order, rank = lax.map(_rank_values, X.T)

    def count_for_column(a: jax.Array) -> jax.Array:
        def gather_ranks(b: jax.Array) -> jax.Array:
            return gather(get_at(rank, b), get_at(order, a))

        def write_score(b: jax.Array, scores: jax.Array) -> jax.Array:
            _, _, high, low = _count_column_pair(sorted_ranks, gather_ranks(b))
            return set_at(scores, b, high.astype(X.dtype) * 2**_LIMB_BITS + low.astype(X.dtype))

        sorted_ranks = gather_ranks(a)
        return lax.fori_loop(jnp.uint32(0), a, write_score, jnp.zeros(p, X.dtype))

    lower_triangle = lax.map(count_for_column, jnp.arange(p, dtype=np.uint32))
    return lower_triangle + lower_triangle.T + jnp.diag(rank.astype(X.dtype).sum(1))


def _rank_values(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the indices that sort finite ``values``, and for each value how many are smaller."""
    bit_count = jnp.finfo(values.dtype).bits
    sign_bit = np.dtype(f"uint{bit_count}").type(1 << (bit_count - 1))
    magnitude = lax.bitcast_convert_type(jnp.abs(values), sign_bit.dtype)
    keys, order = radix_sort(jnp.where(values < 0, sign_bit - magnitude, sign_bit + magnitude))

    def write_rank(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        previous_rank, ranks = carry
        rank = jnp.where(get_at(keys, i) == get_at(keys, previous_rank), previous_rank, i)
        return rank, set_at(ranks, get_at(order, i), rank)

    return order, for_each_index(len(values), write_rank, (jnp.uint32(0), jnp.zeros_like(order)))[1]


def _count_column_pair(sorted_ranks: jax.Array, other_ranks: jax.Array) -> _TreeState:
    """Scan two columns of ranks, inserting ``other_ranks`` into a radix tree.

    The tree has a table for each digit of a rank. A cell counts the inserted ranks that first
    differ from its own by a smaller digit, minus those that differ by a larger one.
    """
    n, radix = len(sorted_ranks), 1 << _DIGIT_BITS
    shifts = range(0, (n - 1).bit_length(), _DIGIT_BITS)
    increments = np.sign(np.arange(radix) - np.arange(radix)[:, None]).astype(np.int32)

    def locate_cells(i: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        rank = get_at(other_ranks, i)
        return [(rank >> shift >> _DIGIT_BITS, (rank >> shift) & (radix - 1)) for shift in shifts]

    def insert_rank(state: _TreeState) -> _TreeState:
        cells = locate_cells(state.inserted_count)
        tables = tuple(
            set_at(table, node, get_at(table, node) + get_at(jnp.asarray(increments), digit))
            for table, (node, digit) in zip(state.tables, cells, strict=True)
        )
        return state._replace(tables=tables, inserted_count=state.inserted_count + 1)

    def add_row_score(i: jax.Array, state: _TreeState) -> _TreeState:
        # Rows that tie with row i in sorted_ranks are inserted later, so they add nothing.
        state = lax.while_loop(
            lambda state: state.inserted_count < get_at(sorted_ranks, i), insert_rank, state
        )
        low = state.low
        for table, cell in zip(state.tables, locate_cells(i), strict=True):
            low += lax.dynamic_slice(table, cell, (1, 1))[0, 0]
        return state._replace(high=state.high + (low >> _LIMB_BITS), low=low & (2**_LIMB_BITS - 1))

    tables = tuple(
        jnp.zeros(((n >> shift >> _DIGIT_BITS) + 1, radix), np.int32) for shift in shifts
    )
    initial = _TreeState(tables, jnp.uint32(0), jnp.int32(0), jnp.int32(0))
    return for_each_index(n, add_row_score, initial)
