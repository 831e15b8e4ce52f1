"""Counting and enumerating subsets."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln

from hdjax._core.inputs import Data
from hdjax.theory._formula import NON_NEGATIVE, evaluate_formula


def log_binomial(p: Data, size: Data) -> jax.Array:
    """The logarithm of the number of subsets of ``size`` among ``p`` items. Exact.

    Example:
        >>> round(float(jnp.exp(hdjax.theory.log_binomial(5, 2))))
        10
    """
    return evaluate_formula(log_choose, p=(p, NON_NEGATIVE), size=(size, NON_NEGATIVE))


@jax.jit
def log_choose(p: jax.Array, size: jax.Array) -> jax.Array:
    """``log_binomial``, unchecked. A difference of log-gammas would cancel for a large ``p``."""
    value = -jnp.log1p(p) - betaln(jnp.maximum(p - size, 0) + 1, size + 1)
    return jnp.where(size > p, -jnp.inf, jnp.where((size == 0) | (size == p), 0, value))


def enumerate_subsets(p: int, size: int) -> np.ndarray:
    """Return every subset as a row of indices, in lexicographic order."""
    flat = itertools.chain.from_iterable(itertools.combinations(range(p), size))
    return np.fromiter(flat, np.int32, size * math.comb(p, size)).reshape(-1, size)
