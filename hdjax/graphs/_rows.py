"""Sparse operations on the rows of a dense matrix, as loops with dynamic trip counts.

A node of a sparse graph has few neighbours. These loops cost time in proportion to that count, so
they need no static capacity. Each step processes a whole row, which XLA:CPU vectorises; gathering
the submatrix instead takes three times as long.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends import matmul
from hdjax._numerics.arithmetic import get_epsilon, reduce_together
from hdjax._numerics.control_flow import apply_if
from hdjax._numerics.indexing import get_at, set_at
from hdjax._solvers.sweep import BlockUpdate, IndexList, SweepResult, run_sweep

_ZERO = np.uint32(0)  # an unsigned index needs no test for a negative value
_UNROLL_FACTOR = 4
_WORD_BITS = 24  # the integers that float32 represents exactly
_MAX_OUTER_ITER = 200
# A fixed cyclic order converges very slowly on variables that share a factor. A large prime stride
# also visits every coordinate, in an order that depends on the prime.
_PRIMES = np.array([50021, 61001, 72019, 83003, 94007, 105019, 116009, 127031], np.uint32)


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return ``a @ b``. XLA:CPU sums a vector sequentially, but vectorises this form."""
    row_count, terms = len(a) // 32, a * b
    sums = matmul(jnp.ones(row_count, a.dtype), terms[: 32 * row_count].reshape(row_count, 32))
    return sums.sum() + terms[32 * row_count :].sum()


