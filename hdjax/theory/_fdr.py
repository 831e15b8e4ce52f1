"""The false discovery rate of a step-up procedure under arbitrary dependence."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
    require_non_negative,
)
from hdjax._core.inputs import Data, as_float, as_scalar, as_static_int


def fdr_bound(
    alpha: Data, m: int, *, n_null: Data = None, beta: Callable[[np.ndarray], Data] | Data = None
) -> jax.Array:
    """An upper bound on the false discovery rate of ``step_up``, whatever the dependence.

    It is ``alpha * n_null / m * sum((beta(j) - beta(j - 1)) / j)`` over ``j = 1, ..., m``, with
    ``beta(0) = 0``. The sum is 1 for Bonferroni and Benjamini-Yekutieli. For Benjamini-Hochberg it
    is ``1 + 1/2 + ... + 1/m``, and with no false null some p-values attain any bound up to 1.

    Args:
        alpha: The level, from 0 to 1.
        m: The number of tests. Static.
        n_null: The number of true nulls; by default all.
        beta: As in ``step_up``; by default that of Benjamini-Hochberg.

    Example:
        >>> round(float(hdjax.theory.fdr_bound(0.1, 10)), 3)
        0.293
    """
    ranks = np.arange(1.0, as_static_int("m", m) + 1)
    beta = as_float("beta", ranks if beta is None else beta(ranks) if callable(beta) else beta)
    if beta.shape not in ((), (m,)):
        raise ValueError(f"beta must give one value per rank, shape ({m},); got {beta.shape}")
    n_null = as_scalar("n_null", m if n_null is None else n_null, beta.dtype)
    return check_result(*_compute_fdr_bound(m, as_scalar("alpha", alpha, beta.dtype), n_null, beta))


@partial(jax.jit, static_argnums=0)
def _compute_fdr_bound(
    m: int, alpha: jax.Array, n_null: jax.Array, beta: jax.Array
) -> tuple[jax.Array, Checks]:
    increments = jnp.diff(jnp.broadcast_to(beta, m), prepend=0)
    conditions = {
        "alpha must be from 0 to 1": (alpha >= 0) & (alpha <= 1),
        f"n_null must be from 0 to {m}": (n_null >= 0) & (n_null <= m),
    }
    checks = build_checks(
        require_non_negative(beta=beta) | conditions | {"beta must not decrease": increments >= 0}
    )
    alpha, n_null, increments = replace_invalid_inputs(checks.ok, (alpha, n_null, increments))
    total = (increments / jnp.arange(1, m + 1, dtype=beta.dtype)).sum()
    return mask_invalid_result(checks.ok, alpha * n_null / m * total), checks
