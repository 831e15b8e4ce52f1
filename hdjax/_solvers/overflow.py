"""Rows of weight zero, whose loss may overflow and then turn a weighted sum into NaN."""

import jax
import jax.numpy as jnp
from jax import lax

from hdjax.losses import Loss


def replace_rows[Tree](mask: jax.Array | None, weight: jax.Array, arrays: Tree) -> Tree:
    """Return ``arrays`` with a copy of the row of largest ``weight`` in the rows of ``mask``."""
    if mask is None:
        return arrays

    def replace_in_array(rows: jax.Array) -> jax.Array:
        substitute = lax.stop_gradient(rows[weight.argmax()])
        return jnp.where(jnp.expand_dims(mask, range(1, rows.ndim)), substitute[None], rows)

    return jax.tree.map(replace_in_array, arrays)


def find_overflowing_rows(loss: Loss, y: jax.Array, eta: jax.Array, weight: jax.Array) -> jax.Array:
    """Return the mask of the rows of weight zero whose gradient overflows when it is squared.

    The other rows of weight zero must stay, since they give the derivative in their weights.
    """
    loss, y, eta = lax.stop_gradient((loss, y, eta))
    gradient = loss.gradient(y, eta, jnp.ones_like(weight)).reshape(len(weight), -1)
    return (weight == 0) & ~jnp.isfinite(gradient**2).all(1)
