"""The derivative of the graphical lasso, from its optimality condition on the support."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hdjax._backends import per_problem
from hdjax._core.implicit import attach_implicit_derivative
from hdjax._core.matrices import attach_inverse_derivative, build_off_diagonal_mask
from hdjax.graphs._glasso.duality_gap import StoppingCriteria
from hdjax.graphs._glasso.tangent import solve_tangent_system


class ImplicitParams(NamedTuple):
    """The inputs of the optimality condition, other than the precision."""

    S: jax.Array
    lam: jax.Array
    covariance: jax.Array  # from the solver, which avoids inverting the precision
    criteria: StoppingCriteria


def attach_solution_derivative(
    K: jax.Array, params: ImplicitParams, ok: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the precision and covariance of a solution, differentiable in ``S`` and ``lam``."""
    K = attach_implicit_derivative(_compute_kkt_residual, _solve_linearized, K, params, ok=ok)
    return K, attach_inverse_derivative(K, params.covariance)


def _find_support(K: jax.Array, lam: jax.Array) -> jax.Array:
    return (K != 0) | ((lam + lam.T) == 0)


def _compute_kkt_residual(K: jax.Array, params: ImplicitParams) -> jax.Array:
    """Return the objective's gradient on the support. The linear solver symmetrises it."""
    support = _find_support(K, params.lam)
    penalty_gradient = params.lam * jnp.where(build_off_diagonal_mask(len(K)), jnp.sign(K), 0)
    W = attach_inverse_derivative(jnp.where(support, K, 0), params.covariance)
    return jnp.where(support, params.S + penalty_gradient - W, K)


def _solve_linearized(rhs: jax.Array, K: jax.Array, params: ImplicitParams) -> jax.Array:
    return per_problem(_solve_on_support)(params.covariance, K, params.lam, rhs, params.criteria)


def _solve_on_support(
    W: jax.Array, K: jax.Array, lam: jax.Array, rhs: jax.Array, criteria: StoppingCriteria
) -> jax.Array:
    return solve_tangent_system(W, K, _find_support(K, lam), rhs, criteria)
