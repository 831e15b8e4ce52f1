"""Bucket sorts of p-values, whose distribution is approximately known."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends.cpu.sort import bucket_sort, compute_destinations, gather, scatter
from hdjax._backends.reference.sorting import StepUpAdjustment
from hdjax._backends.sort_keys import Sorted, to_ordered_bits
from hdjax._numerics.indexing import get_slice, update_slice

_PARTITION_SIZE = 2**15  # fits in cache
MIN_PARTITIONED_LENGTH = 8 * _PARTITION_SIZE
_TAIL_EXPONENT_COUNT = 16  # this many binary exponents share half of a tail's buckets


def sort_pvalues(
    p: jax.Array, min_quantile: jax.Array | int = 0, max_quantile: jax.Array | int = 1
) -> Sorted:
    """Sort ``abs(p)``, whose estimated quantiles span ``min_quantile`` to ``max_quantile``."""
    keys = to_ordered_bits(jnp.abs(p))
    quantile = _estimate_quantile(p) - min_quantile
    quantile /= jnp.maximum(max_quantile - min_quantile, 1e-30)
    keys, order = bucket_sort(keys.astype(f"u{p.dtype.itemsize}"), quantile)
    return Sorted(lax.bitcast_convert_type(keys, p.dtype), order)


class _PartitionState(NamedTuple):
    adjusted: jax.Array
    end: jax.Array  # the number of values still to adjust
    suffix_min: jax.Array  # of the adjusted values from end on


def apply_step_up_by_partition(adjust: StepUpAdjustment, p: jax.Array) -> jax.Array:
    """Return ``adjust(sort_pvalues(p), 0)``, by partitions from the largest p-values down."""
    # A bucket shares its leading bits. Uniform p-values fill at most 1/8 of a partition with each.
    info = jnp.finfo(p.dtype)
    bit_count = info.nexp - 1 + (4 * len(p) // _PARTITION_SIZE).bit_length()
    shift = info.bits - 2 - bit_count
    buckets = (to_ordered_bits(jnp.abs(p)) >> shift).astype(np.uint32)
    destinations, bucket_ends = compute_destinations(buckets, 1 << bit_count)
    # Leading zeros pad the lowest partition.
    destinations += _PARTITION_SIZE
    bucket_edges = jnp.pad(bucket_ends.astype(np.int32), (1, 0))
    bucketed = scatter(p, destinations, _PARTITION_SIZE)

    def adjust_partition(state: _PartitionState) -> _PartitionState:
        # A partition may start inside a bucket, whose values the next partition overwrites.
        partition = get_slice(bucketed, (state.end,), (_PARTITION_SIZE,))
        rank_offset = state.end - _PARTITION_SIZE
        next_end = bucket_edges[jnp.searchsorted(bucket_edges, rank_offset)]
        bounds = to_ordered_bits(jnp.abs(partition[jnp.array([0, -1])])) >> shift
        bounds = lax.bitcast_convert_type(bounds.at[1].add(1) << shift, p.dtype)
        adjusted = adjust(sort_pvalues(partition, *_estimate_quantile(bounds)), rank_offset)
        adjusted = jnp.minimum(adjusted, state.suffix_min)
        is_final = jnp.arange(_PARTITION_SIZE, dtype=np.int32) >= next_end - rank_offset
        suffix_min = jnp.where(is_final, adjusted, 1).min()
        adjusted = update_slice(state.adjusted, adjusted, (state.end,))
        return _PartitionState(adjusted, next_end, suffix_min)

    def adjust_all_partitions() -> jax.Array:
        initial = _PartitionState(jnp.zeros_like(bucketed), jnp.int32(len(p)), jnp.ones_like(p[0]))
        final = lax.while_loop(lambda state: state.end > 0, adjust_partition, initial)
        return gather(final.adjusted, destinations)

    has_large_bucket = jnp.diff(bucket_edges).max() > _PARTITION_SIZE // 2
    return lax.cond(
        has_large_bucket, lambda: adjust(sort_pvalues(p), jnp.int32(0)), adjust_all_partitions
    )


def _estimate_quantile(p: jax.Array) -> jax.Array:
    """Return the CDF of a mixture: uniform, with tails at 0 and, for one-sided tests, at 1."""
    p = jnp.where(jnp.abs(p) < 1, jnp.abs(p), 1)
    return 0.7 * p + 0.25 * _compute_tail_cdf(p) + 0.05 * (1 - _compute_tail_cdf(1 - p))


def _compute_tail_cdf(p: jax.Array) -> jax.Array:
    """Return a value in ``(0, 1]`` that increases with ``log2(p)``, read from its leading bits."""
    info = jnp.finfo(p.dtype)
    leading_bits = (to_ordered_bits(p) >> (info.bits - 32)).astype(np.int32).astype(p.dtype)
    biased_exponent = leading_bits / 2 ** (31 - info.nexp)
    return _TAIL_EXPONENT_COUNT / (_TAIL_EXPONENT_COUNT + info.maxexp - 1 - biased_exponent)
