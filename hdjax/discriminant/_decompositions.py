"""Gaussian classes as scikit-learn defines them: by the eigenvectors of their covariances.

Unlike ``lda`` and ``qda``, these divide by the number of rows, drop singular directions instead of
shrinking them, and have no derivative.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from hdjax._backends import get_backend, matmul, per_problem
from hdjax._core.failure import Checks, build_checks, replace_invalid_inputs
from hdjax._core.matrices import invert_factor
from hdjax._core.samples import require_finite_squares
from hdjax._numerics.arithmetic import get_epsilon, safe_divide, safe_sqrt
from hdjax._numerics.control_flow import apply_if_batched
from hdjax._numerics.indexing import set_at
from hdjax.discriminant._classes import (
    CenteredClasses,
    center_classes,
    compute_log_priors,
    require_valid_priors,
)
from hdjax.discriminant._covariance import estimate_shrinkage

_PADDING_VARIANCE = 1e-150  # sorts last, and its square does not underflow
_MIN_EIGENVALUE_RATIO = 1e-8  # below this, a covariance has lost half its digits


class PaddedSample(NamedTuple):
    """A sample padded with zero columns, empty classes, and one class for the padding rows."""

    X: Any  # (n, p)
    labels: Any  # (n,) the padding rows have the label sizes[1]
    priors: Any  # (n_classes,) 0 for the padding classes
    sizes: Any  # the numbers of columns and classes before padding
    shrinkage: Any  # (), or None for Ledoit and Wolf's estimate on each class's correlations

    @property
    def column_mask(self) -> jax.Array:
        return jnp.arange(self.X.shape[1]) < self.sizes[0]


class DiscriminantAxes(NamedTuple):
    columns: jax.Array  # each with unit variance within the classes
    variance_ratios: jax.Array | None  # the fractions of the variance between the classes
    axis_count: jax.Array | None


class PooledDecomposition(NamedTuple):
    means: jax.Array
    coef: jax.Array
    intercept: jax.Array
    axes: DiscriminantAxes
    covariance: jax.Array | None


class ClassDecomposition(NamedTuple):
    means: jax.Array
    covariances: jax.Array
    values: jax.Array  # the eigenvalues, in descending order
    vectors: jax.Array  # the eigenvectors, as columns


@partial(jax.jit, static_argnums=(2, 3))
def decompose_pooled(
    sample: PaddedSample, tol: jax.Array, solver: str, with_covariance: bool
) -> tuple[PooledDecomposition, Checks]:
    """Fit a linear classifier. With ``"svd"``, singular values up to ``tol`` count as zero."""
    return per_problem(partial(_decompose_pooled, solver, with_covariance))(sample, tol)


@partial(jax.jit, static_argnums=2)
def decompose_classes(
    sample: PaddedSample, ridge: jax.Array, solver: str
) -> tuple[ClassDecomposition, Checks]:
    """Return each class's ``(1 - ridge) * covariance + ridge * I``, with its eigenpairs."""
    return per_problem(partial(_decompose_classes, solver))(sample, ridge)


def _decompose_pooled(
    solver: str, with_covariance: bool, sample: PaddedSample, tol: jax.Array
) -> tuple[PooledDecomposition, Checks]:
    classes, checks = _center_and_check(sample)
    priors, means = sample.priors / sample.priors.sum(), classes.means
    is_real = sample.labels < sample.sizes[1]
    center = matmul(priors, means) if solver == "svd" else jnp.zeros_like(means[0])

    def add_class(g: jax.Array, total: jax.Array) -> jax.Array:
        return total + priors[g] * _compute_class_covariance(sample, classes, g)

    # XLA eliminates this loop if its result is unused.
    covariance = lax.fori_loop(
        0, sample.sizes[1], add_class, jnp.zeros(2 * center.shape, tol.dtype)
    )
    if solver == "svd":
        between = safe_sqrt(priors)[:, None] * (means - center)
        axes = _compute_axes_by_svd(classes.residuals, is_real.sum(dtype=tol.dtype), between, tol)
    elif solver == "eigen":
        overall = center_classes(sample.X, (~is_real).astype(jnp.int32), 2)
        axes = _compute_axes_by_eigh(
            sample, covariance, _compute_class_covariance(sample, overall, 0)
        )
    else:
        axes = DiscriminantAxes(_compute_whitening(covariance, sample.column_mask), None, None)
    projected_means = matmul(means - center, axes.columns)
    coef = matmul(projected_means, axes.columns.T)
    intercept = compute_log_priors(priors) - (projected_means**2).sum(1) / 2 - matmul(coef, center)
    stored_covariance = covariance if with_covariance else None
    return PooledDecomposition(means, coef, intercept, axes, stored_covariance), checks


