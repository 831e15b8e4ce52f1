"""Least squares inside an l1 ball, as the Lasso whose solution has the ball's radius as norm."""

import jax
import jax.numpy as jnp

from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._solvers.convergence import Point, Solution
from hdjax._solvers.datafit import QuadraticDatafit
from hdjax._solvers.root_finding import RootStatus, ScaleEquation, find_penalty_scale
from hdjax.penalties.internal import BlockNorm


def solve_constrained(
    datafit: QuadraticDatafit,
    norm: BlockNorm,
    radius: jax.Array,
    start: Point,
    tol: jax.Array,
    max_iter: jax.Array,
) -> tuple[Solution, jax.Array]:
    """Minimise ``datafit`` subject to ``norm <= radius``. Also return the Lagrange multiplier.

    The other arguments are those of ``solve_working_set``.
    """

    def compute_residual(point: Point, _: jax.Array) -> jax.Array:
        return norm.value(point.coef) - radius

    def check_convergence(point: Point, lam: jax.Array) -> RootStatus:
        certificate = datafit.check_convergence(norm.scale(lam), point, tol)
        residual = compute_residual(point, lam)
        gap = certificate.gap + safe_divide(lam * jnp.abs(residual), datafit.null_loss)
        tolerance = jnp.where(residual > 0, 0, tol * radius) + 32 * get_epsilon(radius) * radius
        is_complementary = (jnp.abs(residual) <= tolerance) | ((lam == 0) & (residual < 0))
        converged = certificate.converged & is_complementary & ((gap <= tol) | (tol == 0))
        return RootStatus(gap, converged, should_abort=jnp.bool_(False))

    # By Cauchy-Schwarz, this bounds the gradient whatever the unpenalised columns fit.
    gradient_bound = jnp.sqrt(datafit.operator.gram_diagonal) * jnp.sqrt(2 * datafit.null_loss)
    max_lam = norm.lam_max(gradient_bound)
    initial_lam = jnp.minimum(norm.lam_max(start.negative_gradient), max_lam) / 2
    initial_lam = jnp.where(norm.value(start.coef) > radius, max_lam / 8, initial_lam)
    equation = ScaleEquation(
        compute_residual=compute_residual,
        check_convergence=check_convergence,
        power=1,
        initial_scale=jnp.where(radius > 0, initial_lam, max_lam),
        max_scale=max_lam,
        allows_zero=True,
    )
    solution, lam = find_penalty_scale(datafit, norm, start, equation, max_iter)
    # For a radius of zero, every lam from lam_max up is a multiplier. Return the smallest.
    return solution, jnp.where(radius > 0, lam, norm.lam_max(solution.point.negative_gradient))
