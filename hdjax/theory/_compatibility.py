"""The compatibility constant of a design, with a certificate."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends import matmul, per_problem
from hdjax._core.diagnosis import name_invalid_columns
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    is_traced,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.inputs import Data, as_array, as_float, as_iteration_limit, check_columns
from hdjax._core.results import with_summary_repr
from hdjax._numerics.arithmetic import get_epsilon, safe_divide
from hdjax._numerics.fista import run_fista
from hdjax.prox.internal import project_onto_l1_ball

MAX_EXACT_SUPPORT = 12
_CONE_RADIUS = 5.0


@with_summary_repr
class Compatibility(NamedTuple):
    """An interval that contains the squared compatibility constant.

    Attributes:
        lower: A certified lower bound: the value to use in ``lasso_oracle_bound``.
        upper: An upper bound, attained by a vector of the cone. It gives no Lasso guarantee.
        exact: Whether the two agree: to 4e-4 of the support's mean square in float32, and to 2e-8
            in float64.
    """

    lower: jax.Array
    upper: jax.Array
    exact: jax.Array


@name_invalid_columns
def compatibility(X: Data, support: Data, *, max_iter: int | jax.Array = 2000) -> Compatibility:
    """The least ``s * |X @ u|^2 / (n * |u[S]|_1^2)`` with ``|u[~S]|_1 <= 5 * |u[S]|_1``.

    For a support ``S`` of ``s <= 12`` columns the value is exact: one convex programme for each of
    ``2**(s - 1)`` sign patterns, each with a dual certificate. For a larger one it is a lower bound
    from the least eigenvalue and the coherence, which is often 0 if ``p > n``. The derivative is
    zero.

    Args:
        X: Design, shape ``(n, p)``, as the Lasso uses it: centre it if the fit has an intercept.
        support: A boolean mask of shape ``(p,)``, or distinct column indices. Indices may be
            traced; a mask sets ``s`` and so must be concrete.
        max_iter: The maximum number of blocks of proximal-gradient steps for each pattern. If it is
            reached, the interval is still valid and ``exact`` is false.

    Example:
        >>> kappa = hdjax.theory.compatibility(2 * jnp.eye(4), [0, 2])
        >>> round(float(kappa.lower), 3), bool(kappa.exact)
        (1.0, True)
    """
    if as_array("support", support).dtype == bool:
        check_columns(X=X, support=support)
    X, support = as_float("X", X, shape=("n", "p")), as_array("support", support)
    if support.dtype == bool:
        if is_traced(support):
            raise TypeError("a mask for support must be concrete; pass column indices instead")
        if support.shape != X.shape[1:]:
            raise ValueError(
                f"a mask for support must have shape {X.shape[1:]}, got {support.shape}"
            )
        support = np.flatnonzero(support)
    if support.ndim != 1 or not 0 < support.size <= X.shape[1] or support.dtype.kind not in "iu":
        raise ValueError("support must be a boolean mask or integer indices, with 1 to p columns")
    return check_result(
        *_compute_compatibility(
            X, support.astype(np.int32), as_iteration_limit("max_iter", max_iter)
        )
    )


@jax.jit
def _compute_compatibility(
    X: jax.Array, support: jax.Array, max_iter: jax.Array
) -> tuple[Compatibility, Checks]:
    (n, p), s = X.shape, len(support)
    support_mask = (support[:, None] == jnp.arange(p)).any(0)
    message = f"X contains NaN or infinity, or values whose squares overflow {X.dtype}"
    checks = build_checks(
        {
            message: jnp.isfinite((X * X).sum()),
            "support must hold distinct indices from 0 to p - 1": support_mask.sum() == s,
        }
    )
    X = replace_invalid_inputs(checks.ok, lax.stop_gradient(X))[:, jnp.argsort(~support_mask)]
    mean_square = (X[:, :s] ** 2).mean()
    scaled = safe_divide(X, jnp.sqrt(n * mean_square))
    lower, upper = per_problem(partial(_bound_compatibility, s))(scaled, max_iter)
    exact = upper - lower <= _get_tolerance(X)
    result = Compatibility(mean_square * lower, mean_square * upper, exact)
    return mask_invalid_result(checks.ok, result), checks


def _get_tolerance(X: jax.Array) -> float:
    return get_epsilon(X) ** 0.5


def _bound_compatibility(s: int, X: jax.Array, max_iter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return bounds for the Gram matrix ``X.T @ X``, whose first ``s`` columns are the support."""
    n, p = X.shape
    gram = matmul(X.T, X) if p <= n else None
    rows = matmul(X[:, :s].T, X)
    coherence = jnp.abs(jnp.where(jnp.eye(s, p, dtype=bool), 0, rows)).max()
    lower = jnp.maximum(jnp.diagonal(rows).min() - (2 * _CONE_RADIUS + 1) * s * coherence, 0)
    upper = jnp.maximum(rows[:, :s].sum() / s, 0)
    if s <= MAX_EXACT_SUPPORT:
        certified, upper = _minimize_over_signs(s, X, gram, upper, max_iter)
        lower = jnp.maximum(lower, certified)
    elif gram is not None:
        spectrum = jnp.linalg.eigvalsh(gram)
        lower = jnp.maximum(lower, spectrum[0] - 8 * get_epsilon(X) * spectrum[-1])
    return jnp.minimum(lower, upper), upper


