import jax
import numpy as np
import pytest

import hdjax
from hdjax._backends import Backend, CpuBackend, get_backend, per_problem, use_backend


def count_concordance(backend, X):
    with use_backend(backend):
        return per_problem(lambda X: get_backend().count_concordance(X))(X)


# On either back end, the two row counts select different algorithms.
@pytest.mark.parametrize("row_count", [67, 4100])
def test_cpu_count_concordance_matches_reference(rng, row_count):
    X = rng.normal(size=(row_count, 4)).cumsum(1).astype(np.float32)
    X[:, :2] = X[:, :2].round()  # ties, and both signs of zero
    expected = count_concordance(Backend(), X)
    np.testing.assert_array_equal(count_concordance(CpuBackend(), X), expected)


@pytest.mark.parametrize("hidden_count", [16, 17])
def test_cpu_conditional_matches_reference(rng, hidden_count):
    precision, x = np.cov(rng.normal(size=(66, 200))), rng.normal(size=66)
    observed = rng.permutation(66) >= hidden_count
    results = []
    for backend in (CpuBackend(), Backend()):
        with use_backend(backend):
            results.append(hdjax.graphs.conditional(precision, observed, x))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), *results)
