"""Agglomerative clustering."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import matmul, per_problem
from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    is_traced,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.implicit import attach_derivative_of
from hdjax._core.inputs import Data, as_float, as_iteration_limit, as_option, as_static_int
from hdjax._core.results import with_summary_repr
from hdjax._core.samples import compute_squared_norms, require_finite_squares
from hdjax._numerics.arithmetic import safe_sqrt
from hdjax._numerics.indexing import get_at, set_at
from hdjax.cluster._linkage import (
    Edges,
    build_spanning_tree,
    compute_squared_distances,
    run_neighbor_chain,
)

MAX_POINTS = 20_000


@with_summary_repr
class AgglomerativeResult(NamedTuple):
    """A tree of merges, and one cut through it.

    Attributes:
        labels: Shape ``(n,)``, numbered in the order of the clusters' first points; all -1 if the
            fit failed under a transform.
        merges: Shape ``(n - 1, 4)``, in SciPy's format. Row ``t`` holds the two clusters that form
            cluster ``n + t``, their distance, and the number of points in both.
    """

    labels: jax.Array
    merges: jax.Array


@name_invalid_columns
def agglomerative(X: Data, k: Data, *, linkage: str = "average") -> AgglomerativeResult:
    """Merge the two closest clusters, starting from single points, and cut where ``k`` remain.

    Time is quadratic in ``n``. The distances in ``merges`` are differentiable in ``X`` with the
    tree held fixed.

    Args:
        X: Points, shape ``(n, p)``. Complete and average linkage store all their distances, and
            raise ``ValueError`` if ``n`` exceeds 20,000.
        k: The number of clusters in ``labels``. ``vmap`` over it builds the tree once.
        linkage: The distance between clusters is the minimum (``"single"``), the maximum
            (``"complete"``) or the mean (``"average"``) Euclidean distance between their points.
            Static.

    Example:
        >>> fit = hdjax.agglomerative([[0.0], [1.0], [10.0], [12.0]], 2)
        >>> fit.labels.tolist(), fit.merges.tolist()[-1]
        ([0, 0, 1, 1], [4.0, 5.0, 10.5, 4.0])
    """
    X = as_float("X", X, shape=("n", "p"))
    linkage = as_option("linkage", linkage, ("single", "complete", "average"))
    if len(X) < 2:
        raise ValueError("X must have at least 2 rows to merge")
    if linkage != "single" and len(X) > MAX_POINTS:
        raise ValueError(
            f"{linkage} linkage stores all distances, so X must have at most {MAX_POINTS} rows, "
            f'got {len(X)}; use linkage="single" or kmeans'
        )
    k = as_iteration_limit("k", k if is_traced(k) else as_static_int("k", k))
    return check_result(*_fit_agglomerative(X, k, linkage))


@partial(jax.jit, static_argnums=2)
def _fit_agglomerative(
    X: jax.Array, k: jax.Array, linkage: str
) -> tuple[AgglomerativeResult, Checks]:
    build_tree = partial(_build_tree, linkage)
    labels, pairs, sizes, edges, checks = per_problem(_cut_tree, build_tree)(X, k)
    heights = attach_derivative_of(
        partial(_compute_heights, linkage),
        edges.height,
        (X, edges._replace(height=None), pairs, sizes, checks.ok),
    )
    merges = jnp.column_stack([pairs.astype(X.dtype), heights, sizes.astype(X.dtype)])
    result = AgglomerativeResult(jnp.where(checks.ok, labels, -1), merges)
    return mask_invalid_result(checks.ok, result), checks


def _build_tree(linkage: str, X: jax.Array, _: int) -> tuple[jax.Array, jax.Array, Edges, Checks]:
    """Return the merged pairs of clusters, their total sizes and their edges, sorted by height."""
    n = len(X)
    checks = build_checks(require_finite_squares(4 * compute_squared_norms(X - X[0]).sum()))
    X = replace_invalid_inputs(checks.ok, X)
    edges = build_spanning_tree(X) if linkage == "single" else run_neighbor_chain(X, linkage)
    height, first, second = lax.sort((edges.height, edges.first, edges.second), num_keys=1)

    def merge_clusters(carry: Any, merge: Any) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        (labels, sizes), (new_label, i, j) = carry, merge
        a, b = get_at(labels, i), get_at(labels, j)
        new_size = get_at(sizes, a) + get_at(sizes, b)
        labels = jnp.where((labels == a) | (labels == b), new_label, labels)
        return (labels, set_at(sizes, new_label, new_size)), (jnp.minimum(a, b), jnp.maximum(a, b))

    nodes = jnp.arange(2 * n - 1, dtype=jnp.int32)
    initial = nodes[:n], jnp.ones_like(nodes)
    (_labels, sizes), pairs = lax.scan(merge_clusters, initial, (nodes[n:], first, second))
    return jnp.stack(pairs, 1), sizes[n:], Edges(first, second, height), checks


def _cut_tree(tree: tuple[jax.Array, jax.Array, Edges, Checks], k: jax.Array) -> tuple[Any, ...]:
    pairs, sizes, edges, checks = tree
    n = len(pairs) + 1
    checks &= build_checks(
        {f"k must be from 1 to the number of rows of X, {n}": (k >= 1) & (k <= n)}
    )
    # Every node points to its parent below the cut. Pointer jumping finds the roots.
    nodes = jnp.arange(2 * n - 1, dtype=jnp.int32)
    parents = nodes.at[pairs].set(nodes[n:, None])
    parents = jnp.where(parents < 2 * n - k, parents, nodes)
    roots = lax.fori_loop(0, n.bit_length(), lambda _, parents: parents[parents], parents)[:n]
    first_leaves = jnp.full_like(nodes, n).at[roots].min(nodes[:n])[roots]
    labels = (jnp.cumsum(first_leaves == nodes[:n], dtype=jnp.int32) - 1)[first_leaves]
    return labels, pairs, sizes, edges, checks


def _compute_heights(linkage: str, params: Any) -> jax.Array:
    """Return the merge heights of a fixed tree, as a differentiable function of ``X``."""
    X, edges, pairs, sizes, ok = params
    X, n = replace_invalid_inputs(ok, X), len(X)
    if linkage == "single":
        return safe_sqrt(compute_squared_norms(X[edges.first] - X[edges.second]))

    def compute_by_product(X: jax.Array) -> jax.Array:
        X = X - X.mean(0)
        return compute_squared_norms(X)[:, None] + compute_squared_norms(X) - 2 * matmul(X, X.T)

    order, ancestors = per_problem(_find_common_ancestors)(pairs, sizes)
    X = X[order]
    squared_distances = per_problem(compute_squared_distances)(X)
    distances = safe_sqrt(attach_derivative_of(compute_by_product, squared_distances, X))
    if linkage == "complete":
        return jax.ops.segment_max(distances.ravel(), ancestors.ravel(), n - 1)
    pair_counts = jnp.concatenate([jnp.ones(n, X.dtype), sizes.astype(X.dtype)])[pairs].prod(1)
    return jax.ops.segment_sum(distances.ravel(), ancestors.ravel(), n - 1) / pair_counts


def _find_common_ancestors(pairs: jax.Array, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the leaf order, and the merge that joins leaves ``i < j`` of that order, else -1."""
    n = len(pairs) + 1
    node_sizes = jnp.concatenate([jnp.ones(n, sizes.dtype), sizes])

    def split_range(starts: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        left, right = pairs[t]
        boundary = starts[n + t] + node_sizes[left]
        return starts.at[left].set(starts[n + t]).at[right].set(boundary), boundary

    merges, leaves = jnp.arange(n - 1, dtype=jnp.int32), jnp.arange(n, dtype=jnp.int32)
    starts, boundaries = lax.scan(split_range, jnp.zeros_like(node_sizes), merges, reverse=True)
    # The lowest common ancestor is the latest merge whose boundary lies between the two leaves.
    boundary_merges = jnp.full_like(leaves, -1).at[boundaries].set(merges)
    ancestors = lax.cummax(jnp.where(leaves > leaves[:, None], boundary_merges, -1), axis=1)
    return leaves.at[starts[:n]].set(leaves), ancestors
