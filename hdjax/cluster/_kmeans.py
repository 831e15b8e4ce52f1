"""k-means with random initialisations."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, per_problem
from hdjax._core.failure import Checks, build_checks, check_result
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import Data, as_iteration_limit, as_key, as_static_int
from hdjax._core.samples import require_finite_squares
from hdjax.cluster._distances import assign_labels
from hdjax.cluster._hartigan import run_hartigan
from hdjax.cluster._lloyd import (
    MAX_ITER,
    KMeansState,
    as_weighted,
    build_result,
    check_cluster_count,
    require_valid_weights,
    run_lloyd,
)
from hdjax.cluster._points import Points, as_points, compute_inertia, compute_means
from hdjax.cluster._result import KMeansResult, finalize_result
from hdjax.cluster._seeding import draw_uniforms, select_seeds

N_INIT = 10
_LLOYD_MOVE_TOLERANCE = 256  # Hartigan's method starts once an iteration moves no more points


@track_columns
def kmeans(
    key: jax.Array,
    X: Data,
    k: int,
    *,
    n_init: int = N_INIT,
    sample_weight: Data = None,
    max_iter: Data = MAX_ITER,
) -> KMeansResult:
    """Search for the partition that minimises ``sum_i w_i |X[i] - centers[labels[i]]|^2``.

    Each run is seeded by greedy k-means++, then moves single points until no move lowers this
    inertia (Hartigan's method); except on a CPU, Lloyd's iterations come first. The best run is
    returned, with clusters numbered in the order of their first points. Derivatives are those of
    ``lloyd``, and omit the same discontinuities.

    Args:
        key: A random key.
        X: Points, shape ``(n, p)``.
        k: The number of clusters. Static.
        n_init: The number of runs. Static.
        sample_weight: Non-negative, shape ``(n,)``.
        max_iter: The maximum number of passes over ``X`` in each run.

    Example:
        >>> fit = hdjax.kmeans(jax.random.key(0), [[0.0], [1.0], [10.0], [12.0]], 2)
        >>> fit.labels.tolist(), fit.predict([[7.0]]).tolist()
        ([0, 0, 1, 1], [1])
    """
    X, weight = as_weighted(X, sample_weight)
    k, n_init = as_static_int("k", k), as_static_int("n_init", n_init)
    check_cluster_count(k, X)
    return check_result(
        *_fit_kmeans(as_key(key), X, weight, k, n_init, as_iteration_limit("max_iter", max_iter))
    )


def cluster_features(X: jax.Array, features: jax.Array, uniforms: jax.Array) -> KMeansResult:
    """Run k-means on ``features``, with centres and inertia from ``X``. Call in ``per_problem``."""
    best = _find_best_partition(as_points(features), uniforms, jnp.int32(MAX_ITER))
    points, k = as_points(X), len(uniforms[0])
    centers, sizes = compute_means(points, best.labels, jnp.zeros((k, X.shape[1]), X.dtype))
    return build_result(points, best._replace(centers=centers, sizes=sizes))


def _find_best_partition(points: Points, uniforms: jax.Array, max_iter: jax.Array) -> KMeansState:
    """Return the run of least inertia. Its labels are renumbered, but not its centres or sizes."""
    points = points._replace(columns=points.X.T)
    run_all = jax.vmap(per_problem(_run_from_seeds), (None, 0, None))
    states, inertias = run_all(points, uniforms, max_iter)
    best = jax.tree.map(lambda stacked: stacked[inertias.argmin()], states)
    # Tied runs differ only in their numbering, so number the clusters by their first points.
    n, k = len(best.labels), len(best.sizes)
    first_indices = (n + jnp.arange(k)).at[best.labels].min(jnp.arange(n))
    ranks = (first_indices < first_indices[:, None]).sum(1, dtype=jnp.int32)
    return best._replace(labels=ranks[best.labels])


def _run_from_seeds(
    points: Points, uniforms: jax.Array, max_iter: jax.Array
) -> tuple[KMeansState, jax.Array]:
    centers, labels = select_seeds(points, uniforms)
    # Hartigan's moves are sequential, so parallel hardware first reduces their number.
    if get_backend().algorithms.kmeans_start == "lloyd":
        state = run_lloyd(points, centers, max_iter, _LLOYD_MOVE_TOLERANCE)
    else:
        sizes = jnp.zeros_like(centers[:, 0])
        state = KMeansState(labels, centers, sizes, jnp.int32(1), jnp.int32(1))
    state = run_hartigan(points, state, max_iter)
    return state, compute_inertia(points, state.labels, state.centers)


@partial(jax.jit, static_argnums=(3, 4))
def _fit_kmeans(
    key: jax.Array, X: jax.Array, weight: jax.Array | None, k: int, n_init: int, max_iter: jax.Array
) -> tuple[KMeansResult, Checks]:
    fit, checks = per_problem(_solve_kmeans, _prepare_points)(
        (X, weight), draw_uniforms(key, n_init, k), max_iter
    )
    return finalize_result(fit, X, weight, checks.ok), checks


def _prepare_points(data: tuple[jax.Array, jax.Array | None], _: int) -> tuple[Points, Points]:
    """Return the points, and points with the same distances in at most ``2 n`` coordinates."""
    points = as_points(*data)
    n, p = points.X.shape
    if p <= 2 * n:
        return points, points
    reduced = jnp.linalg.qr(points.X.T, mode="r").T
    return points, points._replace(X=reduced, origin=jnp.zeros_like(reduced[0]))


def _solve_kmeans(
    prepared: tuple[Points, Points], uniforms: jax.Array, max_iter: jax.Array
) -> tuple[KMeansResult, Checks]:
    points, reduced_points = prepared
    checks = build_checks(
        require_valid_weights(points.weight) | require_finite_squares(points.squared_norms.sum())
    )
    max_iter = jnp.where(checks.ok, max_iter, 0)
    best = _find_best_partition(reduced_points, uniforms, max_iter)

    # Verify the partition in the original coordinates, where duplicate rows get equal labels.
    def run_lloyd_iteration(carry: tuple[KMeansState, jax.Array]) -> tuple[KMeansState, jax.Array]:
        state, labels = carry
        centers, sizes = compute_means(points, labels, state.centers)
        next_labels = assign_labels(points, centers)
        moved_count = (next_labels != labels).sum(dtype=jnp.int32)
        return KMeansState(labels, centers, sizes, moved_count, state.n_iter + 1), next_labels

    default_centers = jnp.broadcast_to(points.X[0], (len(best.sizes), points.X.shape[1]))
    initial = best._replace(centers=default_centers, n_iter=jnp.int32(0)), best.labels
    state, _ = lax.while_loop(
        lambda carry: carry[0].should_continue(max_iter), run_lloyd_iteration, initial
    )
    state = state._replace(
        moved_count=best.moved_count + state.moved_count, n_iter=best.n_iter + state.n_iter
    )
    return build_result(points, state), checks
