"""The graphical lasso, at one penalty or along a path."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from hdjax._core.failure import Checks, check_result
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import (
    Data,
    as_array,
    as_float,
    as_iteration_limit,
    as_option,
    as_optional,
    as_tolerance,
    check_columns,
)
from hdjax._core.matrices import as_square
from hdjax.graphs._glasso.fit import MAX_ITER, SOLVERS, SolverOptions, fit_graphical_lasso, fit_path
from hdjax.graphs._grid import Grid, as_grid, build_grid
from hdjax.graphs._results import GraphicalLassoPath, GraphicalLassoResult

CONVERGENCE_HINT = (
    "increase max_iter or tol; if lam is small and S nearly singular, increase lam or use float64"
)


@track_columns
def graphical_lasso(
    S: Data,
    lam: Data,
    *,
    init: Data = None,
    tol: Data = None,
    max_iter: int | jax.Array = MAX_ITER,
    solver: str = "auto",
) -> GraphicalLassoResult:
    """Minimise ``<S, K> - logdet K + sum(lam * |K[a, b]| for a != b)`` over precisions ``K``.

    A solution exists whenever ``lam > 0`` and ``S`` is semi-definite with a positive diagonal, so
    ``p > n`` is allowed. A problem with no solution raises ``ValueError``. Differentiable in ``S``
    and ``lam`` wherever the graph is locally constant.

    Args:
        S: A covariance or correlation matrix, shape ``(p, p)``; not the data.
        lam: A non-negative scalar, which is scikit-learn's ``alpha``, or shape ``(p, p)``. There 0
            leaves an edge unpenalised, ``inf`` forbids it, and the diagonal is ignored. To penalise
            the diagonal, add the penalty to that of ``S``.
        init: A precision to start from, shape ``(p, p)``.
        tol: The duality gap per variable to accept. By default the fit is exact to rounding error.
        max_iter: The maximum number of sweeps and steps.
        solver: ``"columns"``, one small Lasso per column, or ``"dual"``, projected gradient on the
            dual problem. Each falls back to a slower method if it stalls. ``"auto"`` is the first
            on CPU and the second elsewhere. Static.

    Example:
        >>> fit = hdjax.graphical_lasso([[1.0, 0.75], [0.75, 1.0]], 0.25)
        >>> fit.covariance.round(4).tolist(), bool(fit.adjacency[0, 1])
        ([[1.0, 0.5], [0.5, 1.0]], True)
    """
    check_columns(S=S, lam=lam, init=init)
    S, lam = as_square("S", S), as_array("lam", lam)
    if lam.shape not in ((), S.shape):
        hint = "; for several penalties use graphical_lasso_path" if lam.ndim == 1 else ""
        raise ValueError(f"lam must be a scalar or have shape {S.shape}, got {lam.shape}{hint}")
    lam, init = as_float("lam", lam, S.dtype), as_optional("init", init, S.dtype, S.shape)
    options = as_solver_options(tol, max_iter, S.dtype)
    solver = as_option("solver", solver, SOLVERS)
    result, checks = fit_graphical_lasso(S, lam, init, options, solver)
    return check_result(result, checks, hint=CONVERGENCE_HINT)


@track_columns
def graphical_lasso_path(
    S: Data,
    lams: Data = None,
    *,
    n_lams: int = 20,
    min_ratio: Data = None,
    tol: Data = None,
    max_iter: int | jax.Array = MAX_ITER,
    solver: str = "auto",
) -> GraphicalLassoPath:
    """``graphical_lasso`` at each of many penalties, each started from the next larger.

    Args:
        S: A covariance or correlation matrix, shape ``(p, p)``.
        lams: Shape ``(L,)``, in any order, which the result keeps. By default a geometric grid
            that decreases from ``hdjax.graphs.lam_max(S)``.
        n_lams: The length of the default grid. Static.
        min_ratio: The ratio of its last penalty to its first; by default 0.1.
        tol: As in ``graphical_lasso``.
        max_iter: As in ``graphical_lasso``, for each penalty.
        solver: As in ``graphical_lasso``.

    Example:
        >>> path = hdjax.graphical_lasso_path([[1.0, 0.75], [0.75, 1.0]], [0.25, 1.0])
        >>> path.covariance[:, 0, 1].round(4).tolist()
        [0.5, 0.0]
    """
    S = as_square("S", S)
    grid = as_grid(lams, n_lams, min_ratio, S.dtype)
    options = as_solver_options(tol, max_iter, S.dtype)
    result, checks = _fit_on_grid(S, grid, options, as_option("solver", solver, SOLVERS))
    return check_result(result, checks, hint=CONVERGENCE_HINT)


def as_solver_options(tol: Data, max_iter: Any, dtype: Any) -> SolverOptions:
    return SolverOptions(as_tolerance(tol, dtype), as_iteration_limit("max_iter", max_iter))


@partial(jax.jit, static_argnames="solver")
def _fit_on_grid(
    S: jax.Array, grid: Grid, options: SolverOptions, solver: str
) -> tuple[GraphicalLassoPath, Checks]:
    lams, checks = build_grid(S, grid)
    path, fit_checks = fit_path(S, lams, options, solver)
    return path, checks & Checks(jnp.all(fit_checks.passed, 0), fit_checks.messages)
