"""The square-root Lasso, as the Lasso whose penalty is scaled by its own noise level."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._solvers.convergence import Point, Solution, build_certificate
from hdjax._solvers.datafit import QuadraticDatafit
from hdjax._solvers.root_finding import RootStatus, ScaleEquation, find_penalty_scale
from hdjax.penalties.internal import BlockNorm

_MIN_NOISE_LEVEL = 300  # times eps times the null model's; a fit below it interpolates y


def get_noise_level(point: Point) -> jax.Array:
    """Return the residual's root mean square."""
    return jnp.sqrt(2 * point.loss)


def solve_square_root(
    datafit: QuadraticDatafit,
    penalty: BlockNorm,
    start: Point,
    tol: jax.Array,
    max_iter: jax.Array,
    is_plain_lasso: jax.Array | None,
) -> Solution:
    """Minimise the noise level plus an l1 ``penalty``, with the arguments of ``solve_working_set``.

    A fit that interpolates ``y`` is not converged, unless ``y`` is constant. If ``is_plain_lasso``
    is true the penalty's scale is fixed at 1, so that one compiled solver handles the Lasso too.
    """
    null_sigma = jnp.sqrt(2 * datafit.null_loss)

    def check_convergence(point: Point, scale: jax.Array) -> RootStatus:
        if is_plain_lasso is None:
            return check_square_root(point)
        return lax.cond(is_plain_lasso, partial(check_lasso, scale), check_square_root, point)

    def check_lasso(scale: jax.Array, point: Point) -> RootStatus:
        certificate = datafit.check_convergence(penalty, point, tol)
        return RootStatus(certificate.gap, certificate.converged, should_abort=scale == 1)

    def check_square_root(point: Point) -> RootStatus:
        sigma = get_noise_level(point)
        scaled = penalty.scale(sigma)
        roundoff_bound = datafit.check_convergence(scaled, point, jnp.zeros_like(tol)).kkt_tolerance
        dual_scale, penalty_gap = scaled.compute_dual_terms(
            point.coef, point.negative_gradient, roundoff_bound
        )
        gap = (1 - dual_scale) * sigma + penalty_gap / sigma
        gap = safe_divide(jnp.where(sigma > 0, gap, penalty.value(point.coef)), null_sigma)
        certificate = build_certificate(scaled, point, roundoff_bound, gap, tol)
        interpolates = sigma < _MIN_NOISE_LEVEL * get_epsilon(null_sigma) * null_sigma
        return RootStatus(gap, certificate.converged & ~interpolates, should_abort=interpolates)

    def compute_residual(point: Point, sigma: jax.Array) -> jax.Array:
        return 2 * point.loss - sigma**2

    # A start that interpolates y gives no estimate of the noise level.
    initial_scale = jnp.clip(get_noise_level(start), null_sigma / 100, null_sigma)
    if is_plain_lasso is not None:
        initial_scale = jnp.where(is_plain_lasso, 1, initial_scale)
    equation = ScaleEquation(
        compute_residual=compute_residual,
        check_convergence=check_convergence,
        power=2,
        initial_scale=initial_scale,
        max_scale=null_sigma,
        allows_zero=False,
    )
    return find_penalty_scale(datafit, penalty, start, equation, max_iter)[0]
