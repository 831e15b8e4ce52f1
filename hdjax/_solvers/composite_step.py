"""A step of accelerated proximal gradient for any smooth loss and prox, and the stopping test.

A step costs one gradient and one prox. Momentum extrapolates the gradient along with the point,
which is exact for a quadratic and means that steps evaluate the loss only at outputs of the prox.
Each step also yields a subgradient of the objective at the new point. It gives the stopping test
and, for a convex problem, shows without the loss's value whether the objective has decreased.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hdjax._backends import get_backend
from hdjax._numerics.arithmetic import get_epsilon, reduce_together, safe_divide
from hdjax._numerics.control_flow import select_tree
from hdjax._numerics.fista import FistaIterate
from hdjax._solvers.preconditioner import Preconditioner, Prox

FAST_DECAY, SLOW_DECAY = 0.1, 0.95  # factors on lipschitz after a step that was not too long
_MAX_ROUNDOFF_RATIO = 1e-3  # roundoff over the penalty's gradient, above which it may be hidden


class CompositeProblem(NamedTuple):
    """The value and gradient of the loss, and the prox of the penalty."""

    value: Callable[[jax.Array], jax.Array]
    gradient: Callable[[jax.Array], jax.Array]
    prox: Prox

    def precondition(
        self, preconditioner: Preconditioner, *, differentiable: bool = False
    ) -> "CompositeProblem":
        """Return the same problem in the variables ``x / preconditioner.scale``."""
        scale = preconditioner.scale
        apply_prox = (
            preconditioner.apply_differentiable_prox
            if differentiable
            else preconditioner.apply_prox
        )
        return CompositeProblem(
            value=lambda x: self.value(scale * x),
            gradient=lambda x: scale * self.gradient(scale * x),
            prox=partial(apply_prox, self.prox),
        )


class FistaState(NamedTuple):
    """``iterate.x`` is ``prox(prox_input, prox_step)``; a non-convex prox jumps at longer steps."""

    iterate: FistaIterate  # with the loss's gradient, not its negative
    prox_input: jax.Array
    prox_step: jax.Array
    subgradient_norm: jax.Array  # infinite until a step is accepted
    lipschitz: jax.Array  # the inverse of the next step size
    decay: jax.Array  # FAST_DECAY until the step size first approaches its limit

    @staticmethod
    def start_at(x: jax.Array, gradient: jax.Array, lipschitz: jax.Array) -> "FistaState":
        """Return the state before the first step."""
        # Under shard_map, the counter must vary over the same mesh axes as the other scalars.
        zero = jnp.zeros_like(lipschitz)
        return FistaState(
            iterate=FistaIterate.start_at(x, gradient)._replace(steps_since_restart=zero),
            prox_input=x,
            prox_step=1 / lipschitz,
            subgradient_norm=jnp.full_like(lipschitz, jnp.inf),
            lipschitz=lipschitz,
            decay=jnp.full_like(lipschitz, FAST_DECAY),
        )

    def get_subgradient(self) -> jax.Array:
        """Return a subgradient of the objective at ``iterate.x``."""
        return self.iterate.gradient + (self.prox_input - self.iterate.x) / self.prox_step

    def bound_subgradient(self) -> jax.Array:
        """Return the moduli of ``get_subgradient`` plus their roundoff errors."""
        roundoff_bound = get_epsilon(self.prox_step) * jnp.abs(self.prox_input) / self.prox_step
        return jnp.abs(self.get_subgradient()) + roundoff_bound


class Status(NamedTuple):
    residual: jax.Array
    converged: jax.Array
    is_finished: jax.Array  # converged, or stopped by roundoff error above tol
    is_below_roundoff: jax.Array  # whether roundoff error may hide the penalty


def take_step(problem: CompositeProblem, state: FistaState) -> FistaState:
    """Return the state after one proximal gradient step."""
    step = 1 / state.lipschitz
    prox_input = state.iterate.extrapolated - step * state.iterate.extrapolated_gradient
    x = problem.prox(prox_input, step)
    gradient = problem.gradient(x)
    return get_backend().compile_as_single_call(
        lambda: accept_or_restart(state, prox_input, x, gradient)[0]
    )


def accept_or_restart(
    state: FistaState, prox_input: jax.Array, x: jax.Array, gradient: jax.Array
) -> tuple[FistaState, jax.Array]:
    """Advance to ``x`` if the objective has decreased, else reset the momentum. Adapt the step.

    Return the new state, and whether it is at ``x``.
    """
    old, lipschitz = state.iterate, state.lipschitz
    subgradient, step = gradient + lipschitz * (prox_input - x), x - old.extrapolated
    squared_subgradient, increase_bound, curvature, squared_step, squared_x = reduce_together(
        [
            subgradient**2,
            subgradient * (x - old.x),
            step * (gradient - old.extrapolated_gradient),
            step**2,
            x**2,
        ]
    )
    curvature = safe_divide(curvature, squared_step)
    has_failed = ~(jnp.isfinite(squared_subgradient) & jnp.isfinite(curvature))
    # The curvature along a step at roundoff level is meaningless.
    is_measurable = squared_step > (2 * get_epsilon(x)) ** 2 * squared_x
    is_too_long = has_failed | ((curvature > lipschitz) & is_measurable)
    # The start may be outside the penalty's domain, so the first step need not be a descent step.
    is_first = state.subgradient_norm == jnp.inf
    is_accepted = jnp.where(is_first, ~is_too_long, ~has_failed & (increase_bound <= 0))

    increased = jnp.where(has_failed, 10 * lipschitz, jnp.minimum(1.3 * curvature, 10 * lipschitz))
    decay = jnp.where(has_failed | (curvature > lipschitz / 10), SLOW_DECAY, state.decay)
    advanced = state._replace(
        iterate=old.advance(x, gradient, old.steps_since_restart + 1),
        prox_input=prox_input,
        prox_step=1 / lipschitz,
        subgradient_norm=jnp.sqrt(squared_subgradient),
    )
    restarted = state._replace(iterate=FistaIterate.start_at(old.x, old.gradient))
    new = select_tree(is_accepted, advanced, restarted)._replace(
        lipschitz=jnp.where(is_too_long, increased, decay * lipschitz), decay=decay
    )
    return new, is_accepted


def check_convergence(
    old: FistaState, new: FistaState, null_gradient: jax.Array, tol: jax.Array
) -> Status:
    """Return the status after an iteration from ``old`` to ``new``, all in the same variables."""
    subgradient_norm, eps = new.subgradient_norm, get_epsilon(tol)
    null_norm, gradient_norm, distance = compute_norms(
        null_gradient, new.iterate.gradient, new.iterate.x - old.iterate.x
    )
    residual = jnp.where(subgradient_norm == 0, 0, subgradient_norm / (null_norm + gradient_norm))
    is_relatively_small = subgradient_norm <= math.sqrt(eps) * gradient_norm
    # One large parameter can dominate null_norm, so go on below eps while the others improve.
    is_improving = (subgradient_norm < old.subgradient_norm / 2) & (residual > eps**2)
    is_at_floor = (residual <= eps) & (is_relatively_small | ~is_improving)
    # A small residual may hide a slow drift along a flat direction. The steps of a drift add up to
    # a large distance, and those of roundoff error do not.
    has_stopped = (distance <= 2 * subgradient_norm / new.lipschitz) | is_at_floor
    is_exact = has_stopped & ((residual <= eps**0.75) | is_relatively_small)
    converged = jnp.where(tol > 0, residual <= tol, is_exact)
    is_below_roundoff = subgradient_norm + eps * null_norm >= _MAX_ROUNDOFF_RATIO * gradient_norm
    return Status(residual, converged, converged | is_exact, is_below_roundoff)


def compute_norms(*vectors: jax.Array) -> list[jax.Array]:
    """Return the Euclidean norms of vectors of one length, from one reduction."""
    return [jnp.sqrt(square) for square in reduce_together([vector**2 for vector in vectors])]
