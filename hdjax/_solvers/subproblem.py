"""A quadratic plus a penalty: FISTA finds the support, and Newton steps refine the values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends.types import Subproblem
from hdjax._numerics.arithmetic import get_max_ratio, reduce_together, safe_divide, safe_ratio
from hdjax._numerics.control_flow import apply_if_batched
from hdjax._solvers.hessian import Hessian
from hdjax._solvers.newton_refinement import take_newton_step
from hdjax.penalties.internal import BlockNorm

# KKT residuals, relative to the threshold, at which FISTA stops in an inexact and an exact solve.
_INEXACT_RESIDUAL, _NEWTON_RESIDUAL = 0.05, 0.005
_MAX_FISTA_ITER = 24  # in a row; they cost as much as a few Newton steps
_MAX_BOUNDED_ITER = 64


class SubproblemData(NamedTuple):
    """Gradients are updated from ``negative_gradient``, so each solve refines the previous one.

    Errors in the Hessian therefore never reach the solution.
    """

    penalty: BlockNorm
    start: jax.Array
    negative_gradient: jax.Array  # at start
    kkt_tolerance: jax.Array


class _InnerState(NamedTuple):
    coef: jax.Array
    negative_gradient: jax.Array
    n_iter: jax.Array
    has_dropped: jax.Array  # the last Newton step reduced the support, so another follows at once
    kkt_ratio: jax.Array  # after the last Newton step; 0 if no further step is needed
    stall_count: jax.Array  # consecutive steps that neither changed the support nor halved it


def solve_exactly(
    hessian: Hessian, data: SubproblemData, is_exact: jax.Array, max_iter: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return better coefficients, within the KKT tolerance if ``is_exact``, and ``n_iter``."""
    penalty, start, start_gradient, tolerance = data
    fista_tolerance = _get_loose_tolerance(data, is_exact)
    max_iter = jnp.minimum(max_iter, 100 + 4 * len(start))
    if hessian.forcing_term:
        ratio = get_max_ratio(penalty.subdifferential_distance(start, start_gradient), tolerance)
        forced = jnp.minimum(hessian.forcing_term * ratio * tolerance, fista_tolerance)
        tolerance = jnp.fmax(tolerance, forced)

    def find_support(state: _InnerState) -> tuple[_InnerState, jax.Array]:
        def get_tolerance(n_iter: jax.Array) -> jax.Array:
            # Delay the Newton step until FISTA has cost as much as that step.
            is_early = is_exact & (state.n_iter + n_iter < hessian.newton_cost)
            return jnp.where(is_early, tolerance, fista_tolerance)

        # Near a solution, FISTA is needed only to add columns to the support.
        bound = jnp.where(penalty.generalized_support(state.coef), fista_tolerance, tolerance / 2)
        distance = penalty.subdifferential_distance(state.coef, state.negative_gradient)
        should_skip = state.has_dropped | is_exact & (reduce_together([distance > bound])[0] == 0)
        fista_iter = jnp.where(
            should_skip, 0, jnp.minimum(_MAX_FISTA_ITER, max_iter - state.n_iter)
        )
        problem = _build_subproblem(hessian, data, get_tolerance, fista_iter)
        coef, negative_gradient, n_iter = hessian.backend.solve_subproblem(
            problem._replace(coef=state.coef, negative_gradient=state.negative_gradient)
        )
        # An inexact solve takes Newton steps too if FISTA converges slowly.
        n_iter += state.n_iter
        needs_newton = (is_exact | (n_iter >= _MAX_FISTA_ITER)) & (n_iter < max_iter)
        ratio = jnp.where(needs_newton, state.kkt_ratio, 0)
        return _InnerState(
            coef, negative_gradient, n_iter, state.has_dropped, ratio, state.stall_count
        ), needs_newton

    def refine_coefficients(old: _InnerState, state: _InnerState) -> _InnerState:
        coef, negative_gradient = take_newton_step(
            hessian, penalty, state.coef, state.negative_gradient
        )
        dropped_count, changed_count, ratio = reduce_together(
            [(coef == 0) & (state.coef != 0), (coef == 0) != (old.coef == 0)],
            [safe_ratio(penalty.subdifferential_distance(coef, negative_gradient), tolerance)],
        )
        has_improved = (changed_count > 0) | (ratio < state.kkt_ratio / 2)
        stall_count = jnp.where(has_improved, 0, state.stall_count + 1)
        return _InnerState(
            coef, negative_gradient, state.n_iter + 1, dropped_count > 0, ratio, stall_count
        )

    def run_iteration(old: _InnerState) -> _InnerState:
        state, needs_newton = find_support(old)
        return apply_if_batched(needs_newton, partial(refine_coefficients, old), state)

    def should_continue(state: _InnerState) -> jax.Array:
        return (state.kkt_ratio > 0.5) & (state.stall_count < 2) & (state.n_iter < max_iter)

    zero, infinity = jnp.int32(0), jnp.full((), jnp.inf, start.dtype)
    first = _InnerState(start, start_gradient, zero, jnp.bool_(False), infinity, zero)
    last = lax.while_loop(should_continue, run_iteration, first)
    return last.coef, last.n_iter


def solve_with_bounded_cost(
    hessian: Hessian,
    data: SubproblemData,
    is_exact: jax.Array,
    max_iter: jax.Array,
    *,
    use_newton: bool,
) -> tuple[jax.Array, jax.Array]:
    """Run FISTA once, and at most one Newton step, so that no problem of a batch takes long."""
    tight_tolerance = data.kkt_tolerance / 4
    tolerance = _get_loose_tolerance(data, is_exact)
    if not use_newton:
        tolerance = jnp.where(is_exact, tight_tolerance, tolerance)
    fista_iter = jnp.minimum(max_iter, _MAX_BOUNDED_ITER)
    coef, negative_gradient, n_iter = hessian.backend.solve_subproblem(
        _build_subproblem(hessian, data, lambda _: tolerance, fista_iter)
    )
    if not use_newton:
        return coef, n_iter
    refined, _ = take_newton_step(hessian, data.penalty, coef, negative_gradient)
    needs_newton = is_exact & (n_iter < max_iter)
    return jnp.where(needs_newton, refined, coef), n_iter + needs_newton


def _get_loose_tolerance(data: SubproblemData, is_exact: jax.Array) -> jax.Array:
    residual = jnp.where(is_exact, _NEWTON_RESIDUAL, _INEXACT_RESIDUAL)
    tolerance = residual * data.penalty.threshold + data.kkt_tolerance
    return jnp.where(data.penalty.is_penalized, tolerance, jnp.inf)


def _build_subproblem(
    hessian: Hessian,
    data: SubproblemData,
    get_tolerance: Callable[[jax.Array], jax.Array],
    max_iter: jax.Array,
) -> Subproblem:
    penalty, start, negative_gradient, _ = data
    metric = safe_divide(penalty.sum_by_block(hessian.diagonal), penalty.get_block_sizes())
    return Subproblem(
        get_negative_gradient=lambda coef: negative_gradient - hessian.hvp(coef - start),
        penalty=penalty,
        metric=jnp.where(metric > 0, metric, 1),
        coef=start,
        negative_gradient=negative_gradient,
        get_tolerance=get_tolerance,
        max_iter=max_iter,
        gram=hessian.gram,
    )
