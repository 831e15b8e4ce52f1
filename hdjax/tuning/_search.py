"""Minimisation of a function of log-penalties that may be non-smooth, locally constant or NaN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._numerics.control_flow import select_tree
from hdjax._numerics.sharding import get_mesh_axes, mark_varying

_MAX_STEP = 1.5  # the gradient can be huge where the support's Gram matrix is nearly singular
_MAX_DISTANCE = 30.0  # from the start, so that no penalty underflows
# A test error has shallow local minima, so a converged search tries these shifts of every penalty.
_PROBE_OFFSETS = (-0.7, 0.7, -1.6, 1.6, -3.0)


class SearchResult(NamedTuple):
    best_point: jax.Array
    best_value: jax.Array  # infinite if the value at the start is not finite
    n_iter: jax.Array
    converged: jax.Array
    points: jax.Array  # (history_length, m), of which n_iter are filled
    values: jax.Array  # (history_length,)


class _Bracket(NamedTuple):
    """An interval around a minimum in each coordinate, from the signs of past gradients."""

    gradient: jax.Array  # the last that was not zero
    upper: jax.Array  # where each of its entries was last positive
    lower: jax.Array  # where each was last negative
    predicted_decrease: jax.Array  # to first order, within the interval and within a distance of 1


class _SearchState(NamedTuple):
    result: SearchResult
    point: jax.Array
    bracket: _Bracket
    optimizer_state: Any
    probe_count: jax.Array
    is_done: jax.Array


def find_minimum(
    function: Callable[[jax.Array], jax.Array],
    start: jax.Array,
    optimizer: Any,
    tol: jax.Array,
    max_iter: jax.Array,
    history_length: int,
) -> SearchResult:
    """Evaluate at most ``max_iter <= history_length`` points, and keep the best."""
    import optax  # it would double the time to import hdjax

    if optimizer is None:
        optimizer = optax.GradientTransformation(_initialize_rprop, _update_rprop)
    optimizer = optax.with_extra_args_support(optimizer)
    initial_optimizer_state = optimizer.init(start)

    def run_iteration(state: _SearchState) -> _SearchState:
        point, result = state.point, state.result
        value, gradient = jax.value_and_grad(function)(point)
        is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        is_best = jnp.isfinite(value) & (value <= result.best_value)
        best_point, best_value = select_tree(
            is_best, (point, value), (result.best_point, result.best_value)
        )
        values = result.values.at[result.n_iter].set(value)
        tolerance = tol * (jnp.abs(best_value) + tol * (values[0] - best_value))

        # The gradient is zero above lam_max, so substitute one that lowers every penalty.
        gradient = jnp.where(gradient.any(), gradient, jnp.abs(state.bracket.gradient))
        has_gradient = is_finite & gradient.any()
        bracket = _update_bracket(state.bracket, point, gradient)
        bracket = select_tree(has_gradient, bracket, state.bracket)
        # A small but growing predicted decrease, as at a far too low penalty, is not a minimum.
        is_stationary = has_gradient & (
            bracket.predicted_decrease <= jnp.minimum(tolerance, state.bracket.predicted_decrease)
        )
        is_probing = result.converged
        converged = jnp.where(
            is_probing,
            result.best_value - best_value <= tolerance,
            is_stationary & (value - best_value <= tolerance),
        )

        optimizer_state = select_tree(is_probing, initial_optimizer_state, state.optimizer_state)
        step, next_optimizer_state = optimizer.update(
            gradient, optimizer_state, point, value=value, grad=gradient, value_fn=function
        )
        step = jnp.where(has_gradient, jnp.clip(step, -_MAX_STEP, _MAX_STEP), -1)
        next_point = jnp.clip(
            point + step.astype(point.dtype), start - _MAX_DISTANCE, start + _MAX_DISTANCE
        )
        next_point = jnp.where(
            is_stationary & ~is_probing,
            best_point,
            jnp.where(is_finite, next_point, (point + best_point) / 2),
        )
        offsets = jnp.array(_PROBE_OFFSETS, best_point.dtype)
        probe = best_point + offsets.at[state.probe_count].get(mode="clip")
        points = result.points.at[result.n_iter].set(point)
        return _SearchState(
            SearchResult(best_point, best_value, result.n_iter + 1, converged, points, values),
            jnp.where(converged, probe, next_point),
            bracket,
            select_tree(has_gradient, next_optimizer_state, optimizer_state),
            state.probe_count + converged,
            is_done=jnp.where(
                converged,
                state.probe_count == len(_PROBE_OFFSETS),
                ~has_gradient & (next_point == point).all(),
            ),
        )

    def should_continue(state: _SearchState) -> jax.Array:
        return ~state.is_done & (state.result.n_iter < max_iter)

    dtype, infinity = jax.eval_shape(function, start).dtype, jnp.full_like(start, jnp.inf)
    history = jnp.zeros((history_length, len(start)), start.dtype), jnp.zeros(history_length, dtype)
    zero, false = jnp.int32(0), jnp.bool_(False)
    result = SearchResult(start, jnp.full((), jnp.inf, dtype), zero, false, *history)
    bracket = _Bracket(jnp.zeros_like(start), infinity, infinity, jnp.zeros((), start.dtype))
    initial = _SearchState(result, start, bracket, initial_optimizer_state, zero, false)
    initial = mark_varying(initial, get_mesh_axes(start))
    return lax.while_loop(should_continue, run_iteration, initial).result


def _update_bracket(bracket: _Bracket, point: jax.Array, gradient: jax.Array) -> _Bracket:
    upper = jnp.where(gradient > 0, point, bracket.upper)
    lower = jnp.where(gradient < 0, point, bracket.lower)
    distance = jnp.minimum(jnp.abs(point - jnp.where(gradient > 0, lower, upper)), 1)
    return _Bracket(gradient, upper, lower, (jnp.abs(gradient) * distance).sum())


class _RpropState(NamedTuple):
    step_size: jax.Array
    sign: jax.Array  # of the last gradient that was not zero
    has_flipped: jax.Array  # whether that sign differed from the one before


def _initialize_rprop(point: jax.Array) -> _RpropState:
    return _RpropState(
        jnp.full_like(point, 0.5), jnp.zeros_like(point), jnp.zeros_like(point, bool)
    )


def _update_rprop(
    gradient: jax.Array, state: _RpropState, _: Any = None
) -> tuple[jax.Array, _RpropState]:
    """Grow each step while its gradient keeps its sign, and bisect after the sign flips.

    ``optax.rprop`` applies each step one iteration late, and skips a step after each flip.
    """
    sign = jnp.sign(gradient)
    has_flipped = sign * state.sign < 0
    factor = jnp.where(
        has_flipped | state.has_flipped, 0.5, jnp.where(sign * state.sign > 0, 1.5, 1)
    )
    step_size = jnp.minimum(state.step_size * factor, _MAX_STEP)
    step = -sign * step_size
    return step, _RpropState(step_size, jnp.where(sign == 0, state.sign, sign), has_flipped)
