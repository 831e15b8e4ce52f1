"""Least-squares fits on given supports: their values, their derivative and the public result."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul, per_problem
from hdjax._core.failure import mask_invalid_result, replace_invalid_inputs
from hdjax._core.implicit import attach_derivative_of, attach_implicit_derivative
from hdjax._numerics.cholesky import factor_semidefinite
from hdjax._numerics.indexing import take_columns
from hdjax.selection._models import Models
from hdjax.selection._span import (
    Response,
    Span,
    UnitColumns,
    build_empty_span,
    build_unit_columns,
    update_span,
)

_MIN_CAPACITY_TO_SWITCH = 256


class Fits(NamedTuple):
    """The output of a search. Each field has one row per model."""

    mask: jax.Array
    independent_mask: jax.Array  # the mask without its dependent columns
    coef: jax.Array  # of the unit columns
    rss: jax.Array


class CenteredFits(NamedTuple):
    """The models ``(X - center) @ coef + centered_intercept``, whose terms do not cancel."""

    fits: Fits  # with coef for the unscaled columns
    centered_intercept: jax.Array
    center: jax.Array


class FitOptions(NamedTuple):
    """The static parameters of a family of fits."""

    fit_intercept: bool
    capacity: int  # at least the largest rank, without the intercept

    def prepare_columns(self, X: jax.Array, _: int) -> UnitColumns:
        return build_unit_columns(X, self.fit_intercept)


def build_fit_options(X: jax.Array, fit_intercept: bool, max_columns: int) -> FitOptions:
    return FitOptions(fit_intercept, max(1, min(max_columns, len(X) - fit_intercept)))


def get_fit(span: Span, mask: jax.Array) -> Fits:
    return Fits(mask, span.is_member, span.coef, span.rss)


def fit_masks(columns: UnitColumns, y: jax.Array, masks: jax.Array, capacity: int) -> Fits:
    """Fit ``masks`` in order, each by updating the span of the previous one."""

    def fit_mask(span: Span, mask: jax.Array) -> tuple[Span, Fits]:
        span = update_span(columns, span, mask)
        return span, get_fit(span, mask)

    def fit_all(capacity: int) -> Fits:
        return get_backend().compile_as_single_call(
            lambda: lax.scan(fit_mask, build_empty_span(columns, y, capacity), masks)[1]
        )

    return _switch_on_capacity(fit_all, masks, capacity)


def _switch_on_capacity[Result](
    function: Callable[[int], Result], masks: jax.Array, capacity: int
) -> Result:
    """Call ``function`` with ``capacity``, or with an eighth of it if that covers ``masks``.

    The buffers for a model of full rank cost more than many sparse fits.
    """
    if capacity < _MIN_CAPACITY_TO_SWITCH:
        return function(capacity)
    return get_backend().switch_on_length(masks.sum(-1).max(), [capacity // 8, capacity], function)


def unscale_fits(columns: UnitColumns, response: Response, fits: Fits) -> CenteredFits:
    fits = fits._replace(coef=fits.coef * columns.design.scale)
    return replace_invalid_inputs(
        response.checks.ok, CenteredFits(fits, response.mean, columns.design.center)
    )


def build_models(
    options: FitOptions,
    X: jax.Array,
    y: jax.Array,
    solution: CenteredFits,
    ok: jax.Array,
    size: jax.Array,
    n_items: int,
) -> Models:
    """Attach the derivative at fixed supports, and mask the result unless ``ok``."""
    fits = solution.fits
    params = _FitParams(X, y.reshape(-1), solution.center, fits.independent_mask, ok)
    model = attach_implicit_derivative(
        partial(_evaluate_normal_equations, options),
        partial(_solve_normal_equations, options),
        _CenteredModel(fits.coef, jnp.broadcast_to(solution.centered_intercept, fits.rss.shape)),
        params,
    )
    rss = attach_derivative_of(_compute_rss, fits.rss, (model, params))
    intercept = (model.intercept - matmul(model.coef, solution.center)).reshape(-1, *y.shape[1:])
    dimension = fits.independent_mask.sum(1, dtype=jnp.int32) + options.fit_intercept
    counts = size.astype(jnp.int32), jnp.int32(len(X)), jnp.int32(n_items)
    return mask_invalid_result(
        ok, Models(fits.mask, model.coef, intercept, rss, dimension, *counts)
    )


class _CenteredModel(NamedTuple):
    coef: jax.Array
    intercept: jax.Array  # for centred X


class _FitParams(NamedTuple):
    X: jax.Array
    y: jax.Array
    center: jax.Array
    support: jax.Array
    ok: jax.Array

    def center_design(self) -> jax.Array:
        # Masking by entry, and not by ok, keeps one copy of X for a batch that shares it.
        return jnp.where(jnp.isfinite(self.X), self.X, 0) - self.center

    def compute_residuals(self, model: _CenteredModel) -> jax.Array:
        fitted = matmul(jnp.where(self.support, model.coef, 0), self.center_design().T)
        return replace_invalid_inputs(self.ok, self.y - model.intercept[:, None] - fitted)


def _compute_rss(inputs: tuple[_CenteredModel, _FitParams]) -> jax.Array:
    model, params = inputs
    return (params.compute_residuals(model) ** 2).sum(1)


def _evaluate_normal_equations(
    options: FitOptions, model: _CenteredModel, params: _FitParams
) -> _CenteredModel:
    intercept = model.intercept if options.fit_intercept else jnp.zeros_like(model.intercept)
    residuals = params.compute_residuals(_CenteredModel(model.coef, intercept)) / len(params.y)
    return _CenteredModel(
        jnp.where(params.support, -matmul(residuals, params.center_design()), model.coef),
        -residuals.sum(1) if options.fit_intercept else model.intercept,
    )


def _solve_normal_equations(
    options: FitOptions, rhs: _CenteredModel, _: _CenteredModel, params: _FitParams
) -> _CenteredModel:
    """Solve for each model. The columns are centred, so the intercept's block is the identity."""

    def solve_models(
        X: jax.Array, center: jax.Array, supports: jax.Array, rhs: jax.Array
    ) -> jax.Array:
        def solve_on_support(support: jax.Array, rhs: jax.Array, capacity: int) -> jax.Array:
            backend = get_backend()
            indices, _ = backend.find_nonzero(support, capacity)
            is_used = indices < len(support)
            block = jnp.where(is_used, take_columns(X, indices) - take_columns(center, indices), 0)
            factor = factor_semidefinite(backend.compute_column_gram(block) / len(X), is_used)
            solution = factor.solve(take_columns(rhs, indices))
            return backend.scatter_to_dense(solution, indices, len(rhs))

        def solve_model(system: tuple[jax.Array, jax.Array]) -> jax.Array:
            support, rhs = system
            solve_at_capacity = partial(solve_on_support, support, rhs)
            return _switch_on_capacity(solve_at_capacity, support, options.capacity)

        return lax.map(solve_model, (supports, rhs))

    coef = per_problem(solve_models)(params.X, params.center, params.support & params.ok, rhs.coef)
    return _CenteredModel(coef, rhs.intercept)
