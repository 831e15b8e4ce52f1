"""Sweeps over the columns of a symmetric matrix, for column descent and for its derivative."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._numerics.arithmetic import safe_divide
from hdjax._numerics.indexing import set_at

OVERRELAXATION = 1.3  # halves the number of sweeps on ill-conditioned problems
MAX_STEPS_PER_VARIABLE = 400  # in one column's problem; beyond it the dense solvers are faster
_MIN_CONTRACTION_RATE = 0.02  # of the squared change per sweep, which overrelaxation limits


class SweepStats(NamedTuple):
    """The progress of a sequence of sweeps. Changes are mean squared norms per column."""

    change: jax.Array  # in the last sweep; NaN after a breakdown
    predicted_change: jax.Array  # in the next sweep
    min_change: jax.Array  # an estimate before the first sweep
    stall_count: jax.Array  # sweeps since the change decreased
    sweep_count: jax.Array

    @staticmethod
    def from_estimate(change: jax.Array) -> "SweepStats":
        return SweepStats(0 * change, change + jnp.inf, change, jnp.int32(0), jnp.int32(0))

    def record_sweep(self, change: jax.Array) -> "SweepStats":
        rate = jnp.where(
            change < self.change, safe_divide(change, self.change).clip(_MIN_CONTRACTION_RATE), 1
        )
        has_decreased = (change < 0.99 * self.min_change) | (change < 0.5 * self.change)
        stall_count = jnp.where(has_decreased, 0, self.stall_count + 1)
        predicted_change, min_change = change * rate, jnp.fmin(self.min_change, change)
        return SweepStats(change, predicted_change, min_change, stall_count, self.sweep_count + 1)

    @property
    def can_continue(self) -> jax.Array:
        return jnp.isfinite(self.change) & (self.stall_count < 4 + self.sweep_count // 8)


class MatrixPair(NamedTuple):
    """The two matrices that a sweep updates, or one row of each."""

    dense: jax.Array  # kept symmetric
    sparse: jax.Array  # updated by rows only, so not symmetric


class _SweepState(NamedTuple):
    matrices: MatrixPair
    change: jax.Array
    j: jax.Array


def run_sweeps(
    update_row: Callable[[MatrixPair, jax.Array, SweepStats], tuple[MatrixPair, jax.Array]],
    matrices: MatrixPair,
    initial_stats: SweepStats,
    change_tolerance: jax.Array,
    max_sweeps: jax.Array,
) -> tuple[MatrixPair, SweepStats]:
    """Sweep at least once, until ``predicted_change <= change_tolerance`` or ``max_sweeps``.

    ``update_row(matrices, j, stats)`` returns the new rows ``j`` and their squared change.
    """
    p = len(matrices.dense)

    def run_sweep(carry: tuple[MatrixPair, SweepStats]) -> tuple[MatrixPair, SweepStats]:
        matrices, stats = carry

        def visit_row(state: _SweepState) -> _SweepState:
            j = state.j
            new_rows, change = update_row(state.matrices, j, stats)

            def write_rows(_: jax.Array, old: MatrixPair) -> MatrixPair:
                dense = set_at(set_at(old.dense, j, new_rows.dense), j, new_rows.dense, axis=1)
                return MatrixPair(dense, set_at(old.sparse, j, new_rows.sparse))

            # The loop stops XLA from fusing the writes with the reads, which copies the matrices.
            updated = lax.fori_loop(0, (change >= 0).astype(jnp.int32), write_rows, state.matrices)
            return _SweepState(updated, state.change + change, j + 1)

        initial = _SweepState(matrices, jnp.zeros_like(change_tolerance), jnp.uint32(0))
        final = lax.while_loop(
            lambda state: (state.j < p) & (state.change < jnp.inf), visit_row, initial
        )
        return final.matrices, stats.record_sweep(final.change / p)

    def should_continue(carry: tuple[MatrixPair, SweepStats]) -> jax.Array:
        _, stats = carry
        sweep_count = stats.sweep_count - initial_stats.sweep_count
        return (sweep_count == 0) | (
            (stats.predicted_change > change_tolerance)
            & stats.can_continue
            & (sweep_count < max_sweeps)
        )

    return lax.while_loop(should_continue, run_sweep, (matrices, initial_stats))
