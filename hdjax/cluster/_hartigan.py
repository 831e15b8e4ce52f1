"""Hartigan's method: move single points to other clusters while that lowers the inertia.

Unlike Lloyd's step, a move accounts for the shift of both means. A point contributes to its own
cluster's mean, which in high dimension is enough to keep it in the wrong cluster.
"""

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend
from hdjax._core.samples import compute_squared_norms
from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._numerics.control_flow import apply_if_batched
from hdjax._numerics.indexing import get_at, set_at
from hdjax.cluster._distances import compute_center_distances
from hdjax.cluster._lloyd import KMeansState
from hdjax.cluster._points import Means, Points, compute_means


def run_hartigan(points: Points, state: KMeansState, max_iter: jax.Array) -> KMeansState:
    """Sweep over the points until no move lowers the inertia.

    One matrix product finds the candidate points. Each is then tested against the current means.
    """
    X, weight = points.X, points.weight
    mean_roundoff = 4 * get_epsilon(X) * jnp.sqrt(points.squared_norms)  # of a mean near each point

    def try_move(i: jax.Array, source: jax.Array, means: Means) -> tuple[Means, jax.Array]:
        (centers, sizes), point_weight = means, get_at(weight, i)
        offsets = get_at(X, i) - centers
        distances = compute_squared_norms(offsets)
        gains = _compute_gains(distances, point_weight, source, sizes)
        roundoff = get_at(mean_roundoff, i)
        min_gain = point_weight * roundoff * (roundoff + jnp.sqrt(get_at(distances, source)))
        target = lax.argmax(gains, 0, jnp.int32)
        target = jnp.where(get_at(gains, target) > min_gain, target, source)
        clusters = jnp.arange(len(gains))
        size_change = point_weight * (1 * (clusters == target) - (clusters == source))
        centers += safe_divide(size_change, sizes + size_change)[:, None] * offsets
        return (centers, sizes + size_change), target

    def run_sweep(state: KMeansState) -> KMeansState:
        # try_move updates the means up to roundoff, so a large problem recomputes them less often.
        centers, sizes = apply_if_batched(
            (state.n_iter % 4 == 1) | (not points.use_incremental_updates),
            lambda means: compute_means(points, state.labels, means[0]),
            (state.centers, state.sizes),
        )
        gains = jax.vmap(_compute_gains, (1, 0, 0, None), 1)(
            compute_center_distances(points, centers), weight, state.labels, sizes
        )
        candidates, count = get_backend().find_nonzero(gains.max(0) > 0, len(X))

        def move_candidate(j: jax.Array, carry: tuple[Means, jax.Array]) -> tuple[Means, jax.Array]:
            i = get_at(candidates, j)
            means, target = try_move(i, get_at(state.labels, i), carry[0])
            return means, set_at(carry[1], i, target)

        initial = (centers, sizes), state.labels
        (centers, sizes), labels = lax.fori_loop(0, count, move_candidate, initial)
        moved_count = (labels != state.labels).sum(dtype=jnp.int32)
        return KMeansState(labels, centers, sizes, moved_count, state.n_iter + 1)

    return lax.while_loop(
        lambda state: (state.moved_count > 0) & (state.n_iter < max_iter),
        run_sweep,
        state._replace(moved_count=jnp.int32(1)),
    )


def _compute_gains(
    squared_distances: jax.Array, weight: jax.Array, source: jax.Array, sizes: jax.Array
) -> jax.Array:
    """Return the decrease in inertia, minus roundoff, from moving one point to each cluster."""
    eps, is_source = get_epsilon(squared_distances), jnp.arange(len(sizes)) == source
    size = get_at(sizes, source)
    is_singleton = size - weight <= 16 * eps * size
    removal_gain = jnp.where(
        is_singleton, 0, safe_divide(size, size - weight) * get_at(squared_distances, source)
    )
    insertion_cost = safe_divide(sizes, sizes + weight) * squared_distances
    return jnp.where(is_source, 0, weight * ((1 - 16 * eps) * removal_gain - insertion_cost))
