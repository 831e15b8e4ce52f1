"""Conversion and validation of the simulators' traced scalars."""

from typing import Any

import jax
import jax.numpy as jnp

from hdjax._core.inputs import Data, as_scalar, get_float_dtype


def as_float_scalar(name: str, value: Data, dtype: Any = None) -> Any:
    """Convert ``value`` to a scalar of ``dtype``, by default JAX's default float dtype."""
    return as_scalar(name, value, get_float_dtype() if dtype is None else dtype)


def is_integer_in_range(value: jax.Array, low: int, high: int) -> jax.Array:
    """Return whether the float ``value`` is an integer in ``[low, high]``."""
    return (value == jnp.round(value)) & (value >= low) & (value <= high)
