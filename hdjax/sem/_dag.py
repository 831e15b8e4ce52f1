"""Directed graphs. ``adjacency[b, a]`` is true if ``b`` is a parent of ``a``."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, per_problem

CYCLE_MESSAGE = "the graph must be acyclic"


def sort_topologically(parents: Mapping[Any, Iterable[Any]]) -> list[Any]:
    """Return the nodes of a concrete graph, parents first, or raise ``ValueError`` with a cycle."""
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(str, error.args[1]))
        raise ValueError(f"{CYCLE_MESSAGE}, but has the cycle {cycle}") from None


def sort_traced_graph(adjacency: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the nodes of a traced graph, parents first, and whether the graph is acyclic."""

    def remove_source(
        in_degree: jax.Array, _: None
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        node = (in_degree == 0).argmax()
        return (in_degree - adjacency[node]).at[node].set(-1), (node, in_degree[node] == 0)

    in_degree = adjacency.sum(0, dtype=jnp.int32)
    order, is_source = lax.scan(remove_source, in_degree, length=len(adjacency))[1]
    return order, is_source.all()


@jax.jit
def build_moral_graph(adjacency: jax.Array) -> jax.Array:
    """Connect the parents of each node, and drop the directions. ``adjacency`` may be weights."""
    family = ((jnp.abs(adjacency) > 0) | jnp.eye(len(adjacency), dtype=bool)).astype(jnp.float32)
    return (per_problem(_compute_gram)(family) > 0) & ~jnp.eye(len(adjacency), dtype=bool)


def _compute_gram(rows: jax.Array) -> jax.Array:
    return get_backend().compute_gram(rows)
