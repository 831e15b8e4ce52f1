"""The Bayes classifier for known Gaussian classes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve

from hdjax._backends import matmul
from hdjax._core.failure import (
    Checks,
    build_checks,
    check_result,
    is_traced,
    mask_invalid_result,
    replace_invalid_inputs,
    require_finite,
)
from hdjax._core.feature_names import track_columns
from hdjax._core.inputs import (
    Data,
    as_array,
    as_float,
    as_optional,
    cast_float,
    check_aligned,
    check_columns,
    check_shape,
    get_float_dtype,
)
from hdjax._core.matrices import get_factor_log_determinant, invert_factor
from hdjax._core.samples import require_symmetric
from hdjax.discriminant._classes import require_valid_priors
from hdjax.discriminant._models import build_linear_model, build_quadratic_model
from hdjax.discriminant._result import LDAResult, QDAResult


@track_columns
def bayes_classifier(means: Data, covariance: Data, *, priors: Data = None) -> Any:
    """Return the classifier of minimum error for Gaussian classes with known parameters.

    Args:
        means: Shape ``(n_classes, p)``.
        covariance: Positive definite. Shape ``(p, p)`` gives an ``LDAResult``, and shape
            ``(n_classes, p, p)`` a ``QDAResult``.
        priors: Relative frequencies, shape ``(n_classes,)``; equal by default.

    Example:
        >>> rule = hdjax.bayes_classifier([[0.0], [2.0]], [[1.0]])
        >>> rule.predict([[0.9], [1.1]]).tolist()
        [0, 1]
    """
    check_columns(means=means, covariance=covariance)
    check_aligned(means=means, priors=priors)
    means, covariance = as_array("means", means), as_array("covariance", covariance)
    dtype = get_float_dtype(means, covariance)
    check_shape("means", means, ("n_classes", "p"))
    n_classes, p = means.shape
    if n_classes < 2:
        raise ValueError("means must have a row for each of at least 2 classes")
    shape = (n_classes, p, p) if covariance.ndim > 2 else (p, p)
    covariance = as_float("covariance", covariance, dtype, shape)
    if isinstance(means, np.ndarray) and not is_traced(covariance):
        # Float32 must resolve one standard deviation from each mean, however close the means are.
        std = np.sqrt(np.abs(np.nan_to_num(np.asarray(covariance).diagonal(0, -2, -1), posinf=0)))
        as_float("means", np.concatenate([means, means + std]), dtype)
    means = cast_float(means, dtype)
    return check_result(
        *_build_bayes_classifier(
            means, covariance, as_optional("priors", priors, dtype, (n_classes,))
        )
    )


@jax.jit
def _build_bayes_classifier(
    means: jax.Array, covariance: jax.Array, priors: jax.Array | None
) -> tuple[LDAResult | QDAResult, Checks]:
    p = means.shape[1]
    is_definite = jnp.linalg.cholesky(lax.stop_gradient(covariance))[..., -1, -1] > 0
    checks = build_checks(
        require_finite(means=means, covariance=covariance)
        | require_symmetric("covariance", covariance, (covariance + covariance.mT) / 2)
        | {"covariance must be positive definite": is_definite}
        | require_valid_priors(priors)
    )
    means = replace_invalid_inputs(checks.ok, means)
    cholesky_factor = jnp.linalg.cholesky(
        replace_invalid_inputs(checks.ok, covariance, jnp.eye(p, dtype=means.dtype))
    )
    priors = (
        jnp.ones_like(means[:, 0])
        if priors is None
        else replace_invalid_inputs(checks.ok, priors, 1)
    )
    priors, class_shape = priors / priors.sum(), covariance.shape[:-2]
    shrinkage, rank = jnp.zeros(class_shape, means.dtype), jnp.full(class_shape, p, jnp.int32)
    model: LDAResult | QDAResult
    if class_shape:
        factor, diagonal = jax.vmap(invert_factor)(cholesky_factor), jnp.zeros_like(means)
        log_determinant = jax.vmap(get_factor_log_determinant)(cholesky_factor)
        model = build_quadratic_model(
            means, priors, factor, diagonal, log_determinant, shrinkage, rank=rank
        )
    else:
        coef = cho_solve((cholesky_factor, True), (means - matmul(priors, means)).T).T
        model = build_linear_model(means, priors, coef, shrinkage, rank=rank, ok=checks.ok)
    return mask_invalid_result(checks.ok, model), checks
