"""Block coordinate ascent on the dual: each row and column of ``W`` is a small Lasso."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from hdjax._backends import matmul
from hdjax._numerics.control_flow import apply_if
from hdjax._numerics.indexing import get_at, set_at
from hdjax.graphs import _rows as rows
from hdjax.graphs._glasso.box import (
    Box,
    Iterate,
    build_rows_from_regression,
    compute_regression_coef,
    is_at_bound,
    zero_inactive_entries,
)
from hdjax.graphs._glasso.duality_gap import (
    StoppingCriteria,
    compute_gap_bound,
    is_positive_definite,
)
from hdjax.graphs._glasso.sweeps import (
    MAX_STEPS_PER_VARIABLE,
    OVERRELAXATION,
    MatrixPair,
    SweepStats,
    run_sweeps,
)

_MAX_RESTARTS = 3


class _DescentState(NamedTuple):
    iterate: Iterate
    stats: SweepStats
    change_tolerance: jax.Array  # the predicted change at which the gap is next computed
    restart_count: jax.Array


def compute_cold_start(box: Box) -> tuple[jax.Array, jax.Array]:
    """Return an initial ``W`` and its margin: the size of error that keeps it definite.

    The soft-thresholded correlations are near the solution of a sparse problem, and are also zero
    between connected components. For a dense problem they are not definite.
    """
    identity = jnp.eye(len(box.center), dtype=box.center.dtype)
    W = box.center - lax.clamp(-box.compute_radius(), box.center, box.compute_radius())
    degree = matmul(jnp.abs(W), jnp.ones_like(box.scale)).mean() - 1
    return apply_if(degree > 1, lambda _: box.step_toward(identity), (W, jnp.minimum(degree, 0.1)))


def solve_by_column_descent(
    box: Box, start: Iterate, margin: jax.Array, criteria: StoppingCriteria
) -> Iterate:
    """Sweep until ``criteria`` are met. On failure the gap is infinite, and ``W`` is in the box.

    Columns are overrelaxed and initially solved only to within ``margin``, which can make ``W``
    indefinite. The solver then restarts with a tighter tolerance.
    """

    def run_outer_iteration(state: _DescentState) -> _DescentState:
        W, K, _, n_iter = state.iterate
        update_row = partial(_update_row, box, state.restart_count < 2)
        remaining_iter = criteria.max_iter - n_iter
        (W, K), stats = run_sweeps(
            update_row, MatrixPair(W, K), state.stats, state.change_tolerance, remaining_iter
        )
        K, gap = _compute_precision_and_gap(box, W, K)
        iterate = Iterate(W, K, gap, n_iter + stats.sweep_count - state.stats.sweep_count)
        reduction = jnp.where(gap < jnp.inf, jnp.minimum(criteria.target_gap / gap, 0.5), 0.1)
        change_tolerance = stats.predicted_change * reduction
        # A column's Lasso also fails at roundoff level, which needs no restart.
        has_failed = ~jnp.isfinite(stats.change) & (gap > criteria.acceptable_gap)
        updated = _DescentState(iterate, stats, change_tolerance, state.restart_count)
        return apply_if(has_failed, restart_descent, updated)

    def restart_descent(state: _DescentState) -> _DescentState:
        identity = jnp.eye(len(start.W), dtype=margin.dtype)
        W, fraction = box.step_toward(identity)
        iterate = Iterate(W, identity, jnp.full_like(fraction, jnp.inf), state.iterate.n_iter)
        stats = _initialize_stats(fraction, (0.01**state.restart_count).astype(fraction.dtype))
        return _DescentState(iterate, stats, criteria.target_gap, state.restart_count + 1)

    def should_continue(state: _DescentState) -> jax.Array:
        _, _, gap, n_iter = state.iterate
        can_continue = state.stats.can_continue & (state.restart_count <= _MAX_RESTARTS)
        return (gap > criteria.target_gap) & can_continue & (n_iter < criteria.max_iter)

    initial = _DescentState(start, _initialize_stats(margin, 1), criteria.target_gap, jnp.int32(0))
    final = lax.while_loop(should_continue, run_outer_iteration, initial).iterate
    return final._replace(gap=jnp.where(is_positive_definite(final.K), final.gap, jnp.inf))


def _initialize_stats(margin: jax.Array, tolerance_factor: ArrayLike) -> SweepStats:
    return SweepStats.from_estimate(10 * (tolerance_factor * jnp.maximum(margin, 1e-3)) ** 2)


def _update_row(
    box: Box, use_overrelaxation: jax.Array, matrices: MatrixPair, j: jax.Array, stats: SweepStats
) -> tuple[MatrixPair, jax.Array]:
    W, K = matrices
    center, radius = box.get_row(j, jnp.inf)
    offset, coef = get_at(W, j) - center, compute_regression_coef(get_at(K, j), j)
    selected_mask = (coef != 0) | is_at_bound(jnp.abs(offset), radius)
    tolerance, max_steps = stats.min_change / 10, MAX_STEPS_PER_VARIABLE * len(offset)
    coef, negative_gradient, error = rows.solve_lasso(
        W, center, radius, coef, selected_mask, tolerance, max_steps
    )

    variance = 1 - rows.dot(coef, center - negative_gradient)
    step = set_at(-negative_gradient - offset, j, 0)
    relaxation = jnp.where(
        use_overrelaxation & (stats.sweep_count > 0), OVERRELAXATION, jnp.ones_like(variance)
    )
    offset += relaxation * step
    new_rows = MatrixPair(*build_rows_from_regression(center, radius, offset, coef, variance, j))
    # 0 * error propagates the NaN of a failed Lasso.
    return new_rows, jnp.where(variance > 0, rows.dot(step, step) + 0 * error, jnp.nan)


def _compute_precision_and_gap(
    box: Box, W: jax.Array, precision_rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the symmetric, sparse precision and its gap, in ``O(edge_count * p)`` time."""

    def symmetrize_row(j: jax.Array) -> tuple[jax.Array, jax.Array]:
        (center, radius), row = box.get_row(j, 0), get_at(precision_rows, j)
        support = rows.find_indices(row != 0)
        column = rows.gather_column(precision_rows, support, j)
        row = jnp.where(column != 0, (row + column) / 2, 0)
        row = zero_inactive_entries(row, get_at(W, j) - center, radius)
        residual = rows.combine_rows(row, support, W) - set_at(jnp.zeros_like(row), j, 1)
        return row, rows.dot(residual, residual)

    # The residual's squared Frobenius norm bounds the trace of its square, and needs no matrix.
    K, squared_norms = lax.map(symmetrize_row, jnp.arange(len(W), dtype=jnp.uint32))
    return K, compute_gap_bound(squared_norms.sum(), len(W))
