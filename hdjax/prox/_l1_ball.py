"""The projection onto an l1 ball, without argument checks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import per_problem


def project_onto_l1_ball(x: jax.Array, radius: jax.Array) -> jax.Array:
    """Return the nearest point whose absolute values sum to ``radius`` or less."""
    is_outside = jnp.abs(x).sum() > radius
    radius = jnp.where(is_outside, radius, 0)
    # Offsets from the largest entry preserve a radius below the entries' roundoff error.
    offset = jnp.abs(x) - lax.stop_gradient(jnp.abs(x).max())
    support = per_problem(_find_support)(offset, radius)
    shrunk = jnp.where(
        support, jnp.sign(x) * (offset - _compute_cutoff(offset, support, radius)), 0
    )
    return jnp.where(is_outside, shrunk, x)


def _compute_cutoff(offset: jax.Array, support: jax.Array, radius: jax.Array) -> jax.Array:
    return (jnp.where(support, offset, 0).sum() - radius) / support.sum(dtype=offset.dtype)


class _SupportSearch(NamedTuple):
    support: jax.Array
    changed: jax.Array


def _find_support(offset: jax.Array, radius: jax.Array) -> jax.Array:
    """Run Michelot's algorithm, which needs no sort. Each step but the last drops an entry."""

    def drop_entries(search: _SupportSearch) -> _SupportSearch:
        support = search.support & (offset >= _compute_cutoff(offset, search.support, radius))
        return _SupportSearch(support, (support != search.support).any())

    start = _SupportSearch(offset >= -radius, jnp.bool_(True))
    return lax.while_loop(lambda search: search.changed, drop_entries, start).support
