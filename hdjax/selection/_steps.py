"""The best single addition to a model, and the best removal, at one pass over ``X`` per step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from hdjax._backends import get_backend, matmul
from hdjax._numerics.arithmetic import get_epsilon, safe_divide, safe_sqrt
from hdjax._numerics.indexing import get_at, set_at
from hdjax.selection._span import (
    Extension,
    Span,
    UnitColumns,
    build_empty_span,
    compute_extension,
    extend_span,
)


class CandidateStats(NamedTuple):
    """Each column with the model projected out. Updated incrementally, and so only approximate."""

    squared_norm: jax.Array  # (p,)
    correlation: jax.Array  # (p,) the inner product with the residual

    def update(
        self, columns: UnitColumns, direction: jax.Array, sign: ArrayLike, change: jax.Array
    ) -> "CandidateStats":
        """Account for a unit ``direction`` that enters (``sign=-1``) or leaves (1) the span.

        The residual changes by ``change * direction``.
        """
        products = columns.design.correlate(direction)
        return CandidateStats(
            self.squared_norm + sign * products**2, self.correlation + change * products
        )


class StepwiseModel(NamedTuple):
    span: Span
    mask: jax.Array
    candidates: CandidateStats


def build_empty_model(columns: UnitColumns, y: jax.Array, capacity: int) -> StepwiseModel:
    candidates = CandidateStats(columns.design.gram_diagonal, columns.design.correlate(y))
    span = build_empty_span(columns, y, capacity)
    return StepwiseModel(span, jnp.zeros(len(columns.rank_tol), bool), candidates)


class _AdditionSearch(NamedTuple):
    extension: Extension
    gains: jax.Array  # (p,) the decrease in the RSS: exact if evaluated, else an upper estimate
    is_done: jax.Array


def find_best_addition(columns: UnitColumns, model: StepwiseModel) -> Extension:
    """Return the best extension. It is not independent if the span is full, or no column is.

    ``squared_norm`` cancels for a column near the span, so it only gives an upper estimate of the
    gain. Candidates are evaluated until an exact gain is the largest, nearly always the first.
    """
    span, (squared_norm, correlation) = model.span, model.candidates
    eps, y = get_epsilon(correlation), span.residuals[0, : span.sample_count]
    roundoff_bound = (8 * eps) ** 2 * matmul(y, y)

    def evaluate_candidate(search: _AdditionSearch) -> _AdditionSearch:
        extension = compute_extension(columns, span, search.gains.argmax().astype(jnp.int32))
        gains = set_at(search.gains, extension.column, extension.coordinate**2)
        is_larger = gains > (1 + 64 * eps) * extension.coordinate**2 + roundoff_bound
        return _AdditionSearch(extension, gains, ~is_larger.any())

    gains = correlation**2 / jnp.maximum(squared_norm - 16 * eps, columns.rank_tol)
    gains = jnp.where(model.mask, -1, jnp.where(gains > 0, gains, 0))
    is_full = (span.rank == span.capacity) | model.mask.all()
    unused_column, zeros = model.mask.argmin().astype(jnp.int32), jnp.zeros_like(span.basis[0])
    no_extension = Extension(unused_column, jnp.bool_(False), zeros, zeros, zeros[0])
    initial = _AdditionSearch(no_extension, gains, is_full)
    return lax.while_loop(lambda search: ~search.is_done, evaluate_candidate, initial).extension


class Removal(NamedTuple):
    column: jax.Array
    direction: jax.Array  # (n,) the unit vector that leaves the span
    coordinate: jax.Array  # of y along direction; its square is the increase in the RSS


def compute_removal_losses(span: Span) -> tuple[jax.Array, jax.Array]:
    """Return, by basis index, each member's increase in the RSS and its coefficient's variance."""
    n = span.sample_count
    variances = get_backend().sum_row_terms(lambda row: row[n:] ** 2, span.basis, span.rank)
    coef = span.residuals[span.rank, n:]
    return jnp.where(variances > 0, coef**2 / variances, jnp.inf), variances


def find_best_removal(span: Span) -> Removal:
    """Return the removal that increases the RSS least."""
    n, (losses, variances) = span.sample_count, compute_removal_losses(span)
    index = losses.argmin()
    direction = get_backend().sum_row_terms(
        lambda row: get_at(row, n + index) * row[:n], span.basis, span.rank
    )
    direction = safe_divide(direction, safe_sqrt(variances[index]))
    column = (span.basis_index == index).argmax().astype(jnp.int32)
    return Removal(column, direction, matmul(direction, span.residuals[0, :n]))


def add_best_column(columns: UnitColumns, model: StepwiseModel) -> StepwiseModel:
    extension = find_best_addition(columns, model)
    direction = extension.vector[: model.span.sample_count]
    candidates = model.candidates.update(columns, direction, -1, -extension.coordinate)
    span = extend_span(model.span, extension)
    return StepwiseModel(span, set_at(model.mask, extension.column, True), candidates)
