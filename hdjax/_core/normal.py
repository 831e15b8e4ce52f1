"""The standard normal distribution."""

import jax
from jax.scipy.special import erfc


def compute_upper_tail(z: jax.Array) -> jax.Array:
    """Return ``ndtr(-z)``, without the ``erf`` that ``ndtr`` also evaluates."""
    return erfc(z * 0.5**0.5) / 2
