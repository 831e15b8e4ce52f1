"""The merges of an agglomerative clustering, unsorted, in quadratic time.

Distances come from differences: a matrix product loses the small ones, which determine the tree.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend
from hdjax._numerics.control_flow import apply_if_batched
from hdjax._numerics.indexing import get_at, set_at, update_slice


class Edges(NamedTuple):
    """Each merge joins the clusters that contain the points ``first`` and ``second``."""

    first: jax.Array  # (n - 1,)
    second: jax.Array
    height: jax.Array


class _PrimState(NamedTuple):
    last_added: jax.Array
    exclusion: jax.Array  # (n,) infinite for a point of the tree or of the padding, else 0
    tree_distance: jax.Array  # (n,) the squared distance to the tree
    parent: jax.Array  # (n,) the nearest point of the tree


class _ChainState(NamedTuple):
    distances: jax.Array  # (n, n) between clusters, each at the index of one of its points
    sizes: jax.Array  # (n,) 0 for an unused index
    chain: jax.Array  # a stack, in which each cluster is the nearest neighbour of its predecessor
    top: jax.Array  # the last used index of chain


def build_spanning_tree(X: jax.Array) -> Edges:
    """Return the merges of single linkage, by Prim's algorithm. No distance matrix is stored."""
    backend = get_backend()
    n, columns = len(X), backend.transpose_points(X)

    def add_edge(state: _PrimState, _: None) -> tuple[_PrimState, Edges]:
        exclusion = set_at(state.exclusion, state.last_added, jnp.inf)
        distances = backend.compute_point_distances(columns, get_at(columns, state.last_added, 1))
        is_closer = distances < state.tree_distance
        tree_distance = jnp.where(is_closer, distances, state.tree_distance)
        parent = jnp.where(is_closer, state.last_added, state.parent)
        nearest = backend.find_nearest_point(tree_distance + exclusion)
        edge = Edges(get_at(parent, nearest), nearest, jnp.sqrt(get_at(tree_distance, nearest)))
        return _PrimState(nearest, exclusion, tree_distance, parent), edge

    def add_all_edges() -> Edges:
        indices = jnp.arange(columns.shape[1], dtype=jnp.int32)
        exclusion = jnp.where(indices < n, 0, jnp.inf).astype(X.dtype)
        initial = _PrimState(
            jnp.int32(0), exclusion, jnp.full_like(exclusion, jnp.inf), jnp.zeros_like(indices)
        )
        return lax.scan(add_edge, initial, length=n - 1)[1]

    return backend.compile_as_single_call(add_all_edges)


def run_neighbor_chain(X: jax.Array, linkage: str) -> Edges:
    """Return the merges of complete or average linkage, by the nearest-neighbour chain algorithm.

    A merge decreases no distance between clusters, so the rest of the chain stays valid.
    """
    backend = get_backend()
    n, columns = len(X), backend.transpose_points(X)
    indices = jnp.arange(columns.shape[1], dtype=jnp.int32)

    def merge_next_pair(state: _ChainState, _input: None) -> tuple[_ChainState, Edges]:
        distances, sizes = state.distances, state.sizes

        def extend_chain(carry: Any) -> Any:
            chain, top, _, _ = carry
            last, previous = get_at(chain, top), get_at(chain, jnp.maximum(top - 1, 0))
            row = jnp.where((sizes > 0) & (indices != last), get_at(distances, last), jnp.inf)
            nearest = backend.find_nearest_point(row)
            # A tie selects previous, or the chain could cycle.
            height = get_at(row, previous)
            is_extended = (top == 0) | (get_at(row, nearest) < height)
            return set_at(chain, top + 1, nearest), top + is_extended, is_extended, height

        chain, top, _, height = lax.while_loop(
            lambda carry: carry[2],
            extend_chain,
            (state.chain, state.top, jnp.bool_(True), sizes[0]),
        )
        source, target = get_at(chain, top), get_at(chain, top - 1)
        source_row, target_row = get_at(distances, source), get_at(distances, target)
        source_size, target_size = get_at(sizes, source), get_at(sizes, target)
        source_fraction = source_size / (source_size + target_size)

        def merge_rows(target_row: jax.Array) -> jax.Array:
            if linkage == "complete":
                return jnp.maximum(source_row, target_row)
            return target_row + source_fraction * (source_row - target_row)

        # Without this loop, XLA would fuse merge_rows into both writes and copy the matrix.
        row = apply_if_batched(top > 0, merge_rows, target_row)
        distances = update_slice(set_at(distances, target, row), row[:, None], (0, target))
        sizes = jnp.where(
            indices == source, 0, jnp.where(indices == target, source_size + target_size, sizes)
        )
        # An empty chain restarts from chain[0], which holds the merged cluster.
        state = _ChainState(distances, sizes, chain, jnp.maximum(top - 2, 0))
        return state, Edges(source, target, height)

    def merge_all_pairs() -> Edges:
        distances = backend.compute_pairwise_distances(columns, jnp.sqrt)
        initial = _ChainState(
            distances, (indices < n).astype(X.dtype), jnp.zeros(n + 1, jnp.int32), jnp.int32(0)
        )
        return lax.scan(merge_next_pair, initial, length=n - 1)[1]

    return backend.compile_as_single_call(merge_all_pairs)


def compute_squared_distances(X: jax.Array) -> jax.Array:
    """Return the squared distances between all rows of ``X``, shape ``(n, n)``."""
    backend, n = get_backend(), len(X)
    return backend.compute_pairwise_distances(backend.transpose_points(X), lambda x: x)[:n, :n]
