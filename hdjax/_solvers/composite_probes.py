"""Displacements of a candidate solution, which test what a small subgradient does not show."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend
from hdjax._numerics.arithmetic import get_epsilon, reduce_together, safe_divide
from hdjax._numerics.control_flow import select_tree
from hdjax._numerics.indexing import get_at
from hdjax._solvers.composite_step import CompositeProblem, FistaState, compute_norms
from hdjax._solvers.preconditioner import Prox

_MAX_PROBES = 32
_BISECTION_COUNT = 8


class _StepBracket(NamedTuple):
    low: jax.Array  # the logarithms of factors on the step size
    high: jax.Array
    perturbed: jax.Array  # the prox's output at high
    max_distance: jax.Array


class _ProbeState(NamedTuple):
    relative_residual: jax.Array  # (p,) 0 once a parameter has been probed
    probe_count: jax.Array
    found_descent: jax.Array


def find_lower_penalty(prox: Prox, x: jax.Array, scale: jax.Array, step: jax.Array) -> jax.Array:
    """Return ``prox(x)`` at a quarter of its largest distance from an unscaled ``x``."""

    def bisect_step(k: jax.Array, bracket: _StepBracket) -> _StepBracket:
        middle = jnp.where(k == 0, bracket.high, (bracket.low + bracket.high) / 2)
        perturbed = prox(x, step * jnp.exp(middle))

        def update_bracket() -> _StepBracket:
            (distance,) = compute_norms((perturbed - x) / scale)
            max_distance = jnp.fmax(bracket.max_distance, distance)
            lower = bracket._replace(high=middle, perturbed=perturbed, max_distance=max_distance)
            is_too_short = distance < bracket.max_distance / 4
            return select_tree(is_too_short, bracket._replace(low=middle), lower)

        return get_backend().compile_as_single_call(update_bracket)

    zero, high = jnp.zeros_like(step), -3 * math.log(get_epsilon(step))
    initial = _StepBracket(low=zero, high=zero + high, perturbed=x, max_distance=zero)
    return lax.fori_loop(0, _BISECTION_COUNT, bisect_step, initial).perturbed


def has_descent_coordinate(
    problem: CompositeProblem,
    fista: FistaState,
    null_gradient: jax.Array,
    is_enabled: jax.Array,
    as_carry: Callable[[Any], Any],
) -> jax.Array:
    """Return whether changing one parameter would lower the objective by more than roundoff error.

    A badly scaled parameter adds nothing to the subgradient's norm, whatever its error. So each
    one with a large relative residual is displaced, to test whether its subgradient changes sign.
    """
    x, gradient, eps = fista.iterate.x, fista.iterate.gradient, get_epsilon(null_gradient)
    loss = problem.value(x)

    def compute_residuals() -> tuple[jax.Array, jax.Array, jax.Array]:
        subgradient = fista.get_subgradient()
        (quadratic_term,) = reduce_together([x * (gradient - null_gradient)])
        relative = safe_divide(jnp.abs(subgradient), jnp.abs(gradient) + jnp.abs(null_gradient))
        return subgradient, relative, 100 * eps * (jnp.abs(loss) + jnp.abs(quadratic_term))

    subgradient, relative, min_decrease = get_backend().compile_as_single_call(compute_residuals)

    def probe_coordinate(state: _ProbeState) -> _ProbeState:
        j = state.relative_residual.argmax()
        is_probed, derivative = jnp.arange(len(x)) == j, get_at(subgradient, j)
        displaced = jnp.where(is_probed, x - min_decrease / derivative, x)
        change = problem.gradient(displaced) - gradient
        return _ProbeState(
            relative_residual=jnp.where(is_probed, 0, state.relative_residual),
            probe_count=state.probe_count + 1,
            found_descent=(get_at(change, j) / derivative > -1) & (min_decrease > 0),
        )

    def should_continue(state: _ProbeState) -> jax.Array:
        (pending_count,) = reduce_together([state.relative_residual > math.sqrt(eps)])
        can_continue = is_enabled & (pending_count > 0) & (state.probe_count < _MAX_PROBES)
        return can_continue & ~state.found_descent

    initial = _ProbeState(
        relative_residual=relative, probe_count=jnp.int32(0), found_descent=jnp.bool_(False)
    )
    return lax.while_loop(should_continue, probe_coordinate, as_carry(initial)).found_descent
