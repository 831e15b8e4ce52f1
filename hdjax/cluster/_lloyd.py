"""Lloyd's algorithm."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, per_problem
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    require_finite,
    require_non_negative,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import (
    Data,
    as_float,
    as_iteration_limit,
    as_optional,
    check_aligned,
    check_columns,
)
from hdjax._core.samples import compute_squared_norms, require_finite_squares
from hdjax._numerics.arithmetic import safe_divide
from hdjax._numerics.control_flow import apply_if_batched
from hdjax._numerics.indexing import get_at
from hdjax.cluster._distances import assign_labels, reassign_labels
from hdjax.cluster._points import Means, Points, as_points, compute_inertia, compute_means
from hdjax.cluster._result import KMeansResult, finalize_result

MAX_ITER = 10_000
_RECOMPUTE_INTERVAL = 8  # in iterations; limits the roundoff of incrementally updated means


class KMeansState(NamedTuple):
    labels: jax.Array
    centers: jax.Array  # the cluster means, relative to Points.origin
    sizes: jax.Array  # the total weight of each cluster
    moved_count: jax.Array  # of labels changed by the last pass
    n_iter: jax.Array
    margins: jax.Array | None = None  # (n,) how far the centres may move before a label can change

    def should_continue(self, max_iter: jax.Array, move_tolerance: int = 0) -> jax.Array:
        return (self.n_iter == 0) | ((self.moved_count > move_tolerance) & (self.n_iter < max_iter))


@track_columns
def lloyd(
    X: Data, centers: Data, *, sample_weight: Data = None, max_iter: Data = MAX_ITER
) -> KMeansResult:
    """Assign each point to its nearest centre and recompute the means, until no label changes.

    The inertia ``sum_i w_i |X[i] - centers[labels[i]]|^2`` decreases to a local minimum. An empty
    cluster is reinitialised at a distant point. Centres and inertia are differentiable in ``X`` and
    the weights with the partition held fixed, so the gradient of a simulated risk omits the
    discontinuities between partitions.

    Args:
        X: Points, shape ``(n, p)``.
        centers: The initial centres, shape ``(k, p)``.
        sample_weight: Non-negative, shape ``(n,)``. An integer weight counts as that many copies.
        max_iter: The maximum number of iterations. At least one is run.

    Example:
        >>> fit = hdjax.lloyd([[0.0], [1.0], [10.0], [12.0]], [[0.0], [1.0]])
        >>> fit.labels.tolist(), fit.centers.tolist(), float(fit.inertia)
        ([0, 0, 1, 1], [[0.5], [11.0]], 2.5)
    """
    check_columns(X=X, centers=centers)
    X, weight = as_weighted(X, sample_weight)
    centers = as_float("centers", centers, X.dtype, ("k", X.shape[1]))
    check_cluster_count(len(centers), X)
    return check_result(*fit_lloyd(X, weight, centers, as_iteration_limit("max_iter", max_iter)))


def as_weighted(X: Data, sample_weight: Data) -> tuple[Any, Any]:
    check_aligned(X=X, sample_weight=sample_weight)
    X = as_float("X", X, shape=("n", "p"))
    return X, as_optional("sample_weight", sample_weight, X.dtype, (len(X),))


def check_cluster_count(k: int, X: Any) -> None:
    if k > len(X):
        raise ValueError(f"there must be no more clusters than rows of X, {len(X)}; got {k}")


def require_valid_weights(weight: jax.Array | None) -> dict[str, Any]:
    """Return the conditions on ``sample_weight``, for ``build_checks``."""
    if weight is None:
        return {}
    nonzero = {"sample_weight must not be all zero": (weight > 0).any()}
    return require_non_negative(sample_weight=weight) | nonzero


def run_lloyd(
    points: Points, centers: jax.Array, max_iter: jax.Array, move_tolerance: int = 0
) -> KMeansState:
    """Run Lloyd's iterations until one changes at most ``move_tolerance`` labels."""

    def update_centers(previous_labels: jax.Array, state: KMeansState) -> KMeansState:
        recompute = partial(recompute_centers, points, state.labels, state.centers)
        if state.margins is not None:
            means, is_accurate = _update_means_incrementally(points, previous_labels, state)
            centers, sizes = lax.cond(is_accurate, lambda: means, recompute)
            shifts = jnp.sqrt(compute_squared_norms(centers - state.centers))
            state = state._replace(margins=state.margins - (shifts + shifts.max())[state.labels])
        else:
            centers, sizes = recompute()
        # Stop on non-finite data, which fit_lloyd detects from the inertia.
        is_finite = jnp.isfinite(compute_squared_norms(centers).sum())
        moved_count = jnp.where(is_finite, state.moved_count, 0)
        return state._replace(centers=centers, sizes=sizes, moved_count=moved_count)

    def run_iteration(state: KMeansState) -> KMeansState:
        if state.margins is None:
            labels, margins = assign_labels(points, state.centers), None
        else:
            labels, margins = reassign_labels(points, state.centers, state.labels, state.margins)
        moved_count = (labels != state.labels).sum(dtype=jnp.int32)
        assigned = state._replace(
            labels=labels, moved_count=moved_count, n_iter=state.n_iter + 1, margins=margins
        )
        return apply_if_batched(moved_count > 0, partial(update_centers, state.labels), assigned)

    # Late iterations change few labels, and margins identify the points that they can skip.
    margins = jnp.zeros_like(points.weight) if points.use_incremental_updates else None
    sizes, zero = jnp.zeros_like(centers[:, 0]), jnp.int32(0)
    labels = jnp.full(len(points.X), -1, jnp.int32)
    state = lax.while_loop(
        lambda state: state.should_continue(max_iter, move_tolerance),
        run_iteration,
        KMeansState(labels, centers, sizes, zero, zero, margins),
    )
    return state._replace(margins=None)


