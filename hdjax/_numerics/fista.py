"""Accelerated proximal gradient (FISTA) with adaptive restarts and an adaptive step size."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._numerics.control_flow import select_tree

STEPS_PER_ITERATION = 8  # each stopping test synchronises a GPU with the host


class FistaIterate(NamedTuple):
    """A point and its extrapolation. The gradient may have either sign."""

    x: jax.Array
    gradient: jax.Array
    extrapolated: jax.Array
    extrapolated_gradient: jax.Array  # extrapolated too, which is exact for a quadratic
    steps_since_restart: jax.Array

    @staticmethod
    def start_at(x: jax.Array, gradient: jax.Array) -> "FistaIterate":
        """Return an iterate without momentum."""
        return FistaIterate(x, gradient, x, gradient, jnp.zeros((), x.dtype))

    def advance(self, x: jax.Array, gradient: jax.Array, step_count: jax.Array) -> "FistaIterate":
        """Return the iterate at ``x``, which is ``step_count`` steps after the last restart."""
        momentum = get_momentum(step_count)
        extrapolated_gradient = gradient + momentum * (gradient - self.gradient)
        extrapolated = x + momentum * (x - self.x)
        return FistaIterate(x, gradient, extrapolated, extrapolated_gradient, step_count)


def get_momentum(steps_since_restart: jax.Array) -> jax.Array:
    """Return Nesterov's extrapolation factor."""
    return steps_since_restart / (steps_since_restart + 3)


def run_fista(
    get_negative_gradient: Callable[[jax.Array], jax.Array],
    prox: Callable[[jax.Array, jax.Array], jax.Array],
    is_done: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    metric: jax.Array,
    coef: jax.Array,
    negative_gradient: jax.Array,
    max_iter: jax.Array,
    matmul: Callable[[jax.Array, jax.Array], jax.Array],
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Minimise a quadratic plus a penalty. Return ``coef``, its negative gradient and ``n_iter``.

    Args:
        get_negative_gradient: Of the quadratic.
        prox: ``prox(values, step_sizes)``.
        is_done: ``is_done(coef, negative_gradient, n_iter)``, called after each iteration.
        metric: A positive vector like the Hessian's diagonal. Step sizes are inverse to it.
        coef: The initial point.
        negative_gradient: At ``coef``.
        max_iter: The limit on iterations, each of ``STEPS_PER_ITERATION`` steps.
        matmul: The back end's product.
    """
    inverse_metric = 1 / metric

    def take_step(_: jax.Array, carry: tuple[FistaIterate, jax.Array]) -> tuple:
        old, lipschitz = carry
        step_size = inverse_metric * (1 / lipschitz)
        x = prox(old.extrapolated + step_size * old.extrapolated_gradient, step_size)
        gradient, step = get_negative_gradient(x), x - old.extrapolated
        terms = [old.extrapolated_gradient - gradient, metric * step, metric * (x - old.x)]
        curvature, squared_length, alignment = matmul(jnp.stack(terms), step)
        # The curvature along the step needs no further product, and shows if it was too long.
        curvature /= squared_length
        is_too_long = curvature > 1.3 * lipschitz
        new = old.advance(x, gradient, jnp.where(alignment < 0, 0, old.steps_since_restart + 1))
        lipschitz = jnp.where(is_too_long, jnp.minimum(1.3 * curvature, len(x)), 0.95 * lipschitz)
        return select_tree(is_too_long, old, new), lipschitz

    def run_iteration(carry: tuple) -> tuple:
        state, n_iter, _ = carry
        state = lax.fori_loop(0, STEPS_PER_ITERATION, take_step, state)
        return state, n_iter + 1, is_done(state[0].x, state[0].gradient, n_iter + 1)

    start = FistaIterate.start_at(coef, negative_gradient), jnp.full((), 2, coef.dtype)
    (last, _), n_iter, _ = lax.while_loop(
        lambda carry: (carry[1] < max_iter) & ~carry[2],
        run_iteration,
        (start, jnp.int32(0), jnp.bool_(False)),
    )
    return last.x, last.gradient, n_iter
