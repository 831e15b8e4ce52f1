"""The duality gap, per variable, of ``W`` in the box and ``K`` that is zero off its active bounds.

It is the mean of ``m - 1 - log(m)`` over the eigenvalues ``m`` of ``K @ W``. Near a solution the
residual ``K @ W - I`` bounds that with no determinant, and so with no cancellation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import matmul
from hdjax._core.matrices import build_off_diagonal_mask, compute_log_determinant, compute_trace
from hdjax._numerics.arithmetic import get_epsilon, reduce_together
from hdjax._numerics.control_flow import apply_if
from hdjax.graphs._glasso.box import Iterate

_MAX_JACOBI_STEPS = 6
_MAX_SHRINK_STEPS = 30

type _Carry = tuple[jax.Array, jax.Array, jax.Array]


class StoppingCriteria(NamedTuple):
    target_gap: jax.Array  # solvers continue to this gap while they make progress
    acceptable_gap: jax.Array  # the largest gap that counts as converged
    max_iter: jax.Array


def build_stopping_criteria(tol: jax.Array, max_iter: jax.Array) -> StoppingCriteria:
    """``tol=0`` requests the accuracy of the dtype. Errors in ``K`` scale as ``sqrt(gap)``."""
    eps = get_epsilon(tol)
    return StoppingCriteria(
        jnp.where(tol > 0, tol, eps**1.5), jnp.where(tol > 0, tol, 100 * eps), max_iter
    )


def compute_squared_residual(K: jax.Array, W: jax.Array) -> jax.Array:
    """Return ``trace((K @ W - I)^2)`` plus a bound on its roundoff, since its terms cancel."""
    residual = matmul(K, W) - jnp.eye(len(W), dtype=W.dtype)
    trace, squared_norm = reduce_together([(residual * residual.T).ravel(), (residual**2).ravel()])
    return jnp.abs(trace) + get_epsilon(K) * jnp.abs(compute_trace(K)) * jnp.sqrt(squared_norm)


def compute_gap_bound(squared_residual: jax.Array, p: int) -> jax.Array:
    """Return a bound on the gap, valid if ``K`` or ``W`` is definite. If it is finite, both are."""
    return jnp.where(
        squared_residual < 0.25,
        squared_residual / (2 * p * (1 - jnp.sqrt(squared_residual))),
        jnp.inf,
    )


def compute_scaling_roundoff(K: jax.Array) -> jax.Array:
    """Return a bound on what scaling and unscaling the variables can add to the gap."""
    return (4 * get_epsilon(K) * compute_trace(K)) ** 2 / (2 * len(K))


def is_positive_definite(K: jax.Array) -> jax.Array:
    """Test scaled diagonal dominance, which holds for most sparse graphs, and else factor ``K``."""
    diagonal, magnitude = jnp.diagonal(K), jnp.abs(K)

    def update_weight(carry: _Carry) -> _Carry:
        weight, _, step_count = carry
        off_diagonal_sum = matmul(magnitude, weight) / diagonal - weight
        is_dominant = ((diagonal > 0) & (off_diagonal_sum < 0.999 * weight)).all()
        return off_diagonal_sum + 0.1 * weight, is_dominant, step_count + 1

    _, is_dominant, _ = lax.while_loop(
        lambda carry: ~carry[1] & (carry[2] < _MAX_JACOBI_STEPS),
        update_weight,
        (lax.rsqrt(diagonal), jnp.bool_(False), jnp.int32(0)),
    )
    return apply_if(~is_dominant, lambda _: jnp.isfinite(compute_log_determinant(K)), is_dominant)


def restore_definiteness(iterate: Iterate) -> Iterate:
    """If the gap is infinite, shrink ``K`` to its diagonal until definite, and compute the gap."""
    p = len(iterate.W)

    def shrink_off_diagonal(carry: _Carry) -> _Carry:
        K, _, step_count = carry
        factor = jnp.where(step_count == 0, 1, jnp.where(step_count < _MAX_SHRINK_STEPS, 0.8, 0))
        factor = factor.astype(K.dtype)
        K = jnp.where(build_off_diagonal_mask(p), factor * K, K)
        logdet_K, logdet_W = jax.vmap(compute_log_determinant)(jnp.stack([K, iterate.W]))
        gap = jnp.where(
            jnp.isnan(logdet_W), jnp.inf, ((K * iterate.W).sum() - logdet_K - logdet_W) / p - 1
        )
        return K, jnp.where(jnp.isnan(logdet_K), jnp.nan, gap), step_count + 1

    K, gap, _ = lax.while_loop(
        lambda carry: jnp.isnan(carry[1]) & (carry[2] <= _MAX_SHRINK_STEPS),
        shrink_off_diagonal,
        (iterate.K, jnp.where(iterate.gap < jnp.inf, iterate.gap, jnp.nan), jnp.int32(0)),
    )
    return iterate._replace(K=K, gap=gap)
