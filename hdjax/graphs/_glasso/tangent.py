"""The linear system of the derivative: ``W @ X @ W = rhs`` on the support, and ``X = 0`` off it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from hdjax._backends import get_backend, matmul
from hdjax._numerics.arithmetic import safe_divide
from hdjax._numerics.control_flow import apply_if
from hdjax._numerics.indexing import get_at
from hdjax.graphs import _rows as rows
from hdjax.graphs._glasso.duality_gap import StoppingCriteria
from hdjax.graphs._glasso.sweeps import (
    MAX_STEPS_PER_VARIABLE,
    OVERRELAXATION,
    MatrixPair,
    SweepStats,
    run_sweeps,
)

_MAX_SWEEPS = 1000


def solve_tangent_system(
    W: jax.Array, K: jax.Array, support: jax.Array, rhs: jax.Array, criteria: StoppingCriteria
) -> jax.Array:
    """Solve for the symmetric part of ``rhs``, to the accuracy that ``criteria`` set for the fit.

    The dense algorithm is conjugate gradients. The sparse one sweeps over the columns, at the rate
    of column descent, and continues with conjugate gradients if the sweeps do not converge.
    """
    backend = get_backend()
    scale = 1 / jnp.sqrt(jnp.diagonal(W))
    scale = scale[:, None] * scale
    W, K, rhs = W * scale, K / scale, jnp.where(support, backend.symmetrize(rhs) * scale, 0)
    rhs_norm = matmul(jnp.abs(rhs), jnp.ones_like(rhs[0])).mean()
    rhs *= safe_divide(1, rhs_norm)

    def apply_congruence(matrix: jax.Array, X: jax.Array) -> jax.Array:
        return jnp.where(support, backend.symmetrize(matmul(matrix, matmul(X, matrix))), 0)

    def run_conjugate_gradients(X: jax.Array) -> jax.Array:
        matvec, preconditioner = partial(apply_congruence, W), partial(apply_congruence, K)
        tol = jnp.sqrt(criteria.target_gap)
        return cg(matvec, rhs, X, tol=tol, maxiter=200 + 10 * len(W), M=preconditioner)[0]

    X = jnp.zeros_like(rhs)
    if backend.algorithms.graphical_lasso_tangent == "dense":
        return run_conjugate_gradients(X) * scale * rhs_norm
    (_, X), stats = run_sweeps(
        partial(_update_row, W, K, support),
        MatrixPair(rhs, X),
        SweepStats.from_estimate(jnp.ones_like(rhs_norm) / 10),
        criteria.target_gap / 100,
        jnp.int32(_MAX_SWEEPS),
    )
    X = jnp.where(jnp.isfinite(stats.change), backend.symmetrize(X), 0)
    converged = stats.predicted_change <= criteria.acceptable_gap
    return apply_if(~converged, run_conjugate_gradients, X) * scale * rhs_norm


def _update_row(
    W: jax.Array,
    K: jax.Array,
    support: jax.Array,
    matrices: MatrixPair,
    j: jax.Array,
    stats: SweepStats,
) -> tuple[MatrixPair, jax.Array]:
    """Solve row ``j`` of ``K @ D = X @ W``; ``D`` is ``rhs`` on the support and unknown off it."""
    D, X = matrices
    precision_row, support_row, x = get_at(K, j), get_at(support, j), get_at(X, j)
    indices = rows.find_indices(support_row)
    residual = rows.combine_rows(precision_row, indices, D) - rows.combine_rows(x, indices, W)
    start = rows.DescentPoint(x, residual, stats.min_change)
    tolerance, max_steps = stats.min_change / 40, MAX_STEPS_PER_VARIABLE * len(x)
    x, residual, error = rows.run_coordinate_descent(W, None, indices, start, tolerance, max_steps)
    step = residual * (-1 / get_at(precision_row, j))
    new_rows = MatrixPair(get_at(D, j) + jnp.where(support_row, 0, OVERRELAXATION * step), x)
    return new_rows, rows.dot(step, step) + error
