"""Standardised data, so that no result of inference depends on the user's units."""

from typing import NamedTuple

import jax

from hdjax._core.failure import Checks, replace_invalid_inputs
from hdjax._numerics.arithmetic import reduce_together, safe_divide, safe_sqrt
from hdjax._operators.moments import compute_checked_moments


class Standardized(NamedTuple):
    values: jax.Array  # columns of mean square 1; 0 for a constant column, or if a check fails
    scale: jax.Array  # the divisor of each column
    checks: Checks


def standardize_columns(name: str, array: jax.Array, fit_intercept: bool) -> Standardized:
    """Mask ``array`` by its own check only, so that a batch never copies a shared ``X``."""
    X = array.reshape(len(array), -1)
    moments, checks = compute_checked_moments(name, X, center=fit_intercept)
    scale = moments.unit * safe_sqrt(moments.variance)
    values = moments.get_deviations(replace_invalid_inputs(checks.ok, X)) * safe_divide(1, scale)
    return Standardized(values.reshape(array.shape), scale.reshape(array.shape[1:]), checks)


def count_nonconstant_columns(X: jax.Array) -> jax.Array:
    """Return the number of non-zero columns of a standardised ``X``, but at least 1."""
    return reduce_together([X.any(0)])[0].clip(1).astype(X.dtype)
