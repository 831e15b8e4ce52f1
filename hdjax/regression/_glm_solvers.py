"""The fit and the path of any problem, by the fastest solver that applies."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._core.failure import Checks, build_checks, require_non_negative
from hdjax._numerics.sharding import get_mesh_axes, mark_varying
from hdjax.regression._fit import SolverOptions
from hdjax.regression._general_fit import fit_general_problem
from hdjax.regression._glm_lam_max import compute_glm_lam_max
from hdjax.regression._glm_problem import fit_builtin_penalty
from hdjax.regression._path import fit_path
from hdjax.regression._problem import Problem
from hdjax.regression._result import GLMResult
from hdjax.regression._splitting_fit import fit_splitting_path

_CONTINUATION_LENGTH = 16  # of the penalties that lead to a user's non-convex fit
_MIN_CONTINUATION_RATIO = 1e-4


def fit_glm_problem(
    problem: Problem, lam: jax.Array, options: SolverOptions
) -> tuple[GLMResult, Checks]:
    """Return the fit of a converted problem, and the checks on its values."""
    if problem.penalty.has_splitting:
        return fit_builtin_penalty(problem, lam, options)
    if problem.penalty.is_convex or options.init is not None:
        return fit_general_problem(problem, lam, options)
    return _fit_by_continuation(problem, lam, options)


def fit_glm_problem_path(
    problem: Problem, lams: jax.Array, options: SolverOptions
) -> tuple[GLMResult, Checks]:
    """Return the fits at ``lams``, stacked. Each starts from that at the next larger penalty."""
    if problem.is_block_norm_problem:
        return fit_path(problem, lams, options)
    if problem.penalty.has_splitting:
        return fit_splitting_path(problem, lams, options)
    fits, checks = _fit_general_path(problem, lams, options)
    return fits, build_checks(require_non_negative(lams=lams)) & checks


@jax.jit
def _fit_by_continuation(
    problem: Problem, lam: jax.Array, options: SolverOptions
) -> tuple[GLMResult, Checks]:
    fits, checks = _fit_general_path(problem, lam[None], options)
    return jax.tree.map(lambda rows: rows[0], fits), checks


def _fit_general_path(
    problem: Problem, lams: jax.Array, options: SolverOptions
) -> tuple[GLMResult, Checks]:
    """Fit a penalty that has only ``value`` and ``prox`` at each of ``lams``."""
    order = jnp.argsort(-lams)
    decreasing, prefix_length = lams[order], 0
    if not problem.penalty.is_convex:
        first = lax.stop_gradient(decreasing[0])
        largest = jnp.fmax(compute_glm_lam_max(lax.stop_gradient(problem))[0], first)
        ratio = jnp.fmax(first / largest, _MIN_CONTINUATION_RATIO)
        prefix_length = _CONTINUATION_LENGTH
        exponents = jnp.arange(prefix_length, dtype=lams.dtype) / prefix_length
        decreasing = jnp.concatenate([largest * ratio**exponents, decreasing])

    def fit_row(init: jax.Array, lam: jax.Array) -> tuple[jax.Array, Any]:
        fit, checks = fit_general_problem(problem, lam, options._replace(init=init))
        return jnp.where(jnp.isfinite(fit.coef), lax.stop_gradient(fit.coef), 0), (fit, checks)

    zeros = mark_varying(jnp.zeros(problem.coef_shape, lams.dtype), get_mesh_axes((problem, lams)))
    fits, checks = lax.scan(fit_row, zeros, decreasing)[1]
    rank = prefix_length + jnp.argsort(order)
    return jax.tree.map(lambda rows: rows[rank], fits), Checks(
        checks.passed.all(0), checks.messages
    )
