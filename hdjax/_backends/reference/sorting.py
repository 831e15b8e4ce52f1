"""Operations for sorting and multiple testing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends.reference.products import ProductOperations
from hdjax._backends.sort_keys import Sorted, to_ordered_bits

StepUpAdjustment = Callable[[Sorted, jax.Array], jax.Array]


class SortingOperations(ProductOperations):
    def sort(self, keys: jax.Array, quantile: jax.Array | None = None) -> Sorted:
        """Sort a vector of unsigned ``keys`` stably.

        ``quantile`` estimates the fraction of keys below each key, and must be equal for equal
        keys. It affects only the speed.
        """
        return Sorted(*lax.sort((keys, jnp.arange(len(keys), dtype=np.uint32)), num_keys=1))

    def sort_pvalues(self, p: jax.Array) -> Sorted:
        """Sort ``abs(p)``, which is at most 1, stably. NaN sorts last, as a key just below 2."""
        keys, order = self.sort(to_ordered_bits(jnp.abs(p)).astype(f"u{p.dtype.itemsize}"))
        return Sorted(lax.bitcast_convert_type(keys, p.dtype), order)

    def apply_step_up(self, adjust: StepUpAdjustment, p: jax.Array) -> jax.Array:
        """Return ``adjust(sort_pvalues(p), 0)``.

        ``adjust(partition, rank_offset)`` returns, in input order, a reverse cumulative minimum of
        values up to 1. ``rank_offset`` counts the p-values that precede ``partition``.
        """
        return adjust(self.sort_pvalues(p), jnp.int32(0))

    def scatter_cumulative(
        self, values: jax.Array, order: jax.Array, *, maximum: bool
    ) -> jax.Array:
        """Scatter the cumulative ``maximum``, or else reverse cumulative minimum, to ``order``."""
        cumulative = lax.cummax(values) if maximum else lax.cummin(values, reverse=True)
        return jnp.zeros_like(values).at[order].set(cumulative, unique_indices=True)

    def permute_by_keys(self, values: jax.Array, keys: jax.Array) -> jax.Array:
        """Return ``values`` in the stable order of each row of uniformly random uint32 ``keys``."""
        return values[jnp.argsort(keys)]

    def sum_squared_residuals(
        self,
        transform: Callable[[jax.Array], jax.Array],
        X: jax.Array,
        y: jax.Array,
        coef: jax.Array,
    ) -> jax.Array:
        """Return the column sums of ``(transform(X) - outer(y, coef)) ** 2``.

        ``transform`` must be elementwise.
        """
        return ((transform(X) - y[:, None] * coef) ** 2).sum(0)
