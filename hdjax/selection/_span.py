"""Least squares on a changing set of columns, by Gram-Schmidt. All of it runs in ``per_problem``.

No Gram matrix is formed, so near-collinear columns and near-exact fits stay accurate in float32.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from hdjax._backends import get_backend, matmul
from hdjax._core.failure import Checks, build_checks
from hdjax._numerics.arithmetic import get_epsilon
from hdjax._numerics.indexing import get_at, set_at
from hdjax._operators import DenseOperator, build_dense_operator


class UnitColumns(NamedTuple):
    """The columns of a design, centred if there is an intercept, and of norm 1 or 0."""

    design: DenseOperator  # with unit weights, so that its means are sums
    mean_weight: jax.Array  # (n,) 1 / n with an intercept, else 0
    rank_tol: jax.Array  # (p,) the squared norm at which a projected column is roundoff error

    def get_column(self, index: jax.Array) -> jax.Array:
        return self.subtract_mean(self.design.get_column(index))

    def subtract_mean(self, values: jax.Array) -> jax.Array:
        return values - matmul(self.mean_weight, values)


def build_unit_columns(X: jax.Array, fit_intercept: bool) -> UnitColumns:
    design = build_dense_operator(X, None, fit_intercept=fit_intercept, standardize=True)
    n, eps = len(X), get_epsilon(X)
    # The roundoff error of a column far from zero scales with its mean, not its standard deviation.
    rank_tol = (eps ** (2 / 3) + 2 * eps * jnp.abs(design.center) * design.scale) ** 2
    design = dataclasses.replace(design, weight=jnp.ones(n, X.dtype), scale=design.scale / n**0.5)
    return UnitColumns(design, jnp.full(n, fit_intercept / n, X.dtype), rank_tol)


class Response(NamedTuple):
    centered: jax.Array  # (n,) exactly 0 for a constant with an intercept, and for invalid input
    mean: jax.Array  # () 0 without an intercept
    checks: Checks  # of X and y


def center_response(columns: UnitColumns, y: jax.Array) -> Response:
    y = y.reshape(-1)
    origin = jnp.where(columns.mean_weight[0] > 0, y[0], 0)
    mean = matmul(columns.mean_weight, y - origin)
    centered = y - origin - mean
    message = f"contains NaN or infinity, or values whose squares overflow {y.dtype}"
    checks = build_checks(
        {
            f"X {message}": jnp.isfinite(columns.design.gram_diagonal),
            f"y {message}": jnp.isfinite(matmul(centered, centered)),
        }
    )
    return Response(jnp.where(checks.ok, centered, 0), origin + mean, checks)


class Span(NamedTuple):
    """An orthonormal basis of some columns, in insertion order, and the fit on each prefix.

    A row of ``basis`` or ``residuals`` is ``n`` values followed by their coefficient on each member
    column, so one subtraction updates both. Rows past ``rank`` are stale.
    """

    basis: jax.Array  # (capacity, n + capacity + 1)
    residuals: jax.Array  # (capacity + 1, n + capacity + 1), by rank
    basis_index: jax.Array  # (p,) each column's index in the basis, or capacity
    rank: jax.Array

    @property
    def capacity(self) -> int:
        return len(self.basis)

    @property
    def sample_count(self) -> int:
        return self.basis.shape[1] - self.capacity - 1

    @property
    def is_member(self) -> jax.Array:
        return self.basis_index < self.capacity

    @property
    def residual(self) -> jax.Array:
        return self.residuals[self.rank, : self.sample_count]

    @property
    def rss(self) -> jax.Array:
        return matmul(self.residual, self.residual)

    @property
    def coef(self) -> jax.Array:
        """The coefficients ``(p,)`` of the unit columns."""
        n = self.sample_count
        return jnp.where(self.is_member, -self.residuals[self.rank, n:][self.basis_index], 0)

    def truncate(self, rank: jax.Array) -> Self:
        """Return the span of the first ``rank`` members."""
        basis_index = jnp.where(self.basis_index < rank, self.basis_index, self.capacity)
        return self._replace(basis_index=basis_index, rank=rank)


def build_empty_span(columns: UnitColumns, y: jax.Array, capacity: int) -> Span:
    residual = jnp.pad(y, (0, capacity + 1))
    return Span(
        jnp.zeros((capacity, len(residual)), y.dtype),
        jnp.zeros((capacity + 1, len(residual)), y.dtype).at[0].set(residual),
        jnp.full(len(columns.rank_tol), capacity, jnp.int32),
        jnp.int32(0),
    )


class Extension(NamedTuple):
    """The update of a span by one more column."""

    column: jax.Array
    is_independent: jax.Array  # of the members
    vector: jax.Array  # the next row of the basis, or 0
    residual: jax.Array  # the next row of the residuals
    coordinate: jax.Array  # of the old residual along vector; its square is the decrease in the RSS


def compute_extension(columns: UnitColumns, span: Span, column: jax.Array) -> Extension:
    n, residual = span.sample_count, get_at(span.residuals, span.rank)
    one_hot = (jnp.arange(span.capacity + 1) == span.rank).astype(span.basis.dtype)
    vector = jnp.concatenate([columns.get_column(column), one_hot])
    vector = get_backend().orthogonalize(span.basis, vector, span.rank, n)
    squared_norm = matmul(vector[:n], vector[:n])
    is_independent = squared_norm > columns.rank_tol[column]
    vector = jnp.where(is_independent, vector * lax.rsqrt(squared_norm), 0)
    coordinate = matmul(vector[:n], residual[:n])
    return Extension(column, is_independent, vector, residual - coordinate * vector, coordinate)


def extend_span(span: Span, extension: Extension) -> Span:
    """Append a column to a span whose rank is below its capacity.

    XLA updates the span in place only if ``extension`` depends on every other use of it.
    """
    column, is_independent, vector, residual, _ = extension
    return Span(
        set_at(span.basis, span.rank, vector),
        set_at(span.residuals, span.rank + 1, residual),
        set_at(span.basis_index, column, jnp.where(is_independent, span.rank, span.capacity)),
        span.rank + is_independent,
    )


def update_span(columns: UnitColumns, span: Span, mask: jax.Array) -> Span:
    """Return the span of the columns in ``mask``, reusing the longest valid prefix of ``span``."""
    span = span.truncate(jnp.where(mask, span.rank, jnp.minimum(span.basis_index, span.rank)).min())

    def add_column(state: tuple[Span, jax.Array]) -> tuple[Span, jax.Array]:
        span, is_pending = state
        column = is_pending.argmax().astype(jnp.int32)
        span = extend_span(span, compute_extension(columns, span, column))
        return span, set_at(is_pending, column, False)

    def should_continue(state: tuple[Span, jax.Array]) -> jax.Array:
        span, is_pending = state
        return is_pending.any() & (span.rank < span.capacity)

    return lax.while_loop(should_continue, add_column, (span, mask & ~span.is_member))[0]
