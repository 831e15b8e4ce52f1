"""One Lasso for each node, on the correlation matrix. Row ``i`` of ``coef`` predicts node ``i``.

On CPU, coordinate descent converges for most nodes before the working-set solver would have built
its first Gram matrix, so that solver is only the fallback.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends import get_backend, per_problem
from hdjax._core.matrices import scale_to_unit_diagonal
from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._numerics.control_flow import apply_if
from hdjax._numerics.indexing import get_at, set_at
from hdjax._operators import GramOperator
from hdjax._solvers import tangent
from hdjax._solvers.datafit import GramLeastSquares
from hdjax._solvers.working_set import solve_working_set
from hdjax.graphs import _rows as rows
from hdjax.penalties.internal import L1Norm

_MAX_DESCENT_RUNS = 3  # each recomputes the gradient, which clears the accumulated roundoff
_MAX_BATCH_ELEMENTS = 2**27  # of the Gram matrices that an accelerator stores at once


class _NodeFit(NamedTuple):
    coef: jax.Array
    gap: jax.Array
    n_iter: jax.Array
    converged: jax.Array


class _CorrelationOperator(GramOperator):
    @property
    def gram_diagonal(self) -> jax.Array:
        return jnp.ones_like(self.gram[0])


def solve_regressions(
    S: jax.Array, lam: jax.Array, init: jax.Array | None, tol: jax.Array, max_iter: jax.Array
) -> tuple[jax.Array, ...]:
    """Return ``coef``, the largest ``gap`` and ``n_iter``, and whether all nodes converged."""

    def fit_node(shared: Any, node: jax.Array) -> _NodeFit:
        correlation, scale, lam, init, tol, max_iter = shared
        datafit, penalty = _build_node_problem(correlation, lam, scale, node)
        coef_scale = scale / get_at(scale, node)
        coef = jnp.zeros_like(scale) if init is None else get_at(init, node) / coef_scale
        fit = _NodeFit(coef, jnp.full_like(lam, jnp.inf), jnp.int32(0), jnp.bool_(False))

        def run_working_set(fit: _NodeFit) -> _NodeFit:
            start = datafit.start_at(fit.coef)
            point, gap, n_iter, converged = solve_working_set(
                datafit, penalty, start, tol, max_iter - fit.n_iter
            )
            return _NodeFit(point.coef, gap, fit.n_iter + n_iter, converged)

        if get_backend().algorithms.nodewise_lasso == "coordinate_descent":
            fit = _fit_by_coordinate_descent(datafit, penalty, fit, tol, max_iter)
            fit = apply_if(~fit.converged, run_working_set, fit)
        else:
            fit = run_working_set(fit)
        return fit._replace(coef=fit.coef * coef_scale)

    fits = _map_nodes(fit_node, (*scale_to_unit_diagonal(S), lam, init, tol, max_iter))
    return fits.coef, fits.gap.max(), fits.n_iter.max(), fits.converged.all()


def solve_tangent(S: jax.Array, lam: jax.Array, coef: jax.Array, rhs: jax.Array) -> jax.Array:
    """Solve each node's Hessian system on its support, for that node's row of ``rhs``."""

    def solve_node_system(shared: Any, node: jax.Array) -> jax.Array:
        correlation, scale, lam, coef, rhs = shared
        datafit, penalty = _build_node_problem(correlation, lam, scale, node)
        node_coef = get_at(coef, node)
        node_rhs = jnp.where(penalty.generalized_support(node_coef), get_at(rhs, node) * scale, 0)

        def solve_directly(_: jax.Array) -> jax.Array:
            return tangent.solve_on_support(datafit.operator, penalty, node_coef, node_rhs)

        def solve_iteratively() -> tuple[jax.Array, jax.Array]:
            norm = rows.dot(node_rhs, jnp.sign(node_rhs))
            support = rows.find_indices(penalty.generalized_support(node_coef))
            zeros = jnp.zeros_like(node_rhs)
            start = rows.DescentPoint(zeros, node_rhs * safe_divide(1, norm), norm)
            tolerance = jnp.full_like(norm, get_epsilon(norm) ** 1.8)
            point = rows.run_coordinate_descent(
                correlation, None, support, start, tolerance, _get_max_steps(len(correlation))
            )
            return point.coef * norm, jnp.isnan(point.error)

        if get_backend().algorithms.nodewise_lasso == "working_set":
            return solve_directly(node_rhs) * scale
        solution, has_failed = get_backend().compile_as_single_call(solve_iteratively)
        return apply_if(has_failed, solve_directly, solution) * scale

    return _map_nodes(solve_node_system, (*scale_to_unit_diagonal(S), lam, coef, rhs))


def _build_node_problem(
    correlation: jax.Array, lam: jax.Array, scale: jax.Array, node: jax.Array
) -> tuple[GramLeastSquares, L1Norm]:
    allowed = set_at(jnp.ones(len(correlation), bool), node, False)
    datafit = GramLeastSquares(
        _CorrelationOperator(correlation), get_at(correlation, node), jnp.full_like(lam, 0.5)
    )
    return datafit, L1Norm(lam * get_at(scale, node) * scale, allowed, None)


def _fit_by_coordinate_descent(
    datafit: GramLeastSquares, penalty: L1Norm, start: _NodeFit, tol: jax.Array, max_iter: jax.Array
) -> _NodeFit:
    gram, target = datafit.operator.gram_block(None), datafit.correlation
    threshold = jnp.where(penalty.allowed, penalty.threshold, jnp.inf)
    tolerance, max_steps = (tol * penalty.threshold[0] / 2) ** 2, _get_max_steps(len(gram))
    max_runs = jnp.minimum(_MAX_DESCENT_RUNS, max_iter)

    def run_descent(fit: _NodeFit) -> _NodeFit:
        coef, _, error = rows.solve_lasso(
            gram, target, threshold, fit.coef, fit.coef != 0, tolerance, max_steps
        )
        point = datafit.evaluate(coef, rows.combine_rows(coef, rows.find_indices(coef != 0), gram))
        certificate = datafit.check_convergence(penalty, point, tol)
        n_iter = jnp.where(jnp.isnan(error), max_runs, fit.n_iter + 1)
        return _NodeFit(coef, certificate.gap, n_iter, certificate.converged)

    return lax.while_loop(lambda fit: ~fit.converged & (fit.n_iter < max_runs), run_descent, start)


def _get_max_steps(p: int) -> int:
    """Return the number of coordinate steps that cost as much as the working-set solver."""
    return 2000 + 20 * p


def _map_nodes[Result](
    function: Callable[[Any, jax.Array], Result], shared: tuple[Any, ...]
) -> Result:
    """Stack ``function(shared, node)``. ``shared`` has all traced arrays, a matrix first."""
    p = len(shared[0])
    nodes = jnp.arange(p, dtype=np.uint32)
    # The nested per_problem lowers the batch size further if S is batched too.
    batch_size = min(p, max(1, _MAX_BATCH_ELEMENTS // p**2))
    return get_backend().map_batch(partial(per_problem(function), shared), nodes, batch_size)