def find_indices(mask: jax.Array) -> IndexList:
    """Return the indices where ``mask`` is true, unsorted. Packing it into words skips zeros."""
    word_count = -(-len(mask) // _WORD_BITS)
    bits = jnp.pad(mask.astype(np.float32), (0, _WORD_BITS * word_count - len(mask)))
    words = matmul(2 ** np.arange(_WORD_BITS, dtype=np.float32), bits.reshape(_WORD_BITS, -1))
    words = words.astype(np.int32).astype(np.uint32)

    def unpack_word(word_index: jax.Array, indices: IndexList) -> IndexList:
        def pop_lowest_bit(state: tuple[jax.Array, IndexList]) -> tuple[jax.Array, IndexList]:
            word, (positions, length) = state
            i = lax.population_count(~word & (word - 1)) * word_count + word_index
            return word & (word - 1), IndexList(set_at(positions, length, i), length + 1)

        initial = get_at(words, word_index), indices
        return lax.while_loop(lambda state: state[0] != 0, pop_lowest_bit, initial)[1]

    empty = IndexList(jnp.zeros(len(mask), np.uint32), jnp.uint32(0))
    return lax.fori_loop(_ZERO, jnp.uint32(word_count), unpack_word, empty)


def combine_rows(coef: jax.Array, support: IndexList, matrix: jax.Array) -> jax.Array:
    """Return ``coef @ matrix``, for a ``coef`` that is zero outside ``support``."""

    def add_rows(step: jax.Array, total: jax.Array) -> jax.Array:
        for cursor in (_UNROLL_FACTOR * step + offset for offset in range(_UNROLL_FACTOR)):
            i = get_at(support.positions, cursor)
            total += jnp.where(cursor < support.length, get_at(coef, i), 0) * get_at(matrix, i)
        return total

    step_count = (support.length + (_UNROLL_FACTOR - 1)) // _UNROLL_FACTOR
    return lax.fori_loop(_ZERO, step_count, add_rows, jnp.zeros_like(coef))


def gather_column(matrix: jax.Array, support: IndexList, j: jax.Array) -> jax.Array:
    """Return ``matrix[:, j]`` on ``support`` and 0 elsewhere, without reading the other rows."""

    def copy_entry(cursor: jax.Array, column: jax.Array) -> jax.Array:
        i = get_at(support.positions, cursor)
        return set_at(column, i, lax.dynamic_slice(matrix, (i, j), (1, 1))[0, 0])

    return lax.fori_loop(_ZERO, support.length, copy_entry, jnp.zeros_like(matrix[0]))


class DescentPoint(NamedTuple):
    coef: jax.Array
    negative_gradient: jax.Array  # of the quadratic
    error: jax.Array  # the squared norm that is compared with the tolerance; NaN after a failure


def run_coordinate_descent(
    gram: jax.Array,
    threshold: jax.Array | None,
    working_set: IndexList,
    start: DescentPoint,
    tolerance: jax.Array,
    max_steps: int,
) -> DescentPoint:
    """Minimise a quadratic plus ``threshold @ |coef|``. ``gram`` has a unit diagonal.

    It stops when the squared steps of one sweep over ``working_set`` sum to at most ``tolerance``.
    """

    def take_gradient_step(i: jax.Array, old: jax.Array, negative_gradient: jax.Array) -> jax.Array:
        return old + get_at(negative_gradient, i)

    def soft_threshold(i: jax.Array, _: jax.Array, value: jax.Array) -> jax.Array:
        if threshold is None:
            return value
        return value - lax.clamp(-get_at(threshold, i), value, get_at(threshold, i))

    update = BlockUpdate(gram, take_gradient_step, soft_threshold)

    def run_next_sweep(state: tuple[SweepResult, jax.Array]) -> tuple[SweepResult, jax.Array]:
        (coef, negative_gradient, _), sweep_count = state
        stride = lax.rem(get_at(jnp.asarray(_PRIMES), sweep_count & 7), working_set.length)
        return run_sweep(update, working_set, coef, negative_gradient, stride), sweep_count + 1

    def should_continue(state: tuple[SweepResult, jax.Array]) -> jax.Array:
        (_, _, change), sweep_count = state
        is_diverging = (sweep_count > 0) & (change > 1 / get_epsilon(tolerance) ** 0.5)
        return (change > tolerance) & (sweep_count * working_set.length < max_steps) & ~is_diverging

    change = jnp.where(working_set.length > 0, jnp.inf, jnp.zeros_like(tolerance))
    initial = SweepResult(start.coef, start.negative_gradient, change), jnp.uint32(0)
    (coef, negative_gradient, change), _ = lax.while_loop(should_continue, run_next_sweep, initial)
    return DescentPoint(coef, negative_gradient, jnp.where(change <= tolerance, change, jnp.nan))


class _LassoState(NamedTuple):
    point: DescentPoint
    selected_mask: jax.Array
    working_set: IndexList  # the indices of selected_mask
    inner_tolerance: jax.Array
    outer_iter: jax.Array


def solve_lasso(
    gram: jax.Array,
    target: jax.Array,
    threshold: jax.Array,
    coef: jax.Array,
    selected_mask: jax.Array,
    tolerance: jax.Array,
    max_steps: int,
) -> DescentPoint:
    """Minimise ``b @ gram @ b / 2 - target @ b + threshold @ |b|`` from ``coef``.

    The working set starts as ``selected_mask``, which contains the support. It is updated until
    the squared KKT violations outside it sum to at most ``tolerance``.
    """

    def select_working_set(
        coef: jax.Array, violation: jax.Array, squared_norm: jax.Array
    ) -> tuple[jax.Array, IndexList]:
        # Of many violators only the largest enter, since they explain most of the others.
        (max_violation,) = reduce_together(maxima=[violation])
        fraction = jnp.minimum(squared_norm / (squared_norm + 8 * max_violation**2), 0.8)
        selected_mask = (coef != 0) | (violation > fraction * max_violation)
        return selected_mask, find_indices(selected_mask)

    def run_outer_iteration(state: _LassoState) -> _LassoState:
        point = run_coordinate_descent(
            gram, threshold, state.working_set, state.point, state.inner_tolerance, max_steps
        )
        violation = jnp.abs(point.negative_gradient) - threshold
        violation = jnp.where(state.selected_mask | (violation < 0), 0, violation)
        has_iterations = state.outer_iter < _MAX_OUTER_ITER
        squared_norm = jnp.where(has_iterations, dot(violation, violation), jnp.nan)
        point = point._replace(error=jnp.maximum(squared_norm, point.error))
        selection = apply_if(
            squared_norm > tolerance,
            lambda _: select_working_set(point.coef, violation, squared_norm),
            (state.selected_mask, state.working_set),
        )
        # A loose tolerance is enough while the working set is still growing.
        inner_tolerance = jnp.maximum(tolerance / 4, squared_norm / 30)
        return _LassoState(point, *selection, inner_tolerance, state.outer_iter + 1)

    def should_continue(state: _LassoState) -> jax.Array:
        return state.point.error > tolerance

    tolerance = jnp.maximum(tolerance, get_epsilon(tolerance) ** 2)
    working_set = find_indices(selected_mask)
    start = DescentPoint(coef, target - combine_rows(coef, working_set, gram), tolerance + jnp.inf)
    initial = _LassoState(start, selected_mask, working_set, tolerance / 4, jnp.int32(0))
    return lax.while_loop(should_continue, run_outer_iteration, initial).point
