"""Accelerated proximal gradient with one step size per parameter, even where the prox couples them.

A step calls the prox tens of times, so this runs only where a shared step size is too short.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend
from hdjax._numerics.control_flow import select_tree
from hdjax._numerics.fista import STEPS_PER_ITERATION
from hdjax._solvers.composite_step import (
    CompositeProblem,
    FistaState,
    Status,
    accept_or_restart,
    check_convergence,
)
from hdjax._solvers.metric_prox import Metric, ProxPair, apply_metric_prox
from hdjax._solvers.preconditioner import Preconditioner

_MAX_STALLED_ITER = 3  # without halving the residual, while the prox misses its tolerance
_MIN_SLOW_ITER = 64  # otherwise; or three times the iterations before the last halving


class CoupledResult(NamedTuple):
    """The last point, in variables that are scaled uniformly within each coupled block."""

    fista: FistaState
    preconditioner: Preconditioner
    status: Status
    n_iter: jax.Array
    is_prox_limited: jax.Array  # whether the error of the prox has stopped the progress


class _StepState(NamedTuple):
    fista: FistaState  # in the variables x / metric.scale
    pair: ProxPair  # at fista.iterate.x
    has_prox_failed: jax.Array  # to meet its tolerance, in this iteration


class _IterationState(NamedTuple):
    current: _StepState
    status: Status
    n_iter: jax.Array
    reference_residual: jax.Array  # at its last halving
    reference_iter: jax.Array


def solve_coupled(
    problem: CompositeProblem,
    metric: Metric,
    x: jax.Array,
    gradient: jax.Array,
    lipschitz: jax.Array,
    null_gradient: jax.Array,
    tol: jax.Array,
    max_iter: jax.Array,
) -> CoupledResult:
    """Iterate from the unscaled ``x`` and ``gradient`` until convergence or a stall."""
    scale, compile_as_single_call = metric.scale, get_backend().compile_as_single_call

    def take_step(index: jax.Array, state: _StepState) -> _StepState:
        iterate, step = state.fista.iterate, 1 / state.fista.lipschitz
        origin, origin_gradient = (
            scale * iterate.extrapolated,
            iterate.extrapolated_gradient / scale,
        )
        # At the roundoff floor every call stalls, and one long attempt per iteration suffices.
        may_repeat_more = (index == 0) | ~state.has_prox_failed
        pair, is_accurate = apply_metric_prox(
            problem.prox, metric, origin, origin_gradient, step, state.pair, may_repeat_more
        )
        gradient = problem.gradient(pair.x)

        def update_state() -> _StepState:
            x = pair.x / scale
            prox_input = x + step * scale * pair.subgradient
            fista, is_accepted = accept_or_restart(state.fista, prox_input, x, scale * gradient)
            kept = select_tree(is_accepted, pair, state.pair)
            norm = jnp.maximum(fista.subgradient_norm, kept.roundoff_bound)
            has_failed = ~is_accurate | ~may_repeat_more
            return _StepState(fista._replace(subgradient_norm=norm), kept, has_failed)

        return compile_as_single_call(update_state)

    def run_iteration(state: _IterationState) -> _IterationState:
        current = lax.fori_loop(0, STEPS_PER_ITERATION, take_step, state.current)

        def update_state() -> _IterationState:
            status = check_convergence(
                state.current.fista, current.fista, scale * null_gradient, tol
            )
            n_iter, is_halved = state.n_iter + 1, status.residual < state.reference_residual / 2
            reference = select_tree(is_halved, (status.residual, n_iter), state[-2:])
            return _IterationState(current, status, n_iter, *reference)

        return compile_as_single_call(update_state)

    def is_prox_limited(state: _IterationState) -> jax.Array:
        has_stalled = state.n_iter - state.reference_iter >= _MAX_STALLED_ITER
        return has_stalled & state.current.has_prox_failed

    def should_continue(state: _IterationState) -> jax.Array:
        is_slow = state.n_iter // 4 > jnp.maximum(state.reference_iter, _MIN_SLOW_ITER // 4)
        can_continue = ~is_prox_limited(state) & ~is_slow & (state.n_iter < max_iter)
        return can_continue & ~state.status.is_finished

    zero, infinity = jnp.zeros_like(max_iter), jnp.full_like(lipschitz, jnp.inf)
    false = zero > 0
    fista = FistaState.start_at(x / scale, gradient * scale, lipschitz)
    start = _StepState(fista, ProxPair(x, -gradient, zero, infinity), false)
    initial = _IterationState(start, Status(infinity, false, false, false), zero, infinity, zero)
    final = lax.while_loop(should_continue, run_iteration, initial)

    def convert_variables() -> CoupledResult:
        fista, pair, _ = final.current
        blocks, unit = metric.get_preconditioner(pair.position)
        x, step = pair.x / blocks.scale, fista.prox_step * unit**2
        gradient = fista.iterate.gradient / scale * blocks.scale
        fista = FistaState.start_at(x, gradient, fista.lipschitz)._replace(
            prox_input=x + step * blocks.scale * pair.subgradient,
            prox_step=step,
            subgradient_norm=fista.subgradient_norm,
        )
        return CoupledResult(fista, blocks, final.status, final.n_iter, is_prox_limited(final))

    return compile_as_single_call(convert_variables)
