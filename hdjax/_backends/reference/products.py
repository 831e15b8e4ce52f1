"""Matrix products.

The ``prefix`` operations take a buffer of fixed height, whose rows from ``row_count`` on are zero.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from hdjax._backends.reference.arrays import ArrayOperations

_MAX_SINGLE_LEVEL_SUM = 1 << 14

ColumnTerms = Callable[[jax.Array], tuple[jax.Array, ...]]
PanelBuilder = Callable[[jax.Array, jax.Array], jax.Array]


class ProductOperations(ArrayOperations):
    def matmul(self, a: ArrayLike, b: ArrayLike) -> jax.Array:
        """Return ``a @ b`` in the full precision of the dtype.

        A CPU always uses full precision, and requesting it slows a matrix-vector product tenfold.
        """
        default, highest = (partial(jnp.matmul, precision=name) for name in ("default", "highest"))
        return lax.platform_dependent(a, b, cpu=default, default=highest)

    def symmetrize(self, matrix: jax.Array) -> jax.Array:
        """Return ``(matrix + matrix.T) / 2`` without overflow."""
        return matrix / 2 + matrix.T / 2

    def compute_gram(self, rows: jax.Array) -> jax.Array:
        """Return ``rows @ rows.T``, exactly symmetric."""
        return self.symmetrize(self.matmul(rows, rows.T))

    def compute_column_gram(self, X: jax.Array) -> jax.Array:
        """Return ``X.T @ X``, exactly symmetric."""
        return self.compute_gram(X.T)

    def compute_panel_gram(
        self, build_panel: PanelBuilder, X: jax.Array, weight: jax.Array
    ) -> jax.Array:
        """Return ``A.T @ A`` for ``A = build_panel(X, weight)``.

        ``build_panel`` must work row by row, and return zeros for a row of weight zero.
        """
        return self.compute_gram(build_panel(X, weight).T)

    def sum_column_terms(
        self, get_terms: ColumnTerms, X: jax.Array, weight: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Return ``weight @ term`` for each of the elementwise functions ``get_terms(X)``."""
        if len(X) <= _MAX_SINGLE_LEVEL_SUM:
            return tuple(self.vecmat(weight, term) for term in get_terms(X))
        # In one level, the roundoff error of a long sum can grow in proportion to its length.
        height = math.isqrt(len(X))
        block_count = len(X) // height
        split = block_count * height

        def sum_by_blocks(term: jax.Array) -> jax.Array:
            blocks = (x[:split].reshape(block_count, height, *x.shape[1:]) for x in (weight, term))
            remainder = self.vecmat(weight[split:], term[split:])
            return jax.vmap(self.vecmat)(*blocks).sum(0) + remainder

        return tuple(map(sum_by_blocks, get_terms(X)))

    def vecmat(self, vector: jax.Array, matrix: jax.Array) -> jax.Array:
        """Return ``vector @ matrix``, where ``matrix`` is computed elementwise from the data."""
        return self.matmul(vector, matrix)

    def centered_matvec(self, X: jax.Array, center: jax.Array, coef: jax.Array) -> jax.Array:
        """Return ``(X - center) @ coef``."""
        return self.matmul(X - center, coef)

    def centered_rmatvec(self, X: jax.Array, center: jax.Array, values: jax.Array) -> jax.Array:
        """Return ``values @ (X - center)``."""
        return self.sum_column_terms(lambda rows: (rows - center,), X, values)[0]

    def map_prefix_rows(
        self, reduce_rows: Callable[[jax.Array], jax.Array], rows: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        """Return ``reduce_rows(rows)``: one number for each row, and 0 for a row of zeros."""
        return reduce_rows(rows)

    def prefix_matvec(self, rows: jax.Array, vector: jax.Array, row_count: jax.Array) -> jax.Array:
        """Return ``rows @ vector``."""
        return self.map_prefix_rows(lambda block: self.matmul(block, vector), rows, row_count)

    def prefix_rmatvec(self, rows: jax.Array, vector: jax.Array, row_count: jax.Array) -> jax.Array:
        """Return ``vector @ rows``."""
        return self.matmul(vector, rows)

    def prefix_add_outer(
        self, rows: jax.Array, left: jax.Array, right: jax.Array, row_count: jax.Array
    ) -> jax.Array:
        """Return ``rows + outer(left, right)``, where ``left`` is zero from ``row_count`` on."""
        return rows + left[:, None] * right
