"""The CPU back end's sorting operations equal the reference back end's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hdjax
from hdjax._backends import Backend, CpuBackend, get_backend, per_problem, use_backend
from hdjax._backends.cpu import pvalue_sort


def run_on_backends(operation, *args):
    """Return ``operation(backend, *args)`` for the CPU back end and the reference back end."""
    results = []
    for backend in (CpuBackend(), Backend()):
        with use_backend(backend):
            results.append(jax.jit(per_problem(lambda *xs: operation(get_backend(), *xs)))(*args))
    return results


def assert_backends_equal(operation, *args):
    chex.assert_trees_all_equal(*run_on_backends(operation, *args), strict=True)


def draw_pvalues(rng, length, dtype):
    p = (rng.uniform(size=length) ** rng.choice([1, 1, 8], length)).astype(dtype)
    p[p < np.finfo(dtype).tiny] = 0
    p[:6] = 0, -0.0, 1, np.nan, p[9], p[9]
    return p


@pytest.mark.parametrize(
    "estimate_quantile",
    [lambda keys: None, lambda keys: keys / 2.0**32, lambda keys: jnp.zeros(len(keys))],
    ids=["no quantile", "accurate quantile", "constant quantile"],
)
def test_sort_is_stable_for_any_quantile(estimate_quantile, rng):
    keys = rng.choice(rng.integers(2**32, size=200, dtype=np.uint32), 300)

    def sort_keys(backend, keys):
        return backend.sort(keys, estimate_quantile(keys.astype(np.float32)))

    assert_backends_equal(sort_keys, keys)


def test_sort_pvalues(dtype, rng):
    assert_backends_equal(lambda backend, p: backend.sort_pvalues(p), draw_pvalues(rng, 50, dtype))


@pytest.mark.parametrize("maximum", [True, False])
def test_scatter_cumulative(maximum, rng):
    def scatter_values(backend, values, order):
        return backend.scatter_cumulative(values, order, maximum=maximum)

    assert_backends_equal(scatter_values, rng.normal(size=20), rng.permutation(20).astype("u4"))


def test_apply_step_up_by_partition(rng):
    def adjust_pvalues(backend, p):
        def adjust_partition(partition, rank_offset):
            ranks = jnp.maximum(rank_offset + jnp.arange(1, len(partition.keys) + 1), 1)
            scaled = jnp.minimum(partition.keys * (len(p) / ranks), 1)
            return backend.scatter_cumulative(scaled, partition.order, maximum=False)

        return backend.apply_step_up(adjust_partition, p)

    p = draw_pvalues(rng, pvalue_sort.MIN_PARTITIONED_LENGTH + 5, np.float32)
    np.testing.assert_allclose(*run_on_backends(adjust_pvalues, p), rtol=1e-6)


def test_permute_by_keys(rng):
    keys = rng.choice(rng.integers(2**32, size=15, dtype=np.uint32), (3, 20))
    assert_backends_equal(lambda backend, *xs: backend.permute_by_keys(*xs), np.arange(20), keys)


@pytest.mark.parametrize("row_count", [3, 10])
def test_sum_squared_residuals(row_count, rng):
    def sum_residuals(backend, *arrays):
        return backend.sum_squared_residuals(lambda rows: 2 * rows + 1, *arrays)

    arrays = (rng.normal(size=shape) for shape in [(row_count, 5), row_count, 5])
    np.testing.assert_allclose(*run_on_backends(sum_residuals, *arrays), rtol=1e-5)


@pytest.mark.parametrize("procedure", [hdjax.holm, hdjax.benjamini_hochberg])
def test_counting_and_sorting_give_the_same_threshold(procedure, rng):
    p = draw_pvalues(rng, 50, np.float32)
    with use_backend(CpuBackend()):
        actual = procedure(p, 0.1)
    with use_backend(Backend()):
        expected = procedure(p, 0.1)
    assert 0 < expected.n_rejected < len(p)
    chex.assert_trees_all_equal(actual, expected)
