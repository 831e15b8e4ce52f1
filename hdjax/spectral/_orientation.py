"""The sign convention for eigenvectors."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from hdjax._numerics.arithmetic import get_epsilon


def normalize_signs(vectors: jax.Array, tol: ArrayLike = 0) -> jax.Array:
    """Return each row with the sign that makes the first of its largest entries positive.

    Moduli tie if they agree to within the error of an eigenvector whose relative residual is
    ``tol``, or at roundoff level. That error is the residual over the spectral gap.
    """
    moduli = jnp.abs(vectors)
    tie_width = jnp.minimum(4 * jnp.sqrt(jnp.maximum(tol, get_epsilon(vectors))), 0.5)
    return orient_by_first(vectors, moduli >= (1 - tie_width) * moduli.max(-1, keepdims=True))


def orient_by_first(vectors: jax.Array, mask: jax.Array) -> jax.Array:
    """Return each row with the sign that makes its first entry in ``mask`` positive."""
    first = jnp.take_along_axis(vectors, mask.argmax(-1, keepdims=True), -1)
    return jnp.where(first < 0, -vectors, vectors)