def build_result(points: Points, state: KMeansState) -> KMeansResult:
    """Return the partition in the coordinates of the input."""
    return KMeansResult(
        state.labels,
        state.centers + points.origin,
        compute_inertia(points, state.labels, state.centers),
        (state.sizes > 0).sum(dtype=jnp.int32),
        state.n_iter,
        state.moved_count == 0,
    )


def recompute_centers(points: Points, labels: jax.Array, previous_centers: jax.Array) -> Means:
    """Return ``compute_means``, with the centre of each empty cluster set to a distant point."""
    centers, sizes = compute_means(points, labels, previous_centers)

    def reseed_empty_clusters(centers: jax.Array) -> jax.Array:
        X, has_weight = points.X, points.weight > 0
        # Measure from a member instead of the mean, so that duplicates have distance exactly 0.
        indices = jnp.where(has_weight, jnp.arange(len(X)), 0)
        members = jnp.zeros(len(centers), indices.dtype).at[labels].max(indices)
        distances = jnp.where(has_weight, compute_squared_norms(X - X[members[labels]]), 0)

        def should_continue(carry: Any) -> jax.Array:
            _, is_empty, distances = carry
            return is_empty.any() & (distances > 0).any()

        def reseed_cluster(carry: Any) -> Any:
            centers, is_empty, distances = carry
            cluster, point = is_empty.argmax(), X[distances.argmax()]
            return (
                centers.at[cluster].set(point),
                is_empty.at[cluster].set(False),
                jnp.minimum(distances, compute_squared_norms(X - point)),
            )

        return lax.while_loop(should_continue, reseed_cluster, (centers, sizes == 0, distances))[0]

    return apply_if_batched((sizes == 0).any(), reseed_empty_clusters, centers), sizes


def _update_means_incrementally(
    points: Points, previous_labels: jax.Array, state: KMeansState
) -> tuple[Means, jax.Array]:
    """Return the means, corrected for the points that moved, and whether they are accurate."""
    backend, n = get_backend(), len(previous_labels)
    must_recompute = (state.n_iter % _RECOMPUTE_INTERVAL == 1) | (8 * state.moved_count > n)
    has_moved = state.labels != previous_labels
    moved_indices, count = backend.find_nonzero(has_moved & ~must_recompute, n // 8)

    def add_move(j: jax.Array, totals: Any) -> Any:
        i = get_at(moved_indices, j)
        return [
            backend.add_offset(total, points.X, labels, state.centers, i, get_at(points.weight, i))
            for total, labels in zip(totals, (state.labels, previous_labels), strict=True)
        ]

    zeros = jnp.zeros_like(state.centers), jnp.zeros_like(state.sizes)
    totals = lax.fori_loop(0, count, add_move, [zeros] * 2)
    (added_sums, added_weight), (removed_sums, removed_weight) = totals
    sizes = state.sizes + (added_weight - removed_weight)
    # The relative roundoff error grows as a cluster shrinks.
    is_accurate = ~must_recompute & (4 * removed_weight < state.sizes).all()
    centers = state.centers + safe_divide(added_sums - removed_sums, sizes[:, None])
    return (centers, sizes), is_accurate


@jax.jit
def fit_lloyd(
    X: jax.Array, weight: jax.Array | None, centers: jax.Array, max_iter: jax.Array
) -> tuple[KMeansResult, Checks]:
    def fit_points(points: Points, centers: jax.Array, max_iter: jax.Array) -> KMeansResult:
        return build_result(points, run_lloyd(points, centers - points.origin, max_iter))

    checks = build_checks(require_finite(centers=centers) | require_valid_weights(weight))
    fit = per_problem(fit_points, lambda data, _: as_points(*data))(
        (X, weight), centers, jnp.where(checks.ok, max_iter, 0)
    )
    checks &= build_checks(require_finite_squares(fit.inertia))
    return finalize_result(fit, X, weight, checks.ok), checks
