"""Batches of replicates, and their memory use, estimated from a trace without compiling it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params


class MemoryFootprint(NamedTuple):
    """The memory that each member of a batch needs."""

    peak_bytes: int = 0  # of live arrays, without fusion
    solver_input_bytes: int = 0  # of the largest solver, shared inputs included


def estimate_footprint(jaxpr: Jaxpr, mapped: Iterable[Any]) -> MemoryFootprint:
    """Count the arrays that depend on the ``mapped`` inputs, since a batch shares the others."""
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if isinstance(v, Var)}
    last_use |= {v: len(jaxpr.eqns) for v in jaxpr.outvars if isinstance(v, Var)}
    live_bytes = dict.fromkeys(mapped, 0)
    peak_bytes = solver_input_bytes = 0
    for i, eqn in enumerate(jaxpr.eqns):
        is_mapped = [isinstance(v, Var) and v in live_bytes for v in eqn.invars]
        if not any(is_mapped):
            continue
        if eqn.primitive.name == "deferred_vmap":
            solver_input_bytes = max(
                solver_input_bytes, sum(count_bytes(v.aval) for v in eqn.invars)
            )
        added_bytes = sum(count_bytes(v.aval) for v in eqn.outvars)
        for body in jaxprs_in_params(eqn.params):
            inputs = body.invars
            if eqn.primitive.name == "jit":
                inputs = [
                    v
                    for v, is_input_mapped in zip(inputs, is_mapped, strict=True)
                    if is_input_mapped
                ]
            inner = estimate_footprint(body, inputs)
            added_bytes, solver_input_bytes = (
                max(added_bytes, inner.peak_bytes),
                max(solver_input_bytes, inner.solver_input_bytes),
            )
        peak_bytes = max(peak_bytes, sum(live_bytes.values()) + added_bytes)
        live_bytes |= {v: count_bytes(v.aval) for v in eqn.outvars}
        live_bytes = {v: size for v, size in live_bytes.items() if last_use.get(v, 0) > i}
    return MemoryFootprint(peak_bytes, solver_input_bytes)


def count_bytes(aval: Any) -> int:
    """Return the size of an array of abstract value ``aval``, or 0 for an effect token."""
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def choose_batch_size(count: int, max_size: int) -> int:
    """Return a size near ``max_size`` that divides ``count`` with little or no remainder."""
    min_batch_count = -(-count // max_size)
    divisors = (
        n
        for n in range(min_batch_count, min(2 * min_batch_count, min_batch_count + 1000))
        if count % n == 0
    )
    return -(-count // next(divisors, min_batch_count))


def map_in_batches(
    run_member: Callable[[jax.Array], Any], first: Any, count: int, size: int, stop: Any
) -> Any:
    """Stack ``run_member(i)`` for ``count`` indices from ``first``, compiling one batch."""
    batch_count = -(-count // size)
    starts = first + size * jnp.arange(batch_count, dtype=jnp.int32)
    batches = lax.map(lambda start: run_batch(run_member, start, size, stop), starts)
    return jax.tree.map(lambda x: x.reshape(batch_count * size, *x.shape[2:])[:count], batches)


def run_batch(run_member: Callable[[jax.Array], Any], first: Any, size: int, stop: Any) -> Any:
    """Pad a short batch with its last member: a NaN beyond ``stop`` would reach the gradient."""
    return jax.vmap(run_member)(jnp.minimum(first + jnp.arange(size, dtype=jnp.int32), stop - 1))
