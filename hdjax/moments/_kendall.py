"""Kendall's tau."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hdjax._backends import get_backend, per_problem
from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
    require_finite,
)
from hdjax._core.inputs import Data, as_float
from hdjax._core.matrices import replace_invalid_matrix, scale_to_unit_diagonal
from hdjax.moments._pearson import CONSTANT_COLUMN_MESSAGE


@name_invalid_columns
def kendall_tau(X: Data) -> jax.Array:
    """Kendall's tau-b between the columns of ``X (n, p)``, as in SciPy.

    It is the concordant pairs of rows minus the discordant, over the geometric mean of the pairs
    that are not tied in each column. A constant column raises ``ValueError``. Time grows as
    ``p**2 n log n``. It depends only on ranks, so its derivative is zero and omits its jumps.

    Example:
        >>> round(float(hdjax.kendall_tau([[1, 1], [2, 3], [3, 2], [4, 4]])[0, 1]), 4)
        0.6667
    """
    return check_result(*compute_kendall_tau(as_ordered(X)))


def as_ordered(X: Data) -> Any:
    """Convert ``X (n, p)`` to floats: its ranks, if float32 would destroy its values."""
    return as_float("X", X, shape=("n", "p"), normalize=_rank_columns)


def _rank_columns(X: np.ndarray) -> np.ndarray:
    return np.column_stack([np.unique(column, return_inverse=True)[1] for column in X.T])


@jax.jit
def compute_kendall_tau(X: jax.Array) -> tuple[jax.Array, Checks]:
    checks = build_checks(require_finite(X=X) | {CONSTANT_COLUMN_MESSAGE: (X[0] != X).any(0)})
    scores = per_problem(_count_concordance)(replace_invalid_inputs(checks.ok, X))
    tau, _ = scale_to_unit_diagonal(replace_invalid_matrix(checks.ok, scores))
    return mask_invalid_result(checks.ok, jnp.clip(tau, -1, 1)), checks


def _count_concordance(X: jax.Array) -> jax.Array:
    return get_backend().count_concordance(X)
