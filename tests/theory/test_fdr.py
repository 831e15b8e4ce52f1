import numpy as np
import pytest

from hdjax.theory import fdr_bound

RANKS = np.arange(1, 11)
HARMONIC = (1 / RANKS).sum()


@pytest.mark.parametrize(
    ("beta", "factor"), [(None, HARMONIC), (RANKS / HARMONIC, 1), (lambda k: 1, 1)]
)
def test_the_named_procedures_have_their_known_bounds(beta, factor):
    np.testing.assert_allclose(fdr_bound(0.1, 10, n_null=7, beta=beta), 0.07 * factor, rtol=1e-6)


def test_it_equals_the_infinite_series():
    j = np.arange(1.0, 1e6)
    series = (np.sqrt(np.minimum(j, 10)) / (j * (j + 1))).sum()
    np.testing.assert_allclose(fdr_bound(0.1, 10, beta=np.sqrt), 0.1 * series, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n_null": 11}, "n_null"), ({"beta": 1 / RANKS}, "decrease"), ({"beta": [1, 2]}, "rank")],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(ValueError, match=message):
        fdr_bound(0.1, 10, **options)
