"""Principal components."""

from functools import partial
from typing import Any, NamedTuple

import jax

from hdjax._backends import matmul, per_problem
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.implicit import attach_derivative_of
from hdjax._core.inputs import Data, as_float, as_static_int
from hdjax._core.results import apply_model, with_summary_repr
from hdjax._core.samples import require_finite_squares
from hdjax._numerics.arithmetic import safe_divide
from hdjax._operators.moments import center_columns
from hdjax.spectral._derivative import attach_eigenpair_derivative
from hdjax.spectral._products import multiply_scatter
from hdjax.spectral._singular import compute_singular_pairs


@with_summary_repr
class PCAResult(NamedTuple):
    """Principal axes.

    Attributes:
        components: Shape ``(k, p)``: orthonormal rows. The first largest entry of each is positive.
        variance: Shape ``(k,)``, along each axis, with divisor ``n - 1``, in decreasing order.
        variance_ratio: ``variance`` as fractions of the total variance.
        mean: Shape ``(p,)``.
    """

    components: jax.Array
    variance: jax.Array
    variance_ratio: jax.Array
    mean: jax.Array

    def transform(self, X: Data) -> jax.Array:
        """The coordinates ``(..., m, k)`` of the rows of ``X (..., m, p)``."""
        model = self.mean, self.components
        return apply_model(project_onto_axes, model, self.mean.shape[:-1], self.mean.shape[-1], X)


@track_columns
def pca(X: Data, k: int) -> PCAResult:
    """The ``k`` orthogonal directions along which the centred rows of ``X`` vary most.

    The result is exact to roundoff and is computed in the smaller of the two dimensions. It is
    differentiable in ``X``, with ties treated as in ``power_iteration``.

    Args:
        X: Shape ``(n, p)``. Columns are not rescaled.
        k: The number of components, at most ``min(n, p)``. Static.

    Example:
        >>> fit = hdjax.pca([[-2.0, 0.0], [2.0, 0.0], [0.0, -1.0], [0.0, 1.0]], 1)
        >>> round(float(fit.variance_ratio[0]), 3), fit.transform([[3.0, 5.0]]).tolist()
        (0.8, [[3.0]])
    """
    X, k = as_float("X", X, shape=("n", "p")), as_static_int("k", k)
    if len(X) < 2:
        raise ValueError(f"X must have at least 2 rows to have a variance, got {len(X)}")
    if k > min(X.shape):
        raise ValueError(f"k must be at most min(n, p) = {min(X.shape)}, got {k}")
    return check_result(*_fit_pca(X, k))


@partial(jax.jit, static_argnums=1)
def _fit_pca(X: jax.Array, k: int) -> tuple[PCAResult, Checks]:
    def decompose_data(X: jax.Array) -> tuple[Any, Checks]:
        pairs, trace, mean = compute_singular_pairs(X, k, center=True, left_vectors=False)
        checks = build_checks(require_finite_squares(trace))
        return replace_invalid_inputs(checks.ok, (pairs, (mean, trace))), checks

    (pairs, moments), checks = per_problem(decompose_data)(X)
    values, components = attach_eigenpair_derivative(
        _multiply_masked_scatter, (X, checks.ok), pairs, checks.ok
    )
    mean, trace = attach_derivative_of(_compute_mean_and_trace, moments, (X, checks.ok))
    result = PCAResult(components, values / (len(X) - 1), safe_divide(values, trace), mean)
    return mask_invalid_result(checks.ok, result), checks


def _multiply_masked_scatter(data: tuple[jax.Array, jax.Array], rows: jax.Array) -> jax.Array:
    X, ok = data
    return multiply_scatter(center_columns(replace_invalid_inputs(ok, X)), rows)


def _compute_mean_and_trace(data: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    X, ok = data
    X = replace_invalid_inputs(ok, X)
    return X.mean(0), (center_columns(X) ** 2).sum()


def project_onto_axes(model: tuple[jax.Array, jax.Array], X: jax.Array) -> jax.Array:
    """Return ``(X - center) @ axes.T`` without copying ``X``."""
    center, axes = model
    return matmul(X, axes.T) - matmul(axes, center)
