"""Random number generation for the simulators.

On CPU ``jax.random.normal`` takes longer than a Lasso fit: it runs its hash as a loop over whole
arrays, keeps half of the bits and inverts the error function. The same hash, unrolled, with both
words fed to the Box-Muller transform, takes two passes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends import per_problem
from hdjax._numerics.arithmetic import reduce_together

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)


class Stream(NamedTuple):
    """A source of random numbers. Use each stream for one draw only."""

    key_words: jax.Array  # (2,) uint32
    stream_id: Any  # () uint32


def split_streams(key: jax.Array, count: int) -> list[Stream]:
    """Return ``count`` independent streams."""
    key_words = jax.random.bits(key, (2,), jnp.uint32)
    return [Stream(key_words, np.uint32(stream_id)) for stream_id in range(count)]


def draw_normal(stream: Stream, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Draw standard normals, with float32 precision. Adding rows preserves the first ones."""
    size = math.prod(shape)
    if size > 2**32:
        raise ValueError(f"one draw can hold at most 2**32 numbers, got shape {shape}")

    def draw_entries(stream: Stream) -> jax.Array:
        # In one pass the chain of dependent operations would be too long to overlap.
        words = _hash_counters(_pack_words, 2 * -(-size // 4), stream)
        pairs = lax.map(_apply_box_muller, words.reshape(2, -1))
        return jnp.stack([pairs.real, pairs.imag], -1).ravel()[:size].reshape(shape).astype(dtype)

    return per_problem(draw_entries)(stream)


def draw_uniform(stream: Stream, shape: tuple[int, ...]) -> jax.Array:
    """Draw float32 entries in ``[0, 1)``."""
    words = _draw_words(stream, math.prod(shape))
    return _to_fraction(words >> 8, 24).reshape(shape)


def draw_signs(stream: Stream, size: int, dtype: Any) -> jax.Array:
    """Draw -1 and 1 with equal probability."""
    return jnp.where(draw_uniform(stream, (size,)) < 0.5, -1, 1).astype(dtype)


def draw_subset(stream: Stream, size: int, count: jax.Array, index_limit: Any = None) -> jax.Array:
    """Draw a uniform mask of ``count`` of the first ``index_limit`` indices, nested in count."""
    scores = _draw_words(stream, size)
    if index_limit is not None:
        scores = jnp.where(jnp.arange(size) < index_limit, scores, ~jnp.uint32(0))
    return per_problem(select_lowest)(scores, count.astype(jnp.int32))


def derive_key(stream: Stream, parameter: jax.Array) -> jax.Array:
    """Return a key for ``jax.random``, from a counter that the other draws do not reach."""
    # Under shard_map, a key must vary over the same axes as the distribution's parameter.
    words = hash_threefry(stream, ~jnp.zeros_like(parameter, jnp.uint32).ravel()[0])
    return jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")


def hash_threefry(stream: Stream, counters: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return both words of Threefry-2x32 with 20 rounds, at ``(stream.stream_id, counters)``."""
    keys = [*stream.key_words, stream.key_words[0] ^ stream.key_words[1] ^ _KEY_PARITY]
    a, b = stream.stream_id + keys[0], counters + keys[1]
    for step in range(20):
        shift = _ROTATIONS[step % 8]
        a += b
        b = ((b << shift) | (b >> (32 - shift))) ^ a
        if step % 4 == 3:
            injection = step // 4 + 1
            a, b = a + keys[injection % 3], b + (keys[(injection + 1) % 3] + injection)
    return a, b


def _hash_counters(transform: Callable[..., jax.Array], size: int, stream: Stream) -> jax.Array:
    """Return ``transform`` of the two hash words of each counter.

    A loop over two halves materialises the result. Otherwise XLA would repeat the hash in each
    consumer, some of which it cannot vectorise.
    """
    half = jnp.arange(-(-size // 2), dtype=jnp.uint32)
    starts = jnp.array([0, len(half)], jnp.uint32)
    return lax.map(lambda start: transform(*hash_threefry(stream, start + half)), starts).ravel()[
        :size
    ]


def _draw_words(stream: Stream, size: int) -> jax.Array:
    return per_problem(partial(_hash_counters, jnp.bitwise_xor, size))(stream)


def _to_fraction(words: jax.Array, bit_count: int) -> jax.Array:
    """Return ``words / 2^bit_count``. Signed integers convert to float faster."""
    return words.astype(jnp.int32).astype(jnp.float32) * 2.0**-bit_count


def _pack_words(a: jax.Array, b: jax.Array) -> jax.Array:
    """Pack the bits of two words into one complex number, because a fusion has one output."""
    return lax.complex(*(lax.bitcast_convert_type(word, jnp.float32) for word in (a, b)))


def _apply_box_muller(packed: jax.Array) -> jax.Array:
    """Return two normals as one complex number, so that one fusion computes both.

    The first word gives the radius, and the second a quadrant and the angle to its diagonal.
    """
    a, b = (lax.bitcast_convert_type(part, jnp.uint32) for part in (packed.real, packed.imag))
    radius = jnp.sqrt(-jnp.log(_to_fraction(a >> 1, 31) + 2.0**-32))
    angle = (_to_fraction(b >> 2, 30) - 0.5) * (math.pi / 2)
    # XLA:CPU does not vectorise sin and cos. Within pi / 4, five terms give single precision.
    square, sine, cosine = angle * angle, 0.0 * angle, 0.0 * angle
    for term in reversed(range(5)):
        sine = sine * square + (-1) ** term / math.factorial(2 * term + 1)
        cosine = cosine * square + (-1) ** term / math.factorial(2 * term)
    return lax.complex(
        jnp.where(b & 1, radius, -radius) * (cosine + angle * sine),
        jnp.where(b & 2, radius, -radius) * (cosine - angle * sine),
    )


def select_lowest(scores: jax.Array, count: jax.Array) -> jax.Array:
    """Mask the ``count`` lowest ``scores``, first ties first. Bisection is faster than a sort."""
    indices = jnp.arange(len(scores), dtype=jnp.uint32)

    def bisect_bound(bit_count: int, build_mask: Callable[[jax.Array], jax.Array]) -> jax.Array:
        def try_bit(step: jax.Array, value: jax.Array) -> jax.Array:
            candidate = value | (jnp.uint32(1 << (bit_count - 1)) >> step.astype(jnp.uint32))
            return jnp.where(reduce_together([build_mask(candidate)])[0] <= count, candidate, value)

        return lax.fori_loop(0, bit_count, try_bit, jnp.uint32(0))

    limit = bisect_bound(32, lambda limit: scores < limit)

    def select_with_ties(end: jax.Array) -> jax.Array:
        return (scores < limit) | ((scores == limit) & (indices < end))

    return select_with_ties(bisect_bound(len(scores).bit_length(), select_with_ties))
