"""Linear and quadratic discriminant analysis."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul, per_problem
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    mask_invalid_result,
    replace_invalid_inputs,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.implicit import attach_derivative_of
from hdjax._core.inputs import Data
from hdjax._core.samples import compute_squared_norms
from hdjax.discriminant._classes import (
    DiscriminantOptions,
    Sample,
    StandardizedClasses,
    check_sample,
    parse_arguments,
    replace_invalid_sample,
    standardize_classes,
)
from hdjax.discriminant._covariance import SINGULAR_MESSAGE, estimate_covariance
from hdjax.discriminant._models import build_linear_model, build_quadratic_model
from hdjax.discriminant._result import LDAResult, QDAResult
from hdjax.discriminant._scatter import compute_class_scatters


@track_columns
def lda(
    X: Data,
    labels: Data,
    n_classes: int,
    *,
    priors: Data = None,
    shrinkage: Data = None,
    standardize: bool = True,
) -> LDAResult:
    """Fit Gaussian classes with the covariance ``(1 - shrinkage) * S + shrinkage * diag(S)``.

    ``S`` is pooled within the classes, with the divisor ``n`` minus their number. If ``p > n``,
    no ``p x p`` matrix is formed. Constant columns are ignored. The fit is differentiable in ``X``,
    the priors and the shrinkage.

    Args:
        X: Shape ``(n, p)``.
        labels: Shape ``(n,)``, from 0 to ``n_classes - 1``. A class with no row is never predicted.
        n_classes: Static.
        priors: Relative frequencies, shape ``(n_classes,)``; by default those of ``labels``.
        shrinkage: From 0 to 1, or ``"ledoit_wolf"`` to estimate it. By default there is none if
            ``S`` is nonsingular, and Ledoit and Wolf's if it is singular or ``p > n``.
        standardize: If false, shrink towards the mean variance times the identity, which makes the
            fit depend on the columns' units. Static.

    Example:
        >>> fit = hdjax.lda([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
        >>> fit.predict([[2.9], [3.1]]).tolist(), fit.predict_proba([[3.0]]).round(3).tolist()
        ([0, 1], [[0.5, 0.5]])
    """
    sample, options = parse_arguments(X, labels, n_classes, priors, shrinkage, standardize)
    return check_result(*_fit_lda(sample, options))


@track_columns
def qda(
    X: Data,
    labels: Data,
    n_classes: int,
    *,
    priors: Data = None,
    shrinkage: Data = None,
    standardize: bool = True,
) -> QDAResult:
    """Fit Gaussian classes, each with its own covariance, whose divisor is its size minus 1.

    The arguments are those of ``lda``, with shrinkage decided class by class. Each covariance is
    shrunk towards the pooled variances, times the factor that preserves its standardised trace.

    Example:
        >>> fit = hdjax.qda([[-1.0], [1.0], [-9.0], [9.0]], [0, 0, 1, 1], 2)
        >>> fit.predict([[-5.0], [0.0], [5.0]]).tolist()
        [1, 0, 1]
    """
    sample, options = parse_arguments(X, labels, n_classes, priors, shrinkage, standardize)
    return check_result(*_fit_qda(sample, options))


@partial(jax.jit, static_argnums=1)
def _fit_lda(sample: Sample, options: DiscriminantOptions) -> tuple[LDAResult, Checks]:
    params, rank, checks = _fit_parameters(_estimate_pooled, sample, options)
    model = build_linear_model(*params, rank=rank, ok=checks.ok)
    return mask_invalid_result(checks.ok, model), checks


@partial(jax.jit, static_argnums=1)
def _fit_qda(sample: Sample, options: DiscriminantOptions) -> tuple[QDAResult, Checks]:
    params, rank, checks = _fit_parameters(_estimate_per_class, sample, options)
    return mask_invalid_result(checks.ok, build_quadratic_model(*params, rank=rank)), checks


def _fit_parameters(
    estimator: Any, sample: Sample, options: DiscriminantOptions
) -> tuple[Any, jax.Array, Checks]:
    """Evaluate the closed-form ``estimator`` in ``per_problem``, and attach its derivative."""

    def fit_sample(sample: Sample) -> tuple[Any, jax.Array, Checks]:
        classes = standardize_classes(sample, options)
        params, rank, is_invertible = estimator(classes, sample.shrinkage, options.use_ledoit_wolf)
        checks = check_sample(sample, classes) & build_checks({SINGULAR_MESSAGE: is_invertible})
        params = replace_invalid_inputs(checks.ok, (classes.means, classes.priors, *params))
        return params, rank, checks

    params, rank, checks = per_problem(fit_sample)(sample)
    params = attach_derivative_of(
        lambda inputs: fit_sample(replace_invalid_sample(*inputs))[0], params, (checks.ok, sample)
    )
    return params, rank, checks


def _estimate_pooled(
    classes: StandardizedClasses, shrinkage: jax.Array | None, use_ledoit_wolf: bool
) -> tuple[Any, ...]:
    backend, scale, Z = get_backend(), classes.scale, classes.residuals
    dof = jnp.maximum(classes.counts - 1, 0).sum()
    gram = backend.compute_gram(Z) if len(Z) < Z.shape[1] else backend.compute_column_gram(Z)
    indicator, squared_norms = jnp.ones_like(Z[:, 0]), compute_squared_norms(Z)
    covariance = estimate_covariance(
        Z, indicator, squared_norms, gram, dof, scale > 0, shrinkage, use_ledoit_wolf
    )
    offsets = classes.means - matmul(classes.priors, classes.means)
    coef = scale * covariance.apply_inverse(scale * offsets)
    return (coef, covariance.shrinkage), covariance.rank, covariance.is_invertible


def _estimate_per_class(
    classes: StandardizedClasses, shrinkage: jax.Array | None, use_ledoit_wolf: bool
) -> tuple[Any, ...]:
    scale, Z = classes.scale, classes.residuals
    row_gram = get_backend().compute_gram(Z) if len(Z) < Z.shape[1] else None
    squared_norms = compute_squared_norms(Z)

    def estimate_class(inputs: tuple[jax.Array, Any]) -> tuple[Any, ...]:
        indicator, gram = inputs
        if row_gram is not None:
            gram = indicator[:, None] * row_gram * indicator
        count = indicator.sum()
        # Shrink an empty class fully, so that it is not reported as singular.
        class_shrinkage = None if shrinkage is None else jnp.where(count > 0, shrinkage, 1)
        dof = jnp.maximum(count - 1, 0)
        covariance = estimate_covariance(
            Z, indicator, squared_norms, gram, dof, scale > 0, class_shrinkage, use_ledoit_wolf
        )
        factor, diagonal = covariance.factor_inverse()
        log_scale = jnp.log(jnp.where(scale > 0, scale, 1)).sum()
        factor, diagonal = factor * scale, diagonal * scale**2
        log_determinant = covariance.compute_log_determinant() - 2 * log_scale
        params = factor, diagonal, log_determinant, covariance.shrinkage
        return params, covariance.rank, covariance.is_invertible

    class_scatters = compute_class_scatters(Z, classes.indicators) if row_gram is None else None
    return lax.map(estimate_class, (classes.indicators, class_scatters))
