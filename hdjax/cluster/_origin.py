"""A shift of the origin, which avoids cancellation for data far from zero."""

from functools import reduce

import jax
import jax.numpy as jnp

from hdjax._core.samples import get_median_of_three, sample_three_rows
from hdjax._numerics.arithmetic import reduce_together
from hdjax._numerics.control_flow import apply_if_batched


def shift_origin(X: jax.Array, weight: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Return ``X - origin`` and ``origin``, which is zero unless the data are far from zero.

    ``origin`` is a median of three rows, so no single outlier or row of weight zero determines it.
    """
    a, b, c = sample_three_rows(X, weight)
    median = get_median_of_three(a, b, c)
    squared_norm, *distances = reduce_together(
        [median**2, (a - b) ** 2, (b - c) ** 2, (c - a) ** 2]
    )

    def subtract_median(unshifted: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Skip a column if the subtraction would lose the precision of an entry near zero.
        is_small = 16 * jnp.abs(unshifted[0]) < jnp.abs(median)
        if weight is not None:
            is_small &= (weight > 0)[:, None]
        origin = jnp.where(is_small.any(0), 0, median)
        return unshifted[0] - origin, origin

    # The loop also keeps XLA:CPU from fusing a batch's slice with arithmetic, which is 10x slower.
    is_far = squared_norm > 16 * reduce(jnp.minimum, distances)
    return apply_if_batched(is_far, subtract_median, (X, jnp.zeros_like(median)))
