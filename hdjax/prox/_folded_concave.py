"""The prox of a penalty whose slope falls linearly from ``lam`` to zero: MCP and SCAD."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hdjax._numerics.arithmetic import safe_divide


def shrink_folded_concave(
    x: jax.Array, step: ArrayLike, lam: ArrayLike, gamma: ArrayLike, knot: int
) -> jax.Array:
    """Return the prox for a slope that falls from ``knot * lam`` on, to 0 at ``gamma * lam``.

    ``knot`` is 0 for MCP and 1 for SCAD.
    """
    magnitude, start, stop = jnp.abs(x), knot * lam, gamma * lam
    soft = jnp.where(magnitude < step * lam, 0, magnitude - step * lam)
    concavity = safe_divide(step, gamma - knot)
    is_convex = concavity < 1
    middle = start + (soft - start) / jnp.where(is_convex, 1 - concavity, 1)
    convex = jnp.where(magnitude >= stop, magnitude, jnp.where(soft > start, middle, soft))
    # With a longer step, the minimum is in the first piece or the last.
    low, high = jnp.where(soft > start, start, soft), jnp.maximum(magnitude, stop)
    low_value = (low - magnitude) ** 2 / 2 + step * lam * low
    high_value = (high - magnitude) ** 2 / 2 + step * lam * (start + stop) / 2
    shrunk = jnp.where(is_convex, convex, jnp.where(high_value < low_value, high, low))
    return jnp.where((x < 0) & (shrunk > 0), -shrunk, shrunk)
