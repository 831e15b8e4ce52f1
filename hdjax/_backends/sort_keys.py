"""The keys and the result of a sort, on any back end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Sorted(NamedTuple):
    keys: jax.Array
    order: jax.Array  # uint32: the input index of each key


def to_ordered_bits(values: jax.Array) -> jax.Array:
    """Return integers with the order of floats in ``[0, 2)``. Adjacent floats differ by 1.

    Larger values and NaN are clamped to the last float below 2.
    """
    integer_dtype = jnp.int32 if values.dtype == jnp.float32 else jnp.int64
    max_bits = (1 << (jnp.finfo(values.dtype).bits - 2)) - 1
    return jnp.minimum(lax.bitcast_convert_type(values, integer_dtype), max_bits)
