"""The stopping test: each column's KKT residual, and the duality gap.

The gap alone is too weak, because it accepts wrong fits when columns are nearly dependent.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hdjax._numerics.arithmetic import get_epsilon, get_max_ratio, reduce_together
from hdjax.penalties.internal import BlockNorm


class Point(NamedTuple):
    """Coefficients, with the loss and its gradient at the optimal intercept."""

    coef: jax.Array  # (p,)
    negative_gradient: jax.Array  # (p,)
    loss: jax.Array  # ()
    centered_intercept: jax.Array  # () the intercept for centred columns
    linear_predictor: jax.Array | None = None  # (n,) without it; kept if the Hessian depends on it


class Certificate(NamedTuple):
    kkt_tolerance: jax.Array  # (p,) the KKT residual that each column may have
    max_kkt_ratio: jax.Array  # () the largest residual over its tolerance
    gap: jax.Array  # () bounds the objective's distance from its minimum, over the null loss
    converged: jax.Array  # ()


class Solution(NamedTuple):
    point: Point
    gap: jax.Array
    n_iter: jax.Array
    converged: jax.Array


def build_certificate(
    penalty: BlockNorm, point: Point, roundoff_bound: jax.Array, gap: jax.Array, tol: jax.Array
) -> Certificate:
    """Test ``point`` at the relative tolerance ``tol``, or at ``roundoff_bound`` if that is 0."""
    negative_gradient = penalty.add_ridge_gradient(point.coef, point.negative_gradient)
    kkt_tolerance = tol * penalty.threshold + roundoff_bound
    distance = penalty.subdifferential_distance(point.coef, negative_gradient)
    max_kkt_ratio = get_max_ratio(distance, kkt_tolerance)
    is_gap_small = gap <= jnp.where(tol > 0, tol, 3 * math.sqrt(get_epsilon(gap)))
    return Certificate(kkt_tolerance, max_kkt_ratio, gap, (max_kkt_ratio <= 1) & is_gap_small)


def exclude_interpolants(
    roundoff_bound: jax.Array, threshold: jax.Array, is_penalized: jax.Array, n: int
) -> jax.Array:
    """Tighten a bound that hides the penalty of over ``n`` columns, or any interpolant passes."""
    is_below_roundoff = is_penalized & (100 * roundoff_bound > threshold)
    is_ambiguous = is_below_roundoff & (reduce_together([is_below_roundoff])[0] > n)
    return jnp.where(is_ambiguous, threshold / 100, roundoff_bound)


def compute_objective(penalty: BlockNorm, point: Point) -> jax.Array:
    """Return the loss plus the penalty."""
    return point.loss + penalty.value(point.coef)
