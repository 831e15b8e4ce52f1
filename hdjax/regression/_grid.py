"""Grids of penalties: the user's, or a geometric one down from ``lam_max``."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from hdjax._core.failure import (
    Checks,
    build_checks,
    mask_invalid_result,
    replace_invalid_inputs,
    require_non_negative,
)
from hdjax._core.inputs import Data, as_float, as_scalar, as_static_int
from hdjax.regression._lam_max import compute_lam_max
from hdjax.regression._problem import Problem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    lams: jax.Array | None  # None for the default grid
    min_ratio: jax.Array | None
    length: int = dataclasses.field(metadata={"static": True})


def as_grid(problem: Problem, lams: Data, n_lams: int, min_ratio: Data) -> Grid:
    """Convert the arguments that describe a grid."""
    (n, p), dtype = problem.features.X.shape, problem.y.dtype
    if lams is not None:
        if min_ratio is not None:
            raise ValueError("pass lams or min_ratio, not both: min_ratio defines the default grid")
        lams = as_float("lams", lams, dtype, ("L",))
        return Grid(lams, None, len(lams))
    if min_ratio is None:
        min_ratio = 1e-4 if n > p else 1e-2
    return Grid(None, as_scalar("min_ratio", min_ratio, dtype), as_static_int("n_lams", n_lams))


def build_grid(problem: Problem, grid: Grid, power: int = 1) -> tuple[jax.Array, Checks]:
    """Return the penalties, or NaN for invalid input. A default grid is raised to ``power``."""
    if grid.min_ratio is None:
        checks = build_checks(require_non_negative(lams=grid.lams))
        return mask_invalid_result(checks.ok, jnp.asarray(grid.lams)), checks
    largest_lam, checks = compute_lam_max(
        dataclasses.replace(problem, penalty=problem.penalty.get_grid_penalty())
    )
    is_in_range = (grid.min_ratio > 0) & (grid.min_ratio <= 1)
    checks &= build_checks({"min_ratio must be above 0 and at most 1": is_in_range})
    largest_lam, min_ratio = replace_invalid_inputs(checks.ok, (largest_lam, grid.min_ratio), 1)
    exponents = np.linspace(0, 1, grid.length, dtype=largest_lam.dtype)
    lams = jnp.where(largest_lam > 0, largest_lam, 1) * min_ratio**exponents
    return mask_invalid_result(checks.ok, lams**power), checks
