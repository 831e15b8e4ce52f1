"""The relaxed fit: a blend of a penalised fit and the unpenalised refit on its support."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._core.failure import Checks, build_checks, mask_invalid_result, replace_invalid_inputs
from hdjax.losses import Loss
from hdjax.penalties import L1
from hdjax.regression._fit import SolverOptions, get_convergence_hint
from hdjax.regression._glm_problem import fit_builtin_penalty
from hdjax.regression._glm_solvers import fit_glm_problem
from hdjax.regression._path import fit_gauss_path
from hdjax.regression._problem import Problem
from hdjax.regression._result import GLMResult


@jax.jit
def fit_relaxed_problem(
    problem: Problem, lam: jax.Array, blend: jax.Array, options: SolverOptions
) -> tuple[GLMResult, Checks]:
    """Return the relaxed fit of a converted problem, and the checks on its values."""
    fit, checks = fit_glm_problem(problem, lam, options)
    checks &= check_blend(blend)
    return blend_fits(fit, _refit_support(problem, options, fit), blend, checks.ok), checks


def refit_path(
    problem: Problem, lams: jax.Array, options: SolverOptions, fits: GLMResult
) -> GLMResult:
    """Return the unpenalised refits of ``fits``, with diagnostics that cover both stages."""
    is_least_squares = problem.is_block_norm_problem and problem.loss.is_least_squares
    if is_least_squares and problem.bind_penalty(lams[0]).is_polyhedral:
        return fit_gauss_path(problem, lams, options)[0]
    return jax.vmap(partial(_refit_support, problem, options))(fits)


def check_blend(blend: jax.Array) -> Checks:
    """Return the check on one blend or several."""
    return build_checks({"blend must be from 0 to 1": (blend >= 0) & (blend <= 1)})


def blend_fits(fit: GLMResult, refit: GLMResult, blend: jax.Array, ok: jax.Array) -> GLMResult:
    """Return ``blend * fit + (1 - blend) * refit``. At 1 the refit need not have converged."""
    blend, ends = replace_invalid_inputs(ok, (blend, (fit[:2], refit[:2])))
    coef, intercept = jax.tree.map(partial(interpolate_arrays, 1 - blend), *ends)
    gap, n_iter, converged = jax.tree.map(partial(jnp.where, blend == 1), fit[2:5], refit[2:5])
    return mask_invalid_result(ok, GLMResult(coef, intercept, gap, n_iter, converged, fit.loss))


def interpolate_arrays(fraction: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
    """Interpolate linearly. The result is exact at both ends, and never leaves the interval."""
    step = stop - start
    return jnp.where(fraction < 0.5, start + fraction * step, stop - (1 - fraction) * step)


def get_relaxed_hint(loss: Loss, blend: jax.Array | None) -> str:
    """Return ``get_convergence_hint`` for a fit that may be relaxed."""
    hint = get_convergence_hint(loss)
    if blend is None or not loss.convergence_hint:
        return hint
    return f"blend < 1 leaves the selected columns unpenalised, so raise lam; {hint}"


def _refit_support(problem: Problem, options: SolverOptions, fit: GLMResult) -> GLMResult:
    """Minimise the loss, within the bounds, on the columns that have a non-zero coefficient."""
    coef, one = lax.stop_gradient(fit.coef), jnp.ones((), fit.coef.dtype)
    is_selected = (coef != 0).reshape(len(coef), -1).any(1)
    restricted = dataclasses.replace(
        problem, penalty=L1(), penalty_weight=jnp.where(is_selected, 0, one * jnp.inf)
    )
    refit, _ = fit_builtin_penalty(restricted, one, options._replace(init=coef))
    return refit._replace(
        gap=jnp.maximum(fit.gap, refit.gap),
        n_iter=fit.n_iter + refit.n_iter,
        converged=fit.converged & refit.converged,
    )
