"""Greedy k-means++."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import matmul, per_problem
from hdjax._numerics.arithmetic import get_epsilon
from hdjax._numerics.indexing import get_at
from hdjax.cluster._distances import MAX_RELATIVE_ERROR, compute_center_distances
from hdjax.cluster._points import Points, as_points

type _Assignment = tuple[jax.Array, jax.Array]  # each point's least squared distance, and its label


def get_candidate_count(k: int) -> int:
    return 2 + int(math.log(k))


def draw_uniforms(key: jax.Array, n_init: int, k: int) -> jax.Array:
    """Return the uniform variates for ``n_init`` seedings. They are equal for both dtypes."""
    return jax.random.uniform(key, (n_init, k, get_candidate_count(k)), jnp.float32)


@jax.jit
def seed_centers(X: jax.Array, weight: jax.Array, uniforms: jax.Array) -> jax.Array:
    """Return the centres of ``select_seeds`` for ``uniforms``, as rows of ``X``."""

    def select_centers(points: Points, uniforms: jax.Array) -> jax.Array:
        return select_seeds(points, uniforms)[0] + points.origin

    return per_problem(select_centers, lambda data, _: as_points(*data))((X, weight), uniforms)


def select_seeds(points: Points, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return one centre for each row of ``uniforms``, which are in [0, 1), and the points' labels.

    Candidates are drawn in proportion to their weighted squared distance from the previous centres,
    and the one that lowers the inertia most is kept.
    """
    X, weight = points.X, points.weight
    roundoff = get_epsilon(X) * (weight * points.squared_norms).sum()

    def add_center(assignment: _Assignment, inputs: Any) -> tuple[_Assignment, jax.Array]:
        (distances, labels), (center_index, uniforms) = assignment, inputs
        mass = weight * distances
        has_center = jnp.isfinite(distances[0])
        # Before the first centre, and once every point is a centre, sample by weight alone.
        cumulative = jnp.cumsum(jnp.where(has_center & (mass > 0).any(), mass, weight))
        total = cumulative[-1]
        candidates = X[(cumulative < (1 - uniforms[:, None]) * total).sum(1)]
        use_differences = has_center & (MAX_RELATIVE_ERROR * total < roundoff)
        trials = jnp.minimum(
            distances, compute_center_distances(points, candidates, use_differences)
        )
        best = jnp.where(has_center, matmul(trials, weight).argmin(), 0)
        new_distances = get_at(trials, best)
        new_labels = jnp.where(new_distances < distances, center_index, labels)
        return (new_distances, new_labels), get_at(candidates, best)

    unassigned = jnp.full_like(weight, jnp.inf), jnp.zeros(len(X), jnp.int32)
    inputs = jnp.arange(len(uniforms), dtype=jnp.int32), uniforms.astype(X.dtype)
    (_, labels), centers = lax.scan(add_center, unassigned, inputs)
    return centers, labels
