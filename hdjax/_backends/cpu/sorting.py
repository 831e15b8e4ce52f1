"""CPU operations for sorting and multiple testing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hdjax._backends.cpu import pvalue_sort
from hdjax._backends.cpu.products import CpuProductOperations
from hdjax._backends.cpu.sort import bucket_sort, gather, radix_sort
from hdjax._backends.reference.sorting import SortingOperations, StepUpAdjustment
from hdjax._backends.sort_keys import Sorted
from hdjax._numerics.control_flow import fold_rows, for_each_index
from hdjax._numerics.indexing import get_at, set_at

_ROWS_PER_STEP = 4


class CpuSortingOperations(CpuProductOperations, SortingOperations):
    def sort(self, keys: jax.Array, quantile: jax.Array | None = None) -> Sorted:
        return radix_sort(keys) if quantile is None else bucket_sort(keys, quantile)

    def sort_pvalues(self, p: jax.Array) -> Sorted:
        return pvalue_sort.sort_pvalues(p)

    def apply_step_up(self, adjust: StepUpAdjustment, p: jax.Array) -> jax.Array:
        if len(p) < pvalue_sort.MIN_PARTITIONED_LENGTH:
            return super().apply_step_up(adjust, p)
        return pvalue_sort.apply_step_up_by_partition(adjust, p)

    def scatter_cumulative(
        self, values: jax.Array, order: jax.Array, *, maximum: bool
    ) -> jax.Array:
        def write_extremum(
            i: jax.Array, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            i = i if maximum else len(values) - 1 - i
            value, (extremum, result) = get_at(values, i), carry
            extremum = jnp.where(value > extremum if maximum else value < extremum, value, extremum)
            return extremum, set_at(result, get_at(order, i), extremum)

        initial = values[0 if maximum else -1], jnp.zeros_like(values)
        return for_each_index(len(values), write_extremum, initial)[1]

    def permute_by_keys(self, values: jax.Array, keys: jax.Array) -> jax.Array:
        def permute_values(row_keys: jax.Array) -> jax.Array:
            quantile = (row_keys >> 8).astype(np.int32).astype(np.float32) / 2**24
            return gather(values, self.sort(row_keys, quantile).order)

        return lax.map(permute_values, keys)

    def sum_squared_residuals(
        self,
        transform: Callable[[jax.Array], jax.Array],
        X: jax.Array,
        y: jax.Array,
        coef: jax.Array,
    ) -> jax.Array:
        # Row numbers start at 1, because fold_rows marks a repeated row with 0.
        def add_rows(rss: jax.Array, rows: jax.Array, row_numbers: jax.Array) -> jax.Array:
            for row, row_number in zip(rows, row_numbers, strict=True):
                residual = transform(row) - y[row_number - 1] * coef
                rss += jnp.where(row_number > 0, residual**2, 0)
            return rss

        row_numbers = jnp.arange(1, len(X) + 1)
        return fold_rows(
            add_rows, jnp.zeros_like(coef), X, row_numbers, _ROWS_PER_STEP, is_sum=True
        )
