"""Separate solves for the connected components of ``|S| > lam``, between which ``K`` is zero.

Shapes are static, so components are packed into bins whose width is a fixed fraction of ``p``. A
component wider than a bin dominates the cost, so the problem is then not split.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends import get_backend
from hdjax._numerics.indexing import get_at, get_slice, set_at
from hdjax.graphs._glasso.box import Box, Iterate, WarmStart
from hdjax.graphs._glasso.duality_gap import StoppingCriteria

_MIN_BIN_WIDTH = 128
_BIN_COUNT = 8
_VISITED, _UNDISCOVERED, _DISCOVERED = np.arange(3, dtype=np.int32)  # argmax selects the next node


class _Traversal(NamedTuple):
    status: jax.Array
    order: jax.Array  # the nodes that have an edge, grouped by component
    component_starts: jax.Array  # for each index in order, the first index of its component
    current_start: jax.Array  # the first index of the latest component
    node_count: jax.Array  # in order
    step_count: jax.Array


def solve_by_components(
    solve_block: Callable[[Box, WarmStart | None, StoppingCriteria], Iterate],
    box: Box,
    warm_start: WarmStart | None,
    criteria: StoppingCriteria,
) -> Iterate:
    """Return ``solve_block(box, warm_start, criteria)``, computed by bins if that is faster."""
    p = len(box.center)
    if p < get_backend().min_component_split_size:
        return solve_block(box, warm_start, criteria)
    width = max(_MIN_BIN_WIDTH, p // _BIN_COUNT)
    _, order, component_starts, last_start, node_count, _ = _find_components(box, width)

    def solve_bin(carry: tuple[jax.Array, Iterate]) -> tuple[jax.Array, Iterate]:
        start, (W, K, gap, n_iter) = carry
        end = jnp.where(
            start + width < node_count, get_at(component_starts, start + width), node_count
        )
        is_padding = jnp.arange(width, dtype=np.int32) >= end - start
        nodes = jnp.where(is_padding, p, get_slice(order, (start,), (width,)))
        indices = nodes[:, None], nodes

        def gather_block(matrix: jax.Array) -> jax.Array:
            """Return the bin's submatrix, padded with independent variables."""
            block = matrix.at[indices].get(mode="fill", fill_value=0)
            return jnp.where(jnp.diag(is_padding), 1, block)

        lam = gather_block(box.lam) if box.lam.ndim else box.lam
        bin_box = Box(
            gather_block(box.center), lam, box.scale.at[nodes].get(mode="fill", fill_value=1)
        )
        target_gap = criteria.target_gap * (end - start).astype(gap.dtype) / width
        bin_criteria = criteria._replace(target_gap=target_gap)
        result = solve_block(bin_box, jax.tree.map(gather_block, warm_start), bin_criteria)
        W, K = W.at[indices].set(result.W, mode="drop"), K.at[indices].set(result.K, mode="drop")
        gap += result.gap * (width / p)
        return end, Iterate(W, K, gap, jnp.maximum(n_iter, result.n_iter))

    def solve_bins() -> Iterate:
        identity = jnp.eye(p, dtype=box.center.dtype)
        empty = Iterate(identity, identity, jnp.zeros_like(criteria.target_gap), jnp.int32(0))
        return lax.while_loop(
            lambda carry: carry[0] < node_count, solve_bin, (jnp.int32(0), empty)
        )[1]

    return lax.cond(
        node_count - last_start <= width, solve_bins, lambda: solve_block(box, warm_start, criteria)
    )


def _find_components(box: Box, width: int) -> _Traversal:
    """List the components, stopping at the first that has more than ``width`` nodes."""
    p = len(box.center)

    def visit_node(state: _Traversal) -> _Traversal:
        j = lax.argmax(state.status, 0, np.int32)
        center, radius = box.get_row(j, jnp.inf)
        is_adjacent = jnp.abs(center) > radius
        current_start = jnp.where(
            get_at(state.status, j) == _DISCOVERED, state.current_start, state.node_count
        )
        status = jnp.where(is_adjacent & (state.status != _VISITED), _DISCOVERED, state.status)
        return _Traversal(
            set_at(status, j, _VISITED),
            set_at(state.order, state.node_count, j),
            set_at(state.component_starts, state.node_count, current_start),
            current_start,
            state.node_count + is_adjacent.any(),
            state.step_count + 1,
        )

    def should_continue(state: _Traversal) -> jax.Array:
        return (state.step_count < p) & (state.node_count - state.current_start <= width)

    indices, zero = jnp.zeros(p + width, np.int32), jnp.int32(0)
    initial = _Traversal(jnp.full(p, _UNDISCOVERED), indices, indices, zero, zero, zero)
    return lax.while_loop(should_continue, visit_node, initial)