def _decompose_classes(
    solver: str, sample: PaddedSample, ridge: jax.Array
) -> tuple[ClassDecomposition, Checks]:
    classes, checks = _center_and_check(sample)
    k, p = classes.means.shape
    diagonal = jnp.where(sample.column_mask, ridge, _PADDING_VARIANCE)

    def refine_eigenpairs(
        g: jax.Array, eigenpairs: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Recompute the scatter in the eigenbasis, which resolves small eigenvalues like an SVD."""
        axes = eigenpairs[1]
        gram = get_backend().compute_class_scatter(classes.residuals, classes.indicators[g], axes)
        rotated = (1 - ridge) * gram / classes.counts[g] + matmul(axes.T * diagonal, axes)
        cholesky_factor = lax.linalg.cholesky(rotated, symmetrize_input=False)
        vectors, singular_values, _ = jnp.linalg.svd(
            replace_invalid_inputs(cholesky_factor[-1, -1] > 0, cholesky_factor)
        )
        return singular_values**2, matmul(axes, vectors)

    def decompose_class(g: jax.Array, stacks: Any) -> Any:
        covariance = (1 - ridge) * _compute_class_covariance(sample, classes, g)
        covariance += jnp.diag(diagonal)
        values, vectors = _compute_descending_eigenpairs(covariance)
        if solver == "svd":
            is_inaccurate = ~(values[sample.sizes[0] - 1] > _MIN_EIGENVALUE_RATIO * values[0])
            values, vectors = apply_if_batched(
                is_inaccurate, partial(refine_eigenpairs, g), (values, vectors)
            )
        return jax.tree.map(lambda a, b: set_at(a, g, b), stacks, (covariance, values, vectors))

    zeros = tuple(jnp.zeros(shape, ridge.dtype) for shape in [(k, p, p), (k, p), (k, p, p)])
    stacks = lax.fori_loop(0, sample.sizes[1], decompose_class, zeros)
    return ClassDecomposition(classes.means, *stacks), checks


def _center_and_check(sample: PaddedSample) -> tuple[CenteredClasses, Checks]:
    classes = center_classes(sample.X, sample.labels, len(sample.priors))
    sum_of_squares = jnp.vdot(classes.residuals, classes.residuals, precision="highest")
    conditions = require_finite_squares(sum_of_squares) | require_valid_priors(sample.priors)
    return classes, build_checks(conditions)


def _compute_class_covariance(
    sample: PaddedSample, classes: CenteredClasses, g: jax.Array | int
) -> jax.Array:
    """Return the shrunk covariance of class ``g``."""
    residuals, indicator = classes.residuals, classes.indicators[g]
    count, column_count = classes.counts[g], sample.sizes[0].astype(indicator.dtype)
    gram, shrinkage = get_backend().compute_class_scatter(residuals, indicator), sample.shrinkage
    divisors, variances = jnp.ones_like(gram[0]), jnp.diagonal(gram)
    if shrinkage is None:
        divisors = jnp.where(variances > 0, variances / count, 1)
        squared_norms = indicator * matmul(residuals**2, 1 / divisors)
        scale = lax.optimization_barrier(lax.rsqrt(divisors))
        standardized_gram = gram * scale[:, None] * scale
        shrinkage = estimate_shrinkage(standardized_gram, squared_norms, count, column_count)
    target = jnp.where(
        sample.column_mask, (variances / divisors).sum() / column_count * divisors, 0
    )
    return ((1 - shrinkage) * gram + jnp.diag(shrinkage * target)) / count


def _compute_axes_by_svd(
    residuals: jax.Array, count: jax.Array, between: jax.Array, tol: jax.Array
) -> DiscriminantAxes:
    """Return the axes that separate the rows of ``between``, in the row space of ``residuals``."""
    if is_wide := len(residuals) < residuals.shape[1]:
        scale = safe_divide(1, safe_sqrt((residuals**2).sum(0)))
        normalized = residuals * scale
        values, vectors = jnp.linalg.eigh(
            get_backend().compute_gram(normalized), symmetrize_input=False
        )
        # Applying ``normalized.T @ whitening`` is cheaper than forming it.
        whitening = vectors * _compute_inverse_sqrt(values, tol) ** 2
        rows = matmul(between * scale, normalized.T)
    else:
        gram = get_backend().compute_column_gram(residuals)
        scale = safe_divide(1, safe_sqrt(jnp.diagonal(gram)))
        values, vectors = jnp.linalg.eigh(gram * scale * scale[:, None], symmetrize_input=False)
        whitening, rows = vectors * _compute_inverse_sqrt(values, tol), between * scale
    _, singular_values, rotation = jnp.linalg.svd(matmul(rows, whitening), full_matrices=False)
    is_kept = singular_values > jnp.maximum(tol, 16 * get_epsilon(tol)) * singular_values[0]
    fractions = safe_divide(singular_values**2, (singular_values**2).sum())
    axes = matmul(rotation * is_kept[:, None], whitening.T)
    axes = jnp.sqrt(count) * scale * (matmul(axes, normalized) if is_wide else axes)
    return DiscriminantAxes(axes.T, fractions, is_kept.sum())


def _compute_axes_by_eigh(
    sample: PaddedSample, within: jax.Array, total: jax.Array
) -> DiscriminantAxes:
    """Return the generalised eigenvectors of ``(total, within)``; NaN if ``within`` is singular."""
    is_real = sample.column_mask
    cholesky_factor = lax.linalg.cholesky(within + jnp.diag(1.0 - is_real), symmetrize_input=False)
    whiten = partial(solve_triangular, cholesky_factor, lower=True)
    values, vectors = _compute_descending_eigenpairs(
        whiten(whiten(total).T) - jnp.diag(1.0 - is_real)
    )
    between = jnp.where(is_real, values - 1, 0)
    return DiscriminantAxes(
        whiten(vectors * is_real, trans="T"), safe_divide(between, between.sum()), sample.sizes[0]
    )


def _compute_whitening(covariance: jax.Array, is_real: jax.Array) -> jax.Array:
    """Return ``W`` such that ``W @ W.T`` is the pseudo-inverse of ``covariance``."""

    def compute_by_eigh() -> jax.Array:
        values, vectors = jnp.linalg.eigh(covariance, symmetrize_input=False)
        return vectors * _compute_inverse_sqrt(values, 0)

    cholesky_factor = lax.linalg.cholesky(
        covariance + jnp.diag(1.0 - is_real), symmetrize_input=False
    )
    is_accurate = ~is_real | (
        jnp.diagonal(cholesky_factor) ** 2 > _MIN_EIGENVALUE_RATIO * jnp.diagonal(covariance)
    )
    return lax.cond(is_accurate.all(), lambda: invert_factor(cholesky_factor).T, compute_by_eigh)


def _compute_descending_eigenpairs(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return values[::-1], vectors[:, ::-1]


def _compute_inverse_sqrt(values: jax.Array, tol: Any) -> jax.Array:
    """Return ``values**-0.5`` for ascending ``values``, and 0 below ``tol**2`` or roundoff."""
    is_kept = values > jnp.maximum(tol**2, 4 * get_epsilon(values) * values[-1])
    return safe_divide(1, safe_sqrt(jnp.where(is_kept, values, 0)))
