import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm

import hdjax
from hdjax import theory


def test_the_two_group_error_is_that_of_the_estimated_centre(rng):
    n, p, strength = 50, 2000, 10**0.5
    center = strength * np.eye(1, p)
    estimates = center + rng.normal(size=(200, p)) / np.sqrt(n)
    simulated = norm.sf(strength * estimates[:, 0] / np.linalg.norm(estimates, axis=1)).mean()
    assert theory.clustering_snr(3 * strength, n, p, noise=3) == pytest.approx(2, rel=1e-5)
    assert theory.two_group_error(3 * strength, n, p, noise=3) == pytest.approx(simulated, abs=3e-3)


def test_exact_recovery_starts_where_the_snr_is_twice_log_n():
    strength = theory.exact_recovery_threshold(100, 5000, noise=3)
    assert theory.clustering_snr(strength, 100, 5000, noise=3) == pytest.approx(2 * np.log(100))


def test_spectral_signs_are_at_chance_below_the_weak_threshold_and_not_above(rng):
    signs, threshold = rng.choice([-1, 1], 100), theory.weak_recovery_threshold(100, 5000)

    def compute_agreement(strength):
        X = np.outer(signs, float(strength) * np.eye(1, 5000)) + rng.normal(size=(100, 5000))
        return abs(np.mean(hdjax.spectral_signs(X).labels * signs))

    assert np.mean([compute_agreement(0.6 * threshold) for _ in range(5)]) < 0.25
    assert np.mean([compute_agreement(1.4 * threshold) for _ in range(5)]) > 0.75


@pytest.mark.parametrize(("distance", "prior"), [(0.0, 0.3), (1.0, 0.2), (3.0, 0.9)])
def test_the_bayes_error_is_the_overlap_of_the_weighted_densities(distance, prior):
    def get_min_density(x):
        return min(prior * norm.pdf(x), (1 - prior) * norm.pdf(x, distance))

    expected = quad(get_min_density, -9, 12)[0]
    assert theory.bayes_error(distance, prior=prior) == pytest.approx(expected, abs=1e-5)
