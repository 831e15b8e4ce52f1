"""The derivative of a Lasso whose penalty scale is the root of an equation in its own solution."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hdjax._backends import matmul
from hdjax._core.failure import replace_invalid_inputs
from hdjax._core.implicit import attach_implicit_derivative
from hdjax._numerics.arithmetic import safe_divide
from hdjax.regression._derivative import (
    CenteredModel,
    FitParams,
    Unknowns,
    compute_stationarity,
    solve_tangent,
)
from hdjax.regression._problem import Problem


class CoupledUnknowns(NamedTuple):
    fit: Unknowns
    penalty_scale: jax.Array  # the fit is the Lasso's at penalty_scale * lam


class CoupledParams(NamedTuple):
    fit: FitParams
    radius: jax.Array | None


# Zero at the solution. Its gradient in the fit must equal the derivative of compute_stationarity
# in penalty_scale, which holds if both are derivatives of one Lagrangian.
type ConstraintResidual = Callable[[CoupledUnknowns, CoupledParams], jax.Array]


def attach_coupled_derivative(
    constraint_residual: ConstraintResidual,
    problem: Problem,
    lam: jax.Array,
    model: CenteredModel,
    penalty_scale: jax.Array,
    ok: jax.Array,
    radius: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return ``coef``, the intercept and the scale as functions of the problem and ``radius``."""
    (coef, centered_intercept), penalty_scale = attach_implicit_derivative(
        partial(_compute_residuals, constraint_residual),
        partial(_solve_bordered_system, constraint_residual),
        CoupledUnknowns(Unknowns(model.coef, model.centered_intercept), penalty_scale),
        CoupledParams(FitParams(problem, lam, model.center, ok), radius),
    )
    intercept = centered_intercept - matmul(model.center, coef)
    return coef, intercept.reshape(problem.intercept_shape), penalty_scale


def _scale_lam(params: FitParams, penalty_scale: jax.Array) -> FitParams:
    # A scale of zero is locally constant.
    factor = jnp.where(penalty_scale > 0, penalty_scale, 0)
    return params._replace(lam=factor * replace_invalid_inputs(params.ok, params.lam))


def _compute_residuals(
    constraint_residual: ConstraintResidual, unknowns: CoupledUnknowns, params: CoupledParams
) -> CoupledUnknowns:
    fit, penalty_scale = unknowns
    return CoupledUnknowns(
        compute_stationarity(fit, _scale_lam(params.fit, penalty_scale)),
        jnp.where(penalty_scale > 0, constraint_residual(unknowns, params), penalty_scale),
    )


def _solve_bordered_system(
    constraint_residual: ConstraintResidual,
    rhs: CoupledUnknowns,
    unknowns: CoupledUnknowns,
    params: CoupledParams,
) -> CoupledUnknowns:
    """Invert the Lasso's Jacobian with one more row and column, by the Schur complement."""
    fit, penalty_scale = unknowns
    border, corner = jax.jvp(
        lambda scale: _compute_residuals(constraint_residual, CoupledUnknowns(fit, scale), params),
        (penalty_scale,),
        (jnp.ones_like(penalty_scale),),
    )[1]
    fit_params = _scale_lam(params.fit, penalty_scale)
    solutions = jax.vmap(lambda side: solve_tangent(side, fit, fit_params))(
        jax.tree.map(lambda *sides: jnp.stack(sides), rhs.fit, border)
    )
    rhs_term, border_term = matmul(solutions.coef, border.coef)
    scale_tangent = safe_divide(rhs.penalty_scale - rhs_term, corner - border_term)
    fit_tangent = jax.tree.map(lambda pair: pair[0] - scale_tangent * pair[1], solutions)
    return CoupledUnknowns(fit_tangent, scale_tangent)
