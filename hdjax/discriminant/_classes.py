"""Class means and standardised residuals of a labelled sample."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import matmul
from hdjax._core.failure import Checks, build_checks, replace_invalid_inputs, require_non_negative
from hdjax._core.frames import check_labels, get_row_labels
from hdjax._core.inputs import (
    Data,
    as_flag,
    as_option,
    as_optional,
    as_scalar,
    as_static_int,
)
from hdjax._core.samples import (
    as_labelled,
    build_indicators,
    convert_labels,
    require_finite_squares,
)
from hdjax._numerics.arithmetic import safe_divide, safe_sqrt


class Sample(NamedTuple):
    X: Any  # (n, p)
    labels: Any  # (n,) floats, not yet checked
    priors: Any  # (n_classes,), or None
    shrinkage: Any  # (), or None


class DiscriminantOptions(NamedTuple):
    n_classes: int
    use_ledoit_wolf: bool  # even if the covariance is nonsingular
    standardize: bool


class CenteredClasses(NamedTuple):
    indicators: jax.Array  # (n_classes, n)
    counts: jax.Array
    means: jax.Array
    residuals: jax.Array  # (n, p) about the class means


class StandardizedClasses(NamedTuple):
    indicators: jax.Array  # (n_classes, n)
    counts: jax.Array
    priors: jax.Array
    means: jax.Array
    scale: jax.Array  # (p,) 0 for a constant column
    residuals: jax.Array  # (n, p) about the class means, times the scale
    sum_of_squares: jax.Array  # finite if the data are


def parse_arguments(
    X: Data, labels: Data, n_classes: int, priors: Data, shrinkage: Data, standardize: bool
) -> tuple[Sample, DiscriminantOptions]:
    X, labels = as_labelled(X, labels)
    n_classes = as_static_int("n_classes", n_classes, 2)
    if (classes := get_row_labels(priors)) is not None:
        check_labels({"priors": classes, "range(n_classes)": range(n_classes)}, priors)
    use_ledoit_wolf = isinstance(shrinkage, str)
    if use_ledoit_wolf:
        as_option("shrinkage", shrinkage, ("ledoit_wolf",))
    fixed_shrinkage = (
        None if use_ledoit_wolf or shrinkage is None else as_scalar("shrinkage", shrinkage, X.dtype)
    )
    sample = Sample(
        X, labels, as_optional("priors", priors, X.dtype, (n_classes,)), fixed_shrinkage
    )
    return sample, DiscriminantOptions(
        n_classes, use_ledoit_wolf, as_flag("standardize", standardize)
    )


def require_valid_priors(priors: jax.Array | None) -> dict[str, Any]:
    """Return the conditions on ``priors``, for ``build_checks``."""
    if priors is None:
        return {}
    return require_non_negative(priors=priors) | {"priors must not be all zero": priors.sum() > 0}


def compute_log_priors(priors: jax.Array) -> jax.Array:
    """Return ``log(priors)``, which is minus infinity at 0 with a finite derivative."""
    return jnp.where(priors > 0, jnp.log(jnp.where(priors > 0, priors, 1)), -jnp.inf)


def replace_invalid_sample(ok: jax.Array, sample: Sample) -> Sample:
    """Return ``sample`` if ``ok``, else finite values of the same shapes."""
    return Sample(
        *replace_invalid_inputs(ok, sample[:2]), *replace_invalid_inputs(ok, sample[2:], 1)
    )


def check_sample(sample: Sample, classes: StandardizedClasses) -> Checks:
    conditions = (
        require_finite_squares(classes.sum_of_squares)
        | convert_labels(sample.labels, len(classes.counts))[1]
    )
    conditions |= require_valid_priors(sample.priors)
    empty_class_message = "a class with no row in labels must have the prior 0"
    conditions[empty_class_message] = (classes.counts > 0) | ~(classes.priors > 0)
    if sample.shrinkage is not None:
        conditions["shrinkage must be from 0 to 1"] = (sample.shrinkage >= 0) & (
            sample.shrinkage <= 1
        )
    return build_checks(conditions)


def center_classes(X: jax.Array, labels: jax.Array, n_classes: int) -> CenteredClasses:
    ones = jnp.ones_like(X[:, 0])
    indicators = build_indicators(labels, n_classes, ones)
    counts = matmul(indicators, ones)
    # Offsets from a row of the class avoid cancellation, and are exactly 0 for a constant column.
    first_rows = lax.stop_gradient(X[indicators.argmax(1)])
    offsets = X - first_rows[labels]
    shifts = safe_divide(matmul(indicators, offsets), counts[:, None])
    return CenteredClasses(indicators, counts, first_rows + shifts, offsets - shifts[labels])


def standardize_classes(sample: Sample, options: DiscriminantOptions) -> StandardizedClasses:
    X, labels = sample.X, convert_labels(sample.labels, options.n_classes)[0]
    indicators, counts, means, residuals = center_classes(X, labels, options.n_classes)
    within = matmul(jnp.ones_like(X[:, 0]), residuals**2)
    between = matmul(counts, (means - means[labels[0]]) ** 2)
    # A column that is constant within the classes, but not between them, must not be dropped.
    scatter = jnp.where(within > 0, within, between)
    if not options.standardize:
        scatter = jnp.where(scatter > 0, safe_divide(scatter.sum(), (scatter > 0).sum()), 0)
    scale = safe_divide(1, safe_sqrt(scatter / len(X)))
    priors = counts if sample.priors is None else sample.priors
    sum_of_squares = (within + between).sum()
    return StandardizedClasses(
        indicators, counts, priors / priors.sum(), means, scale, residuals * scale, sum_of_squares
    )