def _minimize_over_signs(
    s: int, X: jax.Array, gram: jax.Array | None, upper: jax.Array, max_iter: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Solve each pattern's programme, or stop once its lower bound reaches ``upper``."""
    p = X.shape[1]
    metric = jnp.full(p, jnp.maximum((X * X).sum(0).max(), 1))

    def get_negative_gradient(u: jax.Array) -> jax.Array:
        return -(matmul(matmul(X, u), X) if gram is None else matmul(gram, u))

    def solve_sign_pattern(upper: jax.Array, pattern: jax.Array) -> tuple[jax.Array, jax.Array]:
        signs = (1 - 2 * ((pattern >> jnp.arange(s)) & 1)).astype(X.dtype)

        def project_onto_cone(u: jax.Array, _: jax.Array) -> jax.Array:
            # Once its largest entry is 1, a point has the same projection on the ball and simplex.
            on_support = signs * u[:s]
            on_support = signs * project_onto_l1_ball(
                jnp.maximum(on_support - on_support.max() + 1, 0), jnp.ones((), X.dtype)
            )
            off_support = (
                project_onto_l1_ball(u[s:], jnp.full((), _CONE_RADIUS, X.dtype)) if p > s else u[s:]
            )
            return jnp.concatenate([on_support, off_support])

        def compute_bounds(
            u: jax.Array, negative_gradient: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            value = jnp.maximum(-matmul(u, negative_gradient), 0)
            linear_minimum = (-signs * negative_gradient[:s]).min()
            linear_minimum -= _CONE_RADIUS * jnp.abs(negative_gradient[s:]).max(initial=0)
            return s * jnp.maximum(2 * linear_minimum - value, 0), s * value

        def is_done(u: jax.Array, negative_gradient: jax.Array, _: jax.Array) -> jax.Array:
            pattern_lower, pattern_upper = compute_bounds(u, negative_gradient)
            return jnp.minimum(pattern_upper, upper) - pattern_lower <= _get_tolerance(X) / 2

        start = jnp.pad(signs / s, (0, p - s))
        u, negative_gradient, _ = run_fista(
            get_negative_gradient,
            project_onto_cone,
            is_done,
            metric,
            start,
            get_negative_gradient(start),
            max_iter,
            matmul,
        )
        pattern_lower, pattern_upper = compute_bounds(u, negative_gradient)
        return jnp.minimum(pattern_upper, upper), pattern_lower

    upper, lower_bounds = lax.scan(solve_sign_pattern, upper, jnp.arange(2 ** (s - 1)))
    return lower_bounds.min(), upper
