"""The Lasso on a decreasing grid of penalties, with one active set that is updated along it.

An outer iteration predicts the entering columns by extrapolating the gradient in ``lam``, solves
exactly on those, and checks all columns in one pass over the data. Most penalties need only one.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend
from hdjax._numerics.control_flow import apply_if_batched
from hdjax._numerics.indexing import get_at, take_columns, update_slice
from hdjax._solvers.active_set import (
    ActiveSet,
    create_active_set,
    get_capacity,
    get_weighted_column,
)
from hdjax._solvers.convergence import Point, Solution
from hdjax._solvers.datafit import LeastSquares
from hdjax._solvers.pivoting import Candidates, solve_by_pivoting
from hdjax._solvers.reweighting import combine_diagnostics
from hdjax.penalties.internal import BlockNorm

_MIN_LAM_RATIO = 0.85  # between outer iterations; squared after each one without a pivot
_MAX_STALLS = 6
_MAX_REFINEMENTS = 8


class Path(NamedTuple):
    """The model and diagnostics of a ``Solution``, with one row per penalty."""

    coef: jax.Array
    centered_intercept: jax.Array
    gap: jax.Array
    n_iter: jax.Array
    converged: jax.Array

    @staticmethod
    def from_null_model(null: Point, length: int) -> "Path":
        """Return ``length`` converged rows of zeros."""
        zeros = jnp.zeros(length, null.coef.dtype)
        coef = jnp.zeros((length, len(null.coef)), zeros.dtype)
        return Path(coef, zeros, gap=zeros, n_iter=zeros.astype(jnp.int32), converged=zeros == 0)

    @staticmethod
    def from_solution(solution: Solution) -> "Path":
        """Return a single row, without the leading axis."""
        return Path(solution.point.coef, solution.point.centered_intercept, *solution[1:])

    def set_row(self, row: jax.Array, solution: Solution) -> "Path":
        """Return the path with ``solution`` at ``row``."""
        new = Path.from_solution(solution)
        return jax.tree.map(
            lambda rows, x: update_slice(rows, x[None], (row, *[0] * x.ndim)), self, new
        )


class _PathState(NamedTuple):
    path: Path
    row: jax.Array
    active: ActiveSet
    lam: jax.Array  # at which active was last solved
    point: Point
    path_derivative: jax.Array  # (p,) of the negative gradient in lam, over the last step
    kkt_tolerance: jax.Array  # (p,)
    min_lam_ratio: jax.Array
    n_iter: jax.Array  # for this row
    stall_count: jax.Array  # consecutive outer iterations with no pivot and no convergence


class _StepPlan(NamedTuple):
    lam: jax.Array
    is_last_attempt: jax.Array
    priority_score: jax.Array  # (p,) the predicted KKT violation over the column norm
    is_eligible: jax.Array  # (p,)


def follow_active_set_path(
    datafit: LeastSquares,
    base_penalty: BlockNorm,
    lams: jax.Array,
    tol: jax.Array,
    max_iter: jax.Array,
    null: Point,
    first_row: jax.Array,
    *,
    refit: bool | jax.Array,
    pilots: jax.Array | None,
) -> Path:
    """Return the path, whose rows before ``first_row`` are ``null``.

    ``n_iter`` counts outer iterations and pivots. With ``refit``, each row is least squares on the
    Lasso's support. With ``pilots``, each row's penalty is reweighted by that row of them.
    """
    capacity, diagonal = get_capacity(datafit), datafit.operator.gram_diagonal
    candidate_count = min(len(diagonal), 12 + capacity // 24)
    max_iter = jnp.minimum(max_iter, 200 + 50 * capacity)
    inverse_column_norm = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
    compile_as_single_call = get_backend().compile_as_single_call

    def get_base_penalty(row: jax.Array) -> BlockNorm:
        return (
            base_penalty if pilots is None else base_penalty.reweight_by_pilot(get_at(pilots, row))
        )

    def plan_step(state: _PathState) -> _StepPlan:
        penalty, target_lam = get_base_penalty(state.row), get_at(lams, state.row)
        is_last_attempt = (state.n_iter + 1 >= max_iter) | (state.stall_count >= _MAX_STALLS)
        limited_lam = jnp.maximum(target_lam, state.min_lam_ratio * state.lam)
        lam = jnp.where(is_last_attempt, target_lam, limited_lam)
        predicted = state.point.negative_gradient + (lam - state.lam) * state.path_derivative
        is_eligible = penalty.allowed & (inverse_column_norm > 0) & (state.point.coef == 0)
        score = (jnp.abs(predicted) - lam * penalty.threshold) * inverse_column_norm
        return _StepPlan(
            lam=lam,
            is_last_attempt=is_last_attempt,
            # XLA:CPU has a fast top_k only for float32.
            priority_score=jnp.where(is_eligible, score, -jnp.inf).astype(jnp.float32),
            is_eligible=is_eligible,
        )

    def take_step(state: _PathState, plan: _StepPlan, indices: jax.Array) -> _PathState:
        penalty, target_lam, lam = get_base_penalty(state.row), get_at(lams, state.row), plan.lam
        if pilots is not None:
            state = _switch_penalty(datafit, penalty, state)
        old_gradient = state.point.negative_gradient
        kkt_tolerance = jnp.where(plan.is_eligible, state.kkt_tolerance / 2, jnp.inf)
        candidates = Candidates(
            indices=indices,
            vectors=jax.vmap(get_weighted_column, (None, 0))(datafit, indices),
            threshold=take_columns(penalty.threshold, indices),
            negative_gradient=take_columns(old_gradient, indices),
            kkt_tolerance=take_columns(kkt_tolerance, indices),
            inverse_column_norm=take_columns(inverse_column_norm, indices),
        )
        active_gradient = state.active.gather(old_gradient)
        active, pivot_count = solve_by_pivoting(
            state.active, active_gradient, candidates, lam, max_iter - state.n_iter - 1
        )
        point, n_iter = active.evaluate(datafit), state.n_iter + pivot_count + 1
        certificate = datafit.check_convergence(penalty.scale(lam), point, tol)
        is_row_done = (certificate.converged & (lam == target_lam)) | plan.is_last_attempt
        path_derivative = (point.negative_gradient - old_gradient) / (lam - state.lam)
        solution = Solution(point, certificate.gap, n_iter, certificate.converged)
        if refit is not False:
            solution = _refit_on_support(datafit, penalty, active, solution, tol, refit)
        has_progressed = is_row_done | (pivot_count > 0) | (lam > target_lam)
        return _PathState(
            path=state.path.set_row(state.row, solution),
            row=state.row + is_row_done,
            active=active,
            lam=lam,
            point=point,
            path_derivative=jnp.where(lam == state.lam, state.path_derivative, path_derivative),
            kkt_tolerance=certificate.kkt_tolerance,
            min_lam_ratio=jnp.where(pivot_count > 0, _MIN_LAM_RATIO, state.min_lam_ratio**2),
            n_iter=jnp.where(is_row_done, 0, n_iter),
            stall_count=jnp.where(has_progressed, 0, state.stall_count + 1),
        )

    def run_outer_iteration(state: _PathState) -> _PathState:
        plan = compile_as_single_call(partial(plan_step, state))
        _, indices = lax.top_k(plan.priority_score, candidate_count)
        return compile_as_single_call(partial(take_step, state, plan, indices))

    def create_state() -> _PathState:
        lam_max = get_base_penalty(first_row).lam_max(null.negative_gradient)
        zero, zeros = jnp.int32(0), jnp.zeros_like(null.negative_gradient)
        return _PathState(
            path=Path.from_null_model(null, len(lams)),
            row=first_row,
            active=create_active_set(datafit),
            lam=lam_max,
            point=null,
            path_derivative=zeros,
            kkt_tolerance=zeros,
            min_lam_ratio=jnp.full_like(lam_max, _MIN_LAM_RATIO),
            n_iter=zero,
            stall_count=zero,
        )

    initial = compile_as_single_call(create_state)
    return lax.while_loop(lambda state: state.row < len(lams), run_outer_iteration, initial).path


def _switch_penalty(datafit: LeastSquares, penalty: BlockNorm, state: _PathState) -> _PathState:
    """Give the active set the thresholds of ``penalty``, and remove the columns it excludes."""

    def find_excluded(active: ActiveSet) -> jax.Array:
        return (active.indices >= 0) & ~take_columns(penalty.allowed, active.indices)

    def remove_excluded(active: ActiveSet) -> ActiveSet:
        position = find_excluded(active).argmax()
        return active.remove_column(position, active.get_leaving_direction(position))

    active = lax.while_loop(lambda a: find_excluded(a).any(), remove_excluded, state.active)
    has_changed = (active.indices != state.active.indices).any()
    # The sign is the stored one, because an active coefficient may be zero.
    penalty_gradient = jnp.sign(active.penalty_gradient) * active.gather(penalty.threshold)
    return state._replace(
        active=active._replace(penalty_gradient=penalty_gradient),
        point=apply_if_batched(has_changed, lambda _: active.evaluate(datafit), state.point),
    )


def _refit_on_support(
    datafit: LeastSquares,
    base_penalty: BlockNorm,
    active: ActiveSet,
    lasso: Solution,
    tol: jax.Array,
    is_enabled: bool | jax.Array,
) -> Solution:
    """Return least squares on the active columns: a Newton step, with iterative refinement."""
    penalty = base_penalty.reweight_by_pilot(lasso.point.coef).scale(jnp.zeros_like(tol))

    def take_newton_step(carry: tuple[jax.Array, Solution]) -> tuple[jax.Array, Solution]:
        coef, (point, _, n_iter, _) = carry
        coef += active.solve_newton(active.gather(point.negative_gradient)).coef
        point = active._replace(coef=coef).evaluate(datafit)
        certificate = datafit.check_convergence(penalty, point, tol)
        return coef, Solution(point, certificate.gap, n_iter + 1, certificate.converged)

    def should_continue(carry: tuple[jax.Array, Solution]) -> jax.Array:
        return ~carry[1].converged & (carry[1].n_iter < _MAX_REFINEMENTS)

    initial = lasso._replace(n_iter=jnp.int32(0), converged=jnp.logical_not(is_enabled))
    _, refit = lax.while_loop(should_continue, take_newton_step, (active.coef, initial))
    return combine_diagnostics(lasso, refit)
