"""The penalties of a path."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.inputs import Data, as_float, as_scalar, as_static_int
from hdjax._core.matrices import (
    as_square,
    build_off_diagonal_mask,
    check_covariance,
    replace_invalid_matrix,
)
from hdjax.regression.internal import Grid


@name_invalid_columns
def lam_max(S: Data) -> jax.Array:
    """The smallest ``lam`` at which the graphical lasso, or neighbourhood selection, has no edge.

    It is the largest entry of ``|S|`` off the diagonal.

    Example:
        >>> float(hdjax.graphs.lam_max([[1.0, -0.5], [-0.5, 1.0]]))
        0.5
    """
    return check_result(*_compute_lam_max(as_square("S", S)))


def as_grid(lams: Data, n_lams: int, min_ratio: Data, dtype: Any) -> Grid:
    if lams is None:
        ratio = as_scalar("min_ratio", 0.1 if min_ratio is None else min_ratio, dtype)
        return Grid(None, ratio, as_static_int("n_lams", n_lams))
    if min_ratio is not None:
        raise ValueError("pass lams or min_ratio, not both: min_ratio defines the default grid")
    lams = as_float("lams", lams, dtype, ("L",))
    return Grid(lams, None, len(lams))


def build_grid(S: jax.Array, grid: Grid) -> tuple[jax.Array, Checks]:
    """Return the penalties, which are NaN if a check fails."""
    largest_lam, checks = _compute_lam_max(S)
    if grid.min_ratio is None:
        lams = jnp.asarray(grid.lams)
        checks &= build_checks({"lams must be non-negative, and not NaN": lams >= 0})
        return mask_invalid_result(checks.ok, lams), checks
    in_range = (grid.min_ratio > 0) & (grid.min_ratio <= 1)
    checks &= build_checks({"min_ratio must be above 0 and at most 1": in_range})
    largest_lam, ratio = replace_invalid_inputs(checks.ok, (largest_lam, grid.min_ratio), 1)
    lams = largest_lam * ratio ** np.linspace(0, 1, grid.length, dtype=S.dtype)
    return mask_invalid_result(checks.ok, lams), checks


@jax.jit
def _compute_lam_max(S: jax.Array) -> tuple[jax.Array, Checks]:
    checks = check_covariance("S", S)
    largest_lam = jnp.where(
        build_off_diagonal_mask(len(S)), jnp.abs(replace_invalid_matrix(checks.ok, S)), 0
    ).max()
    return mask_invalid_result(checks.ok, largest_lam), checks
