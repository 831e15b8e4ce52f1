"""p-values from statistics whose null distribution is known."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.inputs import Data, as_float, as_option
from hdjax._core.results import with_summary_repr
from hdjax._numerics.arithmetic import safe_divide, safe_sqrt
from hdjax.multitest._precision import restore_tiny_pvalues
from hdjax.multitest._tails import compute_normal_log_tail, compute_student_log_tail


@with_summary_repr
class PValues(NamedTuple):
    """Tests, ready to be passed to a procedure. A test that has no statistic is NaN throughout.

    Attributes:
        statistic: The observed statistics.
        pvalues: The null probability of a statistic at least as extreme. A concrete result holds
            them as NumPy float64 if one is below the range of float32.
        log_pvalues: Their natural logarithms, accurate also where ``pvalues`` underflows to 0.
    """

    statistic: jax.Array
    pvalues: jax.Array
    log_pvalues: jax.Array


def z_pvalues(z: Data, *, alternative: str = "two-sided") -> PValues:
    """p-values of statistics that are standard normal under the null.

    Args:
        z: An array of any shape.
        alternative: ``"two-sided"``, ``"greater"`` or ``"less"``. Static.

    Example:
        >>> tests = hdjax.multitest.z_pvalues([1.96, 40.0])
        >>> print(tests.pvalues.round(3), tests.log_pvalues.round(1))
        [0.05 0.  ] [  -3.  -803.9]
    """
    return finalize_tests(
        *_compute_checked_z_pvalues(as_float("z", z), as_alternative(alternative))
    )


def t_pvalues(t: Data, df: Data, *, alternative: str = "two-sided") -> PValues:
    """As ``z_pvalues``, for Student's distribution. ``df`` is positive and broadcasts to ``t``.

    Example:
        >>> print(hdjax.multitest.t_pvalues([1.0, 0.0], 1).pvalues.round(3))
        [0.5 1. ]
    """
    t = as_float("t", t)
    return finalize_tests(
        *_compute_checked_t_pvalues(t, _as_broadcastable("df", df, t), as_alternative(alternative))
    )


def correlation_pvalues(
    r: Data, n: Data, *, n_controls: Data = 0, alternative: str = "two-sided"
) -> PValues:
    """p-values of Pearson correlations, or of partial ones, on ``n`` Gaussian rows.

    Args:
        r: An array of any shape, from -1 to 1.
        n: The number of rows.
        n_controls: The number of variables that a partial correlation holds fixed.
        alternative: As in ``z_pvalues``.

    Example:
        >>> print(hdjax.multitest.correlation_pvalues([0.5, -0.9], 4).pvalues.round(3))
        [0.5 0.1]
    """
    r = as_float("r", r)
    sizes = _as_broadcastable("n", n, r), _as_broadcastable("n_controls", n_controls, r)
    return finalize_tests(*_compute_checked_r_pvalues(r, *sizes, as_alternative(alternative)))


def as_alternative(alternative: str) -> str:
    """Validate ``alternative``: the tails in which a statistic counts as extreme."""
    return as_option("alternative", alternative, ("two-sided", "greater", "less"))


def finalize_tests(tests: PValues, checks: Checks) -> PValues:
    """If ``tests`` are concrete, raise for a failed check and restore p-values that underflowed."""
    return restore_tiny_pvalues(check_result(tests, checks))


def compute_z_pvalues(z: jax.Array, alternative: str) -> PValues:
    """Return ``z_pvalues`` without the checks."""
    return _compute_from_tail(compute_normal_log_tail, z, alternative)


def compute_t_pvalues(t: jax.Array, df: jax.Array, alternative: str) -> PValues:
    """Return ``t_pvalues`` without the checks."""
    return _compute_from_tail(partial(compute_student_log_tail, df=df), t, alternative)


def standardize_effect(effect: jax.Array, error: jax.Array) -> jax.Array:
    """Return ``effect / error``: infinite or NaN, with zero derivative, where ``error`` is 0."""
    return jnp.where(error > 0, safe_divide(effect, error), jax.lax.stop_gradient(effect * jnp.inf))


def _compute_from_tail(
    log_tail: Callable[[jax.Array], jax.Array], statistic: jax.Array, alternative: str
) -> PValues:
    """Return p-values under a symmetric distribution with the upper tail ``log_tail``."""
    signed, is_finite = -statistic if alternative == "less" else statistic, jnp.isfinite(statistic)
    magnitude = jnp.where(is_finite, jnp.where(signed < 0, -signed, signed), 0)
    log_p = jnp.where(is_finite, log_tail(magnitude), -jnp.inf)
    if alternative == "two-sided":
        log_p = jnp.minimum(log_p + math.log(2), 0)
    else:
        log_p = jnp.where(signed < 0, jnp.log1p(-jnp.exp(log_p)), log_p)
    return PValues(statistic, *mask_invalid_result(~jnp.isnan(statistic), (jnp.exp(log_p), log_p)))


def _as_broadcastable(name: str, value: Data, statistic: Any) -> Any:
    array = as_float(name, value, statistic.dtype)
    try:
        np.broadcast_to(np.empty(array.shape, bool), statistic.shape)
    except ValueError:
        raise ValueError(f"{name} must broadcast to {statistic.shape}, got {array.shape}") from None
    return array


@partial(jax.jit, static_argnames="alternative")
def _compute_checked_z_pvalues(z: jax.Array, alternative: str) -> tuple[PValues, Checks]:
    checks = build_checks({"z contains NaN; drop those tests": z == z})
    return mask_invalid_result(
        checks.ok, compute_z_pvalues(replace_invalid_inputs(checks.ok, z), alternative)
    ), checks


@partial(jax.jit, static_argnames="alternative")
def _compute_checked_t_pvalues(
    t: jax.Array, df: jax.Array, alternative: str
) -> tuple[PValues, Checks]:
    checks = build_checks(
        {
            "t contains NaN; drop those tests": t == t,
            "df must be finite and positive": (df > 0) & (df < jnp.inf),
        }
    )
    return mask_invalid_result(
        checks.ok, compute_t_pvalues(*replace_invalid_inputs(checks.ok, (t, df), 1), alternative)
    ), checks


@partial(jax.jit, static_argnames="alternative")
def _compute_checked_r_pvalues(
    r: jax.Array, n: jax.Array, n_controls: jax.Array, alternative: str
) -> tuple[PValues, Checks]:
    df = n - 2 - n_controls
    checks = build_checks(
        {
            # Roundoff can take a computed correlation above 1.
            "r must be from -1 to 1": jnp.abs(r) <= 1 + 16 * jnp.finfo(r.dtype).eps,
            "n_controls must be non-negative": n_controls >= 0,
            "n must be finite and above n_controls + 2": (df > 0) & (df < jnp.inf),
        }
    )
    r, df = replace_invalid_inputs(checks.ok, r), replace_invalid_inputs(checks.ok, df, 1)
    tests = compute_t_pvalues(
        standardize_effect(r, safe_sqrt((1 - r) * (1 + r) / df)), df, alternative
    )
    return mask_invalid_result(checks.ok, tests._replace(statistic=r)), checks
