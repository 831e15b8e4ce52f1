"""All the neighbourhoods as one group Lasso, whose coefficients are a flattened ``(p, p)`` matrix.

Row ``a`` of that matrix predicts variable ``a``, and each entry shares a group with its transpose.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul
from hdjax._core.matrices import build_off_diagonal_mask
from hdjax._numerics.arithmetic import get_epsilon, reduce_together, safe_divide, safe_sqrt
from hdjax._operators import GramOperator
from hdjax._solvers import hessian
from hdjax._solvers.convergence import Certificate, Point, build_certificate
from hdjax._solvers.datafit import GramLeastSquares
from hdjax._solvers.subproblem import SubproblemData, solve_exactly
from hdjax.penalties.internal import GroupNorm

_MAX_OUTER_ITER = 30
_INITIAL_DAMPING, _DAMPING_DECAY = 0.1, 0.1
_MAX_CG_TOL = 0.03  # the relative residual that a Newton step may leave


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _PairNorm(GroupNorm):
    def sum_by_block(self, values: jax.Array) -> jax.Array:
        matrix = values.reshape(-1, math.isqrt(len(values)))
        return (matrix + matrix.T).ravel()

    def get_norms(self, values: jax.Array) -> jax.Array:
        return safe_sqrt(self.sum_by_block(values * values))


class _BlockDiagonalOperator(GramOperator):
    """The stacked regressions. Their Gram matrix is ``p`` copies of ``gram``, and is not formed."""

    @property
    def shape(self) -> tuple[int, int]:
        # The row count only sets the step limit of conjugate gradients, so it is capped.
        return max(len(self.gram), min(self.gram.size, 600)), self.gram.size

    @property
    def gram_diagonal(self) -> jax.Array:
        return jnp.tile(jnp.diagonal(self.gram), len(self.gram))

    def matvec(self, coef: jax.Array) -> jax.Array:
        return matmul(coef.reshape(self.gram.shape), self.gram).ravel()


class _PairedState(NamedTuple):
    point: Point
    certificate: Certificate
    n_iter: jax.Array
    outer_iter: jax.Array


def build_pair_penalty(lam: jax.Array, p: int) -> GroupNorm:
    """Return ``sqrt(2) * lam`` times the sum of the norms of the off-diagonal pairs."""
    index = jnp.arange(p * p).reshape(p, p)
    threshold, labels = jnp.full(p * p, math.sqrt(2) * lam), jnp.minimum(index, index.T).ravel()
    return _PairNorm(threshold, build_off_diagonal_mask(p).ravel(), None, labels)


def solve_regressions(
    S: jax.Array, lam: jax.Array, init: jax.Array | None, tol: jax.Array, max_iter: jax.Array
) -> tuple[jax.Array, ...]:
    """Return the coefficients ``(p, p)``, the gap, ``n_iter`` and ``converged``."""
    operator, penalty = _BlockDiagonalOperator(S), build_pair_penalty(lam, len(S))
    datafit = GramLeastSquares(operator, S.ravel(), jnp.trace(S) / 2)
    # A small penalty determines the solution only through an equally small part of the residual.
    cg_tol = jnp.minimum(_MAX_CG_TOL, lam / reduce_together(maxima=[jnp.diagonal(S)])[0])

    def run_outer_iteration(state: _PairedState) -> _PairedState:
        point, certificate, n_iter, outer_iter = state
        # A decaying ridge around the last point keeps Newton steps short on a singular S.
        damping = _INITIAL_DAMPING * (_DAMPING_DECAY**outer_iter).astype(S.dtype)
        ridge = damping * jnp.minimum(operator.gram_diagonal, lam)
        relaxation = jnp.clip(1e-5 * certificate.max_kkt_ratio, 1, 1 / get_epsilon(S))
        tolerance = certificate.kkt_tolerance * relaxation
        coef, inner_iter = solve_exactly(
            hessian.from_operator(get_backend(), operator, ridge, tol=cg_tol),
            SubproblemData(penalty, point.coef, point.negative_gradient, tolerance),
            jnp.bool_(True),
            max_iter - n_iter,
        )
        point = datafit.start_at(coef)
        certificate = _check_convergence(S, penalty, point, tol)
        return _PairedState(point, certificate, n_iter + inner_iter, outer_iter + 1)

    def should_continue(state: _PairedState) -> jax.Array:
        can_continue = (state.n_iter < max_iter) & (state.outer_iter < _MAX_OUTER_ITER)
        return can_continue & ~state.certificate.converged

    start, zero = datafit.start_at(None if init is None else init.ravel()), jnp.int32(0)
    first = _PairedState(start, _check_convergence(S, penalty, start, tol), zero, zero)
    point, certificate, n_iter, _ = lax.while_loop(should_continue, run_outer_iteration, first)
    return point.coef.reshape(S.shape), certificate.gap, n_iter, certificate.converged


def solve_tangent(S: jax.Array, lam: jax.Array, coef: jax.Array, rhs: jax.Array) -> jax.Array:
    """Invert the objective's Hessian on the support of ``coef``."""
    penalty, flat_coef = build_pair_penalty(lam, len(S)), coef.ravel()
    support = penalty.generalized_support(flat_coef)
    # Conjugate gradients square these numbers, which must stay in range.
    rhs = jnp.where(support.reshape(S.shape), rhs, 0)
    scale = (jnp.abs(rhs) * lax.rsqrt(jnp.diagonal(S))).max()
    curvature = hessian.from_operator(get_backend(), _BlockDiagonalOperator(S), None)
    result = curvature.solve(penalty, flat_coef, support, safe_divide(rhs, scale).ravel())
    return scale * result.solution.reshape(S.shape)


def _check_convergence(
    S: jax.Array, penalty: GroupNorm, point: Point, tol: jax.Array
) -> Certificate:
    """Bound roundoff by regression, so that large variables do not loosen other tests."""
    variance = jnp.diagonal(S)
    squared_terms = variance + matmul(point.coef.reshape(S.shape) ** 2, variance)
    magnitude = (jnp.sqrt(squared_terms)[:, None] * jnp.sqrt(variance)).ravel() + penalty.threshold
    roundoff_bound = 2 * get_epsilon(S) * penalty.sum_by_block(magnitude)
    dual_scale, penalty_gap = penalty.compute_dual_terms(
        point.coef, point.negative_gradient, roundoff_bound
    )
    gap = safe_divide((1 - dual_scale) ** 2 * point.loss + penalty_gap, variance.sum() / 2)
    return build_certificate(penalty, point, roundoff_bound, gap, tol)
